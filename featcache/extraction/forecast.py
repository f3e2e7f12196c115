"""Saying how long an extraction will take on a CPU. Its first few seconds show the rate."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from featcache.encoders.names import DEFAULT_DETECTOR, QUICK_BACKBONE
from featcache.encoders.runtime.threads import worker_count
from featcache.progress import Progress, duration

TRIAL_SECONDS, LONG_MINUTES = 4.0, 1.5
QUICK = {QUICK_BACKBONE, "resnet18", "resnet34", "resnet50", DEFAULT_DETECTOR}
"""Encoders for which there is no quicker choice to name."""


@contextmanager
def bar_with_forecast(
    progress: Progress, description: str, total: int, backbones: Collection[str], device: torch.device
) -> Iterator[Callable[[int], None]]:
    """`progress.bar`, with one note if the work is long. It names the quick choice if any of `backbones` is slow."""
    start, pending, done, batches = time.perf_counter(), device.type == "cpu", 0, 0
    workers = worker_count(device)
    quick = "" if set(backbones) <= QUICK else f" For a new cache, the quick choice is --backbone {QUICK_BACKBONE}."

    def advance(count: int) -> None:
        nonlocal pending, done, batches
        draw(count)
        done, batches, elapsed = done + count, batches + 1, time.perf_counter() - start
        # The workers finish their batches at about the same time, so the rate is only true after a whole round.
        if pending and elapsed >= TRIAL_SECONDS and batches % workers == 0:
            pending = False
            if (seconds := elapsed * total / done) >= 60 * LONG_MINUTES:
                progress.note(f"{description}: these {total:,} will take about {duration(seconds)} on this CPU.{quick}")

    with progress.bar(description, total) as draw:
        yield advance
