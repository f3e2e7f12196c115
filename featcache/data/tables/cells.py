"""Decodes text files, converts typed cells to strings, and shortens strings for messages."""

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

from featcache.data.archives import read_file
from featcache.data.tables.table import NO_LABELS
from featcache.errors import FeatcacheError
from featcache.progress import Progress

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5hkscs"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
)
"""The encodings that spreadsheets and editors save in. Detection is limited to these."""


def read_text(path: Path, encoding: str | None = None, progress: Progress = Progress()) -> str:
    """Return a file's text. If the detected encoding is not UTF-8, a note names it and quotes a word to check."""
    data = read_file(path)
    name = encoding or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        text = data.decode(name := name or "utf-8").removeprefix("\ufeff")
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
    """Convert cells to strings as a person would write them: "3" for 3.0, "" for a missing value, "a|b" for a list."""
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
    if isinstance(value, set | frozenset):
        value = sorted(map(as_string, value))
    if isinstance(value, list | tuple | np.ndarray):
        with suppress(TypeError):  # the usual and fast case, in which all items are strings
            return "|".join(value) if len(value) else NO_LABELS
        if any(isinstance(item, dict) for item in value):
            return json.dumps(list(value), ensure_ascii=False, default=str)
        return "|".join(map(as_string, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, dict):  # Hugging Face keeps an image as {"path", "bytes"}
        return as_string(value["path"]) if "path" in value else json.dumps(value, ensure_ascii=False, default=str)
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)


def shortened(text: str, length: int) -> str:
    """Cut `text` to at most `length` characters for a message."""
    return text if len(text) <= length else text[: length - 3] + "..."


def first_few(names: list[str], count: int) -> str:
    """List the first `count` names for a message, and say how many more there are."""
    return ", ".join(names[:count]) + (f" and {len(names) - count:,} more" if names[count:] else "")
