"""The least time that some work's arithmetic needs on this machine.

Its matrix products and attention count at the best rate that the machine reaches on a large product of their type,
and its factorisations as long as they took. Nothing else counts: no elementwise step, optimiser, score or file.
"""

import math
import time
from collections import Counter
from itertools import cycle, takewhile

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from featcache.devices import has_onednn
from featcache.heads import cores

PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "_linear_pointwise": 0}
"""Each with the position of its left factor."""
SIDE = 2048


class Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.factorising = Counter(), 0.0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        started, name = time.perf_counter(), function.__name__.partition(".")[0]
        result = function(*arguments, **options or {})
        if name in PRODUCTS:
            left = arguments[PRODUCTS[name]]
            self.operations[left.device, left.dtype] += 2 * left.numel() * result.shape[-1]
        elif name.startswith("_scaled_dot_product"):  # two products forward, and four back
            back = name.endswith("backward")
            query, key = arguments[back : back + 2]
            self.operations[query.device, query.dtype] += (8 if back else 4) * query.numel() * key.shape[-2]
        elif "linalg" in name and "norm" not in name:
            self.factorising += time.perf_counter() - started
        return result


def best_rate(device, dtype):
    """Operations a second, from the faster of torch's two libraries."""
    side, seconds = SIDE * (4 if device.type == "cuda" else 1), math.inf
    square, ways = torch.randn(side, side, device=device).to(dtype), [torch.nn.functional.linear]
    if has_onednn(device) and dtype == torch.float32:
        ways.append(lambda left, right: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    until = time.perf_counter() + 1  # threads can take half a second to spread over the cores
    for multiply in takewhile(lambda _: time.perf_counter() < until, cycle(ways)):
        started = time.perf_counter()
        multiply(square, square)[0, 0].item()
        seconds = min(seconds, time.perf_counter() - started)
    return 2 * side**3 / seconds


def seconds(work):
    cores.FORKS = False  # what other processes compute would not be counted
    with Tally() as tally:
        work()
    return tally.factorising + sum(count / best_rate(*kind) for kind, count in tally.operations.items())
