"""The few bytes that stand for an image when near copies are sought."""

import numpy as np
from PIL import Image

SIDE = 32
THUMBNAIL_BYTES = SIDE * SIDE


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Reduces uint8 RGB pixels of any size to `THUMBNAIL_BYTES` bytes."""
    grey = Image.fromarray(pixels).convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).ravel()
