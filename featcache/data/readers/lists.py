"""Lists without a header, with a path at the start of each line: ImageNet-LT, Places-LT, CelebA and the like."""

import csv
import re
from collections.abc import Iterator

import pandas as pd

from featcache.data.archives import is_file
from featcache.data.tables.flags import flag_columns
from featcache.data.tables.headers import image_rank
from featcache.data.tables.listing import IMAGE_SUFFIX, split_named
from featcache.data.tables.source import Rows, Source
from featcache.errors import FeatcacheError

_PATH = re.compile(rf"""(?i)"?([^\t"]*?{IMAGE_SUFFIX})(?:#\d+)?"?(?:( *[\t,;]| +)(.*))?""")
"""Matches a path, which may hold spaces, then the delimiter, then the rest. Flickr8k numbers its captions with #."""
_ID = re.compile(r"([^\s,;]*\d[^\s,;]*)(?:( *[\t,;]| +)(.*))?")
_NUMBERS = r"[-+\d.\s]*"
_TOP = 20_000
_PROSE = 5
"""Cells with this many words on average are captions."""


def attribute_list(source: Source) -> Rows | None:
    """CelebA's form: the number of rows, a line of class names, and then each path with a flag for each class."""
    top = source.text[:_TOP].splitlines()
    start = 1 if top and top[0].strip().isdecimal() else 0
    if len(top) < start + 2 or re.search("[\t,;]", top[start]) or _PATH.fullmatch(top[start].strip()):
        return None
    names, first = top[start].split(), _PATH.fullmatch(top[start + 1].strip())
    if not first or (first[2] or ",").strip() or len(names) < 2:
        return None
    if image_rank(names[0], source.renames):  # a header in a table whose cells are separated by spaces
        names = names[1:]
    elif len(names) != len(first[3].split()):
        return None
    lines = _parts(source, _PATH, start + 1)
    values = [rest.split(maxsplit=len(names) - 1) or [""] * len(names) for rest in lines["rest"].tolist()]
    for line, row in zip(lines.index, values, strict=True):
        if len(row) < len(names):
            raise FeatcacheError(
                f"{source.name}, line {line} has {len(row)} values for {len(names)} names; fill it in."
            )
    return Rows(pd.concat([lines["image"], pd.DataFrame(values, lines.index, names, str)], axis=1))


def headerless_list(source: Source) -> Rows | None:
    top = [line for _, line in _lines(source.text[:_TOP])][:100]
    if not top or any(image_rank(cell, source.renames) for line in top for cell in re.split("[\t,;]", line)):
        return None
    numbered = all(re.fullmatch(rf"(?i){n}\s+\S+{IMAGE_SUFFIX}", line) for n, line in enumerate(top[:20], 1))
    if numbered and not is_file((source.root or source.path.parent) / top[0]):
        fix = "give the folder that holds the class folders, or write each line as a path and then its label"
        raise FeatcacheError(f"{source.name} has a line number before each path and no labels, as in CUB; {fix}.")
    if (first := _PATH.fullmatch(top[0])) and not re.search(r"[,;]\S", first[1]):
        pattern = _PATH
    elif source.path.suffix.lower() != ".csv" and all(map(_ID.fullmatch, top)) and "image" not in source.renames:
        pattern = _ID
    else:
        return None
    lines = _parts(source, pattern)
    rests = lines["rest"].tolist()
    if delimiter := next((mark.strip(" ") for mark in lines["delimiter"] if mark), ""):
        values = [next(csv.reader([rest], delimiter=delimiter, skipinitialspace=True), []) for rest in rests]
    else:
        values = [rest.split() for rest in rests]
        # Spaces separate columns only if all lines have as many values, and those after the first are numbers.
        if len(set(map(len, values)) - {0}) != 1 or not lines["rest"].str.fullmatch(rf"\S*(?:\s{_NUMBERS})?").all():
            values = [[rest] for rest in rests]
    cells = pd.DataFrame(values, lines.index, dtype=object).fillna("").astype(str).apply(lambda c: c.str.strip())
    cells = _named(cells.set_axis([f"column{at + 2}" for at in range(cells.shape[1])], axis=1), source)
    return Rows(pd.concat([lines["image"], cells], axis=1))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines that are neither empty nor comments."""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if (line := line.strip()).strip(",;") and not line.startswith("# "):
            yield number, line


def _parts(source: Source, pattern: re.Pattern[str], skip: int = 0) -> pd.DataFrame:
    """Split each line into `image`, the `delimiter` after it and the `rest`. The index has the line numbers."""
    rows = {}
    for number, line in _lines(source.text):
        if number > skip:
            if not (found := pattern.fullmatch(line)):
                cause = "does not start with an image's path, as the other lines do"
                raise FeatcacheError(f"{source.name}, line {number} {cause}; correct it, or delete it.")
            rows[number] = found.groups("")
    return pd.DataFrame(list(rows.values()), list(rows), ["image", "delimiter", "rest"], str)


def _named(cells: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Name the columns that follow the paths. If several of them could be the label, the user must choose."""
    cells = cells.loc[:, (cells != "").any()]
    for name in cells.columns:
        values = [value for value in cells[name].unique() if value]
        is_prose = cells[name].head(1000).str.count(" ").mean() + 1 >= _PROSE and len(values) > len(cells) / 2
        if "split" not in cells and len(values) < 9 and all(map(split_named, values)) and cells.shape[1] > 1:
            cells = cells.rename(columns={name: "split"})
        elif "text" not in cells and is_prose:
            cells = cells.rename(columns={name: "text"})
    rest = [name for name in cells.columns if name not in ("split", "text")]
    if not rest or any(name in source.renames.values() for name in rest):
        return cells
    if len(rest) > 1 and flag_columns(cells) == rest:
        return cells.rename(columns={name: str(at) for at, name in enumerate(rest)})
    numeric = [cells[name].str.fullmatch(_NUMBERS).all() for name in rest]
    is_plain = len(rest) == 1 or (all(numeric[1:]) and not numeric[0])  # Tiny ImageNet has a name and then a box
    if not is_plain and not source.declines_labels:
        raise FeatcacheError(
            f"{source.name} has no header, and {len(rest)} values after each path; say which is the label, as in "
            f"--column label={rest[0]} for {cells[rest[0]].iloc[0][:40]!r}, or add a header."
        )
    return cells.rename(columns={rest[0]: "label"})
