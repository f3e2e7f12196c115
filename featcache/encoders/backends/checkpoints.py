"""Building a model without the cost of random initialisation, when its weights are about to be loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RANDOM_FILLS = {"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_"}
RESHAPINGS = {"erfinv_", "mul_", "add_", "clamp_"}  # how timm turns a uniform fill into a truncated normal


class SkipInitialisation(TorchFunctionMode):
    """Within this context, parameters get no random values, and loading uses the file's mapped memory directly.

    Memory that is never touched costs nothing, so a tower that is not used costs nothing either. The first value of a
    skipped parameter is set to NaN, so that `loaded` can tell if no weights ever replaced it.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and target.numel():
            if name in RANDOM_FILLS:
                target.data[(0,) * target.ndim] = torch.nan
                return target
            if name in RESHAPINGS and _is_blank(target):
                return target
            if name == "copy_" and (args[1].shape, args[1].dtype) == (target.shape, target.dtype):
                target.data = args[1].contiguous()
                return target
        return func(*args, **kwargs)


def loaded(module: nn.Module) -> nn.Module:
    """`module` in eval mode, once it is certain that every parameter came from a file."""
    for name, parameter in module.named_parameters():
        if parameter.numel() and _is_blank(parameter):
            raise ValueError(f"it has no weights for {name}")
    return module.eval()


def packed(module: nn.Module) -> dict[str, Tensor]:
    """The module's state as safetensors takes it: each tensor contiguous, and in memory of its own."""
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in module.state_dict().items()}


def _is_blank(parameter: Tensor) -> bool:
    return bool(parameter.data[(0,) * parameter.ndim].isnan())
