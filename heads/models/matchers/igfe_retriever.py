"""IGFE for retrieval, trained contrastively on matching pairs.

Its instructor lets the image change how the text is read, so every pair costs a pass of the text encoder. The text is
therefore also read without any image. That reading ranks a whole gallery or batch, and the guided one then scores the
best results again: in training the hardest negatives of the batch, and afterwards each query's shortlist.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor

from featcache.tasks import Task

from ...base import Head
from ...batch import Batch, Data, Problem
from ...config import LayerChoice, Layers
from ...data.stored_columns import Packed
from ...losses.criterion import Criterion
from ...losses.terms import EXCLUDED, contrast, negatives
from .hubness import banks
from .igfe import COSINE_SCALE, IGFEConfig, ImageGuided
from .pairs import Pairs
from .retrievers import AutoRetriever
from .shared_space import USUAL_SPREAD
from .transformer import mean_of
from .votes import FittedVote


class IGFERetrieverConfig(IGFEConfig):
    layers: Annotated[NonNegativeInt | Layers, Field(union_mode="left_to_right")] = LayerChoice("auto")  # type: ignore[assignment]
    negatives: NonNegativeInt = 3
    """How many of the batch's hardest images each text is read with, and likewise texts for each image."""

    def idle(self, task: Task) -> dict[str, str]:
        classifying = dict.fromkeys(("loss", "sampler", "gamma", "alpha", "tau", "beta"), "YES and NO pairs")
        return super().idle(task) | classifying | ({} if self.instructor else {"negatives": "instructor=true"})


class IGFERetriever(ImageGuided):
    """As for YES and NO pairs, it trains beside the towers' vote, and `auto` takes their place afterwards."""

    Config = IGFERetrieverConfig
    tasks = ("retrieval",)
    sharpness: Tensor
    """The factor that makes a logit of the towers' cosine."""

    def __init__(self, config: IGFERetrieverConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.with_towers = bool(config.aligned and problem.towers)
        self.auto = FittedVote(AutoRetriever, problem) if config.aligned == "auto" else None
        self.register_buffer("sharpness", torch.zeros(()))
        self.vote.bias.requires_grad_(False).zero_()  # it would change no ranking
        if self.auto or self.with_towers:
            self.defer()

    @property
    def rescores(self) -> bool:
        return self.instruct is not None

    def forward(self, batch: Batch) -> Tensor:
        if "products" in batch.extra:
            others = batch.extra["products"][:, self.width :]
        else:
            others = self._others(batch, text=False) * self._others(batch, text=True)
        return self.guided(batch) + others.sum(1, keepdim=True)

    def embed_images(self, batch: Batch) -> Tensor:
        return torch.cat([self._images(self.image_vectors(batch)), self._others(batch, text=False)], 1)

    def embed_texts(self, batch: Batch) -> Tensor:
        return torch.cat([self._texts(self.narrowed(batch), batch.extra["spans"]), self._others(batch, text=True)], 1)

    def likeness(self, batch: Batch) -> Tensor:
        return self.auto.head.likeness(self.unstandardised(batch)) if self.auto else super().likeness(batch)

    def loss(self, batch: Batch, criterion: Criterion) -> Tensor:
        images, states, spans = self.image_vectors(batch), self.narrowed(batch), batch.extra["spans"]
        texts, items = self._texts(states, spans), batch.extra["items"]
        own = torch.eye(len(items), dtype=torch.bool, device=items.device)
        negative = negatives(items)
        with torch.autocast(texts.device.type, enabled=False):
            towers = self._tower_logits(batch)
            logits = self._images(images) @ texts.T + towers
        loss = contrast(logits, negative)
        if self.instruct is None:
            return loss
        hardness, chosen = logits.detach().masked_fill(~negative, EXCLUDED), torch.zeros_like(own)
        for side in range(2):
            chosen.scatter_(side, hardness.topk(min(self.config.negatives, len(own)), side).indices, True)
        image, text = (own | (chosen & negative)).nonzero().T
        tokens = Packed(states, F.pad(spans.sum(1).cumsum(0), (1, 0)), text)[torch.arange(len(text), device=own.device)]
        guided = self.own_vote(images[image], tokens, spans[text])[:, 0]
        return loss + contrast(towers.index_put((image, text), guided, accumulate=True), chosen & negative)

    def start(self, data: Data) -> None:
        super().start(data)
        if self.with_towers:
            pairs = Pairs.to_learn(data)
            spreads = (banks(pairs.texts[name], pairs.images[name])[0].norm(dim=1) for name in self.problem.towers)
            self.sharpness = USUAL_SPREAD * torch.cat(list(spreads)).mean()
        if self.auto:
            self.auto.start(data)

    def _images(self, images: Tensor) -> Tensor:
        """[rows, width] the backbones' directions, added up with their weights in the vote."""
        weights = self.vote.weight[0] / (1 if self.config.voting == "learned" else images.shape[1])
        return COSINE_SCALE * (F.normalize(images.float(), dim=2) * weights[:, None]).sum(1)

    def _texts(self, states: Tensor, spans: Tensor) -> Tensor:
        return F.normalize(mean_of(self.encoded(states, spans, None), spans.sum(1)))

    def _towers(self, batch: Batch, *, text: bool) -> Tensor:
        if not self.with_towers:
            return torch.zeros(len(batch.image), 0, device=batch.image.device)
        return Head.embed_texts(self, batch) if text else self.sharpness * super().embed_images(batch)

    def _others(self, batch: Batch, *, text: bool) -> Tensor:
        """One side's embedding by whoever else votes."""
        with torch.autocast(batch.image.device.type, enabled=False):
            if self.auto is None:
                return self._towers(batch, text=text)
            auto = self.auto.head
            return auto.embed_texts(batch) if text else auto.embed_images(self.unstandardised(batch))

    def _tower_logits(self, batch: Batch) -> Tensor:
        """[rows, rows] the towers' vote, centred in place of the hubness correction that `auto` has."""
        images, texts = (self._towers(batch, text=text) for text in (False, True))
        return (images - images.mean(0)) @ (texts - texts.mean(0)).T
