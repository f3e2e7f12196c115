"""Aligns pairs of images by Lucas and Kanade's method, in its inverse compositional form.

A pair's warp takes a point of its `fixed` image to the same point of its `moving` image.
"""

import numpy as np

from featcache.data.copies.filters import grid, warped


def aligned(moving: np.ndarray, fixed: np.ndarray, warps: np.ndarray, steps: int) -> np.ndarray:
    """Refine the warps by damped Gauss-Newton steps on their six parameters."""
    count, side = fixed.shape[:2]
    gradients = np.stack(np.gradient(fixed, 2 / side, axis=(2, 1)), 1).reshape(count, 2, 1, side**2)
    jacobian = (gradients * grid(side)).reshape(count, 6, side**2)
    hessian = jacobian @ jacobian.transpose(0, 2, 1)
    damping = 1e-3 * (np.einsum("nii->n", hessian) + 1)
    inverse = np.linalg.inv(hessian + damping[:, None, None] * np.eye(6, dtype=np.float32))
    warps = warps.copy()
    for _ in range(steps):
        moved, inside = warped(moving, warps, side)
        error = ((moved - fixed) * inside).reshape(count, side**2, 1)
        warps[:, :2] -= warps[:, :2, :2] @ (inverse @ (jacobian @ error)).reshape(count, 2, 3)
    return warps


def overlap(warps: np.ndarray) -> np.ndarray:
    """Return the warps that map the sampling grid to the part of each fixed image that the moving image also shows.

    Rotation is ignored, and a margin is left for it.
    """
    scale = warps[:, [0, 1], [0, 1]]
    scale = np.copysign(np.maximum(np.abs(scale), 0.1), scale)
    centre, half = -warps[:, :2, 2] / scale, 1 / np.abs(scale)
    low, high = np.maximum(centre - half, -1), np.minimum(centre + half, 1)
    windows = np.zeros_like(warps)
    windows[:, [0, 1], [0, 1]], windows[:, :2, 2], windows[:, 2, 2] = 0.94 * (high - low) / 2, (high + low) / 2, 1
    return windows


def motion(warps: np.ndarray) -> np.ndarray:
    """Measure how far each warp is from the identity, ignoring mirroring. A crop of 15% from every side gives 0.6."""
    return np.abs(np.abs(warps) - np.eye(3, dtype=np.float32)).sum((1, 2))
