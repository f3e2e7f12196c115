"""The regressions behind the closed-form matchers. Each takes time in proportion to the rows.

One function both fits and predicts. Given targets, it stores its weights in a `Shelf` and returns leave-one-out
predictions, which are what a new row would get, so a later regression can learn how far to trust them. Given none, it
predicts from the shelf.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.heads.logistic import fit_logistic
from featcache.products import dots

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


def ridge(shelf: Shelf, vectors: Tensor, targets: Tensor | None, penalty: float, known: Tensor | None = None) -> Tensor:
    """[items, outputs] from `vectors` [items, width]. `known` marks the items whose `targets` count, if not all do."""
    if targets is None:
        return (vectors - shelf["mean"]) @ shelf["weights"] + shelf["offset"]
    rows = slice(None) if known is None else known
    shelf["mean"], basis, white = _whitened(vectors[rows], penalty)
    shelf["offset"] = targets[rows].mean(0)
    centred = targets[rows] - shelf["offset"]
    shelf["weights"] = basis @ dots(white.T, centred.T)
    predicted, leverage = (vectors - shelf["mean"]) @ shelf["weights"], _leverage(white)[:, None]
    predicted[rows] = (predicted[rows] - leverage * centred) / (1 - leverage)
    return predicted + shelf["offset"]


def two_way_ridge(
    shelf: Shelf, texts: Tensor, pictures: Tensor, text: Tensor, picture: Tensor, labels: Tensor | None, penalty: float
) -> Tensor:
    """[rows] scores tᵀWp of the pairs `texts[text]`, `pictures[picture]`, from the matrix Y of YES pairs.

    With the hat matrices H of the texts and G of the pictures, the fit is H Y G. Zeroing their diagonals h and g, and
    dividing by 1 - h and 1 - g, leaves out every row that shares a pair's text or its picture.
    """
    if labels is None:
        return pair_dots((texts - shelf["text"]) @ shelf["weights"], text, pictures - shelf["picture"], picture)
    shelf["text"], text_basis, u = _whitened(texts, penalty)
    shelf["picture"], picture_basis, v = _whitened(pictures, penalty)
    # A text or picture with many matches counts little more than one with a single match.
    y = labels * (sums(labels, text)[text] * sums(labels, picture)[picture]).clamp(min=1).rsqrt()
    yes = labels > 0
    by_text = sums(y[yes, None] * v[picture[yes]], text[yes], len(u))
    by_picture = sums(y[yes, None] * u[text[yes]], picture[yes], len(v))
    core = dots(u.T, by_text.T)
    shelf["weights"] = text_basis @ core @ picture_basis.T
    h, g = _leverage(u), _leverage(v)
    pair = (text * len(v) + picture).unique(return_inverse=True)[1]  # a table may repeat a pair
    scores = pair_dots(dots(u, core.T) - h[:, None] * by_text, text, v, picture)
    scores += g[picture] * (h[text] * sums(y, pair)[pair] - pair_dots(u, text, by_picture, picture))
    return scores / (1 - h[text]) / (1 - g[picture])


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


def _leverage(white: Tensor) -> Tensor:
    return white.square().sum(1).clamp(max=0.999)
