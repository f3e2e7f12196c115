"""Matrix products in float32 through oneDNN. On AMD processors torch's own choice, MKL, takes twice as long."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from featcache.devices import has_onednn

LEAST_SIDE = 64
"""oneDNN compiles a kernel for each new shape, which a smaller product does not repay."""


def dots(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, as `F.linear` gives it."""
    # oneDNN's operator has no gradient, and autocast does not know it.
    plain = not torch.is_autocast_enabled("cpu") and left.dtype == right.dtype == torch.float32
    learning = torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (left, right, bias))
    large = right.dim() == 2 and min(*right.shape, left.shape[:-1].numel()) >= LEAST_SIDE
    if plain and large and not learning and has_onednn(left.device):
        return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.contiguous(), bias, "none", [], "")
    return F.linear(left, right, bias)


class QuickLayers(TorchFunctionMode):
    """Within this context, every linear layer of any head multiplies by `dots`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dots(*args) if function is F.linear and not kwargs else function(*args, **kwargs or {})
