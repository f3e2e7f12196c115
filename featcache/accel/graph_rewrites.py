"""Rewrites of a recorded model that give the same features for less arithmetic, on any device."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from featcache.accel.graph_nodes import ACTIVATIONS, as_layer, name_of, only_user, replace_call
from featcache.accel.tracing import prune

TOKEN_WISE = {"linear", "layer_norm", "add", "mul", "sigmoid", *ACTIVATIONS}
ALL = slice(None)


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        _fold_batch_norm(node)
        _fold_quick_gelu(node)
    prune(graph)
    _keep_class_token_only(graph)


def _precise(weight: Tensor | None, default: float = 0.0) -> Tensor:
    """The float32 weight that a rounded one was made from, so that folding rounds only once."""
    return torch.tensor(default) if weight is None else getattr(weight, "original", weight).float()


def _rescale(node: fx.Node, layer: dict[str, Any], scale: Tensor, bias: Tensor | None) -> None:
    weight = layer["weight"]
    precise = _precise(weight)
    scaled = (precise * scale.to(precise.device).reshape(-1, *[1] * (weight.ndim - 1))).to(weight)
    arguments = layer | {"weight": scaled, "bias": None if bias is None else bias.to(weight)}
    replace_call(node, node.target, *arguments.values())


def _fold_batch_norm(node: fx.Node) -> None:
    """A frozen batch norm is a scale and a shift, which the convolution before it can do."""
    conv, norm = as_layer(node, "conv2d"), as_layer(only_user(node), "batch_norm")
    if conv and norm and not norm["training"]:
        scale = _precise(norm["weight"], 1.0) * (_precise(norm["running_var"]) + norm["eps"]).rsqrt()
        shift = (_precise(conv["bias"]) - _precise(norm["running_mean"])) * scale + _precise(norm["bias"])
        _rescale(node, conv, scale, shift)
        only_user(node).replace_all_uses_with(node)


def _fold_quick_gelu(node: fx.Node) -> None:
    """x·σ(ax) = silu(ax) / a, and the layers on either side can take the factors: three passes become one."""
    before = as_layer(node, "linear")
    if not before or [name_of(user) for user in node.users] != ["mul", "mul"]:
        return
    inner, outer = node.users
    factors = [value for value in inner.args if isinstance(value, float)]
    sigmoid, after = only_user(inner), as_layer(only_user(outer), "linear")
    if factors and after and name_of(sigmoid) == "sigmoid" and only_user(sigmoid) is outer:
        factor = torch.tensor(factors[0])
        _rescale(node, before, factor, None if before["bias"] is None else _precise(before["bias"]) * factor)
        _rescale(only_user(outer), after, 1 / factor, after["bias"])
        replace_call(outer, functional.silu, node)


def _keep_class_token_only(graph: fx.Graph) -> None:
    """After a ViT's last attention layer, compute only the class token, if no other token is used."""

    def takes_class_token(node: fx.Node) -> bool:
        return name_of(node) == "getitem" and node.args[1] in ((ALL, 0), (ALL, 0, ALL))

    narrow: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        token_wise = name_of(node) in TOKEN_WISE and len(node.meta["shape"]) == 3
        if name_of(node) in ("add", "mul"):  # a constant that differs between tokens, such as positions, rules it out
            token_wise &= all(value.ndim <= 1 for value in node.args if isinstance(value, Tensor))
        token_wise &= all(len(used.meta.get("shape", ())) == 3 for used in node.all_input_nodes)
        if token_wise and all(user in narrow or takes_class_token(user) for user in node.users):
            narrow.add(node)
    for node in narrow:
        node.meta["shape"] = (node.meta["shape"][0], 1, node.meta["shape"][2])
        for used in set(node.all_input_nodes) - narrow:
            with graph.inserting_before(node):
                first_token = graph.call_function(Tensor.__getitem__, (used, (ALL, slice(1))))
            node.replace_input_with(used, first_token)
