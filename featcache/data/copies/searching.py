"""The whole search: propose pairs, measure their distances, and link them into groups."""

from functools import partial

import numpy as np

from featcache.data.copies.candidates import Index
from featcache.data.copies.clustering import linked
from featcache.data.copies.filters import batched
from featcache.data.copies.similarity import distances
from featcache.data.copies.thumbnails import sketches

ROUNDS = 4


def untried(pairs: np.ndarray, tried: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs that are not in `tried`, and their keys, which are `count` * lower row + higher row.

    A pair that was proposed in both directions is kept in the direction that matches better.
    """
    pairs = pairs[np.argsort(-pairs["similarity"], kind="stable")]
    lower, higher = np.sort([pairs["moving"], pairs["fixed"]], axis=0)
    keys, firsts = np.unique(count * lower + higher, return_index=True)
    new = ~np.isin(keys, tried, assume_unique=True)
    return pairs[firsts[new]], keys[new]


def find_copies(thumbnails: np.ndarray) -> np.ndarray:
    """Group thumbnails, uint8 [n, THUMBNAIL_BYTES]. Return int64 [n], with the lowest row of each image's group.

    In a long burst of photos, an image's few candidates may all be its closest neighbours. So whenever a group has
    grown, its images search again outside the group. This finds the rest of the burst, or else the nearest look-alike.
    """
    count = len(thumbnails)
    if count < 2:
        return np.arange(count, dtype=np.int64)
    sketched = batched(sketches, 256, thumbnails)
    index, groups, queries = Index(sketched), np.arange(count, dtype=np.int32), np.arange(count)
    tried, measured = np.zeros(0, np.int64), np.zeros(0)
    for _ in range(ROUNDS):
        pairs, keys = untried(batched(partial(index.search, groups=groups), 4096, queries), tried, count)
        tried = np.concatenate([tried, keys])
        measured = np.concatenate([measured, batched(partial(distances, thumbnails, sketched), 256, pairs)])
        sizes = np.bincount(groups)[groups]
        groups = linked(count, tried // count, tried % count, measured)
        queries = np.flatnonzero(np.bincount(groups)[groups] > sizes)
        if not len(queries):
            break
    return groups.astype(np.int64)
