"""`finetune`: train a head's first stage together with its encoders, then finish and score it like any other run.

A table with validation rows takes one pass. Without them, a first pass validates on held-out training rows, and the
final pass trains on all rows for as many epochs as the first one chose. Under `torchrun`, every rank takes part in the
first stage of each pass, and the first rank does all the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from ..inference.model import Model
from ..registry import HeadName
from ..reports.notebook import Run
from ..runs.record import Tuning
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
    """Train a head together with its encoders, on the images of a cache, and return the run.

    The head comes from the run `start`, or is first fitted on the cache. Several `backbones` are joined. After an
    interruption the same call goes on from its last epoch. Under `torchrun`, only the first rank returns the run.
    docs/finetuning.md has the settings.
    """
    settings = dict(settings or {}) | ({} if unfreeze is None else {"unfreeze": unfreeze})
    names = [str(name) for name in listed(backbones or [])]
    if "wiser" in names:
        names, settings = [WISER[0] if name == "wiser" else name for name in names], WISER[1] | settings
    model = starting_model(start, variant, head, device, progress)
    earlier = model.run.record.plan if model else {}
    if model and table is None and earlier.get("edited_table"):
        raise FeatcacheError(f"The run {model.run.path} learned from an edited table; give that again as --table.")
    options = {key: earlier.get(key) for key in INHERITED}
    plan = make_plan(None, options | {"recipe": recipe, "seeds": 1} | ({"metric": metric} if metric else {}))
    study = open_study(cache, table, plan, device, progress)
    sources = Sources(study.cache, names, text)
    frozen = chosen_variant(study, model, head, sources.backbones, settings, plan)
    refuse_leaks(study, [frozen])
    tuning = tuning_config(settings, frozen.head.kind, plan.recipe == "paper", study.task, len(study.training))
    root = study.cache.root if root is None else Path(root).absolute()
    jobs = [Job(study, f, frozen, tuning, sources, root, progress) for f in dict.fromkeys([*study.folds, study.final])]
    require_images(study.cache, jobs[-1].frame, root, progress)
    if len(jobs) > 1:
        progress.note("There are no validation rows, so a first pass validates on held-out training rows.")
    fresh = plan.recipe == "paper" and model is None  # the papers start from random heads
    if Share.from_environment().rank:
        with _failures_explained():
            _assist(jobs, model, fresh)
        return None

    tuned = replace(frozen, name=f"{frozen.head.name}-tuned")
    recorder = Recorder(study, plan, [tuned] if fresh else [frozen, tuned])
    with drafting(out, f"{study.cache.path.name}-tuned") as draft, _failures_explained():
        if not fresh:
            fits = _fit_frozen(jobs, model)
            seed = model.variant.kept.seed if model and fits[-1].head is model.head else tuning.seed
            for job, fit in zip(jobs, fits, strict=True):
                recorder.add(fit, seed, job.fold)
            recorder.finish(frozen, draft.folder)
        recorder.finish(tuned, draft.folder, _tune(jobs, recorder, draft.folder))
        record = recorder.write(draft.folder)
    for job in jobs:
        job.checkpoint.delete()
    progress.note(f"Fine-tuned in {record.results[-1].kept.seconds:.1f} s.")
    return Run(draft.path, record)


def _fit_frozen(jobs: Sequence[Job], start: Model | None) -> list[Fit]:
    """Give each pass the head that it starts from. The final pass follows the choices of the one before it."""
    fits: list[Fit] = []
    for job in jobs:
        fits.append(job.fit_frozen(start, fits[-1].choices if fits else {}))
    return fits


def _tune(jobs: Sequence[Job], recorder: Recorder, run: Path) -> Tuning:
    """The first rank's work: train and score each pass. Only the final pass leaves its encoders in the run."""
    *trials, final = jobs
    choices: Choices = {}
    with joined(final.study.device):
        for job in trials:
            with TemporaryDirectory(dir=run) as folder:
                fit = job.finish(*job.train(choices), choices, Path(folder))[0]
            recorder.add(fit, job.tuning.seed, job.fold)
            choices = fit.choices
        trained = final.train(choices)
    fit, test, described = final.finish(*trained, choices, run)
    recorder.add(fit, final.tuning.seed, final.fold, test)
    return described


def _assist(jobs: Sequence[Job], start: Model | None, fresh: bool) -> None:
    """Any other rank's work: take a share of each pass's first stage, and write nothing to the run."""
    _fit_frozen([] if fresh else jobs, start)
    choices: Choices = {}
    with joined(jobs[-1].study.device):
        for job in jobs:
            choices = job.train(choices)[0].choices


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
