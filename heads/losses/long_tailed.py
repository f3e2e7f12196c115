"""featcache's own losses. Single-label forms use a softmax; the others treat each label as a yes-or-no question."""

from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from ..layers import LDAM_SCALE
from .loss import Loss


class CrossEntropy(Loss):
    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -self.log_likelihood(logits, labels)


class LogitAdjusted(Loss):
    reads = ("tau",)

    @cached_property
    def offsets(self) -> Tensor:
        tau = self.problem.prior_removal if self.config.tau is None else self.config.tau
        return tau * (self.prior.log() if self.task.exclusive else self.prior.logit(1e-6))

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -self.log_likelihood(logits + self.offsets, labels)


class ClassBalanced(CrossEntropy):
    reads, balances = ("beta",), True


class LDAM(Loss):
    """The label-distribution-aware margin loss, on scaled cosines.

    Class weights are deferred until the step schedule's second cut.
    """

    reads = ("beta",)

    @property
    def balances(self) -> bool:
        return self.progress >= 8 / 13

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        margins = LDAM_SCALE * 0.5 * (self.counts.min() / self.counts) ** 0.25
        return -self.log_likelihood(logits - labels * margins, labels)


class Focal(Loss):
    reads = ("gamma", "alpha")

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        gamma, alpha = self.config.gamma, self.config.alpha
        if self.task.exclusive:
            return (labels * _focal(logits.log_softmax(1), gamma)).sum(1)
        yes, no = (1, 1) if alpha is None else (alpha, 1 - alpha)
        positives, negatives = _focal(F.logsigmoid(logits), gamma), _focal(F.logsigmoid(-logits), gamma)
        return yes * labels * positives + no * (1 - labels) * negatives


class Asymmetric(Loss):
    """Per label: focal with γ 1 on positives, and with γ 4 on negatives after their probability drops by 0.05."""

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        shifted = (logits.sigmoid() - 0.05).clamp(min=0)
        return labels * _focal(F.logsigmoid(logits), 1) - (1 - labels) * shifted**4 * (-shifted).log1p()


def _focal(log_p: Tensor, gamma: float) -> Tensor:
    """-(1 - p)^γ log p. The floor keeps the gradient finite at p = 1 when γ < 1."""
    return -((-log_p.expm1()).clamp(min=1e-12) ** gamma) * log_p
