"""Threads that each take a small batch from start to finish.

One model call per core beats one call spread over all cores: nothing waits at a barrier, a batch stays in its
core's cache, and one thread's decoding overlaps another's arithmetic. Pillow and torch release the GIL, and
threads, unlike processes, need no shared memory and work in a notebook.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import islice
from threading import Event
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_DECODERS = 32  # beyond this, threads only queue for the GIL


def worker_count(device: torch.device) -> int:
    """The number of threads to use.

    On a CPU it is torch's own thread count, which `OMP_NUM_THREADS` sets. With a GPU, every core decodes images.
    """
    if device.type == "cpu":
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_DECODERS)


def in_threads(
    work: Callable[[Task, Event], Result], tasks: Iterable[Task], threads: int
) -> Generator[Result, None, None]:
    """`work(task, stop)` for each task, in order and only a little ahead of the consumer.

    `stop` is set once the consumer has gone, and work that sees it may give up by raising.
    """
    torch_threads, stop = torch.get_num_threads(), Event()
    pool = ThreadPoolExecutor(threads, "featcache", _use_one_core)
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(work, task, stop))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)  # the workers' setting is also the default for future threads


def until(stop: Event, steps: Iterable[Task]) -> Iterator[Task]:
    """Yield the `steps` of a worker, and cancel its work as soon as `stop` is set."""
    for step in steps:
        if stop.is_set():
            raise CancelledError
        yield step


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first use of torch resets its count, so get that over with
    torch.set_num_threads(1)


def batched(items: Iterable[Task], size: int) -> Iterator[list[Task]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
