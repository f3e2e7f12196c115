"""The whole search: propose pairs, measure their distances, and link them into groups."""

from functools import partial

import numpy as np

from featcache.data.copies.batching import batched
from featcache.data.copies.candidates import Index
from featcache.data.copies.clustering import linked
from featcache.data.copies.similarity import distances
from featcache.data.copies.thumbnails import sketches

ROUNDS = 4


def untried(pairs: np.ndarray, tried: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each new pair once, in the direction in which it fits best, and its key: `count` * lower row + higher row."""
    pairs = pairs[np.argsort(-pairs["likeness"], kind="stable")]
    lower, higher = np.sort([pairs["moving"], pairs["fixed"]], axis=0)
    keys, firsts = np.unique(count * lower + higher, return_index=True)
    new = ~np.isin(keys, tried, assume_unique=True)
    return pairs[firsts[new]], keys[new]


def find_copies(thumbnails: np.ndarray) -> np.ndarray:
    """Takes uint8 [n, THUMBNAIL_BYTES] to int64 [n], where near copies have the same number: their lowest row.

    An image's few candidates may all come from its own part of a long burst. So the members of each group that has
    grown search again, outside that group. This finds the rest of the burst, or else the nearest look-alike.
    """
    count = len(thumbnails)
    if count < 2:
        return np.arange(count, dtype=np.int64)
    sketched = batched(sketches, 256, thumbnails)
    index, groups, asking = Index(sketched), np.arange(count, dtype=np.int32), np.arange(count)
    tried, measured = np.zeros(0, np.int64), np.zeros(0)
    for _ in range(ROUNDS):
        pairs, keys = untried(batched(partial(index.search, groups=groups), 4096, asking), tried, count)
        tried = np.concatenate([tried, keys])
        measured = np.concatenate([measured, batched(partial(distances, thumbnails, sketched), 256, pairs)])
        sizes = np.bincount(groups)[groups]
        groups = linked(count, tried // count, tried % count, measured)
        asking = np.flatnonzero(np.bincount(groups)[groups] > sizes)
        if not len(asking):
            break
    return groups.astype(np.int64)
