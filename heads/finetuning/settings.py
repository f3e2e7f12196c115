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
"""The backbones' learning rates under `--recipe paper`.

CMLTNet's is the low end of the range in its paper. IGFE's paper gives none, so it is BERT's usual rate.
"""


class TuningConfig(DescentConfig):
    """The settings inherited from `DescentConfig` replace the head's own, which are meant for cached features."""

    unfreeze: Literal["all"] | NonNegativeInt = "all"
    """How many of each encoder's last blocks train, with the layers after them."""
    backbone_lr: PositiveFloat | None = None
    """By default, each backbone's learning rate is in proportion to the size of its weights."""
    text_lr: PositiveFloat = 2e-5
    augment: bool = True
    """Whether each training image is cropped and mirrored at random."""
    batch_norm: Literal["train", "frozen"] = "train"
    """Whether batch norm updates its running statistics in unfrozen layers. In frozen layers it never does."""
    size: Literal["auto", "native"] | Annotated[int, Field(ge=32)] = "auto"
    """The input size of a convolutional backbone, in pixels. `auto` avoids enlarging small images much."""
    slices: NonNegativeInt = 0
    """The number of filters in WISeR's slice branch, which is added beside each backbone. With 0 there is no branch."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: each process splits its share of a batch into this many parts."""
    seed: NonNegativeInt = 0

    batch_size: PositiveInt = 32
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.05
    keep: Literal["last", "best"] = "best"

    def over(self, config: HeadConfig) -> HeadConfig:
        return config.model_copy(update=self.model_dump(include=set(DescentConfig.model_fields)))


def tuning_config(settings: Mapping[str, Any], kind: type[Head], paper: bool, task: Task, rows: int) -> TuningConfig:
    """Pick fine-tuning's settings out of `settings`.

    Automatic epochs fall with the square root of the training rows.
    """
    rate = IGFE_RATE if task.paired else CMLTNET_RATE
    chosen = {**kind.paper, "backbone_lr": rate, "size": "native", **settings} if paper else dict(settings)
    if chosen.get("backbone_lr") == "auto":
        del chosen["backbone_lr"]
    if not str(chosen.get("unfreeze", "all")).isdecimal() and chosen.get("unfreeze", "all") != "all":
        raise FeatcacheError(f"Cannot unfreeze {chosen['unfreeze']!r}; give --unfreeze all, or a number of blocks.")
    if chosen.get("epochs") in (None, "auto"):
        chosen["epochs"] = max(3, round(min(30, 600 / math.sqrt(rows))))
    return validated(TuningConfig, {key: chosen[key] for key in chosen.keys() & TuningConfig.model_fields}, "setting")
