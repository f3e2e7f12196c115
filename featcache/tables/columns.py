"""A frame of strings, as a user wrote it, to the columns of a `Table`, or to a message that names row and cause."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd

from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.tables.names import Names, look_alikes, tidy, words_of
from featcache.tables.negatives import stated_negatives, with_negatives, without_empty_lists
from featcache.tables.sheets import header_key
from featcache.tables.table import COLUMNS, Task

MAX_TEXT = 100_000

_SPLITS = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout"), "test"),
}
_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), "YES"),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), "NO"),
}
_NEAR_MISSES = {
    "label": ("class", "classes", "category", "target", "class_name"),
    "words": ("tags", "keywords"),
    "text": ("caption", "captions"),
    "split": ("set", "subset", "partition", "phase"),
}


def split_named(name: str) -> str | None:
    """Our name for a split in any of its usual spellings, such as "Training set" and "val2017"; else None."""
    return _SPLITS.get(re.sub(r"(set|data|split|images|20\d\d)$", "", re.sub(r"[\W_]", "", name.casefold())))


def header_keys(column: str, renames: Mapping[str, str]) -> list[str]:
    """The headers that stand for one of our columns, best first."""
    if column in renames:
        return [header_key(renames[column])]
    return [column, column.removesuffix("s"), column + "s", *(["subtask1_label"] if column == "label" else [])]


@dataclass(frozen=True)
class Cleaner:
    """Cleans frames from one source. A frame's index has the row numbers that the user sees."""

    source: str
    progress: Progress

    def clean(
        self, raw: pd.DataFrame, renames: Mapping[str, str], task: Task | None
    ) -> tuple[pd.DataFrame, Task, frozenset[str]]:
        """A `Table`'s `frame`, `task` and `given`."""
        if task not in (None, *get_args(Task)):
            raise unknown("task", str(task), get_args(Task))
        frame = self._rows(self._headers(raw, renames))
        given = set(frame.columns)
        frame = frame.assign(**{name: "" for name in COLUMNS if name not in frame})
        frame["split"] = self._splits(frame["split"])
        frame["text"] = without_empty_lists(frame["text"])[0]
        accented = frame["text"].str.contains(r"[^\x00-\x7f]")
        frame.loc[accented, "text"] = frame["text"][accented].str.normalize("NFC")

        if task == "pairs" or (task is None and self._seems_pairs(frame)):
            task, frame["label"] = "pairs", self._answers(frame, guessed=task is None)
        else:
            frame["label"], task = self._classes(frame, task)
        if "words" in given:
            frame["words"] = self._words(frame["words"])
        elif task != "pairs" and (frame["text"] != "").any():
            frame["words"] = words_of(frame["text"])
            given.add("words")
            self.progress.note(f"Taking the words from the texts, as {self.source} lists none.")
        if "language" in frame:
            frame["language"] = _translated(frame["language"], tidy)
            self._refuse_look_alikes(frame["language"], Names.split(frame["language"]))
        ordered = frame[[*COLUMNS, *(name for name in frame.columns if name not in COLUMNS)]]
        return ordered.reset_index(drop=True), task, frozenset(given)

    def _refuse(self, cells: pd.Series, wrong: pd.Series, cause: str) -> None:
        """Stop at the first wrong cell, if there is one."""
        if wrong.any():
            row, more = wrong.idxmax(), f" (and {wrong.sum() - 1:,} more)" if wrong.sum() > 1 else ""
            value = cells[wrong].iloc[0]
            value = value if len(value) <= 60 else value[:57] + "..."
            raise FeatcacheError(f"{self.source}, row {row}{more}, column `{cells.name}`: {value!r} {cause}.")

    def _headers(self, raw: pd.DataFrame, renames: Mapping[str, str]) -> pd.DataFrame:
        names = [tidy(name) for name in raw.columns]
        if not any(names):
            raise FeatcacheError(f"{self.source} is empty; give it a column `image` and a row for each picture.")
        keys = [header_key(name) for name in names]
        ours: dict[str, int] = {}  # a column's final name to its position
        for column in dict.fromkeys([*renames, *COLUMNS, "language"]):
            matches = [[at for at, key in enumerate(keys) if key == wanted] for wanted in header_keys(column, renames)]
            found = next(filter(None, matches), [])
            if len(found) > 1:
                raise FeatcacheError(f"{self.source} has {len(found)} columns {names[found[0]]!r}; keep one of them.")
            if found and (column in renames or found[0] not in ours.values()):
                ours[column] = found[0]
            elif column in renames or column == "image":
                listed = ", ".join(repr(name[:40]) for name in names[:12] if name)
                raise FeatcacheError(
                    f"{self.source} has no column {renames.get(column, column)!r} (its headers: {listed}); "
                    f"add that header, or name yours with --column {column}=NAME."
                )
        others = [at for at, name in enumerate(names) if name and at not in ours.values()]
        for at in others:
            for column, near in _NEAR_MISSES.items():
                if keys[at] in near and column not in ours:
                    self.progress.warn(f"{self.source} has no `{column}`; to use one, --column {column}={names[at]}.")
            name = names[at]
            while name in ours:  # a repeated header, or one that --column displaced
                name += "_"
            ours[name] = at
        return raw.iloc[:, list(ours.values())].set_axis(list(ours), axis=1)

    def _rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Without stray spaces, empty rows, and the header again where tables were pasted together."""
        frame = pd.DataFrame({name: column.str.strip() for name, column in frame.items()})
        keep = (frame != "").any(axis=1) & ~frame["image"].isin(["image", "Image", "IMAGE", "\ufeffimage"])
        frame = frame if keep.all() else frame[keep]
        if frame.empty:
            raise FeatcacheError(f"{self.source} has no rows under its header; add one for each picture.")
        self._refuse(frame["image"], frame["image"] == "", "names no picture; fill it in or delete the row")
        for name in frame.columns.intersection(list(COLUMNS)):
            too_long = frame[name].str.len() > MAX_TEXT
            self._refuse(frame[name], too_long, f"is over the limit of {MAX_TEXT:,} characters; shorten it")
        return frame

    def _splits(self, cells: pd.Series) -> pd.Series:
        splits = _translated(cells, split_named)
        self._refuse(cells, (splits == "") & (cells != ""), "is not a split; write train, val or test, or nothing")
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
                f"{self.source} has no texts to pair with its pictures; give a table with `image` and `text` columns."
            )
        answers = _translated(labels, lambda label: _ANSWERS.get(label.lower()))
        self._refuse(labels, (answers == "") & (labels != ""), f"is neither YES nor NO; correct it{otherwise}")
        self._refuse(frame["text"], frame["text"] == "", f"leaves a pair without text; fill it in{otherwise}")
        self._warn_of_conflicts(frame[["image", "text"]], answers, "pairs are labelled both YES and NO", "")
        return answers

    def _classes(self, frame: pd.DataFrame, task: Task | None) -> tuple[pd.Series, Task]:
        cells, listed = without_empty_lists(frame["label"])
        names = Names.parse(cells)
        several = pd.Series(np.bincount(names.rows, minlength=len(cells)) > 1, cells.index)
        if names.names == ["0", "1"]:
            self._refuse(cells, several, "seems to be a row of flags; list the names of the classes that apply")
        if task == "single":
            self._refuse(cells, several, "has several labels, but the task is single-label; keep one")
        else:
            joined = self._joined_otherwise(cells, names, mostly=task == "multi")
            self._refuse(cells, joined, "seems to be several labels; join them by |, or pass --task single if not")
        self._refuse_look_alikes(cells, names)
        labels = names.joined(cells.index)
        negative = stated_negatives(labels, listed, frame["split"])
        task = task or ("multi" if several.any() or negative.any() else "single")
        if task == "multi":
            labels = with_negatives(labels, negative, frame["split"], self.source, self.progress)
        elif negative.any():
            self.progress.warn(f"{self.source} has {negative.sum():,} empty lists, which are unlabelled in this task.")
        fix = " If they belong together, write one row a picture and join its labels by |."
        self._warn_of_conflicts(frame[["image"]], labels, "pictures have rows with different labels", fix)
        return labels, task

    def _words(self, cells: pd.Series) -> pd.Series:
        cells = without_empty_lists(cells)[0]
        names = Names.parse(cells)
        joined = self._joined_otherwise(cells, names, mostly=True)
        self._refuse(cells, joined, "seems to be words joined by commas or semicolons; join them by | instead")
        if twins := look_alikes(names.names):
            self.progress.warn(f"{self.source} has words that look alike, such as {twins}; each counts apart.")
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
            self._refuse(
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
            self.progress.warn(f"{self.source}: {again.sum():,} {what}, first at {where}; all rows are kept.{fix}")


def _translated(cells: pd.Series, translate: Callable[[str], str | None]) -> pd.Series:
    """Each cell's translation, or "" where it has none."""
    codes, values = pd.factorize(cells)
    return pd.Series(pd.Index([translate(value) or "" for value in values], dtype=str).take(codes), cells.index)
