"""A network's repeated blocks, found from its layers' names for any library, and their outputs in a forward pass.

The middle layers in a cache are numbered by these blocks, so the rules that find them must not change.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

_NAMES = (r".*(blocks|layers)(\.\d+|\.encoder_layer_\d+)+(?=\.)", r".*?\.\d+(?=\.)", r".*?\d(?=\.)")
"""Blocks are called like "stages.0.blocks.1", or else like "layer1.0", or else like "denseblock1"."""
_OUTPUTS: ContextVar[list[Tensor] | None] = ContextVar("block outputs", default=None)


def blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated units, in order: residual blocks, transformer layers, or a plain net's numbered layers."""
    for pattern in _NAMES:
        matches = (re.match(pattern, name) for name, _ in module.named_parameters())
        if names := dict.fromkeys(match[0] for match in matches if match):
            break
    return [module.get_submodule(name) for name in names if not any(other.startswith(f"{name}.") for other in names)]


def watch(module: nn.Module) -> None:
    """Make the blocks of `module`, and of every copy of it, report to `block_outputs`."""
    for block in blocks(module):
        block.register_forward_hook(_keep)


@contextmanager
def block_outputs() -> Iterator[list[Tensor]]:
    """Collect the maps or tokens that watched blocks give within the context. Other threads' passes are not seen."""
    outputs: list[Tensor] = []
    token = _OUTPUTS.set(outputs)
    try:
        yield outputs
    finally:
        _OUTPUTS.reset(token)


def _keep(block: nn.Module, inputs: Any, output: Any) -> None:
    if (outputs := _OUTPUTS.get()) is not None:
        states = output[0] if isinstance(output, tuple | list) else output
        if isinstance(states, Tensor) and states.ndim in (3, 4):
            outputs.append(states)
