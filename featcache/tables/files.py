"""Table files to frames of strings, under the user's own headers, with the user's own row numbers as the index."""

import csv
import datetime
import io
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
_WINDOWS = ("cp1252", "cp1250", "cp1251", "cp932", "cp949", "gb18030")
_TITLE_ROWS = 100
_SPARE_CELLS = 2
_SWALLOWED_ROW = r"(?i)\n[^\n]*\.(?:jpe?g|png|gif|bmp|tiff?|webp|heic|avif)\s*[,;\t]"
_SPACE = re.compile(r"[\s,]*")


def read_text(path: Path, progress: Progress = Progress()) -> str:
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


def header_key(name: object) -> str:
    """What is left of a header without case, quotes, a comment mark and stray spaces."""
    return " ".join(str(name).strip("\ufeff\"'# \t").split()).casefold()


def read_delimited(path: Path, image: set[str], progress: Progress) -> pd.DataFrame:
    """CSV or TSV. The header is the first row with one of the keys in `image`."""
    *top, rest = (read_text(path, progress).replace("\r\n", "\n").replace("\r", "\n") + "\n").split("\n", _TITLE_ROWS)
    above = _header_row([re.split("[,;\t|]", line) for line in top], image)
    header, sniffer = top[above], csv.Sniffer()
    sniffer.preferred = ["\t", ";", ",", "|"]
    several = set(header) & set(sniffer.preferred)
    delimiter = sniffer.sniff(header, "".join(sniffer.preferred)).delimiter if several else "\t"
    try:
        cells = pd.read_csv(
            io.BytesIO("\n".join([*top[above:], rest]).encode()),
            sep=delimiter,
            header=None,
            names=range(header.count(delimiter) + 1 + _SPARE_CELLS),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        if found := re.search(r"in line (\d+)", str(error)):
            raise _too_long(path, above + int(found[1]), delimiter) from error
        found = re.search(r"at row (\d+)", str(error))
        raise _open_quote(path, above + 1 + (int(found[1]) if found else 0)) from error

    cells.index += above + 1
    named = cells.iloc[0].to_numpy().nonzero()[0].max(initial=0) + 1
    if (beyond := cells.iloc[:, named:].apply(lambda column: column.str.strip() != "").any(axis=1)).any():
        raise _too_long(path, beyond.idxmax(), delimiter)
    for _, column in cells.items():
        broken = column[column.str.contains("\n", regex=False)]
        if (swallowed := broken.str.contains(_SWALLOWED_ROW)).any():
            raise _open_quote(path, swallowed.idxmax())
    return _under_first_row(cells)


def _too_long(path: Path, row: object, delimiter: str) -> FeatcacheError:
    return FeatcacheError(
        f"{path}, row {row} has more cells than the header; put a cell that holds {delimiter!r} in double quotes."
    )


def _open_quote(path: Path, row: object) -> FeatcacheError:
    return FeatcacheError(
        f'{path}, row {row} opens a double quote that swallows the rows below; close it, and write a " in a cell as "".'
    )


def read_workbook(path: Path, image: set[str], progress: Progress) -> pd.DataFrame:
    """The sheet that has a picture column. A merged cell counts for each row that it spans."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            sheets = [book.get_sheet_by_name(s.name) for s in book.sheets_metadata if (s.typ, s.visible) == shown]
    except CalamineError as error:
        raise FeatcacheError(f"{path} is not a readable workbook ({error}); save it again, or as CSV.") from error
    tables = [s for s in sheets if image & {header_key(c) for row in s.to_python(nrows=_TITLE_ROWS) for c in row}]
    if len(tables) > 1:
        names = " and ".join(repr(sheet.name) for sheet in tables)
        raise FeatcacheError(f"{path} has tables on the sheets {names}; keep one, with a `split` column if need be.")
    sheet = (tables or sheets)[0]
    if len(sheets) > 1:
        progress.note(f"Reading the sheet {sheet.name!r} of {path}.")
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False) or [[]]
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        for row in rows[first + 1 : last + 1]:
            row[column : column + 1] = rows[first][column : column + 1]
    above = _header_row(rows[:_TITLE_ROWS], image)
    return _under_first_row(as_strings(pd.DataFrame(rows[above:], dtype=object), first_row=above + 1))


def _header_row(rows: list[list[Any]], image: set[str]) -> int:
    """The fullest row that names the picture column, as a title may say "Images" too; else the fullest."""

    def rank(number: int) -> tuple[bool, int]:
        keys = {header_key(cell) for cell in rows[number]} - {""}
        return bool(keys & image), min(len(keys), 2)

    return max(range(len(rows)), key=rank)


def _under_first_row(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)


def read_records(path: Path, progress: Progress) -> list[dict[str, Any]]:
    """JSON Lines, a JSON list, or MUSTI's `pairs`."""
    text, decode, records = read_text(path, progress), json.JSONDecoder().raw_decode, []
    position = 0
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            record, position = decode(text, space.end())
            records.append(record)
    except json.JSONDecodeError as error:
        raise FeatcacheError(f"{path}, line {error.lineno} is not valid JSON ({error.msg}); correct it.") from error
    if len(records) == 1:
        inner = records[0].get("pairs") if isinstance(records[0], dict) else records[0]
        records = inner if isinstance(inner, list) else records
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise FeatcacheError(f'{path}, row {number} is not a JSON object; write it as {{"image": ...}}.')
    return records


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without pandas' metadata, an index comes back as the column that it was.
        frame = pq.ParquetFile(path).read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except pa.ArrowException as error:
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
    if isinstance(value, list | tuple | np.ndarray):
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
