"""Builds a `Table` from a reader's `Rows`: it checks the cells, settles the task, and finds each row's file."""

from dataclasses import replace
from pathlib import Path

from featcache.data.tables.columns import clean, inferred_task_reason
from featcache.data.tables.listing import split_within
from featcache.data.tables.locating import Locator, distinct_names
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import Table


def assemble(rows: Rows, source: Source, home: Path) -> Table:
    """Build the table. Paths are relative to the folder `home`, unless the user or the reader gave another root."""
    frame, task, given, implied = clean(rows, replace(source, task=source.task or rows.task))
    reason = "the file's format is for that task" if rows.task else inferred_task_reason(frame["label"], task)
    reason = "it was asked for" if source.task else reason
    if rows.files is None:
        locator = Locator(source, home, len(frame))
        splits = frame["split"].replace("", split_within(source.path.stem)) if "split" not in given else frame["split"]
        files, root = locator.locate(frame["image"], splits), locator.root
        if "split" in given:  # the same id may be one file in train and another in test
            frame["image"] = distinct_names(frame["image"], files)
    else:
        files, root = rows.files[frame.index], rows.root or home
    group = rows.group if rows.group in frame else None
    return Table(frame.reset_index(drop=True), task, root, files.tolist(), None, given, group, reason, implied)
