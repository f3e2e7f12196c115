"""Timing a Python process. Needs a POSIX system, for its peak memory.

A child's peak is never reported below its parent's, so a caller should import nothing large.
"""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_CALL = """
import sys, time
sys.path.append({here!r})
import {modules}
started = time.perf_counter()
result = {expression}
seconds = time.perf_counter() - started
print("\\n", seconds, result if type(result) is float else seconds)
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


class Call(NamedTuple):
    seconds: float
    """Of the call alone."""
    process_seconds: float
    megabytes: float


def python(*arguments: object, folder: Path | None = None) -> Run:
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)}\n{printed}")
    return Run(time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), printed)


def call(expression: str, modules: Sequence[str], folder: Path | None = None) -> Call:
    """Evaluate `expression` in a new process that has imported `modules`, as a notebook would have.

    If it gives a float, those seconds count in place of its own: it has worked out a limit, or scaled a sample up.
    """
    script = _CALL.format(here=str(Path(__file__).resolve().parent), modules=", ".join(modules), expression=expression)
    run = python("-c", script, folder=folder)
    spent, counted = map(float, run.printed.rpartition("\n ")[2].split()[:2])
    return Call(counted, run.seconds - spent + counted, run.megabytes)
