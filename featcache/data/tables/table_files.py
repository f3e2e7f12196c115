"""Writes tables to files. A file is written atomically, so it is never seen incomplete."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pandas as pd

from featcache.atomic_files import output
from featcache.errors import FeatcacheError

# With "\r\n" as the line end, a cell that holds either character is quoted.
_WRITERS: dict[str, Callable[[pd.DataFrame, IO[bytes]], object]] = {
    ".csv": lambda frame, file: frame.to_csv(file, index=False, lineterminator="\r\n"),
    ".tsv": lambda frame, file: frame.to_csv(file, index=False, lineterminator="\r\n", sep="\t"),
    ".jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True, force_ascii=False),
    ".parquet": lambda frame, file: frame.to_parquet(file, index=False),
    ".xlsx": lambda frame, file: _write_workbook(frame, file),
}
_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARACTERS = 1_048_575, 16_384, 32_767
# These are the characters that XML cannot hold, and an underscore that Excel would read as the start of an escape.
_EXCEL_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` in the format that the suffix names. CSV and TSV hold values verbatim, xlsx as text cells."""
    write = _WRITERS[table_suffix(Path(path))]
    with output(Path(path)) as file:
        write(frame, file)


def table_suffix(path: Path) -> str:
    """Return the suffix, or refuse one that `write_table` cannot write. Commands call this before they start work."""
    if path.suffix.lower() not in _WRITERS:
        raise FeatcacheError(f"Cannot write a table to {path}; end the name in one of {', '.join(_WRITERS)}.")
    return path.suffix.lower()


def _write_workbook(frame: pd.DataFrame, file: IO[bytes]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    rows = [list(frame.columns), *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]
    longest = max((len(value) for row in rows for value in row if isinstance(value, str)), default=0)
    if len(frame) > _EXCEL_ROWS or frame.shape[1] > _EXCEL_COLUMNS or longest > _EXCEL_CHARACTERS:
        raise FeatcacheError(
            f"A sheet holds {_EXCEL_ROWS:,} rows, {_EXCEL_COLUMNS:,} columns and {_EXCEL_CHARACTERS:,} characters a "
            "cell, and this table is larger; write it as .csv."
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, _EXCEL_ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", value))
        text.data_type, text.number_format = "s", "@"  # "=1+1" and "007" stay text, also after an edit
        return text

    for row in rows:
        sheet.append([cell(value) for value in row])
    book.save(file)
