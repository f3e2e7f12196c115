"""Whether a JPEG's draft, which is its decoding at a half, quarter or eighth of the size, may stand for it.

A draft averages squares of pixels. That turns fine regular texture into moiré, where a proper resize leaves an even
tone. Irregular or wavy texture shows in the file's size. Straight stripes and grids compress well, but they leave
sharp peaks in the draft's spectrum. An image with either sign is decoded whole.
"""

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

MOST_DETAIL = 5.0
"""Bits per pixel, times the root of the mean quantisation step, which makes it much the same at any quality."""
MOST_PEAK = 16
"""A tile's highest peak over its root mean square. Edges reach about 15, and a pure wave about 27."""
LEAST_PEAK = 50
"""Below this, a peak is the rounding of a flat area. It is a wave of 0.4 grey levels with a period of 4 pixels."""
PERIODIC_SHARE = 0.07
"""The share of tiles that must be periodic. A smaller patch of texture hardly changes the features."""

_TILE, _MOST_TILES = 64, 8  # pixels, and tiles along a side
_WINDOW = np.outer(np.hanning(_TILE), np.hanning(_TILE)).astype(np.float32)
_FREQUENCY = np.hypot(np.fft.fftfreq(_TILE)[:, None], np.fft.rfftfreq(_TILE)).astype(np.float32)


def is_detailed(header: JpegImageFile, size: int) -> bool:
    """Whether a file of `size` bytes spends more on fine detail than smooth photos do."""
    step = np.mean(next(iter(header.quantization.values())))
    return bool(8 * size / (header.width * header.height) * step**0.5 > MOST_DETAIL)


def is_periodic(draft: np.ndarray) -> bool:
    """Whether part of uint8 [height, width, 3] repeats itself."""
    import torch  # an extraction with nothing to compute imports this module, and must stay quick

    if min(draft.shape[:2]) < _TILE:
        return False
    tops, lefts = (np.linspace(0, side - _TILE, min(side // _TILE, _MOST_TILES), dtype=int) for side in draft.shape[:2])
    tiles = np.array([draft[top : top + _TILE, left : left + _TILE, 1] for top in tops for left in lefts], np.float32)
    tiles -= tiles.mean((1, 2), keepdims=True)
    # A photo's amplitudes fall in proportion to the frequency, so this makes its spectrum flat.
    spectra = np.abs(torch.fft.rfft2(torch.from_numpy(tiles * _WINDOW)).numpy()) * _FREQUENCY
    peaked = spectra.max((1, 2)) > np.maximum(LEAST_PEAK, MOST_PEAK * np.sqrt(np.square(spectra).mean((1, 2))))
    return bool(peaked.mean() > PERIODIC_SHARE)
