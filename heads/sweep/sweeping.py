"""`train_heads`: fit every variant of a plan for every seed and fold, and write the run."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from featcache.accel.capabilities import has_fast_bf16
from featcache.devices import choose_device
from featcache.extraction.leaks import learned_by, refuse_learned_images
from featcache.progress import Progress
from featcache.ranks import Share
from featcache.store import Cache, open_cache
from featcache.store.stage_files import prune_stages
from featcache.torch_lock import taking_turns

from ..data.edited_table import chosen_rows
from ..data.study import Study
from ..registry import HeadName
from ..reports.notebook import Run
from ..training.validation import Failed, failures_named
from .final_fit import FinalFit
from .fitter import Fitter
from .plan import Plan, make_plan
from .plan_file import write_plan
from .recorder import Recorder
from .run_folder import drafting
from .variants import Variant, by_row, expand


@taking_turns
def train_heads(
    cache: str | Path | Cache,
    heads: HeadName | Sequence[HeadName] | None = None,
    *,
    backbones: str | Sequence[str] | None = None,
    preset: str | None = None,
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    tune: Mapping[str, Any] | None = None,
    config: str | Path | None = None,
    seeds: int | None = None,
    shots: int | Sequence[int] | None = None,
    imbalance: float | Sequence[float] | None = None,
    draws: int | None = None,
    folds: int | None = None,
    final: bool | None = None,
    table: str | Path | pd.DataFrame | None = None,
    metric: str | None = None,
    bounds: tuple[int, int] | None = None,
    baseline: str | None = None,
    by: str | None = None,
    hold_out: Mapping[str, str] | None = None,
    device: str = "auto",
    out: str | Path | None = None,
    progress: Progress = Progress(),
) -> Run | None:
    """Train heads on a cache, compare them, and return the run.

    A list in `settings`, as in `{"lr": [1e-3, 3e-3]}`, makes a variant of each value; in `tune`, the best on validation
    is chosen. `shots` or `imbalance` thin the training rows, in as many `draws`. Several `backbones` are compared, and
    "a+b" joins two. `config` is a TOML file of the same options; arguments override it. See docs/ablations.md.
    With `final`, the chosen head is then fitted again on all labelled rows, and predicts in place of the scored one.
    Under `torchrun` the fits are divided among the ranks, and every rank but the first returns None.
    """
    started = time.perf_counter()
    options: dict[str, Any] = {"heads": heads, "backbones": backbones, "preset": preset, "recipe": recipe}
    options |= {"seeds": seeds, "folds": folds, "metric": metric, "bounds": bounds, "baseline": baseline, "by": by}
    options |= {"tune": tune, "shots": shots, "imbalance": imbalance, "draws": draws, "final": final}
    plan = make_plan(Path(config) if config else None, options | {"settings": settings, "hold_out": hold_out})
    plan = plan if table is None else plan.model_copy(update={"task": None})  # it belongs to the plan's own table
    study = open_study(cache, plan.table if table is None else table, plan, device, progress)
    variants = expand(plan, study, progress)
    refuse_leaks(study, variants)
    recorder, fitter = Recorder(study, plan, variants), Fitter(study, variants, plan, progress)
    share = Share.from_environment()
    if share.rank:
        fitter.fit_share(share)
        return None
    with drafting(out, study.cache.path.name) as draft, progress.bar("Training heads", len(fitter.jobs)) as advance:
        if share.ranks > 1:
            fitter.fit_share(share)
        else:
            fitter.fit_small(advance)
        for candidates in by_row(variants):
            variant, jobs = fitter.chosen(candidates, advance)
            try:
                with failures_named():
                    for job in jobs:
                        recorder.add(fitter.fit(job, advance), job.seed, job.fold, fitter.study_of(job))
                    recorder.finish(variant, draft.folder)
            except Failed as cause:
                recorder.fail(variant, str(cause))
        record = recorder.write(draft.folder, FinalFit(study, plan, fitter, progress) if plan.final else None)
        write_plan(draft.folder, plan, study)
    seconds, store = time.perf_counter() - started, fitter.store
    prune_stages(store.folder)
    progress.note(f"Trained {store.trained} stages and reused {store.reused} in {seconds:.1f} s.")
    return Run(draft.path, record)


def open_study(
    cache: str | Path | Cache, table: str | Path | pd.DataFrame | None, plan: Plan, device: str, progress: Progress
) -> Study:
    cache = cache if isinstance(cache, Cache) else open_cache(cache)
    frame, task = chosen_rows(cache, table, progress, plan.task)
    (chosen, reason), manifest = choose_device(device), cache.index.manifest
    named = {part for name in plan.backbones for part in (name, *name.split("+"))} or set(cache.backbones)
    read = [record for record in manifest.backbones if record.name in named]
    learned = set().union(*map(learned_by, [*read, *(manifest.text_encoders if task.paired else ())]))
    options = {"folds": plan.folds, "hold_out": plan.hold_out, "edited": table is not None, "learned": learned}
    study = Study(cache, frame, task, plan.metric, chosen, **options)
    precision = "bfloat16, which it has natively" if has_fast_bf16(chosen) else "float32, as it has no fast bfloat16"
    progress.note(f"Training on {chosen} ({reason}), by default in {precision}.")
    if not task.exclusive and not task.ranks and study.folds:
        aim = "accuracy" if study.metric == "accuracy" else "macro-F1"
        progress.note(f"Each head gets the one threshold with the best {aim} on the validation rows.")
    return study


def refuse_leaks(study: Study, variants: Iterable[Variant]) -> None:
    """Refuse to score images that a fine-tuned encoder trained on, as folds or an edited table could cause."""
    read = {r.identity: r for v in variants for r in study.encoders(v.head.kind, v.config, v.backbones)}
    keys = pd.Series(study.cache.image_keys[study.development.index.append(study.test.index)])
    trains = pd.Series(study.fold_of < 0).reindex(keys.index, fill_value=False)
    refuse_learned_images(read.values(), keys, trains, ~trains)
