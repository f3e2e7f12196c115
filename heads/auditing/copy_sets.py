"""Sets of near copies, as `extract` found them, and what is amiss in each."""

import numpy as np
import pandas as pd

from featcache.data.tables.name_lists import in_order


def copy_sets(rows: pd.DataFrame, copies: np.ndarray) -> pd.DataFrame:
    """Each row's `copy_set` from 1, or NA if it has no copy, and whether that set has `mixed_labels` or `mixed_splits`.

    `copies` [rows] is equal for near copies. Unlabelled rows neither train nor score, so they make no set mixed.
    """
    repeated = np.bincount(copies)[copies] > 1
    numbers = pd.Series(pd.NA, rows.index, "Int64")
    numbers[repeated] = pd.factorize(copies[repeated])[0] + 1
    labels = in_order(rows["label"])
    known = pd.DataFrame({"mixed_labels": labels, "mixed_splits": rows["split"]}).where(labels != "")
    return (known.groupby(copies).transform("nunique") > 1).assign(copy_set=numbers)
