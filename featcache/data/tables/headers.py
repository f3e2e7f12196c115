"""Matches the user's column headers to the standard columns: `image`, `label`, `words`, `text` and `split`."""

import re
from collections.abc import Mapping

import pandas as pd

from featcache.data.tables.listing import IMAGE_SUFFIX, is_image
from featcache.data.tables.name_lists import tidy
from featcache.data.tables.source import Source
from featcache.data.tables.table import COLUMNS
from featcache.errors import FeatcacheError

_PATHS = r"(?:(?:image|img|picture|photo)(?:file|path|filename|filepath|url)?|file(?:name|path)?|path)"
_IDS = (r"(?:image|img|picture|photo|file)(?:name|id|index)", r"id(?:code)?")
_LABEL = re.compile(
    r"(?:^|.*[\W_])(?:label|class(?:es|ification)?|categor(?:y|ies)|target|species|breed|diagnosis|dx|disease|finding"
    r"|choice|tag|taxon|folder)s?(?:[\W_]?(?:name|id|index|idx)s?)?"
)
_NEAR_MISSES = {
    **dict.fromkeys(("tags", "keywords"), "words"),
    **dict.fromkeys(("caption", "captions"), "text"),
    **dict.fromkeys(("set", "subset", "partition", "phase"), "split"),
}
_FORMATS_LABELS = ("subtask1_label", "choice")
"""What MUSTI and Label Studio call the label."""


def header_key(name: object) -> str:
    """Normalise a header for comparison: fold its case, and remove quotes, a comment mark and stray spaces."""
    return " ".join(str(name).strip("\ufeff\"'# \t").split()).casefold()


def header_keys(column: str, renames: Mapping[str, str]) -> list[str]:
    """Return the normalised headers that can stand for a standard column, best first."""
    if column in renames:
        return [header_key(renames[column])]
    return [column, column.removesuffix("s"), column + "s", *(_FORMATS_LABELS if column == "label" else ())]


def image_rank(header: object, renames: Mapping[str, str]) -> int:
    """Rank how likely a header is to name the image column.

    The rank is 4 for `image`, 3 for headers like `file_name`, 2 for `image_id`, 1 for `id`, and 0 for any other.
    """
    key = header_key(header)
    if key in header_keys("image", renames):
        return 4
    letters = "" if "image" in renames else re.sub(r"[\W_]", "", key)
    return next((3 - at for at, pattern in enumerate((_PATHS, *_IDS)) if re.fullmatch(pattern, letters)), 0)


def is_label_like(header: str) -> bool:
    """Whether a header such as `species` or `category_id` is a usual name for the labels."""
    return bool(_LABEL.fullmatch(header_key(header)))


def image_candidates(cells: pd.DataFrame, renames: Mapping[str, str]) -> list[int]:
    """Return the positions of the columns that most likely name the images, judged by their headers and cells."""
    ranks = [image_rank(name, renames) for name in cells.columns]
    if 4 not in ranks and "image" not in renames:
        for at, (name, top) in enumerate(cells.head(100).items()):
            if tidy(str(name)) and 2 * top.str.contains(rf"(?i){IMAGE_SUFFIX}\s*$").sum() > (top != "").sum():
                ranks[at] += 10
    best = max(ranks, default=0)
    return [at for at, rank in enumerate(ranks) if rank == best > 0]


def image_column(cells: pd.DataFrame, source: Source) -> int:
    """The position of the column that names the images."""
    names = [tidy(name) for name in cells.columns]
    if not any(names):
        raise FeatcacheError(f"{source.name} is empty; give it a column `image` and a row for each image.")
    found = image_candidates(cells, source.renames)
    if len(found) == 1 and is_image(names[found[0]]):
        raise FeatcacheError(
            f"{source.name} has the image {names[found[0]]!r} where its header should be; "
            "add a row of headers such as `image` and `label` above it."
        )
    if not found:
        raise _missing_column("image", names, source)
    if len(found) > 1 and header_key(names[found[0]]) == header_key(names[found[1]]):
        raise _repeated_column(names, found, source)
    if len(found) > 1 and image_rank(names[found[0]], source.renames) < 4:
        raise FeatcacheError(
            f"{source.name} has both {names[found[0]]!r} and {names[found[1]]!r}, which seem to name images; "
            f"choose one, as in {column_option('image', names[found[0]])}."
        )
    return min(found, key=lambda at: len(names[at]))


def column_option(ours: str, theirs: str) -> str:
    """Return the `--column` option as it must be typed in a shell."""
    return f"--column {ours}={theirs}" if re.fullmatch(r"[\w./,-]+", theirs) else f'--column "{ours}={theirs}"'


def with_our_headers(cells: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Give the standard columns their standard names, and drop the columns that have no header.

    No column becomes `label` here after `--column label=none`, or after `--column label=A,B`, which `flags.py` handles.
    """
    names, renames = [tidy(name) for name in cells.columns], source.renames
    keys = [header_key(name) for name in names]
    ours = {"image": image_column(cells, source)}  # a column's final name to its position
    if image_rank(names[ours["image"]], renames) < 4:
        source.progress.note(
            f"Taking `{names[ours['image']]}` as the images, as {source.name} has no `image`; "
            "--column image=NAME takes another column."
        )
    for column in [name for name in dict.fromkeys([*renames, *COLUMNS, "language"]) if name != "image"]:
        matches = [[at for at, key in enumerate(keys) if key == wanted] for wanted in header_keys(column, renames)]
        found = next(filter(None, matches), [])
        if len(found) > 1:
            raise _repeated_column(names, found, source)
        if found and (column in renames or found[0] not in ours.values()):
            ours[column] = found[0]
        elif column in renames and not (column == "label" and (source.declines_labels or listed_labels(source))):
            raise _missing_column(column, names, source)
    for at in [at for at, name in enumerate(names) if name and at not in ours.values()]:
        column = _NEAR_MISSES.get(keys[at], "")
        if column and column not in ours and ("label" in ours or not is_label_like(keys[at])):
            source.progress.warn(f"{source.name} has no `{column}`; for one, pass {column_option(column, names[at])}.")
        name = names[at]
        while name in ours or name in COLUMNS:  # a repeated header, or one that --column displaced
            name += "_"
        ours[name] = at
    return cells.iloc[:, list(ours.values())].set_axis(list(ours), axis=1)


def listed_labels(source: Source) -> list[str]:
    """The headers in `--column label=A,B,C`, which chooses a 0/1 column for each class."""
    listed = re.split(r"[,|]", source.renames.get("label", ""))
    return [header_key(name) for name in listed if name.strip()] if len(listed) > 1 else []


def _missing_column(column: str, names: list[str], source: Source) -> FeatcacheError:
    listed = ", ".join(repr(name[:40]) for name in names[:12] if name)
    return FeatcacheError(
        f"{source.name} has no column {source.renames.get(column, column)!r} (its headers: {listed}); "
        f"add that header, or name yours with --column {column}=NAME."
    )


def _repeated_column(names: list[str], found: list[int], source: Source) -> FeatcacheError:
    return FeatcacheError(f"{source.name} has {len(found)} columns {names[found[0]]!r}; keep one of them.")
