"""95% intervals for a score, and for the difference between two variants' scores on the same rows.

Two things make a score uncertain: which groups happened to be scored, and the seeds. The first is measured by a
jackknife that leaves out one group at a time. A bootstrap would be too narrow here, since it sees no variance in a
class with one scored row and only half of it in a class with two. Each standard error is multiplied by Student's t for
its degrees of freedom, and the two margins are added in quadrature (Banerjee's interval).

Pairs can share an image with some rows and a text with others. The jackknife is then run in three ways: by image, by
text and by both. The variance is the first plus the second minus the third (two-way clustering).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from .metrics import ClassScores, Jackknife, ratio

FEWEST_GROUPS = 10
FEWEST_EFFECTIVE = 5
"""The least effective number of groups, by their weights in the score. Classes of 1,000 rows and of 1 give just 4."""
PRIOR_GROUPS = 10
"""The weight, in groups, of the prior that a score has binomial variance, against the variance that is observed."""

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """One score of one variant."""

    scores: np.ndarray
    """[seeds]"""
    effects: np.ndarray
    """[seeds, units] how far leaving out each unit moves the score. Their squares add up to its variance."""
    shares: np.ndarray
    """[units] each unit's weight in the score, among the units of the same way of grouping."""
    ways: np.ndarray
    """[units] as in `Jackknife`."""
    group_shares: Sequence[np.ndarray] = field(default=(), kw_only=True)
    """Where the units are batches: for each way of grouping, the weights of the groups themselves."""

    @classmethod
    def of(cls, seeds: Sequence[ClassScores], jackknife: Jackknife) -> Self:
        """Build the estimate from each seed's scores on the jackknife samples."""
        first = seeds[0]
        leverage = 1 - ratio(first.support[1:], np.broadcast_to(first.support[0], first.support[1:].shape), 1)
        shares = leverage @ first.weights[0]
        shares = shares * len(jackknife.units) / (shares.sum() or 1)
        # Leaving out a share h of a class overstates the variance by a factor 1 / (1 - h), as HC3 does beside HC2.
        damping = np.sqrt(np.where(leverage < 1, 1 - leverage, 1))
        effects = []
        for seed in seeds:
            whole, values = seed.mean()[0], seed.values
            if seed.weights.dtype == bool:
                damped = replace(seed, values=values[0] + (values[1:] - values[0]) * damping, weights=seed.weights[1:])
                effects.append(damped.mean() - whole)
            else:
                effects.append((seed.mean()[1:] - whole) * np.sqrt((1 - shares).clip(0)))
        scores = np.array([seed.mean()[0] for seed in seeds])
        of_groups = () if jackknife.groups is None else [first.shares_of(groups) for groups in jackknife.groups]
        return cls(scores, np.array(effects), shares, jackknife.ways, group_shares=of_groups)

    def by_draw(self, draws: int) -> Self:
        """With the mean of each draw's seeds in place of the seeds. Seeds that share their rows are not independent."""
        scores, effects = (
            values.reshape(draws, -1, *values.shape[1:]).mean(1) for values in (self.scores, self.effects)
        )
        return replace(self, scores=scores, effects=effects)

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    def interval(self) -> Interval | None:
        """Wilson's interval, which stays between 0 and 1, for the number of binomial trials that gives the same margin.

        A few rows that all happen to be right show no variance at all. So where few groups carry the weight, the margin
        is raised towards the binomial margin for one trial per effective group.
        """
        if not self._is_enough():
            return None
        mean, squares = (
            float(np.clip(self.mean, 0, 1)),
            np.square(min(self.group_shares or self._shares, key=_effective)),
        )
        binomial = _quantile(1 / squares.sum() - 1) ** 2 * squares.sum()  # each spread is t² / trials
        margin = self._margin(self.scores, self.effects)
        observed = margin**2 / (mean * (1 - mean)) if 1e-9 < mean < 1 - 1e-9 else binomial
        prior_weight = PRIOR_GROUPS / (PRIOR_GROUPS + squares.sum() ** 2 / np.square(squares).sum())
        spread = observed + prior_weight * max(binomial - observed, 0)
        centre, half = mean + spread / 2, np.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
        return _rounded((centre - half) / (1 + spread), (centre + half) / (1 + spread))

    def over(self, other: "Estimate") -> Interval | None:
        """The interval for this score minus `other`. Equal seeds draw the same random numbers, so they are paired."""
        if not self._is_enough() or not other._is_enough():
            return None
        if len({len(self.scores), len(other.scores)} - {1}) < 2:
            margin = self._margin(self.scores - other.scores, self.effects - other.effects)
        else:
            rows = self._margin(np.zeros(1), (self.effects.mean(0) - other.effects.mean(0))[None])
            margin = math.hypot(rows, *(_margin_of_seeds(e.scores, e.effects[:, e.ways == 0]) for e in (self, other)))
        return _rounded(self.mean - other.mean - margin, self.mean - other.mean + margin)

    @property
    def _shares(self) -> list[np.ndarray]:
        return [self.shares[self.ways == way] for way in np.unique(self.ways)]

    def _is_enough(self) -> bool:
        enough = (np.count_nonzero(s) >= FEWEST_GROUPS and _effective(s) >= FEWEST_EFFECTIVE for s in self._shares)
        return bool(np.isfinite(self.scores).all() and np.isfinite(self.effects).all() and all(enough))

    def _margin(self, scores: np.ndarray, effects: np.ndarray) -> float:
        squares = [_margin_of_rows(effects.mean(0)[self.ways == way]) ** 2 for way in np.unique(self.ways)]
        rows = max(*squares[:2], sum(squares[:2]) - sum(squares[2:]))
        return (rows + _margin_of_seeds(scores, effects[:, self.ways == 0]) ** 2) ** 0.5


@dataclass(frozen=True)
class OverSplits:
    """One score of one variant on several random splits, with Nadeau and Bengio's corrected resampled t interval.

    The splits share their rows, so the variance of the mean is not that of a split over their number.
    """

    scores: np.ndarray
    """[splits]"""
    ratio: np.ndarray
    """[1] the scored rows over the rows that were learned from."""

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    def interval(self) -> Interval | None:
        bounds = self._around(self.scores)
        return bounds and (max(bounds[0], 0), min(bounds[1], 1))

    def over(self, other: "OverSplits") -> Interval | None:
        return self._around(self.scores - other.scores)

    def _around(self, values: np.ndarray) -> Interval | None:
        """There is none if the splits all agree, as a few rows that happen to be right say nothing of the variance."""
        if not np.ptp(values) > 1e-9:
            return None
        margin = _quantile(len(values) - 1) * (values.var(ddof=1) * (1 / len(values) + self.ratio[0])) ** 0.5
        return _rounded(values.mean() - margin, values.mean() + margin)


def stored_fields(kind: type[Estimate | OverSplits]) -> list[str]:
    """The arrays that `over` needs, and that a run therefore keeps."""
    return [each.name for each in fields(kind) if not each.kw_only]


def _effective(shares: np.ndarray) -> float:
    return 1 / np.square(shares).sum()


def _margin_of_rows(effects: np.ndarray) -> float:
    """The margin due to the choice of rows. Satterthwaite's degrees of freedom are few if a few units dominate."""
    squares = np.square(effects)
    if not (variance := squares.sum()) > 1e-18:
        return 0.0
    freedom = 2 / max(np.square(squares / variance).sum() - 1 / len(squares), 1e-9)
    return _quantile(min(freedom, len(squares) - 1)) * variance**0.5


def _margin_of_seeds(scores: np.ndarray, effects: np.ndarray) -> float:
    """The margin due to the seeds, without their noise on single rows, which the jackknife has counted already.

    A few seeds often show less of that noise than there is, and subtracting all of it would then hide their real
    variance. So only its 30th percentile is subtracted, which the seeds exceed seven times in ten.
    """
    from scipy.special import chdtri

    if not (freedom := len(scores) - 1):
        return 0.0
    variance = scores.var(ddof=1) - effects.var(0, ddof=1).sum() * chdtri(freedom, 0.7) / freedom
    return _quantile(freedom) * (max(variance, 0) / len(scores)) ** 0.5


def _quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def _rounded(low: float, high: float) -> Interval:
    """Round the bounds, so that floating-point error is not taken for a gain."""
    return round(float(low), 6), round(float(high), 6)
