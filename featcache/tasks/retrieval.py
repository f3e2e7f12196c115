"""Each row pairs an image with a text that matches it. A head gives a similarity, by which either side is ranked."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from featcache.tasks.task import Metric, Task

CUTOFFS = (1, 5, 10)
_RECALLS = [(side, k) for k in CUTOFFS for side in ("image", "text")]
"""The columns of an outcome: what is searched for, and among how many top results."""
_NAMES = {f"to-{side}-{k}": f"To {side} R@{k}" for side, k in _RECALLS}


class Retrieval(Task):
    long_name, family, unit, paired, ranks, outputs = "retrieval", "retrieval", "pairs", True, True, ("YES",)
    metrics = ("mean-recall", "recall-at-1")
    default_heads, tuned_heads = ("cosine", "auto"), ("auto",)
    columns = ("mean-recall", "recall-at-1", *list(_NAMES)[::2], *list(_NAMES)[1::2])
    titles: ClassVar[Mapping[str, str]] = {"mean-recall": "Mean recall", "recall-at-1": "Mean R@1", **_NAMES}

    def written(self, margins: np.ndarray, classes: Sequence[str]) -> list[str]:
        """There is no YES or NO to learn a threshold from, so a pair's prediction is its similarity."""
        return [f"{value:.6g}" for value in margins[:, 0]]

    def probabilities(self, logits: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
        return {"similarity": logits[:, 0]}

    def explained(self, margins: np.ndarray, classes: Sequence[str], asked: str | None) -> tuple[str, np.ndarray]:
        return f"similarity {margins[0, 0]:.3g}", np.ones(1)

    def outcome(self, truth: np.ndarray, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Both are [rows, 2]: `truth` numbers each row's text and image, and `margins` rank its image and its text.

        A query counts once, in its first row, with the best rank of all its rows.
        """
        first, best = np.zeros(truth.shape, bool), np.full(truth.shape, np.inf)
        for side in range(2):
            _, firsts, query = np.unique(truth[:, side], return_index=True, return_inverse=True)
            first[firsts, side] = True
            np.minimum.at(best[:, side], firsts[query], margins[:, side])
        best = np.tile(best, len(CUTOFFS))
        return np.tile(first, len(CUTOFFS)), -best, best <= np.repeat(CUTOFFS, 2)

    def averaged(self, metric: Metric) -> slice:
        return slice(2) if metric == "recall-at-1" else slice(None)

    def parts(self, metric: Metric, sizes: np.ndarray) -> tuple[Metric, dict[str, np.ndarray]]:
        return "mean-recall", {name: np.array([column]) for column, name in enumerate(_NAMES)}
