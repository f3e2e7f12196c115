"""Tables with a column of 0 and 1 for each class, as ISIC, Roboflow, CheXpert and CelebA have them."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from featcache.data.tables.headers import column_option, is_label_like, listed_labels
from featcache.data.tables.name_lists import Names, class_names
from featcache.data.tables.sheets import header_key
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
"""Up to this many columns of flags may be notes, such as `blurry`, beside a column of classes."""
_NOT_CLASSES = re.compile(
    r"(?:is[ _]?)?(?:sex|gender|fold|kfold|train|training|val|valid|test|language|annotator|group|site|location|index)"
    r"|(?:.*[ _])?id"
)
"""Headers of columns that may hold only 0 and 1, and yet describe the row and not the image."""


def flag_columns(frame: pd.DataFrame) -> list[str]:
    """The user's other columns that hold flags. A few other cells are slips, which must not cost a class unseen."""

    def holds_flags(cells: pd.Series) -> bool:
        counts = np.bincount(_coded(cells), minlength=_OTHER + 1)
        return 4 * counts[_OTHER] <= counts[_NO:_OTHER].sum()

    return [name for name in _others(frame) if holds_flags(frame[name].head(50)) and holds_flags(frame[name])]


def with_flags_as_labels(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """`frame`, which has no `label`, with one in place of its class columns. Without such columns it stays as it is."""
    names = _chosen(frame, source) or _found(frame, source)
    if not names:
        return frame
    flags = np.stack([_coded(frame[name]) for name in names], axis=1)
    for at in np.flatnonzero((flags == _OTHER).any(axis=0)).tolist():
        cause = "is not a flag; write 0 or 1, or list only the columns of classes with --column label=A,B"
        source.refuse(frame[names[at]], pd.Series(flags[:, at] == _OTHER, frame.index), cause)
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
        source.refuse(
            frame[names[at]],
            pd.Series(uncertain[:, at], frame.index),
            "marks a label as uncertain; say what that counts as with --uncertain positive or --uncertain negative, "
            "or leave such rows out of training and scores with --uncertain unlabelled",
        )
    for at, name in enumerate(names):
        if header_key(name) in ("unlabeled", "unlabelled"):  # Roboflow's
            unknown_rows |= yes[:, at]
    rows, codes = np.nonzero(yes)
    labels = Names(rows, codes, list(class_names(dict(enumerate(names))).values())).joined(frame.index)
    source.progress.note(
        f"Taking the labels from {len(names):,} columns of flags, `{names[0]}` to `{names[-1]}`, in {source.name}; "
        "--column label=A,B chooses among them, and --column label=none declines this."
    )
    return frame.drop(columns=names).assign(label=labels.mask(labels == "", NO_LABELS).mask(unknown_rows, ""))


def _chosen(frame: pd.DataFrame, source: Source) -> list[str]:
    headers = {header_key(name): name for name in frame.columns}
    for key in listed_labels(source):
        if key not in headers:
            raise unknown(f"column in {source.name} called", key, frame.columns)
    return [headers[key] for key in dict.fromkeys(listed_labels(source))]


def _found(frame: pd.DataFrame, source: Source) -> list[str]:
    """Two or more columns of flags, unless a column such as `species` has a claim to be the labels too."""
    flags = flag_columns(frame)
    if any(is_label_like(name) for name in frame.columns if name not in flags):
        return []
    used = [name for name in flags if (frame[name] != "").any()]
    if len(used) < 2 or not any(_YES in _coded(frame[name]) for name in used):
        return []
    for name in _others(frame) if len(used) <= _FEW else ():
        if name not in flags and 1 < frame[name].nunique() <= len(frame) / 2 and frame[name].max()[:1].isalpha():
            options = " or ".join(column_option("label", choice) for choice in (name, ",".join(used), "none"))
            raise FeatcacheError(
                f"{source.name} has no `label`, and `{name}` or its flags may be that; pass {options}."
            )
    return used


def _others(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame.columns if name not in COLUMNS and not _NOT_CLASSES.fullmatch(header_key(name))]


def _coded(cells: pd.Series) -> np.ndarray:
    codes, values = pd.factorize(cells)
    if len(values) > 50:
        return np.where(cells == "", _BLANK, _OTHER)
    return np.array([_code(value) for value in values], np.int8)[codes]


def _code(cell: str) -> int:
    with suppress(ValueError):
        cell = f"{float(cell.replace(',', '.').replace('−', '-')):g}"
    return _FLAGS.get(cell.lower(), _OTHER)
