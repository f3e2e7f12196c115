"""Rewrites of a recorded model that give the same features for less work. They know calls, not architectures."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from featcache.encoders.recording import prune

SIGNATURES: dict[str, dict[str, Any]] = {
    "linear": {"input": None, "weight": None, "bias": None},
    "conv2d": {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "batch_norm": dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias", "training", "momentum"))
    | {"eps": 1e-5},
}
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "hardswish": "hardswish"}  # torch's and oneDNN's names
TOKEN_WISE = {"linear", "layer_norm", "add", "mul", "sigmoid", *ACTIVATIONS}
ALL = slice(None)


def simplify(graph: fx.Graph) -> None:
    """The rewrites that suit any device."""
    for node in list(graph.nodes):
        _fold_batch_norm(node)
        _fold_quick_gelu(node)
    prune(graph)
    _keep_class_token_only(graph)


def fuse_for_cpu(graph: fx.Graph) -> None:
    """Hand each layer to oneDNN with its weights laid out once, and with the sum or activation that follows it."""
    for node in list(graph.nodes):
        if layer := _layer(node, "conv2d"):
            _fuse_convolution(node, layer)
        elif layer := _layer(node, "linear"):
            _fuse_linear(node, layer)
    prune(graph)


def _name(node: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__iadd__` alike."""
    name = getattr(getattr(node, "target", None), "__name__", "").strip("_")
    return {"iadd": "add", "radd": "add", "rmul": "mul"}.get(name, name)


def _layer(node: Any, name: str) -> dict[str, Any] | None:
    """The arguments by name, if `node` calls `name` and only its input varies."""
    if _name(node) != name:
        return None
    given = SIGNATURES[name] | dict(zip(SIGNATURES[name], node.args, strict=False)) | node.kwargs
    return given if node.all_input_nodes == [given["input"]] else None


def _next(node: fx.Node) -> Any:
    """The one call that uses `node`, or None."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def _become(node: fx.Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}


def _precise(weight: Tensor | None, default: float = 0.0) -> Tensor:
    """The float32 weight that a rounded one was made from, so that folding rounds only once."""
    return torch.tensor(default) if weight is None else getattr(weight, "original", weight).float()


def _rescale(node: fx.Node, layer: dict[str, Any], scale: Tensor, bias: Tensor | None) -> None:
    weight = layer["weight"]
    precise = _precise(weight)
    scaled = (precise * scale.to(precise.device).reshape(-1, *[1] * (weight.ndim - 1))).to(weight)
    _become(
        node, node.target, *(layer | {"weight": scaled, "bias": None if bias is None else bias.to(weight)}).values()
    )


def _fold_batch_norm(node: fx.Node) -> None:
    """A frozen batch norm is a scale and a shift, which the convolution before it can do."""
    conv, norm = _layer(node, "conv2d"), _layer(_next(node), "batch_norm")
    if conv and norm and not norm["training"]:
        scale = _precise(norm["weight"], 1.0) * (_precise(norm["running_var"]) + norm["eps"]).rsqrt()
        shift = (_precise(conv["bias"]) - _precise(norm["running_mean"])) * scale + _precise(norm["bias"])
        _rescale(node, conv, scale, shift)
        _next(node).replace_all_uses_with(node)


def _fold_quick_gelu(node: fx.Node) -> None:
    """x·σ(ax) = silu(ax) / a, and the layers on either side can take the factors: three passes become one."""
    before = _layer(node, "linear")
    if not before or [_name(user) for user in node.users] != ["mul", "mul"]:
        return
    inner, outer = node.users
    factors = [value for value in inner.args if isinstance(value, float)]
    sigmoid, after = _next(inner), _layer(_next(outer), "linear")
    if factors and after and _name(sigmoid) == "sigmoid" and _next(sigmoid) is outer:
        factor = torch.tensor(factors[0])
        _rescale(node, before, factor, None if before["bias"] is None else _precise(before["bias"]) * factor)
        _rescale(_next(outer), after, 1 / factor, after["bias"])
        _become(outer, functional.silu, node)


def _keep_class_token_only(graph: fx.Graph) -> None:
    """After a ViT's last attention, work on tokens that nobody reads can be left out."""

    def takes_class_token(node: fx.Node) -> bool:
        return _name(node) == "getitem" and node.args[1] in ((ALL, 0), (ALL, 0, ALL))

    narrow: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        token_wise = _name(node) in TOKEN_WISE and len(node.meta["shape"]) == 3
        if _name(node) in ("add", "mul"):  # not with a table of positions, say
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


def _activation(node: fx.Node) -> tuple[fx.Node, tuple[str, list[float], str]]:
    """The activation that follows `node` (or `node`, if none does), and oneDNN's arguments for it."""
    after = _next(node)
    if _name(after) not in ACTIVATIONS:
        return node, ("none", [], "")
    return after, (ACTIVATIONS[_name(after)], [], after.kwargs.get("approximate", "none"))


def _residual(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The sum that follows `node`, and its other term, if that has the same shape."""
    after = _next(node)
    if _name(after) != "add" or after.kwargs:
        return None
    others = [used for used in after.all_input_nodes if used is not node]
    return (after, others[0]) if others and others[0].meta.get("shape") == node.meta["shape"] else None


def _fuse_linear(node: fx.Node, layer: dict[str, Any]) -> None:
    onednn = torch.ops.mkldnn
    rows = torch.Size(node.meta["shape"][:-1]).numel()
    weight = onednn._reorder_linear_weight(layer["weight"].contiguous(), rows)
    last, activation = _activation(node)
    _become(last, onednn._linear_pointwise.default, layer["input"], weight, layer["bias"], *activation)


def _fuse_convolution(node: fx.Node, layer: dict[str, Any]) -> None:
    onednn = torch.ops.mkldnn
    if isinstance(layer["padding"], str) or len(node.meta["shape"]) != 4:
        return
    pairs = [
        [layer[key]] * 2 if isinstance(layer[key], int) else layer[key] for key in ("padding", "stride", "dilation")
    ]
    geometry = (*pairs, layer["groups"])
    weight = onednn._reorder_convolution_weight(layer["weight"], *geometry, layer["input"].meta["shape"])
    if residual := _residual(node):
        total, other = residual
        last, relu = (_next(total), "relu") if _name(_next(total)) == "relu" else (total, None)
        fused = (layer["input"], other, weight, layer["bias"], *geometry, "add", None, relu, [], None)
        _become(last, onednn._convolution_pointwise.binary, *fused)
    else:
        last, activation = _activation(node)
        _become(
            last, onednn._convolution_pointwise.default, layer["input"], weight, layer["bias"], *geometry, *activation
        )
    if last is not node:  # so that a second convolution into the same sum does not claim it too
        prune(node.graph)
