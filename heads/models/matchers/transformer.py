"""BERT's encoder layers on tokens without padding. They serve as a small new encoder and as BERT's own later layers.

They are written out because training must not import transformers, and a config from a cache is not trusted.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from featcache.errors import FeatcacheError

from ...batch import TextLayers
from ...config import Layers, TokensConfig

HEAD_WIDTH = 32
_BERT_NAMES = {
    "attend": [f"attention.self.{part}" for part in ("query", "key", "value")],
    "mix": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "expand": ["intermediate.dense"],
    "contract": ["output.dense"],
    "output_norm": ["output.LayerNorm"],
}


class EncoderConfig(TokensConfig):
    """For heads that train a small transformer on token states."""

    width: PositiveInt = 64
    layers: Annotated[NonNegativeInt | Layers, Field(union_mode="left_to_right")] = 1  # type: ignore[assignment]
    """A number is the depth of the new transformer. Any other value chooses middle layers, and the depth is then 1."""
    weight_decay: NonNegativeFloat = 0.05

    @property
    def depth(self) -> int:
        return self.layers if isinstance(self.layers, int) else 1


class TokenLinear(nn.Linear):
    """A layer on [tokens, width] of any floating type."""

    def forward(self, states: Tensor) -> Tensor:
        kind = states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.weight.dtype
        return super().forward(_rounded_up(states, dtype))[: len(states)]


class Layer(nn.Module):
    def __init__(self, width: int, shape: TextLayers) -> None:
        super().__init__()
        self.shape = shape
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand = nn.Linear(width, shape.intermediate_size)
        self.contract = nn.Linear(shape.intermediate_size, width)
        self.attention_norm, self.output_norm = (nn.LayerNorm(width, shape.layer_norm_eps) for _ in range(2))

    def forward(self, states: Tensor, masks: list[Tensor], places: Tensor) -> Tensor:
        """Attention works on the states as `_blocks` lays them out, padded; the rest works on them without padding."""
        projected = self.attend(states)
        sizes, blocks = [mask.numel() for mask in masks], []
        padded = projected.new_zeros(sum(sizes) + 1, projected.shape[1]).index_copy_(0, places, projected)[:-1]
        if padded.is_cpu:  # where attention's gradient is several times slower in bfloat16
            padded = padded.float()
        for block, mask in zip(padded.split(sizes), masks, strict=True):
            query, key, value = block.view(*mask.shape, 3, self.shape.num_attention_heads, -1).permute(2, 0, 3, 1, 4)
            with torch.autocast("cpu", enabled=False):
                attended = F.scaled_dot_product_attention(query, key, value, mask[:, None, None])
            blocks.append(attended.transpose(1, 2).reshape(mask.numel(), -1))
        attended = torch.cat([*blocks, blocks[0][:1]]).to(projected.dtype).index_select(0, places)
        states = self.attention_norm(states + self.mix(attended))
        hidden = F.gelu(self.expand(states), approximate="none" if self.shape.hidden_act == "gelu" else "tanh")
        return self.output_norm(states + self.contract(hidden))


class Transformer(nn.Module):
    def __init__(self, width: int, shape: TextLayers) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, shape) for _ in range(shape.num_hidden_layers))

    @classmethod
    def small(cls, config: EncoderConfig) -> Self:
        heads = config.width // HEAD_WIDTH if config.width % HEAD_WIDTH == 0 else 1
        return cls(config.width, TextLayers(config.depth, heads, 2 * config.width))

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Encode [tokens, width], which holds sequences of these `lengths` end to end.

        No sequence attends to another.
        """
        (masks, places), count, states = _blocks(lengths), len(states), _rounded_up(states, states.dtype)
        places = F.pad(places, (0, len(states) - count), value=sum(mask.numel() for mask in masks))  # a spare place
        for layer in self.layers:
            states = layer(states, masks, places)
        return states[:count]

    def load_bert(self, weights: Mapping[str, Tensor]) -> None:
        """Take the weights of transformers' `BertEncoder`."""
        try:
            self.layers.load_state_dict(
                {
                    f"{n}.{ours}.{kind}": torch.cat([weights[f"layer.{n}.{part}.{kind}"] for part in theirs])
                    for n in range(len(self.layers))
                    for ours, theirs in _BERT_NAMES.items()
                    for kind in ("weight", "bias")
                }
            )
        except (KeyError, RuntimeError):
            raise FeatcacheError("The text encoder's cached layers are not BERT's; extract again.") from None


def _rounded_up(states: Tensor, dtype: torch.dtype) -> Tensor:
    """`states` with up to an eighth more rows, of zeros, so that few row counts occur.

    oneDNN compiles and keeps a kernel for each new shape, which takes longer than a small layer, and megabytes.
    """
    step = 1 << max(len(states).bit_length() - 4, 0)
    longer = states.new_empty(math.ceil(len(states) / step) * step, states.shape[1], dtype=dtype)
    if states.is_cpu and states.dtype == torch.half:  # twice as fast by way of float32, in parts that stay in the cache
        for place, part in zip(longer[: len(states)].split(256), states.split(256), strict=True):
            place.copy_(part.float())
    else:
        longer[: len(states)] = states
    longer[len(states) :] = 0
    return longer


def _blocks(lengths: Tensor) -> tuple[list[Tensor], Tensor]:
    """Masks for blocks of sequences of similar length, and each token's place in the blocks flattened end to end.

    Attention costs the square of the padded length, so one long passage must not pad a whole batch.
    """
    bands = (2 * lengths.clamp(min=16).log2()).ceil()
    by_band = [(bands == band).nonzero()[:, 0] for band in bands.unique()]
    masks, starts = [filled(lengths[rows]) for rows in by_band], lengths.cumsum(0) - lengths
    tokens = [(starts[rows, None] + mask.cumsum(1) - 1)[mask] for rows, mask in zip(by_band, masks, strict=True)]
    return masks, torch.cat([mask.flatten() for mask in masks]).nonzero()[:, 0][torch.cat(tokens).argsort()]


def filled(lengths: Tensor) -> Tensor:
    """[sequences, longest] booleans: where each sequence has a token."""
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]


def mean_of(states: Tensor, lengths: Tensor) -> Tensor:
    """[sequences, width] the mean state of each sequence, in float32."""
    sums = torch.zeros(len(lengths), states.shape[1], device=states.device)
    return sums.index_add(0, torch.repeat_interleave(lengths), states.float()) / lengths[:, None]
