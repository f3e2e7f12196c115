"""The text side of a cache's pairs as a head's inputs. Each distinct text is held once, without padding."""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from featcache.errors import FeatcacheError
from featcache.store import Cache
from featcache.store.items import Items

from ..batch import Column, Lazy, TextLayers
from .stored_columns import Packed, Padded, Shared, fits_in_memory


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
            states, windows = cache.text_items(name, "tokens", texts), cache.text_windows(name, texts)[1]
            lengths = states.shelf.sizes[states.positions]
            columns["tokens"] = _token_column(states, math.ceil(lengths.mean()), index)
            columns["spans"] = Padded.of(_spans(lengths, np.diff(windows)), windows, index)
    return index, columns


def _token_column(states: Items, mean_length: int, index: Tensor) -> Column:
    """`states` has an item for each distinct text, and `index` [rows] says which text each row has."""
    shape = len(states.positions), mean_length, states.shelf.width
    lazy = Lazy(lambda texts: torch.from_numpy(states.read(texts.numpy())[0]).to(index.device), shape)
    return Packed.of(*states.read()[:2], index) if fits_in_memory(lazy, index.device) else Shared(lazy, index)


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
