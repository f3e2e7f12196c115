"""The decision threshold for multi-label tasks and for pairs, chosen on validation rows."""

import numpy as np

from featcache.tasks import Metric, Task

from .logistic import fit_logistic, sigmoid
from .metrics import ratio

_CHI_SQUARED = 6.63
"""The χ²(1) critical value at p = 0.01, for the test of whether the curve needs a quadratic term."""


def choose_threshold(task: Task, metric: Metric, truth: np.ndarray, logits: np.ndarray) -> float:
    """The one threshold on the logits with the best macro-F1 on these rows, or the best accuracy if that is the metric.

    The metric is first smoothed over neighbouring thresholds, since on a few hundred rows its highest spike is luck.
    For pairs, the true positives are those expected under a logistic curve fitted to the rows, which makes the choice
    steadier.
    """
    if task.exclusive or not truth.any():
        return 0.0
    ordered = np.sort(logits, axis=None)[::-1]
    above = np.clip(np.geomspace(0.25, 4, 81) * truth.sum(), 1, max(len(ordered) - 1, 1)).round().astype(int)
    cuts = (ordered[above - 1].astype(float) + ordered[np.minimum(above, len(ordered) - 1)]) / 2
    columns = list(zip(logits.T, truth.T, strict=True))
    predicted = np.array([len(z) - np.searchsorted(np.sort(z), cuts, "right") for z, _ in columns])  # [classes, cuts]
    hits = np.array([y.sum() - np.searchsorted(np.sort(z[y]), cuts, "right") for z, y in columns])
    if task.paired and (probabilities := _calibrated(ordered, logits[:, 0], truth[:, 0])) is not None:
        hits = np.r_[0, probabilities.cumsum()][predicted]
    positives = truth.sum(0)[:, None]
    curve = ratio(2 * hits, positives + predicted).mean(0)
    if task.paired:
        rejected = (len(truth) - positives - predicted + hits)[0]
        f1_no = ratio(2 * rejected, (2 * len(truth) - positives - predicted)[0])
        curve = (hits[0] + rejected) / len(truth) if metric == "accuracy" else (curve + f1_no) / 2
    if curve.max() < 1:  # a threshold that makes no mistake is not smoothed away
        curve = np.convolve(np.pad(curve, 7, "edge"), np.hanning(15), "valid")
    return float(cuts[curve.argmax()])


def _calibrated(at: np.ndarray, logits: np.ndarray, truth: np.ndarray) -> np.ndarray | None:
    """The probability of YES `at` some logits, by Platt scaling. None if a rising logistic curve does not fit the rows.

    The curve does not fit a mixture, such as an English tower's cosines on several languages. That case is recognised
    by a likelihood-ratio test against a curve with a quadratic term.
    """
    yes, no = logits[truth].astype(float), logits[~truth].astype(float)
    if not len(no) or yes.min() >= no.max() or yes.mean() <= no.mean():
        return None
    design, wanted = (np.vander((z - logits.mean()) / logits.std(), 3, increasing=True) for z in (logits, at))
    (weights, straight), (_, bent) = _logistic(design[:, :2], truth), _logistic(design, truth)
    return sigmoid(wanted[:, :2] @ weights) if straight - bent < _CHI_SQUARED else None


def _logistic(design: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights, and their deviance."""
    weights = fit_logistic(design, truth, np.full(design.shape[1], 1e-3))
    return weights, 2 * np.logaddexp(0, np.where(truth, -1, 1) * (design @ weights)).sum()
