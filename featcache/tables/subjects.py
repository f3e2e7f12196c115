"""Columns that name the subject of an image, such as a patient or an animal. A subject's rows form one group."""

import re

import pandas as pd

from featcache.errors import unknown
from featcache.progress import Progress
from featcache.tables.sheets import header_key
from featcache.tables.table import COLUMNS

DECLINED = "none"
"""As the value of `--column group=`, it says that no column names a group."""
FEWEST_SUBJECTS = 3
"""A column that is only called `patient` or `group`, and has fewer values, holds something like yes and no."""

_SUBJECTS = "group|patient|lesion|individual|subject|participant|donor|specimen"
_SUBJECTS_IF_NUMBERED = (
    "animal|person|case|study|exam|slide|scan|series|video|clip|sequence|seq|burst|encounter|observation|mouse|plant"
)
_PLAIN = re.compile(rf"({_SUBJECTS})(name)?")
_NUMBERED = re.compile(rf"({_SUBJECTS}|{_SUBJECTS_IF_NUMBERED})(instance)?(id|uid|uuid|no|nr|num|number|code|key)")
_UNKNOWN = ["", "?", "-", "-1", "na", "n/a", "nan", "none", "null", "unknown", "unidentified", "missing"]


def stated_group(frame: pd.DataFrame, name: str | None) -> str | None:
    """The column that `--column group=NAME` means, as `frame` spells it; `DECLINED`; or None if none was given."""
    if name is None:
        return None
    columns = {header_key(column): str(column) for column in frame.columns}
    if header_key(name) not in (*columns, DECLINED):
        raise unknown("column to group by called", name, [*columns.values(), DECLINED])
    return columns.get(header_key(name), DECLINED)


def subject_columns(frame: pd.DataFrame, stated: str | None, progress: Progress | None = None) -> list[str]:
    """The `stated` column, or else those that plainly name a subject. `progress` hears the reasons."""
    if stated is not None:
        return [stated] if stated in frame else []
    found = []
    for column in map(str, frame.columns.difference(list(COLUMNS), sort=False)):
        letters = re.sub(r"[\W_]", "", column.casefold().replace("#", "no"))
        if not (numbered := bool(_NUMBERED.fullmatch(letters))) and not _PLAIN.fullmatch(letters):
            continue
        if doubt := _doubt(frame, column, numbered):
            reason = f"The column `{column}` is not taken as a group, as {doubt}; --column group={column} takes it."
        else:
            found.append(column)
            reason = (
                f"Rows with the same `{column}` are kept together as one group, as that column names a subject; "
                f"--column group={DECLINED} declines this."
            )
        if progress:
            progress.note(reason)
    return found


def subjects(cells: pd.Series) -> pd.Series:
    """Each row's subject, in one spelling. It is "" where the cell says that the subject is unknown."""
    folded = cells.str.lower()
    return folded.mask(folded.isin(_UNKNOWN), "")


def _doubt(frame: pd.DataFrame, column: str, numbered: bool) -> str | None:
    rows = pd.DataFrame({"subject": subjects(frame[column]), "label": frame["label"]})
    rows = rows[rows["subject"] != ""]
    if (count := rows["subject"].nunique()) < (2 if numbered else FEWEST_SUBJECTS):
        return f"it has only {count} different {'value' if count == 1 else 'values'}"
    pairs = rows[rows["label"] != ""].drop_duplicates()
    if len(pairs) and pairs["label"].is_unique:
        return "each class has just one of its values, so no class could be both learned and tested"
    return None
