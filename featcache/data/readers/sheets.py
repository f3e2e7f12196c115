"""Readers for CSV, TSV and xlsx files. The cells keep the user's headers, and are indexed by the sheet's row numbers.

A title may stand above the table, so the header row is found by looking for the name of the image column.
"""

import csv
import io
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from featcache.data.archives import read_file
from featcache.data.tables.cells import as_strings
from featcache.data.tables.headers import header_key, image_rank
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import COLUMNS
from featcache.errors import FeatcacheError

_TITLE_ROWS = 100
_SWALLOWED_ROW = r"(?i)\n[^\n]*\.(?:jpe?g|png|gif|bmp|tiff?|webp|heic|avif)\s*[,;\t]"
_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def delimited(source: Source) -> Rows:
    """Read a CSV or TSV file. The delimiter is taken from the header row, whatever the suffix says."""
    *top, rest = (source.text.replace("\r\n", "\n").replace("\r", "\n") + "\n").split("\n", _TITLE_ROWS)
    above = _header_row([re.split("[,;\t]", line) for line in top], source)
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
            raise _too_long(source.name, above + int(found[1]), delimiter) from error
        found = re.search(r"at row (\d+)", str(error))
        raise _open_quote(source.name, above + 1 + (int(found[1]) if found else 0)) from error

    cells.index += above + 1
    named = cells.iloc[0].to_numpy().nonzero()[0].max(initial=0) + 1
    if (beyond := cells.iloc[:, named:].apply(lambda column: column.str.strip() != "").any(axis=1)).any():
        raise _too_long(source.name, beyond.idxmax(), delimiter)
    for _, column in cells.items():
        broken = column[column.str.contains("\n", regex=False)]
        if (swallowed := broken.str.contains(_SWALLOWED_ROW)).any():
            raise _open_quote(source.name, swallowed.idxmax())
    return _under_first_row(cells)


def _width(lines: list[str], delimiter: str) -> int:
    """Return the number of columns: that of the header, or more if every row has extra cells.

    If only some rows have extra cells, an unquoted delimiter may have shifted them, so those rows must be refused.
    """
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


def workbook(source: Source) -> Rows:
    """Read the sheet that has an image column. The value of a merged cell is copied to each row that it spans."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

    path, progress, content = source.path, source.progress, read_file(source.path)
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            titles = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
            sheets = [book.get_sheet_by_name(title, load_merged_cells=True) for title in titles]
        _refuse_uncomputed_formulas(path, content)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise FeatcacheError(f"{path} is not a readable workbook ({error}); save it again, or as CSV.") from error
    tops = ([cell for row in sheet.to_python(nrows=_TITLE_ROWS) for cell in row] for sheet in sheets)
    ranks = [max((image_rank(cell, source.renames) for cell in top), default=0) for top in tops]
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
    above = _header_row(rows[:_TITLE_ROWS], source)
    return _under_first_row(as_strings(pd.DataFrame(rows[above:], dtype=object), first_row=above + 1))


def _refuse_uncomputed_formulas(path: Path, content: bytes) -> None:
    """Refuse a formula that has no stored result, because it would be read as an empty cell.

    Scripts save formulas in this way, and they also take any text that starts with "=" for a formula.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for part in archive.namelist():
            if part.startswith("xl/worksheets/") and (found := _UNCOMPUTED.search(archive.read(part))):
                raise FeatcacheError(
                    f"{path}, cell {found[1].decode()} is a formula that was never computed; "
                    "open and save the file in a spreadsheet program, or write it as CSV."
                )


def _header_row(rows: list[list[Any]], source: Source) -> int:
    """Return the index of the first row that names the image column.

    A row that also names another standard column is preferred, because a title may say "Images" too.
    """

    def rank(number: int) -> tuple[bool, bool, bool, bool]:
        keys = {header_key(cell) for cell in rows[number]} - {""}
        best = max((image_rank(key, source.renames) for key in keys), default=0)
        ours = any(key in COLUMNS and not image_rank(key, source.renames) for key in keys)
        return bool(best and ours), bool(best) and len(keys) > 1, best == 4, len(keys) > 1 or bool(best)

    return max(range(len(rows)), key=rank)


def _under_first_row(cells: pd.DataFrame) -> Rows:
    return Rows(cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1))
