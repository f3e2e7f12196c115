"""Reading the small table that gives names or descriptions to classes that are codes.

The column of codes is known by its cells, which are labels of the data, so it may have any header or none.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from featcache.data import readers
from featcache.data.readers.json_records import top_object
from featcache.data.readers.lists import headerless_list
from featcache.data.tables.cells import as_strings, first_few
from featcache.data.tables.headers import header_key
from featcache.data.tables.name_lists import tidy
from featcache.data.tables.source import Source
from featcache.errors import FeatcacheError
from featcache.progress import Progress

_CODES = ("label", "code", "class", "id")
"""The headers by which the table is found below a title, or among a workbook's sheets."""
_NAMES = (r"(?:(?:class|label)[\W_]?)?names?", r"(?:(?:class|label)[\W_]?)?descriptions?")
_FORM = "give it the columns `label`, with the codes, and `name` or `description`"


def read_class_names(given: Any, classes: Collection[str], encoding: str | None, progress: Progress) -> dict[str, str]:
    """The text for each code, from a file, a data frame or a mapping. Some of the codes must be among `classes`."""
    name = str(given) if isinstance(given, str | PathLike) else "The table of class names"
    if isinstance(given, str | PathLike):
        cells = _file_cells(Source(Path(given).expanduser(), name, encoding=encoding, progress=progress))
    elif isinstance(given, Mapping | pd.Series):
        cells = _mapping_cells(given)
    elif isinstance(given, pd.DataFrame):
        cells = as_strings(given.reset_index(drop=not any(given.index.names)))
    else:
        raise FeatcacheError(
            f"A {type(given).__name__} does not say which class has which name; give a dict or a file."
        )
    headers = [tidy(str(header)) for header in cells.columns]
    cells = cells.set_axis(range(len(headers)), axis=1).map(tidy)
    code = _code_column(cells, headers, classes, name)
    if headers[code] in classes:  # there is no header
        cells, headers = pd.concat([pd.DataFrame([headers], [1]), cells]), [""] * len(headers)
    columns, names = _name_columns(cells, headers, code, name), dict[str, str]()
    for row, label, *parts in cells[[code, *columns]].itertuples():
        if label and (text := ", ".join(filter(None, parts))) and names.setdefault(label, text) != text:
            raise FeatcacheError(f"{name}, row {row} gives the class {label!r} a second name; keep one row for it.")
    if not any(label in names for label in classes):
        raise FeatcacheError(f"{name} has only empty names for the classes of this data; fill them in.")
    return names


def _file_cells(source: Source) -> pd.DataFrame:
    suffix = source.path.suffix.lower()
    if suffix not in readers.TABLE_SUFFIXES or not source.path.is_file():
        raise FeatcacheError(f"{source.name} is not a table file; give --class-names a .csv, .xlsx or .json file.")
    try:
        if suffix == ".txt" and "\t" not in source.text:  # as ImageNet's "n01440764 tench, Tinca tinca"
            with suppress(FeatcacheError):
                if rows := headerless_list(source):
                    return rows.cells
        # The readers find a table by the header of its image column, so the column of codes stands in for that.
        sources = [replace(source, renames={"image": header}) for header in _CODES]
        cells = readers.read_file(next(filter(_has_header, sources), sources[0])).cells
        is_mapping = suffix == ".json" and len(cells) == 1 and list(cells.columns) == list(top_object(source))
        return _mapping_cells(top_object(source)) if is_mapping else cells
    except OSError as error:
        raise FeatcacheError(f"{source.name} cannot be read ({error.strerror}); check its permissions.") from error


def _has_header(source: Source) -> bool:
    with suppress(FeatcacheError):
        return source.renames["image"] in map(header_key, readers.read_file(replace(source, progress=Progress())).cells)
    return False


def _mapping_cells(names: Mapping[Any, Any] | pd.Series) -> pd.DataFrame:
    """A value may be a list, as in ImageNet's {"0": ["n01440764", "tench"]}."""
    rows = [[code, *(value if isinstance(value, list) else [value])] for code, value in names.items()]
    cells = as_strings(pd.DataFrame(rows, dtype=object))
    return cells.set_axis([""] * cells.shape[1], axis=1)


def _code_column(cells: pd.DataFrame, headers: list[str], classes: Collection[str], name: str) -> int:
    found = [len({header, *cells[at]}.intersection(classes)) for at, header in enumerate(headers)]
    if not any(found):
        raise FeatcacheError(
            f"{name} has none of the classes of this data, such as {first_few(list(classes), 3)}; {_FORM}."
        )
    best = [at for at, count in enumerate(found) if count == max(found)]
    best = [at for at in best if header_key(headers[at]) == "label"] or best
    if not all(cells[at].equals(cells[best[0]]) for at in best):
        raise FeatcacheError(f"{name} has several columns that could hold the codes; call the right one `label`.")
    return best[0]


def _name_columns(cells: pd.DataFrame, headers: list[str], code: int, name: str) -> list[int]:
    """The columns of names and of descriptions, or else the only other column that has letters."""
    others = [at for at in range(len(headers)) if at != code]
    named = [[at for at in others if re.fullmatch(pattern, header_key(headers[at]))] for pattern in _NAMES]
    if not any(named):
        named = [[at for at in others if any(map(str.isalpha, "".join(cells[at])))]]
    if not any(named) or any(len(found) > 1 for found in named):
        cause = "several columns that could hold the names" if any(named) else "no column of names"
        raise FeatcacheError(f"{name} has {cause}; {_FORM}.")
    return [at for found in named for at in found]
