"""Which rows of a cache are one group."""

import numpy as np
import pandas as pd

from featcache.data.groups.linking import linked
from featcache.data.groups.subjects import subject_columns, subjects
from featcache.store.index import COPY, IMPORTED, Manifest

FEWEST_VECTORS = 10
"""Imported features with fewer different vectors than this are categories, so equal vectors are not copies."""


def image_groups(manifest: Manifest, rows: pd.DataFrame) -> np.ndarray:
    """A number for each row, equal for an image and its near copies.

    In a cache without images, rows with equal features count as copies. One of several imported feature sets may be
    only metadata, so a match in that set alone counts only if its vectors are seldom repeated.
    """
    keys = [rows[COPY if COPY in rows else "picture"]]
    if names := [IMPORTED + record.name for record in manifest.backbones if not manifest.has_images]:
        vectors = rows.groupby(names, sort=False).ngroup()
        keys += [vectors] * bool(vectors.max() + 1 >= FEWEST_VECTORS)
        keys += [
            rows[name] for name in names if names[1:] and rows[name].nunique() >= max(FEWEST_VECTORS, len(rows) / 10)
        ]
    return linked(keys)


def row_groups(images: np.ndarray, frame: pd.DataFrame, stated: str | None) -> np.ndarray:
    """[rows] numbers: the groups of `images`, joined by the subjects that the rows of `frame` name."""
    return linked([images, *(subjects(frame[column]) for column in subject_columns(frame, stated))])
