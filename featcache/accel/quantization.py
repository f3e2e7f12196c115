"""Quantises a traced transformer's linear layers to int8, which processors multiply two to four times as fast.

Quantisation is dynamic, with no calibration: each token and each row of a weight is scaled by its own largest value, so
an image's features depend on that image alone. Transformers have a few outlier channels, beside which the others would
round to zero. An orthogonal Hadamard matrix H first spreads them out, which changes no product: x Wᵀ = (x H)(W H)ᵀ.

Stored features depend on all of this. A change to the arithmetic needs a new `SCHEME`.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor, fx
from torch.nn import functional

from featcache.accel.capabilities import has_onednn
from featcache.accel.graph_nodes import as_layer, replace_call
from featcache.accel.matmul import fastest_linear
from featcache.accel.probe import Probe, example
from featcache.accel.tracing import prune
from featcache.devices import CPU

SCHEME = 1  # part of an int8 backbone's identity
BLOCK = 32  # channels that H mixes
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * int(math.log2(BLOCK))) / BLOCK**0.5
ZERO = 128  # tokens are unsigned bytes
# Without VNNI, x86 adds pairs of products in 16 bits, and saturates. 2 · 255 · 64 fits, so all processors agree.
TOKEN_PEAK, WEIGHT_PEAK = 127, 64
LEAST_SHARE = 0.5  # int8 pays only if linear layers have this share of a model's multiplications
LEAST_COSINE = 0.99  # the lowest accepted cosine between int8 and float32 features of sample images


def quantise(graph: fx.Graph) -> float:
    """Rewrite the linear layers, and return their share of the multiplications in all layers with weights."""
    tokens: dict[fx.Node, fx.Node] = {}  # an input is quantised once, even if queries, keys and values all read it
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
            replace_call(node, partial(_linear, product, layer["bias"], node.meta["shape"]), tokens[source])
            rewritten += products
    prune(graph)
    return rewritten / max(total, 1)


def _levels(values: Tensor, peak: int) -> tuple[Tensor, Tensor]:
    """Multiply [..., channels] by H. Return unrounded levels [rows, channels] within ±`peak`, and scales [rows, 1]."""
    rows = fastest_linear(CPU)(values.reshape(-1, BLOCK), HADAMARD).view(-1, values.shape[-1])  # H is symmetric
    scales = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-30) / peak
    return rows.mul_(1 / scales), scales


def _bytes(tokens: Tensor) -> tuple[Tensor, Tensor]:
    levels, scales = _levels(tokens, TOKEN_PEAK)
    return levels.add_(ZERO + 0.5).to(torch.uint8), scales  # the cast rounds down


def _product(weight: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    """The function from bytes [rows, inputs] to (bytes - ZERO) (W H)ᵀ, as float32 [rows, outputs]."""
    levels, scales = _levels(weight, WEIGHT_PEAK)
    return (_onednn_product if has_int8_kernels() else _emulated_product)(levels.round_(), scales.flatten(), rows)


def _emulated_product(levels: Tensor, scales: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    """Compute the same numbers in float32, with no gain in speed, so that int8 caches and runs work on any machine."""
    return lambda tokens: functional.linear(tokens.float() - ZERO, levels) * scales


def _onednn_product(levels: Tensor, scales: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), [rows, levels.shape[1]])
    zeros, offsets = torch.zeros(len(levels), dtype=torch.long), -ZERO * levels.sum(1) * scales
    settings: tuple[object, ...] = (1.0, 0, packed, scales, zeros, offsets, 1.0, 0, torch.float32, "none", [], "")
    return lambda tokens: torch.ops.onednn.qlinear_pointwise(tokens, *settings)


def _agrees() -> bool:
    layer, tokens = (example(3, BLOCK), example(3) + 4, 2), (example(2, BLOCK) + ZERO).byte()
    return torch.equal(_onednn_product(*layer)(tokens), _emulated_product(*layer)(tokens))


INT8_KERNELS = Probe("oneDNN's int8 kernels", "int8 is emulated, and is no faster than fp32", _agrees)


def has_int8_kernels() -> bool:
    return has_onednn(CPU) and not INT8_KERNELS.fault


def _linear(
    product: Callable[[Tensor], Tensor], bias: Tensor | None, shape: tuple[int, ...], tokens: tuple[Tensor, Tensor]
) -> Tensor:
    levels, scales = tokens
    outputs = product(levels)
    return (outputs.mul_(scales) if bias is None else torch.addcmul(bias, outputs, scales, out=outputs)).view(shape)
