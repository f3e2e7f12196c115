"""The input of a reader, `Source`, and its output, `Rows`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from featcache.data.tables.cells import read_text, shortened
from featcache.data.tables.listing import list_files
from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.tasks import Task

Uncertain = Literal["positive", "negative", "unlabelled"]

_SPACE = re.compile(r"[\s,]*")


@dataclass(frozen=True, eq=False)
class Source:
    """A file or a folder, with the options of `read_table`. Its content is read once, when a reader first asks."""

    path: Path
    name: str
    """The name of the source in messages."""
    root: Path | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    task: Task | None = None
    """The built-in task whose way of writing labels the user asked for, or None to infer the task from the labels."""
    encoding: str | None = None
    uncertain: Uncertain | None = None
    need_images: bool = True
    progress: Progress = field(default_factory=Progress)

    @cached_property
    def text(self) -> str:
        return read_text(self.path, self.encoding, self.progress)

    @cached_property
    def document(self) -> Any:
        """The value of a JSON file. The lines of JSON Lines come as a list."""
        text, decode, values, position = self.text, json.JSONDecoder().raw_decode, [], 0
        try:
            while (space := _SPACE.match(text, position)) and space.end() < len(text):
                value, position = decode(text, space.end())
                values.append(value)
        except json.JSONDecodeError as error:
            cause = f"line {error.lineno} is not valid JSON ({error.msg})"
            raise FeatcacheError(f"{self.name}, {cause}; correct it.") from error
        return values[0] if len(values) == 1 else values

    @cached_property
    def files(self) -> list[str]:
        """The sorted paths below a folder."""
        return list_files(self.path)

    @property
    def declines_labels(self) -> bool:
        """Whether the user gave `--column label=none`."""
        return self.renames.get("label", "").casefold() == "none"

    def below(self, file: str) -> "Source":
        """Return the source for one of this folder's `files`, with the same options."""
        return replace(self, path=self.path / file, name=str(Path(self.name, file)))

    def refuse(self, cells: pd.Series, wrong: pd.Series | np.ndarray, cause: str) -> None:
        """Raise an error that names the first of the `cells` that `wrong` marks, if it marks any."""
        if wrong.any():
            found, more = cells[wrong], f" (and {wrong.sum() - 1:,} more)" if wrong.sum() > 1 else ""
            place = f"{self.name}, row {found.index[0]}{more}, column `{cells.name}`"
            raise FeatcacheError(f"{place}: {shortened(found.iloc[0], 60)!r} {cause}.")


@dataclass(frozen=True, eq=False)
class Rows:
    """A reader's result, before it is checked and becomes a `Table`."""

    cells: pd.DataFrame
    """Strings under the user's own headers. The index has the row numbers that the user sees."""
    files: pd.Series | None = None
    """Each row's file below `root`, where the reader knows it. Otherwise it is looked for by the `image` cell."""
    root: Path | None = None
    task: Task | None = None
    """The task, where the format settles it."""
    group: str | None = None
    named_classes: bool = False
    """Whether the format gives each class name separately, so that a comma or a space in a label is part of the name.
    """
