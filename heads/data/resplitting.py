"""Other splits of a table whose split featcache made, for `--draws`."""

import pandas as pd

from featcache.data.groups.linking import linked_by_text
from featcache.data.groups.splits import SHARE, assign_splits
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError
from featcache.store import Cache
from featcache.store.row_groups import row_groups
from featcache.tasks import Task


def resplit(cache: Cache, frame: pd.DataFrame, task: Task, draw: int) -> pd.DataFrame:
    """`frame`, which is indexed by position in the cache, split as `extract` splits it but with another seed.

    A user's own split may be by time or by site, which a random one would break, so it is never replaced.
    """
    labels = cache.labelled_table["label"]
    stored = cache.table["split"].groupby(cache.image_keys).first()
    is_stored = frame["split"].to_numpy() == stored[cache.image_keys[frame.index]].to_numpy()
    # A row that was labelled since has had to be split since.
    is_stored |= (labels.iloc[frame.index] == "").to_numpy() & (labels != "").any()
    if not cache.index.manifest.own_split or not is_stored[frame["label"] != ""].all():
        raise FeatcacheError(
            "--draws makes other splits only if featcache made the cache's, from a table without `split`; add --shots "
            "or --imbalance to draw training rows within this split, or extract with --replace without that column."
        )
    rows = frame.assign(split="").reset_index(drop=True)
    groups = row_groups(cache.copies[frame.index], rows, cache.index.manifest.group)
    groups, keys = linked_by_text(groups, rows, task, [SHARE, SHARE]), cache.image_keys[frame.index].tolist()
    table = assign_splits(Table(rows, task, cache.root, []), keys, groups, seed=draw)
    return table.frame.set_axis(frame.index)
