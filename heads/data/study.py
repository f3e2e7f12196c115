"""A study: the labelled rows of a cache, and the data that each head may learn from them.

Classes, the vocabulary and every statistic come from training rows. Test rows are only ever read without answers.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from featcache.data.groups.linking import dealt_together
from featcache.data.groups.splits import assign_folds
from featcache.data.groups.splits import hold_out as hold_out_rows
from featcache.data.tables.name_lists import count_names, multi_hot
from featcache.errors import FeatcacheError, unknown
from featcache.extraction.languages import in_english
from featcache.store import Cache, EncoderRecord
from featcache.store.row_groups import row_groups
from featcache.store.shards import among
from featcache.tasks import Metric, Task

from ..base import Head
from ..batch import Data, Need, Problem, Rows, TextSpace
from ..config import Config, TokensConfig, WordsConfig
from ..digest import digest
from ..runs.record import Validation
from .inputs import lacking, read_rows, read_views, with_words
from .outliers import tame
from .pair_inputs import read_layers, text_inputs, towers

T = TypeVar("T")
_GROUP = " group"
"""The study's own column. No header of a user's starts with a space."""
HELD_TEST_BYTES = 2**29
"""Larger test features are read again for each head, which leaves their memory to training."""
ALL_ROWS = -2
"""In place of a fold's number: every development row trains, and none validates."""


class Study:
    """`frame` is indexed by position in the cache. Its development rows are the labelled ones outside test.

    Choices are made on the table's validation rows. Where it has none, or `folds` are asked for, they are made on a
    hold-out or on folds of the development rows, and the final heads are then fitted on all of those.
    """

    def __init__(
        self,
        cache: Cache,
        frame: pd.DataFrame,
        task: Task,
        metric: Metric | None,
        device: torch.device,
        folds: int | None = None,
        hold_out: Mapping[str, str] | None = None,
        edited: bool = False,
        learned: Collection[str] = (),
    ) -> None:
        """`learned` are the images on which an encoder was fine-tuned. No hold-out takes them."""
        self.cache, self.task, self.device, self.edited = cache, task, device, edited
        groups = row_groups(cache.copies[frame.index], frame, cache.index.manifest.group)
        self.frame = frame.assign(**{_GROUP: groups})
        labelled = self.frame[frame["label"] != ""]
        self.test = labelled[labelled["split"] == "test"]
        self.development = _without(labelled[labelled["split"] != "test"], hold_out or {})
        self.classes = list(task.outputs or count_names(labelled["label"]).index)
        """Those that are scored, whether or not training has them."""
        self.metric = task.metric(len(self.classes), metric)
        if not (folds and len(self.development)) and not (self.development["split"] == "train").any():
            raise FeatcacheError(
                f"There are no labelled training rows to go with {cache.path}; add labelled rows, "
                "or mark some of them as train in the table's `split` column."
            )
        self.fold_of, self.validated_on = self._folds(folds, learned)
        """For each development row, the fold in which it validates, or -1; and where those rows come from."""
        self.folds = list(range(self.fold_of.max() + 1))
        self.final = 0 if self.validated_on == "given" else ALL_ROWS
        """The fold whose heads are scored and kept."""
        self.training, self.validation = self.parts(self.final)[0], self.development[self.fold_of >= 0]
        self.tamed: dict[str, None] = {}
        """The images whose imported features were scaled down for training."""
        self._latest: dict[str, tuple[Hashable, Any]] = {}

    def _folds(self, folds: int | None, learned: Collection[str]) -> tuple[np.ndarray, Validation]:
        rows = self.development
        if not folds and (given := (rows["split"] == "val").to_numpy()).any():
            borrowed = self.cache.index.manifest.val_from_train and not self.edited
            return given.astype(int) - 1, "hold-out" if borrowed else "given"
        pictures, groups = self.cache.image_keys[rows.index], self.groups(rows)
        if folds:
            return assign_folds(rows["label"].tolist(), pictures.tolist(), groups, folds), "folds"
        held = hold_out_rows(rows["label"].tolist(), pictures.tolist(), groups)
        held &= ~np.isin(groups, groups[pd.Index(pictures).isin(learned)])
        return held.astype(int) - 1, "hold-out" if held.any() else "none"

    def parts(self, fold: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A fold's training rows and validation rows."""
        return self.development[self.fold_of != fold], self.development[self.fold_of == fold]

    @staticmethod
    def as_given(rows: pd.DataFrame) -> pd.DataFrame:
        """Some of `frame`'s rows with the table's columns only."""
        return rows.drop(columns=_GROUP)

    def groups(self, rows: pd.DataFrame) -> np.ndarray:
        """[rows] group numbers from 0, for some of `frame`'s rows."""
        return dealt_together(pd.factorize(rows[_GROUP])[0], rows, self.task)

    def groupings(self, rows: pd.DataFrame) -> list[np.ndarray]:
        """The ways in which scored rows depend on each other: by group, and by text if texts cross the groups."""
        groups = rows[_GROUP].to_numpy()
        if not self.task.paired or rows.drop_duplicates([_GROUP, "text"])["text"].is_unique:
            return [groups]
        texts = pd.factorize(rows["text"])[0]
        return [groups, texts, groups * len(rows) + texts]

    def seen(self, rows: pd.DataFrame, learned: pd.DataFrame) -> np.ndarray:
        """Which `rows` share a group with one of the `learned` rows, or for pairs a text."""
        seen = rows[_GROUP].isin(learned[_GROUP]).to_numpy()
        return seen | among(rows["text"], learned["text"]) if self.task.paired else seen

    def lacks(self, kind: type[Head], backbones: Sequence[str]) -> str | None:
        """Why a head cannot train here, with the fix; None if it can."""
        reasons = (self._lacking(need, backbones) for need in kind.needs)
        return next((f"needs {reason}" for reason in reasons if reason), None)

    def data(
        self, kind: type[Head], config: Config, backbones: tuple[str, ...], fold: int, seed: int
    ) -> tuple[Data, str]:
        """What the head may learn from, and a key that changes whenever that does."""
        wanted = self._wanted(kind, backbones)
        if self.task.paired:
            extra = ["grid"] * ("grid" in wanted) + self._text_inputs(kind, config, backbones)
            return self._remember("data", (backbones, fold, tuple(extra)), self._pairs)
        words = config if isinstance(config, WordsConfig) else WordsConfig()
        setting = (words.words, words.vocabulary, seed if words.words == "shuffled" else 0)
        return self._remember("data", (backbones, fold, wanted, setting), self._data)

    def encoders(self, kind: type[Head], config: Config, backbones: tuple[str, ...]) -> list[EncoderRecord]:
        """Those whose features of the scored rows the head reads."""
        texts = self._text_inputs(kind, config, backbones) if self.task.paired else []
        return [*map(self.cache.encoder, backbones), *(self.cache.text_encoder(key.partition(":")[2]) for key in texts)]

    def test_rows(self, problem: Problem) -> Rows:
        rows = self._remember("test", (problem.backbones, tuple(problem.sizes)), self._test_rows)
        if rows.image.nbytes > HELD_TEST_BYTES:
            del self._latest["test"]
        return rows

    def _test_rows(self, backbones: tuple[str, ...], extra: tuple[str, ...]) -> Rows:
        return read_rows(self.cache, self.test, backbones, extra, self.device)

    def _remember(self, slot: str, arguments: tuple[Any, ...], make: Callable[..., T]) -> T:
        """Keep one result for each slot. The last is let go before the next is made, as they can be large."""
        if slot not in self._latest or self._latest[slot][0] != arguments:
            self._latest.pop(slot, None)
            self._latest[slot] = arguments, make(*arguments)
            pa.default_memory_pool().release_unused()  # or Arrow keeps the room that strings passed through
        return self._latest[slot][1]

    def _wanted(self, kind: type[Head], backbones: Sequence[str]) -> tuple[Need, ...]:
        return tuple(need for need in (*kind.needs, *kind.uses) if not self._lacking(need, backbones))

    def _text_inputs(self, kind: type[Head], config: Config, backbones: Sequence[str]) -> list[str]:
        encoder = config.text if isinstance(config, TokensConfig) else None
        return text_inputs(self.cache, backbones, self._wanted(kind, backbones), encoder)

    def _lacking(self, need: Need, backbones: Sequence[str]) -> str | None:
        if need == "words":
            if (self.training["words"] == "").all():
                return "words, which no training row has; add a `words` or `text` column to the table"
            if len(holders := set(self.fold_of[self.development["words"] != ""])) == 1 and holders != {-1}:
                return "words, which all lie in rows that are held out together; give more rows words"
        if need == "tower" and not self.task.paired:
            names = count_names(self.training["label"]).index
            for tower in towers(self.cache, backbones):
                if len(missing := names[~self.cache.class_vectors(tower, names.tolist())[1]]):
                    return f"the name of the class {missing[0]!r}, which was never encoded; extract the table with it"
        return lacking(self.cache, backbones, need)

    def _data(
        self, backbones: tuple[str, ...], fold: int, wanted: tuple[Need, ...], words: tuple[str, int, int]
    ) -> tuple[Data, str]:
        extra = tuple(need for need in wanted if need == "grid")
        data, key = self._remember("pictures", (backbones, fold, extra), self._images)
        frame = self.parts(fold)[0]
        if "words" in wanted:
            data, frame = with_words(data, frame, *words)
        problem, train, texts = data.problem, data.train, {}
        if "texts" in wanted:
            captions = frame["text"].tolist() if (frame["text"] != "").any() else None
            texts = {name: self._text_space(name, problem, captions) for name in self.cache.text_encoders}
            sizes = {f"text:{name}": space.classes.shape[1] for name, space in texts.items()}
            problem = replace(problem, sizes={**problem.sizes, **sizes})
        spaces = {name: list(vars(space).values()) for name, space in texts.items()}
        return Data(problem, train, data.val, texts), digest(
            key, astuple(problem), spaces, getattr(train.words, "packed", None)
        )

    def _pairs(self, backbones: tuple[str, ...], fold: int, extra: tuple[str, ...]) -> tuple[Data, str]:
        data, key = self._images(backbones, fold, extra)
        sizes = {name: self.cache.text_encoder(name.partition(":")[2]).width for name in extra if name != "grid"}
        aligned = tuple(name for name in towers(self.cache, backbones) if f"text:{name}" in sizes)
        problem = replace(data.problem, sizes={**data.problem.sizes, **sizes}, towers=aligned)
        weights: dict[str, torch.Tensor] = {}
        for encoder in problem.encoders("tokens"):
            layers, weights = read_layers(self.cache, encoder)
            problem = replace(problem, text_layers=layers)
        english = torch.tensor(in_english(self.parts(fold)[0]).to_numpy(), device=self.device)
        data = replace(data, problem=problem, pretrained=weights, english=english)
        return data, digest(key, astuple(problem), weights, english, data.train.texts)

    def _images(self, backbones: tuple[str, ...], fold: int, extra: tuple[str, ...]) -> tuple[Data, str]:
        frames = self.parts(fold)
        counts = count_names(frames[0]["label"])
        if len(counts) < (2 if self.task.exclusive or self.task.outputs else 1):
            found = f"only the label {counts.index[0]!r}" if len(counts) else "none of the labels"
            where, fix = (
                (f" outside fold {fold + 1}", ", or drop --folds") if self.validated_on == "folds" else ("", "")
            )
            raise FeatcacheError(f"The training rows{where} have {found}; add rows of another class{fix}.")
        counts = counts[list(self.task.outputs or counts.index)]
        train, *val = (
            replace(
                read_rows(self.cache, frame, backbones, extra, self.device),
                labels=torch.from_numpy(multi_hot(frame["label"], counts.index.tolist())).to(self.device),
            )
            for frame in frames
            if len(frame)
        )
        widths = tuple(self.cache.encoder(name).width for name in backbones)
        assert train.labels is not None
        for name, part in zip(backbones, train.image.split(widths, 1), strict=True):
            if self.cache.encoder(name).source is None:
                self.tamed |= dict.fromkeys(frames[0]["image"].iloc[tame(part, train.labels)])
        views = read_views(self.cache, frames[0].index.to_numpy(), backbones, train.image)
        train = replace(train, views=views, groups=torch.from_numpy(self.groups(frames[0])).to(self.device))
        sample = train.take(torch.zeros(1, dtype=torch.long, device=self.device))
        problem = Problem(
            task=self.task,
            metric=self.metric,
            classes=tuple(counts.index),
            counts=tuple(counts.tolist()),
            rows=len(train),
            backbones=backbones,
            widths=widths,
            sizes={name: value.shape[-1] for name, value in sample.extra.items() if name == "grid"},
        )
        contents = [
            (rows.image, rows.pictures, rows.labels, rows.views, {name: vars(c) for name, c in rows.extra.items()})
            for rows in (train, *val)
        ]
        return Data(problem, train, val[0] if val else None), digest(contents, train.groups)

    def _text_space(self, name: str, problem: Problem, captions: list[str] | None) -> TextSpace:
        def tensor(found: tuple[np.ndarray, np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(found[0]).to(self.device)

        return TextSpace(
            backbone=problem.backbones.index(name) if name in problem.backbones else None,
            classes=tensor(self.cache.class_vectors(name, problem.classes)),
            words=tensor(self.cache.word_vectors(name, problem.vocabulary)),
            captions=None if captions is None else tensor(self.cache.text_vectors(name, captions)),
        )


def _without(frame: pd.DataFrame, held_out: Mapping[str, str]) -> pd.DataFrame:
    for column, value in held_out.items():
        if column not in frame:
            raise unknown("column", column, frame.columns)
        if not (frame[column] == value).any():
            raise unknown(f"training row whose {column} is", value, frame[column].unique()[:50])
        frame = frame[frame[column] != value]
    return frame
