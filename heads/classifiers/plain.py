"""Heads on the image vector alone: the backbone rows of the CMLTNet paper's Table 2."""

from pydantic import PositiveInt
from torch import Tensor, nn

from featcache.heads.config import TrainingConfig
from featcache.heads.data import Batch, Problem
from featcache.heads.head import TrainedHead


class Linear(TrainedHead):
    def __init__(self, config: TrainingConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.classify = self.classifier(problem.width)
        if type(self.classify) is nn.Linear:  # few rows never undo a random start in the directions that they miss
            nn.init.zeros_(self.classify.weight)

    def forward(self, batch: Batch) -> Tensor:
        return self.classify(batch.image)


class MLPConfig(TrainingConfig):
    width: PositiveInt = 512


class MLP(TrainedHead):
    Config = MLPConfig

    def __init__(self, config: MLPConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.layers = nn.Sequential(nn.Linear(problem.width, config.width), nn.ReLU(), self.classifier(config.width))

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch.image)
