"""Summarises how a source was read, so that the user sees a misreading before any work is done."""

from collections.abc import Callable

import pandas as pd

from featcache.data.archives import is_file
from featcache.data.groups.subjects import subject_columns, subjects
from featcache.data.tables.cells import shortened
from featcache.data.tables.flags import flag_columns
from featcache.data.tables.headers import column_option, is_label_like
from featcache.data.tables.name_lists import count_names
from featcache.data.tables.table import COLUMNS, NO_LABELS, SPLITS, Table
from featcache.errors import FeatcacheError

_LARGEST, _SMALLEST = 8, 4
_LONGEST_NAME = 40
_SAMPLED = 20


def describe_table(table: Table) -> list[str]:
    """Lines for the task and its reason, the rows, the images, the classes, the groups and the unlabelled rows."""
    frame, task = table.frame, table.task.long_name
    lines = {
        "Task": f"{task}, as {table.task_reason}" if table.task_reason else task,
        "Rows": f"{len(frame):,} ({_by_split(frame['split'])})",
        "Images": _images(table),
        "Classes": _classes(table),
        "Groups": "; ".join(_groups(frame[column]) for column in subject_columns(frame, table.group))
        or "no column names one",
        "Unlabelled": _unlabelled(frame),
    }
    return [f"{title + ':':<12}{text}." for title, text in lines.items()]


def announce(table: Table, source: object, say: Callable[[str], None]) -> None:
    """Pass each line of the table's summary to `say`, after refusing a table whose labels seem to have been missed."""
    require_labels(table, "The data frame" if isinstance(source, pd.DataFrame) else str(source))
    for line in describe_table(table):
        say(line)


def require_labels(table: Table, name: str) -> None:
    """Refuse a table without labels if another of its columns, such as `species`, seems to hold them."""
    if "label" not in table.given and (likely := [c for c in _possible_labels(table) if is_label_like(c)]):
        flags = flag_columns(table.frame)
        choices = [*likely[:3], *([",".join(flags)] if 1 < len(flags) <= 20 else [])]
        raise FeatcacheError(
            f"{name} has no column `label`, but `{likely[0]}` seems to hold the labels; pass "
            f"{' or '.join(column_option('label', choice) for choice in choices)}, "
            "or --column label=none to go on without labels."
        )


def _possible_labels(table: Table) -> list[str]:
    """The user's other columns that could hold classes, by their header or because their values repeat."""
    frame, groups = table.frame, subject_columns(table.frame, table.group)
    counts = {
        name: frame[name].nunique()
        for name in frame.columns
        if name not in (*COLUMNS, "language", "wrong_label", *groups)
    }
    return [name for name, count in counts.items() if count > 1 and (is_label_like(name) or 2 * count <= len(frame))]


def _by_split(splits: pd.Series) -> str:
    counts = splits.value_counts()
    return ", ".join(f"{counts[name]:,} {name or 'with no split given'}" for name in (*SPLITS, "") if name in counts)


def _images(table: Table) -> str:
    sample = table.files[:: -(-len(table.files) // _SAMPLED)]
    missing = [file for file in sample if not is_file(table.root / file)]
    if missing:
        return f"{len(missing)} of {len(sample)} sampled files are not there, such as {table.root / missing[0]}"
    return f"such as {table.root / sample[0]}"


def _classes(table: Table) -> str:
    labels = table.frame["label"]
    counts = count_names(labels).sort_values(ascending=False, kind="stable")
    if counts.empty or table.task.ranks:
        names = [] if "label" in table.given else _possible_labels(table)
        others = f", or likewise {', '.join(f'`{name}`' for name in names[1:6])}" if names[1:] else ""
        hint = f"; to use a column as the labels, pass {column_option('label', names[0])}{others}" if names else ""
        return f"none{hint}"
    entries = [f"{shortened(str(name), _LONGEST_NAME)!r} {count:,}" for name, count in counts.items()]
    if (left_out := len(counts) - _LARGEST - _SMALLEST) > 1:
        entries[_LARGEST:-_SMALLEST] = [f"{left_out:,} more"]
    shown, negatives = ", ".join(entries), (labels == NO_LABELS).sum()
    return f"{len(counts):,} ({shown})" + (f"; rows to which no label applies: {negatives:,}" if negatives else "")


def _groups(cells: pd.Series) -> str:
    sizes = subjects(cells).value_counts().drop("", errors="ignore")
    return f"{len(sizes):,} by `{cells.name}`, the largest of size {max(sizes, default=0):,}"


def _unlabelled(frame: pd.DataFrame) -> str:
    splits = frame["split"][frame["label"] == ""]
    return f"{len(splits):,} ({_by_split(splits)}); such rows are not trained on or scored" if len(splits) else "none"
