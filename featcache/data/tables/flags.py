"""Tables with a column of 0 and 1 for each class, as ISIC, Roboflow, CheXpert and CelebA have them."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from featcache.data.tables.headers import column_option, header_key, is_label_like, listed_labels
from featcache.data.tables.name_lists import Names, class_names
from featcache.data.tables.source import Source
from featcache.data.tables.table import COLUMNS, NO_LABELS
from featcache.errors import FeatcacheError, unknown

_BLANK, _NO, _YES, _MINUS_ONE, _OTHER = range(5)
_FLAGS = {
    "": _BLANK,
    **dict.fromkeys(("0", "false", "no", "n"), _NO),
    **dict.fromkeys(("1", "true", "yes", "y", "x"), _YES),
    "-1": _MINUS_ONE,
}
_FEW = 4
"""Up to this many columns of flags may be mere notes, such as `blurry`, while another column holds the classes."""
_NOT_CLASSES = re.compile(
    r"(?:is[ _]?)?(?:sex|gender|fold|kfold|train|training|val|valid|test|language|annotator|group|site|location|index)"
    r"|(?:.*[ _])?id"
)
"""Headers of columns that may hold only 0 and 1, and yet describe the row and not the image."""


def flag_columns(frame: pd.DataFrame) -> list[str]:
    """Return the extra columns that hold 0/1 flags.

    A column with a few other values still counts, so that a typing mistake is reported and does not silently drop a
    class.
    """

    def holds_flags(cells: pd.Series) -> bool:
        counts = np.bincount(_coded(cells), minlength=_OTHER + 1)
        return 4 * counts[_OTHER] <= counts[_NO:_OTHER].sum()

    return [name for name in _extra_columns(frame) if holds_flags(frame[name].head(50)) and holds_flags(frame[name])]


def with_flags_as_labels(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Replace the flag columns of a frame that has no `label` by a `label` column. Without flags, change nothing."""
    names = _requested_columns(frame, source) or _detected_columns(frame, source)
    if not names:
        return frame
    flags = np.stack([_coded(frame[name]) for name in names], axis=1)
    for at in np.flatnonzero((flags == _OTHER).any(axis=0)).tolist():
        cause = "is not a flag; write 0 or 1, or list only the columns of classes with --column label=A,B"
        source.refuse(frame[names[at]], flags[:, at] == _OTHER, cause)
    unknown_rows = (flags == _BLANK).all(axis=1)
    has_blanks = (flags[~unknown_rows] == _BLANK).any()
    if has_blanks:  # a blank stands for no, so a row of blanks is a row of zeros
        unknown_rows[:] = False
    yes, uncertain = flags == _YES, (flags == _MINUS_ONE) & (has_blanks or (flags == _NO).any())
    if source.uncertain == "positive":
        yes |= uncertain
    elif source.uncertain == "unlabelled":
        unknown_rows |= uncertain.any(axis=1)
    elif source.uncertain is None and uncertain.any():
        at = uncertain.any(axis=0).argmax()
        fix = "pass --uncertain positive or --uncertain negative, or --uncertain unlabelled to leave such rows out"
        source.refuse(frame[names[at]], uncertain[:, at], f"marks a label as uncertain; {fix}")
    for at, name in enumerate(names):
        if header_key(name) in ("unlabeled", "unlabelled"):  # Roboflow's column for images without annotations
            unknown_rows |= yes[:, at]
    rows, codes = np.nonzero(yes)
    labels = Names(rows, codes, list(class_names(dict(enumerate(names))).values())).joined(frame.index)
    source.progress.note(
        f"Taking the labels from {len(names):,} columns of flags, `{names[0]}` to `{names[-1]}`, in {source.name}; "
        "--column label=A,B chooses among them, and --column label=none reads no labels."
    )
    return frame.drop(columns=names).assign(label=labels.mask(labels == "", NO_LABELS).mask(unknown_rows, ""))


def _requested_columns(frame: pd.DataFrame, source: Source) -> list[str]:
    headers = {header_key(name): name for name in frame.columns}
    for key in listed_labels(source):
        if key not in headers:
            raise unknown(f"column in {source.name} called", key, frame.columns)
    return [headers[key] for key in dict.fromkeys(listed_labels(source))]


def _detected_columns(frame: pd.DataFrame, source: Source) -> list[str]:
    """Return the flag columns if there are two or more, and no column such as `species` seems to hold the labels."""
    flags = flag_columns(frame)
    if any(is_label_like(name) for name in frame.columns if name not in flags):
        return []
    used = [name for name in flags if (frame[name] != "").any()]
    if len(used) < 2 or not any(_YES in _coded(frame[name]) for name in used):
        return []
    for name in _extra_columns(frame) if len(used) <= _FEW else ():
        if name not in flags and 1 < frame[name].nunique() <= len(frame) / 2 and frame[name].max()[:1].isalpha():
            options = " or ".join(column_option("label", choice) for choice in (name, ",".join(used), "none"))
            raise FeatcacheError(
                f"{source.name} has no `label`; the labels may be in `{name}` or in the flags, so pass {options}."
            )
    return used


def _extra_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame.columns if name not in COLUMNS and not _NOT_CLASSES.fullmatch(header_key(name))]


def _coded(cells: pd.Series) -> np.ndarray:
    """Classify each cell as `_BLANK`, `_NO`, `_YES`, `_MINUS_ONE` or `_OTHER`."""
    codes, values = pd.factorize(cells)
    if len(values) > 50:
        return np.where(cells == "", _BLANK, _OTHER)
    return np.array([_code(value) for value in values], np.int8)[codes]


def _code(cell: str) -> int:
    with suppress(ValueError):
        cell = f"{float(cell.replace(',', '.').replace('−', '-')):g}"
    return _FLAGS.get(cell.lower(), _OTHER)
