"""95% intervals for a score, and for the difference between two variants' scores on the same rows.

Two things make a score uncertain: which groups happened to be scored, and the seeds. The first is measured by a
jackknife that leaves out one group at a time. A bootstrap would be too narrow here, since it sees no variance in a
class with one scored row and only half of it in a class with two. Each of the two variances gets Student's t for the
few values that it rests on, and the two margins are added in squares (Banerjee's interval).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from featcache.heads.metrics import ClassScores, ratio

FEWEST_GROUPS = 10
FEWEST_EFFECTIVE = 5
"""Groups count by their weight in the score: beside one class of 1,000 rows, a class of one row leaves just 4."""

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """One score of one variant."""

    scores: np.ndarray
    """[seeds]"""
    effects: np.ndarray
    """[seeds, units] how far leaving out each unit moves the score. Their squares add up to its variance."""
    shares: np.ndarray
    """[units] each unit's weight in the score."""

    @classmethod
    def of(cls, seeds: Sequence[ClassScores]) -> Self:
        """From each seed's jackknife samples."""
        first = seeds[0]
        leverage = 1 - ratio(first.support[1:], np.broadcast_to(first.support[0], first.support[1:].shape), 1)
        shares = leverage @ first.weights[0]
        shares = shares / (shares.sum() or 1)
        # Leaving out a share h of a class overstates the variance by a factor 1 / (1 - h), as HC3 does beside HC2.
        damping = np.sqrt(np.where(leverage < 1, 1 - leverage, 1))
        effects = []
        for seed in seeds:
            whole, values = seed.mean()[0], seed.values
            if seed.weights.dtype == bool:
                damped = ClassScores(values[0] + (values[1:] - values[0]) * damping, seed.weights[1:], seed.support)
                effects.append(damped.mean() - whole)
            else:
                effects.append((seed.mean()[1:] - whole) * np.sqrt((1 - shares).clip(0)))
        return cls(np.array([seed.mean()[0] for seed in seeds]), np.array(effects), shares)

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    def interval(self) -> Interval | None:
        """Wilson's, for as many coin flips as would leave the same margin. So it stays between 0 and 1, and is not
        empty for a score of 100%."""
        if not self._is_enough():
            return None
        mean, margin = self.mean, self._margin(self.scores, self.effects)
        ratio_of_margins = margin**2 / (mean * (1 - mean)) if 1e-9 < mean < 1 - 1e-9 else 0
        spread = ratio_of_margins or _quantile(self._effective - 1) ** 2 / self._effective  # t² / flips
        centre, half = mean + spread / 2, np.sqrt(spread * max(mean * (1 - mean), 0) + spread**2 / 4)
        return _rounded((centre - half) / (1 + spread), (centre + half) / (1 + spread))

    def over(self, other: "Estimate") -> Interval | None:
        """For this score less `other`. Equal seeds draw the same random numbers, so they are compared one to one."""
        if not self._is_enough() or not other._is_enough():
            return None
        if len({len(self.scores), len(other.scores)} - {1}) < 2:
            margin = self._margin(self.scores - other.scores, self.effects - other.effects)
        else:
            rows = _margin_of_rows(self.effects.mean(0) - other.effects.mean(0))
            margin = float(np.linalg.norm([rows, *(_margin_of_seeds(e.scores, e.effects) for e in (self, other))]))
        return _rounded(self.mean - other.mean - margin, self.mean - other.mean + margin)

    @property
    def _effective(self) -> float:
        return 1 / np.square(self.shares).sum()

    def _is_enough(self) -> bool:
        defined = np.isfinite(self.scores).all() and np.isfinite(self.effects).all()
        return bool(defined and np.count_nonzero(self.shares) >= FEWEST_GROUPS and self._effective >= FEWEST_EFFECTIVE)

    def _margin(self, scores: np.ndarray, effects: np.ndarray) -> float:
        return float(np.hypot(_margin_of_rows(effects.mean(0)), _margin_of_seeds(scores, effects)))


def _margin_of_rows(effects: np.ndarray) -> float:
    """The degrees of freedom are Satterthwaite's: few if a few units hold most of the variance."""
    squares = np.square(effects)
    if not (variance := squares.sum()) > 1e-18:
        return 0.0
    freedom = 2 / max(np.square(squares / variance).sum() - 1 / len(squares), 1e-9)
    return _quantile(min(freedom, len(squares) - 1)) * variance**0.5


def _margin_of_seeds(scores: np.ndarray, effects: np.ndarray) -> float:
    """Seeds also differ by their luck on single rows, which the jackknife has counted already.

    A few seeds often show less of that luck than there is. Taking out all of it would then hide their real variance, so
    only as much is taken out as they show seven times in ten.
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
    """Rounding error must not pass for a gain."""
    return round(float(low), 6), round(float(high), 6)
