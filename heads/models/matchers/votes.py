"""Votes that IGFE adds to its own. They are fitted in closed form before it trains, so it starts from their answer."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ...base import ClosedFormHead
from ...batch import Batch, Data, Problem
from .hubness import BANK, banks, hubness
from .pairs import Pairs
from .regression import logistic_weights

Voter = TypeVar("Voter", bound=ClosedFormHead)


class AlignedVote(nn.Module):
    """A logit from each tower's mean and best cosine and from the hubness of both sides. Only its weight trains."""

    texts: Tensor
    pictures: Tensor
    """The bank of image vectors. Stored runs have it under this name."""
    slopes: Tensor
    bias: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem, self.widths = problem, [problem.sizes[f"text:{tower}"] for tower in problem.towers]
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("texts", torch.zeros(BANK, sum(self.widths)))
        self.register_buffer("pictures", torch.zeros(BANK, sum(self.widths)))
        self.register_buffer("slopes", torch.zeros(4 * len(self.widths)))
        self.register_buffer("bias", torch.zeros(()))

    def forward(self, batch: Batch) -> Tensor:
        return self.weight * (self._evidence(Pairs.to_predict(self.problem, batch)) @ self.slopes + self.bias)[:, None]

    def start(self, pairs: Pairs) -> None:
        assert pairs.labels is not None
        for tower, *stored in self._towers():
            for bank, sample in zip(stored, banks(pairs.texts[tower], pairs.images[tower]), strict=True):
                bank[: len(sample)] = sample
        self.slopes, self.bias = logistic_weights(self._evidence(pairs), pairs.labels)

    def _towers(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        texts, images = self.texts.split(self.widths, 1), self.pictures.split(self.widths, 1)
        return zip(self.problem.towers, texts, images, strict=True)

    def _evidence(self, pairs: Pairs) -> Tensor:
        columns = []
        for tower, texts, images in self._towers():
            columns += [pairs.cosine(tower), pairs.best_cosine(tower)]
            columns += [hubness(pairs.texts[tower], images)[pairs.text]]
            columns += [hubness(pairs.images[tower], texts)[pairs.image]]
        return torch.stack(columns, 1)


class FittedVote(nn.Module, Generic[Voter]):
    """A closed-form head inside a trained one. What it fits becomes buffers, and so is stored with the weights."""

    def __init__(self, kind: type[Voter], problem: Problem) -> None:
        super().__init__()
        self._voter = (kind(kind.Config(), problem),)  # not a submodule, as the outer head has mixed the layers
        self.register_buffer("anchor", torch.zeros(()))  # shows the device before there is any other buffer
        self.register_load_state_dict_pre_hook(_take_buffers)

    @property
    def head(self) -> Voter:
        self._voter[0].fitted = dict(self.named_buffers(remove_duplicate=False))
        return self._voter[0]

    def start(self, data: Data) -> None:
        for name, value in self.head.fit(data).items():
            self.register_buffer(name, value.to(data.train.device).contiguous())


def _take_buffers(vote: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """The buffers' names and shapes depend on the data, so they are made from the state that is being loaded."""
    device = vote.get_buffer("anchor").device
    for key in (key for key in state if key.startswith(prefix)):
        vote.register_buffer(key.removeprefix(prefix), torch.empty_like(state[key], device=device))
