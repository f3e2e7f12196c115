"""Layers that several heads use."""

import torch.nn.functional as F
from torch import Tensor, nn

LDAM_SCALE = 30.0


def block(inputs: int, outputs: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), activation())


class CosineClassifier(nn.Linear):
    """LDAM's last layer: scaled cosines between a row and each class's weight vector."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return LDAM_SCALE * F.linear(F.normalize(features), F.normalize(self.weight))
