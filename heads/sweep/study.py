"""A study: the labelled rows of a cache, and the data that each head may learn from them.

Classes, the vocabulary and every statistic come from training rows. Test rows are only ever read without answers.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from featcache.errors import FeatcacheError, unknown
from featcache.extraction.languages import in_english
from featcache.heads.config import Config, TokensConfig, WordsConfig
from featcache.heads.data import Data, Need, Problem, Rows, TextSpace
from featcache.heads.digest import digest
from featcache.heads.head import Head
from featcache.heads.inputs import lacking, read_rows, read_views, with_vocabulary
from featcache.heads.metrics import Metric
from featcache.heads.pair_inputs import read_layers, text_inputs, towers
from featcache.store import Cache, EncoderRecord
from featcache.tables import Task, assign_folds
from featcache.tables.names import count_names, multi_hot

T = TypeVar("T")
HELD_TEST_BYTES = 2**29
"""Larger test features are read again for each head, which leaves their memory to training."""


class Study:
    """`frame` is indexed by position in the cache. Folds share out the training and validation rows."""

    def __init__(
        self,
        cache: Cache,
        frame: pd.DataFrame,
        task: Task,
        metric: Metric,
        device: torch.device,
        folds: int | None = None,
        hold_out: Mapping[str, str] | None = None,
        edited: bool = False,
    ) -> None:
        self.cache, self.task, self.metric, self.device = cache, task, metric, device
        self.edited = edited
        """Whether `frame` is from a table other than the cache's."""
        frame = frame[frame["label"] != ""]
        self.test = frame[frame["split"] == "test"]
        self.development = _without(frame[frame["split"] != "test"], hold_out or {})
        self.folds = folds or 1
        self.fold_of = np.where(self.development["split"] == "val", 0, -1)
        """For each development row, the fold in which it validates."""
        if folds is not None and len(self.development):
            pictures = cache.pictures[self.development.index]
            self.fold_of = assign_folds(self.development["label"].tolist(), pictures.tolist(), folds)
        self.training = self.development if folds else self.development[self.fold_of < 0]
        self.validation = self.development[self.fold_of >= 0]
        for part, rows in (("training", self.training), ("validation", self.validation)):
            if rows.empty:
                raise FeatcacheError(
                    f"There are no labelled {part} rows to go with {cache.path}; add labelled rows, "
                    "or give the table a `split` column with both train and val."
                )
        self.classes = ["YES"] if task == "pairs" else count_names(frame["label"]).index.tolist()
        """Those that are scored, whether or not training has them."""
        self._latest: dict[str, tuple[Hashable, Any]] = {}

    def lacks(self, kind: type[Head], backbones: Sequence[str]) -> str | None:
        """Why a head cannot train here, with the fix; None if it can."""
        reasons = (self._lacking(need, backbones) for need in kind.needs)
        return next((f"needs {reason}" for reason in reasons if reason), None)

    def data(
        self, kind: type[Head], config: Config, backbones: tuple[str, ...], fold: int, seed: int
    ) -> tuple[Data, str]:
        """What the head may learn from, and a key that changes whenever that does."""
        wanted = self._wanted(kind, backbones)
        if self.task == "pairs":
            extra = ["grid"] * ("grid" in wanted) + self._text_inputs(kind, config, backbones)
            return self._remember("data", (backbones, fold, tuple(extra)), self._pairs)
        words = config if isinstance(config, WordsConfig) else WordsConfig()
        setting = (words.words, words.vocabulary, seed if words.words == "shuffled" else 0)
        return self._remember("data", (backbones, fold, wanted, setting), self._data)

    def encoders(self, kind: type[Head], config: Config, backbones: tuple[str, ...]) -> list[EncoderRecord]:
        """Those whose features of the scored rows the head reads."""
        texts = self._text_inputs(kind, config, backbones) if self.task == "pairs" else []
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
            if self.folds > 1 and len(set(self.fold_of[self.development["words"] != ""])) == 1:
                return "words, which all lie in one fold; give more rows words, or drop --folds"
        if need == "tower" and self.task != "pairs":
            names = count_names(self.training["label"]).index
            for tower in towers(self.cache, backbones):
                if len(missing := names[~self.cache.class_vectors(tower, names.tolist())[1]]):
                    return f"the name of the class {missing[0]!r}, which was never encoded; extract the table with it"
        return lacking(self.cache, backbones, need)

    def _data(
        self, backbones: tuple[str, ...], fold: int, wanted: tuple[Need, ...], words: tuple[str, int, int]
    ) -> tuple[Data, str]:
        extra = tuple(need for need in wanted if need == "grid")
        data, key = self._remember("pictures", (backbones, fold, extra), self._pictures)
        frame = self.development[self.fold_of != fold]
        control, size, seed = words
        if control == "shuffled":  # captions carry the same knowledge as words, so they move too
            order = np.random.default_rng(seed).permutation(len(frame))
            frame = frame.assign(words=frame["words"].array[order], text=frame["text"].array[order])
        problem, train = data.problem, data.train
        if "words" in wanted:
            problem, flags = with_vocabulary(problem, frame["words"], size, self.device, hidden=control == "none")
            train, key = replace(train, words=flags), digest(key, flags.packed)
        texts = {}
        if "texts" in wanted:
            captions = frame["text"].tolist() if control != "none" and (frame["text"] != "").any() else None
            texts = {name: self._text_space(name, problem, captions) for name in self.cache.text_encoders}
            sizes = {f"text:{name}": space.classes.shape[1] for name, space in texts.items()}
            problem = replace(problem, sizes={**problem.sizes, **sizes})
        spaces = {name: list(vars(space).values()) for name, space in texts.items()}
        return Data(problem, train, data.val, texts), digest(key, astuple(problem), spaces)

    def _pairs(self, backbones: tuple[str, ...], fold: int, extra: tuple[str, ...]) -> tuple[Data, str]:
        data, key = self._pictures(backbones, fold, extra)
        sizes = {name: self.cache.text_encoder(name.partition(":")[2]).width for name in extra if name != "grid"}
        aligned = tuple(name for name in towers(self.cache, backbones) if f"text:{name}" in sizes)
        problem = replace(data.problem, sizes={**data.problem.sizes, **sizes}, towers=aligned)
        weights: dict[str, torch.Tensor] = {}
        for encoder in problem.encoders("tokens"):
            layers, weights = read_layers(self.cache, encoder)
            problem = replace(problem, text_layers=layers)
        english = torch.tensor(in_english(self.development[self.fold_of != fold]).to_numpy(), device=self.device)
        data = replace(data, problem=problem, pretrained=weights, english=english)
        return data, digest(key, astuple(problem), weights, english, data.train.texts)

    def _pictures(self, backbones: tuple[str, ...], fold: int, extra: tuple[str, ...]) -> tuple[Data, str]:
        frames = self.development[self.fold_of != fold], self.development[self.fold_of == fold]
        counts = count_names(frames[0]["label"])
        if len(counts) < 2 and self.task != "multi":
            raise FeatcacheError(f"Every training row is labelled {counts.index[0]!r}; training needs two classes.")
        counts = counts[["YES"]] if self.task == "pairs" else counts
        train, val = (
            replace(
                read_rows(self.cache, frame, backbones, extra, self.device),
                labels=torch.from_numpy(multi_hot(frame["label"], counts.index.tolist())).to(self.device),
            )
            for frame in frames
        )
        train = replace(train, views=read_views(self.cache, frames[0].index.to_numpy(), backbones, train.image))
        sample = train.take(torch.zeros(1, dtype=torch.long, device=self.device))
        problem = Problem(
            task=self.task,
            metric=self.metric,
            classes=tuple(counts.index),
            counts=tuple(counts.tolist()),
            rows=len(train),
            backbones=backbones,
            widths=tuple(self.cache.encoder(name).width for name in backbones),
            sizes={name: value.shape[-1] for name, value in sample.extra.items() if name == "grid"},
        )
        contents = [
            (rows.image, rows.pictures, rows.labels, rows.views, {name: vars(c) for name, c in rows.extra.items()})
            for rows in (train, val)
        ]
        return Data(problem, train, val), digest(contents)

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
