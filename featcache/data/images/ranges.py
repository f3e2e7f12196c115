"""The pixel range from which all deep images of a data set are scaled: its low end becomes black, its high end white.

A deep image has more than 8 bits, signed integers or floats. Each one gives an `Extent`, and the extents together give
the range. Both steps drop outliers by the same rule: they find a core interval that outliers cannot affect, and keep
only the values that lie within one core width of it.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from featcache.data.images.samples import Samples
from featcache.errors import FeatcacheError

Range = tuple[float, float]
PixelRange = Range | Literal["plain", "8-bit"] | None
"""How a cache or a run reads images.

With deep images, it is their `Range`. Without any, it is "8-bit" if some images have that `Depth`, and otherwise
"plain". Caches of format 1 have None, with which Pillow reads every file and deep grey is scaled by the range of its
type.
"""

_MEASURED_PIXELS = 250_000
_FILL_VALUES = (-9999, -32767, -32768, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1)
"""These stand for no data or for a saturated pixel in many files that do not declare it."""
_HUGE = 1e30
_ODD_IMAGES = 0.02
_SHIFTS = (2, 4, 8, 16, 32, 64, 128, 256, 257)


class Extent(NamedTuple):
    """The lowest and highest value of one image, ignoring hot, dead and missing pixels."""

    low: float
    high: float
    step: int
    """The greatest common divisor of the values, or 0 if they are not whole numbers."""


def parse_range(given: str | Sequence[float]) -> Range:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -_HUGE < low < high < _HUGE:
        raise FeatcacheError(
            f"The pixel range {given!r} is not two increasing numbers; give the values for black and for white, "
            "such as --pixel-range 0,4095 (in Python, pixel_range=(0, 4095))."
        )
    return low, high


def spelled(span: Range) -> str:
    """The range as `--pixel-range` takes it, to the last digit."""
    return ",".join(repr(float(end)).removesuffix(".0") for end in span)


def changes_reading(pixel_range: PixelRange) -> bool:
    """Whether some images are read in another way than in format 1."""
    return pixel_range not in (None, "plain")


def extent_of(samples: Samples) -> Extent | None:
    """Return the image's extent, or None if all pixels are missing. A large image is sampled in strips of 16 rows."""
    height, width = samples.values.shape[:2]
    rows = np.arange(height) // 16 % math.ceil(height * width / _MEASURED_PIXELS) == 0
    stored = samples.values[rows]
    values = stored.astype(np.float64)
    values[_missing(stored, samples.no_data)] = np.nan
    if samples.alpha is not None:
        values[samples.alpha[rows] == 0] = np.nan
    if np.isnan(values).all():
        return None
    unfilled = np.where(np.isin(values, _FILL_VALUES), np.nan, values)
    if np.fmin.reduce(unfilled, None) < np.fmax.reduce(unfilled, None):  # in a mask, the fill values are the data
        values = unfilled
    kept = values[~np.isnan(values)]
    low, high = np.quantile(kept, (0.05, 0.95))  # covers images of noise or thin lines, which fill no patch
    low, high = min(low, -_highest_patch(-values)), max(high, _highest_patch(values))
    kept = kept[_near(kept, low, high)] if low < high else kept
    step = int(np.gcd.reduce(kept.astype(np.int64))) or 1 if np.abs(kept).max() < 2**53 and not (kept % 1).any() else 0
    return Extent(float(kept.min()), float(kept.max()), step)


def range_of(extents: Sequence[Extent]) -> tuple[Range, str]:
    """The range for images of these extents, in any order, and the reason for it.

    A usual range is preferred to the measured one, so that other images from the same instrument fit it too.
    """
    extents = [extent for extent in extents if extent.low < extent.high] or extents or [Extent(0, 0, 0)]
    lows, highs, steps = map(np.array, zip(*extents, strict=True))
    core = np.quantile(lows, _ODD_IMAGES, method="lower"), np.quantile(highs, 1 - _ODD_IMAGES, method="higher")
    low, high = float(lows[_near(lows, *core)].min()), float(highs[_near(highs, *core)].max())
    step = int(np.gcd.reduce(steps)) if steps.all() else 0
    measured = f"their values run from {low:.6g} to {high:.6g}"
    if low >= 0 and step in _SHIFTS and 32 <= high / step <= 255:
        return (0.0, 255.0 * step), f"their values are 8-bit ones times {step}"
    usual = [(0, 2**bits - 1) for bits in ((1, *range(8, 17)) if step else (1, 8, 16))] + [(-(2**15), 2**15 - 1)]
    for bottom, top in usual:
        filled = (high - low) / (top - bottom)
        if bottom <= low and high <= top and (filled >= (0.75 if bottom else 0.25) or not filled or step * top == 255):
            fit = f", which fits {(top - bottom).bit_length()} bits" if step else ""
            return (float(bottom), float(top)), measured + fit
    if low == high:
        return (low, low + abs(low)), measured
    digits = 3 - math.floor(math.log10(high - low))
    return (round(low, digits) + 0.0, round(high, digits) + 0.0), measured


def scaled(samples: Samples, span: Range | None) -> np.ndarray:
    """Scale the values from `span` to uint8, with missing ones black. Without `span`, use the image's own range."""
    stored = samples.values
    if stored.dtype == np.uint8:
        levels, missing = stored.copy(), None
    else:
        low, high = span or range_of([extent] if (extent := extent_of(samples)) else [])[0]
        with np.errstate(all="ignore"):
            values = stored.astype(np.result_type(stored.dtype, np.float32))
            values -= low
            values *= 255 / (high - low)
            levels = values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
        missing = _missing(stored, samples.no_data)
    if samples.zero_is_white:
        np.invert(levels, out=levels)
    if missing is not None:
        levels[missing] = 0
    return levels


def _missing(stored: np.ndarray, no_data: float | None) -> np.ndarray:
    with np.errstate(all="ignore"):
        missing = ~(np.abs(stored) < _HUGE) if stored.dtype.kind == "f" else np.zeros(stored.shape, bool)
        return missing if no_data is None else missing | (stored == no_data)


def _highest_patch(values: np.ndarray) -> float:
    """The highest value that a whole patch of 3 by 3 pixels reaches, which hot pixels and hot lines do not raise."""
    for _ in range(2):
        values = np.minimum(values[1:], values[:-1])
        values = np.minimum(values[:, 1:], values[:, :-1])
    return float(np.fmax.reduce(values, None, initial=-np.inf))


def _near(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return (values >= low - (high - low)) & (values <= high + (high - low))
