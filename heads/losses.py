"""Classification losses and class balancing, for any trained head.

Labels are [rows, classes] in every task: 0 or 1, or between after mixup. Single-label losses use a softmax; the
others treat each label as its own yes-or-no question, and sum over labels so that a row weighs alike in every task.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.heads.config import TrainingConfig
from featcache.heads.data import Problem
from featcache.heads.layers import LDAM_SCALE

LDAM_LARGEST_MARGIN = 0.5
DEFERRED_FROM = 8 / 13
"""The share of training after which LDAM-DRW reweights: the second rate cut of the step schedule."""


def class_weights(counts: Tensor, beta: float) -> Tensor:
    """The inverse effective number of rows, (1 - β) / (1 - βⁿ), scaled to mean 1."""
    weights = (1 - beta) / (1 - beta ** counts.double())
    return (weights / weights.mean()).float()


def row_weights(labels: Tensor, weights: Tensor) -> Tensor:
    """Each row's mean class weight. Rows with no label, such as NO pairs, are one more class, whose weight is last."""
    count = labels.sum(1)
    return labels @ weights[:-1] / count.clamp(min=1) + (1 - count).clamp(min=0) * weights[-1]


def focal(log_p: Tensor, gamma: float) -> Tensor:
    """-(1 - p)^γ log p. The floor keeps the gradient finite at p = 1 when γ < 1."""
    return -((-log_p.expm1()).clamp(min=1e-12) ** gamma) * log_p


def asymmetric(logits: Tensor, labels: Tensor) -> Tensor:
    """Per label: focal with γ 1 on positives, and with γ 4 on negatives after their probability drops by 0.05."""
    shifted = (logits.sigmoid() - 0.05).clamp(min=0)
    return labels * focal(F.logsigmoid(logits), 1) - (1 - labels) * shifted**4 * (-shifted).log1p()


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


class Criterion:
    """The classification loss and the sampler's weights that a config asks for."""

    def __init__(self, config: TrainingConfig, problem: Problem, labels: Tensor) -> None:
        """`labels` are those of all training rows."""
        self.config = config
        self.task = problem.task
        self.progress = 0.0
        """The share of training done, kept up by the training loop."""
        counts, device = torch.tensor(problem.counts), labels.device
        negatives = 0 if problem.task.exclusive else int((~labels.bool().any(1)).sum())
        weights = class_weights(F.pad(counts, (0, int(negatives > 0)), value=negatives), config.beta)
        self._weights = F.pad(weights, (0, int(negatives == 0))).to(device)
        self._margins = (LDAM_SCALE * LDAM_LARGEST_MARGIN * (counts.min() / counts) ** 0.25).to(device)

        self.sampling: Tensor | None = None
        """[rows] weights to draw rows by, unless they are simply shuffled."""
        prior = (counts / problem.rows).to(device)
        if config.sampler == "cb-resample":
            self.sampling = row_weights(labels.float(), self._weights)
            prior = self.sampling @ labels.float() / self.sampling.sum()  # adjust only for the imbalance that is left
        tau = problem.prior_removal if config.tau is None else config.tau
        self._offsets = tau * (prior.log() if problem.task.exclusive else prior.logit(1e-6))

    def __call__(self, logits: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean loss, over the rows where `mask` is 1."""
        return self.mean(self.terms(logits, labels), labels, mask)

    def mean(self, terms: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        losses = terms.sum(1)
        weights = torch.ones_like(losses) if mask is None else mask
        if self.config.loss == "cb-reweight" or (self.config.loss == "ldam-drw" and self.progress >= DEFERRED_FROM):
            weights = weights * row_weights(labels, self._weights)
        return masked_mean(losses, weights)

    def terms(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Unweighted losses, shaped as `log_likelihood`."""
        logits, config = logits.float(), self.config
        if config.loss == "asymmetric":
            terms = asymmetric(logits, labels)
            return terms.sum(1, keepdim=True) if self.task.exclusive else terms
        if config.loss == "logit-adjusted":
            logits = logits + self._offsets
        elif config.loss == "ldam-drw":
            logits = logits - labels * self._margins
        if config.loss != "focal":
            return -self.log_likelihood(logits, labels)
        if self.task.exclusive:
            return (labels * focal(logits.log_softmax(1), config.gamma)).sum(1, keepdim=True)
        yes, no = (1, 1) if config.alpha is None else (config.alpha, 1 - config.alpha)
        positive, negative = (focal(F.logsigmoid(z), config.gamma) for z in (logits, -logits))
        return yes * labels * positive + no * (1 - labels) * negative

    def log_likelihood(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Log probabilities of the true answers: [rows, 1] when single-label, else [rows, classes]."""
        if self.task.exclusive:
            return (logits.float().log_softmax(1) * labels).sum(1, keepdim=True)
        return -F.binary_cross_entropy_with_logits(logits.float(), labels, reduction="none")
