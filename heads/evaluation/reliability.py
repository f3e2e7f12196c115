"""Whether a head's probabilities come true as often as they say."""

from dataclasses import dataclass
from typing import Self

import numpy as np

MOST_BINS, ROWS_A_BIN = 10, 20


@dataclass(frozen=True)
class Reliability:
    """Bins of about equal weight, from the lowest probabilities up. The arrays are [bins]."""

    stated: np.ndarray
    """The mean probability."""
    observed: np.ndarray
    """The share that came true."""
    rows: np.ndarray
    error: float
    """The expected calibration error: the weighted mean of the gaps between the two."""
    noise: float
    """The error that exact probabilities would show on this many independent rows, on average."""

    @classmethod
    def of(cls, probabilities: np.ndarray, came_true: np.ndarray, weights: np.ndarray) -> Self:
        """All three are [rows]. Equal probabilities share a bin."""
        count, weights = int(np.clip(len(weights) // ROWS_A_BIN, 1, MOST_BINS)), weights / weights.sum()
        values = np.unique(probabilities, return_inverse=True)[1]
        mass = np.bincount(values, weights)
        bins = np.unique(((mass.cumsum() - mass / 2) * count).astype(int), return_inverse=True)[1][values]
        total, stated, observed = (np.bincount(bins, weights * each) for each in (1, probabilities, came_true))
        variances = np.bincount(bins, weights**2 * probabilities * (1 - probabilities))
        error, noise = np.abs(stated - observed).sum(), np.sqrt(2 / np.pi * variances).sum()
        return cls(stated / total, observed / total, np.bincount(bins), float(error), float(noise))
