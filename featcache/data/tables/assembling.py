"""A reader's `Rows` to a `Table`: checked cells, a task, and a file for each row."""

from dataclasses import replace
from pathlib import Path

from featcache.data.tables.columns import Cleaner
from featcache.data.tables.listing import split_within
from featcache.data.tables.locating import Locator, distinct_names
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import Table
from featcache.tasks import task_named


def assemble(rows: Rows, source: Source, home: Path) -> Table:
    """`home` is the folder that paths start from, unless the user or the reader gave another."""
    frame, task, reason, given = Cleaner(replace(source, task=source.task or rows.task), rows.named_classes).clean(
        rows.cells
    )
    if rows.task and not source.task:
        reason = "the file's format is for that task"
    if rows.files is None:
        locator = Locator(source, home, len(frame))
        splits = frame["split"].replace("", split_within(source.path.stem)) if "split" not in given else frame["split"]
        files, root = locator.locate(frame["image"], splits), locator.root
        if "split" in given:  # the same id may be one file in train and another in test
            frame["image"] = distinct_names(frame["image"], files)
    else:
        files, root = rows.files[frame.index], rows.root or home
    group = rows.group if rows.group in frame else None
    return Table(frame.reset_index(drop=True), task_named(task), root, files.tolist(), None, given, group, reason)
