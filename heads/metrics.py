"""Scores of predictions, equal to scikit-learn's, for many resamplings of the rows at once.

Rows fall into units (pictures, or groups of them), and a resampling says how often it drew each unit. The plain
score is the resampling that draws every unit once, so estimates and their intervals come from the same code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from featcache.errors import FeatcacheError
from featcache.tables.table import Task

Metric = Literal["balanced-accuracy", "accuracy", "macro-f1", "map", "roc-auc"]
METRICS: dict[Task, tuple[Metric, ...]] = {
    "single": ("balanced-accuracy", "accuracy", "macro-f1"),
    "multi": ("map", "macro-f1"),
    "pairs": ("macro-f1", "accuracy", "map", "roc-auc"),
}
"""Each task's metrics, the default first."""
RESAMPLINGS = 1000
CURVE_STEPS = 200
"""When resampled, a class's precision-recall or ROC curve is read at no more thresholds than this."""


@dataclass(frozen=True)
class Resampling:
    units: np.ndarray
    """[rows] each row's unit."""
    draws: np.ndarray
    """[resamplings, units] how often each unit was drawn."""

    @classmethod
    def whole(cls, rows: int) -> Self:
        return cls(np.zeros(rows, np.intp), np.ones((1, 1)))

    @classmethod
    def bootstrap(cls, pictures: np.ndarray, truth: np.ndarray) -> Self:
        """Draw pictures with replacement. Large sets are dealt into random groups first, which bounds the work.

        The first resampling draws everything once, which shows what reading curves at few thresholds costs.
        """
        random = np.random.default_rng(0)
        distinct, numbers = np.unique(pictures, return_inverse=True)
        count = min(len(distinct), int(np.clip(2e6 / truth.sum(0).clip(1, CURVE_STEPS).sum(), 100, 2000)))
        draws = random.multinomial(count, np.full(count, 1 / count), RESAMPLINGS)
        draws[0] = 1
        return cls(random.permutation(len(distinct))[numbers] % count, draws.astype(np.float32))

    def count(self, rows: np.ndarray, bins: np.ndarray, size: int, *, cumulative: bool = False) -> np.ndarray:
        """[resamplings, size]: how many drawn `rows` lie in each bin, or in it and the bins before."""
        units = self.draws.shape[1]
        table = np.bincount(self.units[rows] * size + bins, minlength=units * size).reshape(units, size)
        return self.draws @ (table.cumsum(1) if cumulative else table).astype(self.draws.dtype)

    def total(self, flags: np.ndarray) -> np.ndarray:
        """[resamplings, classes]: the column sums of `flags` [rows, classes]."""
        rows, columns = np.divmod(np.flatnonzero(flags), flags.shape[1])
        return self.count(rows, columns, flags.shape[1])


@dataclass(frozen=True)
class Outcome:
    """Answers beside predictions, each [rows, classes]. Pairs have the classes NO and YES."""

    truth: np.ndarray
    scores: np.ndarray
    decisions: np.ndarray
    _whole: dict[Metric, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, task: Task, truth: np.ndarray, margins: np.ndarray) -> Self:
        """`margins` are logits less the threshold."""
        decisions = decide(task, margins)
        if task == "pairs":
            return cls(np.hstack([~truth, truth]), np.hstack([-margins, margins]), np.hstack([~decisions, decisions]))
        return cls(truth, margins, decisions)

    def subset(self, rows: np.ndarray) -> Self:
        return type(self)(self.truth[rows], self.scores[rows], self.decisions[rows])

    def by_class(self, metric: Metric, resampling: Resampling | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each class's score and its weight in the mean, both [resamplings, classes]. An absent class weighs 0."""
        if resampling is None:
            if metric not in self._whole:
                self._whole[metric] = self.by_class(metric, Resampling.whole(len(self.truth)))
            return self._whole[metric]
        support = resampling.total(self.truth)
        if metric in ("map", "roc-auc"):
            measure = _average_precision if metric == "map" else _roc_auc
            values = np.full(support.shape, np.nan, support.dtype)
            for column, (truth, scores) in enumerate(zip(_columns(self.truth), _columns(self.scores), strict=True)):
                if truth.any():
                    values[:, column] = measure(_Ranking(truth, scores, resampling))
            return np.nan_to_num(values), (support > 0) & ~np.isnan(values)
        hits = resampling.total(self.truth & self.decisions)
        if metric == "macro-f1":
            both = support + resampling.total(self.decisions)
            return ratio(2 * hits, both), both > 0
        return ratio(hits, support), support if metric == "accuracy" else support > 0

    def score(self, task: Task, metric: Metric, resampling: Resampling | None = None) -> np.ndarray:
        """[resamplings] the metric over all classes."""
        values, weights = self.by_class(metric, resampling)
        ranked_pairs = task == "pairs" and metric == "map"  # precision is asked of YES alone
        return mean_over(values, weights, np.array([1]) if ranked_pairs else slice(None))


def metric_for(task: Task, asked: Metric | None) -> Metric:
    if asked not in (None, *METRICS[task]):
        raise FeatcacheError(f"The metric {asked} does not suit this task; choose from {', '.join(METRICS[task])}.")
    return asked or METRICS[task][0]


def mean_over(values: np.ndarray, weights: np.ndarray, classes: np.ndarray | slice) -> np.ndarray:
    """[resamplings] the weighted mean over some classes; NaN if none of them has rows."""
    return ratio((values * weights)[:, classes].sum(1), weights[:, classes].sum(1), np.nan)


def decide(task: Task, margins: np.ndarray) -> np.ndarray:
    """[rows, classes] booleans: the best class when single-label, else all above the threshold."""
    if task == "single":
        return margins.argmax(1)[:, None] == np.arange(margins.shape[1])
    return margins > 0


def labels_of(task: Task, margins: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Each row's prediction as it is written in a table."""
    names = np.array(classes, dtype=object)
    if task == "single":
        return names[margins.argmax(1)].tolist()
    return ["|".join(names[row]) or ("NO" if task == "pairs" else "") for row in decide(task, margins)]


def ratio(top: np.ndarray, bottom: np.ndarray, empty: float = 0.0) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(top.shape, empty, np.result_type(top, np.float32)), where=bottom > 0)


def _columns(matrix: np.ndarray) -> np.ndarray:
    """The transpose, contiguous. Copying it in blocks that fit the processor's cache is several times faster."""
    return np.concatenate([matrix[start : start + 1024].T.copy() for start in range(0, len(matrix), 1024)], axis=1)


class _Ranking:
    """One class's rows from the best score down, cut at each score that a positive has."""

    def __init__(self, truth: np.ndarray, scores: np.ndarray, resampling: Resampling) -> None:
        self._resampling, self._order = resampling, (-scores).argsort()
        self._negated, self.positive = -scores[self._order], truth[self._order]
        self._cuts = np.unique(self._negated[self.positive])
        if len(resampling.draws) > 1 and len(self._cuts) > CURVE_STEPS:
            self._cuts = self._cuts[np.linspace(0, len(self._cuts) - 1, CURVE_STEPS).round().astype(int)]
        self.hits = self.above(self.positive)
        self.gained = np.diff(self.hits, prepend=np.zeros_like(self.hits[:, :1]))

    def above(self, chosen: np.ndarray | slice, *, ties: bool = True) -> np.ndarray:
        """[resamplings, cuts]: how many drawn rows, of those `chosen` by rank, score above each cut."""
        ends = np.searchsorted(self._negated[chosen], self._cuts, "right" if ties else "left")
        bins = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        return self._resampling.count(self._order[chosen][: ends[-1]], bins, len(ends), cumulative=True)

    def total(self, chosen: np.ndarray) -> np.ndarray:
        """[resamplings]"""
        return self._resampling.count(self._order[chosen], np.zeros(chosen.sum(), np.intp), 1)[:, 0]


def _average_precision(ranking: _Ranking) -> np.ndarray:
    precision = ranking.hits / ranking.above(slice(None)).clip(min=1)
    return ratio((ranking.gained * precision).sum(1), ranking.hits[:, -1], np.nan)


def _roc_auc(ranking: _Ranking) -> np.ndarray:
    negative = ~ranking.positive
    mistakes = (ranking.gained * (ranking.above(negative) + ranking.above(negative, ties=False)) / 2).sum(1)
    return 1 - ratio(mistakes, ranking.hits[:, -1] * ranking.total(negative), np.nan)
