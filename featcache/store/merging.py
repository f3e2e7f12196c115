"""Rewriting a shelf as few, full shards."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from featcache.store.shards import SHARD_BYTES, Shard, Shelf, Strings, among


def merge(shelf: Shelf, in_use: Collection[str], keep: Strings | None = None) -> set[str]:
    """Join small shards, dropping items that another shard supersedes and, given `keep`, those of other keys.

    Returns the names of the shards that now make up the shelf. A joined shard is deleted at once unless it is
    `in_use` by the index, so that merging a long extraction does not need its size again on the disk.
    """
    live = shelf.find(shelf.keys) == np.arange(len(shelf.keys))
    if keep is not None:
        live &= among(shelf.keys, keep)
    masks = dict(zip(shelf.shards, np.split(live, shelf.starts[1:-1]), strict=False))

    names = set()
    groups: dict[tuple, list[list[Shard]]] = defaultdict(lambda: [[]])
    for shard, mask in masks.items():
        if mask.all() and shard.size >= SHARD_BYTES // 2:
            names.add(shard.path.name)
        elif mask.any():
            alike = groups[shard.precision, shard.extent.dtype]
            if sum(member.size for member in alike[-1]) >= SHARD_BYTES // 2:
                alike.append([])
            alike[-1].append(shard)

    for group in (group for alike in groups.values() for group in alike):
        if len(group) == 1 and masks[group[0]].all():
            names.add(group[0].path.name)
            continue
        part = Shelf(group)
        positions = np.flatnonzero(np.concatenate([masks[shard] for shard in part.shards]))
        values, offsets = part.read(positions)
        first, keys = group[0], part.keys.take(positions).to_pylist()
        name = first.path.name.partition(".")[0]
        names.add(Shard.write(first.path.parent, name, first.precision, keys, offsets, values).path.name)
        for shard in group:
            if shard.path.name not in in_use and shard.path.name not in names:
                shard.path.unlink()
    return names
