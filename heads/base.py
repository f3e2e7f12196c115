"""What a head is: a frozen config and a function from a batch to class scores.

A `TrainedHead` learns by gradient, in one stage or several; a `ClosedFormHead` solves for its weights.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featcache.errors import FeatcacheError

from .batch import Batch, Data, Need, Problem
from .config import Config, TrainingConfig
from .layer_mixer import LayerMixer
from .layers import CosineClassifier
from .losses.criterion import Criterion
from .losses.terms import contrast, negatives
from .runs.charts import Figure


class Head(nn.Module):
    Config: ClassVar[type[Config]] = Config
    tasks: ClassVar[tuple[str, ...]] = ("single", "multi")
    needs: ClassVar[tuple[Need, ...]] = ()
    """The inputs that the head requires, besides image vectors and labels."""
    uses: ClassVar[tuple[Need, ...]] = ()
    """The optional inputs, which the head is given if the cache has them."""
    learns: ClassVar[bool] = True
    """Whether it needs training rows."""
    as_stored: ClassVar[tuple[str, ...]] = ()
    """The keys of `Batch.extra` that the head accepts in float16. Converting tokens can cost more than a small head."""
    paper: ClassVar[Mapping[str, Any]] = {}
    """The settings of `--recipe paper`."""

    def __init__(self, config: Any, problem: Problem) -> None:
        super().__init__()
        self.config = config
        self.problem = problem
        self.layer_mixer = LayerMixer(problem) if problem.layers else None

    @classmethod
    def mixed_width(cls, problem: Problem) -> int:
        """The most columns that the middle layers add to the image vector, if the setting `layers` asks for them."""
        return 1000

    def forward(self, batch: Batch) -> Tensor:
        """Logits, [rows, classes]. For retrieval they are by default the dot products of the two embeddings."""
        if not self.problem.task.ranks:
            raise NotImplementedError
        return torch.linalg.vecdot(self.embed_images(batch), self.embed_texts(batch))[:, None]

    def prepare_batch(self, batch: Batch) -> Batch:
        """Turn raw features into the input of `forward`. The `explain_` and `report_` hooks get the same input."""
        return self.mix_layers(batch)

    def mix_layers(self, batch: Batch) -> Batch:
        return self.layer_mixer(batch) if self.layer_mixer else batch

    def scores(self, batch: Batch) -> Tensor:
        """Logits from raw features."""
        return self(self.prepare_batch(batch))

    def embed_images(self, batch: Batch) -> Tensor:
        """For pairs: [rows, width] vectors whose dot products with `embed_texts` rank a gallery. The batch has no text.

        By default they give the mean cosine over the text towers.
        """
        images = self.problem.by_backbone(batch.image)
        return self._over_towers(images.__getitem__) / len(self.problem.towers)

    def embed_texts(self, batch: Batch) -> Tensor:
        """For pairs: [rows, width], from a batch that has only the texts' entries of `extra`."""
        return self._over_towers(lambda tower: F.normalize(batch.extra[f"text:{tower}"], dim=2).sum(1))

    def likeness(self, batch: Batch) -> Tensor:
        """[rows, width] vectors whose cosines say how alike two images are, for a search by image."""
        return torch.cat([F.normalize(part) for part in self.problem.by_backbone(batch.image).values()], 1)

    def _over_towers(self, vectors: Callable[[str], Tensor]) -> Tensor:
        if not self.problem.towers:
            raise FeatcacheError(
                f"{type(self).__name__} reads no text tower, so it needs embed_images and embed_texts."
            )
        return torch.cat([F.normalize(vectors(tower)) for tower in self.problem.towers], 1)

    @property
    def rescores(self) -> bool:
        """Whether `forward` differs from the embeddings' dot product, and so scores each query's shortlist again."""
        return type(self).forward is not Head.forward

    def explain_branches(self, batch: Batch) -> dict[str, Tensor]:
        """Logits [1, classes] by name. `explain` draws a map for each, or else one map for the prediction."""
        return {}

    def explain_words(self, batch: Batch) -> dict[str, float]:
        """The words that the head predicts for the batch's one image, with their probabilities."""
        return {}

    def explain_tokens(self, batch: Batch) -> list[float]:
        """For each token of the batch's one text, how far the image moves its state, as a share of its length."""
        return []

    def report_spaces(self) -> dict[str, Callable[[Batch], Tensor]]:
        """By name, functions that give the vectors [rows, width] for a t-SNE. A row of NaN is left out."""
        return {}

    def report_figures(self) -> list[Figure]:
        """Figures of the fitted head. The run stores them, so a report shows them without the head's code."""
        return []

    def also_uses(self, data: Data) -> tuple[str, ...]:
        """What the head learns from beside image vectors and labels. The table shows it beside the scores."""
        control = getattr(self.config, "words", "real")
        words = {"real": "words", "shuffled": "shuffled words"}.get(control)
        used: dict[str | None, bool] = {
            words: bool(words and self.problem.vocabulary),
            **dict.fromkeys(self.problem.extras, True),
            "middle layers": bool(self.problem.layers),
            "views": data.train.views is not None and getattr(self.config, "views", not self.problem.task.paired),
        }
        return tuple(str(name) for name, is_used in used.items() if is_used)


class ClosedFormHead(Head):
    """A deterministic head, which a sweep fits once whatever the seeds.

    `forward` gets raw features and reads `fitted`.
    """

    borrows: ClassVar[bool] = False
    """Whether it weighs its parts by their scores on training rows, which fine-tuned encoders make too good.

    Such a head is then given `Data.untuned_fit` to take the weights from, and is calibrated with `rescale`.
    """

    def __init__(self, config: Any, problem: Problem) -> None:
        super().__init__(config, problem)
        self.fitted: dict[str, Tensor] = {}

    def fit(self, data: Data) -> dict[str, Tensor]:
        """Return all that `forward` needs. It is stored with the run, and comes back as `fitted`."""
        raise NotImplementedError

    def rescale(self, scale: float, shift: float) -> None:
        """Change `fitted` so that every logit becomes `scale * logit + shift`."""
        raise NotImplementedError

    def also_uses(self, data: Data) -> tuple[str, ...]:
        texts = data.texts.values()
        captions, names = any(t.captions is not None for t in texts), any(t.classes.any() for t in texts)
        return (*super().also_uses(data), *["captions"] * captions, *["class names"] * names)


@dataclass(frozen=True)
class Stage:
    """One round of gradient descent. Whatever is not in `modules` stays frozen."""

    name: str
    modules: Collection[nn.Module]
    loss: Callable[[Batch, Criterion], Tensor]
    logits: Callable[[Batch], Tensor] | None
    """The stage's class scores, which are tracked on the validation rows. None if the stage predicts no classes."""
    frozen: Callable[[Batch], Mapping[str, Tensor]] | None = None
    """What earlier stages compute for this one. If given, `loss` and `logits` get its result as `Batch.extra`,
    with the labels and nothing else, so that it can be computed ahead instead of at every step."""
    ignores: Collection[str] = ()
    """Settings that cannot affect this stage. Variants that differ only in these share it."""
    starts: Collection[Callable[[Data], None]] = ()
    """Functions that initialise the stage's weights from the data or from earlier stages."""
    effort: float = 1.0
    """Scales the automatic number of epochs."""
    correction: nn.Module | None = None
    """A last layer whose output is added to the logits of earlier stages.

    Those stages have seen the training rows, so a correction learned on the same rows is too large for new ones. After
    training it is scaled down by the factor that is best on validation.
    """
    rates: Mapping[nn.Module, float] = field(default_factory=dict)
    """Separate learning rates for parts of `modules`, such as pretrained layers. A rate of 0 freezes the part."""

    @classmethod
    def on_frozen(
        cls,
        name: str,
        modules: Collection[nn.Module],
        frozen: Callable[[Batch], Mapping[str, Tensor]],
        logits: Callable[[Mapping[str, Tensor]], Tensor],
    ) -> "Stage":
        """A stage that learns to classify what earlier stages compute."""

        def loss(batch: Batch, criterion: Criterion) -> Tensor:
            return criterion(logits(batch.extra), batch.labels)

        return cls(name, modules, loss, lambda batch: logits(batch.extra), frozen)


class TrainedHead(Head):
    """A head that learns by gradient. `forward` and `loss` get image vectors standardised by the training rows."""

    Config: ClassVar[type[Config]] = TrainingConfig
    paper: ClassVar[Mapping[str, Any]] = {
        "optimizer": "adam",
        "schedule": "step",
        "epochs": 13,
        "batch_size": 64,
        "lr": 1e-3,
        "weight_decay": 1e-4,
        "loss": "ce",
        "noise": 0.0,
        "dropout": 0.0,
        "mixup": 0.0,
        "keep": "last",
    }
    mean: Tensor
    scale: Tensor

    def __init__(self, config: Any, problem: Problem) -> None:
        super().__init__(config, problem)
        self.register_buffer("mean", torch.zeros(problem.width))
        self.register_buffer("scale", torch.ones(problem.width))

    def loss(self, batch: Batch, criterion: Criterion) -> Tensor:
        """`criterion(logits, labels)` is the classification loss that the user chose. Retrieval's is contrastive."""
        if not self.problem.task.ranks:
            return criterion(self(batch), batch.labels)
        logits = self.embed_images(batch) @ self.embed_texts(batch).T
        if not logits.requires_grad:
            raise FeatcacheError(
                f"{type(self).__name__} has nothing to learn from matching pairs; "
                "give it embed_images and embed_texts with weights, or a loss of its own."
            )
        return contrast(logits, negatives(batch.extra["items"]))

    def stages(self) -> list[Stage]:
        return [Stage("all", [self], self.loss, self.forward)]

    def classifier(self, width: int) -> nn.Module:
        """A last layer from `width` to the classes, of the kind that the chosen loss expects."""
        if self.config.loss == "ldam-drw":
            return CosineClassifier(width, len(self.problem.classes))
        if self.problem.task.exclusive:
            return nn.Linear(width, len(self.problem.classes))
        return self._at_base_rates(width, self.problem.counts)

    def word_predictor(self, width: int) -> nn.Module:
        """A last layer from `width` to one logit for each word of the vocabulary."""
        return self._at_base_rates(width, self.problem.word_counts)

    def _at_base_rates(self, width: int, counts: tuple[int, ...]) -> nn.Linear:
        """A layer whose biases start at the base rates.

        Short training would otherwise spend most steps learning those.
        """
        layer = nn.Linear(width, len(counts))
        layer.bias.data = (torch.tensor(counts) / self.problem.rows).logit(1e-4)
        return layer

    def standardise(self, batch: Batch) -> Batch:
        batch = self.mix_layers(batch)
        return replace(batch, image=torch.addcmul(-self.mean * self.scale, batch.image, self.scale))

    def prepare_batch(self, batch: Batch) -> Batch:
        return self.standardise(batch)

    def unstandardised(self, batch: Batch) -> Batch:
        return replace(batch, image=batch.image.float() / self.scale + self.mean)

    def embed_images(self, batch: Batch) -> Tensor:
        return super().embed_images(self.unstandardised(batch))
