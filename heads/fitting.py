"""Fitting a whole head, stage by stage, without training any stage twice.

A stage's key covers the data, the settings that it depends on, the seed, the weights that it starts from, the key
of the stage before it, the source code and the arithmetic (torch version, device, threads). Its random numbers come
from the seed and its name alone, so they depend on no neighbour in a sweep, and variants are compared on equal draws.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from featcache.heads.config import Config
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
    started, device = time.perf_counter(), data.train.device
    store = store or StageStore(None)
    with _seeded(device, seed, "start"):
        head = kind(config, data.problem).to(device)
    key = digest(key, kind.__qualname__, _our_source(), _arithmetic(device))
    curve: list[Point] = []
    if isinstance(head, ClosedFormHead):
        with _seeded(device, 0, "fit"), torch.no_grad():
            finished = store.get(digest(key, config.model_dump()), lambda: Finished(head.fit(data), []))
        head.fitted = {name: value.to(device) for name, value in finished.weights.items()}
    elif isinstance(head, TrainedHead):
        head.mean, head.scale = (values.clone() for values in data.spread)
        key = digest(key, seed, mixed_precision(head.config, device))
        for stage in head.stages():
            modules = nn.ModuleList(stage.modules)
            key = digest(key, stage.name, config.model_dump(exclude=set(stage.ignores)), modules.state_dict())
            finished = store.get(key, partial(_train, head, stage, data, seed))
            modules.load_state_dict(finished.weights)
            curve += finished.curve
    return Fit(head.eval(), data.val, curve, time.perf_counter() - started)


def _train(head: TrainedHead, stage: Stage, data: Data, seed: int) -> Finished:
    with _seeded(data.train.device, seed, stage.name), torch.enable_grad():
        with torch.no_grad():
            for start in stage.starts:
                start(data)
        trainer = StageTrainer(head, stage, data)
        curve = trainer.run()
    return Finished(trainer.modules.state_dict(), curve)


@contextmanager
def _seeded(device: torch.device, seed: int, name: str) -> Iterator[None]:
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
def _our_source() -> str:
    return digest([file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))])
