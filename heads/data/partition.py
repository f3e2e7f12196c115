"""Which rows train, validate and test: splits, folds and groups. No feature is read here."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import pandas as pd

from featcache.data.groups.linking import linked_by_text
from featcache.data.groups.splits import assign_folds
from featcache.data.groups.splits import hold_out as hold_out_rows
from featcache.errors import FeatcacheError, unknown
from featcache.store import Cache
from featcache.store.row_groups import row_groups
from featcache.store.shards import among
from featcache.tasks import Task

from ..runs.record import Validation
from .thinning import Size, ranked

_GROUP = " group"
"""The column of group numbers. It cannot clash with a user's column, because no header starts with a space."""
ALL_ROWS = -2
"""Stands in place of a fold's number when every development row trains and none validates."""


class Partition:
    """The rows of `frame`, which is indexed by position in the cache, divided for training and scoring.

    The development rows are the labelled rows outside test. Choices are made on the table's validation rows. If it has
    none, or if `folds` are asked for, they are made on a hold-out or on folds of the development rows, and the final
    heads are then fitted on all development rows.
    """

    def __init__(
        self,
        cache: Cache,
        frame: pd.DataFrame,
        task: Task,
        folds: int | None = None,
        hold_out: Mapping[str, str] | None = None,
        edited: bool = False,
        learned: Collection[str] = (),
        validates: bool = True,
    ) -> None:
        """`learned` holds the keys of the images on which an encoder was fine-tuned. No hold-out includes them.

        Unless it `validates`, every development row only trains.
        """
        self.cache, self.task, self.edited = cache, task, edited
        self.size: Size | None = None
        self.draw = 0
        """With a `size`, only this draw of each fold's training rows trains."""
        self.frame = frame.assign(**{_GROUP: row_groups(cache.copies[frame.index], frame, cache.index.manifest.group)})
        labelled = self.frame[frame["label"] != ""]
        self.test = labelled[labelled["split"] == "test"]
        self.development = _without(labelled[labelled["split"] != "test"], hold_out or {})
        zero_shot = task.ranks and self.development.empty and len(self.test) and not folds  # `cosine` learns nothing
        if not (zero_shot or (folds and len(self.development)) or (self.development["split"] == "train").any()):
            raise FeatcacheError(
                f"There are no labelled training rows to go with {cache.path}; add labelled rows, "
                "or mark some of them as train in the table's `split` column."
            )
        self.fold_of, self.validated_on = self._folds(folds, learned, validates)
        """For each development row, the fold in which it validates, or -1; and where the validation rows come from."""
        self.folds = list(range(self.fold_of.max(initial=-1) + 1))
        self.final = 0 if self.validated_on == "given" else ALL_ROWS
        """The fold whose heads are scored and kept."""
        self.fitted_folds = list(dict.fromkeys([*self.folds, self.final]))
        """Every fold on which a head is fitted. The final one comes last."""
        self.training, self.validation = self.parts(self.final)[0], self.development[self.fold_of >= 0]

    def _folds(self, folds: int | None, learned: Collection[str], validates: bool) -> tuple[np.ndarray, Validation]:
        rows = self.development
        if not validates or rows.empty:
            return np.full(len(rows), -1), "none"
        if not folds and (given := (rows["split"] == "val").to_numpy()).any():
            borrowed = self.cache.index.manifest.val_from_train and not self.edited
            return given.astype(int) - 1, "hold-out" if borrowed else "given"
        images, groups = self.cache.image_keys[rows.index], self.groups(rows)
        if folds:
            return assign_folds(rows["label"].tolist(), images.tolist(), groups, folds), "folds"
        held = hold_out_rows(rows["label"].tolist(), images.tolist(), groups)
        held &= ~np.isin(groups, groups[pd.Index(images).isin(learned)])
        return held.astype(int) - 1, "hold-out" if held.any() else "none"

    def parts(self, fold: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A fold's training rows and validation rows."""
        training = self.development[self.fold_of != fold]
        if self.size is not None:
            keys = self.cache.image_keys[training.index] + (
                training["text"].to_numpy(object) if self.task.paired else ""
            )
            training = training[self.size.kept(training["label"], keys, self.draw, self._ranking)]
        return training, self.development[self.fold_of == fold]

    @cached_property
    def _ranking(self) -> list[str]:
        """The classes in the order of the final fit's rows, so that every fold has the same head and tail."""
        return ranked(self.development["label"][self.fold_of != self.final])

    @staticmethod
    def as_given(rows: pd.DataFrame) -> pd.DataFrame:
        """Some rows of `frame`, without the column of group numbers."""
        return rows.drop(columns=_GROUP)

    def groups(self, rows: pd.DataFrame) -> np.ndarray:
        """[rows] group numbers from 0, for some of `frame`'s rows."""
        return linked_by_text(pd.factorize(rows[_GROUP])[0], rows, self.task)

    def groupings(self, rows: pd.DataFrame) -> list[np.ndarray]:
        """The group numbers by which scored rows depend on each other.

        Pairs whose texts cross the groups also depend on each other by text, and by the combination of group and text.
        """
        groups = rows[_GROUP].to_numpy()
        if not self.task.paired or rows.drop_duplicates([_GROUP, "text"])["text"].is_unique:
            return [groups]
        texts = pd.factorize(rows["text"])[0]
        return [groups, texts, groups * len(rows) + texts]

    def seen(self, rows: pd.DataFrame, learned: pd.DataFrame) -> np.ndarray:
        """Which `rows` share a group with one of the `learned` rows, or for pairs a text."""
        seen = rows[_GROUP].isin(learned[_GROUP]).to_numpy()
        return seen | among(rows["text"], learned["text"]) if self.task.paired else seen


def _without(frame: pd.DataFrame, held_out: Mapping[str, str]) -> pd.DataFrame:
    for column, value in held_out.items():
        if column not in frame:
            raise unknown("column", column, frame.columns)
        if not (frame[column] == value).any():
            raise unknown(f"training row whose {column} is", value, frame[column].unique()[:50])
        frame = frame[frame[column] != value]
    return frame
