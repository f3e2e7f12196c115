"""`read_table`, which reads any supported source into a `Table`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pandas as pd

from featcache.data import archives, readers
from featcache.data.groups.subjects import stated_group
from featcache.data.tables.assembling import assemble
from featcache.data.tables.cells import as_strings
from featcache.data.tables.headers import header_key
from featcache.data.tables.source import Rows, Source, Uncertain
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.tasks import task_named


def read_table(
    source: str | Path | pd.DataFrame,
    *,
    root: Path | None = None,
    columns: Mapping[str, str] | None = None,
    task: str | None = None,
    encoding: str | None = None,
    uncertain: Uncertain | None = None,
    need_images: bool = True,
    progress: Progress = Progress(),
) -> Table:
    """Read a table file, a data frame, a folder, an archive, a public data set or one image file.

    `root` is the folder that a table's paths start from: by default the table's own, or the working directory for
    a frame. `columns` maps standard column names to the user's headers, as in {"image": "file"}. `task` and `encoding`
    are detected unless they are given. `uncertain` says what a label of -1 counts as.

    No image is opened, and a table's images need not exist. A cell that fits several files is refused, unless
    `need_images` is false.
    """
    asked = None if task is None else task_named(task)
    if uncertain not in (None, *get_args(Uncertain)):
        raise unknown("choice for --uncertain called", str(uncertain), get_args(Uncertain))
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise FeatcacheError(f"There is no encoding {encoding!r}; give a name such as utf-8, cp1252 or gbk.") from None
    renames = {header_key(ours): theirs for ours, theirs in (columns or {}).items()}
    group = renames.pop("group", None)
    root = Path(root).expanduser().absolute() if root else None
    family = task_named(asked.family) if asked else None
    given = Source(Path(), "The data frame", root, renames, family, encoding, uncertain, need_images, progress)
    if isinstance(source, pd.DataFrame):
        table = assemble(_frame_rows(source), given, Path.cwd())
    else:
        path = Path(source).expanduser()
        table = _read(replace(given, path=path.absolute(), name=str(path)))
    if given.declines_labels:
        table, renames = replace(table, given=table.given | {"label"}), {}
    group = stated_group(table.frame, group) or table.group
    return replace(table, task=asked or table.task, group=group, options={"columns": renames, "uncertain": uncertain})


def _read(source: Source) -> Table:
    path = source.path
    try:
        if path.is_dir() or archives.members(path) is not None:
            return readers.read_folder(source)
        if not path.exists() and not archives.is_file(path):
            raise FeatcacheError(f"{source.name} does not exist; give a table file, a folder of images or one image.")
        return assemble(readers.read_file(source), source, path.parent)
    except OSError as error:
        raise FeatcacheError(f"Cannot read {error.filename or source.name} ({error.strerror or error}).") from error
    except UnicodeEncodeError as error:
        broken = error.object[max(error.start - 20, 0) : error.end]
        raise FeatcacheError(f"{source.name} has half of a character at the end of {broken!a}; delete it.") from error


def _frame_rows(frame: pd.DataFrame) -> Rows:
    for name, cells in frame.head(1).items():
        if any(isinstance(cell, dict) and cell.get("bytes") for cell in cells):
            fix = "save it with `to_parquet(path, row_group_size=100)`, and give that file"
            raise FeatcacheError(f"The data frame holds the images themselves in `{name}`; {fix}.")
    indexed = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return Rows(as_strings(frame.reset_index(level=indexed) if indexed else frame))
