"""The base learners of the ensemble: several ways to score the classes from one backbone's features.

Training examples are scored by the same code as new rows, but their own group is subtracted from every sum that
involves labels or words. A `State` holds what was learned, and its keys decide which base learners there are.
"""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

from ....group_blocks import mix_within, products_within, sum_within
from ..zero_shot import TEMPERATURE
from .discriminant import discriminant
from .ridge import LeftOut, design
from .space import embed

State = Mapping[str, Tensor]

ZERO_SHOT = ("zero-shot", "zero-shot-standard", "zero-shot-rare")
"""The base learners that need no training example of a class."""


def within(state: State, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def name_cosines(state: State, image: Tensor) -> Tensor:
    return dots(F.normalize(image), state["prompts"])


def name_shares(state: State, image: Tensor) -> Tensor:
    return (TEMPERATURE * name_cosines(state, image)).softmax(1)


def base_scores(state: State, image: Tensor, left_out: LeftOut | None = None) -> dict[str, Tensor]:
    """Each base learner's scores [rows, classes], from raw features. Their scales are arbitrary."""
    points = embed(state, image)
    if left_out:
        predicted = left_out.predicted
    else:
        inputs = design(points, state["landmarks"].float())
        predicted = {kind: dots(inputs, weights) for kind, weights in within(state, "ridge/").items()}
    shares = predicted["labels"]
    clipped = shares.clamp(0, 1)
    scores = {"ridge": shares}
    # The constants keep logarithms finite where a ridge predicts 0 or 1.
    if "floor" in state:  # multi-label
        scores["odds"] = ((clipped + state["floor"]) / (1.05 - clipped)).log()
    else:
        scores["odds"] = (clipped + 0.03).log()
        if "smooth-labels" in predicted:
            scores["discriminant"] = discriminant(state, predicted["smooth-labels"], left_out)
        means = _ClassSums(state["class-sums"], points, left_out)
        scores["means"] = means.cosines(means.blend(shares))
    if "tightness" in state:
        scores["prototypes"] = _prototypes(state, points, left_out)
    for kind, sums in within(state, "sums/").items():
        own = (left_out.targets if left_out else predicted)[kind]
        scores[kind] = _ClassSums(sums, own, left_out).cosines(predicted[kind])
    for encoder, names in within(state, "names/").items():
        scores[f"names:{encoder}"] = dots(F.normalize(dots(shares, names.T)), names)
    if "prompts" in state:
        cosines = scores["zero-shot"] = name_cosines(state, image)
        scores["zero-shot-standard"] = (cosines - state["prompt-mean"]) / state["prompt-spread"]
        if "rarity" in state:
            standard = scores["zero-shot-standard"]
            scores["zero-shot-rare"] = (standard - standard.mean(1, keepdim=True)) * state["rarity"]
        # With "ridge", this amounts to a ridge that starts from the zero-shot answer and learns its mistakes.
        scores["zero-shot-residual"] = name_shares(state, image) - predicted["name-shares"]
    return scores


def _prototypes(state: State, points: Tensor, left_out: LeftOut | None) -> Tensor:
    """The nearest class mean, trusting each mean as far as the number of groups behind it warrants.

    If two images of a class have cosine r, a new one is expected at cosine e = r / √(r + (1 - r) / n) to the mean of n.
    With normal errors, the log likelihood ratio of a cosine c is then in proportion to e (c - e / 2).
    """
    unlifted = points[:, :-1]  # the constant coordinate would favour large classes, whose means are shorter
    sums = state["class-sums"] + state.get("anchors", 0)
    cosines = _ClassSums(sums[:, :-1], unlifted, left_out).cosines(unlifted)
    tightness = state["tightness"]
    # A left-out row's class keeps its n, as it keeps its prior: a smaller n would leak the row's label.
    expected = tightness / (tightness + (1 - tightness) / state["group-counts"]).sqrt()
    return (cosines - expected / 2) * expected / tightness


class _ClassSums:
    """The sum of each class's vectors, [classes, width].

    For a left-out row, its group's `own` vectors are subtracted.
    """

    def __init__(self, sums: Tensor, own: Tensor, left_out: LeftOut | None) -> None:
        self.sums, self.own, self.left_out = sums, own, left_out
        squares = sums.square().sum(1)
        if left_out:
            change = left_out.labels * (self._own_part(own, left_out) - 2 * dots(own, sums))
            squares = squares + sum_within(change, left_out.size)
        self.lengths = squares.clamp(min=1e-3).sqrt()

    def cosines(self, vectors: Tensor) -> Tensor:
        """[rows, classes]"""
        unit = F.normalize(vectors)
        products = dots(unit, self.sums)
        if self.left_out:
            products = products - self._own_part(unit, self.left_out)
        return products / self.lengths

    def blend(self, shares: Tensor) -> Tensor:
        """[rows, width] the sums' directions, weighted by `shares` [rows, classes]."""
        mixture = shares / self.lengths
        blend = dots(mixture, self.sums.T)
        if self.left_out:
            blend = blend - mix_within(products_within(mixture, self.left_out.labels, self.left_out.size), self.own)
        return blend

    def _own_part(self, vectors: Tensor, left_out: LeftOut) -> Tensor:
        """[rows, classes] each vector's dot product with what its group put into each sum."""
        return mix_within(products_within(vectors, self.own, left_out.size), left_out.labels)
