"""`auto`'s logits for every row that it is fitted on, each from a fit without the row's group."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from featcache.devices import CPU
from featcache.errors import FeatcacheError
from featcache.store import Cache
from featcache.tasks import Metric, Task

from ..batch import Data, Problem
from ..data.inputs import read_rows
from ..data.partition import ALL_ROWS
from ..data.study import Names, Study
from ..models.classifiers.auto import Auto
from ..models.classifiers.auto.examples import Examples
from ..models.classifiers.auto.targets import Descriptions
from ..training.fitting import unfitted
from ..training.validation import score_rows

GROUP = " audit group"
"""The column of group numbers. No user's header starts with a space."""
WIDE_UP_TO = 3000
"""Up to this many rows the ridge is exact at any width, so a wide sketch of the middle layers costs little."""


class _SoftStudy(Study):
    """All rows train, in the groups of the column `GROUP`, and with `labels` [rows, classes] in place of their own."""

    labels: Tensor

    def groups(self, rows: pd.DataFrame) -> np.ndarray:
        return pd.factorize(rows[GROUP])[0]

    def _images(self, backbones: Names, fold: int, extra: Names) -> tuple[Data, str]:
        data, key = super()._images(backbones, fold, extra)
        return replace(data, train=replace(data.train, labels=self.labels)), key


class LeftOutAuto(Auto):
    """`auto` that keeps its factorisations, so that it can score all its examples and not just a sample of them."""

    @classmethod
    def mixed_width(cls, problem: Problem) -> int:
        return 3000 if problem.rows <= WIDE_UP_TO else 1000

    def learn(self, data: Data) -> None:
        self.examples = examples = Examples(data, CPU)
        self._solved, self._sample_scores = [], dict[str, Tensor]()
        for number, learner in self._learners(examples, Descriptions(examples)):
            solution, scores = learner.solve()
            self._solved.append((learner, solution))
            self.fitted |= {f"{number}/{key}": value for key, value in solution.state.items()}
            self._sample_scores |= {f"{number}/{key}": value for key, value in scores.items()}

    def left_out_logits(self, labels: Tensor) -> Tensor:
        """[rows, classes], after weighting the base learners to predict `labels` [rows, classes]."""
        self.fitted |= self._stacked(self._sample_scores, self.examples.relabelled(labels))
        logits = self.fitted["bias"].repeat(len(self.examples), 1)
        for number, (learner, solution) in enumerate(self._solved):
            for index, scores in learner.left_out(solution):
                logits[index] += sum(self.fitted[f"weight/{number}/{name}"] * each for name, each in scores.items())
        if not logits.isfinite().all():
            raise FeatcacheError(
                f"The features of {' and '.join(self.problem.backbones)} are too large to compute with; "
                "scale them down and import them again."
            )
        return logits[self.examples.of_rows()]

    def new_logits(self, cache: Cache, rows: pd.DataFrame) -> Tensor:
        """[rows, classes] for rows that it was not fitted on, with the latest weights."""
        problem = self.problem
        read = read_rows(cache, rows, problem.backbones, [f"layers:{name}" for name in problem.layers], CPU)
        return torch.from_numpy(score_rows(self, read)).float()


def fit_left_out(cache: Cache, rows: pd.DataFrame, task: Task, backbones: Names, labels: Tensor) -> LeftOutAuto:
    """Fit the layer weights and the base learners to `labels` [rows, classes], whose classes are in sorted order.

    `rows` are labelled, are indexed by position in the cache, and have the column `GROUP`.
    """
    metric: Metric | None = "accuracy" if task.exclusive else None  # under which the logits keep the class prior
    study = _SoftStudy(cache, rows.assign(split="train"), task, metric, CPU)
    study.labels, config = labels, LeftOutAuto.Config()
    data = study.data(LeftOutAuto, config, backbones, ALL_ROWS, 0)[0]
    head = unfitted(LeftOutAuto, config, data, 0)
    assert isinstance(head, LeftOutAuto)
    head.learn(data)
    return head
