"""Groups of near copies."""

import numpy as np

from featcache.copies.thumbnails import SIDE


def find_copies(thumbnails: np.ndarray) -> np.ndarray:
    """Gives each thumbnail a number, which is the same for near copies."""
    coarse = thumbnails.reshape(-1, 8, SIDE // 8, 8, SIDE // 8).mean((2, 4), dtype=np.float32).reshape(-1, 64)
    coarse -= coarse.mean(1, keepdims=True)
    coarse /= np.linalg.norm(coarse, axis=1, keepdims=True) + 1e-6
    groups = np.arange(len(coarse), dtype=np.int64)
    for row in range(1, len(coarse)):
        likeness = coarse[:row] @ coarse[row]
        if likeness.max() > 0.97:
            groups[row] = groups[likeness.argmax()]
    return groups
