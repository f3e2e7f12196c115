"""From token states to one vector: pooling over the tokens, then any layers that a sentence model adds."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class Pooling(nn.Module):
    """Joins the results of `modes`, passes them through `layers`, and keeps the first `width` values.

    The first `skipped` tokens, which are a prompt's, take no part.
    """

    def __init__(self, modes: Sequence[str] = ("mean",), layers: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.modes, self.layers, self.skipped = modes, nn.ModuleList(layers), 0
        self.width: int | None = None

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """`states` [n, length, hidden] and `mask` [n, length], padded on the right, to float32 [n, width]."""
        counted = mask[..., None].to(torch.float32, copy=True)
        counted[:, : self.skipped] = 0
        vectors = torch.cat([_pool(mode, states.float(), counted) for mode in self.modes], 1)
        for layer in self.layers:
            vectors = layer(vectors if isinstance(layer, Normalize) else vectors.to(states.dtype)).float()
        return vectors[:, : self.width]


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


class Dense(nn.Module):
    """Its attributes have the names under which sentence-transformers saves the weights."""

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: nn.Module, residual: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = nn.Linear(inputs, outputs, bias), activation
        self.residual: nn.Module | None = None
        if residual:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        outputs = self.activation_function(self.linear(vectors))
        return outputs if self.residual is None else outputs + self.residual(vectors)


def _pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    """`mask` is [n, length, 1]."""
    places = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    if mode in ("cls", "lasttoken"):
        return states.take_along_dim((mask if mode == "cls" else mask * places).argmax(1, keepdim=True), 1)[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    weights = mask * places if mode == "weightedmean" else mask
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
