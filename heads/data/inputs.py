"""Rows of a cache as a head's inputs, for training and for prediction alike."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from featcache.data.tables.name_lists import count_names, multi_hot
from featcache.store import Cache

from ..batch import Column, Data, Flags, Need, Rows
from .pair_inputs import read_texts, token_encoders, towers


@dataclass(frozen=True)
class Shared:
    """A column whose rows share values, each of which is held once."""

    values: Tensor
    index: Tensor

    def __getitem__(self, index: Tensor) -> Tensor:
        return self.values[self.index[index]]


def read_rows(
    cache: Cache, frame: pd.DataFrame, backbones: Sequence[str], extra: Collection[str], device: torch.device
) -> Rows:
    """The rows of `frame`, whose index holds their positions in the cache, without labels or words."""
    positions = frame.index.to_numpy()
    image = side_by_side([cache.features(name, rows=positions, dtype=None) for name in backbones]).to(device)
    pictures = pd.factorize(cache.image_keys[positions])[0]
    index = torch.from_numpy(pictures).to(device)
    columns: dict[str, Column] = {}
    if "grid" in extra:
        first_rows = positions[np.unique(pictures, return_index=True)[1]]
        grid = cache.grid(backbones[0], rows=first_rows)
        columns["grid"] = Shared(torch.from_numpy(grid).to(device), index)
    if not cache.task.paired:
        return Rows(image, index, extra=columns)
    texts, text_columns = read_texts(cache, frame["text"], extra, device)
    return Rows(image, index, extra=columns | text_columns, texts=texts)


def read_views(cache: Cache, positions: np.ndarray, backbones: Sequence[str], image: Tensor) -> Tensor | None:
    """[rows, views, width]. A row or a backbone that has no views repeats its plain vector."""
    counts = [cache.encoder(name).views for name in backbones]
    if not any(counts):
        return None
    views = image[:, None].repeat(1, max(counts), 1)
    parts = views.split([cache.encoder(name).width for name in backbones], 2)
    for name, count, part in zip(backbones, counts, parts, strict=True):
        if count:
            stored, found = (torch.from_numpy(array).to(image.device) for array in cache.views(name, rows=positions))
            part[found, :count] = stored[found].to(part.dtype)
    return views


def lacking(cache: Cache, backbones: Sequence[str], need: Need) -> str | None:
    """Why the cache cannot give what a head needs, with the fix; None if it can."""
    if need == "grid" and not cache.encoder(backbones[0]).grid:  # always the first's, whatever else a cache has
        return f"the spatial grid of {backbones[0]!r}, which the cache lacks; extract again with --grid"
    if need == "texts" and not cache.text_encoders:
        return "text vectors, which the cache lacks; extract with a backbone that has a text tower, such as clip-b32"
    if need == "tower" and not towers(cache, backbones):
        return "a backbone with its own text tower; extract and train with one, such as --backbone clip-b32"
    if need == "tokens" and not token_encoders(cache):
        return "token states, which the cache lacks; extract again with --text mbert"
    return None


def side_by_side(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(arrays[0] if len(arrays) == 1 else np.concatenate(arrays, -1))


def with_words(data: Data, frame: pd.DataFrame, control: str, size: int, seed: int) -> tuple[Data, pd.DataFrame]:
    """`data` with the `size` commonest `words` of its training rows, and `frame` as the `control` leaves it.

    "shuffled" deals the rows of `frame` out at random, and "none" takes the words away but keeps the vocabulary.
    Captions carry the same knowledge as words, so they go the same way.
    """
    frame = frame.iloc[np.random.default_rng(seed).permutation(len(frame))] if control == "shuffled" else frame
    words = frame["words"]
    counts = count_names(words).sort_values(ascending=False, kind="stable")[:size]
    step = max(1, 2**26 // max(1, len(counts)))  # rows whose flags take 64 MB before they are packed
    parts = (words.iloc[start : start + step] for start in range(0, len(words), step))
    packed = np.concatenate([np.packbits(multi_hot(part, counts.index.tolist()), axis=1) for part in parts])
    per_row = round(float(counts.sum() / max(1, packed.any(1).sum())))
    problem = replace(
        data.problem, vocabulary=tuple(counts.index), word_counts=tuple(counts.tolist()), words_per_row=per_row
    )
    flags = Flags(torch.from_numpy(packed * (control != "none")).to(data.train.device), len(counts))
    frame = frame.assign(text="") if control == "none" else frame
    return replace(data, problem=problem, train=replace(data.train, words=flags)), frame
