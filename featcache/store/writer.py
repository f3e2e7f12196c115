"""Changing a cache: taking locks, publishing shards, merging them, and committing the index.

The order of the steps keeps the cache safe. A shard that the index names is deleted only after an index that no longer
names it is on the disk. So whenever a process dies, the index names files that exist. The next writer finds any other
published shards, because it looks at the folder and not only at the index.
"""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from featcache.atomic_files import TEMPORARY, published
from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.store.checksummed import Damaged
from featcache.store.index import FORMAT, INDEX, LOCKS, MARKER, SHARDS, Index, check_format, is_cache, read_index
from featcache.store.locks import exclusive
from featcache.store.merging import merge
from featcache.store.shards import SHARD_BYTES, SHARD_NAME, Shard, Shelf, Strings, narrowed, offsets_of

PUBLISH_SECONDS = 2.0


def earlier_index(cache: Path, progress: Progress | None = None) -> Index | None:
    """The index that a writer starts from: None if there is none, or if it is damaged and must be rebuilt."""
    _refuse_other_folder(cache)
    try:
        return read_index(cache)
    except Damaged as damage:
        if progress:
            progress.warn(
                f"The index of {cache} {damage.cause}, so it is made again. It will have only the encoders that are "
                "named now, and its splits may differ."
            )
        return None


@contextmanager
def writing(cache: Path, progress: Progress, *, rank: int | None = None) -> Iterator["Writer"]:
    """Wait until this is the only writer. With `rank`, it is one of several writers that only add shards."""
    _refuse_other_folder(cache)
    with suppress(Damaged):
        check_format(cache)
    try:
        with ExitStack() as locks:
            (cache / LOCKS).mkdir(parents=True, exist_ok=True)
            if rank is None:
                locks.enter_context(exclusive(cache / LOCKS / "writer", progress))
                ranks = {path.name.partition(".")[0] for path in (cache / LOCKS).glob("rank-*")}
                for name in sorted(ranks):  # no more can appear now
                    locks.enter_context(exclusive(cache / LOCKS / name, progress))
                _lay_out(cache)
                for leftover in (*cache.glob(f"*{TEMPORARY}"), *(cache / SHARDS).glob(f"*{TEMPORARY}")):
                    leftover.unlink()
            else:
                with exclusive(cache / LOCKS / "writer", progress):
                    locks.enter_context(exclusive(cache / LOCKS / f"rank-{rank}", progress))
                    _lay_out(cache)
            writer = Writer(cache, progress)
            try:
                yield writer
            finally:  # also on Ctrl-C: finished work is worth keeping
                writer.publish()
    except OSError as error:
        raise FeatcacheError(
            f"The cache {cache} cannot be written ({error.strerror}); make room or give --cache a folder that you "
            "may write to, and run this again: what was already stored is kept."
        ) from None


class Writer:
    def __init__(self, cache: Path, progress: Progress) -> None:
        self.cache = cache
        self.earlier = earlier_index(cache, progress)
        self.seconds = 0.0
        """Time spent writing."""
        self._progress = progress
        self._shards: dict[str, dict[Path, Shard]] = {}
        self._pending: dict[tuple[str, str], list[tuple[str, np.ndarray]]] = defaultdict(list)
        self._pending_bytes = 0
        self._published_at = time.monotonic()

    def shelf(self, name: str) -> Shelf:
        return Shelf(self._published(name).values())

    def _published(self, name: str) -> dict[Path, Shard]:
        """The sound shards of a shelf. A damaged one is deleted, so that its items count as lacking."""
        if name not in self._shards:
            self._shards[name] = {}
            listed = self.earlier.manifest.shards_of(name) if self.earlier else []
            present = [path.name for path in (self.cache / SHARDS).glob(f"{name}.*") if SHARD_NAME.fullmatch(path.name)]
            for path in sorted(self.cache / SHARDS / file for file in {*listed, *present}):
                try:
                    self._shards[name][path] = Shard.open(path)
                except Damaged as damage:
                    self._progress.warn(f"The shard {path.name} {damage.cause}: what it held is computed again.")
                if path not in self._shards[name]:  # the error kept it mapped, and Windows would not have deleted it
                    path.unlink(missing_ok=True)
        return self._shards[name]

    def require_room(self, size: int) -> None:
        """Refuse to start on `size` bytes of new items if the disk could not also hold a merge."""
        needed, free = size + min(size, 2 * SHARD_BYTES), shutil.disk_usage(self.cache).free
        if needed > free:
            raise FeatcacheError(
                f"The new features need about {needed / 1e6:,.0f} MB and the disk of {self.cache} has "
                f"{free / 1e6:,.0f} MB free; make room, ask for less, or give --cache a folder on another disk."
            )

    def add(self, shelf: str, precision: str, keys: Sequence[str], items: Sequence[np.ndarray] | np.ndarray) -> None:
        """Queue a matrix [k, width] for each key, and publish if enough time or data has gone by."""
        for key, item in zip(keys, items, strict=True):
            self._pending[shelf, precision].append((key, item))
            self._pending_bytes += stored_bytes(1, item.size)
            if self._pending_bytes >= SHARD_BYTES:
                self.publish()
        if time.monotonic() - self._published_at >= PUBLISH_SECONDS:
            self.publish()

    def publish(self) -> None:
        while self._pending:
            (shelf, precision), pending = self._pending.popitem()
            keys, items = zip(*pending, strict=True)
            self.write(shelf, precision, keys, offsets_of(list(map(len, items))), narrowed(np.concatenate(items)))
        self._pending_bytes, self._published_at = 0, time.monotonic()

    def write(self, shelf: str, precision: str, keys: Sequence[str], offsets: np.ndarray, values: np.ndarray) -> None:
        """Publish one shard now, with the values in the type that they have."""
        start, shards = time.monotonic(), self._published(shelf)
        shard = Shard.write(self.cache / SHARDS, shelf, precision, keys, offsets, values)
        shards[shard.path] = shard
        self.seconds += time.monotonic() - start

    def uncommitted(self, index: Index) -> Index:
        """`index`, naming the shards of its shelves as they are. It is for a cache that only this process reads."""
        self.publish()
        names = sorted(path.name for shelf in index.manifest.shelves() for path in self._published(shelf))
        return replace(index, manifest=replace(index.manifest, shards=tuple(names)))

    def commit(self, index: Index, shelves: Collection[str], keep: Mapping[str, Strings] | None = None) -> Index:
        """Merge `shelves`, down to the keys in `keep` if given, and make `index` the cache's, naming their shards.

        For its other shelves, `index` must name the shards already. Returns the index as it was written.
        """
        self.publish()
        start = time.monotonic()
        in_use = set(self.earlier.manifest.shards if self.earlier else ())
        names = {name for shelf in index.manifest.shelves() - set(shelves) for name in index.manifest.shards_of(shelf)}
        for shelf in sorted(shelves):
            names |= merge(self.shelf(shelf), in_use, keep[shelf] if keep else None)
        index = replace(index, manifest=replace(index.manifest, shards=tuple(sorted(names))))
        self._replace_index(index.serialised()[1])
        for shelf in shelves:
            for path in self._shards.pop(shelf):
                if path.name not in names:
                    with suppress(PermissionError):  # Windows, while a reader has it mapped; the next merge takes it
                        path.unlink(missing_ok=True)
        self.earlier = index
        self.seconds += time.monotonic() - start
        return index

    def _replace_index(self, content: memoryview) -> None:
        path = self.cache / INDEX
        if self.earlier:  # the old file was verified, so equal checksums mean equal files
            with path.open("rb") as old:
                if old.read(64) == content[:64]:
                    return
        if check_format(self.cache) < FORMAT:  # first, or an earlier release could misread the new index
            _mark(self.cache)
        with published(path) as file:
            file.write(content)


def stored_bytes(items: int, values: int) -> int:
    """What items that hold `values` numbers in all take in a shard, as float16."""
    return 40 * items + 2 * values


def _refuse_other_folder(cache: Path) -> None:
    if not cache.exists() or is_cache(cache):
        return
    harmless = (LOCKS, MARKER, SHARDS, TEMPORARY, ".DS_Store")  # another writer may be laying the folder out just now
    if not cache.is_dir() or not all(entry.name.endswith(harmless) for entry in cache.iterdir()):
        raise FeatcacheError(f"{cache} exists and is not a cache; give --cache a new or empty folder.")


def _lay_out(cache: Path) -> None:
    try:
        check_format(cache)
    except Damaged:
        (cache / MARKER).unlink()
    if not (cache / MARKER).exists():
        _mark(cache)
    (cache / SHARDS).mkdir(exist_ok=True)


def _mark(cache: Path) -> None:
    with published(cache / MARKER) as file:
        file.write(json.dumps({"format": FORMAT}).encode() + b"\n")
