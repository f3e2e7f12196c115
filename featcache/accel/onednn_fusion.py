"""Replaces the layers of a traced model by oneDNN's fused kernels, on x86 processors."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from featcache.accel.graph_nodes import ACTIVATIONS, as_layer, name_of, only_user, replace_call
from featcache.accel.probe import Probe, example
from featcache.accel.tracing import prune, replays_truly


def fuse_for_cpu(graph: fx.Graph) -> None:
    """Prepack each layer's weights for oneDNN, and fuse the layer with the sum or activation that follows it."""
    for node in list(graph.nodes):
        if layer := as_layer(node, "conv2d"):
            _fuse_convolution(node, layer)
        elif layer := as_layer(node, "linear"):
            _fuse_linear(node, layer)
    prune(graph)


def _every_fusion(images: Tensor) -> list[Tensor]:
    maps = functional.conv2d(images, example(2, 2, 3, 3), example(2), stride=2, padding=1).relu()
    maps = (functional.conv2d(maps, example(2, 2, 1, 1), example(2)) + maps).relu()
    return [functional.gelu(functional.linear(maps.flatten(1), example(5, 8), example(5)))]


FUSION = Probe(
    "oneDNN's fused layers",
    "it uses torch's own, which are slower",
    lambda: replays_truly(_every_fusion, example(2, 2, 4, 4), fuse_for_cpu),
)


def _activation(node: fx.Node) -> tuple[fx.Node, tuple[str, list[float], str]]:
    """The activation that follows `node` (or `node`, if none does), and oneDNN's arguments for it."""
    after = only_user(node)
    if name_of(after) not in ACTIVATIONS:
        return node, ("none", [], "")
    return after, (ACTIVATIONS[name_of(after)], [], after.kwargs.get("approximate", "none"))


def _fuse_linear(node: fx.Node, layer: dict[str, Any]) -> None:
    onednn, rows = torch.ops.mkldnn, torch.Size(node.meta["shape"][:-1]).numel()
    weight = onednn._reorder_linear_weight(layer["weight"].contiguous(), rows)
    last, activation = _activation(node)
    replace_call(last, onednn._linear_pointwise.default, layer["input"], weight, layer["bias"], *activation)


def _fuse_convolution(node: fx.Node, layer: dict[str, Any]) -> None:
    if layer["padding"] == "same" or len(node.meta["shape"]) != 4:
        return
    sizes = (0 if layer["padding"] == "valid" else layer["padding"], layer["stride"], layer["dilation"])
    geometry = (*([size] * 2 if isinstance(size, int) else size for size in sizes), layer["groups"])
    weight = torch.ops.mkldnn._reorder_convolution_weight(layer["weight"], *geometry, layer["input"].meta["shape"])
    convolve, settings = torch.ops.mkldnn._convolution_pointwise, (weight, layer["bias"], *geometry)
    total = only_user(node)
    others = [used for used in total.all_input_nodes if used is not node] if name_of(total) == "add" else []
    if others and not total.kwargs and others[0].meta.get("shape") == node.meta["shape"]:  # a residual connection
        last, relu = (only_user(total), "relu") if name_of(only_user(total)) == "relu" else (total, None)
        replace_call(last, convolve.binary, layer["input"], others[0], *settings, "add", None, relu, [], None)
    else:
        last, activation = _activation(node)
        replace_call(last, convolve.default, layer["input"], *settings, *activation)
    if last is not node:  # so that a second convolution into the same sum does not claim it too
        prune(node.graph)
