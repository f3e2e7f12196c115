"""Filters and warps for stacks of small square images, float32 [n, side, side].

Coordinates run from -1 to 1 across an image, whatever its side. A warp is an affine matrix [3, 3] on (x, y, 1).
"""

from collections.abc import Callable
from functools import cache

import numpy as np


def centres(side: int) -> np.ndarray:
    """The coordinates of the pixels along one axis."""
    return (2 * np.arange(side, dtype=np.float32) + 1) / side - 1


@cache
def grid(side: int) -> np.ndarray:
    """The (x, y, 1) of every pixel, as [3, side * side]."""
    x, y = np.meshgrid(centres(side), centres(side))
    return np.stack([x, y, np.ones_like(x)]).reshape(3, -1)


@cache
def gaussian(side: int, new_side: int, deviation: float) -> np.ndarray:
    """The matrix [side, new_side] that blurs and resamples one axis."""
    weights = np.exp(-0.5 * ((centres(side)[:, None] - centres(new_side)) * side / 2 / deviation) ** 2)
    weights[weights < 1e-6] = 0  # subnormal numbers would slow the products down
    return weights / weights.sum(0)


def blurred(images: np.ndarray, deviation: float, side: int | None = None) -> np.ndarray:
    """A Gaussian blur of `deviation` pixels, sampled at a new `side` if one is given."""
    weights = gaussian(images.shape[-1], side or images.shape[-1], deviation)
    return weights.T @ (images @ weights)


def detail(images: np.ndarray, deviation: float, floor: float) -> np.ndarray:
    """High-pass filter the images by subtracting a blur of `deviation` pixels, and divide by the local contrast.

    The division makes an outline or a stamp count no more than faint texture does. Contrast below `floor` grey levels
    is taken for noise, and stays small.
    """
    fine = images - blurred(images, deviation)
    return fine / np.sqrt(blurred(fine * fine, 2.5) + floor**2)


def centred(images: np.ndarray) -> np.ndarray:
    return images - images.mean((1, 2), keepdims=True)


def mean_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("nij,nij->n", first, second) / (first.shape[1] * first.shape[2])


def rms(images: np.ndarray) -> np.ndarray:
    """Each image's root mean square. It is never quite zero, so it can be divided by."""
    return np.sqrt(mean_product(images, images) + 1e-6)


def correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return mean_product(first, second) / (rms(first) * rms(second))


def warped(images: np.ndarray, warps: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Samples each image bilinearly at its warp of the grid, and says which of the samples lie inside it.

    The outermost pixels count as outside, because filters distort them and a shifted copy may have a border there.
    """
    count, size = images.shape[:2]
    places = warps[:, :2].transpose(1, 0, 2) @ grid(side)
    inside = (np.abs(places) < 1 - 2 / size).all(0)
    places = np.clip(places * (size / 2) + (size - 1) / 2, 0, size - 1.001)
    corner = np.floor(places)
    across, down = places - corner
    index = (corner[1] * size + corner[0]).astype(np.intp) + np.arange(count)[:, None] * size**2
    flat = images.ravel()
    upper, right, lower, far = (flat[offset:].take(index) for offset in (0, 1, size, size + 1))
    upper += across * (right - upper)
    lower += across * (far - lower)
    upper += down * (lower - upper)
    return upper.reshape(count, side, side), inside.reshape(count, side, side)


def batched(function: Callable[..., np.ndarray], size: int, *arrays: np.ndarray) -> np.ndarray:
    """Call `function` on `size` rows of the arrays at a time, and concatenate the results.

    Batches bound the memory and keep the work in the processor's cache. Empty arrays lead to one call with no rows.
    """
    starts = range(0, max(1, len(arrays[0])), size)
    return np.concatenate([function(*(array[start : start + size] for array in arrays)) for start in starts])
