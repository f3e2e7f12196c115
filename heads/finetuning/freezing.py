"""Choosing which of an encoder's weights train, for any library's model, from layer names and the autograd graph."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from featcache.encoders.blocks import blocks


def unfreeze_last(module: nn.Module, count: float, run: Callable[[], object]) -> None:
    """Unfreeze the last `count` blocks and whatever follows them, or everything if there are fewer blocks.

    `run` passes a sample through `module`. Parameters are not listed in the order of their use, so the ones before a
    block are found by autograd: they are those on which the block's input depends.
    """
    module.requires_grad_(count > 0)
    if not 0 < count <= len(found := blocks(module)):
        return
    inputs: list[Tensor] = []
    hook = found[-int(count)].register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append(next(iter((*args, *kwargs.values())))), with_kwargs=True
    )
    with hook, torch.enable_grad():
        run()
        parameters = list(module.parameters())
        if inputs[0].requires_grad:
            gradients = torch.autograd.grad(inputs[0].sum(), parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.requires_grad_(gradient is None)


def trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
