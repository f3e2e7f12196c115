"""Content hashes of tensors and plain values."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from .batch import Lazy


def digest(*values: object) -> str:
    """A hash of tensors, bytes, strings, numbers, and mappings and sequences of them."""
    state = xxhash.xxh3_128()
    _add(state, values)
    return state.hexdigest()


def _add(state: xxhash.xxh3_128, value: object) -> None:
    if isinstance(value, Tensor):
        _add(state, (str(value.dtype), tuple(value.shape)))
        state.update(value.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)
    elif isinstance(value, Mapping):
        _add(state, sorted(value.items(), key=lambda item: item[0]))
    elif isinstance(value, list | tuple | Lazy):
        state.update(f"[{len(value)}".encode())
        for item in value:
            _add(state, item)
    elif value is None or isinstance(value, str | bytes | int | float):
        data = value if isinstance(value, bytes) else ascii(value).encode()
        state.update(f"{len(data)}:".encode() + data)
    else:
        raise TypeError(f"Cannot hash a {type(value).__name__}.")
