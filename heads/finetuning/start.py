"""Where fine-tuning starts: which head, with which settings, and from which weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress

from ..base import Head, TrainedHead
from ..batch import Data
from ..data.study import Study
from ..inference.model import Model, load_model
from ..losses import LOSSES, find_loss
from ..registry import HEADS, HeadName, find_head
from ..runs import Run, open_run, result_tables
from ..sweep.plan import Plan
from ..sweep.variants import Variant, expand
from ..training.fitting import Fit
from ..user_files import Entry
from .adapting import training_kind
from .settings import NEVER_WITH_ADAPTERS, TuningConfig
from .tuned_encoders import Sources


def starting_model(
    start: str | Path | Run | None, variant: str | None, head: HeadName | None, device: str, progress: Progress
) -> Model | None:
    """The `variant` of the run `start`, if a run is given.

    By default that is the best on validation among the variants of `head`, or else among all that learn by gradient,
    or else among those of `auto`.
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
            results = [result for result in results if not result.own_head]
            trained = [result for result in results if issubclass(ours.get(result.head, object), TrainedHead)]
            results = trained or [result for result in results if result.head == "auto"]
        else:
            results = [result for result in results if result.head == find_head(head, run.record.task).name]
        if not results:
            raise FeatcacheError(
                f"The run {run.path} has no {head or 'head that can be fine-tuned'} to start from; "
                "drop --from, or give the code of a head of your own with --head."
            )
        variant = result_tables.best(results).name
        progress.note(f"Starting from {variant}, the best on validation of the run's heads that can be fine-tuned.")
    model = load_model(run, variant, head=head, device=device, final=False)
    if model.variant.tuning is not None:
        raise FeatcacheError(
            f"The variant {variant!r} is fine-tuned already; to go on from its backbone, "
            f"run `featcache extract --backbone {run.path}` and fine-tune that."
        )
    return model


def is_auto(entry: Entry[Head]) -> bool:
    return entry.ours and entry.name == "auto"


def usual_head(study: Study, sources: Sources, settings: Mapping[str, Any], recipe: str) -> str:
    """The head when none is named: `auto` if it can have adapters, and otherwise the task's usual trained one.

    A setting that only the trained one has, or that is for training all weights, asks for that one too.
    """
    backbones, auto = sources.backbones or study.cache.backbones, find_head("auto", study.task).kind
    known = {*TuningConfig.model_fields, *auto.Config.model_fields, *training_kind(study).Config.model_fields}
    suits = settings.keys() <= known - {*NEVER_WITH_ADAPTERS} and settings.get("keep") != "best"
    plain = recipe == "default" and settings.get("unfreeze", "adapters") == "adapters"
    if suits and plain and any(map(sources.takes_adapters, backbones)):
        return "auto"
    usual = study.task.tuned_heads
    return next((name for name in usual if not study.lacks(find_head(name, study.task).kind, backbones)), usual[-1])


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
        head = head if start.variant.own_head else start.variant.head
        stored = start.variant.config  # a loss's own `gamma` must not give way to the head's unused one
        stored = {key: value for key, value in stored.items() if key not in stored.get("loss_settings", ())}
        if start.variant.head == "auto" and stored.get("layers") == "auto":  # its default, which needs none cached
            del stored["layers"]
        backbones, own = backbones or start.variant.backbones, stored | own
    assert head is not None
    entry = find_head(head, study.task)
    if not issubclass(entry.kind, TrainedHead) and not is_auto(entry):
        raise FeatcacheError(
            f"The head {entry.name} is closed-form, so no gradient passes through it; fine-tune auto or a head that "
            "learns by gradient, then refit this one after `extract --backbone RUN`."
        )
    if "loss" not in settings and own.get("loss", "ce") not in LOSSES:
        raise FeatcacheError(f"The run used the loss {own['loss']!r}, and holds no code; give --set loss=FILE.py.")
    known = set(entry.kind.Config.model_fields)
    if "loss" in known:
        known |= set(find_loss(own.get("loss", "ce")).kind.Config.model_fields)
    for key in own.keys() - known:
        raise unknown("setting", key, {*known, *TuningConfig.model_fields})
    joined = ["+".join(backbones)] if backbones else []
    plan = plan.model_copy(update={"variants": [{"head": head, **own}], "backbones": joined})
    [variant] = expand(plan, study, Progress())
    return replace(variant, name=entry.name)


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
