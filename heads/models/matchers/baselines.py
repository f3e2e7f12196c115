"""The aligned cosine, and the controls that show how much of a set of pairs can be answered from one side or none."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from ...base import ClosedFormHead
from ...batch import Batch, Data
from ...config import Config
from .pairs import Pairs
from .regression import Shelf, logistic, ridge, sums

LEANING_PENALTY = 3.0


class Matcher(ClosedFormHead):
    """A closed-form head for pairs, written as one function that learns when the pairs have labels."""

    tasks = ("pairs",)

    def logits(self, shelf: Shelf, pairs: Pairs) -> Tensor:
        """[rows]"""
        raise NotImplementedError

    def fit(self, data: Data) -> dict[str, Tensor]:
        shelf = Shelf({})
        self.logits(shelf, Pairs.to_learn(data))
        return shelf.tensors

    def forward(self, batch: Batch) -> Tensor:
        return self.logits(Shelf(self.fitted), Pairs.to_predict(self.problem, batch))[:, None]


class CosineConfig(Config):
    window: Literal["mean", "best"] = "mean"
    """Which cosine a text has when it is longer than the tower takes."""


class Cosine(Matcher):
    """The towers' mean cosine. Its scale and shift make it a logit, and never change its order."""

    Config = CosineConfig
    needs = ("tower",)

    def logits(self, shelf: Shelf, pairs: Pairs) -> Tensor:
        measure = pairs.cosine if self.config.window == "mean" else pairs.best_cosine
        cosines = torch.stack([measure(tower) for tower in self.problem.towers], 1).mean(1, keepdim=True)
        logistic(shelf, cosines, pairs.labels)
        return cosines @ shelf["weights"].clamp(min=0.1) + shelf["bias"]


class TextOnly(Matcher):
    needs = ("texts",)

    def logits(self, shelf: Shelf, pairs: Pairs) -> Tensor:
        evidence = leanings(shelf, pairs.texts.values(), pairs.text, pairs.text_groups, pairs.labels)
        return logistic(shelf, evidence, pairs.labels)


class ImageOnly(Matcher):
    def logits(self, shelf: Shelf, pairs: Pairs) -> Tensor:
        evidence = leanings(shelf, [pairs.joined], pairs.picture, pairs.image_groups, pairs.labels)
        return logistic(shelf, evidence, pairs.labels)


class AlwaysNo(Matcher):
    def logits(self, shelf: Shelf, pairs: Pairs) -> Tensor:
        return torch.full(pairs.text.shape, -20.0, device=pairs.text.device)


def leanings(
    shelf: Shelf,
    spaces: Iterable[Tensor],
    item: Tensor,
    groups: Tensor | None,
    labels: Tensor | None,
    logits: Tensor | None = None,
) -> Tensor:
    """[rows, spaces]: how far each row's `item`, a text or an image, leans to YES beyond what `logits` say.

    A training item's leaning is one damped Newton step on a bias of its own. Ridge regression from the items' vectors
    in each space, [items, width], carries it over to new items, and to the training items of other `groups`.
    """
    steps = None
    if labels is not None:
        chance = labels.mean().expand_as(labels) if logits is None else logits.sigmoid()
        steps = (sums(labels - chance, item) / (1 + sums(chance * (1 - chance), item)))[:, None]
    columns = [ridge(shelf / n, vectors, steps, LEANING_PENALTY, groups=groups) for n, vectors in enumerate(spaces)]
    return torch.cat(columns, 1)[item]
