"""Any source to a `Table`."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.tables import files, urls
from featcache.tables.columns import Cleaner, header_keys
from featcache.tables.datasets import read_data_set
from featcache.tables.folders import PICTURE_SUFFIXES, read_folder
from featcache.tables.table import Table, Task

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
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
    renames = {files.header_key(ours): theirs for ours, theirs in (columns or {}).items()}
    root = Path(root).expanduser().absolute() if root else None
    if isinstance(source, pd.DataFrame):
        indexed = [name for name in source.index.names if name is not None and name not in source.columns]
        raw = files.as_strings(source.reset_index(level=indexed) if indexed else source)
        return _from_rows(raw, Cleaner("The data frame", progress), renames, task, root, Path.cwd())

    path = Path(source).expanduser()
    cleaner = Cleaner(str(path), progress)
    try:
        if path.is_dir():
            table = read_data_set(path.absolute(), root, progress) or _from_folder(path, cleaner, task)
            if task not in (None, table.task):
                raise FeatcacheError(f"The task of {path} is {table.task!r}, not {task!r}; give other data.")
            return table
        if not path.exists():
            raise FeatcacheError(f"{path} does not exist; give a table file, a folder of pictures or one picture.")
        raw = _read_file(path, set(header_keys("image", renames)), progress)
        if "subtask1_label" in raw or "subtask2_labels" in raw or (path.suffix.lower() == ".json" and _is_musti(raw)):
            raw, task = raw.rename(columns={} if "label" in raw else {"subtask1_label": "label"}), task or "pairs"
        return _from_rows(raw, cleaner, renames, task, root, path.parent.absolute())
    except OSError as error:
        raise FeatcacheError(f"Cannot read {error.filename or path} ({error.strerror or error}).") from error


def _is_musti(raw: pd.DataFrame) -> bool:
    """Its test files have no labels to tell by."""
    return {"id", "image", "text"} <= set(raw.columns) and "label" not in raw


def _read_file(path: Path, image: set[str], progress: Progress) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix in PICTURE_SUFFIXES:
        return files.as_strings(pd.DataFrame({"image": [path.name]}))
    if suffix in _DELIMITED:
        return files.read_delimited(path, image, progress)
    if suffix in _WORKBOOKS:
        return files.read_workbook(path, image, progress)
    if suffix in _RECORDS:
        return files.as_strings(pd.DataFrame(files.read_records(path, progress), dtype=object))
    if suffix in _PARQUET:
        return files.read_parquet(path)
    raise FeatcacheError(
        f"{path} is no table or picture by its suffix; give a .csv, .tsv, .xlsx, .jsonl, .json or .parquet file, "
        "or unpack it and give the folder."
    )


def _from_folder(path: Path, cleaner: Cleaner, task: Task | None) -> Table:
    raw = read_folder(path, cleaner.progress)
    if task is None and len(classes := set(raw["label"]) - {""}) == 1:
        raise FeatcacheError(
            f"{path} has one class folder, {classes.pop()!r}; give the folder that directly holds the classes, "
            "the pictures' own folder if they have none, or a table file."
        )
    frame, task = cleaner.clean(raw, {}, task)
    names = raw["image"].tolist()  # with any spaces at their ends, which here are not stray
    return Table(frame.assign(image=raw["image"].array), task, path.absolute(), names)


def _from_rows(
    raw: pd.DataFrame, cleaner: Cleaner, renames: Mapping[str, str], task: Task | None, root: Path | None, home: Path
) -> Table:
    frame, task = cleaner.clean(raw, renames, task)
    images = frame["image"]
    paths = images.str.replace("\\", "/", regex=False)
    found: dict[str, str] = {}
    if linked := images[images.str.contains(urls.URL)].unique().tolist():
        root = root or urls.find_folder(linked, home)
        found = urls.match_files(linked, root, cleaner.progress)
    root = root or home
    for path in paths[paths.str.contains(r"^~/|^file://|[^\x00-\x7f]")].unique():
        found.setdefault(path, _on_disk(path, root))
    return Table(frame, task, root, [found.get(path, path) for path in paths.tolist()] if found else paths.tolist())


def _on_disk(path: str, root: Path) -> str:
    """A path as this machine spells it. macOS stores an accent apart from its letter, and tables seldom do."""
    if path.startswith("file://"):
        path = unquote(re.sub(r"^file://(/(?=[A-Za-z]:))?", "", path))
    if path.startswith("~/"):
        path = Path(path).expanduser().as_posix()
    forms = dict.fromkeys([path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)])
    return next((form for form in forms if len(forms) > 1 and os.path.lexists(root / form)), path)
