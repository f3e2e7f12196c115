"""The text side of a cache's pairs as a head's inputs. Each distinct text is held once, without padding."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from featcache.errors import FeatcacheError, unknown
from featcache.store import Cache

from ..batch import Column, Need, TextLayers


@dataclass(frozen=True)
class Packed:
    """A column with several values a row, which gives the chosen rows' values end to end."""

    values: Tensor
    offsets: Tensor
    """[texts + 1] where each text's values start."""
    index: Tensor
    """[rows] each row's text."""

    @classmethod
    def of(cls, values: np.ndarray, offsets: np.ndarray, index: Tensor) -> Self:
        return cls(torch.from_numpy(values).to(index.device), torch.from_numpy(offsets).long().to(index.device), index)

    def __getitem__(self, index: Tensor) -> Tensor:
        starts, counts = self._extents(index)
        shifts = (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
        return self.values.index_select(0, shifts + torch.arange(len(shifts), device=index.device))

    def _extents(self, index: Tensor) -> tuple[Tensor, Tensor]:
        texts = self.index[index]
        return self.offsets[texts], self.offsets[texts + 1] - self.offsets[texts]


class Padded(Packed):
    """The same as [rows, most values, ...], filled up with zeros."""

    def __getitem__(self, index: Tensor) -> Tensor:
        counts = self._extents(index)[1]
        filled = torch.arange(int(counts.max()), device=index.device) < counts[:, None]
        padded = self.values.new_zeros(*filled.shape, *self.values.shape[1:])
        padded[filled] = super().__getitem__(index)
        return padded


def text_inputs(cache: Cache, backbones: Sequence[str], needs: Collection[Need], encoder: str | None) -> list[str]:
    """The keys of `Problem.sizes` that meet these needs. The token states are `encoder`'s, or the first's."""
    names = cache.text_encoders if "texts" in needs else towers(cache, backbones) if "tower" in needs else []
    inputs = [f"text:{name}" for name in names]
    if "tokens" in needs:
        if encoder not in (None, *(stored := token_encoders(cache))):
            raise unknown("text encoder with cached token states", str(encoder), stored)
        inputs.append(f"tokens:{encoder or stored[0]}")
    return inputs


def towers(cache: Cache, backbones: Sequence[str]) -> list[str]:
    """The backbones whose own text tower is cached."""
    cached = [name for name in backbones if name in cache.text_encoders]
    return [name for name in cached if cache.encoder(name).has_tower and cache.text_encoder(name).is_tower]


def token_encoders(cache: Cache) -> list[str]:
    return [name for name in cache.text_encoders if cache.text_encoder(name).text_layer is not None]


def read_texts(
    cache: Cache, cells: pd.Series, inputs: Collection[str], device: torch.device
) -> tuple[Tensor, dict[str, Column]]:
    """A number for each row's text, and the columns of `Batch.extra` for the keys of `Problem.sizes` in `inputs`."""
    numbers, distinct = pd.factorize(cells)
    index, texts = torch.from_numpy(numbers).to(device), distinct.tolist()
    columns: dict[str, Column] = {}
    for kind, _, name in (key.partition(":") for key in inputs):
        if kind == "text":
            columns[f"text:{name}"] = Padded.of(*cache.text_windows(name, texts), index)
        elif kind == "tokens":
            (states, offsets), windows = cache.token_states(name, texts), cache.text_windows(name, texts)[1]
            columns["tokens"] = Packed.of(states, offsets, index)
            columns["spans"] = Padded.of(_spans(np.diff(offsets), np.diff(windows)), windows, index)
    return index, columns


def _spans(tokens: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """The tokens in each window of each text, end to end. The encoders cut a text as evenly as they can."""
    place = np.arange(windows.sum()) - np.repeat(windows.cumsum() - windows, windows)
    total, parts = np.repeat(tokens, windows), np.repeat(windows, windows)
    return total * (place + 1) // parts - total * place // parts


def read_layers(cache: Cache, encoder: str) -> tuple[TextLayers | None, dict[str, Tensor]]:
    """The shape and the weights of the layers that follow the cached token states, if any do."""
    if (stored := cache.text_layers(encoder)) is None:
        return None, {}
    config, weights = stored
    try:
        layers = TypeAdapter(TextLayers).validate_python(config)
    except ValidationError as error:
        raise FeatcacheError(
            f"featcache cannot run the later layers of {encoder!r}, because of its {error.errors()[0]['loc'][0]}; "
            "extract again at its last layer, or with --text mbert."
        ) from None
    width = cache.text_encoder(encoder).width
    last = weights.get(f"layer.{layers.num_hidden_layers - 1}.output.dense.weight", np.empty(0))
    if last.shape != (width, layers.intermediate_size) or width % layers.num_attention_heads:
        raise FeatcacheError(f"The layers of {encoder!r} in {cache.path} do not fit their config; extract again.")
    return layers, {name: torch.from_numpy(value) for name, value in weights.items()}
