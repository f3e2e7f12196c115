"""What `run.json` holds. Later releases must read every format, so fields are only ever added, with defaults."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeVar

from featcache.data.images.ranges import PixelRange
from featcache.tasks import Metric, StoredTask

from ..evaluation.intervals import Estimate, OverSplits
from .charts import Figure

FORMAT, FORMAT_WITHOUT_FINAL = 3, 2
"""Format 3 adds only the final head, which an older release would silently ignore. A run without one has format 2."""
Scored = TypeVar("Scored", Estimate, OverSplits)

Validation = Literal["given", "hold-out", "folds", "none"]
"""Where the validation rows come from. After a hold-out or folds, the heads are fitted on all rows outside test."""


@dataclass(frozen=True)
class Spread:
    """The mean of a score over the seeds, from 0 to 1. It has a 95% interval if there are enough groups for one."""

    mean: float
    std: float | None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, estimate: Estimate | OverSplits) -> Self:
        std = float(estimate.scores.std(ddof=1)) if len(estimate.scores) > 1 else None
        return cls(estimate.mean, std, *estimate.interval() or ())


@dataclass(frozen=True)
class Gain:
    """A difference from the baseline, with its paired 95% interval if there are enough groups for one."""

    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        if self.low is None or self.high is None:
            return False
        return min(self.low, self.mean) > 0 or max(self.high, self.mean) < 0

    @classmethod
    def of(cls, estimate: Scored, baseline: Scored) -> Self:
        return cls(estimate.mean - baseline.mean, *estimate.over(baseline) or ())


@dataclass(frozen=True)
class Point:
    """One epoch of a training curve. `val` is the run's metric, where it was measured."""

    stage: str
    epoch: int
    loss: float | None
    val: float | None


@dataclass(frozen=True)
class Repeat:
    """The fit of one seed. In format 1, every fold of a seed had its own `Repeat`."""

    seed: int
    fold: int
    val: float | None
    threshold: float
    """The decision threshold on the logits, for multi-label tasks and pairs."""
    seconds: float
    curve: list[Point]


@dataclass(frozen=True)
class Encoder:
    """What is needed to compute the same features again, and to notice when features differ from them."""

    name: str
    source: str | None
    identity: str
    width: int
    text_layer: int | None = None
    pixel_range: PixelRange = None


@dataclass(frozen=True)
class Tuning:
    """How a variant was fine-tuned. Its encoders are folders in the run, and replace those of the same names."""

    settings: dict[str, Any]
    backbones: list[Encoder]
    text_encoders: list[Encoder]


@dataclass(frozen=True)
class Thinned:
    """The training rows at one size. The fields mean what those of `Record` do."""

    rows: int
    counts: list[int]
    groups: list[str]
    bounds: tuple[int, int]


@dataclass(frozen=True)
class Abstention:
    """The checksums of the files from which "unsure" and "none of these" get their thresholds: see `held_out.py`."""

    held_out: str
    gaussians: str | None
    """Pairs have none."""


@dataclass(frozen=True)
class Final:
    """A variant's head as fitted again on all labelled rows, in `variants/N/final/`. No score is of this head."""

    rows: int
    checksum: str
    abstention: Abstention | None
    resolved: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """One variant. Its files are in `variants/N/`, where N is its position in the run."""

    name: str
    head: str
    own_head: bool
    """Whether the head's code is the user's. The run holds none of it."""
    config: dict[str, Any]
    backbones: list[str]
    failure: str | None = None
    repeats: list[Repeat] = field(default_factory=list)
    scores: dict[str, Spread] = field(default_factory=dict)
    by_group: dict[str, dict[str, Spread]] = field(default_factory=dict)
    by_class: list[float | None] = field(default_factory=list)
    gain: Gain | None = None
    tuning: Tuning | None = None
    head_file: str | None = None
    """A digest of the file that a user's head came from."""
    checksum: str | None = None
    """The checksum of the variant's `head.json`."""
    resolved: dict[str, Any] = field(default_factory=dict)
    """The values that were chosen from the data and the machine, such as the batch size."""
    uses: list[str] = field(default_factory=list)
    """What the head learned from beside image vectors and labels, such as "class names"."""
    explains: bool = False
    """Whether the head has an `explain_` hook, and so may show more than one map of the prediction."""
    spaces: list[str] = field(default_factory=list)
    """The names of the spaces that the head offers for a t-SNE."""
    figures: list[Figure] = field(default_factory=list)
    tuned: str = ""
    """The values that were chosen on validation, as in "lr=0.01"."""
    size: str = ""
    """How its training rows were thinned, as in "shots=4". Its name then ends in a slash and this."""
    thinned: Thinned | None = None
    rows: dict[str, int] = field(default_factory=dict)
    """How many scored rows there are in "all", and how many have a "head", a "medium" or a "tail" class."""
    rows_by_group: dict[str, dict[str, int]] = field(default_factory=dict)
    """The same counts for each value of `by_group`."""
    abstention: Abstention | None = None
    """Retrieval has none, nor has a run of an older release."""
    final: Final | None = None

    @property
    def stem(self) -> str:
        """The name without the size."""
        return self.name.removesuffix(f"/{self.size}") if self.size else self.name

    @property
    def kept(self) -> Repeat:
        """The repeat whose weights and predictions the run holds: the best on validation, or the first in a tie."""
        return max(self.repeats, key=lambda repeat: repeat.val or 0)


@dataclass(frozen=True)
class Record:
    format: int
    versions: dict[str, str]
    device: str
    cache: str
    fingerprint: str
    """A hash of the cache's features and of the rows, labels, words and splits that were used."""
    plan: dict[str, Any]
    task: StoredTask
    metric: Metric
    split: Literal["test", "val"]
    """The rows that were scored."""
    rows: dict[str, int]
    """Counts: the rows in "train", "val" and "test"; those "set aside" at extraction; the scored rows that were "seen",
    as they share a group with a training or validation row; and the "groups" that the scored rows form.
    Retrieval also has the "images" and the "texts" of the gallery.
    """
    classes: list[str]
    counts: list[int]
    groups: list[str]
    bounds: tuple[int, int]
    by: str | None
    backbones: list[Encoder]
    text_encoders: list[Encoder]
    baseline: str
    results: list[Result]
    notes: list[str]
    chosen: str | None = None
    """The variant that `predict` uses, and that the report is about."""
    validation: Validation = "given"
    size: str = ""
    """The largest of the variants' sizes. `rows`, `counts`, `groups`, `bounds`, `baseline` and `chosen` are for it."""

    @property
    def sizes(self) -> list[str]:
        """The variants' sizes, by rising number. A run that was not thinned has one, which is empty."""
        return sorted({result.size for result in self.results}, key=lambda size: float(size.partition("=")[2] or 0))

    @property
    def refitted(self) -> Result | None:
        """The variant that has a final head, if any."""
        return next((result for result in self.results if result.final), None)

    @property
    def splits(self) -> int:
        """The number of splits over which the scores are means. The draws of a run that was not thinned are splits."""
        return 1 if self.size else int(self.plan.get("draws", 1))

    def at(self, result: Result) -> Self:
        """The record with `size`, `rows`, `counts`, `groups`, `bounds` and `baseline` for the size of `result`."""
        moved = replace(self, size=result.size, baseline=self.baseline_of(result))
        if (thinned := result.thinned) is None:
            return moved
        rows = self.rows | {"train": thinned.rows}
        return replace(moved, rows=rows, counts=thinned.counts, groups=thinned.groups, bounds=thinned.bounds)

    def baseline_of(self, result: Result) -> str:
        """The name of the baseline at the result's own size."""
        return self.baseline.removesuffix(self.size) + result.size
