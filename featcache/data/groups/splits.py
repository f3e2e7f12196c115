"""Train, validation and test parts, hold-outs and folds.

Whole groups are dealt, so that none crosses parts. A group's stratum is its rarest label, which serves single labels,
several labels and pairs alike. Chance comes from a hash of the group's images and the seed, so the order of the rows
does not matter. The labels of the user's test rows are never looked at.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from featcache.data.tables.name_lists import Names
from featcache.data.tables.table import SPLITS, Table
from featcache.errors import FeatcacheError
from featcache.progress import Progress

SHARE = 0.15
"""Of each class's rows, for each part that is held out."""
OVERSHOOT = 1.5
"""A group that is drawn for its rarest class may bring its other classes to this many times their share."""

_PARTS = pd.Index(SPLITS)
_OPEN, _TRAIN, _VAL, _TEST = -1, 0, 1, 2


class _Deck:
    """The labelled groups, shuffled within each stratum, and the rows of each class that they hold."""

    def __init__(self, labels: pd.Series, pictures: Sequence[str], groups: np.ndarray, seed: int) -> None:
        names, size = Names.split(labels).renamed(str), groups.max(initial=-1) + 1
        self.width = max(len(names.names), 1)
        rarity = np.bincount(names.codes).argsort(kind="stable").argsort()
        entries, self.rows = np.unique(groups[names.rows] * self.width + rarity[names.codes], return_counts=True)
        self.holders, self.classes = np.divmod(entries, self.width)
        """Entry i says that the group `holders[i]` has `rows[i]` rows of `classes[i]`. Class 0 is the rarest."""
        self.starts = np.searchsorted(self.holders, np.arange(size + 1))
        self.sizes = np.bincount(groups[(labels != "").to_numpy()], minlength=size)

        hashes = pd.util.hash_array(np.asarray(pictures, object), hash_key=f"{seed % 10**16:016}", categorize=False)
        first = np.full(size, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(first, groups, hashes)
        chance = pd.util.hash_array(first)  # the least of many hashes is small, which would put large groups first
        labelled = np.flatnonzero(self.sizes)
        strata = self.classes[self.starts[labelled]]
        order = np.lexsort((chance[labelled], strata))
        self.strata = np.split(labelled[order], np.searchsorted(strata[order], np.arange(1, self.width)))
        """For each class, the groups in which it is the rarest."""

    def total(self, chosen: np.ndarray, values: np.ndarray | int) -> np.ndarray:
        """[classes] sums of the entries' `values` over the `chosen` groups."""
        return np.bincount(self.classes, chosen[self.holders] * values, self.width)

    def draw(self, parts: np.ndarray, part: int, allowed: np.ndarray, spared: int = 1) -> None:
        """Move open groups that are `allowed` into `part`, until it has its share of each class.

        Every class keeps a training group, and the class for which a group is drawn keeps `spared` of them.
        """
        wanted = np.maximum(SHARE * self.total(allowed, self.rows), 1).tolist()
        held, left = self.total(allowed & (parts == part), self.rows).tolist(), self.total(parts <= _TRAIN, 1).tolist()
        starts, classes, rows = self.starts.tolist(), self.classes.tolist(), self.rows.tolist()
        free = allowed & (parts == _OPEN)

        def take(group: int) -> bool:
            first, end = starts[group], starts[group + 1]
            for entry in range(first + 1, end):
                other = classes[entry]
                if left[other] < 2 or held[other] + rows[entry] > max(OVERSHOOT * wanted[other], wanted[other] + 1):
                    return False
            for entry in range(first, end):
                held[classes[entry]] += rows[entry]
                left[classes[entry]] -= 1
            parts[group] = part
            return True

        for stratum, members in enumerate(self.strata):
            candidates = members[free[members]].tolist()
            for group in candidates:
                if held[stratum] + 0.5 > wanted[stratum] or left[stratum] <= spared:
                    break
                if held[stratum] + rows[starts[group]] / 2 <= wanted[stratum]:  # it comes closer to the share
                    take(group)
            if not held[stratum] and left[stratum] > spared:  # all its groups are large: the smallest will do
                any(map(take, sorted(candidates, key=lambda group: rows[starts[group]])))

    def draw_one(self, parts: np.ndarray, part: int, allowed: np.ndarray) -> None:
        """For a few large groups that each span several classes, such as hospitals: the one nearest to the share."""
        groups = np.concatenate(self.strata)
        groups = groups[(allowed & (parts == _OPEN) & (np.diff(self.starts) > 1))[groups]]
        last = self.total(parts <= _TRAIN, 1)[self.classes] < 2
        lost = np.bincount(self.holders, last * self.rows, len(parts))  # rows of classes that training would lose
        groups = groups[2 * lost[groups] < self.sizes[groups]]
        if len(groups):
            distance = np.abs(self.sizes[groups] - SHARE * self.sizes[allowed].sum())
            parts[groups[np.lexsort((distance, lost[groups]))[0]]] = part

    def fill(self, parts: np.ndarray, part: int, allowed: np.ndarray, spared: int = 1) -> None:
        """`draw`, and if that leaves the part with under a third of its share, `draw_one`."""
        self.draw(parts, part, allowed, spared)
        coarse = self.sizes[allowed].max(initial=0) > max(SHARE / 3 * self.sizes[allowed].sum(), 1)
        if coarse and self.sizes[parts == part].sum() < SHARE / 3 * self.sizes[allowed].sum():
            self.draw_one(parts, part, allowed)


def assign_splits(
    table: Table,
    pictures: Sequence[str],
    groups: np.ndarray,
    *,
    previous: Mapping[str, str] | None = None,
    seed: int = 0,
    progress: Progress = Progress(),
) -> Table:
    """Fill the empty `split` cells. Those that the user filled are never changed.

    `pictures` has a content key for each row, and `groups` a number from 0. `previous` is what `splits_to_keep` gave
    for an earlier table: those images stay put. Other rows follow their group, if it has a place. Unlabelled images go
    to test, where they are predicted.
    """
    labels, given = table.frame["label"], _PARTS.get_indexer(pd.Index(table.frame["split"]))
    if not (given == _OPEN).any():
        return table
    labelled, (picture, keys) = (labels != "").to_numpy(), pd.factorize(pd.Index(pictures, dtype=str))
    stated = _following(given, picture)
    known = stated
    if previous:
        stored = _PARTS.get_indexer(pd.Index([previous.get(key, "") for key in keys.tolist()]))
        known = np.where(stated == _OPEN, stored[picture], stated)
        if not (labelled & (known <= _TRAIN)).any():  # the stored split leaves nothing to train on
            known = stated

    deck = _Deck(labels.where(stated <= _TRAIN, ""), pictures, groups, seed)
    parts, ours = _highest(known, groups), _highest(stated, groups) == _OPEN
    if not (given == _TEST).any():
        deck.fill(parts, _TEST, ours)
    if not (labelled & np.isin(given, [_TRAIN, _VAL])).any():
        deck.fill(parts, _VAL, ours, spared=2)
    dealt = labelled & (known == _OPEN)
    result = _following(np.where(dealt, np.maximum(parts, _TRAIN)[groups], known), picture)
    result[result == _OPEN] = _TEST

    if dealt.any():
        counts = ", ".join(f"{(result[dealt] == part).sum():,} {name}" for part, name in enumerate(_PARTS))
        count = len(np.unique(groups[dealt]))
        whole = f", keeping each of their {count:,} groups whole" * bool(count < dealt.sum())
        progress.note(f"Split the {dealt.sum():,} rows that had no split by class, with seed {seed}{whole}: {counts}.")
    return replace(table, frame=table.frame.assign(split=_PARTS.take(result)))


def splits_to_keep(frame: pd.DataFrame, pictures: Sequence[str]) -> dict[str, str]:
    """The `previous` of a later `assign_splits`. Unlabelled rows are left out: they are dealt once they have labels."""
    rows = pd.DataFrame({"picture": pd.Index(pictures, dtype=str), "split": frame["split"].array})
    rows = rows[(frame["label"] != "").to_numpy()]
    rows = pd.concat([rows[rows["split"] == part] for part in ("test", "train", "val")])  # the last one wins
    return dict(zip(rows["picture"].tolist(), rows["split"].tolist(), strict=True))


def hold_out(labels: Sequence[str], pictures: Sequence[str], groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """[rows] booleans: training rows to validate on. There are none if no class has a second group."""
    parts = np.full(groups.max(initial=-1) + 1, _OPEN)
    _Deck(pd.Series(pd.Index(labels, dtype=str)), pictures, groups, seed).fill(parts, _VAL, parts == _OPEN)
    return parts[groups] == _VAL


def assign_folds(
    labels: Sequence[str], pictures: Sequence[str], groups: np.ndarray, folds: int, seed: int = 0
) -> np.ndarray:
    """[rows] fold numbers from 0, with a group's rows in one fold and each class spread evenly."""
    deck = _Deck(pd.Series(pd.Index(labels, dtype=str)), pictures, groups, seed)
    if not 2 <= folds <= (count := np.count_nonzero(deck.sizes)):
        raise FeatcacheError(f"Cannot make {folds} folds of {count:,} groups of rows; ask for 2 up to one a group.")
    fold_of, held, sizes = np.zeros(len(deck.sizes), int), [[0] * folds for _ in range(deck.width)], [0] * folds
    starts, classes, rows = deck.starts.tolist(), deck.classes.tolist(), deck.rows.tolist()
    for stratum, members in enumerate(deck.strata):
        for group in members[np.argsort(-deck.sizes[members], kind="stable")].tolist():
            # An empty fold comes first, then the one with the fewest rows of this class, then the smallest.
            fold_of[group] = fold = min(zip(map(bool, sizes), held[stratum], sizes, range(folds), strict=True))[-1]
            for entry in range(starts[group], starts[group + 1]):
                held[classes[entry]][fold] += rows[entry]
                sizes[fold] += rows[entry]
    return fold_of[groups]


def _highest(parts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each owner, the part of its rows: test before val before train, if they differ."""
    highest = np.full(owners.max(initial=-1) + 1, _OPEN)
    np.maximum.at(highest, owners, parts)
    return highest


def _following(parts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """`parts`, with each open row placed beside the other rows of its owner."""
    return np.where(parts == _OPEN, _highest(parts, owners)[owners], parts)
