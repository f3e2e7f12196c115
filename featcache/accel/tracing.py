"""Record the torch calls that a model makes on one batch, so that they can be rewritten and replayed.

Images always come in batches of one shape, so one run shows all that a model will ever do. Unlike
`torch.compile` or `torch.export` this takes less time than the run itself, and unlike `torch.fx`'s tracer it
follows any Python. Whatever does not depend on the input (weights, resized position embeddings) becomes a constant.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from featcache.accel.multihead_attention import spelled_out
from featcache.accel.probe import Probe, example

Program = Callable[[Tensor], Sequence[Tensor]]

READS_VALUES = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}


def record(program: Program, batch: Tensor) -> fx.Graph:
    """The calls that lead from `batch` to the outputs. Each node's `meta["shape"]` is that of its result."""
    recorder = _Recorder()
    recorder.note(batch, recorder.graph.placeholder("input"))
    with torch.inference_mode(False), torch.no_grad(), recorder:  # inference tensors do not count their changes
        outputs = program(batch)
    recorder.graph.output([recorder.nodes[output] for output in outputs])
    prune(recorder.graph)
    return recorder.graph


def prune(graph: fx.Graph) -> None:
    """Drop the calls whose results go unused."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)


def replay(graph: fx.Graph) -> Program:
    """A function that makes the graph's calls, and frees each result after its last use. Threads may share it."""
    first, *calls, last = graph.nodes
    last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
    steps = [(node, [used for used in node.all_input_nodes if last_use[used] is node]) for node in calls]

    def program(batch: Tensor) -> Sequence[Tensor]:
        values = {first: batch}
        for node, spent in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            for used in spent:
                del values[used]
        return [values[node] for node in last.args[0]]

    return program


def replays_truly(program: Program, batch: Tensor, rewrite: Callable[[fx.Graph], object] = prune) -> bool:
    """Whether `program`, traced on zeros and rewritten, gives the same first output for `batch` as the original."""
    rewrite(graph := record(program, torch.zeros_like(batch)))
    return torch.allclose(replay(graph)(batch)[0], program(batch)[0], rtol=1e-4, atol=1e-4)


TRACING = Probe(  # only the private `Tensor._version` shows that a call wrote in place
    "tracing", "models run without rewrites", lambda: replays_truly(lambda x: [(-x).relu_()], example(7))
)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.nodes = torch.utils.weak.WeakTensorKeyDictionary()  # the call that last wrote each traced tensor

    def note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self.nodes[result], node.meta["shape"] = node, tuple(result.shape)
            return
        for index, part in enumerate(result):
            if isinstance(part, Tensor):
                self.note(part, self.graph.call_function(operator.getitem, (node, index)))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traced = kwargs or {}, []

        def as_node(value: Any) -> Any:
            if isinstance(value, Tensor) and value in self.nodes:
                traced.append(value)
                return self.nodes[value]
            return value

        node_args, node_kwargs = fx.node.map_aggregate((args, kwargs), as_node)
        if not traced:
            return func(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else traced[0]
        if func is functional.multi_head_attention_forward and first.is_cpu:
            with self:  # so that its parts are recorded
                if attended := spelled_out(*args, **kwargs):
                    return attended
        version = first._version
        if func is functional.linear and first.is_cpu and len(args) > 1 and args[1].ndim == 2:
            result = first.new_zeros(*first.shape[:-1], len(args[1]))  # only shapes matter, and this is most of a ViT
        else:
            result = func(*args, **kwargs)
        written = first._version != version
        if func.__name__ in READS_VALUES or (written and (result is not first or first not in self.nodes)):
            raise NotImplementedError(f"{func.__name__} cannot be replayed")
        parts = result if isinstance(result, tuple | list) else [result]
        if any(isinstance(part, Tensor) for part in parts) and (written or result is not first):
            self.note(result, self.graph.call_function(func, node_args, node_kwargs))
        return result
