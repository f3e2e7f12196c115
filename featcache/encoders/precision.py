"""Choosing the fastest arithmetic that gives an encoder's float32 features, once for each encoder and device."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from featcache.devices import has_fast_bf16
from featcache.errors import FeatcacheError

T = TypeVar("T")

LABELS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
LEAST_COSINE = 0.997


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that is fast on `device`. On a GPU float16 is as fast as bfloat16, and eight times finer."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if has_fast_bf16(device) else None


def converted(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy of `module` for inference. Each of its tensors knows its `original`, and shares it if it is the same."""
    copies = {}
    for tensor in chain(module.parameters(), module.buffers()):
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        moved = nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved
        moved.original = tensor.detach()  # type: ignore[attr-defined]
        copies[id(tensor)] = moved
    return copy.deepcopy(module, copies).eval()


def first_faithful(
    ways: Iterable[Callable[[], T]], run: Callable[[T], Sequence[np.ndarray]], expected: Sequence[np.ndarray]
) -> tuple[T, float] | None:
    """The first of `ways` whose outputs on some samples agree with `expected`, and its lowest cosine."""
    for way in ways:
        try:
            built = way()
            cosine = agreement(run(built), expected)
        except Exception as error:  # say, no kernel for this type; the plain model has worked, and will do
            logging.getLogger("featcache").debug("A faster way to run an encoder failed: %s", error)
            continue
        if cosine >= LEAST_COSINE:
            return built, cosine
    return None


def agreement(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    return float(np.min([lowest_cosine(*pair) for pair in zip(outputs, expected, strict=True)]))


def lowest_cosine(a: np.ndarray, b: np.ndarray) -> float:
    """Over the rows of two [n, ...] arrays. NaN, which passes no threshold, if either is not finite."""
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    with np.errstate(all="ignore"):
        return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def reason(device: torch.device, dtype: torch.dtype, cosine: float) -> str:
    """Why `dtype` was chosen automatically."""
    half = half_precision(device)
    if dtype == half:
        return f"native here, and cosine {cosine:.4f} to fp32 on samples"
    return f"{LABELS[half]} changed its features on samples" if half else "this processor has no native bf16"


def not_finite(name: str) -> FeatcacheError:
    return FeatcacheError(f"The encoder {name!r} gives NaN or infinity even in fp32; check its weights.")
