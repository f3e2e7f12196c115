"""Reading a cache. Needs no images, weights or torch, takes no lock and writes nothing."""

import html
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import xxhash

from featcache.errors import FeatcacheError, unknown
from featcache.store.checksummed import Damaged
from featcache.store.index import INDEX, SHARDS, EncoderRecord, Index, Kind, is_cache, packed, read_index
from featcache.store.row_groups import image_groups, row_groups
from featcache.store.shards import Shard, Shelf, text_keys


def open_cache(path: str | Path) -> "Cache":
    """Open the folder that `extract` or `import` wrote."""
    path = Path(path).expanduser()
    return Cache(path, finished_index(path))


def finished_index(path: Path) -> Index:
    if index := read_index(path):
        return index
    if is_cache(path):
        raise FeatcacheError(
            f"The cache {path} has no {INDEX}, so its extraction has not finished; "
            "run the same `featcache extract` again, and it goes on from where it stopped."
        )
    raise FeatcacheError(f"There is no cache at {path}; make one with `featcache extract DATA --cache {path}`.")


class Cache:
    """A table and its features, as they were when the cache was opened. Shards are verified when first read.

    `rows` arguments are positions in `table`. A `name` may be left out where the cache has one backbone.
    """

    def __init__(self, path: Path, index: Index) -> None:
        self.path = path.absolute()
        self.index = index
        self._manifest = index.manifest
        self._usable = (index.rows["reason"] == "").to_numpy()
        self._shelves: dict[str, Shelf] = {}
        self._positions: dict[str, np.ndarray] = {}
        self.task = index.manifest.task
        self.bounds = index.manifest.bounds
        self.root = Path(index.manifest.root)
        self.backbones = [record.name for record in index.manifest.backbones]
        self.text_encoders = [record.name for record in index.manifest.text_encoders]

    def __repr__(self) -> str:
        return f"<Cache {self.path}: {self._usable.sum():,} rows, {self.task}, {', '.join(self.backbones)}>"

    def _repr_html_(self) -> str:
        splits = ", ".join(f"{count:,} {split}" for split, count in self.table["split"].value_counts().items())
        facts = f"Cache {self.path}: {splits}, {len(self.failures):,} set aside; task {self.task}; "
        facts += f"backbones {', '.join(self.backbones)}; text encoders {', '.join(self.text_encoders) or 'none'}"
        rows = self.table.to_html(max_rows=6)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(facts)}</p>{rows}</div>'

    @cached_property
    def table(self) -> pd.DataFrame:
        """The usable rows in the user's order, with their splits."""
        return self.index.table[self._usable].reset_index(drop=True)

    @cached_property
    def failures(self) -> pd.DataFrame:
        """The rows set aside, with a `reason`, indexed by their positions in the user's whole table."""
        return self.index.table.assign(reason=self.index.rows["reason"])[~self._usable]

    @cached_property
    def image_keys(self) -> np.ndarray:
        """A key for each row of `table`; equal keys mean the same image."""
        return self.index.rows["picture"][self._usable].to_numpy(object)

    @cached_property
    def copies(self) -> np.ndarray:
        """A number for each row of `table`, equal for an image and its near copies, or for equal imported features."""
        return image_groups(self.index.manifest, self.index.rows[self._usable])

    @cached_property
    def groups(self) -> np.ndarray:
        """A number for each row of `table`, equal where rows share an image, a near copy or a subject."""
        return row_groups(self.copies, self.table, self.index.manifest.group)

    @cached_property
    def files(self) -> list[str]:
        """Where each row's image was at extraction: below `root`, or absolute."""
        return self.index.rows["file"][self._usable].tolist()

    def encoder(self, name: str | None = None) -> EncoderRecord:
        """The record of the backbone of this name, or else of the text encoder."""
        if name in self.text_encoders and name not in self.backbones:
            return self.text_encoder(name)
        return self._backbone(name)

    def text_encoder(self, name: str) -> EncoderRecord:
        if name not in self.text_encoders:
            raise unknown("cached text encoder", name, self.text_encoders)
        return self.index.manifest.text_encoders[self.text_encoders.index(name)]

    def fingerprint(self) -> str:
        """Changes whenever a feature of some row could have; editing labels does not change it."""
        manifest = self.index.manifest
        digest = xxhash.xxh3_128(repr(manifest.shards).encode())
        for record in (*manifest.backbones, *manifest.text_encoders):
            digest.update(repr((record.name, record.identity)).encode())
        for record in manifest.backbones:
            digest.update(packed(self.index.keys(record))[1].data)
        digest.update(self._usable.tobytes())
        return digest.hexdigest()

    def features(
        self, name: str | None = None, *, rows: npt.ArrayLike | None = None, dtype: npt.DTypeLike | None = np.float32
    ) -> np.ndarray:
        """Pooled vectors [rows, width], not normalised. `dtype=None` keeps the stored type."""
        return self._of_images(self._backbone(name), "vectors", rows, dtype)[0][:, 0]

    def grid(self, name: str | None = None, *, rows: npt.ArrayLike | None = None) -> np.ndarray:
        """[rows, cells, channels] in the stored type."""
        record = self._backbone(name)
        if not record.grid:
            raise FeatcacheError(f"The cache {self.path} has no grid for {record.name!r}; extract with --grid.")
        return self._of_images(record, "grid", rows, None)[0]

    def views(self, name: str | None = None, *, rows: npt.ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Augmented views [rows, N, width] in the stored type, and which rows have them (all training rows do)."""
        record = self._backbone(name)
        if not record.views:
            raise FeatcacheError(f"The cache {self.path} has no views for {record.name!r}; extract with --views N.")
        views, found = self._of_images(record, "views", rows, None)
        return _spread(views.reshape(-1, record.views, record.width), found), found

    def word_vectors(self, encoder: str, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """float32 [n, width], and which were found: a string that was never encoded gets zeros and False."""
        return self._mean_vectors(encoder, "words", words)

    def class_vectors(self, encoder: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """As `word_vectors`, for class names, which a text tower encodes inside prompts."""
        return self._mean_vectors(encoder, "classes", names)

    def text_vectors(self, encoder: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """As `word_vectors`, for texts: the mean of each one's windows."""
        return self._mean_vectors(encoder, "texts", texts)

    def text_windows(self, encoder: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """A float32 vector for each window [total, width], and offsets [n + 1]."""
        return self._of_all_texts(self.text_encoder(encoder), "texts", texts, np.float32)

    def token_states(self, encoder: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The states at the encoder's `text_layer` [total tokens, width] in the stored type, and offsets [n + 1]."""
        record = self.text_encoder(encoder)
        if record.text_layer is None:
            raise FeatcacheError(
                f"The cache {self.path} has no token states of {encoder!r}; they are stored for pairs, "
                "from a BERT-like encoder such as --text mbert."
            )
        return self._of_all_texts(record, "tokens", texts, None)

    def text_layers(self, encoder: str) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """The config and float32 weights of the layers after `text_layer`, or None if it is the last."""
        record = self.text_encoder(encoder)
        if not record.layer_shapes:
            return None
        values, offsets = self._of_all_texts(record, "layers", list(record.layer_shapes), np.float32)
        tensors = zip(record.layer_shapes.items(), np.split(values, offsets[1:-1]), strict=True)
        return record.layer_config, {name: tensor.reshape(shape) for (name, shape), tensor in tensors}

    def _backbone(self, name: str | None) -> EncoderRecord:
        if name is None and len(self.backbones) != 1:
            raise FeatcacheError(f"The cache {self.path} has several backbones; name one of {self.backbones}.")
        if name is not None and name not in self.backbones:
            raise unknown("cached backbone", name, self.backbones)
        return self.index.manifest.backbones[0 if name is None else self.backbones.index(name)]

    def _of_images(
        self, record: EncoderRecord, kind: Kind, rows: npt.ArrayLike | None, dtype: npt.DTypeLike | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """[found rows, k, width], and which rows were found."""
        chosen: Any = slice(None) if rows is None else np.asarray(rows) if np.size(rows) else np.zeros(0, int)
        name = record.shelf(kind)

        def locate(shelf: Shelf) -> np.ndarray:
            if name not in self._positions:
                self._positions[name] = shelf.find(self.index.keys(record))[self._usable]
            return self._positions[name][chosen]

        values, _, found = self._read(name, locate, dtype)
        size = self._shelves[name].sizes[:1].sum()
        if (kind != "views" and not found.all()) or len(values) != found.sum() * size:
            raise Damaged(self.path, f"lacks the {kind} of {record.name!r} for some rows")
        return values.reshape(found.sum(), size, values.shape[1]), found

    def _of_texts(
        self, record: EncoderRecord, kind: Kind, texts: Sequence[str], dtype: npt.DTypeLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._read(record.shelf(kind), lambda shelf: shelf.find(text_keys(texts)), dtype)

    def _of_all_texts(
        self, record: EncoderRecord, kind: Kind, texts: Sequence[str], dtype: npt.DTypeLike | None
    ) -> tuple[np.ndarray, np.ndarray]:
        values, offsets, found = self._of_texts(record, kind, texts, dtype)
        if not found.all():
            raise FeatcacheError(
                f"The text {list(texts)[found.argmin()][:60]!r} was never encoded by {record.name!r} in {self.path}; "
                "run `featcache extract` on the table that has it."
            )
        return values, offsets

    def _mean_vectors(self, encoder: str, kind: Kind, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        record = self.text_encoder(encoder)
        values, offsets, found = self._of_texts(record, kind, texts, np.float32)
        if len(values) > found.sum():
            values = np.add.reduceat(values, offsets[:-1]) / np.diff(offsets).astype(np.float32)[:, None]
        return _spread(values.reshape(-1, record.width), found), found

    def _read(
        self, name: str, locate: Callable[[Shelf], np.ndarray], dtype: npt.DTypeLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The items that `locate` finds on a shelf, their offsets, and which of those sought were found."""
        while True:
            try:
                if name not in self._shelves:
                    files = self._manifest.shards_of(name)
                    self._shelves[name] = Shelf(Shard.open(self.path / SHARDS / file) for file in files)
                positions = locate(self._shelves[name])
                return *self._shelves[name].read(positions[positions >= 0], dtype), positions >= 0
            except Damaged as damage:
                self._follow_merge(name, damage)

    def _follow_merge(self, shelf: str, damage: Damaged) -> None:
        """A writer may have moved the same items to new shards since the index was read; if not, it is damage."""
        latest = finished_index(self.path).manifest
        if latest.shards_of(shelf) == self._manifest.shards_of(shelf):
            raise damage
        if not latest.shards_of(shelf):
            raise FeatcacheError(f"These features were removed from {self.path} after it was opened; open it again.")
        others = [name for name in self._manifest.shards if not name.startswith(shelf)]
        self._manifest = replace(self._manifest, shards=(*others, *latest.shards_of(shelf)))
        self._shelves.pop(shelf, None)
        self._positions.pop(shelf, None)


def _spread(values: np.ndarray, found: np.ndarray) -> np.ndarray:
    """`values`, which has an entry for each True in `found`, with zeros for each False."""
    if found.all():
        return values
    result = np.zeros((len(found), *values.shape[1:]), values.dtype)
    result[found] = values
    return result
