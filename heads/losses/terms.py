"""The terms that cross-modal heads add to the classification loss, and the contrastive loss of retrieval."""

import torch.nn.functional as F
from torch import Tensor

EXCLUDED = -1e4


def word_loss(logits: Tensor, words: Tensor) -> Tensor:
    """Binary cross-entropy summed over the vocabulary, averaged over the rows that have words."""
    return masked_mean(F.binary_cross_entropy_with_logits(logits.float(), words, reduction="none").sum(1), has(words))


def divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """KL(softmax(target) ‖ softmax(logits)) for each row, with no gradient to the target."""
    target = target_logits.detach().float().log_softmax(1)
    return (target.exp() * (target - logits.float().log_softmax(1))).sum(1)


def squared_error(features: Tensor, target: Tensor) -> Tensor:
    """The mean squared error of each row, with no gradient to the target."""
    return (features.float() - target.detach()).square().mean(1)


def negatives(items: Tensor) -> Tensor:
    """[rows, rows] true where two pairs share neither image nor text. Another caption of an image is no negative."""
    return (items[:, None] != items).all(2)


def contrast(logits: Tensor, negative: Tensor) -> Tensor:
    """The cross-entropy of finding the diagonal of [images, texts] among the `negative` cells, in both directions."""
    logits = logits.float().masked_fill((~negative).fill_diagonal_(False), EXCLUDED)
    return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2


def has(words: Tensor) -> Tensor:
    """[rows]: 1 where a row has any word. Rows without words take no part in the losses on words."""
    return words.amax(1).sign()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1e-12)
