"""Where fine-tuning starts: which head, with which settings, and from which weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress

from ..base import TrainedHead
from ..batch import Data
from ..data.study import Study
from ..inference.model import Model, load_model
from ..losses import LOSSES, find_loss
from ..registry import HEADS, HeadName, find_head
from ..runs import Run, open_run, result_tables
from ..sweep.plan import Plan
from ..sweep.variants import Variant, expand
from ..training.fitting import Fit
from .settings import TuningConfig

REFIT = "fine-tune a head that learns by gradient, then refit this one after `extract --backbone RUN`"


def starting_model(
    start: str | Path | Run | None, variant: str | None, head: HeadName | None, device: str, progress: Progress
) -> Model | None:
    """The `variant` of the run `start`, if a run is given.

    By default that is the best on validation among the variants of `head`, or else among all that learn by gradient.
    """
    if start is None:
        if variant is not None:
            raise FeatcacheError(f"The variant {variant!r} needs the run that has it; give that with --from.")
        return None
    run = start if isinstance(start, Run) else open_run(start)
    if variant is None:
        ours = HEADS[run.record.task.family]
        results = [result for result in run.record.results if result.failure is None and result.tuning is None]
        if head is None:
            results = [r for r in results if not r.own_head and issubclass(ours.get(r.head, object), TrainedHead)]
        else:
            results = [result for result in results if result.head == find_head(head, run.record.task).name]
        if not results:
            raise FeatcacheError(
                f"The run {run.path} has no {head or 'head that learns by gradient'} to start from; "
                "drop --from, or give the code of a head of your own with --head."
            )
        variant = result_tables.best(results).name
        progress.note(f"Starting from {variant}, the best on validation of the run's heads that can be fine-tuned.")
    model = load_model(run, variant, head=head, device=device)
    if model.variant.tuning is not None:
        raise FeatcacheError(
            f"The variant {variant!r} is fine-tuned already; to go on from its backbone, "
            f"run `featcache extract --backbone {run.path}` and fine-tune that."
        )
    return model


def chosen_variant(
    study: Study,
    start: Model | None,
    head: HeadName | None,
    backbones: Sequence[str],
    settings: Mapping[str, Any],
    plan: Plan,
) -> Variant:
    """The variant as it trains on the cache, with those of the `settings` that do not belong to fine-tuning."""
    own = {key: value for key, value in settings.items() if key not in TuningConfig.model_fields}
    if start is not None:
        start.encoders.refuse_other_task(study.cache)
        head = head if start.variant.own_head else start.variant.head
        stored = start.variant.config  # a loss's own `gamma` must not give way to the head's unused one
        stored = {key: value for key, value in stored.items() if key not in stored.get("loss_settings", ())}
        backbones, own = backbones or start.variant.backbones, stored | own
    elif head is None:
        usual, cached = study.task.tuned_heads, study.cache.backbones
        head = next((name for name in usual if not study.lacks(find_head(name, study.task).kind, cached)), usual[-1])
    assert head is not None
    entry = find_head(head, study.task)
    if not issubclass(entry.kind, TrainedHead):
        raise FeatcacheError(f"The head {entry.name} is closed-form, so no gradient passes through it; {REFIT}.")
    if "loss" not in settings and own.get("loss", "ce") not in LOSSES:
        raise FeatcacheError(f"The run used the loss {own['loss']!r}, and holds no code; give --set loss=FILE.py.")
    known = {*entry.kind.Config.model_fields, *find_loss(own.get("loss", "ce")).kind.Config.model_fields}
    for key in own.keys() - known:
        raise unknown("setting", key, {*known, *TuningConfig.model_fields})
    joined = ["+".join(backbones)] if backbones else []
    plan = plan.model_copy(update={"variants": [{"head": head, **own}], "backbones": joined})
    [variant] = expand(plan, study, Progress())
    return replace(variant, name=f"{entry.name}-frozen")


def carried_over(start: Model, variant: Variant, data: Data, progress: Progress) -> Fit | None:
    """The run's fitted head, if it learned from exactly these training rows.

    Otherwise it may have seen validation rows, and the result is None.
    """
    head, (mean, scale) = start.head, data.spread
    assert isinstance(head, TrainedHead)
    if head.config != variant.config:
        reason = "other settings"
    elif head.config.loss not in LOSSES:
        reason = "a loss in a file, which may have changed"
    elif head.problem != data.problem or not torch.allclose(head.mean * scale, mean * scale, atol=1e-3):
        reason = "other rows or features"
    else:
        kept = start.variant.kept
        return Fit(head, data.val, kept.curve, kept.seconds, {}, start.variant.resolved, head.also_uses(data))
    progress.note(f"Fitting {start.variant.name} on the cache again, as the run's weights come from {reason}.")
    return None
