"""Groups: rows that are not independent, and so must stay together in every split, fold, hold-out and interval.

Rows are one group when they share a key, directly or through other rows. A key is an image, a set of near copies or a
subject. Pairs also share texts, which join groups only as far as that leaves enough of them.
"""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
import pandas as pd

from featcache.tasks import Task

LARGEST_BY_TEXT = 0.15
"""Texts may join up to this share of the rows into a group. A larger one would not fit into a test set."""
PIECE = 0.02
"""Where texts would join more, the groups grow only to this share of the rows."""


def linked(keys: Iterable[pd.Series | np.ndarray]) -> np.ndarray:
    """[rows] group numbers from 0, from columns of keys [rows]. An empty string joins nothing."""
    columns = [_numbered(column) for column in keys]
    groups = columns[0]
    for column in columns[1:]:
        if column.max(initial=-1) + 1 < len(column):  # some rows share this key
            groups = _merged(groups, column)
    return groups


def dealt_together(groups: np.ndarray, frame: pd.DataFrame, task: Task) -> np.ndarray:
    """The groups of a table's rows for splitting and scoring: `groups`, and for pairs also the shared texts."""
    return joined_by_text(groups, frame["text"]) if task.paired and len(frame) else groups


def joined_by_text(groups: np.ndarray, texts: pd.Series) -> np.ndarray:
    """`groups` of pairs, joined where they share a text.

    Images and texts that are each used a few times can chain a whole table together. Such a chain is rebuilt in
    small pieces, from its rarest texts on, and the texts that are left over cross the pieces.
    """
    groups, text = _numbered(groups), _numbered(texts)
    whole = linked([groups, text])
    chained = np.bincount(whole)[whole] > LARGEST_BY_TEXT * len(whole)
    if not chained.any():
        return whole
    links = pd.DataFrame({"text": texts.to_numpy()[chained], "group": groups[chained]}).drop_duplicates()
    holders = links["group"].to_numpy()
    parents, sizes = list(range(groups.max() + 1)), np.bincount(groups).tolist()

    def root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for _, rows in sorted(links.groupby("text").indices.items(), key=lambda item: (len(item[1]), item[0])):
        first, *others = roots = {root(group) for group in holders[rows].tolist()}
        if (size := sum(sizes[group] for group in roots)) <= PIECE * len(whole):
            sizes[first] = size
            for group in others:
                parents[group] = first
    pieces = np.array([root(group) for group in range(len(parents))])
    return _numbered(np.where(chained, len(whole) + pieces[groups], whole))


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
