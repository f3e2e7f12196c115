"""Augmentation of features. It takes the place of augmenting the pixels, which a cache does not hold."""

from dataclasses import replace

import torch
from torch import Tensor

from ..batch import Batch, Problem
from ..config import TrainingConfig

SLACK = 1 << 17
NARROW = 128
"""Narrower features than this have little redundancy: dropping one of two columns loses half of the information."""


def strength(problem: Problem) -> float:
    """The factor on `noise`, `dropout` and `mixup`. Below a width of `NARROW`, it falls in proportion to the width."""
    return min(1.0, problem.width / NARROW)


class Augmenter:
    """Mixup, then Gaussian noise, then dropout, on batches of up to `rows` shuffled rows.

    Drawing noise costs more than a head's layers, so each batch takes a window of one long draw, from a random offset.
    """

    def __init__(self, config: TrainingConfig, problem: Problem, rows: int, device: torch.device) -> None:
        noise, dropout, mixup = (strength(problem) * value for value in (config.noise, config.dropout, config.mixup))
        self._mixup = 0.0 if problem.task.paired else mixup
        self._draws: tuple[Tensor, ...] = ()
        if noise or dropout:
            size = rows * problem.width + SLACK
            keep = (torch.rand(size, device=device) >= dropout) / (1 - dropout)
            self._draws = torch.randn(size, device=device) * noise * keep, keep
        self.active = bool(self._mixup or self._draws)

    def __call__(self, batch: Batch) -> Batch:
        if self._mixup:
            batch = _mixed(batch, self._mixup * torch.rand(len(batch.image), device=batch.image.device))
        if self._draws:
            start = int(torch.randint(SLACK, ()))
            noise, keep = (draw[start : start + batch.image.numel()].view_as(batch.image) for draw in self._draws)
            batch = replace(batch, image=torch.addcmul(noise, batch.image, keep))
        return batch


def _mixed(batch: Batch, shares: Tensor) -> Batch:
    """Mix each row with the row before it, which gets the weight in `shares`."""

    def mix(values: Tensor) -> Tensor:
        return values.lerp(values.roll(1, 0), shares.view(-1, *[1] * (values.dim() - 1))) if len(values) else values

    extra = {name: mix(values) for name, values in batch.extra.items()}
    return Batch(mix(batch.image), mix(batch.labels), mix(batch.words), extra)
