"""The training rows as distinct examples, which are read in chunks.

Leaving out a row proves nothing while a duplicate of it stays in. So rows with equal features become one example, which
has their mean labels and words. Examples that are only related, such as one patient's, are left out together as a
group.
"""

import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ....batch import Column, Data, Flags
from ....digest import row_hashes
from ....group_blocks import Groups

CHUNK = 2048
CHUNK_VALUES = 2**23
"""A chunk has at most `CHUNK` examples, and fewer if it would hold more than `CHUNK_VALUES` labels or words."""
SAMPLE, LEAST_SAMPLE = 8192, 2048
SAMPLE_SCORES = 1_500_000
"""The sample is sized so that its examples times the classes come to `SAMPLE_SCORES`, within the two bounds above."""


def chunk_rows(width: int) -> int:
    return min(CHUNK, max(CHUNK_VALUES // width, 64))


def sample_size(classes: int) -> int:
    return max(min(SAMPLE, SAMPLE_SCORES // classes), LEAST_SAMPLE)


class Examples:
    """Examples are numbered in the order of a hash of their features, so the table's order does not matter."""

    def __init__(self, data: Data, device: torch.device) -> None:
        assert data.train.labels is not None
        self.data, self.device, self._labels = data, device, data.train.labels
        hashes, self._rows = row_hashes(data.train.image[:, : sum(data.problem.widths)]).sort(stable=True)
        self._copies = hashes.unique_consecutive(return_counts=True)[1]
        self._starts = self._copies.cumsum(0) - self._copies
        classes = self._labels.shape[1]
        self.chunk = chunk_rows(classes)
        self.chunks = torch.arange(len(self)).split(self.chunk)
        groups = None if data.train.groups is None else data.train.groups.cpu()[self._rows]
        self.groups = Groups(torch.repeat_interleave(self._copies), groups)

        self.counts, found = torch.zeros(classes, device=device), []
        """[classes] examples of each class."""
        for index in self.chunks:
            labels = self.labels(index)
            self.counts += labels.sum(0)
            found.append(labels.nonzero().cpu() + torch.tensor([index[0], 0]))
        example, label = torch.cat(found).T
        self.group_counts = self.groups.count(example, label, classes).float().to(device)
        """[classes] groups in which each class occurs."""
        self.testable = self.group_counts > 1
        """[classes] true for classes that occur in several groups.

        Any other class vanishes when its group is left out.
        """

        rarest = torch.full((len(self),), float(len(self))).scatter_reduce(0, example, self.counts.cpu()[label], "amin")
        self.reference = _draw_reference(rarest)
        """The examples from which the features' statistics are estimated. The first of them become the landmarks."""
        if data.problem.task.exclusive:
            tests = torch.bincount(example[self.testable.cpu()[label]], minlength=len(self))
            importance = _limit_share(1 / rarest, tests == 0)
        else:  # every example is a negative of most labels, so half of the sample is drawn without regard to them
            importance = F.normalize(1 / rarest, p=1, dim=0) + 1 / len(self)
        self.sample, inclusion = _draw(importance, sample_size(classes))
        """The numbers of the examples whose left-out scores are used."""
        self.inclusion = inclusion.to(device)
        """[sample] each sampled example's inclusion probability."""
        sampled = torch.bincount(label[torch.isin(example, self.sample)], minlength=classes)
        self.scored = sampled.topk(int(sampled.count_nonzero().clamp(1, LEAST_SAMPLE))).indices.sort().values.to(device)
        """The classes whose left-out scores are used: those that the sample has, or the commonest of them."""

    def __len__(self) -> int:
        return len(self._copies)

    def of_rows(self) -> Tensor:
        """[training rows] the number of each row's example."""
        return torch.repeat_interleave(self._copies)[self._rows.argsort()]

    def relabelled(self, labels: Tensor) -> Self:
        """The same examples, sample and counts, with other `labels` [training rows, classes] from 0 to 1."""
        examples = copy.copy(self)
        examples._labels = labels
        return examples

    def first(self, column: Column, index: Tensor) -> Tensor:
        """Each example's value, as floats, in a column of the training rows that is equal for all of its duplicates."""
        return column[self._rows[self._starts[index]].to(self.data.train.device)].to(self.device).float()

    def mean(self, column: Tensor | Flags, index: Tensor) -> Tensor:
        """Each example's mean over its duplicates, in a column of shape [training rows, width]."""
        if isinstance(column, Tensor) and column.dtype == torch.bool:
            column = column.view(torch.uint8)  # converts faster
        copies = self._copies[index]
        if (copies == 1).all():
            return self.first(column, index)
        owners = torch.repeat_interleave(copies)
        rows = self._rows[torch.arange(len(owners)) + (self._starts[index] - copies.cumsum(0) + copies)[owners]]
        sums = torch.zeros(len(index), column.shape[1])  # on the CPU, where the order of additions is fixed
        step = chunk_rows(column.shape[1])
        for some, whose in zip(rows.split(step), owners.split(step), strict=True):
            sums.index_add_(0, whose, column[some.to(column.device)].cpu().float())
        return (sums / copies[:, None]).to(self.device)

    def labels(self, index: Tensor) -> Tensor:
        """[examples, classes] from 0 to 1."""
        return self.mean(self._labels, index)

    def balance(self) -> Tensor:
        """[sample] weights that sum to 1 and balance the classes. Examples without a label count as one more class."""
        labels = self.labels(self.sample)
        labels = torch.cat([labels, ~labels.any(1, keepdim=True)], 1)
        return F.normalize(labels @ (1 / labels.sum(0).clamp(min=1)), p=1, dim=0)


def _draw(importance: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Priority sampling. Returns example numbers and their inclusion probabilities, in proportion to `importance`."""
    priority, order = (torch.rand(len(importance), generator=_generator(1)) / importance).sort(stable=True)
    cut = float(priority[size]) if size < len(importance) else torch.inf
    return order[:size], (cut * importance[order[:size]]).clamp(max=1)


def _draw_reference(rarest: Tensor) -> Tensor:
    """A random order that mildly favours rare classes. `rarest` is the size of each example's smallest class."""
    return (torch.rand(len(rarest), generator=_generator()) * rarest.sqrt()).argsort(stable=True)[:SAMPLE]


def _limit_share(importance: Tensor, untestable: Tensor) -> Tensor:
    """Give the classes that have one group at most a quarter of the importance, as left out they say little."""
    excess = 3 * importance[untestable].sum() / importance[~untestable].sum()
    return importance.where(~untestable, importance / excess) if 1 < excess < torch.inf else importance


def _generator(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
