"""HDF5 files that carry their own checksum.

Such a file is ordinary HDF5: a flat set of contiguous datasets, of which `meta` holds JSON. Its user block, which HDF5
ignores, starts with the XXH3-128 of everything after the block. The checksum is tested before the HDF5 library reads
anything, because damaged metadata can crash the library. The library is then only asked where each dataset lies, so no
link, filter or external storage in someone else's file is ever followed.
"""

import io
import json
import math
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
import xxhash

from featcache.errors import FeatcacheError

USER_BLOCK = 512
_DTYPES = {"|u1", "<i8", "<f2", "<f4", "|S32"}


class Damaged(FeatcacheError):
    """A file of the cache is missing or is not what was written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} {cause}; copy the cache again, or repair it by repeating the `featcache extract` or "
            "`featcache import` that made it."
        )
        self.cause = cause


class Extent(NamedTuple):
    """Where a dataset lies in its file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def within(self, content: bytes | mmap.mmap) -> np.ndarray:
        count = math.prod(self.shape)
        return np.frombuffer(content, self.dtype, count, self.offset if count else 0).reshape(self.shape)


@dataclass(frozen=True)
class VerifiedFile:
    """A file whose checksum is correct."""

    checksum: str
    meta: dict[str, Any]
    extents: dict[str, Extent]
    content: bytes | mmap.mmap

    def __getitem__(self, name: str) -> np.ndarray:
        """A read-only view of a dataset."""
        return self.extents[name].within(self.content)


def with_checksum(meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[str, memoryview]:
    """The checksum and the bytes of a new file.

    It is built in memory, because HDF5 does not recover from a full disk.
    """
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", userblock_size=USER_BLOCK) as file:
        for name, array in {"meta": np.frombuffer(json.dumps(meta).encode(), np.uint8), **arrays}.items():
            file.create_dataset(name, data=array, track_times=False)
    content = buffer.getbuffer()
    checksum = xxhash.xxh3_128_hexdigest(content[USER_BLOCK:])
    content[:USER_BLOCK] = _user_block(checksum)
    return checksum, content


@contextmanager
def open_verified(path: Path, *, mapped: bool) -> Iterator[VerifiedFile]:
    """Verify and open a file. A lookup or value error in the caller's `with` block is also reported as damage."""
    refuse_link(path)
    if not path.is_file():
        raise Damaged(path, "is missing")
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file.read()
            checksum = xxhash.xxh3_128_hexdigest(memoryview(content)[USER_BLOCK:])
            if content[:USER_BLOCK] != _user_block(checksum):
                raise Damaged(path, "fails its checksum")
            extents = _extents(file)
        yield VerifiedFile(checksum, json.loads(extents["meta"].within(content).tobytes()), extents, content)
    except FileNotFoundError:
        raise Damaged(path, "is missing") from None
    except OSError as error:  # says nothing about the content, so it must not lead to a repair
        raise FeatcacheError(f"{path} cannot be read ({error.strerror}); check its permissions and its disk.") from None
    except (ValueError, KeyError, TypeError, IndexError, OverflowError):
        raise Damaged(path, "does not have the layout of a cache file") from None


def refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise FeatcacheError(f"{path} is a link, which could lead out of the cache; replace it with a copy (cp -rL).")


def _user_block(checksum: str) -> bytes:
    return f"xxh3-128 {checksum}\n".encode().ljust(USER_BLOCK, b"\0")


def _extents(file: IO[bytes]) -> dict[str, Extent]:
    extents = {}
    try:
        with h5py.File(file, "r") as hdf5:
            for name in hdf5:
                if not isinstance(hdf5.get(name, getlink=True), h5py.HardLink):
                    raise ValueError(name)
                dataset = hdf5[name].id
                layout = dataset.get_create_plist()
                if layout.get_layout() != h5py.h5d.CONTIGUOUS or layout.get_external_count():
                    raise ValueError(name)
                size = math.prod(dataset.shape) * dataset.dtype.itemsize
                if dataset.dtype.str not in _DTYPES or dataset.get_storage_size() != size:
                    raise ValueError(name)
                extents[name] = Extent(np.dtype(dataset.dtype.str), dataset.shape, dataset.get_offset())
    except (OSError, RuntimeError, AttributeError) as error:  # HDF5's own complaints, and groups
        raise ValueError(error) from None
    return extents
