"""Sources that are tables already: CSV, workbooks and data frames. One image is a table of one row."""

from functools import partial

import pandas as pd

from featcache.data.tables import sheets
from featcache.data.tables.cells import as_strings
from featcache.data.tables.headers import image_rank
from featcache.data.tables.source import Rows, Source
from featcache.errors import FeatcacheError


def delimited(source: Source) -> Rows:
    return Rows(sheets.read_delimited(source.text, source.name, partial(image_rank, renames=source.renames)))


def workbook(source: Source) -> Rows:
    return Rows(sheets.read_workbook(source.path, partial(image_rank, renames=source.renames), source.progress))


def one_image(source: Source) -> Rows:
    return Rows(as_strings(pd.DataFrame({"image": [source.path.name]})))


def frame_rows(frame: pd.DataFrame) -> Rows:
    for name, cells in frame.head(1).items():
        for cell in cells:
            if isinstance(cell, dict) and cell.get("bytes"):
                raise FeatcacheError(
                    f"The data frame holds the images themselves in `{name}`; "
                    "save it with `to_parquet(path, row_group_size=100)`, and give that file."
                )
    indexed = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return Rows(as_strings(frame.reset_index(level=indexed) if indexed else frame))
