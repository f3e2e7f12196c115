"""Resizes images with torch's vectorised versions of Pillow's filters.

`interpolate(antialias=True)` calls the same private kernels, but its checks hold the GIL long enough to slow down by a
tenth the threads that decode images for a GPU.
"""

import numpy as np
import torch
from torch.nn import functional

from featcache.accel.probe import Probe, example

SIMD_FILTERS = ("bilinear", "bicubic")


def simd_resize(pixels: np.ndarray, size: tuple[int, int], mode: str) -> np.ndarray:
    """uint8 [height, width, 3] resized to `size`, a height and a width, by one of `SIMD_FILTERS`."""
    batch = torch.from_numpy(np.ascontiguousarray(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    return (_public if RESIZE.fault else _private)(batch, size, mode).numpy()[0].transpose(1, 2, 0)


def _private(batch: torch.Tensor, size: tuple[int, int], mode: str) -> torch.Tensor:
    return getattr(torch._C._nn, f"_upsample_{mode}2d_aa")(batch, size, False, None)


def _public(batch: torch.Tensor, size: tuple[int, int], mode: str) -> torch.Tensor:
    return functional.interpolate(batch, size, mode=mode, antialias=True)


def _agrees() -> bool:
    batch = (example(1, 9, 5, 3) * 40 + 128).byte().permute(0, 3, 1, 2)
    return all(torch.equal(_private(batch, (4, 6), mode), _public(batch, (4, 6), mode)) for mode in SIMD_FILTERS)


RESIZE = Probe("the resize kernels", "it resizes through torch.nn.functional.interpolate", _agrees)
