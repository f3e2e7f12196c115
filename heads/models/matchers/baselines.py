"""The text tower's cosine, and controls that show how well pairs are answered from one side or from neither."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from ...base import ClosedFormHead
from ...batch import Batch, Data
from ...config import Config, LayersConfig
from ...group_blocks import sums
from .pairs import Pairs
from .regression import Fitted, logistic, ridge

BIAS_PENALTY = 3.0
WEIGHING = ("weights", "bias", "centre")
"""The tensors of a matcher's last regression, which weighs all the evidence."""


class Matcher(ClosedFormHead):
    """A closed-form head for pairs.

    Its one method, `logits`, fits when the pairs have labels and predicts otherwise.
    """

    tasks = ("pairs",)
    borrows = True

    def logits(self, fitted: Fitted, pairs: Pairs) -> Tensor:
        """[rows] logits of YES. In training, store what is learned in `fitted`; in prediction, read it from there."""
        raise NotImplementedError

    def fit(self, data: Data) -> dict[str, Tensor]:
        fitted, untuned = Fitted({}), data.untuned_fit
        self.logits(fitted, Pairs.to_learn(data))
        shapes = ({key: each[key].shape for key in WEIGHING if key in each} for each in (fitted.tensors, untuned))
        alike = next(shapes) == next(shapes)
        return fitted.tensors | {key: untuned[key] for key in WEIGHING if alike and key in untuned}

    def rescale(self, scale: float, shift: float) -> None:
        self.fitted |= {"weights": scale * self.fitted["weights"], "bias": scale * self.fitted["bias"] + shift}

    def forward(self, batch: Batch) -> Tensor:
        return self.logits(Fitted(self.fitted), Pairs.to_predict(self.problem, batch))[:, None]


class CosineConfig(Config):
    window: Literal["mean", "best"] = "mean"
    """A text that is too long for the tower is cut into windows. This picks their mean, or the best-matching one."""


class Cosine(Matcher):
    """The mean cosine over the text towers.

    A positive scale and a shift make it a logit without changing the ranking.
    """

    Config = CosineConfig
    needs = ("tower",)

    def logits(self, fitted: Fitted, pairs: Pairs) -> Tensor:
        measure = pairs.cosine if self.config.window == "mean" else pairs.best_cosine
        cosines = torch.stack([measure(tower) for tower in self.problem.towers], 1).mean(1, keepdim=True)
        logistic(fitted, cosines, pairs.labels)
        return cosines @ fitted["weights"].clamp(min=0.1) + fitted["bias"]


class TextOnly(Matcher):
    needs = ("texts",)

    def logits(self, fitted: Fitted, pairs: Pairs) -> Tensor:
        evidence = side_biases(fitted, pairs.texts.values(), pairs.text, pairs.text_groups, pairs.labels)
        return logistic(fitted, evidence, pairs.labels)


class ImageOnly(Matcher):
    Config = LayersConfig

    def logits(self, fitted: Fitted, pairs: Pairs) -> Tensor:
        evidence = side_biases(fitted, [pairs.joined], pairs.image, pairs.image_groups, pairs.labels)
        return logistic(fitted, evidence, pairs.labels)


class AlwaysNo(Matcher):
    borrows = False

    def logits(self, fitted: Fitted, pairs: Pairs) -> Tensor:
        return torch.full(pairs.text.shape, -20.0, device=pairs.text.device)


def weighed_with_biases(fitted: Fitted, pairs: Pairs, evidence: Tensor, images: Iterable[Tensor]) -> Tensor:
    """[rows] logits from `evidence` [rows, columns], and from the biases of texts and images that it leaves over.

    `images` are the spaces [images, width] in which an image's bias is predicted.
    """
    labels = pairs.labels
    first = None if labels is None else logistic(Fitted({}), evidence, labels)
    of_texts = side_biases(fitted / "texts", pairs.texts.values(), pairs.text, pairs.text_groups, labels, first)
    of_images = side_biases(fitted / "pictures", images, pairs.image, pairs.image_groups, labels, first)
    return logistic(fitted, torch.cat([evidence, of_texts, of_images], 1), labels)


def side_biases(
    fitted: Fitted,
    spaces: Iterable[Tensor],
    item: Tensor,
    groups: Tensor | None,
    labels: Tensor | None,
    logits: Tensor | None = None,
) -> Tensor:
    """[rows, spaces] the bias towards YES of each row's `item`, a text or an image, beyond what `logits` explain.

    A training item's bias is estimated by one damped Newton step. A ridge regression from the items' vectors in each
    space, [items, width], then predicts the bias of new items, and of each training item from the other `groups`.
    """
    steps = None
    if labels is not None:
        probability = labels.mean().expand_as(labels) if logits is None else logits.sigmoid()
        steps = (sums(labels - probability, item) / (1 + sums(probability * (1 - probability), item)))[:, None]
    columns = [ridge(fitted / n, vectors, steps, BIAS_PENALTY, groups=groups) for n, vectors in enumerate(spaces)]
    return torch.cat(columns, 1)[item]
