"""Columns whose cells hold several names joined by "|", which are the labels and the words.

For speed, Arrow splits and joins the cells, and Python code runs only once for each distinct name.
"""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from featcache.data.tables.table import NO_LABELS

Id = TypeVar("Id")

STOP_WORDS = frozenset(
    """a an and are as at be been being but by for from had has have he her his i in into is it its of on onto or
    our s she so some than that the their them there these they this those to very was we were which while who
    with you your""".split()  # noqa: SIM905
)
# Chinese and Japanese are written without spaces, so each ideograph counts as a word.
_IDEOGRAPH = re.compile("([\u3400-\u9fff])")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+""")
_LIST = re.compile(rf"\[(?:\s*(?:{_ITEM.pattern})(?!\d),?)*\s*\]")
_TYPOGRAPHY = str.maketrans("‘’“”–—", "''\"\"--")


@dataclass(frozen=True)
class Names:
    """A column in long form: entry i says that row `rows[i]` holds `names[codes[i]]`. Rows ascend."""

    rows: np.ndarray
    codes: np.ndarray
    names: list[str]

    @classmethod
    def split(cls, cells: pd.Series, separator: str = "|") -> "Names":
        lists = pc.split_pattern(pa.chunked_array(pa.array(cells, pa.large_string())).combine_chunks(), separator)
        encoded = lists.flatten().dictionary_encode()
        return cls(lists.value_parent_indices().to_numpy(), encoded.indices.to_numpy(), encoded.dictionary.to_pylist())

    @classmethod
    def parse(cls, cells: pd.Series) -> "Names":
        """Parse cells as users write them: with stray spaces, with repeated names, or as a list such as ['a', 'b']."""
        names = cls.split(cells).renamed(_unlisted)
        if any("|" in name for name in names.names):
            return cls.split(names.joined(cells.index)).renamed(str)
        return names

    def renamed(self, rename: Callable[[str], str]) -> "Names":
        """Rename each name, then drop empty names and repeats within a row. The resulting `names` are sorted."""
        new, names = pd.factorize(np.array(["", *map(rename, self.names)], dtype=object), sort=True)
        codes = new[1:][self.codes] - 1
        keep = np.zeros(len(codes), bool)
        keep[np.unique(self.rows * len(names) + codes, return_index=True)[1]] = True
        keep &= codes >= 0
        return Names(self.rows[keep], codes[keep], list(names[1:]))

    def joined(self, index: pd.Index) -> pd.Series:
        """Join each row's names by "|", giving one cell for each entry of `index`."""
        offsets = np.concatenate([[0], np.bincount(self.rows, minlength=len(index)).cumsum()])
        lists = pa.LargeListArray.from_arrays(offsets, pa.array(self.names, pa.large_string()).take(self.codes))
        return pc.binary_join(lists, pa.scalar("|", pa.large_string())).to_pandas().set_axis(index)


def count_names(cells: pd.Series) -> pd.Series:
    """How many cells hold each name, in alphabetical order."""
    names = Names.split(cells)
    counts = pd.Series(np.bincount(names.codes, minlength=len(names.names)), names.names)
    return counts.drop(["", NO_LABELS], errors="ignore").sort_index()


def multi_hot(cells: pd.Series, columns: Sequence[str]) -> np.ndarray:
    """Return booleans [cells, columns] that say which cell holds which name. Names not in `columns` are ignored."""
    names = Names.split(cells)
    column = pd.Index(list(columns), dtype=object).get_indexer(pd.Index(names.names, dtype=object))[names.codes]
    matrix = np.zeros((len(cells), len(columns)), bool)
    matrix[names.rows[column >= 0], column[column >= 0]] = True
    return matrix


def tidy(name: str) -> str:
    """Normalise a name, so that it has single spaces, composed accents and no invisible characters."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").replace("\ufeff", "").split())


def _unlisted(name: str) -> str:
    if _LIST.fullmatch(name):
        with suppress(ValueError, SyntaxError):
            items = (json.loads(item) if item[0] == '"' else ast.literal_eval(item) for item in _ITEM.findall(name))
            return "|".join(tidy(str(item)) for item in items)
    return tidy(name)


def look_alikes(names: list[str]) -> tuple[str, str] | None:
    """Two names that differ only in case, in typography or by a full stop, if there are any."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(_appearance(name), name)) != name:
            return first, name
    return None


def _appearance(name: str) -> str:
    return re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", name).translate(_TYPOGRAPHY).lower())


def class_names(names: Mapping[Id, str]) -> dict[Id, str]:
    """Return a distinct name for each class id. A shared name, as of ImageNet's two cranes, gets the id added."""
    tidied = {key: tidy(name).replace("|", "/") or str(key) for key, name in names.items()}
    uses = Counter(map(_appearance, tidied.values()))
    return {key: name if uses[_appearance(name)] == 1 else f"{name} ({key})" for key, name in tidied.items()}


def translated(cells: pd.Series, translate: Callable[[str], str | None]) -> pd.Series:
    """Apply `translate` to each cell, calling it once for each distinct value. A result of None becomes ""."""
    codes, values = pd.factorize(cells)
    names = pd.Index([translate(value) or "" for value in values], dtype=str)
    return pd.Series(names.take(codes), cells.index, name=cells.name)


def words_of(texts: pd.Series) -> pd.Series:
    """Return the distinct lower-case words of each text, without English stop words. Other rows have no influence."""
    tokens = Names.split(texts, " ")
    split = Names(tokens.rows, tokens.codes, [_words(token) for token in tokens.names]).joined(texts.index)
    return Names.split(split).renamed(lambda word: "" if word in STOP_WORDS else word).joined(texts.index)


def _words(token: str) -> str:
    letters = (char if unicodedata.category(char)[0] in "LMN" else " " for char in tidy(token).lower())
    return "|".join(_IDEOGRAPH.sub(r" \1 ", "".join(letters)).split())


def in_order(labels: pd.Series) -> pd.Series:
    """Each cell's labels sorted, so that equal sets of labels are equal strings."""
    return translated(labels, lambda cell: "|".join(sorted(cell.split("|"))))
