"""Measuring a head's confidence, and the images' novelty, on rows that the head did not train on."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.data.tables.name_lists import Names, multi_hot

from ..data.study import Study
from ..evaluation.novelty import Gaussians, novelty_signs
from ..evaluation.selective import confidence, mistaken
from ..inference.abstaining import cached_directions, cached_distances
from ..runs.held_out import HeldOut, save_arrays
from ..runs.record import Abstention

MOST_ROWS = 20_000
"""Of the validation rows, and of the test rows. More would hardly tighten a threshold."""
SAMPLE, ROWS_A_CLASS, LARGEST_SAMPLE = 2048, 4, 16_384
"""The Gaussians are fitted on `SAMPLE` training rows, or on more if there are very many classes."""


class HeldOutRows:
    """Measures the held-out rows of `study`. What depends on the features alone is computed once for all variants."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._gaussians: dict[Hashable, Gaussians] = {}
        self._distances: dict[Hashable, np.ndarray] = {}

    def of_validation(self, margins: np.ndarray, backbones: tuple[str, ...], studies: Mapping[int, Study]) -> HeldOut:
        """`studies` has the study on which each fold's head was fitted."""
        study = self._study
        return self._measured(study.validation, study.fold_of[study.fold_of >= 0], margins, backbones, studies)

    def of_test(self, margins: np.ndarray, backbones: tuple[str, ...]) -> HeldOut:
        study = self._study
        return self._measured(study.test, np.full(len(margins), study.final), margins, backbones, {study.final: study})

    def save(self, run: Path, rows: HeldOut, backbones: tuple[str, ...], study: Study) -> Abstention:
        """For a head that was fitted on the training rows of `study`."""
        gaussians = None if study.task.paired else save_arrays(run, self._fitted(study, study.final, backbones))
        return Abstention(save_arrays(run, rows), gaussians)

    def _measured(
        self,
        rows: pd.DataFrame,
        folds: np.ndarray,
        margins: np.ndarray,
        backbones: tuple[str, ...],
        studies: Mapping[int, Study],
    ) -> HeldOut:
        study, task = self._study, self._study.task
        kept = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(~rows.index.isin(self._leaked)))[:MOST_ROWS])
        rows, folds, margins = rows.iloc[kept], folds[kept], margins[kept]
        truth, signs = multi_hot(rows["label"], study.classes), np.zeros((len(rows), 0), np.float32)
        if not task.paired:
            distances = np.zeros((len(rows), 2), np.float32)
            for fold in np.unique(folds).tolist():
                distances[folds == fold] = self._distances_of(rows[folds == fold], studies[fold], fold, backbones)
            signs = novelty_signs(task, distances, margins)
        known = ~truth.any(1) | (truth & np.isfinite(margins)).any(1)
        groupings = self._groupings.loc[rows.index].to_numpy().T
        return HeldOut(confidence(task, margins), mistaken(task, truth, margins), groupings, signs.T, known)

    @cached_property
    def _leaked(self) -> np.ndarray:
        """The positions of held-out rows that share a group with a row on which their head trained, and so are easy."""
        study = self._study
        parts = [(study.test, study.final), *((study.development[study.fold_of == f], f) for f in study.folds)]
        leaked = (rows.index[study.seen(rows, study.development[study.fold_of != fold])] for rows, fold in parts)
        return np.concatenate(list(leaked))

    @cached_property
    def _groupings(self) -> pd.DataFrame:
        """Numbered over all held-out rows, so that a validation row and a test row of one group count as one."""
        both = pd.concat([self._study.validation, self._study.test])
        numbers = [pd.factorize(groups)[0] for groups in self._study.groupings(both)]
        return pd.DataFrame(np.transpose(numbers), both.index, dtype=np.int32)

    def _distances_of(self, rows: pd.DataFrame, study: Study, fold: int, backbones: tuple[str, ...]) -> np.ndarray:
        if (key := (study, fold, backbones, rows.index[0])) not in self._distances:
            gaussians = self._fitted(study, fold, backbones)
            self._distances[key] = cached_distances(gaussians, study.cache, backbones, rows.index.to_numpy())
        return self._distances[key]

    def _fitted(self, study: Study, fold: int, backbones: tuple[str, ...]) -> Gaussians:
        if (key := (study, fold, backbones)) not in self._gaussians:
            rows = study.parts(fold)[0]
            sample, classes = _sample(rows["label"], study.cache.image_keys[rows.index])
            points = cached_directions(study.cache, backbones, rows.index.to_numpy()[sample])
            self._gaussians[key] = Gaussians.fit(points, classes)
        return self._gaussians[key]


def _sample(labels: pd.Series, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some rows, with the classes as even as they can be, and their class numbers. The table's order does not matter.

    A row with several labels counts for the rarest, and rows to which no label applies are one more class.
    """
    names = Names.split(labels).renamed(str)
    rarest_first = np.lexsort((names.codes, np.bincount(names.codes)[names.codes], names.rows))
    classes = names.codes[rarest_first][np.unique(names.rows, return_index=True)[1]]
    order = np.argsort(pd.util.hash_array(keys, categorize=False), kind="stable")
    places = pd.Series(order).groupby(classes[order]).cumcount().to_numpy()
    size = max(SAMPLE, min(ROWS_A_CLASS * len(names.names), LARGEST_SAMPLE), len(names.names))
    sample = order[np.argsort(places, kind="stable")[:size]]
    return sample, pd.factorize(classes[sample])[0]
