"""Fitting a whole head, stage by stage, without training any stage twice.

A stage's key covers the data, the settings that it depends on, the seed, the weights that it starts from, the key
of the stage before it, the source code and the arithmetic (torch version, device, threads). Its random numbers come
from the seed and its name alone, so they depend on no neighbour in a sweep, and variants are compared on equal draws.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from featcache.heads.config import Config
from featcache.heads.cores import SMALL_ROWS, one_thread
from featcache.heads.data import Data, Rows
from featcache.heads.digest import digest
from featcache.heads.head import ClosedFormHead, Head, Stage, TrainedHead
from featcache.heads.runs.record import Point
from featcache.heads.stage_store import Finished, StageStore
from featcache.heads.training import StageTrainer, mixed_precision


@dataclass(frozen=True)
class Fit:
    head: Head
    val: Rows
    curve: list[Point]
    seconds: float


def fit_head(
    kind: type[Head], config: Config, data: Data, seed: int, store: StageStore | None = None, key: str = ""
) -> Fit:
    """Fit a head on `data`. With a `store`, `key` must cover the data, and the source of a head that is not ours."""
    started, store = time.perf_counter(), store or StageStore(None)
    head, curve = unfitted(kind, config, data, seed), []
    key = digest(key, kind.__qualname__, our_source(), _arithmetic(data.train.device))
    if isinstance(head, ClosedFormHead):
        _solve(head, data, store, key)
    elif isinstance(head, TrainedHead):
        curve = _train(head, data, seed, store, key)
    return Fit(head.eval(), data.val, curve, time.perf_counter() - started)


@torch.no_grad()
def _solve(head: ClosedFormHead, data: Data, store: StageStore, key: str) -> None:
    with seeded(data.train.device, 0, "fit"):
        finished = store.get(digest(key, head.config.model_dump(mode="json")), lambda: Finished(head.fit(data), []))
    head.fitted = {name: value.to(data.train.device) for name, value in finished.weights.items()}


def _train(head: TrainedHead, data: Data, seed: int, store: StageStore, key: str) -> list[Point]:
    key, curve = digest(key, seed, mixed_precision(head.config, data.train.device)), []
    ours = type(head).__module__.startswith("featcache.")
    idle = head.config.idle(data.problem.task) if ours else {}  # a user's head may read any setting
    for stage in head.stages():
        modules = nn.ModuleList(stage.modules)
        settings = head.config.model_dump(mode="json", exclude={*stage.ignores, *idle})
        key = digest(key, stage.name, settings, modules.state_dict())
        finished = store.get(key, partial(train_stage, head, stage, data, seed))
        modules.load_state_dict(finished.weights)
        curve += finished.curve
    return curve


def unfitted(kind: type[Head], config: Config, data: Data, seed: int) -> Head:
    with seeded(data.train.device, seed, "start"):
        head = kind(config, data.problem).to(data.train.device)
    if isinstance(head, TrainedHead):
        with one_thread() if len(data.train) <= SMALL_ROWS else nullcontext():  # as a forked process would sum
            head.mean, head.scale = (values.clone() for values in data.spread)
    return head


@torch.no_grad()
def start_stage(stage: Stage, data: Data) -> None:
    for start in stage.starts:
        start(data)


def train_stage(head: TrainedHead, stage: Stage, data: Data, seed: int) -> Finished:
    with seeded(data.train.device, seed, stage.name), torch.enable_grad():
        start_stage(stage, data)
        trainer = StageTrainer(head, stage, data)
        curve = trainer.run()
    return Finished(trainer.modules.state_dict(), curve)


@contextmanager
def seeded(device: torch.device, seed: int, name: str) -> Iterator[None]:
    """Seed torch's generators, and hand the caller's back afterwards."""
    number = int(digest(seed, name)[:15], 16)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(number)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(number)
        yield


def _arithmetic(device: torch.device) -> tuple[object, ...]:
    if device.type == "cuda":
        return torch.__version__, torch.cuda.get_device_name(device)
    return torch.__version__, device.type, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()


@cache
def our_source() -> str:
    return digest([file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))])
