"""What a task is: how a row's answer is written, decided, scored and shown."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, get_args

import numpy as np

from featcache.errors import FeatcacheError, unknown

Metric = Literal["balanced-accuracy", "accuracy", "macro-f1", "map", "roc-auc", "mean-recall", "recall-at-1"]


class Task(str):
    """A task equals its name, and caches and runs store only that. The defaults here are those of classification.

    `margins` are a head's logits minus the threshold, and `truth` is booleans. Both are [rows, classes].
    """

    long_name: ClassVar[str]
    """The name in messages, as in "a single-label task"."""
    family: ClassVar[str]
    """The built-in task whose way of writing labels and whose heads this one shares."""
    exclusive: ClassVar[bool] = False
    """Whether a row has exactly one class. Then a softmax gives the probabilities, and there is no threshold."""
    paired: ClassVar[bool] = False
    """Whether a row is an image together with a text, and heads read both."""
    ranks: ClassVar[bool] = False
    """Whether every pair matches, and a head is scored by how it ranks the other rows' images and texts."""
    outputs: ClassVar[tuple[str, ...]] = ()
    """The labels for which a head gives a logit, if not all the classes of the table."""

    metrics: ClassVar[tuple[Metric, ...]]
    """The metrics that suit the task. The first is the default."""
    binary_at: ClassVar[int] = 0
    """With this many classes the task asks one yes-or-no question, and also has ROC AUC."""
    default_heads: ClassVar[tuple[str, ...]] = ("linear", "cmltnet", "auto")
    default_loss: ClassVar[str | None] = None
    """The loss of every trained head, unless the user sets one. With None, each head has its own default."""
    tuned_heads: ClassVar[tuple[str, ...]] = ("cmltnet", "linear")
    """By default, `finetune` takes the first of these heads for which the cache has the inputs."""

    unit: ClassVar[str] = "rows"
    columns: ClassVar[tuple[str, ...]] = ("all", "head", "medium", "tail")
    """The scores that a table shows."""
    titles: ClassVar[Mapping[str, str]] = {}
    """The titles of those scores that have another name in this task."""
    mistake_titles: ClassVar[tuple[str, ...]] = ("Labels wrongly predicted", "Labels missed")
    """The titles of a report's galleries: false positives, then false negatives unless those are the same rows."""

    def __init_subclass__(cls) -> None:
        for metric in set(getattr(cls, "metrics", ())) - set(get_args(Metric)):
            raise unknown("metric", metric, get_args(Metric))

    @property
    def inputs(self) -> list[str]:
        """The columns that a head reads, and by which a row is known."""
        return ["image", "text"] if self.paired else ["image"]

    def metrics_for(self, classes: int) -> tuple[Metric, ...]:
        return (*self.metrics, "roc-auc") if classes == self.binary_at else self.metrics

    def metric(self, classes: int, asked: Metric | None) -> Metric:
        if asked not in (None, *(metrics := self.metrics_for(classes))):
            raise FeatcacheError(f"The metric {asked} does not suit this task; choose from {', '.join(metrics)}.")
        return asked or metrics[0]

    def prior_removal(self, metric: Metric) -> float:
        """The share of the log class prior to subtract from the logits, to suit the metric."""
        return 0.0

    def decide(self, margins: np.ndarray) -> np.ndarray:
        """[rows, classes] booleans."""
        return margins > 0

    def written(self, margins: np.ndarray, classes: Sequence[str]) -> list[str]:
        """Each row's prediction as it is written in a table."""
        names = np.array(classes, dtype=object)
        return ["|".join(names[row]) for row in self.decide(margins)]

    def probabilities(self, logits: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
        """Each class's probabilities [rows], from float64 logits."""
        return dict(zip(classes, np.exp(-np.logaddexp(0, -logits)).T, strict=True))

    def explained(self, margins: np.ndarray, classes: Sequence[str], asked: str | None) -> tuple[str, np.ndarray]:
        """The answer to explain for one row, and the weights [classes] that turn its logits into its score."""
        answer = asked or classes[int(margins.argmax())]
        return answer, np.array([name == answer for name in classes], float)

    def outcome(self, truth: np.ndarray, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The truth, the scores to rank by and the decisions, with a column for each class that is scored."""
        return truth, margins, self.decide(margins)

    def averaged(self, metric: Metric) -> slice:
        """The columns of `outcome` over which a metric is averaged."""
        return slice(None)

    def parts(self, metric: Metric, sizes: np.ndarray) -> tuple[Metric, dict[str, np.ndarray]]:
        """A metric, and named sets of columns for which it is also shown.

        `sizes` has each class's "head", "medium" or "tail".
        """
        return metric, {size: sizes == size for size in ("head", "medium", "tail")}
