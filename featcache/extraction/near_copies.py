"""Marking each row with the near copies of its image, from the thumbnails that the cache holds."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.data.copies import find_copies, thumbnail
from featcache.data.images import BadImage
from featcache.data.images.ranges import PixelRange
from featcache.encoders.runtime.decoding import decode
from featcache.extraction.scanning import read_image
from featcache.progress import Progress
from featcache.store.index import COPY, Index, thumbnail_shelf
from featcache.store.shards import EXACT, among
from featcache.store.writer import Writer

DECODED_SIDE = 448
"""The size at which images are decoded for a typical backbone, so that these thumbnails match the others."""


def known_copies(rows: pd.DataFrame, earlier: Index | None, pixel_range: PixelRange) -> pd.Series | None:
    """Each row's `COPY` value from the cache, or None if the near copies must be looked for again."""
    if earlier is None or COPY not in earlier.rows:
        return None
    if thumbnail_shelf(pixel_range) != thumbnail_shelf(earlier.manifest.pixel_range):
        return None
    old = earlier.rows
    if rows["picture"].equals(old["picture"]) and rows["reason"].equals(old["reason"]):
        return old[COPY]
    old = old[old["reason"] == ""].drop_duplicates("picture")
    if not among(rows["picture"][rows["reason"] == ""], old["picture"]).all():
        return None
    return _by_image_key(rows, old[COPY].set_axis(old["picture"]))


def store_thumbnails(
    writer: Writer, rows: pd.DataFrame, root: Path, pixel_range: PixelRange, progress: Progress
) -> int:
    """Make the thumbnails that the cache lacks, and return their number.

    They usually come with an image's features, so this is needed only after damage or for a cache of format 1.
    """
    usable, count = rows[rows["reason"] == ""].drop_duplicates("picture"), 0
    lacking = usable[writer.shelf(thumbnail_shelf(pixel_range)).lacks(usable["picture"])]
    if lacking.empty:
        return 0

    def made(key: str, file: str) -> np.ndarray | None:
        with suppress(BadImage, OSError):  # it changed just now, which the next extraction will see
            return thumbnail(decode(read_image(root / file, key), DECODED_SIDE, pixel_range))
        return None

    with progress.bar("Thumbnails", len(lacking)) as advance, ThreadPoolExecutor(4) as pool:
        for start in range(0, len(lacking), 256):
            keys, files = (lacking[column].iloc[start : start + 256].tolist() for column in ("picture", "file"))
            for key, pixels in zip(keys, pool.map(made, keys, files), strict=True):
                if pixels is not None:
                    writer.add(thumbnail_shelf(pixel_range), EXACT, [key], [pixels[None]])
                    count += 1
            advance(len(keys))
    writer.publish()
    return count


def found_copies(writer: Writer, rows: pd.DataFrame, pixel_range: PixelRange) -> pd.Series:
    """Each row's `COPY`: the first key among its image and that image's near copies."""
    shelf = writer.shelf(thumbnail_shelf(pixel_range))
    keys = rows["picture"][rows["reason"] == ""].drop_duplicates().sort_values()
    positions = shelf.find(keys)
    keys = keys[positions >= 0]
    numbers = find_copies(shelf.read(positions[positions >= 0])[0]) if len(keys) else np.zeros(0, int)
    return _by_image_key(rows, keys.groupby(numbers).transform("first").set_axis(keys))


def _by_image_key(rows: pd.DataFrame, copies: pd.Series) -> pd.Series:
    return rows["picture"].map(copies).fillna(rows["picture"]).astype(str)
