"""The groups in which examples are left out, and arithmetic within many groups of one size at once."""

from collections.abc import Iterator

import torch
from torch import Tensor

from featcache.accel.matmul import dots
from featcache.data.groups.linking import linked


class Groups:
    """Items that are left out together.

    A group is known by its first item, so the rows' group numbers do not matter.
    """

    def __init__(self, item: Tensor, group: Tensor | None) -> None:
        """`item` and `group` are each row's numbers. An item that has rows in several groups joins those groups.

        If only one group results, leaving it out would leave nothing to learn from, so each item is its own group.
        """
        self.of = torch.arange(int(item.max()) + 1)
        """[items] the first item of each one's group."""
        if group is not None and (joined := torch.from_numpy(linked([item.numpy(), group.numpy()]))).any():
            self.of[item] = torch.zeros_like(item).scatter_reduce(0, joined, item, "amin", include_self=False)[joined]

    def count(self, item: Tensor, kind: Tensor, kinds: int) -> Tensor:
        """[kinds] in how many groups each kind occurs, given that `item[n]` is of `kind[n]`."""
        return torch.bincount((self.of[item] * kinds + kind).unique() % kinds, minlength=kinds)

    def blocks(self, rows: int, holding: Tensor) -> Iterator[Tensor]:
        """Yield [groups, size] the groups `holding` these items: about `rows` items at a time, or one larger group."""
        items = torch.isin(self.of, self.of[holding]).nonzero()[:, 0]
        return (items[places] for places in by_size(self.of[items], rows))


def by_size(groups: Tensor, rows: int) -> Iterator[Tensor]:
    """Yield [groups, size] positions of all items, by size of group: about `rows` at a time, or one larger group."""
    places = groups.argsort(stable=True)
    sizes, order = groups.bincount()[groups[places]].sort(stable=True)
    distinct, counts = sizes.unique_consecutive(return_counts=True)
    for size, part in zip(distinct.tolist(), places[order].split(counts.tolist()), strict=True):
        yield from part.view(-1, size).split(max(rows // size, 1))


def sums(values: Tensor, groups: Tensor, count: int | None = None) -> Tensor:
    """[groups, ...] sums of `values` [rows, ...]. They are added on the CPU, where the order of additions is fixed."""
    totals = torch.zeros(count or int(groups.max()) + 1, *values.shape[1:])
    return totals.index_add_(0, groups.cpu(), values.cpu()).to(values.device)


def products_within(left: Tensor, right: Tensor, size: int) -> Tensor:
    """[groups, size, size] dot products within each group, from [groups * size, width] with a group's rows together."""
    if size == len(left):
        return dots(left, right)[None]
    if size == 1:
        return torch.linalg.vecdot(left, right)[:, None, None]
    return left.unflatten(0, (-1, size)) @ right.unflatten(0, (-1, size)).mT


def mix_within(matrices: Tensor, values: Tensor) -> Tensor:
    """[groups * size, width]: each group's rows of `values`, times its own of `matrices` [groups, size, size]."""
    if matrices.shape[1] == 1:
        return matrices[:, 0] * values
    return (matrices @ values.unflatten(0, matrices.shape[:2])).flatten(0, 1)


def sum_within(values: Tensor, size: int) -> Tensor:
    """[groups * size, width]: for each row, the sum over its group."""
    return values if size == 1 else values.unflatten(0, (-1, size)).sum(1).repeat_interleave(size, 0)


def inverse(matrices: Tensor, least: float) -> Tensor:
    """Invert [groups, size, size] positive definite matrices. Diagonals that rounding took below `least` are raised."""
    if matrices.shape[1] == 1:
        return 1 / matrices.clamp(min=least)
    lacking = (least - matrices.diagonal(0, 1, 2)).clamp(min=0)
    return torch.linalg.inv_ex(matrices + lacking.diag_embed()).inverse
