"""A recorded transformer's linear layers in 8-bit integers, which processors multiply two to four times as fast.

Nothing is calibrated: each token, and each row of a weight, is scaled by its own largest value. So a picture's
features depend on that picture alone. Transformers have a few huge channels, beside which the others would round to
nothing. An orthogonal H spreads them out first, and changes no product: x Wᵀ = (x H)(W H)ᵀ.

Stored features depend on all of this. A change to the arithmetic needs a new `SCHEME`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor, fx
from torch.nn import functional

from featcache.accel.graph_nodes import as_layer, become
from featcache.accel.tracing import prune
from featcache.devices import CPU, has_onednn
from featcache.encoders.encoder import Backbone
from featcache.encoders.files import identify
from featcache.errors import FeatcacheError

SCHEME = 1  # part of an int8 backbone's identity
BLOCK = 32  # channels that H mixes
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * int(math.log2(BLOCK))) / BLOCK**0.5
ZERO = 128  # tokens are unsigned bytes
# Without VNNI, x86 adds pairs of products in 16 bits, and saturates. 2 · 255 · 64 fits, so all processors agree.
TOKEN_PEAK, WEIGHT_PEAK = 127, 64
LEAST_SHARE = 0.5  # of a model's multiplications that must be in linear layers, for int8 to pay
LEAST_COSINE = 0.99  # to float32, on samples


def marked(backbone: Backbone) -> Backbone:
    """`backbone` to be run in int8. Its identity differs, so no cache or run can mix its features with float ones."""
    return replace(backbone, identity=identify([], {"float": backbone.identity, "int8": SCHEME})[0])


def unsuited(backbone: Backbone, cause: str) -> FeatcacheError:
    return FeatcacheError(
        f"The backbone {backbone.name!r} does not suit int8, as {cause}; extract it without --precision int8."
    )


def quantise(graph: fx.Graph) -> float:
    """Rewrite the linear layers, and return their share of the multiplications in all layers with weights."""
    tokens: dict[fx.Node, fx.Node] = {}  # queries, keys and values share theirs
    rewritten = total = 0
    for node in list(graph.nodes):
        linear = as_layer(node, "linear")
        if not (layer := linear or as_layer(node, "conv2d")):
            continue
        source, weight = layer["input"], layer["weight"].detach()
        total += (products := math.prod(node.meta["shape"]) * weight[0].numel())
        if linear and weight.shape[1] % BLOCK == 0:
            if source not in tokens:
                with graph.inserting_before(node):
                    tokens[source] = graph.call_function(_bytes, (source,))
            product = _product(weight, rows=math.prod(node.meta["shape"][:-1]))
            become(node, partial(_linear, product, layer["bias"], node.meta["shape"]), tokens[source])
            rewritten += products
    prune(graph)
    return rewritten / max(total, 1)


def _levels(values: Tensor, peak: int) -> tuple[Tensor, Tensor]:
    """[..., channels] times H, as levels [rows, channels] within ±`peak`, not yet rounded, and scales [rows, 1]."""
    blocks = values.reshape(-1, BLOCK)
    if has_onednn(CPU):
        blocks = torch.ops.mkldnn._linear_pointwise(blocks, HADAMARD, None, "none", [], "")
    else:
        blocks = blocks @ HADAMARD
    rows = blocks.view(-1, values.shape[-1])
    scales = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-30) / peak
    return rows.mul_(1 / scales), scales


def _bytes(tokens: Tensor) -> tuple[Tensor, Tensor]:
    levels, scales = _levels(tokens, TOKEN_PEAK)
    return levels.add_(ZERO + 0.5).to(torch.uint8), scales  # the cast rounds down


def _product(weight: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    """The function from bytes [rows, inputs] to (bytes - ZERO) (W H)ᵀ, as float32 [rows, outputs]."""
    levels, scales = _levels(weight, WEIGHT_PEAK)
    levels, scales = levels.round_(), scales.flatten()
    if not has_onednn(CPU):  # the same numbers, no faster than float32, so that caches and runs work anywhere
        return lambda tokens: functional.linear(tokens.float() - ZERO, levels) * scales
    onednn = torch.ops.onednn
    packed = onednn.qlinear_prepack(levels.to(torch.int8), [rows, weight.shape[1]])
    zeros, offsets = torch.zeros(len(weight), dtype=torch.long), -ZERO * levels.sum(1) * scales
    return lambda tokens: onednn.qlinear_pointwise(
        tokens, 1.0, 0, packed, scales, zeros, offsets, 1.0, 0, torch.float32, "none", [], ""
    )


def _linear(
    product: Callable[[Tensor], Tensor], bias: Tensor | None, shape: tuple[int, ...], tokens: tuple[Tensor, Tensor]
) -> Tensor:
    levels, scales = tokens
    outputs = product(levels)
    return (outputs.mul_(scales) if bias is None else torch.addcmul(bias, outputs, scales, out=outputs)).view(shape)
