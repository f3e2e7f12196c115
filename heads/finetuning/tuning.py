"""`finetune`: decide what trains and how, run the passes, and write the run."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.ranks import Share
from featcache.store import Cache
from featcache.store.stage_files import prune_stages
from featcache.torch_lock import taking_turns

from .. import runs
from ..config import WordsConfig
from ..data.study import Study
from ..inference.model import Model
from ..models.classifiers.linear import Linear
from ..registry import HeadName, find_head
from ..reports.notebook import Run
from ..sweep.plan import Plan, listed, make_plan
from ..sweep.run_folder import drafting
from ..sweep.sweeping import open_study, refuse_leaks
from ..training.validation import Diverged, Failed, failures_named
from .adapting import adapted_backbone, training_head, training_kind
from .image_loader import require_images
from .job import Job
from .passes import Passes
from .settings import TuningConfig, tuning_config
from .start import chosen_variant, is_auto, starting_model, usual_head
from .tuned_encoders import Sources

LIFT_HEAD = {"start": "names", "scale": 25.0, "loss": "logit-adjusted", "tau": 1.0}
TUNING = TuningConfig.model_fields
WISER = "wrn50", {"slices": 320}
INHERITED = ("metric", "bounds", "by", "hold_out")
"""The options that are taken over from the starting run, as they decide what is learned and how it is scored."""


@taking_turns
def finetune(
    cache: str | Path | Cache,
    head: HeadName | None = None,
    *,
    start: str | Path | runs.Run | None = None,
    variant: str | None = None,
    backbones: str | Sequence[str] | None = None,
    text: str | None = None,
    unfreeze: int | str | None = None,
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    table: str | Path | pd.DataFrame | None = None,
    metric: str | None = None,
    root: str | Path | None = None,
    device: str = "auto",
    out: str | Path | None = None,
    progress: Progress = Progress(),
) -> Run | None:
    """Fine-tune a backbone on the images of a cache, and return a run that shows frozen beside tuned.

    By default a transformer gets adapters, and `auto` is fitted again on its new features. Any other `head` trains
    together with all the weights of its encoders; it comes from the run `start`, or is first fitted on the cache.
    Several `backbones` are joined. After an interruption the same call goes on from its last epoch. Under `torchrun`,
    only the first rank returns the run. docs/finetuning.md has the settings.
    """
    started, recipe = time.perf_counter(), recipe or "default"
    if recipe not in (recipes := ("default", "paper", "lift")):
        raise unknown("recipe", recipe, recipes)
    if recipe == "lift" and (head or start):
        raise FeatcacheError("LIFT has a head of its own; drop --head and --from.")
    settings = dict(settings or {}) | ({} if unfreeze is None else {"unfreeze": unfreeze})
    names = [str(name) for name in listed(backbones or [])]
    if "wiser" in names:
        names, settings = [WISER[0] if name == "wiser" else name for name in names], WISER[1] | settings
    model = starting_model(start, variant, head, device, progress)
    earlier = model.run.record.plan if model else {}
    if model and model.variant.size:
        raise FeatcacheError(
            f"{model.variant.name} learned from a draw of the rows, and fine-tuning would take them all; "
            "drop --from, and give the rows that you want as --table."
        )
    if model and table is None and earlier.get("edited_table"):
        raise FeatcacheError(f"The run {model.run.path} learned from an edited table; give that again as --table.")
    options = {key: earlier.get(key) for key in INHERITED} | ({"metric": metric} if metric else {})
    plan = make_plan(None, options | {"recipe": "paper" if recipe == "paper" else None, "seeds": 1})
    study = open_study(cache, table, plan, device, progress)
    if model:
        model.encoders.refuse_other_task(study.cache)
        if (before := model.head.problem.task).ranks != study.task.ranks:
            raise FeatcacheError(f"{model.run.path} is a {before.long_name} run, and these rows are not; drop --from.")
    sources = Sources(study.cache, names, text)
    root = study.cache.root if root is None else Path(root).absolute()
    if recipe == "lift":
        _refuse_for_lift(study, sources)
        head, settings = "class-cosine", LIFT_HEAD | settings
    elif head is None and model is None:
        head = usual_head(study, sources, settings, recipe)
    make = partial(Job, study, sources=sources, root=root, progress=progress)
    named = model.variant.head if model and not model.variant.own_head else head
    if named is not None and is_auto(find_head(named, study.task)):
        passes = _for_auto(study, plan, model, sources, settings, make, progress)
    elif study.task.ranks:
        raise FeatcacheError("For retrieval only auto is fine-tuned, through adapters; drop --head and --from.")
    else:
        passes = _for_head(study, plan, model, head, sources, settings, recipe, make)
    require_images(study.cache, passes.jobs[-1].frame, root, progress)
    if len(passes.jobs) > 1:
        progress.note("There are no validation rows, so a first pass validates on held-out training rows.")
    if Share.from_environment().rank:
        with _failures_explained():
            passes.assist()
        return None
    with drafting(out, f"{study.cache.path.name}-tuned") as draft, _failures_explained():
        record = passes.run(plan, draft.folder)
    for job in passes.jobs:
        job.checkpoint.delete()
    prune_stages(passes.jobs[-1].store.folder)
    progress.note(f"Fine-tuned in {time.perf_counter() - started:.1f} s.")
    return Run(draft.path, record)


def _for_auto(
    study: Study,
    plan: Plan,
    start: Model | None,
    sources: Sources,
    settings: Mapping[str, Any],
    make: Callable[..., Job],
    progress: Progress,
) -> Passes:
    """Adapters in one backbone, trained through a head that is then dropped. `auto` gets the settings that it knows."""
    if plan.recipe == "paper":
        raise FeatcacheError("auto is from no paper; drop --recipe, or name another --head.")
    kind, known = training_kind(study), find_head("auto", study.task).kind.Config.model_fields
    theirs = {key: settings[key] for key in settings.keys() & kind.Config.model_fields.keys() - {*known, *TUNING}}
    own = {key: value for key, value in settings.items() if key not in theirs}
    auto = chosen_variant(study, start, "auto", sources.backbones, own, plan)
    refuse_leaks(study, [auto])
    tuning = tuning_config(settings, kind, "auto", study.task, len(study.training))
    if tuning.five_crops:
        raise FeatcacheError("The setting five_crops leaves no middle layers for auto; it is for --recipe lift.")
    variant = training_head(study, adapted_backbone(study, auto, tuning.adapt, sources, progress), theirs)
    job = make(study.fitted_folds[0], variant, tuning, is_final=True, validates=False)
    return Passes([job], None, auto, start, fresh=kind is not Linear)  # the other two solve for their start


def _for_head(
    study: Study,
    plan: Plan,
    start: Model | None,
    head: HeadName | None,
    sources: Sources,
    settings: Mapping[str, Any],
    recipe: str,
    make: Callable[..., Job],
) -> Passes:
    """A head that trains with its encoders. Unless it is the user's or a paper's, `auto` is fitted beside it."""
    variant = chosen_variant(study, start, head, sources.backbones, settings, plan)
    variant = replace(variant, name="lift") if recipe == "lift" else variant
    tuning = tuning_config(settings, variant.head.kind, recipe, study.task, len(study.training))
    auto = None
    if recipe == "default" and variant.head.ours and not tuning.five_crops and not study.task.paired:
        controls = {"words": variant.config.words} if isinstance(variant.config, WordsConfig) else {}
        auto = chosen_variant(study, None, "auto", variant.backbones, controls, plan)
    refuse_leaks(study, [variant])
    jobs = [make(f, variant, tuning, is_final=f == study.final) for f in study.fitted_folds]
    return Passes(jobs, variant, auto, start, fresh=recipe != "default" and start is None)


def _refuse_for_lift(study: Study, sources: Sources) -> None:
    if not study.task.exclusive:
        raise FeatcacheError(f"LIFT is for one label a row, and this task is {study.task.long_name}; drop --recipe.")
    if len(names := sources.backbones or study.cache.backbones) > 1:
        raise FeatcacheError(f"LIFT tunes one backbone; choose one of {', '.join(names)} with --backbone.")


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        with failures_named():
            yield
    except Diverged as cause:
        raise FeatcacheError(f"Training diverged: {cause}; try a lower --set backbone_lr or lr.") from None
    except Failed:
        raise FeatcacheError(
            "The device ran out of memory; take each batch in more parts, as with --set accumulate=4, "
            "or train fewer layers with --unfreeze."
        ) from None
