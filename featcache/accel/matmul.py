"""Matrix products in float32 through oneDNN. On AMD processors torch's own choice, MKL, takes twice as long."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from featcache.accel.capabilities import has_onednn
from featcache.accel.probe import Probe, example

LEAST_SIDE = 64
"""oneDNN compiles a kernel for each new shape, which does not pay off for a matrix with a side shorter than this."""


def dots(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, as `F.linear` gives it."""
    return (fastest_linear(left.device) if _suits_onednn(left, right, bias) else F.linear)(left, right, bias)


def fastest_linear(device: torch.device) -> Callable[..., Tensor]:
    """Return `F.linear` or oneDNN's equivalent. Use it only on dense float32 tensors that need no gradient."""
    return _onednn_linear if has_onednn(device) and not ONEDNN_LINEAR.fault else F.linear


def _onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.contiguous(), bias, "none", [], "")


def _agrees() -> bool:
    parts = example(2, 3, 4), example(5, 4), example(5)
    return torch.equal(_onednn_linear(*parts), F.linear(*parts))


ONEDNN_LINEAR = Probe("oneDNN's matrix product", "it uses torch's own, which can be slower", _agrees)


def _suits_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    """Whether oneDNN's operator is safe and faster.

    It has no gradient, ignores autocast and a bias's strides, and cannot be exported.
    """
    if torch.compiler.is_compiling() or not left.is_cpu or torch.is_autocast_enabled("cpu") or right.dim() != 2:
        return False
    parts = (left, right) if bias is None else (left, right, bias)
    return (
        min(*right.shape, left.shape[:-1].numel()) >= LEAST_SIDE
        and all(part.dtype == torch.float32 and part.layout == torch.strided for part in parts)
        and not (torch.is_grad_enabled() and any(part.requires_grad for part in parts))
        and (bias is None or (bias.shape == right.shape[:1] and bias.is_contiguous()))
    )


class QuickLayers(TorchFunctionMode):
    """Within this context, every linear layer multiplies by `dots`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dots(*args) if function is F.linear and not kwargs else function(*args, **kwargs or {})
