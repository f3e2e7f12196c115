"""Columns that name the subject of an image, such as a patient or an animal. A subject's rows form one group."""

import re

import numpy as np
import pandas as pd

from featcache.data.groups.linking import linked
from featcache.data.tables.headers import header_key
from featcache.data.tables.table import COLUMNS
from featcache.errors import unknown
from featcache.progress import Progress

DECLINED = "none"
"""As the value of `--column group=`, it says that no column names a group."""
FEWEST_SUBJECTS = 3
"""A column called just `patient` or `group` needs this many values. With fewer, it holds something like yes and no."""

_PERSONS = "patient|individual|subject|subj|participant|donor|identity|mrn"
_SUBJECTS = f"{_PERSONS}|group|lesion|specimen"
_OTHERS = (
    "person|case|study|exam|slide|scan|series|video|clip|track|sequence|seq|burst|encounter|observation|"
    "animal|mouse|rat|dog|cow|horse|pig|bird|fish|whale|plant|tree"
)
_PLAIN = re.compile(rf"({_SUBJECTS})( ?name)?|(video|clip|slide) ?name")
_NUMBERED = re.compile(
    rf"\b(({_SUBJECTS}|{_OTHERS}) ?(instance|submitter)? ?(id|idx|identifier|uid|uuid|no|nr|num|number|(bar)?code|key)"
    rf"|id ({_SUBJECTS}|{_OTHERS}))\b"
)
_UNKNOWN = ["", "?", "-", "-1", "na", "n/a", "nan", "none", "null", "unknown", "unidentified", "missing"]


def stated_group(frame: pd.DataFrame, name: str | None) -> str | None:
    """Resolve the NAME of `--column group=NAME` to a column of `frame`, or to `DECLINED`. None stays None."""
    if name is None:
        return None
    columns = {header_key(column): str(column) for column in frame.columns}
    if header_key(name) not in (*columns, DECLINED):
        raise unknown("column to group by called", name, [*columns.values(), DECLINED])
    return columns.get(header_key(name), DECLINED)


def subject_columns(frame: pd.DataFrame, stated: str | None, progress: Progress | None = None) -> list[str]:
    """Return the `stated` column, or else those whose headers clearly name a subject. The reasons go to `progress`."""
    if stated is not None:
        return [stated] if stated in frame else []
    words = {str(column): _words(str(column)) for column in frame.columns.difference(list(COLUMNS), sort=False)}
    named = [column for column in words if _NUMBERED.search(words[column]) or _PLAIN.fullmatch(words[column])]
    found: list[str] = []
    say = progress.note if progress else lambda message: None
    for column in sorted(named, key=lambda name: (not re.search(_PERSONS, words[name]), -frame[name].nunique())):
        if objection := _objection(frame, column, words[column], found):
            say(f"The column `{column}` is not taken as a group, as {objection}.")
        else:
            found.append(column)
            say(
                f"Rows with the same `{column}` are kept together as one group, as that column names a subject; "
                f"--column group=NAME names another, and --column group={DECLINED} turns this off."
            )
    for column in () if found or not progress else (name for name in words if words[name].endswith(" id")):
        if 10 <= frame[column].nunique() <= 0.9 * frame["image"].nunique() and not _objection(frame, column, "", []):
            say(f"Images share values of `{column}`; if it names their subject, give --column group={column}.")
    return found


def _words(header: str) -> str:
    """`PatientID` and `patient_id` both become "patient id"."""
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).replace("#", " no").lower()))


def subjects(cells: pd.Series) -> pd.Series:
    """Return each row's subject in a normalised spelling, or "" where the cell says that the subject is unknown."""
    folded = cells.str.lower().str.removesuffix(".0")
    return folded.mask(folded.isin(_UNKNOWN), "")


def _objection(frame: pd.DataFrame, column: str, words: str, taken: list[str]) -> str | None:
    """Say why `column` should not be used for groups beside the columns `taken`, or return None if it should."""
    rows = pd.DataFrame({"subject": subjects(frame[column]), "label": frame["label"]})
    rows = rows[rows["subject"] != ""]
    # A number such as `lesion_no` may restart for each patient, so it needs more values to be believed.
    is_counter = re.search(r"(no|nr|num|number)\b", words) and not re.search(_PERSONS, words)
    if (count := rows["subject"].nunique()) < (10 if is_counter else 2 if _NUMBERED.search(words) else FEWEST_SUBJECTS):
        return f"it has only {count} different {'value' if count == 1 else 'values'}"
    pairs = rows[rows["label"] != ""].drop_duplicates()
    if len(pairs) and pairs["label"].is_unique:
        return "each class has just one of its values, so no class could be both learned and tested"
    if taken:
        before, after = (np.bincount(linked(subjects(frame[c]) for c in names)) for names in (taken, [*taken, column]))
        if after.max() > max(before.max(), len(frame) / 5):
            return f"it would join the groups of `{taken[0]}` into a few large ones"
    return None
