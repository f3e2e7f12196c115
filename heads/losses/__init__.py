"""Finding a loss by name, whether featcache's or a user's own in a file, and the settings that each loss reads."""

from collections.abc import Mapping
from typing import Any

from featcache.errors import FeatcacheError, unknown
from featcache.tasks import Task

from ..config import Config, TrainingConfig, validated
from ..user_files import Entry, class_in_file
from .long_tailed import LDAM, Asymmetric, ClassBalanced, CrossEntropy, Focal, LogitAdjusted
from .loss import Loss

LOSSES: dict[str, type[Loss]] = {
    "logit-adjusted": LogitAdjusted,
    "ce": CrossEntropy,
    "focal": Focal,
    "cb-reweight": ClassBalanced,
    "ldam-drw": LDAM,
    "asymmetric": Asymmetric,
}


def find_loss(name: object) -> Entry[Loss]:
    """One of our names, `FILE.py` or `FILE.py:CLASS`. A file is run, so never pass a name that a stored run holds."""
    if str(name) in LOSSES:
        return Entry(str(name), LOSSES[str(name)])
    if ".py" not in str(name):
        raise unknown("loss", str(name), LOSSES)
    if (entry := class_in_file(str(name), Loss, "loss")).kind.reads:
        raise FeatcacheError(f"The loss in {name} has `reads`; declare those settings in its own Config instead.")
    return entry


def configured(model: type[Config], values: Mapping[str, Any], task: Task) -> Config:
    """Build a head's config from `values`, which may include the settings of a user's loss."""
    if not issubclass(model, TrainingConfig):
        return validated(model, values, "setting")
    name = str(values.get("loss") or task.default_loss or model.model_fields["loss"].default)
    own = find_loss(name).kind.Config
    if taken := own.model_fields.keys() & model.model_fields.keys() - _readers().keys():
        raise FeatcacheError(f"The loss {name} and the head both have a setting {min(taken)}; rename the loss's.")
    merged = {**values.get("loss_settings", {}), **values}
    given = {key: value for key, value in merged.items() if key in own.model_fields}
    chosen = {"loss": name, "loss_settings": validated(own, given, "setting").model_dump(mode="json")}
    return validated(model, {key: value for key, value in values.items() if key not in given} | chosen, "setting")


def idle_settings(config: Config, task: Task) -> dict[str, str]:
    """The settings that have no effect in this config, each with the condition under which it would have one."""
    if not isinstance(config, TrainingConfig):
        return config.idle(task)
    read = {*LOSSES.get(config.loss, Loss).reads, *["beta"] * (config.sampler == "cb-resample")}
    idle = config.idle(task) | {key: readers for key, readers in _readers().items() if key not in read}
    return {key: condition for key, condition in idle.items() if key not in config.loss_settings}


def _readers() -> dict[str, str]:
    """For each setting that only some of featcache's losses read, the choices under which it has an effect."""
    choices = {f"loss={name}": kind.reads for name, kind in LOSSES.items()} | {"sampler=cb-resample": ("beta",)}
    return {key: " or ".join(c for c in choices if key in choices[c]) for reads in choices.values() for key in reads}
