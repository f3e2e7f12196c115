"""Each row pairs an image with a text, and the answer is YES or NO. A head gives one logit, that of YES."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from featcache.tasks.task import Metric, Task


class Matching(Task):
    long_name, family, unit, paired, outputs = "pairs", "pairs", "pairs", True, ("YES",)
    metrics = ("macro-f1", "accuracy", "map", "roc-auc")
    default_heads, tuned_heads = ("cosine", "igfe", "auto", "text-only", "image-only", "always-no"), ("igfe",)
    columns = ("macro-f1", "f1-no", "f1-yes", "accuracy", "map", "roc-auc")
    titles: ClassVar[Mapping[str, str]] = {"map": "AP"}
    mistake_titles = ("NO taken for YES", "YES taken for NO")

    def written(self, margins: np.ndarray, classes: Sequence[str]) -> list[str]:
        return np.where(self.decide(margins)[:, 0], "YES", "NO").tolist()

    def probabilities(self, logits: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
        return super().probabilities(np.hstack([-logits, logits]), ("NO", "YES"))

    def explained(self, margins: np.ndarray, classes: Sequence[str], asked: str | None) -> tuple[str, np.ndarray]:
        return ("YES", np.ones(1)) if asked == "YES" or margins[0, 0] > 0 else ("NO", -np.ones(1))

    def outcome(self, truth: np.ndarray, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Both answers are scored: NO, then YES."""
        said = self.decide(margins)
        return np.hstack([~truth, truth]), np.hstack([-margins, margins]), np.hstack([~said, said])

    def averaged(self, metric: Metric) -> slice:
        """Average precision is reported for YES alone."""
        return slice(1, 2) if metric == "map" else slice(None)

    def parts(self, metric: Metric, sizes: np.ndarray) -> tuple[Metric, dict[str, np.ndarray]]:
        return "macro-f1", {"f1-no": np.array([0]), "f1-yes": np.array([1])}
