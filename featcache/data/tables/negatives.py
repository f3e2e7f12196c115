"""Rows to which no label applies, as against rows whose labels are unknown.

The first kind are true negatives: they train and are scored. Dropping them would hide every false alarm.
"""

import pandas as pd

from featcache.data.tables.table import NO_LABELS
from featcache.progress import Progress

_EMPTY_LIST = r"\[ *\]|\( *\)|\{ *\}|set\(\)"


def without_empty_lists(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The cells with each empty list blanked, and which were such lists."""
    listed = cells.str.fullmatch(_EMPTY_LIST)
    return cells.mask(listed, ""), listed


def stated_negatives(labels: pd.Series, listed: pd.Series, splits: pd.Series) -> pd.Series:
    """Which of the empty lists mean "no label applies". In a test set that has no answers they are placeholders."""
    return listed & _has_answers(labels, splits)


def with_negatives(
    labels: pd.Series, stated: pd.Series, splits: pd.Series, source: str, progress: Progress
) -> pd.Series:
    """The labels of a multi-label table, with `NO_LABELS` in each row to which none applies.

    A row that is marked train or val is meant to be used, so its empty cell is a negative too, and then so are those of
    the test rows. That does not hold in a table that writes its negatives as `[]`: there an empty cell is unknown.
    """
    blank = (labels == "") & ~stated & _has_answers(labels, splits)
    if not stated.any() and (blank & splits.isin(["train", "val"])).any():
        stated = blank & (splits != "")
        counts = ", ".join(f"{count:,} {split}" for split, count in splits[stated].value_counts().items())
        progress.note(
            f"{source} has {stated.sum():,} rows with a split and an empty label ({counts}). They are taken to have "
            "none of the labels, so they train and are scored; if their labels are unknown, empty their split too."
        )
    elif stated.any():
        progress.note(f"{source} has {stated.sum():,} rows to which no label applies; they train and are scored.")
    if unknown := (blank & ~stated).sum():
        progress.warn(
            f"{source} has {unknown:,} rows with an empty label, which are taken as unlabelled and left out of "
            f"training and scores; write {NO_LABELS} where it is known that no label applies."
        )
    return labels.mask(stated, NO_LABELS)


def _has_answers(labels: pd.Series, splits: pd.Series) -> pd.Series:
    """False for all rows of a table without labels, and for those of a val or test part that has none."""
    named = labels != ""
    blind = [part for part in ("val", "test") if not named[splits == part].any()]
    return ~splits.isin(blind) & bool(named.any())
