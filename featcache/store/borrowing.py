"""Copying items from other caches. Those are only read, and a fault in one just means that it has less to give."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from featcache.errors import FeatcacheError
from featcache.store.cache import Cache
from featcache.store.index import SHARDS
from featcache.store.shards import Shard, Shelf
from featcache.store.writer import Writer


def borrow(writer: Writer, name: str, keys: Sequence[str], caches: Iterable[Cache]) -> None:
    """Copy the items under these distinct `keys` from the caches' shelves of this name, unless the writer has them."""
    for cache in caches:
        if not len(lacking := np.array(keys, object)[writer.shelf(name).lacks(keys)]):
            return
        shelf = _sound_shelf(cache, name)
        positions = np.sort(shelf.find(lacking))
        positions = positions[positions >= 0]
        for shard, part in zip(
            shelf.shards, np.split(positions, positions.searchsorted(shelf.starts[1:-1])), strict=False
        ):
            try:
                values, offsets = shelf.read(part, shard.extent.dtype)
            except (FeatcacheError, OSError):  # a writer has merged it away just now
                continue
            if len(part):
                writer.write(name, shard.precision, shelf.keys.take(part).to_pylist(), offsets, values)


def _sound_shelf(cache: Cache, name: str) -> Shelf:
    """The shelf, without any shards that are damaged or gone."""
    files, shards = cache.index.manifest.shards_of(name), []
    with suppress(FeatcacheError, OSError):
        return cache.shelves.open(*files)
    for file in files:
        with suppress(FeatcacheError, OSError):
            shards.append(Shard.open(cache.path / SHARDS / file))
    with suppress(FeatcacheError):
        return Shelf(shards)
    return Shelf([])
