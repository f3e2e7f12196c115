"""The table type that every reader produces, so that later code does not depend on the source's format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from featcache.tasks import Task

COLUMNS = ("image", "label", "words", "text", "split")
SPLITS = ("train", "val", "test")
NO_LABELS = "[]"
"""The `label` of a multi-label row to which no label applies."""


@dataclass(frozen=True, eq=False)
class Table:
    """A user's rows, in the user's order, with a 0-based index.

    Every cell of `frame` is a string, and "" is the only missing value. These columns always exist:

    - `image`: the image as the user wrote it.
    - `label`: class names joined by "|"; `NO_LABELS` for a negative; "YES" or "NO" for pairs; "" when unlabelled.
    - `words`: privileged words joined by "|".
    - `text`: a caption or passage.
    - `split`: "train", "val" or "test"; "" where the user gave none and `assign_splits` has not run.

    The user's other columns follow.
    """

    frame: pd.DataFrame
    task: Task
    root: Path
    """The absolute folder that `files` are relative to."""
    files: list[str]
    """Each row's image file, with forward slashes: below `root`, or absolute. It may lead into an archive."""
    bounds: tuple[int, int] | None = None
    """The numbers of training rows (low, high) that separate tail, medium and head classes, if the data set defines
    them.
    """
    given: frozenset[str] = frozenset(COLUMNS)
    """The columns that the source really had. This distinguishes a missing column from one whose cells are all empty.
    """
    group: str | None = None
    """The column that names each row's group, or "none" for no column. If it is None, `subjects.py` looks for one."""
    task_reason: str = ""
    """Why the task is this one, as a clause that follows "as"."""
    implied_labels: bool = False
    """Whether the source had no labels, and each YES only says that a row has a text."""
    options: dict[str, Any] = field(default_factory=dict)
    """The `columns` and `uncertain` options of `read_table`, so that an edited copy can be read in the same way."""
