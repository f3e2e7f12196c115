"""The columns of `Rows.extra`. Each holds a value once, however many rows share it, and large ones stay on the disk."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..batch import Column, Lazy

HELD_BYTES = 2**28
"""A column up to this size is read whole, because the steps of a small head are quicker than reading a batch."""


def fits_in_memory(column: Lazy, device: torch.device) -> bool:
    """Whether to read a column whole. A GPU would wait for every lazy batch, so it may use a quarter of its room."""
    return column.nbytes <= (torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else HELD_BYTES)


def held_if_small(column: Lazy, device: torch.device) -> Tensor | Lazy:
    return column[torch.arange(len(column))] if fits_in_memory(column, device) else column


@dataclass(frozen=True)
class Shared:
    """A column whose rows share values. `index` [rows] gives each row's position in `values`."""

    values: Column
    index: Tensor

    def __getitem__(self, index: Tensor) -> Tensor:
        return self.values[self.index[index]]


@dataclass(frozen=True)
class Packed:
    """A column with several values a row, which gives the chosen rows' values end to end."""

    values: Tensor
    offsets: Tensor
    """[texts + 1] where each text's values start."""
    index: Tensor
    """[rows] each row's text."""

    @classmethod
    def of(cls, values: np.ndarray, offsets: np.ndarray, index: Tensor) -> Self:
        return cls(torch.from_numpy(values).to(index.device), torch.from_numpy(offsets).long().to(index.device), index)

    def __getitem__(self, index: Tensor) -> Tensor:
        starts, counts = self._extents(index)
        shifts = (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
        return self.values.index_select(0, shifts + torch.arange(len(shifts), device=index.device))

    def _extents(self, index: Tensor) -> tuple[Tensor, Tensor]:
        texts = self.index[index]
        return self.offsets[texts], self.offsets[texts + 1] - self.offsets[texts]


class Padded(Packed):
    """Like `Packed`, but it gives [rows, most values, ...], padded with zeros."""

    def __getitem__(self, index: Tensor) -> Tensor:
        counts = self._extents(index)[1]
        filled = torch.arange(int(counts.max()), device=index.device) < counts[:, None]
        padded = self.values.new_zeros(*filled.shape, *self.values.shape[1:])
        padded[filled] = super().__getitem__(index)
        return padded
