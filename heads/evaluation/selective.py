"""Answering only the rows on which a head is confident, with a bound on the share of those answers that are wrong.

This is selective risk control by "learn then test" (Angelopoulos and others, 2021). Each threshold is a hypothesis,
"its error rate is above the one asked for", which a binomial test on held-out rows may reject.
"""

import numpy as np
import pandas as pd

from featcache.tasks import Task

LEVEL = 0.05
"""The chance, over the held-out rows, that the threshold's true error rate is above the one asked for."""
MOST_CUTS, MOST_STARTS = 400, 4
VALUES_AT_ONCE = 2**20


def confidence(task: Task, margins: np.ndarray) -> np.ndarray:
    """[rows] float32: minus the log of the summed odds of every other answer against the one given.

    For one class a row, that is the log-odds of the top probability, which does not round to 1 as the probability does.
    With several labels, each label's other decision counts.
    """

    def of(part: np.ndarray) -> np.ndarray:
        against = part - part.max(1, keepdims=True) if task.exclusive else -np.abs(part)
        if task.exclusive:
            against[np.arange(len(part)), part.argmax(1)] = -np.inf
        nearest = against.max(1).clip(np.finfo(np.float32).min)
        return -nearest - np.log(np.exp(against - nearest[:, None]).sum(1).clip(1))

    return np.concatenate([of(part) for part in np.array_split(margins, 1 + margins.size // VALUES_AT_ONCE)], dtype="f")


def mistaken(task: Task, truth: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """[rows] booleans. An answer with several labels is wrong if any label is wrong or missing."""
    return (task.decide(margins) != truth).any(1)


def independent_rows(groupings: np.ndarray) -> np.ndarray:
    """[rows] how many independent rows the first 1, 2, ... rows are worth, given their groups [ways, rows].

    This is Kish's effective size if the rows of a group are all right or all wrong together: (Σm)² / Σm² over the
    groups' sizes m. It is the number of groups if they are equally large, and less otherwise.
    """
    earlier = np.array([pd.Series(groups).groupby(groups).cumcount() for groups in groupings], float)
    return np.arange(1, groupings.shape[1] + 1) ** 2 / (2 * earlier + 1).cumsum(1).max(0)


def rows_needed(rate: float, level: float = LEVEL) -> int:
    """The fewest independent rows that can show an error rate of at most `rate`. They must all be right."""
    return int(np.ceil(np.log(level) / np.log1p(-rate)))


def ranked_cuts(confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows from the most confident down, and the places in that order after which a threshold can fall."""
    order = np.argsort(-confidences, kind="stable")
    return order, np.flatnonzero(np.append(confidences[order][1:] != confidences[order][:-1], True))


def least_confidence(confidences: np.ndarray, wrong: np.ndarray, groupings: np.ndarray, rate: float) -> float | None:
    """The lowest threshold above which at most `rate` of new answers are wrong, or None if these rows show none.

    Thresholds are tested from the strictest down. A test that passes hands its level on to the next, and one that fails
    loses it. As one early mistake would end such a sequence, `LEVEL` is shared among a few starts (Wiens's fallback
    procedure). Neither the thresholds nor the starts depend on which rows are wrong.
    """
    from scipy.special import betainc

    if not len(confidences):
        return None
    order, cuts = ranked_cuts(confidences)
    cuts = cuts[np.unique(np.searchsorted(cuts + 1.5, np.geomspace(1, len(order), MOST_CUTS)))]
    rows = independent_rows(groupings[:, order])[cuts]
    if (most := rows.max()) < rows_needed(rate):
        return None
    errors = rows * wrong[order].cumsum()[cuts] / (cuts + 1)
    p_values = betainc((rows - errors).clip(1e-9), errors + 1, 1 - rate)  # P(Binomial(rows, rate) <= errors)
    count = min(1 + int(np.log2(most / rows_needed(rate))), MOST_STARTS)
    sizes = np.geomspace(rows_needed(rate, LEVEL / count), most, count, endpoint=False)
    starts = np.bincount([np.argmax(rows >= size - 1e-6) for size in sizes], minlength=len(cuts))
    level, last = 0.0, None
    for cut, p_value, started in zip(cuts, p_values, starts, strict=True):
        level += started * LEVEL / count
        level, last = (level, cut) if level and p_value <= level else (0.0, last)
    if last is None:
        return None
    return float(np.append(confidences[order], -np.inf)[last : last + 2].mean())
