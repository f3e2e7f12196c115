"""The tensors that a head sees. Nothing here knows whether they came from a cache or a live backbone."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Protocol, Self

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from featcache.kinds import Activations, Setting, compute_extras
from featcache.tasks import Metric, StoredTask, task_named

Need = str
"""Something beyond image vectors and labels that a head may ask for: one of `TEXT_NEEDS`, or a feature kind's name."""
TEXT_NEEDS = ("words", "texts", "tower", "tokens", "objects")
"""Only pairs have "tokens". "tower" is the part of "texts" that comes from the backbones' own text towers. With
"objects", a matcher gets the detector in place of the backbones, and the objects' names as the vocabulary."""
MIXED = "the middle layers"
READ_BYTES = 2**24
"""How much of a lazy column is read at a time when all of it is wanted."""
TOKEN_ROWS = 64
"""The most rows of token states that are scored at once: one row can be as large as a thousand image vectors."""


@dataclass(frozen=True)
class TextLayers:
    """The shape of BERT's layers, under transformers' names. Nothing else of a stored config is ever used."""

    num_hidden_layers: NonNegativeInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    layer_norm_eps: float = 1e-5
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


@dataclass(frozen=True)
class Problem:
    """What a head's shape may depend on. It comes from training rows alone, and is stored with the weights."""

    task: StoredTask
    metric: Metric
    classes: tuple[str, ...]
    """One for each score that the head gives. Pairs have only "YES"."""
    counts: tuple[int, ...]
    """Training rows of each class."""
    rows: int
    """Training rows in all."""
    backbones: tuple[str, ...]
    widths: tuple[int, ...]
    """`Batch.image` is the backbones' vectors side by side, with these widths."""
    vocabulary: tuple[str, ...] = ()
    word_counts: tuple[int, ...] = ()
    """Training rows with each word."""
    words_per_row: int = 0
    """The mean over the training rows that have words, rounded."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The width of each feature kind, of a backbone's middle layers ("layers:NAME"), and of a text encoder's vectors
    ("text:NAME") and states ("tokens:NAME")."""
    towers: tuple[str, ...] = ()
    """For pairs: the backbones whose image vectors share the space of "text:NAME"."""
    text_layers: TextLayers | None = None
    """For pairs: the text encoder's layers that follow the token states, unless those are its last."""
    settings: Mapping[str, Setting] = field(default_factory=dict)
    """The settings with which the feature kinds in `sizes` were extracted, where they are not just True."""
    mixed_width: int = 0
    """The columns of `Batch.image` after the backbones' vectors, which hold the mixed middle layers."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "task", task_named(self.task))

    def encoders(self, kind: Literal["text", "tokens"]) -> dict[str, int]:
        """The text encoders whose vectors, or whose token states, the head is given, with their widths."""
        return {key.partition(":")[2]: size for key, size in self.sizes.items() if key.startswith(f"{kind}:")}

    @property
    def extras(self) -> dict[str, Setting]:
        """The feature kinds of the first backbone that the head is given, with their settings."""
        return {kind: self.settings.get(kind, True) for kind in self.sizes if ":" not in kind}

    @property
    def layers(self) -> dict[str, Setting]:
        """The backbones whose middle layers the head reads, with the settings that name their summaries."""
        return {name: self.settings[key] for name in self.backbones if (key := f"layers:{name}") in self.sizes}

    def live_extras(self, backbone: str, activations: Activations) -> dict[str, Tensor]:
        """The entries of `Batch.extra` that come from one forward pass of this backbone."""
        extras = compute_extras(self.extras, activations) if backbone == self.backbones[0] else {}
        if backbone in self.layers:
            extras[f"layers:{backbone}"] = compute_extras({"layers": self.layers[backbone]}, activations)["layers"]
        return extras

    @property
    def vectors(self) -> dict[str, int]:
        """The widths of the vectors in `Batch.image`: each backbone's, and then that of any middle layers, as MIXED."""
        mixed = {MIXED: self.mixed_width} if self.mixed_width else {}
        return dict(zip(self.backbones, self.widths, strict=True)) | mixed

    def by_backbone(self, image: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.vectors, image.split(list(self.vectors.values()), -1), strict=True))

    @property
    def width(self) -> int:
        return sum(self.widths) + self.mixed_width

    @property
    def prior_removal(self) -> float:
        """How much of the log class prior the metric wants taken out of the scores."""
        return self.task.prior_removal(self.metric)


@dataclass(frozen=True)
class Batch:
    """A few rows, as floats. Labels and words are empty when a head predicts."""

    image: Tensor
    """[rows, width]"""
    labels: Tensor = field(default_factory=lambda: torch.empty(0))
    """[rows, classes] of 0 and 1, with one 1 a row when single-label."""
    words: Tensor = field(default_factory=lambda: torch.empty(0))
    """[rows, vocabulary] of 0 and 1. A row may have none."""
    extra: Mapping[str, Tensor] = field(default_factory=dict)
    """Other inputs by name:

    - The name of a feature kind: [rows, k, width], of the first backbone. For "grid" that is [rows, cells, channels].
    - "layers:NAME": [rows, 1, width], a backbone's middle layers. They are mixed into `image` before `forward`.
    - "text:NAME", for pairs: [rows, windows, width], a vector for each window of the text and zeros after its last.
    - "tokens", for pairs: [tokens, width], the states of every window of every row, end to end and without padding.
    - "spans", with "tokens": [rows, windows] integers, the tokens in each window and 0 after the last.
    - "items", in training for retrieval: [rows, 2] integers, equal where rows have the same image, and the same text.
    - "products", when retrieval scores a shortlist: [rows, width], the image's embedding times the text's.
    """


class Column(Protocol):
    """Anything that gives one tensor for some row numbers: a tensor does."""

    def __getitem__(self, index: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Lazy:
    """A column that stays on the disk. Indexing it by row numbers reads only those rows."""

    read: Callable[[Tensor], Tensor]
    """Takes row numbers on the CPU, and gives their values on the device."""
    shape: tuple[int, ...]
    """Where rows have different lengths, the second size is their mean."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Tensor) -> Tensor:
        return self.read(index.cpu())

    def __iter__(self) -> Iterator[Tensor]:
        """All of the rows, in parts of a bounded size."""
        return map(self.read, torch.arange(len(self)).split(1 + READ_BYTES * len(self) // self.nbytes))

    @property
    def nbytes(self) -> int:
        """Its size as float16."""
        return 2 * math.prod(self.shape)


class Flags:
    """A [rows, width] matrix of booleans, eight to a byte. Indexing by row numbers gives floats."""

    def __init__(self, packed: Tensor, width: int) -> None:
        self.packed, self.shape, self.device = packed, (len(packed), width), packed.device
        self._bits = (torch.arange(256)[:, None] >> torch.arange(7, -1, -1) & 1).float().to(self.device)

    def __getitem__(self, index: Tensor) -> Tensor:
        packed = self.packed.index_select(0, index)
        return torch.embedding(self._bits, packed.int()).flatten(1)[:, : self.shape[1]].contiguous()


@dataclass(frozen=True)
class Rows:
    """One split, held compactly: features in their stored type, labels and words as booleans."""

    image: Tensor
    """[rows, width], raw."""
    image_ids: Tensor
    """[rows] numbers, equal where rows show the same image."""
    labels: Tensor | None = None
    """[rows, classes]. A validation row of a class that training lacks is all false."""
    words: Tensor | Flags | None = None
    """[rows, vocabulary]; training rows only."""
    views: Tensor | Lazy | None = None
    """[rows, views, width]: augmented views of `image`; training rows only."""
    extra: Mapping[str, Column] = field(default_factory=dict)
    texts: Tensor | None = None
    """For pairs: [rows] numbers, equal where rows have the same text."""
    groups: Tensor | None = None
    """[rows] numbers from 0, equal where rows must be left out together, as one patient's are; training rows only."""

    def __len__(self) -> int:
        return len(self.image_ids)

    @property
    def device(self) -> torch.device:
        return self.image_ids.device

    def take(self, index: Tensor, *, augment: bool = False, as_stored: Collection[str] = ()) -> Batch:
        """The rows at `index`. With `augment`, each shows its image or one of its views, at random.

        The columns of `extra` that are named in `as_stored` are not widened to float32.
        """
        image = self.image.index_select(0, index)
        if augment and self.views is not None:
            view = torch.randint(-1, self.views.shape[1], index.shape, device=self.device)
            views, rows = (
                (self.views, index) if isinstance(self.views, Tensor) else (self.views[index], range(len(view)))
            )
            vectors = image[:, : self.views.shape[2]]  # views have no middle layers
            vectors.copy_(torch.where(view[:, None] < 0, vectors, views[rows, view]))
        answers = {"labels": self.labels, "words": self.words}
        known = {name: _floats(column, index) for name, column in answers.items() if column is not None}
        extra = {name: column[index] for name, column in self.extra.items()}
        extra |= {name: v.float() for name, v in extra.items() if v.dtype == torch.half and name not in as_stored}
        return Batch(image.float(), extra=extra, **known)

    def batch_size(self, wanted: int) -> int:
        return min(wanted, TOKEN_ROWS) if "tokens" in self.extra else wanted

    def batches(self, size: int, *, as_stored: Collection[str] = ()) -> Iterator[Batch]:
        for index in torch.arange(len(self), device=self.device).split(self.batch_size(size)):
            yield self.take(index, as_stored=as_stored)

    def blind(self) -> Self:
        """The same rows without their answers."""
        return replace(self, labels=None, words=None)


def is_of_text(key: str) -> bool:
    """Whether a key of `Batch.extra` or of `Problem.sizes` belongs to a pair's text."""
    return key.partition(":")[0] in ("text", "tokens", "spans")


def first_rows(numbers: Tensor) -> Tensor:
    """The first row that has each number, from the lowest number up."""
    return torch.from_numpy(np.unique(numbers.cpu().numpy(), return_index=True)[1]).to(numbers.device)


def _floats(flags: Tensor | Flags, index: Tensor) -> Tensor:
    if isinstance(flags, Flags):
        return flags[index]
    return flags.view(torch.uint8).index_select(0, index).float()  # faster than from bool itself


@dataclass(frozen=True)
class TextSpace:
    """One text encoder's vectors, raw. A string that the cache never encoded, or an absent one, has zeros."""

    backbone: int | None
    """The position in `Problem.backbones` of the backbone whose image vectors share this space, if any."""
    classes: Tensor
    """[classes, width]"""
    words: Tensor
    """[vocabulary, width]"""
    captions: Tensor | None
    """[training rows, width], if the table has texts."""


@dataclass(frozen=True)
class Data:
    """All that a head may learn from. Test rows are not here, nor the words of validation rows."""

    problem: Problem
    train: Rows
    val: Rows | None
    """None when every row trains. What a head would choose on validation rows is then given to it."""
    texts: Mapping[str, TextSpace] = field(default_factory=dict)
    """By text encoder, for classifiers that use "texts"."""
    pretrained: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights of `Problem.text_layers`, under transformers' names."""
    english: Tensor | None = None
    """For pairs: [training rows] booleans, true where the text is in English, the one language of most towers."""
    mixer: Mapping[str, Tensor] = field(default_factory=dict)
    """The state of the `LayerMixer` that made the last columns of the rows' image vectors, if one did."""
    tuned: bool = False
    """Whether an encoder was fine-tuned on training rows. They then look easier than new rows, even when left out."""
    untuned_fit: Mapping[str, Tensor] = field(default_factory=dict)
    """For a head that `borrows`: its `fitted` from the same rows under the encoders as they were before that."""

    @cached_property
    def spread(self) -> tuple[Tensor, Tensor]:
        """The training rows' mean, and factors that give each backbone's centred values unit variance: [width] each."""
        parts = self.train.image.split(1024)
        mean, variance = torch.zeros(2, self.problem.width, device=self.train.device)
        for part in parts:
            mean += part.float().sum(0) / len(self.train)
        for part in parts:
            variance += (part - mean).square().sum(0) / len(self.train)
        scales = [v.mean().clamp(min=1e-20).rsqrt().expand_as(v) for v in self.problem.by_backbone(variance).values()]
        return mean, torch.cat(scales)
