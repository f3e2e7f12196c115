"""Work on many small images runs in batches, which bounds its memory and keeps it in the processor's cache."""

from collections.abc import Callable

import numpy as np


def batched(function: Callable[..., np.ndarray], size: int, *arrays: np.ndarray) -> np.ndarray:
    """Calls `function` on `size` rows of the arrays at a time, and joins the results. No rows make one empty call."""
    starts = range(0, max(1, len(arrays[0])), size)
    return np.concatenate([function(*(array[start : start + size] for array in arrays)) for start in starts])
