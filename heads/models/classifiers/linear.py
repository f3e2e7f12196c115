"""Heads on the image vector alone: the backbone rows of the CMLTNet paper's Table 2."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ...base import Stage, TrainedHead
from ...batch import Batch, Data, Problem
from ...config import TrainingConfig
from ...losses.criterion import Criterion
from ...training.augmentation import NARROW, strength

SOLVED_SCORES = 2_000_000
"""L-BFGS finds a narrow head's initial weights from a sample whose rows times classes come to about this many."""


class Linear(TrainedHead):
    def __init__(self, config: TrainingConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.classify = self.classifier(problem.width)
        if type(self.classify) is nn.Linear:  # a random start would persist in directions that no row spans
            nn.init.zeros_(self.classify.weight)

    def forward(self, batch: Batch) -> Tensor:
        return self.classify(batch.image)

    def stages(self) -> list[Stage]:
        [stage] = super().stages()
        narrow = self.problem.width < NARROW and type(self.classify) is nn.Linear
        return [replace(stage, starts=[self._solve] * narrow)]

    @torch.enable_grad()
    def _solve(self, data: Data) -> None:
        """Start at the minimum of the loss, found by L-BFGS. The fewer weights there are, the weaker their L2 penalty.

        Adam moves each weight by about the learning rate a step. Hundreds of small weights add up to large logits, but
        a few must each be large, and short training never gets them there.
        """
        from scipy.optimize import minimize

        train, weights = data.train, list(self.classify.parameters())
        assert train.labels is not None
        index = torch.randperm(len(train), device=train.device)[: max(SOLVED_SCORES // train.labels.shape[1], 2000)]
        batch = self.standardise(train.take(index, augment=self.config.views))
        criterion = Criterion(self.config, self.problem, train.labels)
        penalty = strength(self.problem) / (2 * len(train))
        drawn = None if criterion.sampling is None else criterion.sampling[index]

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            for weight, part in zip(weights, torch.from_numpy(values).split([w.numel() for w in weights]), strict=True):
                weight.data.copy_(part.view_as(weight))
            loss = criterion(self(batch), batch.labels, drawn) + penalty * weights[0].square().sum()
            return loss.item(), _flat(torch.autograd.grad(loss, weights))

        objective(minimize(objective, _flat(weights), jac=True, method="L-BFGS-B", options={"maxiter": 200}).x)


def _flat(tensors: Sequence[Tensor]) -> np.ndarray:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu().double().numpy()


class MLPConfig(TrainingConfig):
    width: PositiveInt = 512


class MLP(TrainedHead):
    Config = MLPConfig

    def __init__(self, config: MLPConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.layers = nn.Sequential(nn.Linear(problem.width, config.width), nn.ReLU(), self.classifier(config.width))

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch.image)
