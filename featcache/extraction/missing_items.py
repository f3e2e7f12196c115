"""What a cache lacks: the difference between what its table and encoders call for and what is on its shelves."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from featcache.kinds import Setting, feature_kind
from featcache.ranks import Share
from featcache.store import EncoderRecord
from featcache.store.shards import among, text_keys
from featcache.store.writer import Writer


class ImageWork(NamedTuple):
    """Images that lack the same things, and so can be read once for all of them."""

    lacking: dict[str, dict[str, Setting]]  # the feature kinds and their settings, by backbone
    files: dict[str, str]  # by key


def image_work(
    writer: Writer,
    records: Iterable[EncoderRecord],
    rows: pd.DataFrame,
    training: np.ndarray,
    exact: bool,
    share: Share,
) -> list[ImageWork]:
    usable = (rows["reason"] == "").to_numpy()
    pictures = rows[usable].drop_duplicates("picture")
    pictures = pictures[np.broadcast_to(share.of(pictures["picture"]), len(pictures))]
    keys = pictures["picture"]
    wants, lacks = [], []
    for record in records:
        for kind, setting in record.image_kinds.items() if record.source else ():
            lacking = writer.shelf(record.shelf(kind)).lacks(keys, exact=exact)
            if feature_kind(kind).training_only:
                lacking &= among(keys, rows["picture"][usable & training])
            wants.append((record.name, kind, setting))
            lacks.append(lacking)

    matrix = np.stack(lacks, axis=1)
    todo = np.flatnonzero(matrix.any(axis=1))
    groups: dict[bytes, dict[str, str]] = defaultdict(dict)
    for key, file, row in zip(
        keys.iloc[todo].tolist(), pictures["file"].iloc[todo].tolist(), matrix[todo], strict=True
    ):
        groups[row.tobytes()][key] = file
    work = []
    for pattern, files in groups.items():
        by_backbone: dict[str, dict[str, Setting]] = defaultdict(dict)
        for name, kind, setting in compress(wants, pattern):
            by_backbone[name][kind] = setting
        work.append(ImageWork(dict(by_backbone), files))
    return work


def text_work(
    writer: Writer, record: EncoderRecord, strings: dict[str, list[str]], exact: bool, share: Share
) -> dict[str, list[str]]:
    """The strings that a text encoder has yet to encode, for the kinds that have any."""
    work = {}
    for kind, texts in record.text_items(strings).items():
        keys = text_keys(texts)
        lacking = writer.shelf(record.shelf(kind)).lacks(keys, exact=exact) & share.of(keys)
        if lacking.any():
            work[kind] = [texts[position] for position in np.flatnonzero(lacking)]
    return work
