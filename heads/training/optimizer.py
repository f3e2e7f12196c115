"""Adam and its learning-rate schedules.

`torch.optim.Optimizer` imports the compiler on first use, which takes longer than training a small head, so this
calls the same fused kernels through torch's functional interface.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from ..config import TrainingConfig

WARM_UP = 0.1


def rate(config: TrainingConfig, progress: float) -> float:
    """The share of the full learning rate once a share `progress` of training is done."""
    if config.schedule == "step":  # over 13 epochs: a tenth after epochs 4, 8 and 12
        return 0.1 ** int(progress * 13 / 4)
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


class Adam:
    def __init__(
        self, parameters: Iterable[Tensor], config: TrainingConfig, rates: Mapping[nn.Module, float] | None = None
    ) -> None:
        """`rates` stand in for `config.lr` in some modules."""
        self.config = config
        self.factors: dict[Tensor, float] = {
            p: lr / config.lr for module, lr in (rates or {}).items() for p in module.parameters()
        }
        self.parameters = [p for p in parameters if self.factors.get(p) != 0]
        self.moments = [
            (torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device)) for p in self.parameters
        ]
        """For each parameter: the mean gradient, the mean squared gradient, and the steps taken."""

    def step(self, lr: float) -> None:
        """Apply and clear the gradients."""
        live = [(p, p.grad, *m) for p, m in zip(self.parameters, self.moments, strict=True) if p.grad is not None]
        for factor in {self.factors.get(p, 1.0) for p, *_ in live}:
            self._update([entry for entry in live if self.factors.get(entry[0], 1.0) == factor], lr * factor)

    def _update(self, live: list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]], lr: float) -> None:
        parameters, gradients, means, squares, steps = map(list, zip(*live, strict=True))
        update = adamw if self.config.optimizer == "adamw" else adam
        with torch.no_grad():
            update(
                parameters,
                gradients,
                means,
                squares,
                [],
                steps,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr,
                weight_decay=self.config.weight_decay,
                eps=1e-8,
                maximize=False,
            )
        for parameter in parameters:
            parameter.grad = None
