"""Rows of a cache as a head's inputs, for training and for prediction alike."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from featcache.data.tables.name_lists import count_names, multi_hot
from featcache.store import Cache

from ..batch import Column, Data, Flags, Lazy, Rows
from .pair_inputs import read_texts
from .stored_columns import Shared, held_if_small


def read_rows(
    cache: Cache, frame: pd.DataFrame, backbones: Sequence[str], extra: Collection[str], device: torch.device
) -> Rows:
    """The rows of `frame`, whose index holds their positions in the cache, without labels or words."""
    positions = frame.index.to_numpy()
    vectors = [cache.features(name, rows=positions, dtype=None) for name in backbones]
    image = torch.from_numpy(vectors[0] if len(vectors) == 1 else np.concatenate(vectors, 1)).to(device)
    del vectors
    image_ids = pd.factorize(cache.image_keys[positions])[0]
    index = torch.from_numpy(image_ids).to(device)
    columns: dict[str, Column] = {}
    for key in (key for key in extra if ":" not in key or key.startswith("layers:")):
        (kind, _, name), first_rows = key.partition(":"), positions[np.unique(image_ids, return_index=True)[1]]
        columns[key] = Shared(_read_kind(cache, kind, name or backbones[0], first_rows, device), index)
    if not cache.task.paired:
        return Rows(image, index, extra=columns)
    texts, text_columns = read_texts(cache, frame["text"], extra, device)
    return Rows(image, index, extra=columns | text_columns, texts=texts)


def _read_kind(cache: Cache, kind: str, backbone: str, positions: np.ndarray, device: torch.device) -> Tensor | Lazy:
    """[positions, k, width]"""

    def read(rows: Tensor) -> Tensor:
        return torch.from_numpy(cache.read(kind, backbone, rows=positions[rows.numpy()])[0]).to(device)

    return held_if_small(Lazy(read, (len(positions), *read(torch.arange(1)).shape[1:])), device)


def read_views(cache: Cache, positions: np.ndarray, backbones: Sequence[str], image: Tensor) -> Tensor | Lazy | None:
    """[rows, views, width]. Where a row or a backbone has no views, its plain vector in `image` takes their place."""
    counts = [int(cache.encoder(name).extras.get("views", 0)) for name in backbones]

    def read(rows: Tensor) -> Tensor:
        views = image[rows][:, None].repeat(1, max(counts), 1)
        parts = views.split([cache.encoder(name).width for name in backbones], 2)
        for name, count, part in zip(backbones, counts, parts, strict=True):
            if count:
                stored, found = map(torch.from_numpy, cache.views(name, rows=positions[rows.numpy()]))
                part[found, :count] = stored[found].to(part)
        return views

    return held_if_small(Lazy(read, (len(image), max(counts), image.shape[1])), image.device) if any(counts) else None


def with_words(data: Data, frame: pd.DataFrame, control: str, size: int, seed: int) -> tuple[Data, pd.DataFrame]:
    """Add the `size` commonest words of the training rows to `data`. Also return `frame` after the `control`.

    The control "shuffled" permutes the rows of `frame`, and "none" removes the words but keeps the vocabulary. Captions
    carry the same knowledge as words, so they are treated in the same way.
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
