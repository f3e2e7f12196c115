"""Ranking a gallery of images for each text, and of texts for each image, a block of queries at a time.

A head embeds each side once, and a dot product ranks the gallery. A head that reads both sides together then scores
each query's shortlist again, as doing so for every pair would take hours.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import QuickLayers, dots
from featcache.tasks.retrieval import CUTOFFS

from ..base import Head
from ..batch import Batch, Rows, first_rows, is_of_text
from ..runs.rankings import TOP

SHORTLIST = 20
CELLS_AT_ONCE = 2**23
ITEMS_AT_ONCE = 512
TIE = 1e-6
"""Scores that differ by less than this share of their size are tied, as rounding alone could separate them."""


@dataclass(frozen=True, eq=False)
class Side:
    """Images or texts, as a head reads them."""

    head: Head
    rows: Rows
    """Without the inputs of the other side."""
    first: Tensor
    """[items] the row of each item."""
    is_text: bool

    @classmethod
    def images(cls, head: Head, rows: Rows) -> Self:
        """The distinct images of the rows, in the order of their `image_ids`."""
        extra = {key: column for key, column in rows.extra.items() if not is_of_text(key)}
        return cls(head, replace(rows.blind(), extra=extra), first_rows(rows.image_ids), False)

    @classmethod
    def texts(cls, head: Head, rows: Rows) -> Self:
        assert rows.texts is not None
        extra = {key: column for key, column in rows.extra.items() if is_of_text(key)}
        return cls(head, replace(rows.blind(), image=rows.image[:, :0], extra=extra), first_rows(rows.texts), True)

    def __len__(self) -> int:
        return len(self.first)

    def take(self, items: Tensor) -> Batch:
        return self.rows.take(self.first[items], as_stored=self.head.as_stored)

    @property
    def item_of(self) -> Tensor:
        """[rows] each row's item."""
        return self.rows.texts if self.is_text and self.rows.texts is not None else self.rows.image_ids

    @cached_property
    def vectors(self) -> Tensor:
        return self.embedded(self.head.embed_texts if self.is_text else self.head.embed_images)

    @torch.no_grad()
    def embedded(self, embed: Callable[[Batch], Tensor]) -> Tensor:
        """[items, width]"""
        vectors, head = torch.empty(0), self.head.eval()
        for items in torch.arange(len(self), device=self.first.device).split(self.rows.batch_size(ITEMS_AT_ONCE)):
            with QuickLayers():
                part = embed(self.take(items) if self.is_text else head.prepare_batch(self.take(items)))
            if not len(vectors):
                vectors = torch.empty(len(self), part.shape[1], device=part.device)
            vectors[items] = part.float()
        return vectors

    @torch.no_grad()
    def pair_scores(self, items: Tensor, other: "Side", others: Tensor) -> Tensor:
        """[pairs] the head's own score of each of these `items` with one of the `others`."""
        if self.is_text:
            return other.pair_scores(others, self, items)
        size, scores = other.rows.batch_size(ITEMS_AT_ONCE), []
        for images, texts in zip(items.split(size), others.split(size), strict=True):
            batch = self.take(images)
            extra = {**batch.extra, **other.take(texts).extra}
            if self.head.problem.task.ranks:
                extra["products"] = self.vectors[images] * other.vectors[texts]
            with QuickLayers():
                scores.append(self.head.eval().scores(replace(batch, extra=extra)))
        return torch.cat(scores)[:, 0].float()


def similarities(images: Side, texts: Side) -> Tensor:
    """[images, texts] the head's score of every pair."""
    if not images.head.rescores:
        return dots(images.vectors, texts.vectors)
    cells = torch.arange(len(images) * len(texts), device=texts.first.device).split(2**16)
    scores = [images.pair_scores(part // len(texts), texts, part % len(texts)) for part in cells]
    return torch.cat(scores).view(len(images), len(texts))


def scored_blocks(queries: Side, gallery: Side, shortlist: int = SHORTLIST) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some queries' numbers, and their scores [queries, gallery], which are -inf outside any shortlist."""
    for items in torch.arange(len(queries), device=queries.first.device).split(1 + CELLS_AT_ONCE // len(gallery)):
        scores = dots(queries.vectors[items], gallery.vectors)
        if queries.head.rescores:
            best = scores.topk(min(shortlist, len(gallery))).indices
            again = queries.pair_scores(items.repeat_interleave(best.shape[1]), gallery, best.flatten())
            scores = torch.full_like(scores, -torch.inf).scatter(1, best, again.view(best.shape))
        yield items, scores


def rank_rows(head: Head, rows: Rows, check: Callable[[Tensor], object]) -> np.ndarray:
    """The rows' ranks and top results, as `runs/rankings.py` lays them out. `check` sees each block's best scores."""
    images, texts = Side.images(head, rows), Side.texts(head, rows)
    ranks, tops = zip(_ranked(texts, images, check), _ranked(images, texts, check), strict=True)
    own = (side.first[side.item_of] for side in (images, texts))
    return torch.cat([torch.stack([*ranks, *own], 1), *tops], 1).cpu().float().numpy()


def _ranked(queries: Side, gallery: Side, check: Callable[[Tensor], object]) -> tuple[Tensor, Tensor]:
    """For rows that each have a query and its match: the match's rank [rows], and the top results [rows, TOP].

    A rank counts the wrong results that score at least as high. The query's other matches do not count against it.
    """
    query, match = queries.item_of, gallery.item_of
    ranks, tops = torch.empty_like(query), query.new_empty(len(query), TOP)
    for items, scores in scored_blocks(queries, gallery):
        rows = ((query >= items[0]) & (query <= items[-1])).nonzero()[:, 0]
        cells = query[rows] - items[0], match[rows]
        best = scores.topk(min(TOP, len(gallery)))
        check(best.values)
        tops[rows] = F.pad(gallery.first[best.indices], (0, TOP - best.indices.shape[1]), value=-1)[cells[0]]
        own = scores[cells] - TIE * best.values.abs().amax(1)[cells[0]]
        scores[cells] = -torch.inf
        wrong = scores.topk(min(max(CUTOFFS), len(gallery))).values
        ranks[rows] = 1 + (wrong[cells[0]] >= own[:, None]).sum(1)
    return ranks, tops
