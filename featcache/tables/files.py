"""Text, JSON and Parquet files, and the step from typed cells to strings. Frames number their rows from 1."""

import datetime
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Not cp1250: a few accents cannot tell it from the far commoner cp1252, and "crème" would come out as "crčme".
_WINDOWS = ("cp1252", "cp1251", "cp932", "cp949", "gb18030")
_SPACE = re.compile(r"[\s,]*")


def read_text(path: Path, progress: Progress = Progress()) -> str:
    """A file's text. Unicode is certain; a Windows code page is a guess, which the user is shown."""
    data = path.read_bytes()
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _WINDOWS)["encoding"] or "utf-8"
    try:
        text = data.decode(found)
    except UnicodeDecodeError as error:
        raise FeatcacheError(f"{path} is not text in one known encoding; save it as UTF-8.") from error
    if found.lower() not in _UNICODE and (sample := re.search(r"[^\x00-\x7f]\w{0,20}", text)):
        shown = text[max(sample.start() - 10, 0) : sample.end()]
        progress.warn(f"{path} is not Unicode, and was read as {found}; if {shown!r} looks wrong, save it as UTF-8.")
    return text


def read_records(path: Path, progress: Progress) -> tuple[pd.DataFrame, bool]:
    """JSON Lines, a JSON list or MUSTI's {"pairs": [...]}, and whether it was the last."""
    text, decode, records = read_text(path, progress), json.JSONDecoder().raw_decode, []
    position = 0
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            record, position = decode(text, space.end())
            records.append(record)
    except json.JSONDecodeError as error:
        raise FeatcacheError(f"{path}, line {error.lineno} is not valid JSON ({error.msg}); correct it.") from error
    only = records[0] if len(records) == 1 else None
    if is_musti := isinstance(only, dict) and isinstance(only.get("pairs"), list):
        records = records[0]["pairs"]
    elif isinstance(only, list):
        records = only
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise FeatcacheError(f'{path}, row {number} is not a JSON object; write it as {{"image": ...}}.')
    return as_strings(pd.DataFrame(records, dtype=object)), is_musti


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without pandas' metadata, an index comes back as the column that it was.
        frame = pq.ParquetFile(path).read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (pa.ArrowException, ValueError) as error:
        raise FeatcacheError(f"{path} is not a readable Parquet file ({error}); write it again.") from error
    return as_strings(frame.drop(columns="__index_level_0__", errors="ignore"))


def as_strings(frame: pd.DataFrame, first_row: int = 1) -> pd.DataFrame:
    """Typed cells as a person would write them: 3 for 3.0, "" for a missing value, a list joined by "|"."""
    columns = {}
    for position, (_, column) in enumerate(frame.items()):
        if pd.api.types.infer_dtype(column) == "string":
            columns[position] = column.fillna("").astype(str).array
        else:
            values: Iterable[object] = column.to_numpy() if column.dtype == np.float32 else column.tolist()
            columns[position] = pd.Series([_as_string(value) for value in values], dtype=str).array
    strings = pd.DataFrame(columns, index=range(first_row, first_row + len(frame)))
    return strings.set_axis([_as_string(name) for name in frame.columns], axis=1)


def _as_string(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, (list, tuple, np.ndarray)):
        try:
            return "|".join(value)
        except TypeError:
            return "|".join(map(_as_string, value))
    if isinstance(value, set | frozenset):
        return "|".join(sorted(map(_as_string, value)))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, dict):  # Hugging Face keeps a picture as {"path", "bytes"}
        return _as_string(value["path"]) if "path" in value else json.dumps(value, ensure_ascii=False, default=str)
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)
