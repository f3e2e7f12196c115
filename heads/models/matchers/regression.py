"""The regressions behind the closed-form matchers. Each takes time in proportion to the rows.

Each function both fits and predicts. Given targets, it stores its weights in `fitted`, and returns for each item what a
fit without the item's group predicts. A new row would get such a prediction, so a later regression can learn how far to
trust it. Given no targets, it predicts from `fitted`. Groups are [items] numbers, or None if each item is its own.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

from ...evaluation.logistic import fit_logistic
from ...group_blocks import by_size, sums

ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Fitted:
    """A view of those of a head's fitted tensors whose names have a prefix. `fitted / name` extends the prefix."""

    tensors: dict[str, Tensor]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Fitted":
        return Fitted(self.tensors, f"{self.prefix}{name}/")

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


def logistic(fitted: Fitted, evidence: Tensor, labels: Tensor | None) -> Tensor:
    """[rows] logits. With so few columns, leaving a row out would change little, so no row is left out."""
    if labels is not None:
        fitted["weights"], fitted["bias"] = logistic_weights(evidence, labels)
    return evidence @ fitted["weights"] + fitted["bias"]


def ridge(
    fitted: Fitted,
    vectors: Tensor,
    targets: Tensor | None,
    penalty: float,
    known: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """Predictions [items, outputs] from `vectors` [items, width].

    If `known` is given, only the items that it marks are fitted to.
    """
    if targets is None:
        return (vectors - fitted["mean"]) @ fitted["weights"] + fitted["offset"]
    rows = slice(None) if known is None else known
    fitted["mean"], basis, white = _whitened(vectors[rows], penalty)
    fitted["offset"] = targets[rows].mean(0)
    centred = targets[rows] - fitted["offset"]
    fitted["weights"] = basis @ dots(white.T, centred.T)
    predicted = (vectors - fitted["mean"]) @ fitted["weights"]
    together = _grouped(white, None if groups is None else groups[rows])
    # The intercept is refitted too, or centred targets would leak the group's own. Then the offset of all items
    # takes the place of the others' mean, which is low just where the group's targets are high.
    errors = _inflated(F.pad(white, (0, 1), value=len(white) ** -0.5), together, centred - predicted[rows])
    others = (len(white) - together.bincount()[together]).clamp(min=1).to(white.device)
    predicted[rows] = centred - errors + sums(centred, together)[together] / others[:, None]
    return predicted + fitted["offset"]


def two_way_ridge(
    fitted: Fitted,
    texts: Tensor,
    images: Tensor,
    text: Tensor,
    image: Tensor,
    labels: Tensor | None,
    penalty: float,
    text_groups: Tensor | None = None,
    image_groups: Tensor | None = None,
) -> Tensor:
    """[rows] scores tᵀWp of the pairs `texts[text]`, `images[image]`, from the matrix Y of YES pairs.

    With the hat matrices H of the texts and G of the images, the fit is H Y G. Zeroing each group's block B in them,
    and multiplying by (I - B)⁻¹, leaves out every row that shares the group of a pair's text or that of its image.
    """
    if labels is None:
        return pair_dots((texts - fitted["text"]) @ fitted["weights"], text, images - fitted["picture"], image)
    fitted["text"], text_basis, u = _whitened(texts, penalty)
    fitted["picture"], image_basis, v = _whitened(images, penalty)
    # A text or image with many matches counts little more than one with a single match.
    y = labels * (sums(labels, text)[text] * sums(labels, image)[image]).clamp(min=1).rsqrt()
    yes = labels > 0
    by_text = sums(y[yes, None] * v[image[yes]], text[yes], len(u))
    by_image = sums(y[yes, None] * u[text[yes]], image[yes], len(v))
    core = dots(u.T, by_text.T)
    fitted["weights"] = text_basis @ core @ image_basis.T

    of_texts, of_images = _grouped(u, text_groups), _grouped(v, image_groups)
    left, text_part = _inflated(u, of_texts, u, by_text).split([u.shape[1], v.shape[1]], 1)
    right, image_part = _inflated(v, of_images, v, by_image).split([v.shape[1], u.shape[1]], 1)
    # All YES pairs, less those of the text's group, less those of the image's group, plus those of both.
    scores = pair_dots(dots(left, core.T) - (text_part - by_text), text, right, image)
    scores -= pair_dots(left, text, image_part - by_image, image)
    cells = of_texts[text.cpu()] * len(v) + of_images[image.cpu()]
    for rows in by_size(cells.unique(return_inverse=True)[1], ROWS_AT_ONCE):
        t, p = text[rows], image[rows]
        matches = y[rows][..., None] * v[p]
        scores[rows] += torch.linalg.vecdot(_chained(left[t], u[t], matches), right[p])
    return scores


def pair_dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    """[rows, ...] the dot products of `left[left_rows]` [rows, ..., width] and `right[right_rows]` [rows, width]."""
    parts = zip(left_rows.split(ROWS_AT_ONCE), right_rows.split(ROWS_AT_ONCE), strict=True)
    return torch.cat([torch.linalg.vecdot(left[a].movedim(0, -2), right[b]).movedim(-1, 0) for a, b in parts])


def inverse_root(covariance: Tensor, penalty: Tensor) -> Tensor:
    """W such that Wᵀ (covariance + penalty I) W is the identity."""
    identity = torch.eye(len(covariance), device=covariance.device)
    lower = torch.linalg.cholesky(covariance + penalty * identity)
    return torch.linalg.solve_triangular(lower, identity, upper=False).T


def _whitened(vectors: Tensor, penalty: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, a basis B, and U = (vectors - mean) B, such that U Uᵀ is ridge regression's hat matrix.

    `penalty` is relative to the centred vectors' mean squared length.
    """
    mean = vectors.mean(0)
    centred = vectors - mean
    spread = centred.square().sum(1).mean().clamp(min=1e-8)
    basis = inverse_root(dots(centred.T, centred.T), penalty * spread)
    return mean, basis, dots(centred, basis.T)


def _grouped(items: Tensor, groups: Tensor | None) -> Tensor:
    """[items] group numbers from 0, on the CPU. A single group cannot be left out, so each item then gets its own."""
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
