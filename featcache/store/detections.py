"""From a detector's confidences to the names of the objects that it found."""

from collections.abc import Sequence

import numpy as np

CONFIDENT = 0.7
"""An object counts as found above this confidence. docs/detector.md has the measurements behind it."""


def found_objects(confidences: np.ndarray, names: Sequence[str]) -> list[list[str]]:
    """For each row of `confidences` [rows, names], the names that were found, the most confident first."""
    found = (np.flatnonzero(row > CONFIDENT) for row in confidences)
    return [
        [names[at] for at in some[np.argsort(-row[some], kind="stable")]]
        for row, some in zip(confidences, found, strict=True)
    ]
