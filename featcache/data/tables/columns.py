"""A frame of strings, as a user wrote it, to the columns of a `Table`, or to a message that names row and cause."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from featcache.data.tables import labels as notation
from featcache.data.tables.flags import with_flags_as_labels
from featcache.data.tables.headers import image_rank, with_our_headers
from featcache.data.tables.listing import is_image, split_named
from featcache.data.tables.name_lists import Names, look_alikes, tidy, translated, words_of
from featcache.data.tables.negatives import stated_negatives, with_negatives, without_empty_lists
from featcache.data.tables.source import Source
from featcache.data.tables.table import COLUMNS
from featcache.errors import FeatcacheError

MAX_TEXT = 100_000

_FOOTER = re.compile(r"(?i)(?:(?:grand )?totals?|sum):?|```")
_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), "YES"),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), "NO"),
}


@dataclass(frozen=True)
class Cleaner:
    """Cleans the cells of one source. A frame's index has the row numbers that the user sees, and is kept."""

    source: Source
    named_classes: bool
    """As in `Rows`."""

    def clean(self, raw: pd.DataFrame) -> tuple[pd.DataFrame, str, str, frozenset[str]]:
        """A `Table`'s `frame`, `task`, `task_reason` and `given`."""
        source, task = self.source, self.source.task
        frame = self._rows(with_our_headers(raw, source), raw.columns)
        named = self.named_classes or "label" not in frame
        if "label" not in frame and "prediction" not in frame and task != "pairs" and not source.declines_labels:
            frame = with_flags_as_labels(frame, source)
        given = set(frame.columns)
        frame = frame.assign(**{name: "" for name in COLUMNS if name not in frame})
        frame["split"] = self._splits(frame["split"])
        frame["label"] = notation.without_json(frame["label"], source)
        frame["label"] = notation.without_placeholders(frame["label"], frame["split"], source)
        frame["text"] = without_empty_lists(frame["text"])[0]
        accented = frame["text"].str.contains(r"[^\x00-\x7f]")
        frame.loc[accented, "text"] = frame["text"][accented].str.normalize("NFC")

        if task == "pairs" or (task is None and self._seems_pairs(frame)):
            task, frame["label"] = "pairs", self._answers(frame, guessed=task is None)
        else:
            if task is None and not named:
                notation.refuse_measurements(frame["label"], source)
            if task != "single" and not named:
                frame["label"] = notation.with_spaces_as_joins(frame["label"], source)
            if task != "single" and "label" in given:
                frame = notation.with_a_row_an_image(frame, source)
            frame["label"], task = self._classes(frame, task, named)
        if "words" in given:
            frame["words"] = self._words(frame["words"])
        elif task != "pairs" and (frame["text"] != "").any():
            frame["words"] = words_of(frame["text"])
            given.add("words")
            self.source.progress.note(f"Taking the words from the texts, as {self.source.name} lists none.")
        if "language" in frame:
            frame["language"] = translated(frame["language"], tidy)
            self._refuse_look_alikes(frame["language"], Names.split(frame["language"]))
        ordered = frame[[*COLUMNS, *(name for name in frame.columns if name not in COLUMNS)]]
        return ordered, task, self._reason(frame["label"], task), frozenset(given)

    def _reason(self, labels: pd.Series, task: str) -> str:
        if self.source.task:
            return "it was asked for"
        if task == "pairs":
            return "the table has texts and only yes/no labels; if those labels are classes, pass --task single"
        if task == "single":
            return "no row has more than one label" if (labels != "").any() else "there are no labels to tell it by"
        if several := labels.str.contains("|", regex=False).sum():
            return f"{several:,} {'row has' if several == 1 else 'rows have'} several labels"
        return "there are rows to which no label applies"

    def _rows(self, frame: pd.DataFrame, headers: pd.Index) -> pd.DataFrame:
        """Without stray spaces, empty rows, a last row of totals, and the headers of tables pasted below."""
        frame = pd.DataFrame({name: column.str.strip() for name, column in frame.items()})
        again = ["image", "Image", "IMAGE", *(tidy(name) for name in headers if image_rank(name, self.source.renames))]
        keep = (frame != "").any(axis=1) & ~frame["image"].isin([*again, *(f"\ufeff{name}" for name in again)])
        frame = frame if keep.all() else frame[keep]
        if len(frame) > 1 and _FOOTER.fullmatch(frame["image"].iloc[-1]) and is_image(frame["image"].iloc[0]):
            frame = frame.iloc[:-1]
        if frame.empty:
            raise FeatcacheError(f"{self.source.name} has no rows under its header; add one for each image.")
        self.source.refuse(frame["image"], frame["image"] == "", "names no image; fill it in or delete the row")
        top = frame["image"].head(100)
        self.source.refuse(
            top, top.str.contains(notation.JSON_OBJECT), "is JSON, but a cell names one image; write its path"
        )
        for name in frame.columns.intersection(list(COLUMNS)):
            too_long = frame[name].str.len() > MAX_TEXT
            self.source.refuse(frame[name], too_long, f"is over the limit of {MAX_TEXT:,} characters; shorten it")
        return frame

    def _splits(self, cells: pd.Series) -> pd.Series:
        splits = translated(cells, split_named)
        self.source.refuse(
            cells, (splits == "") & (cells != ""), "is not a split; write train, val or test, or nothing"
        )
        return splits

    def _seems_pairs(self, frame: pd.DataFrame) -> bool:
        """Texts with yes/no labels. A few other labels among many a "yes" are slips, which `_answers` names."""
        if not (frame["text"] != "").any():
            return False
        counts = frame["label"][frame["label"] != ""].value_counts()
        keys = counts.index.str.lower()
        spelt = counts[keys.isin(["yes", "no", "true", "false"])].sum()
        return len(counts) > 0 and bool(keys.isin(list(_ANSWERS)).all() or spelt > counts.sum() / 2)

    def _answers(self, frame: pd.DataFrame, guessed: bool) -> pd.Series:
        labels, otherwise = frame["label"], ", or pass --task single if these are classes" * guessed
        if (frame["text"] == "").all():
            raise FeatcacheError(
                f"{self.source.name} has no texts to pair with its images; give a table with `image` and `text`."
            )
        answers = translated(labels, lambda label: _ANSWERS.get(label.lower()))
        self.source.refuse(labels, (answers == "") & (labels != ""), f"is neither YES nor NO; correct it{otherwise}")
        self.source.refuse(frame["text"], frame["text"] == "", f"leaves a pair without text; fill it in{otherwise}")
        self._warn_of_conflicts(frame[["image", "text"]], answers, "pairs are labelled both YES and NO", "")
        return answers

    def _classes(self, frame: pd.DataFrame, task: str | None, named: bool) -> tuple[pd.Series, str]:
        cells, listed = without_empty_lists(frame["label"])
        names = Names.parse(cells)
        several = pd.Series(np.bincount(names.rows, minlength=len(cells)) > 1, cells.index)
        if names.names == ["0", "1"] and not named:
            self.source.refuse(cells, several, "seems to be a row of flags; list the names of the classes that apply")
        if task == "single":
            self.source.refuse(cells, several, "has several labels, but the task is single-label; keep one")
        elif not named:
            joined = self._joined_otherwise(cells, names, mostly=task == "multi")
            self.source.refuse(
                cells, joined, "seems to be several labels; join them by |, or pass --task single if not"
            )
        self._refuse_look_alikes(cells, names)
        labels = names.joined(cells.index)
        negative = stated_negatives(labels, listed, frame["split"])
        task = task or ("multi" if several.any() or negative.any() else "single")
        if task == "multi":
            labels = with_negatives(labels, negative, frame["split"], self.source.name, self.source.progress)
        elif negative.any():
            self.source.progress.warn(
                f"{self.source.name} has {negative.sum():,} empty lists, which are unlabelled in this task."
            )
        fix = " If they belong together, write one row an image and join its labels by |."
        self._warn_of_conflicts(frame[["image"]], labels, "images have rows with different labels", fix)
        return labels, task

    def _words(self, cells: pd.Series) -> pd.Series:
        cells = without_empty_lists(cells)[0]
        names = Names.parse(cells)
        joined = self._joined_otherwise(cells, names, mostly=True)
        self.source.refuse(cells, joined, "seems to be words joined by commas or semicolons; join them by | instead")
        if twins := look_alikes(names.names):
            self.source.progress.warn(
                f"{self.source.name} has words that look alike, such as {twins}; each counts apart."
            )
        return names.joined(cells.index)

    def _joined_otherwise(self, cells: pd.Series, names: Names, mostly: bool) -> pd.Series:
        """Cells such as "cat, dog", whose parts are used elsewhere, unlike those of "tench, Tinca tinca".

        With `mostly`, it is enough that such cells outnumber those joined by "|". A "|" or a list settles a cell.
        """
        parts = [{part.strip(" '\"[](){}") for part in re.split("[,;，、；]", name)} - {""} for name in names.names]
        if all(len(some) < 2 for some in parts):
            return pd.Series(False, cells.index)
        settled = (cells.str.contains("|", regex=False) | cells.str.contains(r"""^\[\s*['"]""")).to_numpy()

        def rows(chosen: list[bool]) -> pd.Series:
            holds = np.bincount(names.rows, np.array(chosen)[names.codes], len(cells)) > 0
            return pd.Series(holds & ~settled, cells.index)

        if mostly and (candidates := rows([len(some) > 1 for some in parts])).sum() > settled.sum():
            return candidates
        uses, whole = Counter(part for some in parts for part in some), set(names.names)
        return rows([len(some) > 1 and (bool(some & whole) or all(uses[p] > 1 for p in some)) for some in parts])

    def _refuse_look_alikes(self, cells: pd.Series, names: Names) -> None:
        if twins := look_alikes(names.names):
            rarer, other = sorted((names.rows[names.codes == names.names.index(name)] for name in twins), key=len)
            self.source.refuse(
                cells,
                pd.Series(cells.index.isin(cells.index[rarer]), cells.index),
                f"differs only in case or punctuation from row {cells.index[other[0]]} "
                f"({twins[0]!r} beside {twins[1]!r}); spell them alike, or give them clearly different names",
            )

    def _warn_of_conflicts(self, keys: pd.DataFrame, labels: pd.Series, what: str, fix: str) -> None:
        keys = keys[labels != ""]
        if keys["image"].is_unique:
            return
        distinct = keys[~keys.assign(label=labels).duplicated()]
        if (again := distinct.duplicated()).any():
            where = f"row {again.idxmax()}, {distinct['image'][again].iloc[0]!r}"
            self.source.progress.warn(
                f"{self.source.name}: {again.sum():,} {what}, first at {where}; all rows are kept.{fix}"
            )
