"""Choosing the fastest arithmetic that gives an encoder's float32 features, once for each encoder and device."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from featcache.accel.capabilities import has_fast_bf16
from featcache.errors import FeatcacheError, cause_of

T = TypeVar("T")

LABELS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
LEAST_COSINE = 0.997


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that is fast on `device`. On a GPU float16 is as fast as bfloat16, and eight times finer."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if has_fast_bf16(device) else None


def converted(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy of `module` for inference.

    Each tensor of the copy has the source tensor as its attribute `original`, and shares its memory if the device and
    the type are the same.
    """
    copies = {}
    for tensor in chain(module.parameters(), module.buffers()):
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        moved = nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved
        moved.original = tensor.detach()  # type: ignore[attr-defined]
        copies[id(tensor)] = moved
    return copy.deepcopy(module, copies).eval()


def choose_fastest(
    device: torch.device,
    plain: T,
    build: Callable[[torch.dtype, bool], T],
    cosine_of: Callable[[T], float],
    rewrites: bool = False,
) -> tuple[T, torch.dtype, str]:
    """The fastest model that agrees with the `plain` float32 one, its type, and the reason for the choice.

    `build` takes a type and whether to trace and rewrite the model. `cosine_of` compares a model with `plain`.
    """
    half = half_precision(device)
    reasons = {} if half else {torch.bfloat16: "no native bf16 is available"}  # the last failure of each type
    for dtype, rewrite in ((half, True), (half, False), (torch.float32, True)):
        if dtype is None or (rewrite and not rewrites):
            continue
        label = LABELS[dtype] + " with rewrites" * rewrite
        try:
            if (cosine := cosine_of(model := build(dtype, rewrite))) >= LEAST_COSINE:
                native = [f"native here, and cosine {cosine:.4f} to fp32 on samples"] if dtype == half else []
                return model, dtype, "; ".join([*native, *reasons.values()])
            reasons[dtype] = f"{label} changed its features on samples"
        except Exception as error:  # say, no kernel for this type; the plain model will do
            reasons[dtype] = f"{label} failed: {cause_of(error)}"
    return plain, torch.float32, "; ".join(reasons.values())


def lowest_cosine(a: np.ndarray, b: np.ndarray) -> float:
    """The lowest cosine between matching rows of two [n, ...] arrays.

    It is NaN, which passes no threshold, if either array is not finite.
    """
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    with np.errstate(all="ignore"):
        return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def not_finite(name: str) -> FeatcacheError:
    return FeatcacheError(f"The encoder {name!r} gives NaN or infinity even in fp32; check its weights.")
