"""Train, validation and test parts, and folds.

Pictures are dealt, not rows, so that no picture crosses parts. A picture's stratum is its rarest label, which
serves single labels, several labels and pairs alike. Chance comes from a hash of the picture's key and the seed,
so the order of the rows does not matter. The labels of the user's test rows are never looked at.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.tables.names import Names
from featcache.tables.table import SPLITS, Table

SHARE = 0.15
"""Of each class, for each part that is held out."""

_PARTS = pd.Index(SPLITS)
_OPEN, _TRAIN, _VAL, _TEST = -1, 0, 1, 2


@dataclass(frozen=True)
class _Deck:
    """The pictures in dealing order: by stratum, then by rows held, so that even steps share out rows evenly too."""

    order: np.ndarray
    """[pictures] picture numbers."""
    strata: np.ndarray
    """[pictures] by picture number; 0 is unlabelled."""
    holders: np.ndarray
    """[labels of all rows] the picture that has the label."""
    classes: np.ndarray
    """[labels of all rows] the label's stratum number."""

    @classmethod
    def of(cls, labels: pd.Series, picture: np.ndarray, keys: pd.Index, seed: int) -> "_Deck":
        names = Names.split(labels).renamed(str)
        rarity = np.bincount(names.codes).argsort(kind="stable").argsort()
        holders, classes = picture[names.rows], len(rarity) - rarity[names.codes]
        strata = np.zeros(len(keys), np.int64)
        np.maximum.at(strata, holders, classes)
        rare = np.bincount(holders[classes == strata[holders]], minlength=len(keys))
        size = np.bincount(holders, minlength=len(keys))
        chance = pd.util.hash_array(keys.to_numpy(object), hash_key=f"{seed % 10**16:016}", categorize=False)
        shuffled = chance.argsort()
        return cls(shuffled[np.lexsort((size[shuffled], rare[shuffled], strata[shuffled]))], strata, holders, classes)


def assign_splits(
    table: Table,
    pictures: Sequence[str],
    *,
    previous: Mapping[str, str] | None = None,
    seed: int = 0,
    progress: Progress = Progress(),
) -> Table:
    """Fill the empty `split` cells, and take a missing validation part from train.

    `pictures` has a content key for each row. `previous` is what `splits_to_keep` gave for an earlier table: those
    pictures stay put. A validation or test part that the user gave gains no new labelled picture. Unlabelled
    pictures with no split go to test, where they are predicted.
    """
    labels, given = table.frame["label"], _PARTS.get_indexer(pd.Index(table.frame["split"]))
    labelled = (labels != "").to_numpy()
    needs_val = not (labelled & (given == _VAL)).any()
    if not (given == _OPEN).any() and not needs_val:
        return table

    picture, keys = pd.factorize(pd.Index(pictures, dtype=str))
    stated = np.full(len(keys), _OPEN)
    np.maximum.at(stated, picture, given)
    wanted = np.where(given == _OPEN, stated[picture], given)  # an empty cell follows its picture's other rows
    movable = (wanted == _OPEN) | ((wanted == _TRAIN) & needs_val)
    deck = _Deck.of(labels.where(movable, ""), picture, keys, seed)
    draws = {} if (given == _TEST).any() else {_TEST: stated == _OPEN}
    if needs_val:
        draws[_VAL] = np.ones(len(keys), bool)

    def deal(earlier: np.ndarray) -> np.ndarray:
        return np.where(movable, _deal(deck, earlier, stated == _OPEN, draws, seed)[picture], wanted)

    earlier = np.full(len(keys), _OPEN)
    if previous:
        earlier = _PARTS.get_indexer(pd.Index([previous.get(key, "") for key in keys.tolist()]))
        earlier[(earlier == _TEST) & (stated != _OPEN)] = _OPEN  # the user has since moved it to train
    parts = deal(earlier)
    if previous and not np.isin([_TRAIN, _VAL], parts[labelled]).all():
        earlier = np.full(len(keys), _OPEN)  # the stored split leaves nothing to train or to choose on
        parts = deal(earlier)

    if (dealt := movable & labelled & (earlier[picture] == _OPEN)).any():
        counts = ", ".join(f"{(parts[dealt] == part).sum():,} {name}" for part, name in enumerate(_PARTS))
        reason = "they have no split" if (wanted[dealt] == _OPEN).any() else "the table has no validation part"
        progress.note(f"Split {dealt.sum():,} rows by class with seed {seed}, as {reason}: {counts}.")
    return replace(table, frame=table.frame.assign(split=_PARTS.take(parts)))


def splits_to_keep(frame: pd.DataFrame, pictures: Sequence[str]) -> dict[str, str]:
    """The `previous` of a later `assign_splits`. Unlabelled rows are left out: they are dealt once they have labels."""
    rows = pd.DataFrame({"picture": pd.Index(pictures, dtype=str), "split": frame["split"].array})
    rows = rows[(frame["label"] != "").to_numpy()]
    rows = pd.concat([rows[rows["split"] == part] for part in ("test", "train", "val")])  # the last one wins
    return dict(zip(rows["picture"].tolist(), rows["split"].tolist(), strict=True))


def _deal(
    deck: _Deck, earlier: np.ndarray, unstated: np.ndarray, draws: dict[int, np.ndarray], seed: int
) -> np.ndarray:
    """A part for each picture. `draws` has, for each part to fill, the pictures that may go there."""
    parts, strata, width = earlier.copy(), deck.strata, deck.strata.max(initial=0) + 1
    parts[(strata == 0) & (parts == _OPEN) & unstated] = _TEST

    def count(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(strata[chosen], minlength=width)

    for part, allowed in draws.items():
        free = deck.order[((parts == _OPEN) & allowed & (strata > 0))[deck.order]]
        sizes = count(free)
        quota = np.maximum(np.rint(SHARE * count(allowed)), 1) - count(parts == part)
        # A class gives up its second training picture to be tested, but to validate only if no class has a third.
        left = count((parts <= _TRAIN) & (strata > 0))
        spare = np.minimum(left - (2 if part == _VAL and left.max() > 2 else 1), sizes)
        take = np.minimum(quota, spare).clip(0).astype(np.int64)
        # Even steps through each stratum from a random start give exactly `take` pictures.
        start = (np.random.default_rng([abs(seed), part]).random(width) * sizes).astype(np.int64)
        stratum = strata[free]
        rank = np.arange(len(free)) - (sizes.cumsum() - sizes)[stratum]
        parts[free[(rank * take[stratum] + start[stratum]) % sizes[stratum] < take[stratum]]] = part
    parts[parts == _OPEN] = _TRAIN

    # A class that only ever appears beside rarer ones has no stratum to keep it a training picture.
    for lost in np.setdiff1d(deck.classes, deck.classes[parts[deck.holders] == _TRAIN]):
        holders = deck.holders[deck.classes == lost]
        if not (parts[holders] == _TRAIN).any():
            parts[deck.order[np.isin(deck.order, holders[earlier[holders] == _OPEN])][:1]] = _TRAIN
    return parts


def assign_folds(labels: Sequence[str], pictures: Sequence[str], folds: int, seed: int = 0) -> np.ndarray:
    """[rows] fold numbers from 0, with a picture's rows in one fold and each class spread evenly."""
    picture, keys = pd.factorize(pd.Index(pictures, dtype=str))
    if not 2 <= folds <= len(keys):
        raise FeatcacheError(f"Cannot make {folds} folds of {len(keys):,} pictures; ask for 2 up to one a picture.")
    order = _Deck.of(pd.Series(pd.Index(labels, dtype=str)), picture, keys, seed).order
    return (order.argsort() % folds)[picture]
