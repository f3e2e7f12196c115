"""Pairs as unit vectors, and what can be said of them in a space that an image and a text share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots
from featcache.data.groups.linking import linked

from ...batch import Batch, Data, Problem
from .regression import ROWS_AT_ONCE, pair_dots, sums

BANK = 1024
"""The most training images, and the most training texts, that a new one is compared with."""


@dataclass(frozen=True)
class Pairs:
    """Training rows hold each distinct image and text once. Rows to predict each have their own."""

    pictures: dict[str, Tensor]
    """By backbone: [pictures, width]."""
    windows: dict[str, Tensor]
    """By text encoder: [texts, windows, width], with zeros after a text's last window."""
    picture: Tensor
    text: Tensor
    """[rows] each row's place among the images, and among the texts."""
    labels: Tensor | None = None
    """[rows] 1 for YES; training rows only."""
    english: Tensor | None = None
    """[texts] booleans; training rows only."""
    image_groups: Tensor | None = None
    text_groups: Tensor | None = None
    """[images] and [texts] numbers, equal for those that are left out together; training rows that have groups only."""

    @classmethod
    def to_predict(cls, problem: Problem, batch: Batch) -> Self:
        rows = torch.arange(len(batch.image), device=batch.image.device)
        windows = {name: _unit(batch.extra[f"text:{name}"]) for name in problem.encoders("text")}
        return cls({name: _unit(part) for name, part in problem.by_backbone(batch.image).items()}, windows, rows, rows)

    @classmethod
    def to_learn(cls, data: Data) -> Self:
        problem, train = data.problem, data.train
        assert train.texts is not None
        assert train.labels is not None
        image, texts = train.image[_first_rows(train.pictures)], _first_rows(train.texts)
        image_groups = text_groups = None
        if train.groups is not None:
            joined = torch.from_numpy(linked([train.pictures.cpu().numpy(), train.groups.cpu().numpy()])).to(
                train.device
            )
            image_groups = joined[_first_rows(train.pictures)]
            text_groups = _text_groups(train.texts, joined, train.labels[:, 0])
        return cls(
            {name: _unit(part) for name, part in problem.by_backbone(image).items()},
            {name: _unit(train.extra[f"text:{name}"][texts]) for name in problem.encoders("text")},
            train.pictures,
            train.texts,
            train.labels[:, 0].float(),
            None if data.english is None else data.english[texts],
            image_groups,
            text_groups,
        )

    @cached_property
    def texts(self) -> dict[str, Tensor]:
        """By text encoder: [texts, width], the direction of the mean window."""
        return {name: _unit(windows.sum(1)) for name, windows in self.windows.items()}

    @cached_property
    def joined(self) -> Tensor:
        """[pictures, width] every backbone's vector, side by side."""
        return torch.cat(list(self.pictures.values()), 1)

    def cosine(self, tower: str) -> Tensor:
        """[rows] the image's cosine to its text's mean window."""
        return pair_dots(self.texts[tower], self.text, self.pictures[tower], self.picture)

    def best_cosine(self, tower: str) -> Tensor:
        """[rows] the image's cosine to the window of its text that is most like it."""
        cosines = pair_dots(self.windows[tower], self.text, self.pictures[tower], self.picture)
        return cosines.masked_fill(~self.windows[tower].any(2)[self.text], -1).amax(1)


def banks(texts: Tensor, pictures: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced samples of both, scaled so that their cosines to the other side have unit spread."""
    texts, pictures = (
        side[torch.linspace(0, len(side) - 1, min(len(side), BANK)).long()] for side in (texts, pictures)
    )
    spread = dots(texts, pictures).std(correction=0).clamp(min=1e-3)
    return texts / spread, pictures / spread


def hubness(vectors: Tensor, bank: Tensor) -> Tensor:
    """[items] a soft maximum of each vector's likeness to a bank, whose rows of zeros do not count.

    A vague caption is close to many images, and a typical image to many captions, so their cosines mean less.
    """
    used = torch.linalg.vector_norm(bank, dim=1) > 0
    bias = (used | ~used.any()).float().log()  # a lone text is all zeros once centred
    return torch.cat([dots(part, bank, bias).logsumexp(1) for part in vectors.split(ROWS_AT_ONCE)])


def _text_groups(text: Tensor, group: Tensor, yes: Tensor) -> Tensor:
    """[texts] from each row's text, group and label. A text goes with the one group that has all of its YES rows.

    A text without YES rows goes by its NO rows. One that several groups share stands alone, since joining those groups
    would chain most tables into one.
    """
    telling = yes | (sums(yes.float(), text) == 0)[text]
    alone = -1 - torch.arange(int(text.max()) + 1)
    lowest, highest = (
        alone.scatter_reduce(0, text[telling].cpu(), group[telling].cpu(), end, include_self=False)
        for end in ("amin", "amax")
    )
    return lowest.where(lowest == highest, alone).to(text.device)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)


def _first_rows(numbers: Tensor) -> Tensor:
    return torch.from_numpy(np.unique(numbers.cpu().numpy(), return_index=True)[1]).to(numbers.device)
