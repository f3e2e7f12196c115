"""Counts floating-point operations for the benchmarks. No command imports this module, so it needs no fallback."""

import time
from collections import Counter
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "_linear_pointwise": 0}
"""The matrix products, each with the position of its left operand among the arguments."""


class Tally(TorchDispatchMode):
    """Within this context, count the FLOPs of products by device and dtype, and the seconds spent in `linalg` calls."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[Any] = Counter()
        self.factorising = 0.0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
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
