"""Bytes to text, and typed cells to strings."""

import datetime
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pandas as pd

from featcache.data.archives import read_file
from featcache.data.tables.table import NO_LABELS
from featcache.errors import FeatcacheError
from featcache.progress import Progress

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5hkscs"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
)
"""What spreadsheets and editors save."""


def read_text(path: Path, encoding: str | None = None, progress: Progress = Progress()) -> str:
    """A file's text. An encoding that was detected and is not UTF-8 is told, with a word to check it by."""
    data = read_file(path)
    name = (
        encoding or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    )
    try:
        text = data.decode(name).removeprefix("\ufeff")
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise FeatcacheError(
            f"{path}, line {line} is not {name} text; name the file's encoding with --encoding, "
            'or save it as UTF-8, which Excel calls "CSV UTF-8".'
        ) from error
    if not encoding and not name.lower().startswith(("ascii", "utf-8")):
        word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
        check = f", which gives {word[0]!r}" if word else ""
        progress.note(f"Reading {path} as {name}{check}; if that is wrong, give --encoding, or save it as UTF-8.")
    return text


def as_strings(frame: pd.DataFrame, first_row: int = 1) -> pd.DataFrame:
    """Typed cells as a person would write them: 3 for 3.0, "" for a missing value, a list joined by "|"."""
    columns = {}
    for position, (_, column) in enumerate(frame.items()):
        if pd.api.types.infer_dtype(column) == "string":
            columns[position] = column.fillna("").astype(str).array
        else:
            values: Iterable[object] = column.to_numpy() if column.dtype == np.float32 else column.tolist()
            columns[position] = pd.Series([as_string(value) for value in values], dtype=str).array
    strings = pd.DataFrame(columns, index=range(first_row, first_row + len(frame)))
    return strings.set_axis([as_string(name) for name in frame.columns], axis=1)


def as_string(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, (list, tuple, set, frozenset, np.ndarray)) and not len(value):
        return NO_LABELS
    if isinstance(value, (list, tuple, np.ndarray)):
        try:
            return "|".join(value)
        except TypeError:
            if any(isinstance(item, dict) for item in value):
                return json.dumps(list(value), ensure_ascii=False, default=str)
            return "|".join(map(as_string, value))
    if isinstance(value, set | frozenset):
        return "|".join(sorted(map(as_string, value)))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, dict):  # Hugging Face keeps an image as {"path", "bytes"}
        return as_string(value["path"]) if "path" in value else json.dumps(value, ensure_ascii=False, default=str)
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)
