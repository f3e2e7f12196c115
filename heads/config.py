"""Settings that all heads share. A head's own config adds to them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from featcache.errors import FeatcacheError, unknown
from featcache.tasks import Task

Validated = TypeVar("Validated", bound=BaseModel)
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @property
    def chooses_on_validation(self) -> bool:
        """Whether fitting needs validation rows that it does not train on."""
        return False

    def idle(self, task: Task) -> dict[str, str]:
        """The settings that the others leave without effect, each with what it would take."""
        return {}


class WordsConfig(Config):
    """For heads that learn from words."""

    words: Literal["real", "shuffled", "none"] = "real"
    """The controls: shuffled between the training rows, or taken away with the head's size unchanged."""
    vocabulary: PositiveInt = 1000
    """How many of the training rows' commonest words are kept."""


class DescentConfig(Config):
    """How gradient descent goes, on cached features or on live ones. `None` means chosen from the data."""

    optimizer: Literal["adamw", "adam"] = "adamw"
    schedule: Literal["one-cycle", "step"] = "one-cycle"
    """`one-cycle` is a linear warm-up over the first tenth, and then a cosine decay."""
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    lr: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.3
    keep: Literal["last", "best"] = "last"
    """Which epoch's weights: the last, or the best on validation with the starting point as a candidate."""
    noise: NonNegativeFloat = 0.4
    """Gaussian noise on the image vectors, relative to their spread."""
    dropout: Fraction = 0.1
    """Dropout on the image vectors."""
    mixup: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Each row takes a share of another, drawn uniformly up to this bound. It is not the α of a Beta distribution."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` trains in bfloat16 where the device has it natively. Scoring is always in float32."""


class TrainingConfig(DescentConfig):
    """For heads that learn by gradient."""

    loss: str = "logit-adjusted"
    loss_settings: dict[str, Any] = {}
    """Those of a user's loss."""
    sampler: Literal["shuffle", "cb-resample"] = "shuffle"
    tau: NonNegativeFloat | None = None
    """Logit adjustment's strength; by default what the metric asks for."""
    gamma: NonNegativeFloat = 2.0
    """Focal loss's exponent."""
    alpha: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Focal loss's weight of positives, against 1 - alpha for negatives; multi-label and pairs only."""
    beta: Fraction = 0.999
    """Class-balanced weights go from equal at 0 to inverse frequency near 1."""
    views: bool = True
    """Whether to draw on the cache's augmented views."""

    @property
    def chooses_on_validation(self) -> bool:
        return self.keep == "best"

    def idle(self, task: Task) -> dict[str, str]:
        idle = {"alpha": "several labels or pairs"} if task.exclusive else {}
        return idle | ({"mixup": "classes, not pairs"} if task.paired else {})


class TokensConfig(TrainingConfig):
    """For heads that read the token states of pairs."""

    text: str | None = None
    """The text encoder whose states are read; by default the first in the cache that has them."""


def validated(model: type[Validated], values: Mapping[str, Any], noun: str) -> Validated:
    """`model` made from `values`, or one sentence on the first that is wrong."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key, cause = ".".join(map(str, problem["loc"])), problem["msg"]
        if problem["type"] == "extra_forbidden":
            raise unknown(noun, key, model.model_fields) from None
        cause = cause.replace("Input", "it")
        raise FeatcacheError(f"The {noun} {key} cannot be {problem['input']!r}: {cause}.") from None
