"""Readers for tables in JSON: a list of records, or an object whose keys are splits, images or columns."""

from typing import Any

import pandas as pd

from featcache.data.tables.cells import as_strings
from featcache.data.tables.headers import image_rank
from featcache.data.tables.listing import is_image, split_named
from featcache.data.tables.name_lists import class_names
from featcache.data.tables.source import Rows, Source
from featcache.errors import FeatcacheError


def is_records(value: Any) -> bool:
    """Whether a JSON value is a list of one or more objects."""
    return isinstance(value, list) and bool(value) and all(isinstance(record, dict) for record in value)


def top_object(source: Source) -> dict[str, Any]:
    """Return the file's JSON value if it is an object, and otherwise an empty dict."""
    return source.document if isinstance(source.document, dict) else {}


def cells_of(records: list[dict[str, Any]]) -> pd.DataFrame:
    return as_strings(pd.DataFrame(records, dtype=object))


def records(source: Source) -> Rows:
    """JSON Lines, a list, or an object with one list of records in it, such as {"data": [...]}."""
    found = source.document
    if isinstance(found, dict):
        lists = [key for key, value in found.items() if is_records(value)]
        is_a_row = any(image_rank(key, source.renames) > 1 and isinstance(value, str) for key, value in found.items())
        if len(lists) > 1 and not is_a_row:
            raise FeatcacheError(
                f"{source.name} holds the lists {lists[0]!r} and {lists[1]!r} in a form that is not known; "
                'write one list of records such as {"image": ..., "label": ...}.'
            )
        found = found[lists[0]] if lists and not is_a_row else [found]
    found = found if isinstance(found, list) else [found]
    return Rows(cells_of([_record(entry, number, source) for number, entry in enumerate(found, 1)]))


def by_split(source: Source) -> Rows | None:
    """{"train": [...], "test": [...]}. In CoOp's files each entry is [path, class number, class name]."""
    parts = top_object(source)
    if not parts or not all(split_named(name) and isinstance(part, list) for name, part in parts.items()):
        return None
    entries = [(split, entry) for split, part in parts.items() for entry in part]
    found = [_record(entry, number, source) | {"split": split} for number, (split, entry) in enumerate(entries, 1)]
    if numbered := all(isinstance(entry, list) and len(entry) == 3 for _, entry in entries):
        names = class_names({str(entry[1]): str(entry[2]) for _, entry in entries})
        found = [row | {"label": names[str(entry[1])]} for row, (_, entry) in zip(found, entries, strict=True)]
    return Rows(cells_of(found), named_classes=numbered)


def by_image(source: Source) -> Rows | None:
    """Read {"a.jpg": "cat"}, or {"a.jpg": {"label": "cat", ...}} with a whole record for each image."""
    found = top_object(source)
    if not found or not all(map(is_image, found)):
        return None
    return Rows(cells_of([(v if isinstance(v, dict) else {"label": v}) | {"image": k} for k, v in found.items()]))


def by_column(source: Source) -> Rows | None:
    """Read {"image": [...], "label": [...]}. A column may also be an object, as pandas writes it by default."""
    columns = top_object(source)
    if not all(isinstance(column, list | dict) for column in columns.values()):
        return None
    values = {name: list(column.values()) if isinstance(column, dict) else column for name, column in columns.items()}
    named = any(image_rank(name, source.renames) and not is_records(column) for name, column in values.items())
    if not named or len(set(map(len, values.values()))) != 1:
        return None
    return Rows(as_strings(pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in columns.items()})))


def _record(entry: Any, number: int, source: Source) -> dict[str, Any]:
    if isinstance(entry, dict):
        return entry
    row = entry if isinstance(entry, list) else [entry]
    if len(row) not in (1, 2, 3) or not isinstance(row[0], str) or not is_image(row[0]):
        raise FeatcacheError(f'{source.name}, row {number} is not a JSON object; write it as {{"image": ...}}.')
    return {"image": row[0], "label": row[-1]} if row[1:] else {"image": row[0]}
