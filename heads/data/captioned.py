"""A cache for retrieval may really be of captioned images whose labels are still to come, or are to be predicted."""

from dataclasses import replace

from featcache.data.tables.name_lists import words_of
from featcache.store import Cache
from featcache.tasks import Task


def as_read_for(task: Task, cache: Cache) -> Cache:
    """For any other task, a retrieval cache's rows are unlabelled, and in test unless the user gave them a split."""
    if task.ranks or not cache.task.ranks:
        return cache
    table = cache.index.table.assign(label="")
    if cache.index.manifest.own_split:
        table["split"] = "test"
    if not task.paired and (table["words"] == "").all():
        table["words"] = words_of(table["text"])
    return Cache(cache.path, replace(cache.index, table=table), cache.shelves)
