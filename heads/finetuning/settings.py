"""The settings of the stage in which the encoders train. A head's other settings keep their meaning."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from featcache.errors import FeatcacheError
from featcache.tasks import Task

from ..base import Head
from ..config import DescentConfig, TrainingConfig, validated

HeadConfig = TypeVar("HeadConfig", bound=TrainingConfig)

CMLTNET_RATE, IGFE_RATE = 5e-5, 2e-5
"""For pretrained weights: the low end of the range in CMLTNet's paper, and BERT's usual rate, as IGFE's has none."""


class TuningConfig(DescentConfig):
    """The settings of `DescentConfig` stand in for the head's own, which suit cached features."""

    unfreeze: Literal["all"] | NonNegativeInt = "all"
    """How many of each encoder's last blocks train, with the layers after them."""
    backbone_lr: PositiveFloat | None = None
    """By default in proportion to each backbone's weights."""
    text_lr: PositiveFloat = 2e-5
    augment: bool = True
    """Whether each training image is cropped and mirrored at random."""
    batch_norm: Literal["train", "frozen"] = "train"
    """Whether the statistics of unfrozen layers follow the batches. Those of frozen layers never do."""
    size: Literal["auto", "native"] | Annotated[int, Field(ge=32)] = "auto"
    """The side of a convolutional backbone's input. `auto` spares it the enlarging of small images."""
    slices: NonNegativeInt = 0
    """The filters of WISeR's branch, which is set beside each backbone."""
    accumulate: PositiveInt = 1
    """In how many parts each process takes its share of a batch."""
    seed: NonNegativeInt = 0

    batch_size: PositiveInt = 32
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.05
    keep: Literal["last", "best"] = "best"

    def over(self, config: HeadConfig) -> HeadConfig:
        return config.model_copy(update=self.model_dump(include=set(DescentConfig.model_fields)))


def tuning_config(settings: Mapping[str, Any], kind: type[Head], paper: bool, task: Task, rows: int) -> TuningConfig:
    """Of `settings`, those that are not the head's alone. Automatic epochs fall with the root of the training rows."""
    recipe = (
        {**kind.paper, "backbone_lr": IGFE_RATE if task.paired else CMLTNET_RATE, "size": "native"} if paper else {}
    )
    chosen = {**recipe, **settings}
    if chosen.get("backbone_lr") == "auto":
        del chosen["backbone_lr"]
    if not str(chosen.get("unfreeze", "all")).isdecimal() and chosen.get("unfreeze", "all") != "all":
        raise FeatcacheError(f"Cannot unfreeze {chosen['unfreeze']!r}; give --unfreeze all, or a number of blocks.")
    if chosen.get("epochs") in (None, "auto"):
        chosen["epochs"] = max(3, round(min(30, 600 / math.sqrt(rows))))
    return validated(TuningConfig, {key: chosen[key] for key in chosen.keys() & TuningConfig.model_fields}, "setting")
