"""The regressions behind the closed-form matchers. Each takes time in proportion to the rows.

One function both fits and predicts. Given targets, it stores its weights in a `Shelf` and returns for each item what a
fit without its group predicts. That is what a new row would get, so a later regression can learn how far to trust it.
Given no targets, it predicts from the shelf. Groups are [items] numbers, or None if each item stands alone.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

from ...evaluation.logistic import fit_logistic
from ..group_blocks import by_size

ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Shelf:
    """The tensors of a head's `fitted` whose names begin alike. `shelf / name` is a shelf within this one."""

    tensors: dict[str, Tensor]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Shelf":
        return Shelf(self.tensors, f"{self.prefix}{name}/")

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def __setitem__(self, name: str, value: Tensor) -> None:
        self.tensors[self.prefix + name] = value

    def __bool__(self) -> bool:
        return any(name.startswith(self.prefix) for name in self.tensors)


def logistic_weights(evidence: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [columns] and a bias [] for `evidence` [rows, columns] and `labels` [rows] of 0 and 1.

    The standardised columns' weights have a unit normal prior, so a constant or repeated column does no harm.
    """
    values, truth = evidence.cpu().double(), labels.cpu().double()
    mean = values.mean(0)
    spread = (values - mean).square().mean(0).sqrt().clamp(min=1e-4)
    design = F.pad((values - mean) / spread, (0, 1), value=1.0)
    penalty = F.pad(torch.ones_like(mean), (0, 1), value=1e-6)
    weights = torch.from_numpy(fit_logistic(design.numpy(), truth.numpy(), penalty.numpy()))
    slopes = weights[:-1] / spread
    return slopes.to(evidence), (weights[-1] - slopes @ mean).to(evidence)


def logistic(shelf: Shelf, evidence: Tensor, labels: Tensor | None) -> Tensor:
    """[rows] logits. With so few columns, leaving a row out would change little, so none is."""
    if labels is not None:
        shelf["weights"], shelf["bias"] = logistic_weights(evidence, labels)
    return evidence @ shelf["weights"] + shelf["bias"]


def ridge(
    shelf: Shelf,
    vectors: Tensor,
    targets: Tensor | None,
    penalty: float,
    known: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """[items, outputs] from `vectors` [items, width]. `known` marks the items whose `targets` count, if not all do."""
    if targets is None:
        return (vectors - shelf["mean"]) @ shelf["weights"] + shelf["offset"]
    rows = slice(None) if known is None else known
    shelf["mean"], basis, white = _whitened(vectors[rows], penalty)
    shelf["offset"] = targets[rows].mean(0)
    centred = targets[rows] - shelf["offset"]
    shelf["weights"] = basis @ dots(white.T, centred.T)
    predicted = (vectors - shelf["mean"]) @ shelf["weights"]
    together = _grouped(white, None if groups is None else groups[rows])
    # The intercept is refitted too, or centred targets would betray the group's own. Then the offset of all items
    # takes the place of the others' mean, which is low just where the group's targets are high.
    errors = _inflated(F.pad(white, (0, 1), value=len(white) ** -0.5), together, centred - predicted[rows])
    others = (len(white) - together.bincount()[together]).clamp(min=1).to(white.device)
    predicted[rows] = centred - errors + sums(centred, together)[together] / others[:, None]
    return predicted + shelf["offset"]


def two_way_ridge(
    shelf: Shelf,
    texts: Tensor,
    pictures: Tensor,
    text: Tensor,
    picture: Tensor,
    labels: Tensor | None,
    penalty: float,
    text_groups: Tensor | None = None,
    image_groups: Tensor | None = None,
) -> Tensor:
    """[rows] scores tᵀWp of the pairs `texts[text]`, `pictures[picture]`, from the matrix Y of YES pairs.

    With the hat matrices H of the texts and G of the images, the fit is H Y G. Zeroing each group's block B in them,
    and multiplying by (I - B)⁻¹, leaves out every row that shares the group of a pair's text or that of its image.
    """
    if labels is None:
        return pair_dots((texts - shelf["text"]) @ shelf["weights"], text, pictures - shelf["picture"], picture)
    shelf["text"], text_basis, u = _whitened(texts, penalty)
    shelf["picture"], image_basis, v = _whitened(pictures, penalty)
    # A text or image with many matches counts little more than one with a single match.
    y = labels * (sums(labels, text)[text] * sums(labels, picture)[picture]).clamp(min=1).rsqrt()
    yes = labels > 0
    by_text = sums(y[yes, None] * v[picture[yes]], text[yes], len(u))
    by_image_key = sums(y[yes, None] * u[text[yes]], picture[yes], len(v))
    core = dots(u.T, by_text.T)
    shelf["weights"] = text_basis @ core @ image_basis.T

    of_texts, of_images = _grouped(u, text_groups), _grouped(v, image_groups)
    left, text_part = _inflated(u, of_texts, u, by_text).split([u.shape[1], v.shape[1]], 1)
    right, image_part = _inflated(v, of_images, v, by_image_key).split([v.shape[1], u.shape[1]], 1)
    # All YES pairs, less those of the text's group, less those of the image's group, plus those of both.
    scores = pair_dots(dots(left, core.T) - (text_part - by_text), text, right, picture)
    scores -= pair_dots(left, text, image_part - by_image_key, picture)
    cells = of_texts[text.cpu()] * len(v) + of_images[picture.cpu()]
    for rows in by_size(cells.unique(return_inverse=True)[1], ROWS_AT_ONCE):
        t, p = text[rows], picture[rows]
        matches = y[rows][..., None] * v[p]
        scores[rows] += torch.linalg.vecdot(_chained(left[t], u[t], matches), right[p])
    return scores


def pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    """[rows, ...] the dot products of `left[left_rows]` [rows, ..., width] and `right[right_rows]` [rows, width]."""
    parts = zip(left_rows.split(ROWS_AT_ONCE), right_rows.split(ROWS_AT_ONCE), strict=True)
    return torch.cat([torch.linalg.vecdot(left[a].movedim(0, -2), right[b]).movedim(-1, 0) for a, b in parts])


def sums(values: Tensor, groups: Tensor, count: int | None = None) -> Tensor:
    """[groups, ...] from [rows, ...], added on the CPU, where the order of adding is always the same."""
    totals = torch.zeros(count or int(groups.max()) + 1, *values.shape[1:])
    return totals.index_add_(0, groups.cpu(), values.cpu()).to(values.device)


def _whitened(vectors: Tensor, penalty: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, a basis B, and U = (vectors - mean) B, such that U Uᵀ is ridge regression's hat matrix.

    `penalty` is relative to the centred vectors' mean squared length.
    """
    mean = vectors.mean(0)
    centred, identity = vectors - mean, torch.eye(len(mean), device=mean.device)
    spread = centred.square().sum(1).mean().clamp(min=1e-8)
    lower = torch.linalg.cholesky(dots(centred.T, centred.T) + penalty * spread * identity)
    basis = torch.linalg.solve_triangular(lower, identity, upper=False).T
    return mean, basis, dots(centred, basis.T)


def _grouped(items: Tensor, groups: Tensor | None) -> Tensor:
    """[items] numbers from 0, on the CPU. Without a lone group nothing could be learned, so its items stand alone."""
    if groups is None or (groups == groups[0]).all():
        return torch.arange(len(items))
    return groups.cpu().unique(return_inverse=True)[1]


def _chained(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    """first secondᵀ third, for each group of [groups, size, width], in the order whose time is linear in the size."""
    return first @ (second.mT @ third) if first.shape[1] > first.shape[2] else first @ second.mT @ third


def _inflated(white: Tensor, groups: Tensor, *columns: Tensor) -> Tensor:
    """(I - B)⁻¹ times `columns` side by side, where B holds each group's block of the hat matrix `white whiteᵀ`."""
    values = torch.cat(columns, 1)
    for items in by_size(groups, ROWS_AT_ONCE):
        own = white[items]
        if items.shape[1] > white.shape[1]:  # Woodbury's identity keeps the time linear in the group's size
            values[items] += own @ (_inverse_slack(own.mT @ own) @ (own.mT @ values[items]))
        else:
            values[items] = _inverse_slack(own @ own.mT) @ values[items]
    return values


def _inverse_slack(hats: Tensor) -> Tensor:
    """(I - hats)⁻¹. The small addition keeps it finite for a lone item, whose leverage is 1."""
    return torch.linalg.inv_ex((1 + 1e-6) * torch.eye(hats.shape[1], device=hats.device) - hats).inverse
