"""Reading a cache. This needs no images, weights or torch, takes no lock and writes nothing."""

import html
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import xxhash

from featcache.encoders.names import DEFAULT_BACKBONES
from featcache.errors import FeatcacheError, unknown
from featcache.kinds import feature_kind
from featcache.store.checksummed import Damaged
from featcache.store.detections import found_objects
from featcache.store.index import EncoderRecord, Index, finished_index, packed
from featcache.store.items import Items, Shelves
from featcache.store.row_groups import image_groups, row_groups
from featcache.store.shards import Strings, text_keys


def open_cache(path: str | Path) -> "Cache":
    """Open the folder that `extract` or `import` wrote."""
    path = Path(path).expanduser()
    return Cache(path, finished_index(path))


class Cache:
    """A table and its features, as they were when the cache was opened. Shards are verified when first read.

    `rows` arguments are positions in `table`. A `name` may be left out where the cache has one backbone, or just the
    default ones, of which it then means the first.
    """

    def __init__(self, path: Path, index: Index, shelves: Shelves | None = None) -> None:
        self.path = path.absolute()
        self.index = index
        self.shelves = shelves or Shelves(self.path)
        self._usable = (index.rows["reason"] == "").to_numpy()
        self._image_items: dict[str, Items] = {}
        self.task = index.manifest.task
        self.bounds = index.manifest.bounds
        self.root = Path(index.manifest.root)
        self.backbones = [record.name for record in index.manifest.backbones if not record.objects]
        self.class_names = index.manifest.class_names
        self.detector = next((record.name for record in index.manifest.backbones if record.objects), None)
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
        return self.labelled_table.assign(label="") if self.index.manifest.implied_labels else self.labelled_table

    @cached_property
    def labelled_table(self) -> pd.DataFrame:
        """`table` as it is trained on: for retrieval each matching pair has YES, even if the user wrote no labels."""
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
        """The record of the backbone or the detector of this name, or else of the text encoder."""
        if name in self.text_encoders and name not in self.backbones:
            return self.text_encoder(name)
        return self._backbone(name)

    def text_encoder(self, name: str) -> EncoderRecord:
        if name not in self.text_encoders:
            raise unknown("cached text encoder", name, self.text_encoders)
        return self.index.manifest.text_encoders[self.text_encoders.index(name)]

    def read_as(
        self, backbones: Iterable[EncoderRecord], texts: Iterable[EncoderRecord], other: "Cache | None" = None
    ) -> "Cache":
        """A view with these encoders in place of its own. What it lacks is read from an `other` cache.

        Features are found by an encoder's identity, so the records may have any names.
        """
        manifest, shelves = replace(self.index.manifest, backbones=(*backbones,), text_encoders=(*texts,)), self.shelves
        if other is not None:
            own = {name.partition(".")[0] for name in manifest.shards}
            theirs = [name for name in other.index.manifest.shards if name.partition(".")[0] not in own]
            manifest = replace(manifest, shards=(*manifest.shards, *theirs))
            shelves = shelves.joined(other.shelves, set(theirs))
        return Cache(self.path, replace(self.index, manifest=manifest), shelves)

    def fingerprint(self) -> str:
        """A hash that changes whenever a feature of some row could have changed. Editing labels does not change it."""
        manifest = self.index.manifest
        digest = xxhash.xxh3_128(repr(manifest.shards).encode())
        for record in (*manifest.backbones, *manifest.text_encoders):
            digest.update(repr((record.name, record.identity)).encode())
        for record in manifest.backbones:
            digest.update(packed(self.index.keys(record))[1].data)
        if manifest.class_names:
            digest.update(repr(sorted(manifest.class_names.items())).encode())
        digest.update(self._usable.tobytes())
        return digest.hexdigest()

    def features(
        self, name: str | None = None, *, rows: npt.ArrayLike | None = None, dtype: npt.DTypeLike | None = np.float32
    ) -> np.ndarray:
        """Pooled vectors [rows, width], not normalised. `dtype=None` keeps the stored type."""
        return self.read("vectors", name, rows=rows, dtype=dtype)[0][:, 0]

    def grid(self, name: str | None = None, *, rows: npt.ArrayLike | None = None) -> np.ndarray:
        """[rows, cells, channels] in the stored type."""
        return self.read("grid", name, rows=rows)[0]

    def views(self, name: str | None = None, *, rows: npt.ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Augmented views [rows, N, width] in the stored type, and which rows have them (all training rows do)."""
        return self.read("views", name, rows=rows)

    def objects(self, *, rows: npt.ArrayLike | None = None) -> list[list[str]]:
        """For each row, the names of the objects that the detector found in its image, the most confident first."""
        if self.detector is None:
            raise FeatcacheError(f"The cache {self.path} has no detected objects; extract with --detector.")
        return found_objects(self.features(self.detector, rows=rows), self.encoder(self.detector).objects)

    def read(
        self, kind: str, name: str | None = None, *, rows: Any = None, dtype: npt.DTypeLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A backbone's features of any kind as [rows, k, width], and which rows have them. The others get zeros."""
        record, partial = self._backbone(name), feature_kind(kind).training_only
        if kind not in record.image_kinds:
            fix = f"extract with {feature_kind(kind).option.format(name=kind)}"
            raise FeatcacheError(f"The cache {self.path} has no {kind} for {record.name!r}; {fix}.")
        if (shelf := record.shelf(kind)) not in self._image_items:
            self._image_items[shelf] = self._items(shelf, self.index.keys(record)[self._usable])
        items = self._image_items[shelf]
        chosen = slice(None) if rows is None else np.asarray(rows) if np.size(rows) else np.zeros(0, int)
        values, _, found = items.read(chosen, dtype)
        size = items.shelf.sizes[:1].sum() or len(feature_kind(kind).inputs(record.image_kinds[kind]))
        if not (partial or found.all()) or len(values) != found.sum() * size:
            raise Damaged(self.path, f"lacks the {kind} of {record.name!r} for some rows")
        return _spread(values.reshape(found.sum(), size, values.shape[1] or record.width), found), found

    def word_vectors(self, encoder: str, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """float32 [n, width], and which were found: a string that was never encoded gets zeros and False."""
        return self._mean_vectors(encoder, "words", words)

    def class_vectors(self, encoder: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """As `word_vectors`, for labels. Each is read under any name that it was given, by a tower inside prompts."""
        return self._mean_vectors(encoder, "classes", self.index.manifest.named(names))

    def text_vectors(self, encoder: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """As `word_vectors`, for texts: the mean of each one's windows."""
        return self._mean_vectors(encoder, "texts", texts)

    def text_windows(self, encoder: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """A float32 vector for each window [total, width], and offsets [n + 1]."""
        return self.text_items(encoder, "texts", texts).read(dtype=np.float32)[:2]

    def token_states(self, encoder: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The states at the encoder's `text_layer` [total tokens, width] in the stored type, and offsets [n + 1]."""
        if self.text_encoder(encoder).text_layer is None:
            raise FeatcacheError(
                f"The cache {self.path} has no token states of {encoder!r}; they are stored for pairs, "
                "from a BERT-like encoder such as --text mbert."
            )
        return self.text_items(encoder, "tokens", texts).read()[:2]

    def text_layers(self, encoder: str) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """The config and float32 weights of the layers after `text_layer`, or None if it is the last."""
        record = self.text_encoder(encoder)
        if not record.layer_shapes:
            return None
        values, offsets, _ = self.text_items(encoder, "layers", list(record.layer_shapes)).read(dtype=np.float32)
        tensors = zip(record.layer_shapes.items(), np.split(values, offsets[1:-1]), strict=True)
        return record.layer_config, {name: tensor.reshape(shape) for (name, shape), tensor in tensors}

    def text_items(self, encoder: str, kind: str, texts: Sequence[str]) -> Items:
        """A text encoder's items for these texts, which can be read in parts. Every text must have been encoded."""
        path = self.path

        def missing(position: int) -> FeatcacheError:
            return FeatcacheError(
                f"The text {list(texts)[position][:60]!r} was never encoded by {encoder!r} in {path}; "
                "run `featcache extract` on the table that has it."
            )

        return self._items(self.text_encoder(encoder).shelf(kind), text_keys(texts), missing)

    def _items(self, shelf: str, keys: Strings, missing: Callable[[int], Exception] | None = None) -> Items:
        return Items(self.shelves, shelf, self.index.manifest.shards_of(shelf), keys, missing)

    def _backbone(self, name: str | None) -> EncoderRecord:
        if name is None and len(self.backbones) != 1 and tuple(self.backbones) != DEFAULT_BACKBONES:
            raise FeatcacheError(f"The cache {self.path} has several backbones; name one of {self.backbones}.")
        if name not in (None, self.detector, *self.backbones):
            raise unknown("cached backbone", str(name), self.backbones)
        name = self.backbones[0] if name is None else name
        return next(record for record in self.index.manifest.backbones if record.name == name)

    def _mean_vectors(self, encoder: str, kind: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        record = self.text_encoder(encoder)
        values, offsets, found = self._items(record.shelf(kind), text_keys(texts)).read(dtype=np.float32)
        if len(values) > found.sum():
            values = np.add.reduceat(values, offsets[:-1]) / np.diff(offsets).astype(np.float32)[:, None]
        return _spread(values.reshape(-1, record.width), found), found


def _spread(values: np.ndarray, found: np.ndarray) -> np.ndarray:
    """`values`, which has an entry for each True in `found`, with zeros for each False."""
    if found.all():
        return values
    result = np.zeros((len(found), *values.shape[1:]), values.dtype)
    result[found] = values
    return result
