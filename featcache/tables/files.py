"""Text, JSON and Parquet files, and the step from typed cells to strings. Frames number their rows from 1."""

import datetime
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pandas as pd

from featcache.errors import FeatcacheError
from featcache.tables.table import NO_LABELS

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS = (*(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))), "gb18030", "big5hkscs")
_LATIN = ("cp1250", "cp1252", "cp1254")
_SPACE = re.compile(r"[\s,]*")


def read_text(path: Path) -> str:
    """A file's text, unless its bytes leave that in doubt: one byte is "è" in France and "č" in Czechia."""
    data = path.read_bytes()
    guesses = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=len(data) + 1, include_encodings=_UNICODE + _WINDOWS
    )
    best = guesses[0]["confidence"]
    encodings = [guess["encoding"] or "utf-8" for guess in guesses if 2 * guess["confidence"] >= best]
    if best < 0.1:  # too little prose to go by, so only shared letters such as "é" and "ü" are safe
        encodings += _LATIN
    if len({data.decode(encoding, "replace") for encoding in encodings}) == 1:
        with suppress(UnicodeDecodeError):
            return data.decode(encodings[0])
    line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
    raise FeatcacheError(
        f"{path}, line {line} is not UTF-8, and its encoding cannot be told from the file; "
        'save it as UTF-8, which Excel calls "CSV UTF-8".'
    )


def read_records(path: Path) -> tuple[pd.DataFrame, bool]:
    """JSON Lines, a JSON list or MUSTI's {"pairs": [...]}, and whether it was the last."""
    text, decode, records = read_text(path), json.JSONDecoder().raw_decode, []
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
    if isinstance(value, (list, tuple, set, frozenset, np.ndarray)) and not len(value):
        return NO_LABELS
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
