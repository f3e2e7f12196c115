"""Pairs as unit vectors, with their cosines in a space that images and texts share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.data.groups.linking import linked

from ...batch import Batch, Data, Problem, first_rows
from ...group_blocks import sums
from .regression import pair_dots


@dataclass(frozen=True)
class Pairs:
    """For training, each distinct image and text is held once. For prediction, every row has its own copy of both."""

    images: dict[str, Tensor]
    """By backbone: [images, width]."""
    windows: dict[str, Tensor]
    """By text encoder: [texts, windows, width], with zeros after a text's last window."""
    image: Tensor
    text: Tensor
    """[rows] each row's place among the images, and among the texts."""
    labels: Tensor | None = None
    """[rows] 1 for YES; training rows only."""
    english: Tensor | None = None
    """[texts] booleans; training rows only."""
    image_groups: Tensor | None = None
    text_groups: Tensor | None = None
    """[images] and [texts] group numbers; items with equal numbers are left out together.

    Only for training with groups.
    """

    @classmethod
    def to_predict(cls, problem: Problem, batch: Batch) -> Self:
        rows = torch.arange(len(batch.image), device=batch.image.device)
        return cls(unit_images(problem, batch), unit_windows(problem, batch), rows, rows)

    @classmethod
    def to_learn(cls, data: Data) -> Self:
        problem, train = data.problem, data.train
        assert train.texts is not None
        assert train.labels is not None
        images, texts = first_rows(train.image_ids), first_rows(train.texts)
        image_groups = text_groups = None
        if train.groups is not None:
            joined = torch.from_numpy(linked([train.image_ids.cpu().numpy(), train.groups.cpu().numpy()])).to(images)
            image_groups, text_groups = joined[images], _text_groups(train.texts, joined, train.labels[:, 0])
        return cls(
            {name: _unit(part) for name, part in problem.by_backbone(train.image[images]).items()},
            {name: _unit(train.extra[f"text:{name}"][texts]) for name in problem.encoders("text")},
            train.image_ids,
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
        """[images, width] every backbone's vector, side by side."""
        return torch.cat(list(self.images.values()), 1)

    def cosine(self, tower: str) -> Tensor:
        """[rows] the image's cosine to its text's mean window."""
        return pair_dots(self.texts[tower], self.text, self.images[tower], self.image)

    def best_cosine(self, tower: str) -> Tensor:
        """[rows] the image's cosine to the window of its text that is most like it."""
        cosines = pair_dots(self.windows[tower], self.text, self.images[tower], self.image)
        return cosines.masked_fill(~self.windows[tower].any(2)[self.text], -1).amax(1)


def unit_images(problem: Problem, batch: Batch) -> dict[str, Tensor]:
    return {name: _unit(part) for name, part in problem.by_backbone(batch.image).items()}


def unit_windows(problem: Problem, batch: Batch) -> dict[str, Tensor]:
    return {name: _unit(batch.extra[f"text:{name}"]) for name in problem.encoders("text")}


def evenly(items: Tensor, most: int) -> Tensor:
    """An evenly spaced sample."""
    return items[torch.linspace(0, len(items) - 1, min(len(items), most)).long()]


def _text_groups(text: Tensor, group: Tensor, yes: Tensor) -> Tensor:
    """[texts] group numbers, from each row's text, group and label. A text joins the group that has all its YES rows.

    For a text without YES rows, its NO rows decide. A text that several groups share forms a group of its own, since
    joining those groups would chain most tables into one group.
    """
    deciding = yes | (sums(yes.float(), text) == 0)[text]
    alone = -1 - torch.arange(int(text.max()) + 1)
    lowest, highest = (
        alone.scatter_reduce(0, text[deciding].cpu(), group[deciding].cpu(), end, include_self=False)
        for end in ("amin", "amax")
    )
    return lowest.where(lowest == highest, alone).to(text.device)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)
