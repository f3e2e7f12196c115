"""The terms that cross-modal heads add to the classification loss."""

import torch.nn.functional as F
from torch import Tensor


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


def has(words: Tensor) -> Tensor:
    """[rows]: 1 where a row has any word. Rows without words take no part in the losses on words."""
    return words.amax(1).sign()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1e-12)
