"""`--table`: edited labels, words or splits, or a subset, joined to a cache's images by `image`."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.data.groups.linking import linked_by_text
from featcache.data.groups.splits import SHARE, assign_splits, splits_to_keep
from featcache.data.readers.reading import read_table
from featcache.data.tables.negatives import with_negatives
from featcache.data.tables.table import NO_LABELS, Table
from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.store import Cache
from featcache.store.row_groups import row_groups
from featcache.tasks import Task, task_named

from .captioned import as_read_for


def chosen_rows(
    cache: Cache, source: str | Path | pd.DataFrame | None, progress: Progress, known_task: str | None = None
) -> tuple[pd.DataFrame, Task]:
    """The rows to work on and their task: those of an edited table, or without one the cache's."""
    frame, task = (
        (cache.labelled_table, cache.task) if source is None else edited_rows(cache, source, progress, known_task)
    )
    if cache.index.manifest.val_from_train is None and task.family == "multi":  # format 1 has a negative as empty
        labels = with_negatives(frame["label"], frame["label"] == NO_LABELS, frame["split"], "The cache", progress)
        frame = frame.assign(label=labels)
    return frame, task


def edited_rows(
    cache: Cache, source: str | Path | pd.DataFrame, progress: Progress, known_task: str | None = None
) -> tuple[pd.DataFrame, Task]:
    """The table's rows, indexed by position in the cache. A column that it lacks comes from the cache.

    `known_task` is that of the run which wrote the table. Its labels alone may look like another task's.
    """
    table = _read(cache, source, progress)
    if table.implied_labels and cache.task.ranks:  # its rows are the pairs, which may be new ones
        table = replace(table, given=table.given | {"label"})
    name = "The table" if isinstance(source, pd.DataFrame) else str(source)
    task = table.task if "label" in table.given and table.task.family != cache.task.family else cache.task
    task = task if known_task is None else task_named(known_task)
    if not _suits(task, cache) or (task.exclusive and not table.task.exclusive and known_task):
        raise FeatcacheError(f"{name} is no table for the task {task}; drop `task` from the plan.")
    if task is not cache.task:
        progress.note(f"The table's labels make this a {task.long_name} task, though the cache's do not.")
    cache = as_read_for(task, cache)
    edited, cached = (frame.assign(image=_portable(frame)) for frame in (table.frame, cache.labelled_table))

    known = edited["image"].isin(cached["image"])
    if len(strangers := edited["image"][~known & ~edited["image"].isin(_portable(cache.failures))]):
        raise FeatcacheError(
            f"{name} has {len(strangers):,} images that the cache lacks, such as {strangers.iloc[0]!r}; "
            "write `image` as it was written for `featcache extract`, or extract this table."
        )
    if not known.all():
        progress.warn(f"Left out {(~known).sum():,} rows of the table, whose images could not be read at extraction.")
    first = cached.assign(picture=cache.image_keys).drop_duplicates(["image", "picture"])["image"]
    if len(repeated := first[first.duplicated() & first.isin(edited["image"])]):
        raise FeatcacheError(
            f"The cache has several different rows called {repeated.iloc[0]!r}, so a table cannot name one; "
            "give each a name of its own and import again."
        )

    keys = [column for column in task.inputs if column in table.given]
    given = [column for column in edited if column in table.given]
    kept = [column for column in cached if column not in given]
    edited = edited[known].reset_index(drop=True)
    if "label" in given:  # the table says which rows there are
        cached_part = cached.reindex(_partners(edited, cached, keys))
    else:  # the table picks among the cache's rows
        partners = pd.Series(_partners(cached, edited, keys))
        partners = partners[partners >= 0].sort_values(kind="stable")
        edited, cached_part = edited.iloc[partners.to_numpy()], cached.loc[partners.index]
    frame = pd.concat([part.reset_index(drop=True) for part in (edited[given], cached_part[kept])], axis=1)
    if task.paired and "language" in kept:  # a new pair has its text's language, which --hold-out may name
        languages = cached.drop_duplicates("text").set_index("text")["language"]
        frame["language"] = frame["language"].fillna(frame["text"].map(languages))
    if "split" in kept:
        newly_labelled = (frame["label"] != "") & (cached_part["label"] == "").to_numpy()
        if (cached["label"] == "").all() and (cached["split"] == "test").all():  # it has never been split
            frame["split"] = ""
        elif waiting := (newly_labelled & (frame["split"] == "test")).sum():
            progress.warn(
                f"{waiting:,} rows that had no label at extraction stay in test; "
                "to have them split, add a `split` column and leave their cells empty."
            )
    if taken := [str(column) for column in kept if column != "split" and (cached[column] != "").any()]:
        progress.note(f"The table has no column {', '.join(taken)}, so the cache's is used.")

    first = first.drop_duplicates()
    positions = np.asarray(first.index)[pd.Index(first).get_indexer(pd.Index(frame["image"]))]
    table = replace(table, frame=frame.fillna("")[[*cached, *(c for c in given if c not in cached)]], task=task)
    previous = splits_to_keep(cache.labelled_table, list(cache.image_keys))
    groups = linked_by_text(
        row_groups(cache.copies[positions], table.frame, cache.index.manifest.group), table.frame, task, [SHARE, SHARE]
    )
    table = assign_splits(table, list(cache.image_keys[positions]), groups, previous=previous, progress=progress)
    return table.frame.set_axis(positions), task


def _read(cache: Cache, source: str | Path | pd.DataFrame, progress: Progress) -> Table:
    """Read an edited table, which may have the user's own headers or the ones that `export` writes.

    Its labels may change a classification task, as when a row gains a second label. If the labels can be read in two
    ways, the cache's task decides, because there is no --task here.
    """
    stored = {key: cache.index.manifest.reading.get(key) for key in ("columns", "uncertain")}
    for options, task in product((stored, stored | {"columns": None}), (None, cache.task)):
        with suppress(FeatcacheError):
            table = read_table(source, task=task, need_images=False, progress=progress, **options)
            if _suits(table.task, cache) or "label" not in table.given:  # not yes-or-no classes, taken for pairs
                return table
    return read_table(source, task=cache.task, need_images=False, progress=progress)


def _suits(task: Task, cache: Cache) -> bool:
    """A cache for retrieval may just be of captioned images that had no labels yet, so it suits any task."""
    return task.paired == cache.task.paired or cache.task.ranks


def _partners(rows: pd.DataFrame, others: pd.DataFrame, keys: list[str]) -> np.ndarray:
    """Each row's position in `others`, or -1.

    The nth row of an image is matched with that image's nth row in `others`, or with its first if there are fewer.
    """

    def numbered(frame: pd.DataFrame, step: int = 1) -> pd.MultiIndex:
        return pd.MultiIndex.from_frame(frame[keys].assign(turn=step * frame.groupby(keys).cumcount()))

    known = numbered(others)
    nth, first = (known.get_indexer(numbered(rows, step)) for step in (1, 0))
    return np.where(nth >= 0, nth, first)


def _portable(frame: pd.DataFrame) -> pd.Series:
    return frame["image"].str.replace("\\", "/")
