"""Groups: rows that are not independent, and so must stay together in every split, fold, hold-out and interval.

Rows are one group when they share a key, directly or through other rows. A key is an image, a set of near copies or a
subject. Pairs also share texts, which join groups only as far as that leaves enough of them.
"""

from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush

import numpy as np
import numpy.typing as npt
import pandas as pd

from featcache.tasks import Task

LARGEST_BY_TEXT = 0.15
"""Texts may join up to this share of the rows into a group. A larger one would not fit into a test set."""
PIECES = (0.02,) * 50
"""The shares into which a chain is cut for folds and for leaving groups out."""
COMMON_TEXT = 100
"""A text that more groups share will cross the pieces in any case."""


def linked(keys: Iterable[pd.Series | np.ndarray]) -> np.ndarray:
    """[rows] group numbers from 0, from columns of keys [rows]. An empty string joins nothing."""
    columns = [_numbered(column) for column in keys]
    groups = columns[0]
    for column in columns[1:]:
        if column.max(initial=-1) + 1 < len(column):  # some rows share this key
            groups = _merged(groups, column)
    return groups


def dealt_together(groups: np.ndarray, frame: pd.DataFrame, task: Task, pieces: Sequence[float] = PIECES) -> np.ndarray:
    """[rows] numbers from 0: `groups`, which for pairs are joined where they share a text.

    Images and texts that are each used a few times can chain a whole table together. From such a chain `pieces` are
    cut, each a share of its rows, and what is left is one more. Some texts then cross the pieces.
    """
    if not task.paired or frame.empty:
        return groups
    whole = linked([groups, _numbered(frame["text"])])
    chained = np.bincount(whole)[whole] > LARGEST_BY_TEXT * len(whole)
    if chained.any():
        rows = frame[chained].assign(group=groups[chained]).reset_index(drop=True).sort_values(["image", "text"])
        numbers = pd.factorize(rows["group"])[0]  # in an order that does not depend on the table's
        cut = _cut(numbers, pd.factorize(rows["text"])[0], [share * len(rows) for share in pieces])
        whole[np.flatnonzero(chained)[rows.index]] = len(whole) + cut[numbers]
    return _numbered(whole)


def _cut(groups: np.ndarray, texts: np.ndarray, sizes: list[float]) -> np.ndarray:
    """A piece for each group. A piece grows by the group whose texts it would then hold most completely."""
    links = pd.DataFrame({"group": groups, "text": texts}).drop_duplicates()
    texts_of, holders = (links.groupby(a)[b].agg(list).tolist() for a, b in (("group", "text"), ("text", "group")))
    rows, pieces = np.bincount(groups).tolist(), [len(sizes)] * len(texts_of)
    alone = [sum(1 / len(holders[text]) for text in own) / len(own) for own in texts_of]
    for piece, room in enumerate(sizes):
        held = alone.copy()
        heapify(queue := [(-share, group) for group, share in enumerate(held) if pieces[group] == len(sizes)])
        while room > 0 and queue:
            if pieces[group := heappop(queue)[1]] == len(sizes):
                pieces[group], room = piece, room - rows[group]
                for text in texts_of[group]:
                    for other in holders[text] if len(holders[text]) <= COMMON_TEXT else ():
                        held[other] += 1 / len(holders[text]) / len(texts_of[other])
                        heappush(queue, (-held[other], other))
    return np.array(pieces)


def _numbered(keys: npt.ArrayLike | pd.Series) -> np.ndarray:
    """Numbers from 0, with one of its own for each empty string."""
    column = pd.Series(keys)
    numbers = pd.factorize(column)[0]
    if pd.api.types.is_numeric_dtype(column) or not (empty := (column == "").to_numpy()).any():
        return numbers
    return pd.factorize(np.where(empty, -1 - np.arange(len(column)), numbers))[0]


def _merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The connected components of a graph with an edge from each row's `first` number to its `second`."""
    from scipy.sparse import coo_array, csgraph

    size = 2 * len(first)
    graph = coo_array((np.ones(len(first), bool), (first, len(first) + second)), (size, size))
    return _numbered(csgraph.connected_components(graph, directed=False)[1][first])
