"""Groups: rows that are not independent, and so must stay together in every split, fold, hold-out and interval.

Rows form one group when they share a key, directly or through other rows. A key is an image, a set of near copies or a
subject. In a table of pairs, a shared text also joins groups, as long as the result does not become too large.
"""

from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush

import numpy as np
import numpy.typing as npt
import pandas as pd

from featcache.tasks import Task

LARGEST_BY_TEXT = 0.15
"""Shared texts may join at most this fraction of the rows into one group. More would not fit into a test set."""
PIECES = (0.02,) * 50
"""The default sizes, as fractions, of the pieces into which a larger component is cut for cross-validation."""
COMMON_TEXT = 100
"""A text that more groups than this share is ignored when growing a piece, as it will span pieces in any case."""


def linked(keys: Iterable[pd.Series | np.ndarray]) -> np.ndarray:
    """Return each row's group number, from 0, given columns of keys [rows]. An empty string joins no rows."""
    columns = [_numbered(column) for column in keys]
    groups = columns[0]
    for column in columns[1:]:
        if column.max(initial=-1) + 1 < len(column):  # some rows share this key
            groups = _merged(groups, column)
    return groups


def linked_by_text(groups: np.ndarray, frame: pd.DataFrame, task: Task, pieces: Sequence[float] = PIECES) -> np.ndarray:
    """Return the groups that a split must keep whole, numbered from 0: `groups`, merged where pairs share a text.

    Images and texts that are each used a few times can connect a whole table. Such a component is cut up: `pieces`
    gives the size of each piece as a fraction of its rows, and the remaining rows form one more piece. Some texts then
    occur in several pieces.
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
    """Assign each group to a piece. A piece grows greedily, by the group whose texts it would cover most completely."""
    links = pd.DataFrame({"group": groups, "text": texts}).drop_duplicates()
    texts_of, groups_of = (links.groupby(a)[b].agg(list).tolist() for a, b in (("group", "text"), ("text", "group")))
    rows, pieces = np.bincount(groups).tolist(), [len(sizes)] * len(texts_of)
    initial_coverage = [sum(1 / len(groups_of[text]) for text in own) / len(own) for own in texts_of]
    for piece, room in enumerate(sizes):
        coverage = initial_coverage.copy()
        heapify(queue := [(-share, group) for group, share in enumerate(coverage) if pieces[group] == len(sizes)])
        while room > 0 and queue:
            if pieces[group := heappop(queue)[1]] == len(sizes):
                pieces[group], room = piece, room - rows[group]
                for text in texts_of[group]:
                    for other in groups_of[text] if len(groups_of[text]) <= COMMON_TEXT else ():
                        coverage[other] += 1 / len(groups_of[text]) / len(texts_of[other])
                        heappush(queue, (-coverage[other], other))
    return np.array(pieces)


def _numbered(keys: npt.ArrayLike | pd.Series) -> np.ndarray:
    """Number the distinct keys from 0. Each empty string gets a number of its own."""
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
