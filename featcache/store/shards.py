"""Shards, and the shelves that they make up.

Everything that a cache stores is an *item*: a matrix [k, width] under a key. An image's vector has k = 1, its grid a
row for each cell, a text's states a row for each token. A *shelf* is all the items of one kind from one encoder; it is
spread over immutable shards named `SHELF.CHECKSUM.h5`.
"""

import mmap
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.atomic_files import published
from featcache.store.checksummed import Damaged, Extent, open_verified, with_checksum

SHARD_NAME = re.compile(r"([a-z]+-[0-9a-f]{16})\.([0-9a-f]{32})\.h5")
SHARD_BYTES = 32 << 20
EXACT = "fp32"
STEP_VALUES = 1 << 16  # a step of reading that stays in the processor's cache
with np.errstate(invalid="ignore"):
    _FLOAT16S = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)

Strings: TypeAlias = Sequence[str] | pd.Series | np.ndarray | pa.Array


def key_of(content: bytes | np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(content)  # type: ignore[arg-type]


def text_keys(texts: Iterable[str]) -> list[str]:
    return [key_of(text.encode()) for text in texts]


def arrow_strings(strings: Strings) -> pa.LargeStringArray:
    array = strings if isinstance(strings, pa.ChunkedArray) else pa.array(strings, pa.large_string())
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def among(strings: Strings, others: Strings) -> np.ndarray:
    """Whether each of `strings` is one of `others`. pandas' `isin` takes seconds for a million."""
    return np.asarray(pc.is_in(arrow_strings(strings), value_set=arrow_strings(others)))


def offsets_of(sizes: npt.ArrayLike) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def widened(values: np.ndarray) -> np.ndarray:
    """`values` as float32. For float16, looking them up is twice as fast as numpy's own cast."""
    if values.dtype == np.float16:
        return _FLOAT16S.take(values.view(np.uint16), mode="wrap")
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def narrowed(values: np.ndarray) -> np.ndarray:
    """`values` as float16 if none overflows and they are not all so small that they would lose their digits."""
    if values.dtype == np.uint8:
        return values
    with np.errstate(over="ignore"):
        largest = np.float32(max(values.max(initial=0), -values.min(initial=0)))
        fits = np.isfinite(largest.astype(np.float16)) and not 0 < largest < 2**-10
    return values.astype(np.float16) if fits else values


@dataclass(frozen=True, eq=False)
class Shard:
    """A verified shard. Item i is `values()[offsets[i] : offsets[i + 1]]`."""

    path: Path
    precision: str
    keys: pa.LargeStringArray
    offsets: np.ndarray
    extent: Extent
    stamp: tuple[int, int]  # the file's size and time when it was verified

    @classmethod
    def open(cls, path: Path) -> "Shard":
        with open_verified(path, mapped=True) as file:
            if path.name != f"{file.meta['shelf']}.{file.checksum}.h5":
                raise Damaged(path, "holds another shard than its name says")
            keys, offsets, (length, _) = file["keys"], file["offsets"].astype(np.int64), file["values"].shape
            in_order = offsets[0] == 0 and offsets[-1] == length and (np.diff(offsets) > 0).all()
            if offsets.shape != (len(keys) + 1,) or not in_order or file["values"].dtype.kind not in "fu":
                raise ValueError(path)
            strings = pa.array(keys, pa.binary()).cast(pa.large_string())
            return cls(path, str(file.meta["precision"]), strings, offsets, file.extents["values"], _stamp(path))

    @classmethod
    def write(
        cls, folder: Path, shelf: str, precision: str, keys: Sequence[str], offsets: np.ndarray, values: np.ndarray
    ) -> "Shard":
        arrays = {"keys": np.array(keys, "S32"), "offsets": offsets, "values": values}
        checksum, content = with_checksum({"shelf": shelf, "precision": precision}, arrays)
        path = folder / f"{shelf}.{checksum}.h5"
        with published(path) as file:
            file.write(content)
        return cls.open(path)

    @property
    def size(self) -> int:
        return self.stamp[0]

    def values(self) -> np.ndarray:
        """The values [total, width].

        The file is mapped only while the result exists, so a large cache uses up neither memory nor file descriptors.
        """
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            if _stamp(self.path) == self.stamp:
                return self.extent.within(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return Shard.open(self.path).values()


class Shelf:
    """Items by key. Where a key repeats, an exact shard wins, then the larger one, then the first by name."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self.shards = sorted(shards, key=lambda shard: (shard.precision != EXACT, -shard.size, shard.path.name))
        self.keys = arrow_strings(pa.chunked_array([shard.keys for shard in self.shards], pa.large_string()))
        self.starts = offsets_of([len(shard.keys) for shard in self.shards])
        self.sizes = np.concatenate([np.zeros(0, np.int64), *(np.diff(shard.offsets) for shard in self.shards)])
        self.width = self.shards[0].extent.shape[1] if self.shards else 0
        for shard in self.shards:
            if shard.extent.shape[1] != self.width:
                raise Damaged(shard.path, "has another width than the shards beside it")

    def find(self, keys: Strings) -> np.ndarray:
        """The position of each key on the shelf, or -1."""
        return pc.index_in(arrow_strings(keys), value_set=self.keys).fill_null(-1).to_numpy().astype(np.int64)

    def lacks(self, keys: Strings, *, exact: bool = False) -> np.ndarray:
        """Whether each key is absent, or with `exact`, was not computed in fp32."""
        shelf = Shelf(shard for shard in self.shards if shard.precision == EXACT) if exact else self
        return ~among(keys, shelf.keys)

    def read(self, positions: np.ndarray, dtype: npt.DTypeLike | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The items at `positions`, end to end [total, width], and their offsets [n + 1]."""
        if dtype is None:
            dtype = np.result_type(*[shard.extent.dtype for shard in self.shards] or [np.dtype("f2")])
        offsets = offsets_of(self.sizes[positions])
        result = np.empty((offsets[-1], self.width), dtype)
        order = np.argsort(positions, kind="stable")
        wanted = np.split(order, np.searchsorted(positions[order], self.starts[1:-1]))

        def copy(number: int) -> None:
            shard, targets = self.shards[number], wanted[number]
            values, items = shard.values(), positions[targets] - self.starts[number]
            if len(result) == len(positions):  # plain vectors, of which there may be millions
                step = max(1, STEP_VALUES // max(1, self.width))
                for at in range(0, len(items), step):
                    part = values[shard.offsets[items[at : at + step]]]
                    result[targets[at : at + step]] = part if part.dtype == dtype else widened(part)
            else:
                for target, item in zip(targets, items, strict=True):
                    begin, end = shard.offsets[item : item + 2]
                    result[offsets[target] : offsets[target + 1]] = values[begin:end]

        with ThreadPoolExecutor(4) as pool:  # widening float16 is slower than the memory, so threads help
            each = pool.map if result.nbytes > SHARD_BYTES else map  # they would only delay a training batch
            list(each(copy, [number for number, targets in enumerate(wanted) if len(targets)]))
        return result, offsets


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
