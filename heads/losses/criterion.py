"""The chosen loss and sampler, as a trained head is given them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.errors import FeatcacheError

from ..batch import Problem
from ..config import TrainingConfig
from . import LOSSES, Loss, find_loss
from .terms import masked_mean


class Criterion:
    """The classification loss of a batch. It is summed over a row's labels, so a row has equal weight in every task."""

    def __init__(self, config: TrainingConfig, problem: Problem, labels: Tensor) -> None:
        """`labels` are those of all training rows."""
        counts = torch.tensor(problem.counts)
        negatives = 0 if problem.task.exclusive else int((~labels.bool().any(1)).sum())
        sizes = F.pad(counts, (0, int(negatives > 0)), value=negatives).double()
        weights = (1 - config.beta) / (1 - config.beta**sizes)  # the inverse effective number of rows
        self._weights = F.pad(weights / weights.mean(), (0, int(negatives == 0))).float().to(labels.device)
        self.sampling: Tensor | None = None
        """[rows] the weights by which rows are sampled, or None if they are simply shuffled."""
        prior = (counts / problem.rows).to(labels.device)
        if config.sampler == "cb-resample":
            self.sampling = self._row_weights(labels.float())
            prior = self.sampling @ labels.float() / self.sampling.sum()
        kind = find_loss(config.loss).kind
        self.loss: Loss = kind(config if config.loss in LOSSES else kind.Config(**config.loss_settings), problem, prior)

    def __call__(self, logits: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean loss, over the rows where `mask` is 1."""
        return self.mean(self.terms(logits, labels), labels, mask)

    def mean(self, terms: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        weights = terms.new_ones(len(terms)) if mask is None else mask
        return masked_mean(terms.sum(1), weights * self._row_weights(labels) if self.loss.balances else weights)

    def terms(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Unweighted losses: [rows, 1] when single-label, else [rows, classes]."""
        terms = self.loss(logits.float(), labels)
        if terms.shape not in (labels.shape, labels.shape[:1], (len(labels), 1)):
            raise FeatcacheError(
                f"The loss {type(self.loss).__name__} gave the shape {list(terms.shape)}; return a loss for each row, "
                'as reduction="none" does.'
            )
        if self.loss.task.exclusive:
            return terms.reshape(len(labels), -1).sum(1, keepdim=True)
        return terms if terms.shape == labels.shape else terms.reshape(-1, 1).expand_as(labels) / labels.shape[1]

    def _row_weights(self, labels: Tensor) -> Tensor:
        """Each row's mean class weight. Rows with no label, such as NO pairs, are one more class, which comes last."""
        count = labels.sum(1)
        return labels @ self._weights[:-1] / count.clamp(min=1) + (1 - count).clamp(min=0) * self._weights[-1]
