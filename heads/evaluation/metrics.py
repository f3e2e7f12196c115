"""Scores of predictions, equal to scikit-learn's, on all rows and with each unit of them left out in turn.

A unit is a group of rows, or a random batch of groups. Scores and intervals thus come from the same code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from featcache.tasks import Metric, Task

CURVE_STEPS = 200
"""When units are left out, a class's precision-recall or ROC curve is read at no more thresholds than this."""


@dataclass(frozen=True)
class Jackknife:
    """The jackknife's samples. The first is all the rows, and each of the others leaves out one unit."""

    units: np.ndarray
    """[ways, rows] each row's unit, for each way of grouping the rows. No two ways share a unit's number."""
    ways: np.ndarray
    """[units] the way to which each unit belongs. It is empty if only the plain score is wanted."""
    groups: np.ndarray | None = None
    """[ways, rows] each row's group, if a unit is a batch of them."""

    @classmethod
    def whole(cls, rows: int) -> Self:
        return cls(np.zeros((1, rows), np.intp), np.zeros(0, np.intp))

    @classmethod
    def of(cls, groupings: Sequence[np.ndarray], truth: np.ndarray) -> Self:
        """Each group is a unit. Very many groups are dealt into random batches first, which bounds the work."""
        most, units, ways = int(np.clip(5e5 / truth.sum(0).clip(1, CURVE_STEPS).sum(), 100, 1000)), [], list[int]()
        groups = np.array([pd.factorize(grouping)[0] for grouping in groupings])
        for way, (numbers, count) in enumerate(zip(groups, groups.max(1, initial=-1) + 1, strict=True)):
            units.append(len(ways) + np.random.default_rng(0).permutation(count)[numbers] % most)
            ways += [way] * min(count, most)
        return cls(np.array(units), np.array(ways, np.intp), groups if groups.max(initial=0) >= most else None)

    def count(self, rows: np.ndarray, bins: np.ndarray, size: int, *, cumulative: bool = False) -> np.ndarray:
        """[samples, size]: how many of `rows` lie in each bin, or in it and the bins before."""
        units = max(len(self.ways), 1)
        table = np.bincount((self.units[:, rows] * size + bins).ravel(), minlength=units * size).reshape(units, size)
        table = table.cumsum(1) if cumulative else table
        counts = np.tile(table.sum(0) / len(self.units), (1 + len(self.ways), 1))
        counts[1:] -= table[: len(self.ways)]
        return counts

    def total(self, flags: np.ndarray) -> np.ndarray:
        """[samples, classes]: the column sums of `flags` [rows, classes]."""
        rows, columns = np.divmod(np.flatnonzero(flags), flags.shape[1])
        return self.count(rows, columns, flags.shape[1])


@dataclass(frozen=True)
class Outcome:
    """The true labels and the predictions, each [rows, classes]. Pairs have the classes NO and YES."""

    truth: np.ndarray
    scores: np.ndarray
    decisions: np.ndarray

    @classmethod
    def of(cls, task: Task, truth: np.ndarray, margins: np.ndarray) -> Self:
        """`margins` are the logits minus the threshold."""
        return cls(*task.outcome(truth, margins))

    def by_class(self, metric: Metric, jackknife: Jackknife | None = None) -> "ClassScores":
        jackknife = jackknife or Jackknife.whole(len(self.truth))
        support = jackknife.total(self.truth)
        scored = partial(ClassScores, support=support, truth=self.truth, columns=np.arange(self.truth.shape[1]))
        if metric in ("map", "roc-auc"):
            measure = _average_precision if metric == "map" else _roc_auc
            values = np.full(support.shape, np.nan)
            for column, (truth, scores) in enumerate(zip(_columns(self.truth), _columns(self.scores), strict=True)):
                if truth.any():
                    ranking = _Ranking(truth, scores)
                    values[:, column] = measure(ranking.counted(jackknife))
                    if ranking.is_coarse(jackknife):
                        values[:, column] += measure(ranking.counted(Jackknife.whole(len(truth)))) - values[0, column]
            return scored(np.nan_to_num(values), (support > 0) & ~np.isnan(values))
        hits = jackknife.total(self.truth & self.decisions)
        if metric == "macro-f1":
            both = support + jackknife.total(self.decisions)
            return scored(ratio(2 * hits, both), both > 0)
        return scored(ratio(hits, support), support if metric == "accuracy" else support > 0)

    def score(self, task: Task, metric: Metric) -> float:
        """The metric over all classes; NaN if it is undefined on these rows."""
        return float(self.by_class(metric).of(task.averaged(metric)).mean()[0])


@dataclass(frozen=True)
class ClassScores:
    """A metric for each class in each jackknife sample. The first three fields are [samples, classes]."""

    values: np.ndarray
    weights: np.ndarray
    """Each class's weight in the mean: whether it is present, or for accuracy its rows."""
    support: np.ndarray
    """The rows that truly have the class."""
    truth: np.ndarray
    columns: np.ndarray
    """The outcome's whole truth, and [classes] which of its columns these are."""

    def of(self, classes: np.ndarray | slice) -> Self:
        chosen = self.values[:, classes], self.weights[:, classes], self.support[:, classes]
        return type(self)(*chosen, self.truth, self.columns[classes])

    def shares_of(self, groups: np.ndarray) -> np.ndarray:
        """[groups] each group's weight in the mean, given each row's group number."""
        of_a_row = np.zeros(self.truth.shape[1])
        of_a_row[self.columns] = ratio(self.weights[0], self.support[0])
        rows, columns = np.divmod(np.flatnonzero(self.truth), len(of_a_row))
        shares = np.bincount(groups[rows], of_a_row[columns])
        return shares / (shares.sum() or 1)

    def mean(self) -> np.ndarray:
        """[samples] NaN where no class has rows."""
        return ratio((self.values * self.weights).sum(1), self.weights.sum(1), np.nan)


def ratio(top: np.ndarray, bottom: np.ndarray, empty: float = 0.0) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(top.shape, empty, np.result_type(top, np.float32)), where=bottom > 0)


def _columns(matrix: np.ndarray) -> np.ndarray:
    """The transpose, contiguous. Copying it in blocks that fit the processor's cache is several times faster."""
    return np.concatenate([matrix[start : start + 1024].T.copy() for start in range(0, len(matrix), 1024)], axis=1)


class _Ranking:
    """One class's rows from the highest score down, with a threshold at the score of each positive."""

    def __init__(self, truth: np.ndarray, scores: np.ndarray) -> None:
        self.order = (-scores).argsort()
        self.negated, self.positive = -scores[self.order], truth[self.order]
        self._cuts = np.unique(self.negated[self.positive])

    def is_coarse(self, jackknife: Jackknife) -> bool:
        return len(jackknife.ways) > 0 and len(self._cuts) > CURVE_STEPS

    def counted(self, jackknife: Jackknife) -> "_Counts":
        steps = np.linspace(0, len(self._cuts) - 1, CURVE_STEPS).round().astype(int)
        return _Counts(self, jackknife, self._cuts[steps] if self.is_coarse(jackknife) else self._cuts)


class _Counts:
    """Counts of a ranking's rows above each of some thresholds, in each jackknife sample."""

    def __init__(self, ranking: _Ranking, jackknife: Jackknife, cuts: np.ndarray) -> None:
        self._ranking, self._jackknife, self._cuts, self.positive = ranking, jackknife, cuts, ranking.positive
        self.hits = self.above(self.positive)
        self.gained = np.diff(self.hits, prepend=np.zeros_like(self.hits[:, :1]))

    def above(self, chosen: np.ndarray | slice, *, ties: bool = True) -> np.ndarray:
        """[samples, cuts]: how many rows, of those `chosen` by rank, score above each cut."""
        ends = np.searchsorted(self._ranking.negated[chosen], self._cuts, "right" if ties else "left")
        bins = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        return self._jackknife.count(self._ranking.order[chosen][: ends[-1]], bins, len(ends), cumulative=True)

    def total(self, chosen: np.ndarray) -> np.ndarray:
        """[samples] how many of the `chosen` rows each sample has."""
        return self._jackknife.count(self._ranking.order[chosen], np.zeros(chosen.sum(), np.intp), 1)[:, 0]


def _average_precision(counts: _Counts) -> np.ndarray:
    precision = counts.hits / counts.above(slice(None)).clip(min=1)
    return ratio((counts.gained * precision).sum(1), counts.hits[:, -1], np.nan)


def _roc_auc(counts: _Counts) -> np.ndarray:
    negative = ~counts.positive
    mistakes = (counts.gained * (counts.above(negative) + counts.above(negative, ties=False)) / 2).sum(1)
    return 1 - ratio(mistakes, counts.hits[:, -1] * counts.total(negative), np.nan)
