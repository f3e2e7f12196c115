"""The distance between two aligned images: about 0.02 for copies, and 0.5 or more for unrelated images.

It is one minus the correlation of their fine detail, plus penalties for differences that the correlation misses. Most
penalties are bounded. They keep a pair from counting as certain copies, but the pair can still be grouped if nothing
else in the data set is nearly as close (see `clustering.py`). The constants were set with `benchmarks/copies.py`.
"""

import numpy as np

from featcache.data.copies.aligning import aligned, motion, overlap
from featcache.data.copies.filters import batched, blurred, centred, correlation, detail, rms, warped
from featcache.data.copies.thumbnails import COLOUR_SIDE, colours, greys

COMPARED_SIDE = 28
LEAST_AGREEMENT = 0.7
"""Pairs whose aligned sketches correlate less are not worth the full comparison."""
MOST_MOTION = 1.6


def ramp(values: np.ndarray, start: float, end: float) -> np.ndarray:
    """Runs from 0 at `start` to 1 at `end`, and is level beyond them."""
    return np.clip((values - start) / (end - start), 0, 1)


def fine_detail(images: np.ndarray, smoothing: float) -> np.ndarray:
    return detail(blurred(images, smoothing), 1.3, floor=4)


def shading(images: np.ndarray) -> np.ndarray:
    """The share of pixels that have a middle tone without lying on a steep edge.

    It is about 0.5 for a photograph, 0.1 for a product on white, and 0 for a digit or a silhouette.
    """
    low, high = images.min((1, 2), keepdims=True), images.max((1, 2), keepdims=True)
    tones = (images - low) / (high - low + 1)
    slope = np.abs(tones[:, 2:, 1:-1] - tones[:, :-2, 1:-1]) + np.abs(tones[:, 1:-1, 2:] - tones[:, 1:-1, :-2])
    return (slope < 1.2 * np.minimum(tones, 1 - tones)[:, 1:-1, 1:-1] - 0.1).mean((1, 2))


def spot_penalty(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Penalise a large difference in one place, as between two animals in front of the same background."""
    first, second = (centred(blurred(images, 2, COMPARED_SIDE // 2)[:, 1:-1, 1:-1]) for images in (first, second))
    difference = first / rms(first)[:, None, None] - second / rms(second)[:, None, None]
    return 0.22 * ramp(np.abs(difference).max((1, 2)), 0.3, 2.5)


def chroma(thumbnails: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """The warped blue and red planes, one above the other. Taking away their means removes a colour cast."""
    planes = colours(thumbnails).reshape(-1, COLOUR_SIDE, COLOUR_SIDE)
    return centred(warped(planes, warps.repeat(2, 0), 6)[0]).reshape(-1, 12, 6)


def colour_penalty(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Penalise different chroma, as in one product in two colours. The penalty for a greyscale copy is small."""
    weaker = np.minimum(rms(first), rms(second))
    overall = rms(first - second) ** 2 / (rms(first) ** 2 + rms(second) ** 2 + 4)
    spot = np.abs(first - second).max((1, 2)) / (weaker + 5)
    return np.where(weaker < 0.05, 0.01, 0.11) * (ramp(overall, 0.2, 1.2) + ramp(spot, 1, 2.5))


def silhouette_penalty(first: np.ndarray, second: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Penalise changes of position, size and contrast. Silhouettes need this, as any two discs can be aligned."""
    contrast = np.abs(np.log(rms(centred(first)) / rms(centred(second))))
    return np.minimum(2 * motion(warps) + np.minimum(contrast, 0.04), 0.25)


def compared(moving: np.ndarray, fixed: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """The distances between thumbnails that `warps` already align roughly."""
    first, second = greys(moving), greys(fixed)
    shaded = np.maximum(shading(first), shading(second))
    warps = aligned(fine_detail(first, 0.85), fine_detail(second, 0.85), warps, steps=2)
    window = overlap(warps)
    first, second = warped(first, warps @ window, COMPARED_SIDE)[0], warped(second, window, COMPARED_SIDE)[0]
    details = fine_detail(first, 0.5), fine_detail(second, 0.5)
    mismatch = 1 - correlation(*details)
    # Where an outline makes up most of the detail, different objects of one shape have a small mismatch too.
    outline_penalty = ramp(shaded, 0.3, 0.1) * np.minimum(2 * mismatch, 0.04)
    # Flat images and gradients hold no evidence. The margin is left out because a blur bends a gradient there.
    blank_penalty = ramp(np.maximum(*(rms(images[:, 3:-3, 3:-3]) for images in details)), 0.12, 0)
    distance = (
        mismatch
        + outline_penalty
        + blank_penalty
        + spot_penalty(first, second)
        + colour_penalty(chroma(moving, warps @ window), chroma(fixed, window))
        + ramp(shaded, 0.012, 0) * silhouette_penalty(first, second, warps)
        + (motion(warps) > MOST_MOTION)
    )
    # Very short distances are mostly resampling error. Ranking them by motion links a video's frames in their order.
    return np.maximum(distance, 0.02 + 0.005 * motion(warps))


def distances(thumbnails: np.ndarray, sketched: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The distance of each of the `candidates.PAIR`s, or infinity if its sketches do not agree."""
    moving, fixed = sketched[pairs["moving"]].astype(np.float32), sketched[pairs["fixed"]].astype(np.float32)
    warps = aligned(moving, fixed, pairs["warp"], steps=4)
    moved, inside = warped(moving, warps, fixed.shape[1])
    close = correlation(moved * inside, fixed * inside) > LEAST_AGREEMENT
    found, kept = np.full(len(pairs), np.inf), pairs[close]
    found[close] = batched(compared, 64, thumbnails[kept["moving"]], thumbnails[kept["fixed"]], warps[close])
    return found
