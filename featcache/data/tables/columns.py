"""Checks a user's cells and brings them into the columns of a `Table`. An error names the row and the cause.

Every frame and series here is indexed by the row numbers that the user sees.
"""

import re
from collections import Counter

import numpy as np
import pandas as pd

from featcache.data.tables import labels as notation
from featcache.data.tables.flags import with_flags_as_labels
from featcache.data.tables.headers import image_rank, with_our_headers
from featcache.data.tables.listing import is_image, split_named
from featcache.data.tables.name_lists import Names, look_alikes, tidy, translated, words_of
from featcache.data.tables.negatives import has_labelled_split, with_negatives, without_empty_lists
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import COLUMNS
from featcache.errors import FeatcacheError
from featcache.tasks import TASKS, Task

MAX_TEXT = 100_000

_FOOTER = re.compile(r"(?i)(?:(?:grand )?totals?|sum):?|```")
_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), "YES"),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), "NO"),
}


def clean(rows: Rows, source: Source) -> tuple[pd.DataFrame, Task, frozenset[str], bool]:
    """Return the `frame`, the `task`, the `given` columns and `implied_labels` of a `Table`."""
    frame, task = _data_rows(rows.cells, source), source.task
    named = rows.named_classes or "label" not in frame
    if "label" not in frame and "prediction" not in frame and not (task and task.paired) and not source.declines_labels:
        frame = with_flags_as_labels(frame, source)
    given = set(frame.columns)
    frame = frame.assign(**{name: "" for name in COLUMNS if name not in frame})
    splits = translated(frame["split"], split_named)
    unknown = (splits == "") & (frame["split"] != "")
    source.refuse(frame["split"], unknown, "is not a split; write train, val or test, or nothing")
    frame["split"] = splits
    frame["label"] = notation.without_placeholders(notation.without_json(frame["label"], source), splits, source)
    frame["text"] = without_empty_lists(frame["text"])
    accented = frame["text"].str.contains(r"[^\x00-\x7f]")
    frame.loc[accented, "text"] = frame["text"][accented].str.normalize("NFC")

    task = task or _paired_task(frame)
    implied = bool(task and task.ranks and (frame["label"] == "").all())
    if task and task.ranks:
        frame = _matching_pairs(frame, source)
    elif task and task.paired:
        frame["label"] = _pair_labels(frame, source, guessed=source.task is None)
    else:
        notation.refuse_absent_labels(frame, source)
        if task is None and not named:
            notation.refuse_measurements(frame["label"], source)
        if not (task and task.exclusive):
            frame["label"] = frame["label"] if named else notation.split_at_spaces(frame["label"], source)
            frame = notation.merge_boxes(frame, source) if "label" in given else frame
        frame["label"], task = _class_labels(frame, source, task, named)
    if "words" in given:
        frame["words"] = _words(frame["words"], source)
    elif not task.paired and (frame["text"] != "").any():
        frame["words"] = words_of(frame["text"])
        given.add("words")
        source.progress.note(f"Taking the words from the texts, as {source.name} lists none.")
    if "language" in frame:
        frame["language"] = translated(frame["language"], tidy)
        _refuse_look_alikes(frame["language"], Names.split(frame["language"]), source)
    others = [name for name in frame.columns if name not in COLUMNS]
    return frame[[*COLUMNS, *others]], task, frozenset(given), implied


def inferred_task_reason(labels: pd.Series, task: Task) -> str:
    """Say why `clean` inferred this task, as a clause that follows "as"."""
    if task.ranks:
        return "the table has texts and no labels but YES; if its images are to be classified, pass --task single"
    if task.paired:
        return "the table has texts and only yes/no labels; if those labels are classes, pass --task single"
    if task.exclusive:
        return "no row has more than one label" if (labels != "").any() else "there are no labels to tell it by"
    if several := labels.str.contains("|", regex=False).sum():
        return f"{several:,} {'row has' if several == 1 else 'rows have'} several labels"
    return "there are rows to which no label applies"


def _data_rows(cells: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Rename the columns, strip the cells, and drop empty rows, repeated header rows and a last row of totals."""
    frame = pd.DataFrame({name: column.str.strip() for name, column in with_our_headers(cells, source).items()})
    headers = ["image", "Image", "IMAGE", *(tidy(name) for name in cells.columns if image_rank(name, source.renames))]
    keep = (frame != "").any(axis=1) & ~frame["image"].isin([*headers, *(f"\ufeff{name}" for name in headers)])
    frame = frame if keep.all() else frame[keep]
    if len(frame) > 1 and _FOOTER.fullmatch(frame["image"].iloc[-1]) and is_image(frame["image"].iloc[0]):
        frame = frame.iloc[:-1]
    if frame.empty:
        raise FeatcacheError(f"{source.name} has no rows under its header; add one for each image.")
    source.refuse(frame["image"], frame["image"] == "", "names no image; fill it in or delete the row")
    top = frame["image"].head(100)
    source.refuse(top, top.str.contains(notation.JSON_OBJECT), "is JSON, but a cell names one image; write its path")
    for name in frame.columns.intersection(list(COLUMNS)):
        too_long = frame[name].str.len() > MAX_TEXT
        source.refuse(frame[name], too_long, f"is over the limit of {MAX_TEXT:,} characters; shorten it")
    return frame


def _paired_task(frame: pd.DataFrame) -> Task | None:
    """The task of a table with texts and mostly yes/no labels, or none. `_pair_labels` refuses any other label."""
    if not (frame["text"] != "").any():
        return None
    counts = frame["label"][frame["label"] != ""].value_counts()
    keys = counts.index.str.lower()
    spelt_out = counts[keys.isin(["yes", "no", "true", "false"])].sum()
    if all(_ANSWERS.get(key) == "YES" for key in keys):
        return TASKS["retrieval"]
    return TASKS["pairs"] if keys.isin(list(_ANSWERS)).all() or spelt_out > counts.sum() / 2 else None


def _matching_pairs(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """The rows for retrieval, labelled YES. A row without a text, or left empty among labelled ones, is unlabelled."""
    used = frame["label"] != "" if (frame["label"] != "").any() else frame["text"] != ""
    labels = _pair_labels(frame[used], source, guessed=source.task is None).replace("", "YES")
    frame = frame.assign(label=labels.reindex(frame.index, fill_value=""))
    if (labels == "NO").all():
        raise FeatcacheError(f"{source.name} has no matching pair to learn retrieval from; label some rows YES.")
    if wrong := (labels == "NO").sum():
        source.progress.note(f"Leaving out the {wrong:,} NO rows of {source.name}, as retrieval reads only matches.")
    return frame[frame["label"] != "NO"]


def _pair_labels(frame: pd.DataFrame, source: Source, guessed: bool) -> pd.Series:
    labels, otherwise = frame["label"], ", or pass --task single if these are classes" * guessed
    if (frame["text"] == "").all():
        raise FeatcacheError(
            f"{source.name} has no texts to pair with its images; give a table with `image` and `text`."
        )
    answers = translated(labels, lambda label: _ANSWERS.get(label.lower()))
    source.refuse(labels, (answers == "") & (labels != ""), f"is neither YES nor NO; correct it{otherwise}")
    source.refuse(frame["text"], frame["text"] == "", f"leaves a pair without text; fill it in{otherwise}")
    _warn_of_conflicts(frame[["image", "text"]], answers, source, "pairs are labelled both YES and NO")
    return answers


def _class_labels(frame: pd.DataFrame, source: Source, task: Task | None, named: bool) -> tuple[pd.Series, Task]:
    """Return the cleaned labels of a classification table, and its task, which is inferred if none is given."""
    cells = without_empty_lists(frame["label"])
    names = Names.parse(cells)
    several = np.bincount(names.rows, minlength=len(cells)) > 1
    if names.names == ["0", "1"] and not named:
        source.refuse(cells, several, "seems to be a row of flags; list the names of the classes that apply")
    if task and task.exclusive:
        source.refuse(cells, several, "has several labels, but the task is single-label; keep one")
    elif not named:
        joined = _joined_by_commas(cells, names, lists_expected=task is not None)
        source.refuse(cells, joined, "seems to be several labels; join them by |, or pass --task single if not")
    _refuse_look_alikes(cells, names, source)
    labels = names.joined(cells.index)
    # An empty list means that no label applies, except in a split without labels, where it is only a placeholder.
    negative = (cells != frame["label"]) & has_labelled_split(labels, frame["split"])
    task = task or TASKS["multi" if several.any() or negative.any() else "single"]
    if not task.exclusive:
        labels = with_negatives(labels, negative, frame["split"], source.name, source.progress)
    elif negative.any():
        source.progress.warn(f"{source.name} has {negative.sum():,} empty lists, which are unlabelled in this task.")
    fix = " If they belong together, write one row for each image and join its labels by |."
    _warn_of_conflicts(frame[["image"]], labels, source, "images have rows with different labels", fix)
    return labels, task


def _words(cells: pd.Series, source: Source) -> pd.Series:
    cells = without_empty_lists(cells)
    names = Names.parse(cells)
    joined = _joined_by_commas(cells, names, lists_expected=True)
    source.refuse(cells, joined, "seems to be words joined by commas or semicolons; join them by | instead")
    if twins := look_alikes(names.names):
        source.progress.warn(f"{source.name} has words that look alike, such as {twins}; they count as different.")
    return names.joined(cells.index)


def _joined_by_commas(cells: pd.Series, names: Names, lists_expected: bool) -> np.ndarray:
    """Mark the cells that seem to join several names by commas or semicolons, and not by "|".

    "cat, dog" is marked if its parts are also used elsewhere, which those of "tench, Tinca tinca" are not. With
    `lists_expected`, all cells with commas are marked if they outnumber the cells that are joined by "|".
    A cell that has a "|" or is written as a list is never marked.
    """
    parts = [{part.strip(" '\"[](){}") for part in re.split("[,;，、；]", name)} - {""} for name in names.names]
    if all(len(some) < 2 for some in parts):
        return np.zeros(len(cells), bool)
    explicit = (cells.str.contains("|", regex=False) | cells.str.contains(r"""^\[\s*['"]""")).to_numpy()

    def rows_with(chosen: list[bool]) -> np.ndarray:
        return (np.bincount(names.rows, np.array(chosen)[names.codes], len(cells)) > 0) & ~explicit

    if lists_expected and (candidates := rows_with([len(some) > 1 for some in parts])).sum() > explicit.sum():
        return candidates
    uses, whole = Counter(part for some in parts for part in some), set(names.names)
    return rows_with([len(some) > 1 and (bool(some & whole) or all(uses[p] > 1 for p in some)) for some in parts])


def _refuse_look_alikes(cells: pd.Series, names: Names, source: Source) -> None:
    if twins := look_alikes(names.names):
        rarer, other = sorted((names.rows[names.codes == names.names.index(name)] for name in twins), key=len)
        cause = f"differs only in case or punctuation from row {cells.index[other[0]]}"
        fix = "spell them alike, or give them clearly different names"
        source.refuse(cells, cells.index.isin(cells.index[rarer]), f"{cause} ({twins[0]!r} beside {twins[1]!r}); {fix}")


def _warn_of_conflicts(keys: pd.DataFrame, labels: pd.Series, source: Source, what: str, fix: str = "") -> None:
    """Warn if rows that have the same `keys` have different labels."""
    keys = keys[labels != ""]
    if keys["image"].is_unique:
        return
    distinct = keys[~keys.assign(label=labels).duplicated()]
    if (again := distinct.duplicated()).any():
        where = f"row {again.idxmax()}, {distinct['image'][again].iloc[0]!r}"
        source.progress.warn(f"{source.name}: {again.sum():,} {what}, first at {where}; all rows are kept.{fix}")
