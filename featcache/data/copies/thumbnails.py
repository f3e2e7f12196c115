"""The thumbnail on which the search for near copies works: 32 by 32 grey levels, followed by 8 by 8 chroma values.

Caches store these bytes, so their layout and meaning are part of the cache's format.
"""

import numpy as np
from PIL import Image

from featcache.data.copies.filters import blurred, detail

SIDE = 32
SKETCH_SIDE = 16
COLOUR_SIDE = 8
THUMBNAIL_BYTES = SIDE**2 + 2 * COLOUR_SIDE**2


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Reduces uint8 RGB pixels [height, width, 3] of any size to uint8 [THUMBNAIL_BYTES]."""
    height, width = pixels.shape[:2]
    # numpy averages whole rows several times faster than Pillow can read them. 256 rows still fit in uint16.
    step = min(max(1, height // (2 * SIDE)), 256)
    bands = pixels[height % step // 2 :][: height - height % step].reshape(-1, step, width, 3)
    image = Image.fromarray((bands.sum(1, dtype=np.uint16) // step).astype(np.uint8))
    image = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=2)
    _, blue, red = image.reduce(SIDE // COLOUR_SIDE).convert("YCbCr").split()
    return np.frombuffer(image.convert("L").tobytes() + blue.tobytes() + red.tobytes(), np.uint8)


def greys(thumbnails: np.ndarray) -> np.ndarray:
    """The grey levels, as float32 [n, SIDE, SIDE]."""
    return thumbnails[:, : SIDE**2].reshape(-1, SIDE, SIDE).astype(np.float32)


def colours(thumbnails: np.ndarray) -> np.ndarray:
    """The blue and red chroma, as float32 [n, 2, COLOUR_SIDE, COLOUR_SIDE]. Both are zero for grey."""
    return thumbnails[:, SIDE**2 :].reshape(-1, 2, COLOUR_SIDE, COLOUR_SIDE).astype(np.float32) - 128


def sketches(thumbnails: np.ndarray) -> np.ndarray:
    """Return the sketches, int8 [n, SKETCH_SIDE, SKETCH_SIDE]: high-pass images for lookup and first alignment."""
    coarse = detail(blurred(greys(thumbnails), 1, SKETCH_SIDE), 1.6, floor=6)
    return np.clip(np.rint(32 * coarse), -127, 127).astype(np.int8)
