"""Kernel discriminant analysis from a ridge's predictions f of the labels, without a matrix of the features' size.

With Q the labels' residual scatter, a row's squared Mahalanobis distance to the mean of class c is, up to a term that
all classes share, (e_c - f)ᵀ Q⁻¹ (e_c - f) - 1/n_c. One pseudo-example is added to Q and n, which draws the means of
rare classes towards the centre. Leaving a group out changes Q by a matrix of low rank (Woodbury's identity).
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from featcache.accel.matmul import dots

from ....group_blocks import inverse, mix_within, products_within, sum_within
from .ridge import LeftOut


def fit_discriminant(counts: Tensor, explained: Tensor) -> dict[str, Tensor]:
    """Q⁻¹, where Q = diag(counts + 1) - explained explainedᵀ.

    With more classes than `explained` has columns, it is kept as F in diag(1 / (counts + 1)) + F Fᵀ, so that time and
    memory are linear in the classes.
    """
    if len(counts) <= explained.shape[1]:
        return {"precision": torch.linalg.inv((counts + 1).diag() - dots(explained, explained))}
    scaled = explained / (counts + 1)[:, None]
    values, vectors = torch.linalg.eigh(dots(scaled.T, explained.T))
    return {"precision-factor": dots(scaled, (vectors * (1 - values).clamp(min=1e-6).rsqrt()).T)}


def discriminant(state: Mapping[str, Tensor], shares: Tensor, left_out: LeftOut | None) -> Tensor:
    """[rows, classes] scores from the predicted labels, `shares`."""
    scores = 2 * _times_precision(state, shares) - _precision_diagonal(state)
    if left_out is None:
        return scores + 1 / (state["counts"] + 1)
    size, errors = left_out.size, left_out.labels - shares
    pull = _times_precision(state, errors)
    push = mix_within(inverse(left_out.inflation - products_within(pull, errors, size), 1e-3), pull)
    # Without the group, Q⁻¹ grows by pullᵀ push.
    scores += 2 * mix_within(products_within(shares, pull, size), push) - sum_within(pull * push, size)
    return scores + 1 / (state["counts"] - sum_within(left_out.labels, size) + 1)


def _times_precision(state: Mapping[str, Tensor], rows: Tensor) -> Tensor:
    if "precision" in state:
        return dots(rows, state["precision"])
    factor = state["precision-factor"]
    return rows / (state["counts"] + 1) + dots(rows @ factor, factor)


def _precision_diagonal(state: Mapping[str, Tensor]) -> Tensor:
    if "precision" in state:
        return state["precision"].diag()
    return 1 / (state["counts"] + 1) + torch.linalg.vector_norm(state["precision-factor"], dim=1).square()
