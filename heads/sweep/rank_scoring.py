"""Scoring retrieval. The scored rows are each other's gallery, and with folds each fold is a gallery of its own."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from featcache.tasks.retrieval import CUTOFFS

from ..base import Head
from ..batch import Rows
from ..evaluation.intervals import Estimate
from ..evaluation.metrics import Outcome
from ..runs import rankings
from ..runs.record import Result
from ..training.validation import ranked_rows
from .scoring import Scorer


class RankScorer(Scorer):
    """Its margins are those of `runs/rankings.py`."""

    @property
    def width(self) -> int:
        return rankings.WIDTH

    def outputs(self, head: Head, rows: Rows, positions: np.ndarray | None = None) -> np.ndarray:
        ranked = ranked_rows(head, rows)
        if positions is not None:
            ranked[:, 2:] = np.append(positions, -1)[ranked[:, 2:].astype(int)]
        return ranked

    def validated(self, outputs: np.ndarray) -> tuple[float, float]:
        return self._outcome(outputs, on_val=True).score(self.task, self.metric), 0.0

    def written(self, margins: np.ndarray) -> list[str]:
        """The rank of each row's image for its text, and of its text for its image."""
        shown = np.array([*map(str, range(max(CUTOFFS) + 1)), f">{max(CUTOFFS)}"], object)[margins[:, :2].astype(int)]
        return ("image " + shown[:, 0] + ", text " + shown[:, 1]).tolist()

    def score(self, *arguments: Any) -> tuple[Result, dict[str, Estimate]]:
        result, estimates = super().score(*arguments)
        return replace(result, by_class=[]), estimates

    def counted_rows(self) -> dict[str, int]:
        """With the size of the gallery, or the mean size of the folds' galleries."""
        galleries = 1 if len(self._study.test) else max(len(self._study.folds), 1)
        texts, images = (round(len(np.unique(side)) / galleries) for side in self._items[False].T)
        return super().counted_rows() | {"images": images, "texts": texts}

    def _outcome(self, margins: np.ndarray, rows: np.ndarray | slice = slice(None), *, on_val: bool = False) -> Outcome:
        return Outcome.of(self.task, self._items[on_val][rows], margins[rows])

    @cached_property
    def _items(self) -> dict[bool, np.ndarray]:
        """[rows, 2] numbers for the texts and the images, of the validation rows (True) and of the scored rows."""
        study = self._study

        def numbered(rows: pd.DataFrame, fold: np.ndarray | int) -> np.ndarray:
            sides = rows["text"], study.cache.image_keys[rows.index]
            return np.stack([pd.factorize(side)[0] + fold * len(rows) for side in sides], 1)

        val = numbered(study.validation, study.fold_of[study.fold_of >= 0])
        return {True: val, False: numbered(study.test, 0) if len(study.test) else val}
