"""Handing a recorded model's layers to oneDNN, on x86 processors."""

from typing import Any

import torch
from torch import fx

from featcache.accel.graph_nodes import ACTIVATIONS, as_layer, become, name_of, only_user
from featcache.accel.tracing import prune


def fuse_for_cpu(graph: fx.Graph) -> None:
    """Hand each layer to oneDNN with its weights laid out once, and with the sum or activation that follows it."""
    for node in list(graph.nodes):
        if layer := as_layer(node, "conv2d"):
            _fuse_convolution(node, layer)
        elif layer := as_layer(node, "linear"):
            _fuse_linear(node, layer)
    prune(graph)


def _activation(node: fx.Node) -> tuple[fx.Node, tuple[str, list[float], str]]:
    """The activation that follows `node` (or `node`, if none does), and oneDNN's arguments for it."""
    after = only_user(node)
    if name_of(after) not in ACTIVATIONS:
        return node, ("none", [], "")
    return after, (ACTIVATIONS[name_of(after)], [], after.kwargs.get("approximate", "none"))


def _residual(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The sum that follows `node`, and its other term, if that has the same shape."""
    after = only_user(node)
    if name_of(after) != "add" or after.kwargs:
        return None
    others = [used for used in after.all_input_nodes if used is not node]
    return (after, others[0]) if others and others[0].meta.get("shape") == node.meta["shape"] else None


def _fuse_linear(node: fx.Node, layer: dict[str, Any]) -> None:
    onednn = torch.ops.mkldnn
    rows = torch.Size(node.meta["shape"][:-1]).numel()
    weight = onednn._reorder_linear_weight(layer["weight"].contiguous(), rows)
    last, activation = _activation(node)
    become(last, onednn._linear_pointwise.default, layer["input"], weight, layer["bias"], *activation)


def _fuse_convolution(node: fx.Node, layer: dict[str, Any]) -> None:
    onednn = torch.ops.mkldnn
    if layer["padding"] == "valid":
        layer = layer | {"padding": 0}
    if layer["padding"] == "same" or len(node.meta["shape"]) != 4:
        return
    pairs = [
        [layer[key]] * 2 if isinstance(layer[key], int) else layer[key] for key in ("padding", "stride", "dilation")
    ]
    geometry = (*pairs, layer["groups"])
    weight = onednn._reorder_convolution_weight(layer["weight"], *geometry, layer["input"].meta["shape"])
    if residual := _residual(node):
        total, other = residual
        last, relu = (only_user(total), "relu") if name_of(only_user(total)) == "relu" else (total, None)
        fused = (layer["input"], other, weight, layer["bias"], *geometry, "add", None, relu, [], None)
        become(last, onednn._convolution_pointwise.binary, *fused)
    else:
        last, activation = _activation(node)
        become(
            last, onednn._convolution_pointwise.default, layer["input"], weight, layer["bias"], *geometry, *activation
        )
    if last is not node:  # so that a second convolution into the same sum does not claim it too
        prune(node.graph)
