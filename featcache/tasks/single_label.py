"""Each image has exactly one class."""

from collections.abc import Sequence

import numpy as np

from featcache.tasks.task import Metric, Task


class SingleLabel(Task):
    long_name, family, exclusive = "single-label", "single", True
    metrics, binary_at = ("balanced-accuracy", "accuracy", "macro-f1"), 2
    mistake_titles = ("Most confident of the wrong class",)

    def prior_removal(self, metric: Metric) -> float:
        return {"accuracy": 0.0, "macro-f1": 0.5}.get(metric, 1.0)

    def decide(self, margins: np.ndarray) -> np.ndarray:
        return margins.argmax(1)[:, None] == np.arange(margins.shape[1])

    def written(self, margins: np.ndarray, classes: Sequence[str]) -> list[str]:
        return np.array(classes, dtype=object)[self.decide(margins).argmax(1)].tolist()

    def probabilities(self, logits: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return dict(zip(classes, (odds / odds.sum(1, keepdims=True)).T, strict=True))

    def explained(self, margins: np.ndarray, classes: Sequence[str], asked: str | None) -> tuple[str, np.ndarray]:
        """A softmax ignores whatever raises all logits alike, so the score does too."""
        answer, weights = super().explained(margins, classes, asked)
        return answer, weights - weights.mean()

    def outcome(self, truth: np.ndarray, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With two classes, rows are ranked by the difference between the two logits."""
        return truth, margins - margins[:, ::-1] if margins.shape[1] == 2 else margins, self.decide(margins)
