"""IGFE, the image-guided feature extractor (Le, Le and Dinh, MediaEval 2023, section 3).

The layer of the cached token states decides the text encoder. If BERT has layers after that one, they are the
encoder, and at layer 0 this is the paper's model. After BERT's last layer a small new encoder takes their place.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from ...base import Stage, TrainedHead
from ...batch import Batch, Data, Problem
from ...losses.criterion import Criterion
from .auto_matcher import AutoMatcher
from .pairs import Pairs
from .transformer import EncoderConfig, TokenLinear, Transformer, mean_of
from .votes import AlignedVote, FittedVote

COSINE_SCALE = 10.0
"""The factor on the cosines. They span too little to be logits, and short training would not scale them up enough."""


class IGFEConfig(EncoderConfig):
    loss: str = "focal"
    lr: PositiveFloat = 1e-3
    keep: Literal["last", "best"] = "best"
    instructor: bool = True
    voting: Literal["learned", "equal"] = "learned"
    aligned: bool | Literal["auto"] = "auto"
    """Who else votes: the head `auto`, the backbones' own text towers (true), or as in the paper nobody (false)."""
    pretrained_lr: NonNegativeFloat = 2e-5
    """The learning rate of BERT's own layers; 0 freezes them."""


class ImageGuided(TrainedHead):
    """The paper's model, up to its vote."""

    Config = IGFEConfig
    needs = ("tokens",)
    uses = ("texts",)
    as_stored = ("tokens",)
    paper: ClassVar[Mapping[str, Any]] = {
        **{"loss": "focal", "gamma": 2.0, "alpha": 0.3, "aligned": False, "noise": 0.0, "dropout": 0.0},
        **{"optimizer": "adam", "batch_size": 20, "lr": 1e-3, "weight_decay": 0.0},
    }

    def __init__(self, config: IGFEConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        [stored] = problem.encoders("tokens").values()
        bert, encoders = problem.text_layers, len(problem.vectors)
        self.width = width = stored if bert else config.width
        self.narrow = nn.Identity() if bert else nn.Sequential(TokenLinear(stored, width), nn.LayerNorm(width))
        self.encode = Transformer(width, bert) if bert else Transformer.small(config)
        self.project = nn.ModuleList(nn.Linear(size, width) for size in problem.vectors.values())
        self.instruct = Instructor(width, encoders) if config.instructor else None
        votes = encoders if config.voting == "learned" else 1
        self.vote = self._at_base_rates(votes, problem.counts)
        nn.init.constant_(self.vote.weight, 1 / votes)

    def standardise(self, batch: Batch) -> Batch:
        """The towers' vote needs the image vectors as they came, and free of the noise that training adds."""
        batch = self.mix_layers(batch)
        return replace(super().standardise(batch), extra={**batch.extra, "raw": batch.image})

    def unstandardised(self, batch: Batch) -> Batch:
        return replace(batch, image=batch.extra["raw"])

    def own_vote(self, images: Tensor, states: Tensor, spans: Tensor) -> Tensor:
        """[rows, 1] from `image_vectors` and `narrowed` states."""
        text = mean_of(self.encoded(states, spans, images), spans.sum(1))
        votes = COSINE_SCALE * F.cosine_similarity(images.float(), text[:, None], dim=2)
        with torch.autocast(votes.device.type, enabled=False):
            return self.vote(votes if self.config.voting == "learned" else votes.mean(1, keepdim=True))

    def guided(self, batch: Batch) -> Tensor:
        return self.own_vote(self.image_vectors(batch), self.narrowed(batch), batch.extra["spans"])

    def image_vectors(self, batch: Batch) -> Tensor:
        """[rows, backbones, width]: each image vector at the text's width (3.1.1)."""
        parts = self.problem.by_backbone(batch.image).values()
        return torch.stack([project(part) for project, part in zip(self.project, parts, strict=True)], 1)

    def narrowed(self, batch: Batch) -> Tensor:
        """[tokens, width] the cached states at the encoder's width."""
        return batch.extra["tokens"].float() if self.problem.text_layers else self.narrow(batch.extra["tokens"])

    def encoded(self, states: Tensor, spans: Tensor, images: Tensor | None) -> Tensor:
        """[tokens, width]: the text as the encoder reads it under the images' guidance, or under none (3.1.3)."""
        if self.instruct is not None and images is not None:
            states = add_and_normalise(states, self.instruct(states, images, spans.sum(1)))
        return self.encode(states, spans[spans > 0])

    def token_states(self, batch: Batch, images: Tensor | None) -> Tensor:
        return self.encoded(self.narrowed(batch), batch.extra["spans"], images)

    def explain_tokens(self, batch: Batch) -> list[float]:
        """The reference is the average training image.

        No image would not do, as the instructor also reads the token.
        """
        if self.instruct is None:
            return []
        average = replace(batch, image=torch.zeros_like(batch.image))
        guided, usual = (self.token_states(batch, self.image_vectors(each)) for each in (batch, average))
        return ((guided - usual).norm(dim=1) / usual.norm(dim=1)).tolist()

    def stages(self) -> list[Stage]:
        rates: dict[nn.Module, float] = {self.encode: self.config.pretrained_lr} if self.problem.text_layers else {}
        return [Stage("all", [self], self.loss, self.forward, starts=[self.start], effort=0.5, rates=rates)]

    def start(self, data: Data) -> None:
        if self.problem.text_layers:
            self.encode.load_bert(data.pretrained)

    def defer(self) -> None:
        """Make its own vote zero, so that training starts from the other voters' answer."""
        for parameter in self.vote.parameters():
            nn.init.zeros_(parameter)


class IGFE(ImageGuided):
    """For YES and NO pairs.

    `auto` has seen the training pairs, so beside its vote there would seem to be nothing left to learn. The model
    therefore trains beside the towers' vote, which is about as good on those pairs as on new ones.
    """

    tasks = ("pairs",)

    def __init__(self, config: IGFEConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.aligned = AlignedVote(problem) if config.aligned and problem.towers else None
        self.auto = FittedVote(AutoMatcher, problem) if self.aligned and config.aligned == "auto" else None
        if self.aligned:
            self.defer()

    def forward(self, batch: Batch) -> Tensor:
        return self._beside(self.auto.head if self.auto else self.aligned, batch)

    def loss(self, batch: Batch, criterion: Criterion) -> Tensor:
        return criterion(self._beside(self.aligned, batch), batch.labels)

    def start(self, data: Data) -> None:
        super().start(data)
        if self.aligned:
            self.aligned.start(Pairs.to_learn(data))
        if self.auto:
            self.auto.start(data)

    def _beside(self, voter: nn.Module | None, batch: Batch) -> Tensor:
        logits = self.guided(batch)
        with torch.autocast(logits.device.type, enabled=False):
            return logits + voter(self.unstandardised(batch)) if voter else logits


class Instructor(nn.Module):
    """One linear layer on each token with the images appended (3.1.2), starting at zero.

    The layer is held as its two halves, so that the images' half is computed once a row and not once a token.
    """

    def __init__(self, width: int, encoders: int) -> None:
        super().__init__()
        self.token, self.pictures = TokenLinear(width, width, bias=False), nn.Linear(encoders * width, width)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, states: Tensor, images: Tensor, lengths: Tensor) -> Tensor:
        return self.token(states) + self.pictures(images.flatten(1)).repeat_interleave(lengths, 0)


def add_and_normalise(states: Tensor, instructor: Tensor) -> Tensor:
    """Their sum, brought back to each token's own mean and spread.

    BERT has normalised its states already, with a learned gain and shift that a second plain layer norm would undo.
    This way a zero instructor leaves them exactly as the next layer expects them.
    """
    exact = states.float()
    mean = exact.mean(1, keepdim=True)
    variance = (exact - mean).square().mean(1, keepdim=True)  # several times as fast as `var_mean`
    summed = F.layer_norm(exact + instructor, states.shape[1:], eps=1e-12)
    return torch.addcmul(mean, summed, (variance + 1e-12).sqrt()).to(states.dtype)
