"""A study: a partition of a cache's rows, read as the tensors that each head may learn from.

The classes, the vocabulary and every statistic come from training rows. Test rows are only read without their labels.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from featcache.data.tables.name_lists import count_names, multi_hot
from featcache.errors import FeatcacheError
from featcache.extraction.languages import in_english
from featcache.store import Cache, EncoderRecord
from featcache.tasks import Metric, Task

from ..base import Head
from ..batch import TEXT_NEEDS, Data, Need, Problem, Rows, TextSpace
from ..config import Config, WordsConfig, chosen_layers
from ..digest import digest
from .inputs import read_rows, read_views, with_words
from .layer_weights import layer_weights, with_layers
from .needs import text_inputs, towers, unmet
from .outliers import tame
from .pair_inputs import read_layers
from .partition import Partition
from .resplitting import resplit
from .thinning import Size
from .untuned import is_tuned, untuned_view

T = TypeVar("T")
Names = tuple[str, ...]
Mixing = tuple[str, Callable[[Problem], int]] | None
"""A head's choice of middle layers and its `mixed_width`, if it reads any."""
HELD_TEST_BYTES = 2**29
"""Test vectors larger than this are read again for each head, so that training has their memory."""


class Study(Partition):
    """A partition whose rows can be read as tensors on a device. It keeps the latest that it has read."""

    def __init__(
        self, cache: Cache, frame: pd.DataFrame, task: Task, metric: Metric | None, device: torch.device, **options: Any
    ) -> None:
        """`options` are those of `Partition`."""
        super().__init__(cache, frame, task, **options)
        self.classes = list(task.outputs or count_names(frame["label"][frame["label"] != ""]).index)
        """The classes that are scored, whether or not the training rows have them."""
        self.metric, self.device = task.metric(len(self.classes), metric), device
        self.tamed: dict[str, None] = {}
        """The images whose imported features were scaled down for training."""
        self._latest: dict[str, tuple[Hashable, Any]] = {}
        self._layer_weights: dict[Hashable, torch.Tensor] = {}
        self._untuned: dict[Hashable, Self | None] = {}
        self._origin: Self | None = None
        self._drawn: dict[tuple[Size | None, int], Self] = {}
        self._options = options

    def over(self, view: Cache) -> Self:
        """The same rows and folds, on a view of the cache that has other encoders."""
        study = copy.copy(self)
        study.cache, study._latest, study._layer_weights, study._untuned, study._origin = view, {}, {}, {}, None
        study._drawn = {}
        return study

    def drawn(self, size: Size | None, draw: int = 0) -> Self:
        """The study with one draw of its training rows, or without a `size` with another split. Draw 0 keeps the split.

        Of all these studies, only the one that was asked for last keeps its tensors.
        """
        if (size, draw) not in self._drawn:
            self._drawn[size, draw] = self._thinned(size, draw) if size else self._resplit(draw) if draw else self
        for study in self._drawn.values():
            if study is not self._drawn[size, draw]:
                study.release()
        return self._drawn[size, draw]

    def _thinned(self, size: Size, draw: int) -> Self:
        study = self.over(self.cache)
        study.size, study.draw = size, draw
        study.training = study.parts(study.final)[0]
        return study

    def _resplit(self, draw: int) -> Self:
        frame = resplit(self.cache, self.as_given(self.frame), self.task, draw)
        study = type(self)(self.cache, frame, self.task, self.metric, self.device, **self._options)
        if (study.folds, study.final) != (self.folds, self.final) or not (len(study.test) and len(self.test)):
            raise FeatcacheError("These rows form too few groups to be split in several ways; drop --draws.")
        return study

    def tuned_to(self, view: Cache) -> Self:
        """As `over`, for a view whose encoders are fine-tuned forms of this study's, under the same names."""
        study = self.over(view)
        study._origin = self
        return study

    def untuned(self, backbones: Names, texts: Names) -> Self | None:
        """The study with these encoders as they were before fine-tuning. None if none is tuned, or they are not known.

        `texts` are keys of `Batch.extra`.
        """
        if self._origin is not None:
            return self._origin.untuned(backbones, texts) or self._origin
        if (backbones, texts) not in self._untuned:
            view = untuned_view(self.cache, self._records(backbones, texts), self._learnable)
            self._untuned[backbones, texts] = None if view is None else self.over(view)
        return self._untuned[backbones, texts]

    def is_tuned(self, record: EncoderRecord) -> bool:
        """Whether an encoder has learned any of the rows that heads are fitted on."""
        return is_tuned(record, self._learnable)

    @cached_property
    def _learnable(self) -> np.ndarray:
        return self.cache.image_keys[self.development.index]

    def release(self) -> None:
        """Free the tensors that were read last."""
        self._latest.clear()

    def lacks(self, kind: type[Head], backbones: Sequence[str]) -> str | None:
        """Why a head cannot train here, with the fix. It is None if the head can train."""
        if kind.learns and self.training.empty:
            return "needs training rows, and every row is in test; mark some as train, or empty their `split`"
        reasons = (unmet(need, self, backbones) for need in kind.needs)
        return next((f"needs {reason}" for reason in reasons if reason), None)

    def data(
        self, kind: type[Head], config: Config, backbones: tuple[str, ...], fold: int, seed: int
    ) -> tuple[Data, str]:
        """What the head may learn from, and a key that changes whenever that does."""
        wanted, choice = self._wanted(kind, backbones), chosen_layers(config)
        extras = tuple(need for need in wanted if need not in TEXT_NEEDS)
        layered = [name for name in backbones if choice != "none" and "layers" in self.cache.encoder(name).extras]
        extras += tuple(f"layers:{name}" for name in layered)
        mixing = (choice, kind.mixed_width) if layered else None
        if self.task.paired:
            texts = self.texts_read(kind, config, backbones)
            return self._remember("data", (backbones, fold, extras, mixing, texts), self._pairs)
        words = config if isinstance(config, WordsConfig) else WordsConfig()
        setting = (words.words, words.vocabulary, seed if words.words == "shuffled" else 0)
        return self._remember("data", (backbones, fold, extras, mixing, wanted, setting), self._data)

    def encoders(self, kind: type[Head], config: Config, backbones: tuple[str, ...]) -> list[EncoderRecord]:
        """The encoders whose features of the scored rows the head reads."""
        return self._records(backbones, self.texts_read(kind, config, backbones))

    def texts_read(self, kind: type[Head], config: Config, backbones: Names) -> Names:
        """The keys of `Batch.extra` that come from text encoders."""
        wanted = self._wanted(kind, backbones)
        return tuple(text_inputs(self.cache, backbones, wanted, config)) if self.task.paired else ()

    def _records(self, backbones: Names, texts: Names) -> list[EncoderRecord]:
        return [*map(self.cache.encoder, backbones), *(self.cache.text_encoder(key.partition(":")[2]) for key in texts)]

    def test_rows(self, problem: Problem) -> Rows:
        read = partial(read_rows, self.cache, self.test, device=self.device)
        rows = self._remember("test", (problem.backbones, tuple(problem.sizes)), read)
        if rows.image.nbytes > HELD_TEST_BYTES:
            del self._latest["test"]
        return rows

    def _remember(self, slot: str, arguments: tuple[Any, ...], make: Callable[..., T]) -> T:
        """Return `make(*arguments)`, and keep the latest result for each slot.

        Results can be large, so the old one is released before the new one is made.
        """
        if slot not in self._latest or self._latest[slot][0] != arguments:
            self._latest.pop(slot, None)
            self._latest[slot] = arguments, make(*arguments)
            pa.default_memory_pool().release_unused()  # or Arrow keeps the room that strings passed through
        return self._latest[slot][1]

    def _wanted(self, kind: type[Head], backbones: Sequence[str]) -> tuple[Need, ...]:
        return tuple(need for need in (*kind.needs, *kind.uses) if not unmet(need, self, backbones))

    def _data(
        self, backbones: Names, fold: int, extras: Names, mixing: Mixing, wanted: tuple[Need, ...], words: tuple
    ) -> tuple[Data, str]:
        data, key = self._remember("images", (backbones, fold, extras, mixing), self._mixed_images)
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
        return replace(data, problem=problem, texts=texts), digest(
            key, astuple(problem), spaces, getattr(train.words, "packed", None)
        )

    def _pairs(self, backbones: Names, fold: int, extras: Names, mixing: Mixing, texts: Names) -> tuple[Data, str]:
        data, key = self._images(backbones, fold, extras + texts)
        sizes = {name: self.cache.text_encoder(name.partition(":")[2]).width for name in texts}
        aligned = tuple(name for name in towers(self.cache, backbones) if f"text:{name}" in sizes)
        problem = replace(data.problem, sizes={**data.problem.sizes, **sizes}, towers=aligned)
        weights: dict[str, torch.Tensor] = {}
        for encoder in problem.encoders("tokens"):
            layers, weights = read_layers(self.cache, encoder)
            problem = replace(problem, text_layers=layers)
        if objects := self.cache.encoder(backbones[0]).objects:
            problem = replace(problem, vocabulary=objects)
            data = replace(data, texts={e: self._text_space(e, problem, None) for e in problem.encoders("text")})
        english = torch.tensor(in_english(self.parts(fold)[0]).to_numpy(), device=self.device)
        if self.task.ranks:
            assert data.train.texts is not None
            items = torch.stack([data.train.image_ids, data.train.texts], 1)
            data = replace(data, train=replace(data.train, extra={**data.train.extra, "items": items}))
        data = replace(data, problem=problem, pretrained=weights, english=english)
        return self._mixed(data, digest(key, astuple(problem), weights, english, data.train.texts), fold, mixing)

    def _mixed_images(self, backbones: Names, fold: int, extras: Names, mixing: Mixing) -> tuple[Data, str]:
        return self._mixed(*self._images(backbones, fold, extras), fold, mixing)

    def _mixed(self, data: Data, key: str, fold: int, mixing: Mixing) -> tuple[Data, str]:
        if mixing is None:
            return data, key
        data = with_layers(data, self._weights_of_layers(data.problem, fold, mixing[0], data), mixing[1](data.problem))
        return data, digest(key, data.mixer, data.problem.mixed_width)

    def _weights_of_layers(self, problem: Problem, fold: int, choice: str, data: Data | None = None) -> torch.Tensor:
        """They are learned once for all heads, and with the untuned encoders if those are at hand."""
        backbones, layers = problem.backbones, tuple(f"layers:{name}" for name in problem.layers)
        texts = tuple(f"text:{name}" for name in problem.encoders("text") if self.task.paired)
        if untuned := self.untuned(backbones, texts):
            return untuned._weights_of_layers(problem, fold, choice)
        if (slot := (backbones, texts, fold, choice)) not in self._layer_weights:
            read = partial(self._pairs, mixing=None, texts=texts) if self.task.paired else self._images
            self._layer_weights[slot] = layer_weights(data or read(backbones, fold, layers)[0], choice)
        return self._layer_weights[slot]

    def _images(self, backbones: tuple[str, ...], fold: int, extra: tuple[str, ...]) -> tuple[Data, str]:
        frames = self.parts(fold)
        if self.development.empty:  # for a head that learns nothing, any row shows the features' shapes
            frames = self.test[:1], frames[1]
        counts = count_names(frames[0]["label"])
        if len(counts) < (2 if self.task.exclusive or (self.task.outputs and not self.task.ranks) else 1):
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
        stored = {key: (key, backbones[0]) for key in self.cache.encoder(backbones[0]).extras if key in extra}
        stored |= {key: ("layers", name) for name in backbones if (key := f"layers:{name}") in extra}
        settings = {key: self.cache.encoder(name).extras[kind] for key, (kind, name) in stored.items()}
        problem = Problem(
            task=self.task,
            metric=self.metric,
            classes=tuple(counts.index),
            counts=tuple(counts.tolist()),
            rows=len(train),
            backbones=backbones,
            widths=widths,
            sizes={key: self.cache.read(*at, rows=frames[0].index[:1])[0].shape[2] for key, at in stored.items()},
            settings={key: setting for key, setting in settings.items() if setting is not True},
        )
        contents = [
            (rows.image, rows.image_ids, rows.labels, rows.views, {name: vars(c) for name, c in rows.extra.items()})
            for rows in (train, *val)
        ]
        texts = tuple(key for key in extra if key.startswith(("text:", "tokens:")))
        tuned = any(map(self.is_tuned, self._records(backbones, texts)))
        return Data(problem, train, val[0] if val else None, tuned=tuned), digest(contents, train.groups)

    def _text_space(self, name: str, problem: Problem, captions: list[str] | None) -> TextSpace:
        def tensor(found: tuple[np.ndarray, np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(found[0]).to(self.device)

        return TextSpace(
            backbone=problem.backbones.index(name) if name in problem.backbones else None,
            classes=tensor(self.cache.class_vectors(name, problem.classes)),
            words=tensor(self.cache.word_vectors(name, problem.vocabulary)),
            captions=None if captions is None else tensor(self.cache.text_vectors(name, captions)),
        )
