"""`finetune`: train a head's first stage with its encoders, then finish and score it as any run is."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.ranks import Share
from featcache.store import Cache
from featcache.torch_lock import taking_turns

from .. import runs
from ..registry import HeadName
from ..reports.notebook import Run, open_run
from ..sweep.plan import listed, make_plan
from ..sweep.recorder import Recorder
from ..sweep.run_folder import drafting
from ..sweep.sweeping import open_study, refuse_leaks
from ..training.fitting import Choices, Fit
from ..training.validation import Diverged, Failed, failures_named
from .distributed import joined
from .image_loader import require_images
from .job import Job
from .settings import tuning_config
from .start import chosen_variant, starting_model
from .tuned_encoders import Sources

WISER = "wrn50", {"slices": 320}
INHERITED = ("metric", "bounds", "by", "hold_out")
"""The options of the starting run that say what is learned and how it is scored."""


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
    """Train a head together with its encoders, on the images of a cache, and return the run.

    The head comes from the run `start`, or is first fitted on the cache. Several `backbones` are joined. After an
    interruption the same call goes on from its last epoch. Under `torchrun`, ranks but the first return None.
    docs/finetuning.md has the settings.
    """
    settings = dict(settings or {}) | ({} if unfreeze is None else {"unfreeze": unfreeze})
    names = [str(name) for name in listed(backbones or [])]
    if "wiser" in names:
        names, settings = [WISER[0] if name == "wiser" else name for name in names], WISER[1] | settings
    model, options = None, {}
    if start is not None:
        model = starting_model(
            start if isinstance(start, runs.Run) else open_run(start), variant, head, device, progress
        )
        if table is None and model.run.record.plan.get("edited_table"):
            raise FeatcacheError(f"The run {model.run.path} learned from an edited table; give that again as --table.")
        options = {key: model.run.record.plan.get(key) for key in INHERITED}
    elif variant is not None:
        raise FeatcacheError(f"The variant {variant!r} needs the run that has it; give that with --from.")
    plan = make_plan(None, options | {"recipe": recipe, "seeds": 1} | ({"metric": metric} if metric else {}))
    study = open_study(cache, table, plan, device, progress)
    sources = Sources(study.cache, names, text)
    frozen = chosen_variant(study, model, head, sources.backbones, settings, plan)
    refuse_leaks(study, [frozen])
    tuning = tuning_config(settings, frozen.head.kind, plan.recipe == "paper", study.task, len(study.training))
    root = study.cache.root if root is None else Path(root).absolute()
    folds = dict.fromkeys([*study.folds, study.final])
    jobs = {fold: Job(study, fold, frozen, tuning, sources, root, progress) for fold in folds}
    require_images(study.cache, jobs[study.final].frame, root, progress)
    if len(jobs) > 1:
        progress.note("There are no validation rows, so a first pass chooses the epoch on held-out training rows.")
    tuned = replace(frozen, name=f"{frozen.head.name}-tuned")
    fresh = plan.recipe == "paper" and model is None  # the papers start from random heads
    starts: dict[int, Fit | None] = dict.fromkeys(jobs)
    choices: Choices = {}

    def fit_frozen() -> Iterator[tuple[int, Fit]]:
        made: Choices = {}
        for fold, job in () if fresh else jobs.items():
            starts[fold] = fit = job.fit_frozen(model, made)
            made = fit.choices
            yield fold, fit

    if Share.from_environment().rank:
        with _failures_explained():
            list(fit_frozen())
            with joined(study.device):
                for fold, job in jobs.items():
                    choices = job.train(starts[fold], choices)[0].choices
        return None
    recorder = Recorder(study, plan, [tuned] if fresh else [frozen, tuned])
    with drafting(out, f"{study.cache.path.name}-tuned") as draft, _failures_explained(), ExitStack() as ranks:
        if fits := dict(fit_frozen()):
            seed = model.variant.kept.seed if model and fits[study.final].head is model.head else tuning.seed
            for fold, fit in fits.items():
                recorder.add(fit, seed, fold)
            recorder.finish(frozen, draft.folder)
        ranks.enter_context(joined(study.device))
        for fold, job in jobs.items():
            trained = job.train(starts[fold], choices)
            if fold == study.final:
                ranks.close()
            with nullcontext(draft.folder) if fold == study.final else TemporaryDirectory(dir=draft.folder) as folder:
                fit, test, described = job.finish(*trained, choices, Path(folder))
            recorder.add(fit, tuning.seed, fold, test)
            choices = fit.choices
        recorder.finish(tuned, draft.folder, described)
        record = recorder.write(draft.folder)
    for job in jobs.values():
        job.checkpoint.delete()
    progress.note(f"Fine-tuned in {record.results[-1].kept.seconds:.1f} s.")
    return Run(draft.path, record)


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
