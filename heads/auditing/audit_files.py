"""Where an audit's table and page go. An existing table is never replaced, since someone may have edited it."""

import itertools
import os
from pathlib import Path

import pandas as pd

from featcache.data.tables.table_files import table_suffix, write_table
from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.store import Cache

from ..reports.pages import refuse_others_file, write_page
from .audit_page import SIGNATURE

_FORMULA = r"\s*(?:[=@]|[-+](?![\d.]*$))"
"""The start of a cell that a spreadsheet program would compute."""


def unused_name() -> Path:
    """A workbook, since the table is meant to be edited, and a spreadsheet program alters the text of a CSV file."""
    numbered = (Path(f"audit-{number}.xlsx") for number in itertools.count(1))
    return next(path for path in numbered if not any(map(os.path.lexists, (path, page_beside(path)))))


def page_beside(path: Path) -> Path:
    return path.with_suffix(".html")


def check_output(path: Path, cache: Cache) -> None:
    table_suffix(path)
    if path.resolve().is_relative_to(cache.path.resolve()):
        raise FeatcacheError(f"{path} is inside the cache, which an audit leaves as it is; give --out another folder.")
    if os.path.lexists(path):
        raise FeatcacheError(f"{path} exists and may hold your edits; delete it, or give --out another name.")
    refuse_others_file(page_beside(path), SIGNATURE)


def write_audit(path: Path, table: pd.DataFrame, page: str, cache: Cache, progress: Progress) -> None:
    check_output(path, cache)  # again, as a file may have appeared during the fits
    write_table(table, path)
    write_page(page_beside(path), page)
    if table_suffix(path) in (".csv", ".tsv"):
        texts = pd.concat([table.columns.to_series(), *(table[name] for name in table.select_dtypes(exclude="number"))])
        if len(formulas := texts[texts.str.match(_FORMULA)]):
            progress.warn(
                f"A spreadsheet program would take {formulas.iloc[0][:40]!r} in {path} for a formula; "
                "to edit the table in one, end --out in .xlsx."
            )
