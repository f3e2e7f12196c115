"""What `run.json` holds. Later releases must read every format, so fields are only ever added, with defaults."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from featcache.heads.metrics import Metric
from featcache.tables.table import Task

FORMAT = 1


@dataclass(frozen=True)
class Spread:
    """A score between 0 and 1 over repeats: seeds, and folds if there are any."""

    mean: float
    std: float | None


@dataclass(frozen=True)
class Gain:
    """A difference from the baseline, with its 95% paired bootstrap interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, mean: float, differences: np.ndarray) -> Self | None:
        """`differences` [resamplings] are between two variants' scores on the same resamplings."""
        if np.isnan(differences).all():
            return None
        low, high = np.nanpercentile(differences, [2.5, 97.5]).round(6)  # rounding error must not pass for a gain
        return cls(mean, float(low), float(high))


@dataclass(frozen=True)
class Point:
    """One epoch of a training curve. `val` is the run's metric, where it was measured."""

    stage: str
    epoch: int
    loss: float | None
    val: float | None


@dataclass(frozen=True)
class Repeat:
    seed: int
    fold: int
    val: float
    threshold: float
    """The cut on the logits, for multi-label and pairs."""
    seconds: float
    curve: list[Point]


@dataclass(frozen=True)
class Encoder:
    """Enough to get the same features again, and to notice when they are not the same."""

    name: str
    source: str | None
    identity: str
    width: int
    text_layer: int | None = None


@dataclass(frozen=True)
class Tuning:
    """How a variant was fine-tuned. These encoders, whose sources are folders in the run, replace their namesakes."""

    settings: dict[str, Any]
    backbones: list[Encoder]
    text_encoders: list[Encoder]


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

    @property
    def kept(self) -> Repeat:
        """The repeat whose weights and predictions the run holds: the first of those best on validation."""
        return max(self.repeats, key=lambda repeat: repeat.val)


@dataclass(frozen=True)
class Record:
    format: int
    versions: dict[str, str]
    device: str
    cache: str
    fingerprint: str
    """Of the cache's features and the rows, labels, words and splits that were used."""
    plan: dict[str, Any]
    task: Task
    metric: Metric
    split: Literal["test", "val"]
    """The rows that were scored."""
    rows: dict[str, int]
    """How many were in "train", "val" and "test", were "set aside", and were scored though "seen" in training."""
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
