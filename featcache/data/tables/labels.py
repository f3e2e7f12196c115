"""Converts the many ways of writing a `label` cell into class names joined by "|"."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from featcache.data.tables.headers import header_key
from featcache.data.tables.name_lists import STOP_WORDS, translated
from featcache.data.tables.source import Source
from featcache.data.tables.table import NO_LABELS

JSON_OBJECT = r"""^\[? *\{ *["'][^"']*["'] *:"""

_MINUS_ONE = ("-1", "-1.0", "−1")
_PLACEHOLDERS = (*_MINUS_ONE, "?", "-", "unknown", "unlabeled", "unlabelled", "no_label")
_WITHIN_NAMES = STOP_WORDS | {"&", "-", "/"}
_NUMBER = r"^[$€£]?([-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?) ?(?:[%°]|[kmc]?[gml])?$"
_BOX = {"xmin", "x_min", "bbox", "x1", "x_center"}
_MEASURES = re.compile(
    r"(?:.*[\W_])?(?:(?:bone)?age|price|weight|height|length|mass|area|count|score|temperature|angle|yield|bmi)"
    r"(?:[\W_].*)?"
)


def classes_in(answer: Any) -> Iterator[str]:
    """The classes in one of Label Studio's answers: choices, a taxonomy's leaves or the labels of regions."""
    for value in answer if isinstance(answer, list) else [answer]:
        if isinstance(value, str):
            yield value
        for key, names in value.items() if isinstance(value, dict) else ():
            if (key in ("choices", "taxonomy") or key.endswith("labels")) and isinstance(names, list):
                yield from (str(name[-1] if isinstance(name, list) and name else name) for name in names)


def without_json(cells: pd.Series, source: Source) -> pd.Series:
    """Unpack the JSON objects in which Label Studio writes several choices, and refuse any other JSON object."""

    def unpacked(cell: str) -> str:
        try:
            return "|".join(dict.fromkeys(classes_in(json.loads(cell))))
        except ValueError:
            return ""

    objects = cells.str.contains(JSON_OBJECT)
    if not objects.any():
        return cells
    names = translated(cells[objects], unpacked)
    source.refuse(cells[objects], names == "", "is JSON that lists no classes; write the classes' names, joined by |")
    return cells.mask(objects, names)


def without_placeholders(cells: pd.Series, splits: pd.Series, source: Source) -> pd.Series:
    """Empty the cells that hold a placeholder for a withheld label, such as -1 or "?"."""
    values = cells.unique().tolist()
    for value in [value for value in values if value.lower() in _PLACEHOLDERS]:
        marked, others = cells == value, {other.removesuffix(".0") for other in values if other not in (value, "")}
        parts, is_number = set(splits[marked].unique()), value in _MINUS_ONE
        fills_its_splits = parts <= {"val", "test"} and cells[splits.isin(parts)].isin([value, ""]).all()
        among_names = not any(other.lstrip("-+−")[:1].isdecimal() for other in others)
        if fills_its_splits or (is_number and (among_names or source.uncertain == "unlabelled")):
            source.progress.note(f"{marked.sum():,} rows of {source.name} are unlabelled, as {value!r} is no class.")
            cells = cells.mask(marked, "")
        elif is_number and source.uncertain and others <= {"0", "1"}:  # one of CheXpert's columns
            cells = cells.mask(marked, f"{source.uncertain == 'positive':d}{value[2:]}")
        elif is_number and source.task is None and {"0", "1"} <= others and "-2" not in others:
            fix = "pass --task single if it is a class, or --uncertain unlabelled if not"
            source.refuse(cells, marked & ("2" in others or "" in values), f"may be a class or a missing label; {fix}")
    return cells


def refuse_measurements(cells: pd.Series, source: Source) -> None:
    """Refuse labels that look like a regression target, because each different number would become a class."""
    counts = cells[cells != ""].value_counts()
    numbers = counts.index.to_series().str.extract(_NUMBER, expand=False).dropna().str.replace(",", ".").astype(float)
    if (found := len(numbers)) < max(4, 0.9 * len(counts)):  # a few may be words, such as "NA"
        return
    if (numbers % 1 != 0).sum() > 2:
        measured = found > 20 or 2 * found > counts.sum()
    else:  # whole numbers are class ids, unless they are scattered and seldom repeat, or the header names a measure
        scattered = found > 20 and 6 * (counts == 1).sum() > counts.sum() and numbers.max() - numbers.min() > 2 * found
        measured = scattered or (found > 10 and bool(_MEASURES.fullmatch(header_key(source.renames.get("label")))))
    source.refuse(
        cells,
        (cells != "") & measured,
        f"is one of {found:,} different numbers, which seem to be measurements, and featcache does not do "
        "regression; sort them into a few named classes, or pass --task single if each number is a class",
    )


def split_at_spaces(cells: pd.Series, source: Source) -> pd.Series:
    """Split cells such as "haze primary water" into several labels, if the column clearly consists of combinations.

    This is not called if the task is known to be single-label. If it is known to be multi-label, less evidence is
    needed.
    """
    values = pd.Series(cells.unique())
    if not values.str.contains(" ", regex=False).any() or values.str.contains(r"[|,;]|^\[.+\]$").any():
        return cells
    words = [tuple(value.split()) for value in values.tolist() if value not in ("", NO_LABELS)]
    share, conclusive = _combinations(words)
    if share < (0.2 if source.task else 0.4):
        return cells
    if not conclusive and source.task is None:
        cause = "may be one class or several labels; pass --task single for the first, or --task multi for the second"
        source.refuse(cells, cells.str.contains(" ", regex=False), cause)
    source.progress.note(f"Splitting the labels of {source.name} at spaces; --task single keeps each as one class.")
    return cells.str.replace(r"\s+", "|", regex=True)


def _combinations(cells: list[tuple[str, ...]]) -> tuple[float, bool]:
    """Return the fraction of multi-word cells that look like combinations of labels, and whether that is conclusive.

    A cell looks like a combination if all its words also occur as labels on their own, if it is another cell with one
    more word, or if it has a word that comes first in one cell and later in another. In class names such as "barn owl",
    each word keeps its position.
    """
    joined, alone = {cell for cell in cells if len(cell) > 1}, {cell[0] for cell in cells if len(cell) == 1}
    words, lengths = {word for cell in joined for word in cell}, len(set(map(len, cells)))
    if all(map(str.isdecimal, words)):
        return bool(joined), lengths > 1
    if any(word.isdecimal() or word.lower() in _WITHIN_NAMES for word in words - alone):
        return 0, False
    moving = {cell[0] for cell in joined} & {word for cell in joined for word in cell[1:]}
    share = sum(
        alone.issuperset(cell)
        or not moving.isdisjoint(cell)
        or any(cell[:at] + cell[at + 1 :] in joined for at in range(len(cell)))
        for cell in joined
    ) / len(joined)
    if alone >= words:
        return share, len(joined) > 2 or bool(moving)
    return share, share >= 0.8 and len(joined) > 4 and (lengths > 4 or 2 * len(words & (moving | alone)) >= len(words))


def merge_boxes(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """If the table has a row for each bounding box, give each image one row with the labels of all its boxes."""
    if not _BOX & set(map(header_key, frame.columns)) or frame["image"].is_unique:
        return frame
    source.progress.note(f"{source.name} has a row for each box, so each image gets the labels of all its boxes.")
    labels = frame.groupby("image")["label"].agg("|".join)
    first = frame.drop_duplicates(["image", "text"])
    return first.assign(label=first["image"].map(labels))


def refuse_absent_labels(frame: pd.DataFrame, source: Source) -> None:
    """Refuse rows with a `Confidence` of 0, by which Open Images says that the row's label does not apply."""
    for name in frame.columns:
        if header_key(name) == "confidence" and "prediction" not in frame:
            values = pd.to_numeric(frame[name], errors="coerce")
            fix = "delete such rows, or rename the column if it means something else"
            absent = (values == 0) & (frame["label"] != "") & (values.max() <= 1)
            source.refuse(frame[name], absent, f"says that the row's label is absent, as in Open Images; {fix}")
