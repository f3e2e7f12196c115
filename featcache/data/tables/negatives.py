"""Distinguishes rows to which no label applies from rows whose labels are unknown.

The first kind are true negatives, which are trained on and scored. Dropping them would hide their false positives.
"""

import pandas as pd

from featcache.data.tables.table import NO_LABELS
from featcache.progress import Progress


def without_empty_lists(cells: pd.Series) -> pd.Series:
    """Replace each empty list, such as `[]` or `set()`, by an empty string."""
    return cells.mask(cells.str.fullmatch(r"\[ *\]|\( *\)|\{ *\}|set\(\)"), "")


def with_negatives(
    labels: pd.Series, stated: pd.Series, splits: pd.Series, source: str, progress: Progress
) -> pd.Series:
    """Return the labels of a multi-label table, with `NO_LABELS` in each row to which no label applies.

    `stated` marks the rows that the user wrote as `[]`. If there are any, an empty cell means that the labels are
    unknown. Otherwise, an empty cell in a train or val row is a negative, because such a row is meant to be used. In
    that case the empty cells of test rows are negatives too.
    """
    blank = (labels == "") & ~stated & has_labelled_split(labels, splits)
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


def has_labelled_split(labels: pd.Series, splits: pd.Series) -> pd.Series:
    """Mark all rows, except those of a val or test split without any label. In a table without labels, mark none."""
    named = labels != ""
    unlabelled_splits = [part for part in ("val", "test") if not named[splits == part].any()]
    return ~splits.isin(unlabelled_splits) & bool(named.any())
