"""Splits into train, val and test, validation hold-outs, and cross-validation folds.

Groups are assigned whole, so that no group has rows in two splits. The split is stratified by each group's rarest
label, which works for single labels, several labels and pairs alike. The random order comes from a hash of the group's
images and the seed, so the order of the rows does not matter. The labels of the user's test rows are never read.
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
"""The fraction of each class's rows that goes to val, and likewise to test."""
OVERSHOOT = 1.5
"""A group that is chosen for its rarest class may bring its other classes up to this many times their share."""

_PARTS = pd.Index(SPLITS)
_UNSET, _TRAIN, _VAL, _TEST = -1, 0, 1, 2


class _GroupSampler:
    """The labelled groups, shuffled within each stratum, with the number of rows that each group has of each class.

    In the methods, `parts` [groups] has each group's split, or `_UNSET`, and is changed in place. `allowed` [groups]
    marks the groups that may be assigned.
    """

    def __init__(self, cells: Sequence[str] | pd.Series, images: Sequence[str], groups: np.ndarray, seed: int) -> None:
        labels = pd.Series(pd.Index(cells, dtype=str))
        names, size = Names.split(labels).renamed(str), groups.max(initial=-1) + 1
        self.width = max(len(names.names), 1)
        rarity = np.bincount(names.codes).argsort(kind="stable").argsort()
        entries, self.rows = np.unique(groups[names.rows] * self.width + rarity[names.codes], return_counts=True)
        self.entry_groups, self.classes = np.divmod(entries, self.width)
        """Entry i says that group `entry_groups[i]` has `rows[i]` rows of class `classes[i]`. Class 0 is the rarest."""
        self.starts = np.searchsorted(self.entry_groups, np.arange(size + 1))
        self.sizes = np.bincount(groups[(labels != "").to_numpy()], minlength=size)

        hashes = pd.util.hash_array(np.asarray(images, object), hash_key=f"{seed % 10**16:016}", categorize=False)
        first = np.full(size, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(first, groups, hashes)
        sort_keys = pd.util.hash_array(first)  # hashed again, or large groups would tend to have the smallest keys
        labelled = np.flatnonzero(self.sizes)
        strata = self.classes[self.starts[labelled]]
        order = np.lexsort((sort_keys[labelled], strata))
        self.strata = np.split(labelled[order], np.searchsorted(strata[order], np.arange(1, self.width)))
        """For each class, the groups in which it is the rarest."""

    def total(self, chosen: np.ndarray, values: np.ndarray | int) -> np.ndarray:
        """[classes] sums of the entries' `values` over the `chosen` groups."""
        return np.bincount(self.classes, chosen[self.entry_groups] * values, self.width)

    def draw(self, parts: np.ndarray, part: int, allowed: np.ndarray, spared: int = 1) -> None:
        """Assign unassigned groups to `part`, until it has its share of each class.

        Every class keeps at least one training group, and the class for which a group is chosen keeps `spared` groups.
        """
        wanted = np.maximum(SHARE * self.total(allowed, self.rows), 1).tolist()
        held, left = self.total(allowed & (parts == part), self.rows).tolist(), self.total(parts <= _TRAIN, 1).tolist()
        starts, classes, rows = self.starts.tolist(), self.classes.tolist(), self.rows.tolist()
        free = allowed & (parts == _UNSET)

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

        for stratum, stratum_groups in enumerate(self.strata):
            candidates = stratum_groups[free[stratum_groups]].tolist()
            for group in candidates:
                if held[stratum] + 0.5 > wanted[stratum] or left[stratum] <= spared:
                    break
                if held[stratum] + rows[starts[group]] / 2 <= wanted[stratum]:  # it comes closer to the share
                    take(group)
            if not held[stratum] and left[stratum] > spared:  # all its groups are large, so take the smallest
                any(map(take, sorted(candidates, key=lambda group: rows[starts[group]])))

    def draw_one(self, parts: np.ndarray, part: int, allowed: np.ndarray) -> None:
        """Assign to `part` the one group whose size is nearest to its share.

        This is for data with a few large groups that each span several classes, such as hospitals.
        """
        groups = np.concatenate(self.strata)
        groups = groups[(allowed & (parts == _UNSET) & (np.diff(self.starts) > 1))[groups]]
        last = self.total(parts <= _TRAIN, 1)[self.classes] < 2
        lost = np.bincount(self.entry_groups, last * self.rows, len(parts))  # rows of classes that training would lose
        groups = groups[2 * lost[groups] < self.sizes[groups]]
        if len(groups):
            distance = np.abs(self.sizes[groups] - SHARE * self.sizes[allowed].sum())
            parts[groups[np.lexsort((distance, lost[groups]))[0]]] = part

    def fill(self, parts: np.ndarray, part: int, allowed: np.ndarray, spared: int = 1) -> None:
        """Call `draw`, and then `draw_one` if the part still has less than a third of its share."""
        self.draw(parts, part, allowed, spared)
        coarse = self.sizes[allowed].max(initial=0) > max(SHARE / 3 * self.sizes[allowed].sum(), 1)
        if coarse and self.sizes[parts == part].sum() < SHARE / 3 * self.sizes[allowed].sum():
            self.draw_one(parts, part, allowed)


def assign_splits(
    table: Table,
    images: Sequence[str],
    groups: np.ndarray,
    *,
    previous: Mapping[str, str] | None = None,
    seed: int = 0,
    progress: Progress = Progress(),
) -> Table:
    """Fill the empty `split` cells. Cells that the user filled are never changed.

    `images` has the content hash of each row's image, and `groups` has each row's group number, from 0. `previous` is
    the result of `splits_to_keep` for an earlier table, and those images keep their split. Any other row follows its
    group, if the group already has a split. Unlabelled images go to test, where they are predicted.
    """
    labels, given = table.frame["label"], _PARTS.get_indexer(pd.Index(table.frame["split"]))
    if not (given == _UNSET).any():
        return table
    labelled, (image_of, keys) = (labels != "").to_numpy(), pd.factorize(pd.Index(images, dtype=str))
    stated = _inherited(given, image_of)
    known = stated
    if previous:
        stored = _PARTS.get_indexer(pd.Index([previous.get(key, "") for key in keys.tolist()]))
        known = np.where(stated == _UNSET, stored[image_of], stated)
        if not (labelled & (known <= _TRAIN)).any():  # the stored split leaves nothing to train on
            known = stated

    sampler = _GroupSampler(labels.where(stated <= _TRAIN, ""), images, groups, seed)
    parts, movable = _highest(known, groups), _highest(stated, groups) == _UNSET
    if not (given == _TEST).any():
        sampler.fill(parts, _TEST, movable)
    if not (labelled & np.isin(given, [_TRAIN, _VAL])).any():
        sampler.fill(parts, _VAL, movable, spared=2)
    assigned = labelled & (known == _UNSET)
    result = _inherited(np.where(assigned, np.maximum(parts, _TRAIN)[groups], known), image_of)
    result[result == _UNSET] = _TEST

    if assigned.any():
        counts = ", ".join(f"{(result[assigned] == part).sum():,} {name}" for part, name in enumerate(_PARTS))
        count = len(np.unique(groups[assigned]))
        whole = f", keeping each of their {count:,} groups whole" * bool(count < assigned.sum())
        progress.note(f"Split {assigned.sum():,} unassigned rows, stratified with seed {seed}{whole}: {counts}.")
    return replace(table, frame=table.frame.assign(split=_PARTS.take(result)))


def splits_to_keep(frame: pd.DataFrame, images: Sequence[str]) -> dict[str, str]:
    """Map each image's hash to its split, for the `previous` argument of a later `assign_splits`.

    Unlabelled rows are left out, so that they are split afresh once they have labels.
    """
    keys, splits = np.asarray(images, object), frame["split"].where(frame["label"] != "", "")
    # If an image has rows in several splits, the last split in this order wins.
    return {key: split for split in ("test", "train", "val") for key in keys[(splits == split).to_numpy()].tolist()}


def hold_out(labels: Sequence[str], images: Sequence[str], groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return a mask [rows] of the training rows to validate on. It is all false if no class has a second group."""
    parts = np.full(groups.max(initial=-1) + 1, _UNSET)
    _GroupSampler(labels, images, groups, seed).fill(parts, _VAL, parts == _UNSET)
    return parts[groups] == _VAL


def assign_folds(
    labels: Sequence[str], images: Sequence[str], groups: np.ndarray, folds: int, seed: int = 0
) -> np.ndarray:
    """Return each row's fold, from 0. A group's rows stay in one fold, and each class is spread evenly."""
    sampler = _GroupSampler(labels, images, groups, seed)
    if not 2 <= folds <= (count := np.count_nonzero(sampler.sizes)):
        raise FeatcacheError(f"Cannot make {folds} folds of {count:,} groups of rows; ask for 2 up to that many.")
    fold_of, held, sizes = (np.zeros(len(sampler.sizes), int), [[0] * folds for _ in range(sampler.width)], [0] * folds)
    starts, classes, rows = sampler.starts.tolist(), sampler.classes.tolist(), sampler.rows.tolist()
    for stratum, stratum_groups in enumerate(sampler.strata):
        for group in stratum_groups[np.argsort(-sampler.sizes[stratum_groups], kind="stable")].tolist():
            # An empty fold comes first, then the one with the fewest rows of this class, then the smallest.
            fold_of[group] = fold = min(zip(map(bool, sizes), held[stratum], sizes, range(folds), strict=True))[-1]
            for entry in range(starts[group], starts[group + 1]):
                held[classes[entry]][fold] += rows[entry]
                sizes[fold] += rows[entry]
    return fold_of[groups]


def _highest(parts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return the split of each group or image in `owners`. If its rows differ, test wins, then val, then train."""
    highest = np.full(owners.max(initial=-1) + 1, _UNSET)
    np.maximum.at(highest, owners, parts)
    return highest


def _inherited(parts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Give each unassigned row the split of the other rows that have the same number in `owners`."""
    return np.where(parts == _UNSET, _highest(parts, owners)[owners], parts)
