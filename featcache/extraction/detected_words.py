"""A classification table that has no words takes the names of its images' detected objects as its words."""

from dataclasses import replace

import numpy as np

from featcache.progress import Progress
from featcache.store.detections import found_objects
from featcache.store.index import Index
from featcache.store.writer import Writer


def with_detected_words(index: Index, writer: Writer, progress: Progress) -> Index:
    """`index`, whose table is as the user gave it, with those words. The detector must have seen its usable rows."""
    detector, table = index.manifest.detector, index.table
    if detector is None or index.manifest.task.paired:
        return index
    shelf, words = writer.shelf(detector.shelf("vectors")), np.full(len(table), "", object)
    positions = shelf.find(index.rows["picture"])
    usable = (index.rows["reason"] == "").to_numpy() & (positions >= 0)
    confidences = shelf.read(positions[usable], np.float32)[0]
    words[usable] = ["|".join(names) for names in found_objects(confidences, detector.objects)]
    given = (table["words"] != "").to_numpy()
    if (given & usable & (table["words"].to_numpy(object) != words)).any():  # an exported table has only the detected
        progress.note(f"The table has words of its own, so the objects that {detector.name} found are not its words.")
        return index
    progress.note(
        f"Taking the objects that {detector.name} found as the words, as the table has none; "
        f"it found some in {(words != '').sum():,} of {usable.sum():,} rows."
    )
    return replace(index, table=table.assign(words=words).astype({"words": str}))
