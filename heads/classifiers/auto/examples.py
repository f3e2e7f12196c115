"""The training rows as distinct pictures, read a few at a time.

Leaving one row out proves nothing while its twin stays in, so rows with equal features become one example that has
their mean labels and words.
"""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.heads.data import Data, Flags

CHUNK = 2048
SAMPLE = 8192
SAMPLE_SCORES = 1_500_000
"""The sample has at most this many examples, and this many examples times classes."""


class Examples:
    """Examples are numbered in the order of a hash of their features, so the table's order does not matter."""

    def __init__(self, data: Data, device: torch.device) -> None:
        assert data.train.labels is not None
        self.data, self.device, self._labels = data, device, data.train.labels
        hashes, self._rows = _hashes(data.train.image).sort(stable=True)
        self._copies = hashes.unique_consecutive(return_counts=True)[1]
        self._starts = self._copies.cumsum(0) - self._copies
        self.chunks = torch.arange(len(self)).split(CHUNK)

        self.counts = reduce(torch.add, (self.labels(index).sum(0) for index in self.chunks))
        """[classes] examples of each class."""
        self.sample, self.chance = self._draw_sample()
        """Example numbers, and the chance that each had of being drawn. Its first part leans mildly to rare classes."""

    def __len__(self) -> int:
        return len(self._copies)

    def first(self, column: Tensor | Flags, index: Tensor) -> Tensor:
        """The examples' values, as floats, in a column of the training rows on which copies agree."""
        return column[self._rows[self._starts[index]].to(column.device)].to(self.device).float()

    def mean(self, column: Tensor | Flags, index: Tensor) -> Tensor:
        """The examples' means over their copies, in a [training rows, width] column."""
        if isinstance(column, Tensor) and column.dtype == torch.bool:
            column = column.view(torch.uint8)  # converts faster
        copies = self._copies[index]
        if (copies == 1).all():
            return self.first(column, index)
        owners = torch.repeat_interleave(copies)
        rows = self._rows[torch.arange(len(owners)) + (self._starts[index] - copies.cumsum(0) + copies)[owners]]
        sums = torch.zeros(len(index), column.shape[1])  # on the CPU, where the order of additions is fixed
        for some, whose in zip(rows.split(CHUNK), owners.split(CHUNK), strict=True):
            sums.index_add_(0, whose, column[some.to(column.device)].cpu().float())
        return (sums / copies[:, None]).to(self.device)

    def labels(self, index: Tensor) -> Tensor:
        """[examples, classes] from 0 to 1."""
        return self.mean(self._labels, index)

    def balance(self) -> Tensor:
        """[sample] weights, summing to 1, under which every class of the sample counts about the same."""
        labels = self.labels(self.sample)
        return F.normalize((labels / labels.sum(0).clamp(min=1)).sum(1) + 1e-9, p=1, dim=0)

    def _draw_sample(self) -> tuple[Tensor, Tensor]:
        """Priority sampling: rare classes are taken whole, and the others get about equal numbers."""
        size = max(min(SAMPLE, SAMPLE_SCORES // len(self.counts)), 512)
        lots, rarest = torch.rand(len(self), generator=_generator()), torch.empty(len(self))
        for index in self.chunks:
            rarest[index] = self.counts.where(self.labels(index) > 0, len(self)).amin(1).cpu()
        priority, order = (lots * rarest).sort(stable=True)
        cut = float(priority[size]) if size < len(self) else torch.inf
        sample = order[:size][(lots * rarest.sqrt())[order[:size]].argsort(stable=True)]
        return sample, (cut / rarest[sample]).clamp(max=1).to(self.device)


def _hashes(image: Tensor) -> Tensor:
    """[rows] integers, on the CPU. Integer sums are exact, so equal rows get equal hashes wherever they stand."""
    pieces = image.shape[1] * image.element_size() // 2
    factors = torch.randint(2**62, (pieces,), generator=_generator())
    # Filled in place: small results kept between large temporaries would pin gigabytes of the heap.
    hashes = torch.empty(len(image), dtype=torch.long)
    for part, place in zip(image.split(256), hashes.split(256), strict=True):
        place.copy_(part.cpu().flatten().view(torch.int16).view(-1, pieces).long().mul_(factors).sum(1))
    return hashes


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
