"""The least time that some work's arithmetic needs on this machine.

Its matrix products and attention count at the best rate that the machine reaches on a large product of their type,
and its factorisations as long as they took. Nothing else counts: no elementwise step, optimiser, score or file.
"""

import math
import time
from itertools import cycle, takewhile

import torch

from featcache.accel.flop_counter import Tally
from featcache.accel.matmul import fastest_linear
from featcache.heads.training import forking

SIDE = 2048


def best_rate(device, dtype):
    """Operations a second, from the faster of torch's two libraries."""
    side, seconds = SIDE * (4 if device.type == "cuda" else 1), math.inf
    square, ways = torch.randn(side, side, device=device).to(dtype), [torch.nn.functional.linear]
    if dtype == torch.float32:
        ways.append(fastest_linear(device))
    until = time.perf_counter() + 1  # threads can take half a second to spread over the cores
    for multiply in takewhile(lambda _: time.perf_counter() < until, cycle(ways)):
        started = time.perf_counter()
        multiply(square, square)[0, 0].item()
        seconds = min(seconds, time.perf_counter() - started)
    return 2 * side**3 / seconds


def seconds(work):
    forking.FORKS = False  # what other processes compute would not be counted
    with Tally() as tally:
        work()
    return tally.factorising + sum(count / best_rate(*kind) for kind, count in tally.operations.items())
