"""The members: several ways to score the classes from one backbone's features.

Training examples are scored by the same code as new rows, with their own part taken out of every sum that involves
labels or words. A `State` holds what was learned; the keys that it has decide which members there are.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from featcache.heads.classifiers.auto.ridge import design
from featcache.heads.classifiers.auto.space import embed
from featcache.heads.classifiers.zero_shot import TEMPERATURE
from featcache.products import dots

State = Mapping[str, Tensor]

UNTAUGHT = ("zero-shot", "zero-shot-standard")
"""The members that need no example of a class."""


@dataclass(frozen=True)
class LeftOut:
    """What training examples put into a `State`, and what the ridge predicts for each without it."""

    targets: Mapping[str, Tensor]
    predicted: Mapping[str, Tensor]
    slack: Tensor
    """[examples, 1] one minus the leverage, in the discriminant's ridge."""


def within(state: State, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def name_cosines(state: State, image: Tensor) -> Tensor:
    return dots(F.normalize(image), state["prompts"])


def name_shares(state: State, image: Tensor) -> Tensor:
    return (TEMPERATURE * name_cosines(state, image)).softmax(1)


def members(state: State, image: Tensor, left_out: LeftOut | None = None) -> dict[str, Tensor]:
    """[rows, classes] scores by member, from raw features. Their scales are arbitrary."""
    points = embed(state, image)
    if left_out:
        predicted, own, labels = left_out.predicted, left_out.targets, left_out.targets["labels"]
    else:
        inputs = design(points, state["landmarks"])
        predicted = {kind: dots(inputs, weights) for kind, weights in within(state, "ridge/").items()}
        own, labels = {}, points.new_zeros(len(points), len(state["counts"]))
    shares = predicted["labels"]
    clipped = shares.clamp(0, 1)
    scores = {"ridge": shares}
    # The constants keep logarithms finite where a ridge predicts 0 or 1.
    if "floor" in state:  # multi-label
        scores["odds"] = ((clipped + state["floor"]) / (1.05 - clipped)).log()
    else:
        scores["odds"] = (clipped + 0.03).log()
        scores["discriminant"] = _discriminant(state, predicted["smooth-labels"], labels, left_out)
        sums = state["class-sums"]
        mixture = shares / _lengths(sums, labels, points)
        blend = dots(mixture, sums.T) - (mixture * labels).sum(1, keepdim=True) * points
        scores["means"] = _likeness(blend, sums, labels, points)
    for kind, sums in within(state, "sums/").items():
        scores[kind] = _likeness(predicted[kind], sums, labels, own.get(kind, predicted[kind]))
    for encoder, names in within(state, "names/").items():
        scores[f"names:{encoder}"] = dots(F.normalize(dots(shares, names.T)), names)
    if "prompts" in state:
        cosines = scores["zero-shot"] = name_cosines(state, image)
        scores["zero-shot-standard"] = (cosines - state["prompt-mean"]) / state["prompt-spread"]
        # With "ridge", this amounts to a ridge that starts from the zero-shot answer and learns its mistakes.
        scores["zero-shot-residual"] = name_shares(state, image) - predicted["name-shares"]
    return scores


def _discriminant(state: State, shares: Tensor, labels: Tensor, left_out: LeftOut | None) -> Tensor:
    """Kernel discriminant analysis from ridge predictions f, without a matrix of the features' size.

    With Q the labels' residual scatter, a row's squared Mahalanobis distance to the mean of class c is, up to a term
    that all classes share, (e_c - f)ᵀ Q⁻¹ (e_c - f) - 1/n_c. One pseudo-example is added to Q and n, which draws the
    means of rare classes towards the centre. Leaving an example out changes Q by rank one (Sherman-Morrison).
    """
    precision = state["precision"]
    scores = 2 * dots(shares, precision) - precision.diag() + 1 / (state["counts"] - labels + 1)
    if left_out is None:
        return scores
    errors = labels - shares
    pull = dots(errors, precision)
    offsets = pull - (pull * shares).sum(1, keepdim=True)
    return scores - offsets.square() / (1 / left_out.slack - (pull * errors).sum(1, keepdim=True)).clamp(min=1e-3)


def _lengths(sums: Tensor, labels: Tensor, own: Tensor) -> Tensor:
    """[rows, classes] the length of each class's sum, without the row's `own` vector."""
    squares = sums.square().sum(1) + labels * (labels * own.square().sum(1, keepdim=True) - 2 * dots(own, sums))
    return squares.clamp(min=1e-3).sqrt()


def _likeness(vectors: Tensor, sums: Tensor, labels: Tensor, own: Tensor) -> Tensor:
    """[rows, classes] the cosine of `vectors` to each class's sum, without the row's `own` vector."""
    unit = F.normalize(vectors)
    return (dots(unit, sums) - labels * (unit * own).sum(1, keepdim=True)) / _lengths(sums, labels, own)
