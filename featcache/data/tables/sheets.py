"""CSV, TSV and xlsx to frames of strings, under the user's own headers, with the sheet's row numbers as the index.

`image` says how surely a header names the image column, from 0 to 4. The header row is found by it.
"""

import csv
import io
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from featcache.data.archives import read_file
from featcache.data.tables.cells import as_strings
from featcache.data.tables.table import COLUMNS
from featcache.errors import FeatcacheError
from featcache.progress import Progress

_TITLE_ROWS = 100
_SWALLOWED_ROW = r"(?i)\n[^\n]*\.(?:jpe?g|png|gif|bmp|tiff?|webp|heic|avif)\s*[,;\t]"
_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def header_key(name: object) -> str:
    """What is left of a header without case, quotes, a comment mark and stray spaces."""
    return " ".join(str(name).strip("\ufeff\"'# \t").split()).casefold()


def read_delimited(text: str, path: str, image: Callable[[object], int]) -> pd.DataFrame:
    """CSV or TSV, whatever the suffix says. The delimiter is that of the header row."""
    *top, rest = (text.replace("\r\n", "\n").replace("\r", "\n") + "\n").split("\n", _TITLE_ROWS)
    above = _header_row([re.split("[,;\t]", line) for line in top], image)
    header, sniffer = top[above], csv.Sniffer()
    sniffer.preferred = ["\t", ";", ","]
    several = set(header) & set(sniffer.preferred)
    delimiter = sniffer.sniff(header, "".join(sniffer.preferred)).delimiter if several else "\t"
    try:
        cells = pd.read_csv(
            io.BytesIO("\n".join([*top[above:], rest]).encode()),
            sep=delimiter,
            header=None,
            names=range(_width(top[above:], delimiter)),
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


def _width(lines: list[str], delimiter: str) -> int:
    """The header's cells, or more if all rows end in delimiters. Where only some do, a comma may have shifted cells."""
    with suppress(csv.Error):  # a huge cell
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        if counts := [len(row) for row in rows if "".join(row).strip()]:
            return max(counts[0], min(counts[1:], default=0))
    return lines[0].count(delimiter) + 1


def _too_long(path: str, row: object, delimiter: str) -> FeatcacheError:
    return FeatcacheError(
        f"{path}, row {row} has more cells than the header; put a cell that holds {delimiter!r} in double quotes, "
        "or delete a stray one."
    )


def _open_quote(path: str, row: object) -> FeatcacheError:
    return FeatcacheError(
        f'{path}, row {row} opens a double quote that swallows the rows below; close it, and write a " in a cell as "".'
    )


def read_workbook(path: Path, image: Callable[[object], int], progress: Progress) -> pd.DataFrame:
    """The sheet that has an image column. A merged cell counts for each row that it spans."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

    content = read_file(path)
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            titles = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
            sheets = [book.get_sheet_by_name(title, load_merged_cells=True) for title in titles]
        _refuse_uncomputed_formulas(path, content)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise FeatcacheError(f"{path} is not a readable workbook ({error}); save it again, or as CSV.") from error
    ranks = [max((image(c) for row in s.to_python(nrows=_TITLE_ROWS) for c in row), default=0) for s in sheets]
    tables = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks) > 0]
    if len(tables) > 1:
        names = " and ".join(repr(sheet.name) for sheet in tables)
        raise FeatcacheError(f"{path} has tables on the sheets {names}; keep one, with a `split` column if need be.")
    sheet = (tables or sheets)[0]
    if len(sheets) > 1:
        progress.note(f"Reading the sheet {sheet.name!r} of {path}.")
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True) or [[]]
    failed = [(at, cell.value) for at, row in enumerate(rows, 1) for cell in row if isinstance(cell, CellError)]
    if failed:
        progress.warn(f"{path}, row {failed[0][0]} shows {failed[0][1]}; {len(failed):,} such errors are read as text.")
        rows = [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in rows]
    for (first, column), (last, _) in sheet.merged_cell_ranges:
        for row in rows[first + 1 : last + 1]:
            row[column : column + 1] = rows[first][column : column + 1]
    above = _header_row(rows[:_TITLE_ROWS], image)
    return _under_first_row(as_strings(pd.DataFrame(rows[above:], dtype=object), first_row=above + 1))


def _refuse_uncomputed_formulas(path: Path, content: bytes) -> None:
    """Scripts save formulas without results, and take text that starts with "=" for one. It would read as empty."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for part in archive.namelist():
            if part.startswith("xl/worksheets/") and (found := _UNCOMPUTED.search(archive.read(part))):
                raise FeatcacheError(
                    f"{path}, cell {found[1].decode()} is a formula that was never computed; "
                    "open and save the file in a spreadsheet program, or write it as CSV."
                )


def _header_row(rows: list[list[Any]], image: Callable[[object], int]) -> int:
    """The first row that names the image column, best beside another of ours, as a title may say "Images" too."""

    def rank(number: int) -> tuple[bool, bool, bool, bool]:
        keys = {header_key(cell) for cell in rows[number]} - {""}
        best = max(map(image, keys), default=0)
        ours = any(key in COLUMNS and not image(key) for key in keys)
        return bool(best and ours), bool(best) and len(keys) > 1, best == 4, len(keys) > 1 or bool(best)

    return max(range(len(rows)), key=rank)


def _under_first_row(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)
