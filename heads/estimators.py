"""The classifiers as a scikit-learn estimator on plain arrays. It trains the same heads, through the same code."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import pandas as pd
import torch
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from featcache.data.groups.linking import linked
from featcache.data.groups.splits import hold_out
from featcache.data.tables.table import NO_LABELS
from featcache.devices import choose_device
from featcache.errors import FeatcacheError
from featcache.store.shards import key_of
from featcache.tasks import TASKS, Metric, Task
from featcache.torch_lock import taking_turns

from .base import Head
from .batch import Data, Problem, Rows
from .config import Config, WordsConfig
from .data.inputs import with_words
from .data.outliers import tame
from .losses import configured
from .registry import HeadName, find_head
from .training.fitting import Choices, Fit, fit_head
from .training.validation import Diverged, score_rows, validate

NEVER = -1e4
"""The score of a label that no training row has."""


class HeadClassifier(ClassifierMixin, BaseEstimator):
    """Any of featcache's classifiers that needs only features and words, such as "auto", "linear" or "cmltnet".

    `settings` are the head's own, as for `--set`; a search reaches one as `settings__lr`. `metric` is what the head
    optimises. The default, balanced accuracy, favours rare classes at some cost to `score`, which is plain accuracy.

    After `fit`, `head_` is the torch module and `threshold_` the decision threshold on multi-label logits.
    """

    __metadata_request__fit: ClassVar = {"words": True, "groups": True}

    def __init__(
        self,
        head: HeadName = "auto",
        *,
        settings: Mapping[str, Any] | None = None,
        metric: Metric | None = None,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.head = head
        self.settings = settings
        self.metric = metric
        self.device = device
        self.random_state = random_state

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike, words: Any = None, groups: npt.ArrayLike | None = None) -> Self:
        """`y` is [rows] labels or [rows, labels] of 0 and 1.

        `words` has for each row a list of strings, or one string with "|" between them, or it is a [rows, words]
        matrix. They guide training and are not needed to predict. `groups` names each row's subject, such as a patient,
        whose rows are then held out together.
        """
        features, targets = validate_data(self, X, y, dtype=np.float32, multi_output=True, ensure_min_samples=2)
        try:
            cells = None if words is None else _cells(words, len(features))
            subjects = None if groups is None else _subjects(groups, len(features))
            self._fit(features, *self._encoded(targets), cells, subjects)
        except (FeatcacheError, Diverged) as error:  # scikit-learn's tools and users expect this type
            raise ValueError(f"Cannot fit the head: {error}") from None
        return self

    def decision_function(self, X: npt.ArrayLike) -> np.ndarray:
        """[rows, classes] logits, minus the threshold if multi-label.

        For two classes, [rows]: the second minus the first.
        """
        margins = self._logits(X) - np.float32(self.threshold_)
        return margins[:, 1] - margins[:, 0] if self._single and len(self.classes_) == 2 else margins

    def predict_proba(self, X: npt.ArrayLike) -> np.ndarray:
        """[rows, classes]. Under a balanced metric these are as if all classes were equally common."""
        logits = self._logits(X)
        return special.softmax(logits, axis=1) if self._single else special.expit(logits)

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        logits = self._logits(X)
        return self.classes_[logits.argmax(1)] if self._single else (logits > self.threshold_).astype(self._dtype)

    def set_params(self, **params: Any) -> Self:
        super().set_params(**{key: value for key, value in params.items() if not key.startswith("settings__")})
        inner = {key.removeprefix("settings__"): value for key, value in params.items() if key.startswith("settings__")}
        if inner:
            self.settings = {**(self.settings or {}), **inner}
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "head_")

    @property
    def _single(self) -> bool:
        return self.head_.problem.task.exclusive

    def _encoded(self, y: Any) -> tuple[Task, np.ndarray]:
        """The task, and [rows, classes] booleans."""
        y = y.toarray() if sparse.issparse(y) else y
        check_classification_targets(y)
        self._dtype = y.dtype
        if type_of_target(y) == "multilabel-indicator":
            self.classes_ = np.arange(y.shape[1])
            return TASKS["multi"], y > 0
        self.classes_, codes = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class; training needs two.")
        return TASKS["single"], codes[:, None] == np.arange(len(self.classes_))

    @taking_turns
    def _fit(
        self, features: np.ndarray, task: Task, labels: np.ndarray, words: pd.Series | None, subjects: pd.Series | None
    ) -> None:
        entry, metric = find_head(self.head, task), task.metric(labels.shape[1], self.metric)
        if set(entry.kind.needs) - {"words"}:
            raise FeatcacheError(f"{entry.name} needs more than features and words; use train_heads on a cache.")
        config = configured(entry.kind.Config, self.settings or {}, task)
        state, device = self.random_state, choose_device(self.device)[0]
        seed = state if isinstance(state, int) else int(check_random_state(state).randint(2**31))

        copies = [key_of(row.tobytes()) for row in features]
        groups = linked([pd.Series(copies), *([] if subjects is None else [subjects])])
        image = torch.tensor(np.ascontiguousarray(features), device=device)
        if len(outliers := tame(image, torch.tensor(np.ascontiguousarray(labels), device=device))):
            rows = f"{len(outliers):,} rows of X, such as row {outliers[0]}"
            warnings.warn(f"{rows}, are far out of scale, and were scaled down.", stacklevel=4)

        def fitted(train: np.ndarray, choices: Choices | None = None) -> tuple[Fit, np.ndarray]:
            """Fit a head on the rows in `train`, validating on any others. Also returns which classes it learned."""
            learned = labels[train].any(0)
            problem = Problem(
                task=task,
                metric=metric,
                classes=tuple(map(str, self.classes_[learned])),
                counts=tuple(labels[train].sum(0)[learned].tolist()),
                rows=int(train.sum()),
                backbones=("X",),
                widths=(features.shape[1],),
            )
            training, *val = (_rows(image, part, labels[:, learned], groups) for part in (train, ~train) if part.any())
            data = Data(problem, training, val[0] if val else None)
            data = _with_words(data, entry.kind, config, None if words is None else words[train], seed)
            return fit_head(entry.kind, config, data, seed, choices=choices), learned

        choices, self.threshold_ = None, 0.0
        if not task.exclusive or config.chooses_on_validation:
            cells = ["|".join(map(str, np.flatnonzero(row))) or NO_LABELS for row in labels]
            trial = fitted(~held)[0] if (held := hold_out(cells, copies, groups, seed)).any() else None
            if trial and trial.val:
                choices = trial.choices
                self.threshold_ = validate(trial.head.problem, trial.val, score_rows(trial.head, trial.val))[1]
        fit, self._learned = fitted(np.ones(len(labels), bool), choices)
        self.head_, self._device = fit.head, device

    def _logits(self, X: npt.ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        features = validate_data(self, X, dtype=np.float32, reset=False)
        image = torch.tensor(np.ascontiguousarray(features), device=self._device)
        logits = np.full((len(features), len(self.classes_)), NEVER, np.float32)
        logits[:, self._learned] = score_rows(self.head_, Rows(image, torch.arange(len(image), device=self._device)))
        return logits


def _rows(image: Tensor, chosen: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Rows:
    index, answers, numbers = (
        torch.from_numpy(np.ascontiguousarray(array)).to(image.device)
        for array in (np.flatnonzero(chosen), labels[chosen], pd.factorize(groups[chosen])[0])
    )
    return Rows(image if chosen.all() else image[index], torch.arange(len(index)).to(index), answers, groups=numbers)


def _subjects(groups: npt.ArrayLike, rows: int) -> pd.Series:
    cells = pd.Series(np.asarray(groups, object).ravel())
    if len(cells) != rows:
        raise FeatcacheError(f"X has {rows:,} rows and groups has {len(cells):,}; give a group for each row.")
    return cells.astype(str).where(cells.notna(), "")


def _with_words(data: Data, kind: type[Head], config: Config, words: pd.Series | None, seed: int) -> Data:
    if words is None or (words == "").all() or "words" not in (*kind.needs, *kind.uses):
        if "words" in kind.needs:
            raise FeatcacheError("It learns from words, and none were given; call fit(X, y, words=...).")
        return data
    settings = config if isinstance(config, WordsConfig) else WordsConfig()
    return with_words(data, words.to_frame("words"), settings.words, settings.vocabulary, seed)[0]


def _cells(words: Any, rows: int) -> pd.Series:
    """Each row's words joined by "|", as in a table. A matrix's words are its column numbers."""

    def cell(row: Any) -> str:
        if pd.api.types.is_list_like(row):
            return "|".join(map(cell, row))
        if not isinstance(row, str) and not pd.isna(row):
            raise FeatcacheError(f"{row!r} is not a word; give strings, or a [rows, words] array of 0 and 1.")
        return row if isinstance(row, str) else ""

    words = words.to_numpy() if isinstance(words, pd.DataFrame) else words
    if getattr(words, "ndim", 1) == 2 and words.dtype.kind in "biuf":
        words = [[f"{column:07}" for column in row] for row in (sparse.csr_array(words) > 0).tolil().rows]
    if isinstance(words, str) or len(words) != rows:
        raise FeatcacheError(f"X has {rows:,} rows and words does not; give a list of words for each row.")
    return pd.Series([cell(row) for row in words], dtype=str)
