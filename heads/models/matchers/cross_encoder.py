"""A small single-stream transformer over an image's grid cells and a text's tokens, in the manner of UNITER.

UNITER reads detected regions and is pretrained on millions of pairs; this reads cached cells and starts from nothing.
"""

import math

import torch
from torch import Tensor, nn

from ...base import TrainedHead
from ...batch import MIXED, Batch, Problem
from .transformer import EncoderConfig, TokenLinear, Transformer, filled, mean_of


class CrossEncoder(TrainedHead):
    Config = EncoderConfig
    tasks = ("pairs",)
    needs = ("grid", "tokens")
    as_stored = ("tokens",)

    def __init__(self, config: EncoderConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        [stored], channels, width = problem.encoders("tokens").values(), problem.sizes["grid"], config.width
        self.cell = nn.Sequential(nn.Linear(channels, width), nn.LayerNorm(width))
        self.token = nn.Sequential(TokenLinear(stored, width), nn.LayerNorm(width))
        self.place = nn.Linear(2, width)
        self.encode = Transformer.small(config)
        self.classify = self.classifier(width)
        if problem.mixed_width:
            self.mixed = nn.Sequential(nn.Linear(problem.mixed_width, width), nn.LayerNorm(width))

    def forward(self, batch: Batch) -> Tensor:
        cells, tokens = self.cell(batch.extra["grid"]), self.token(batch.extra["tokens"])
        count = cells.shape[1]
        side = torch.linspace(-1, 1, math.ceil(math.sqrt(count)), device=cells.device)
        cells = cells + self.place(torch.cartesian_prod(side, side)[:count])
        if self.problem.mixed_width:  # the middle layers are one more cell
            mixed = self.mixed(self.problem.by_backbone(batch.image)[MIXED])
            cells, count = torch.cat([cells, mixed[:, None]], 1), count + 1

        # Each row's sequence is its cells, then its tokens.
        lengths = count + batch.extra["spans"].sum(1)
        is_cell = filled(lengths).nonzero()[:, 1] < count
        sources = torch.where(is_cell, is_cell.cumsum(0), len(cells) * count + (~is_cell).cumsum(0)) - 1
        states = torch.cat([cells.flatten(0, 1), tokens.to(cells.dtype)]).index_select(0, sources)
        return self.classify(mean_of(self.encode(states, lengths), lengths))
