"""Settling a cache's pixel range: the one given, the one that it has, or one found from its deep images.

The images that are measured are those with the lowest content keys. So the result depends neither on the order of the
rows nor on the files' names, and the ranks of `torchrun` agree without talking.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from featcache.data.images import BadImage
from featcache.data.images.ranges import Extent, PixelRange, Range, changes_reading, extent_of, range_of, spelled
from featcache.data.images.samples import read_samples
from featcache.extraction.request import Asked
from featcache.extraction.scanning import read_image, set_aside
from featcache.progress import Progress
from featcache.store.index import DEPTH, Index
from featcache.store.shards import among

MEASURED = 200
"""The number of deep images that are measured to find a data set's range."""
FEWEST_LEVELS = 8
FAR = 0.25
"""An image lies far outside a range if it goes beyond it by this share of the range's width."""


class Ranging:
    """Chooses the pixel range of one extraction.

    It remembers what it has measured and printed, because an extraction asks for the range again once it holds the
    lock.
    """

    def __init__(self, asked: Asked, root: Path, progress: Progress) -> None:
        self._asked, self._root, self._progress = asked, root, progress
        self._extents: dict[str, Extent | None] = {}
        self._settled: list[PixelRange] = []

    def settle(self, rows: pd.DataFrame, earlier: Index | None) -> PixelRange:
        """The range for these rows. Those whose deep images turn out to be unreadable are set aside, in place."""
        if self._asked is None:
            return None
        stored = earlier.manifest.pixel_range if earlier else "plain"
        deep = rows[(rows[DEPTH] == "deep") & (rows["reason"] == "")].drop_duplicates("picture")
        wanted = stored if self._asked == "auto" else self._asked
        if earlier and isinstance(stored, tuple) and wanted == stored:
            deep = deep[~among(deep["picture"], earlier.rows["picture"][earlier.rows["reason"] == ""])]
        extents = self._measured(deep, rows)
        span: PixelRange
        if isinstance(wanted, tuple) and (extents or isinstance(stored, tuple)):
            span, reason = wanted, "as this cache has it" if self._asked == "auto" else "as given"
        elif extents:
            span, reason = range_of(list(extents.values()))
            reason = f"as {reason}" + (f" in a sample of {MEASURED}" if len(deep) > MEASURED else "")
        else:
            span = "8-bit" if stored == "8-bit" or (rows[DEPTH][rows["reason"] == ""] != "").any() else "plain"
        if span in self._settled:
            return span
        self._settled.append(span)
        if isinstance(span, tuple):
            self._progress.note(
                f"Deep images are scaled from the range {spelled(span)}, {reason}; --pixel-range sets another."
            )
            self._warn_of_misfits(span, extents)
        if earlier and earlier.manifest.has_images and stored != span and changes_reading(span):
            self._progress.warn(
                "The cache was not made with this reading of deep and multichannel images, so its image features "
                "are computed again; train your heads again on them."
            )
        return span

    def _measured(self, deep: pd.DataFrame, rows: pd.DataFrame) -> dict[str, Extent]:
        """Measure the readable images with the lowest keys, and return their extents by file."""
        reasons: dict[str, str] = {}

        def measure(key: str, file: str) -> Extent | None:
            try:
                if key not in self._extents:
                    samples = read_samples(read_image(self._root / file, key))
                    self._extents[key] = extent_of(samples) if samples else None
            except (BadImage, OSError) as error:
                reasons[key] = getattr(error, "strerror", None) or str(error)
            return self._extents.get(key)

        extents: dict[str, Extent] = {}
        waiting = deep.sort_values("picture")
        with ThreadPoolExecutor(4) as pool:
            while len(waiting) and (lacking := MEASURED - len(extents)):
                # They are read in the table's order, which is the quick one within an archive.
                batch, waiting = waiting.iloc[:lacking].sort_index(), waiting.iloc[lacking:]
                found = zip(batch["file"], pool.map(measure, batch["picture"], batch["file"]), strict=True)
                extents |= {file: extent for file, extent in found if extent}
        set_aside(rows, reasons)
        return extents

    def _warn_of_misfits(self, span: Range, extents: dict[str, Extent]) -> None:
        low, high = span
        width = high - low
        misfits = {
            f"go far outside the range {spelled(span)} and are clipped": [
                file for file, each in extents.items() if max(low - each.low, each.high - high) > FAR * width
            ],
            f"keep fewer than {FEWEST_LEVELS} grey levels in the range {spelled(span)}": [
                file for file, each in extents.items() if 0 < 255 * (each.high - each.low) < (FEWEST_LEVELS - 1) * width
            ],
        }
        for fault, files in misfits.items():
            if files:
                example = extents[files[0]]
                self._progress.warn(
                    f"{len(files)} of {len(extents)} deep images measured {fault}, such as {files[0]} "
                    f"({example.low:.6g} to {example.high:.6g}); bring the images to one scale, or extract and train "
                    "with another --pixel-range."
                )
