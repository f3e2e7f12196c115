"""Reads the private attributes of an `nn.Module`."""

from typing import Any

from torch import nn

from featcache.accel.probe import Probe


def uncompiled(module: nn.Module) -> nn.Module:
    """Unwrap a module that `torch.compile` has wrapped. Return any other module unchanged."""
    return getattr(module, "_orig_mod", module)


def forward_hooks(name: str, value: Any) -> list[Any] | None:
    """Return the forward hooks in the module attribute `name`, or None if it is not known to be a dict of hooks."""
    return None if HOOKS.fault else _forward_hooks(name, value)


def _forward_hooks(name: str, value: Any) -> list[Any] | None:
    if name.startswith("_") and "_hooks" in name and isinstance(value, dict):
        return list(value.values()) if name.startswith("_forward") else []
    return None


def _agrees() -> bool:
    module = nn.Identity()
    module.register_forward_pre_hook(print), module.register_forward_hook(print)
    return sum(_forward_hooks(*item) == [print] for item in vars(module).items()) == 2


HOOKS = Probe("the tables of a module's hooks", "a custom backbone may be taken for a changed one", _agrees)
