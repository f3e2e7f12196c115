"""How unlike the training images an image is.

Three signs are combined. Two are distances between its vectors and Gaussians of the training rows: the Mahalanobis
distance to the nearest class, and that less the distance to all rows (the relative distance of Ren and others, 2021).
The third is how little the head's top logit stands out. Training rows are closer than new ones, most of all under a
fine-tuned encoder, so only held-out rows say what is usual.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from featcache.tasks import Task

RANK = 128
"""The Gaussians are exact along this many principal directions, and spherical in the rest."""
ROWS_AT_ONCE = 2048
ALLOWANCE = 1.0
"""The plain distance counts only from this many standard deviations further out. It tells related classes apart less
well than the other two signs, but it catches what is far from everything and still has a high logit."""


def directions(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Each backbone's vectors [rows, width] as unit vectors, side by side."""
    parts = (part.astype(np.float32, copy=False) for part in vectors)
    scaled = (part / np.abs(part).max(1, keepdims=True).clip(1e-30) for part in parts)  # so that no square overflows
    return np.concatenate([part / np.linalg.norm(part, axis=1, keepdims=True).clip(1) for part in scaled], 1)


@dataclass(frozen=True)
class Gaussians:
    """One for each class, with a shared covariance, and one for all rows."""

    centre: np.ndarray
    """[width]"""
    basis: np.ndarray
    """[width, rank] orthonormal columns."""
    whitening: np.ndarray
    """[2, rank, rank] within the classes, and over all rows."""
    outside: np.ndarray
    """[2] the same two precisions, for what lies outside the basis."""
    means: np.ndarray
    """[classes, rank], whitened."""

    @classmethod
    def fit(cls, points: np.ndarray, classes: np.ndarray) -> Self:
        """`points` are `directions`, and `classes` [rows] are numbers from 0, none of which is skipped."""
        (rows, width), centre = points.shape, points.mean(0)
        centred = points - centre
        basis = np.random.default_rng(0).standard_normal((width, min(RANK, rows, width)), np.float32)
        for _ in range(2):  # subspace iteration
            basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
        inside = (centred @ basis).astype(float)
        rest = max(np.einsum("ij,ij->i", centred, centred).sum(dtype=float) - np.square(inside).sum(), 0) / rows
        means = np.zeros((classes.max() + 1, inside.shape[1]))
        np.add.at(means, classes, inside / np.bincount(classes)[classes, None])
        whitening, outside = [], []
        floor = 1e-3 * (np.square(inside).sum() / rows + rest) + 1e-8  # with one row a class, nothing varies within
        for residuals in (inside - means[classes], inside):
            variances, axes = np.linalg.eigh(residuals.T @ residuals / rows)
            ridge = max(variances.sum() + rest, floor) / width  # the mean variance, as there are few rows for a width
            whitening.append(axes / np.sqrt(variances.clip(0) + ridge))
            outside.append(1 / (ridge + rest / max(width - len(axes), 1)))
        return cls(*(np.ascontiguousarray(a, "f") for a in (centre, basis, whitening, outside, means @ whitening[0])))

    def distances(self, points: np.ndarray) -> np.ndarray:
        """[rows, 2] squared distances: to the nearest class, and that less the distance to all rows."""
        parts = np.array_split(points, 1 + len(points) // ROWS_AT_ONCE)
        return np.concatenate([self._distances(part - self.centre) for part in parts])

    def _distances(self, centred: np.ndarray) -> np.ndarray:
        inside = centred @ self.basis
        whitened = inside @ self.whitening
        off = (np.square(centred).sum(1) - np.square(inside).sum(1)).clip(0)
        within, overall = np.square(whitened).sum(2) + self.outside[:, None] * off
        nearest = within + (np.square(self.means).sum(1) - 2 * whitened[0] @ self.means.T).min(1)
        return np.stack([nearest, nearest - overall], 1)


def novelty_signs(task: Task, distances: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """[rows, 3]: the two distances, and the mean logit less the top one.

    The last is 0 where a row may rightly have no label. A logit of -inf is of a class that the head does not have.
    """
    flatness = logits.mean(1, where=np.isfinite(logits)) - logits.max(1) if task.exclusive else np.zeros(len(logits))
    return np.column_stack([distances, flatness]).astype(np.float32)


def novelty(signs: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """[rows] higher for a stranger image, in standard deviations of the `usual` signs, those of held-out rows."""

    def standardised(values: np.ndarray, known: np.ndarray) -> np.ndarray:
        return (values - known.mean(0, float)) / np.maximum(known.std(0, float), 1e-6)

    ours, theirs = standardised(signs, usual), standardised(usual, usual)
    return np.maximum(standardised(ours[:, 1:].sum(1), theirs[:, 1:].sum(1)), ours[:, 0] - ALLOWANCE)


def most_novelty(usual: np.ndarray, independent: float, share: float) -> float | None:
    """The threshold under which a `share` of new images of the known classes lies, on average.

    It is the conformal quantile of the held-out rows' novelties, `usual`, which are worth this many `independent` rows.
    None means that they are too few.
    """
    place = int(np.ceil(len(usual) * share * (independent + 1) / independent - 1e-6)) if independent else 1
    return float(np.sort(usual)[max(place, 1) - 1]) if place <= len(usual) else None
