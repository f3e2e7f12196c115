"""One variant's logits on the validation and test rows of one split, gathered fit by fit."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..data.study import Study
from ..runs.record import Point, Repeat
from ..training.fitting import Fit
from .scoring import Scorer


class Tally:
    def __init__(self, study: Study, scorer: Scorer) -> None:
        self._study, self.scorer = study, scorer
        self.repeats: list[Repeat] = []
        self.kept: tuple[Fit, np.ndarray] | None = None
        """The final fit that is best on validation, with its margins on the scored rows."""
        self._kept_seed = 0
        self._studies: dict[int, dict[int, Study]] = defaultdict(dict)
        self._test: list[np.ndarray] = []
        shape = len(study.validation), scorer.width
        self._val: dict[int, np.ndarray] = defaultdict(lambda: np.empty(shape, np.float32))
        """The validation logits, by seed. With folds, each fold's head fills in the rows that it did not train on."""
        self._curves: dict[int, list[Point]] = {}
        self._seconds: dict[int, float] = defaultdict(float)

    @property
    def margins(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Those on the validation rows and those on the scored rows, with one array for each seed."""
        val = list(self._val.values()) if self._study.folds else []
        return val, self._test or val

    @property
    def validated(self) -> tuple[np.ndarray, dict[int, Study]]:
        """For the seed that is kept: its margins on the validation rows, and the study of each fold's fit."""
        return self._val[self._kept_seed], self._studies[self._kept_seed]

    def add(self, fit: Fit, seed: int, fold: int, fitted_on: Study) -> None:
        """Score one fit. Its own study may have fewer training rows than this one, or fine-tuned features."""
        study, scorer, problem = self._study, self.scorer, fit.head.problem
        self._studies[seed][fold] = fitted_on
        self._curves.setdefault(seed, fit.curve)
        self._seconds[seed] += fit.seconds
        if fit.val is not None:
            rows = study.fold_of[study.fold_of >= 0] == fold
            self._val[seed][rows] = scorer.outputs(fit.head, fit.val, np.flatnonzero(rows))
        if fold != study.final:
            return
        val, threshold = scorer.validated(self._val[seed]) if study.folds else (None, 0.0)
        margins = self._val[seed]
        margins -= threshold
        if len(study.test):
            test = (study if fitted_on.cache is study.cache else fitted_on).test_rows(problem)  # draws share them
            self._test.append(margins := scorer.outputs(fit.head, test) - threshold)
        if all((val or 0) > (repeat.val or 0) for repeat in self.repeats):
            self.kept, self._kept_seed = (replace(fit, val=None), margins), seed
        self.repeats.append(Repeat(seed, 0, val, threshold, round(self._seconds[seed], 3), self._curves[seed]))
