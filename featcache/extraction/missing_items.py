"""What a cache lacks: the difference between what its table and encoders call for and what is on its shelves."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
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
    writer: Writer, records: Iterable[EncoderRecord], rows: pd.DataFrame, exact: bool, share: Share
) -> list[ImageWork]:
    """What this rank has yet to compute. `rows` are the usable ones, and their column `trains` marks training rows."""
    images = rows.drop_duplicates("picture")
    images = images[np.broadcast_to(share.of(images["picture"]), len(images))]
    keys, lacks = images["picture"], {}
    for record in records:
        for kind, setting in record.image_kinds.items() if record.source else ():
            due = among(keys, rows["picture"][rows["trains"]]) if feature_kind(kind).training_only else True
            lacks[record.name, kind, setting] = writer.shelf(record.shelf(kind)).lacks(keys, exact=exact) & due

    work, todo = [], np.any(list(lacks.values()), axis=0)
    for lacked, group in images[todo].groupby([lacking[todo] for lacking in lacks.values()], sort=False):
        wants: dict[str, dict[str, Setting]] = defaultdict(dict)
        for name, kind, setting in compress(lacks, lacked):
            wants[name][kind] = setting
        work.append(ImageWork(dict(wants), dict(zip(group["picture"].tolist(), group["file"].tolist(), strict=True))))
    return work


def text_work(
    writer: Writer, record: EncoderRecord, strings: Mapping[str, list[str]], exact: bool, share: Share
) -> dict[str, list[str]]:
    """The strings that a text encoder has yet to encode, for the kinds that have any."""
    work = {}
    for kind, texts in record.text_items(strings).items():
        keys = text_keys(texts)
        lacking = writer.shelf(record.shelf(kind)).lacks(keys, exact=exact) & share.of(keys)
        if lacking.any():
            work[kind] = [texts[position] for position in np.flatnonzero(lacking)]
    return work
