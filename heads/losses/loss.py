"""What a classification loss is. A user's own loss is one such class in a file."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Problem
from ..config import Config


class Loss:
    """A classification loss. Labels are [rows, classes] in every task: 0 or 1, or between the two after mixup."""

    Config: ClassVar[type[Config]] = Config
    """The loss's own settings, which `--set` reaches by name."""
    reads: ClassVar[tuple[str, ...]] = ()
    """For featcache's own losses: the settings of `TrainingConfig` that the loss reads."""

    def __init__(self, config: Any, problem: Problem, prior: Tensor) -> None:
        self.config, self.problem, self.task = config, problem, problem.task
        self.counts = torch.tensor(problem.counts).to(prior)
        """[classes] the training rows of each class."""
        self.prior = prior
        """[classes] each class's share of the rows that the sampler draws."""
        self.progress = 0.0
        """The share of training that is done."""

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss of each row [rows], or of each row and class [rows, classes], from float32 logits."""
        raise NotImplementedError

    @property
    def balances(self) -> bool:
        """Whether the rows are now weighted by the inverse effective size of their classes."""
        return False

    def log_likelihood(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Log probabilities of the true answers: [rows, 1] when single-label, else [rows, classes]."""
        if self.task.exclusive:
            return (logits.float().log_softmax(1) * labels).sum(1, keepdim=True)
        return -F.binary_cross_entropy_with_logits(logits.float(), labels, reduction="none")
