"""Helpers to inspect and change the nodes of a traced model. Rewrites match single calls, not whole architectures."""

from typing import Any

from torch import fx

SIGNATURES: dict[str, dict[str, Any]] = {
    "linear": {"input": None, "weight": None, "bias": None},
    "conv2d": {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "batch_norm": dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias", "training", "momentum"))
    | {"eps": 1e-5},
}
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "hardswish": "hardswish"}  # torch's and oneDNN's names


def name_of(node: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__iadd__` alike."""
    name = getattr(getattr(node, "target", None), "__name__", "").strip("_")
    return {"iadd": "add", "radd": "add", "rmul": "mul"}.get(name, name)


def as_layer(node: Any, name: str) -> dict[str, Any] | None:
    """Return the arguments by name if `node` calls `name` and all but its input are constants, or else None."""
    if name_of(node) != name:
        return None
    given = SIGNATURES[name] | dict(zip(SIGNATURES[name], node.args, strict=False)) | node.kwargs
    return given if node.all_input_nodes == [given["input"]] else None


def only_user(node: fx.Node) -> Any:
    """The one call that uses `node`, or None."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def replace_call(node: fx.Node, target: Any, *args: Any) -> None:
    """Change `node` in place into the call `target(*args)`."""
    node.target, node.args, node.kwargs = target, args, {}
