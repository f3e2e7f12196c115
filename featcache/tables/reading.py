"""Any source to a `Table`."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.tables import files, sheets, urls
from featcache.tables.columns import Cleaner, header_keys
from featcache.tables.datasets import read_data_set
from featcache.tables.folders import PICTURE_SUFFIXES, list_files, read_folder
from featcache.tables.subjects import stated_group
from featcache.tables.table import Table, Task

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm")
_RECORDS = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")


def read_table(
    source: str | Path | pd.DataFrame,
    *,
    root: Path | None = None,
    columns: Mapping[str, str] | None = None,
    task: Task | None = None,
    progress: Progress = Progress(),
) -> Table:
    """Read a table file, a data frame, a folder, a public data set or one picture file.

    `root` is the folder that a table's paths start from: by default the table's own, or the working directory for
    a frame. `columns` maps our names to the user's headers, as in {"image": "file"}. `task` overrides what the labels
    suggest. No picture is opened, and a table's pictures need not exist.
    """
    renames = {sheets.header_key(ours): theirs for ours, theirs in (columns or {}).items()}
    group = renames.pop("group", None)
    table = _read(source, Path(root).expanduser().absolute() if root else None, renames, task, progress)
    return table if group is None else replace(table, group=stated_group(table.frame, group))


def _read(
    source: str | Path | pd.DataFrame,
    root: Path | None,
    renames: Mapping[str, str],
    task: Task | None,
    progress: Progress,
) -> Table:
    if isinstance(source, pd.DataFrame):
        indexed = [name for name in source.index.names if name is not None and name not in source.columns]
        raw = files.as_strings(source.reset_index(level=indexed) if indexed else source)
        return _from_rows(raw, Cleaner("The data frame", progress), renames, task, root, Path.cwd())

    path = Path(source).expanduser()
    cleaner = Cleaner(str(path), progress)
    try:
        if path.is_dir():
            return _from_folder(path.absolute(), cleaner, task, root)
        if not path.exists():
            raise FeatcacheError(f"{path} does not exist; give a table file, a folder of pictures or one picture.")
        if path.suffix.lower() in _RECORDS:
            raw, is_musti = files.read_records(path)
            task = task or ("pairs" if is_musti else None)  # its test files have no labels to tell by
        else:
            raw = _read_file(path, set(header_keys("image", renames)), progress)
        return _from_rows(raw, cleaner, renames, task, root, path.parent.absolute())
    except OSError as error:
        raise FeatcacheError(f"Cannot read {error.filename or path} ({error.strerror or error}).") from error
    except UnicodeEncodeError as error:
        broken = error.object[max(error.start - 20, 0) : error.end]
        raise FeatcacheError(f"{path} has half of a character at the end of {broken!a}; delete it.") from error


def _read_file(path: Path, image: set[str], progress: Progress) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix in PICTURE_SUFFIXES:
        return files.as_strings(pd.DataFrame({"image": [path.name]}))
    if suffix in _DELIMITED:
        return sheets.read_delimited(path, image)
    if suffix in _WORKBOOKS:
        return sheets.read_workbook(path, image, progress)
    if suffix in _PARQUET:
        return files.read_parquet(path)
    raise FeatcacheError(
        f"{path} is no table or picture by its suffix; give a .csv, .tsv, .xlsx, .jsonl, .json or .parquet file, "
        "or unpack it and give the folder."
    )


def _from_folder(path: Path, cleaner: Cleaner, task: Task | None, root: Path | None) -> Table:
    listed = list_files(path)
    if table := read_data_set(path, listed, root, cleaner.progress):
        if task not in (None, table.task):
            raise FeatcacheError(f"The task of {path} is {table.task!r}, not {task!r}; give other data.")
        return table
    raw = read_folder(path, listed, cleaner.progress)
    if task is None and len(classes := set(raw.get("label", [])) - {""}) == 1:
        raise FeatcacheError(
            f"{path} has one class folder, {classes.pop()!r}; give the folder that directly holds the classes, "
            "the pictures' own folder if they have none, or a table file."
        )
    frame, task, given = cleaner.clean(raw, {}, task)
    frame["image"] = raw["image"].array  # with any space at its start, which here is not stray
    return Table(frame, task, path, frame["image"].tolist(), given=given)


def _from_rows(
    raw: pd.DataFrame, cleaner: Cleaner, renames: Mapping[str, str], task: Task | None, root: Path | None, home: Path
) -> Table:
    frame, task, given = cleaner.clean(raw, renames, task)
    paths = frame["image"].str.replace("\\", "/", regex=False)
    found: dict[str, str] = {}
    if linked := paths[paths.str.contains(urls.URL)].unique().tolist():
        root = root or urls.find_folder(linked, home)
        found = urls.match_files(linked, root, cleaner.progress)
    root = root or home
    for path in paths[paths.str.contains(r"^~/|^file://|[^\x00-\x7f]")].unique():
        found.setdefault(path, _on_disk(path, root))
    located = [found.get(path, path) for path in paths.tolist()] if found else paths.tolist()
    return Table(frame, task, root, located, given=given)


def _on_disk(path: str, root: Path) -> str:
    """A path as this machine spells it. macOS stores an accent apart from its letter, and tables seldom do."""
    if path.startswith("file://"):
        path = unquote(re.sub(r"^file://(/(?=[A-Za-z]:))?", "", path))
    if path.startswith("~/"):
        path = Path(path).expanduser().as_posix()
    forms = dict.fromkeys([path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)])
    return next((form for form in forms if len(forms) > 1 and os.path.lexists(root / form)), path)
