"""What a loaded encoder is, whichever library it came from.

`module` is the library's own model: float32, in eval mode, on the CPU. The engines run copies and leave it
as it is, so it can be fine-tuned. `forward` takes the module as an argument so that it serves those copies too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from featcache.encoders.blocks import block_outputs
from featcache.encoders.names import Source, is_int8
from featcache.encoders.preprocessing import Preprocessing, sample_image
from featcache.encoders.weight_files import Stamp, commit_of, identify, stamp
from featcache.encoders.windows import Windows
from featcache.errors import FeatcacheError
from featcache.kinds.feature_kind import Activations, Block


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    name: str
    source: str
    identity: str  # a hash of the weights and the preprocessing, which is the same on any machine
    files: tuple[Stamp, ...]  # while these are unchanged, so is the identity
    module: nn.Module

    @classmethod
    def of(
        cls, source: Source, files: Sequence[Path], settings: dict[str, Any], read: Sequence[Path] = (), **fields: Any
    ) -> Self:
        """Build an encoder and work out its identity from `files`, `settings` and its preprocessing.

        `settings` holds anything else that changes the features. `read` lists the files that those settings came from.
        They are watched for changes, but their content is not hashed.
        """
        if "preprocessing" in fields:
            settings = settings | {"preprocessing": fields["preprocessing"].settings}
        else:
            settings = settings | {"windows": fields["windows"].settings}
        source = source.at(commit_of(files[0])) if source.revision else source
        identity, stamps = identify(files, settings)
        return cls(source.name, source.source, identity, (*stamps, *map(stamp, read)), **fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Backbone(Encoder):
    """An image encoder.

    `forward(module, pixels [n, 3, h, w], with_map)` gives the pooled vectors [n, width] and, if `with_map`, the last
    feature map [n, channels, rows, columns].
    """

    forward: Callable[[Any, Tensor, bool], tuple[Tensor, Tensor | None]]
    preprocessing: Preprocessing
    has_tower: bool = False
    resized: "Callable[[int], Backbone] | None" = None  # gives it another input size, if the model allows that
    objects: tuple[str, ...] = ()  # of a detector: what the columns of its vectors are the confidences in

    @property
    def int8(self) -> bool:
        """Whether the engines quantise their copy."""
        return is_int8(self.source)

    def activations(self, module: nn.Module, pixels: Tensor, with_map: bool) -> Activations:
        """One forward pass, as `forward` makes it, with the outputs of the blocks."""
        with block_outputs() as outputs:
            vectors, maps = self.forward(module, pixels, with_map)
        whole = [out for out in outputs if out.shape[0] == pixels.shape[0]]  # `len` would fix an export's batch size
        return Activations(vectors, maps, [_as_block(out, pixels) for out in whole])

    @cached_property
    def sample_blocks(self) -> Sequence[Block]:
        """The blocks' outputs for one sample image, which show how many there are and how wide."""
        with torch.no_grad():
            return self.activations(self.module, self.preprocessing(sample_image(0))[None], False).blocks


@dataclass(frozen=True, eq=False, repr=False)
class TextEncoder(Encoder):
    """A BERT-like model, or a backbone's text tower, whose vectors share the space of its images.

    `forward(module, ids [n, length], mask [n, length], layer)` gives the pooled vectors [n, width] and, unless
    `layer` is None, the token states [n, length, hidden] after that many layers.
    """

    forward: Callable[[Any, Tensor, Tensor, int | None], tuple[Tensor, Tensor | None]]
    windows: Windows
    width: int
    layers: int = 0  # a tower gives no token states
    spell: Callable[[int], str] = str  # a token as it is written, for an encoder that gives token states

    @property
    def is_tower(self) -> bool:
        return self.layers == 0

    @property
    def multilingual(self) -> bool:
        """Whether the vocabulary has words, and not just letters or bytes, for each of several scripts."""
        phrases = ("большой красный дом в городе", "ένα μεγάλο σπίτι στην πόλη", "منزل كبير في المدينة")
        return all(4 <= len(set(ids)) <= len(ids) <= 10 for ids in self.windows.tokenize(phrases))

    def remaining_layers(self, layer: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The config and weights of the layers after the first `layer`, as transformers' `BertEncoder` takes them."""
        model: Any = self.module
        if self.is_tower or model.config.model_type not in ("bert", "roberta", "xlm-roberta", "camembert"):
            raise FeatcacheError(
                f"The layers of {self.name!r} are not BERT's, so they cannot be resumed halfway; "
                "take its last layer, or use mbert."
            )
        weights = nn.ModuleList(model.encoder.layer[layer:]).state_dict(prefix="layer.")
        config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
        return config | {"num_hidden_layers": self.layers - layer}, {key: w.numpy() for key, w in weights.items()}


def tokens_to_map(tokens: Tensor, pixels: Tensor) -> Tensor:
    """Reshape tokens [n, tokens, channels] to a map [n, channels, rows, columns].

    The class and register tokens, which come first, are dropped.
    """
    rows, columns = _patch_grid(tokens, pixels)
    return torch.unflatten(tokens[:, -rows * columns :], 1, (rows, columns)).permute(0, 3, 1, 2)


def _patch_grid(tokens: Tensor, pixels: Tensor) -> tuple[int, int]:
    height, width = pixels.shape[-2:]
    rows = math.isqrt(tokens.shape[1] * height // width)
    return rows, rows * width // height


def _as_block(output: Tensor, pixels: Tensor) -> Block:
    """A map has its channels first or last, and its other two axes have the image's proportions."""
    if output.ndim == 3:
        return Block(output, output.shape[1] - math.prod(_patch_grid(output, pixels)))
    height, width = pixels.shape[-2:]
    first, last = (abs(math.log(output.shape[at] * width / (output.shape[at + 1] * height))) for at in (2, 1))
    return Block(output if last < first else output.permute(0, 2, 3, 1))
