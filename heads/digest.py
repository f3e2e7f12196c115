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


def row_hashes(image: Tensor) -> Tensor:
    """A hash of each row, on the CPU. Integer sums are exact, so equal rows get equal hashes at any position."""
    pieces = image.shape[1] * image.element_size() // 2
    factors = torch.randint(2**62, (pieces,), generator=torch.Generator().manual_seed(0))
    # Filled in place: small results kept between large temporaries would pin gigabytes of the heap.
    hashes = torch.empty(len(image), dtype=torch.long)
    for part, place in zip(image.split(256), hashes.split(256), strict=True):
        place.copy_(part.cpu().flatten().view(torch.int16).view(-1, pieces).long().mul_(factors).sum(1))
    return hashes
