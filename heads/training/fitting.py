"""Fitting a whole head, stage by stage, without training any stage twice.

A stage's key covers the data, the settings that it depends on, the seed, the weights that it starts from, the key
of the stage before it, the source code and the arithmetic (torch version, device, threads). Its random numbers come
from the seed and its name alone, so they depend on no other variant in a sweep, and all variants get the same draws.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import median_high
from typing import Any

import torch
from torch import nn

from featcache import devices, tasks
from featcache.accel import capabilities, matmul, probe
from featcache.data.groups import linking
from featcache.kinds import middle_layers
from featcache.torch_lock import TORCH_STATE

from ..base import ClosedFormHead, Head, Stage, TrainedHead
from ..batch import Data, Rows
from ..config import Config
from ..digest import digest
from ..losses import find_loss, idle_settings
from ..runs.record import Point
from .augmentation import strength
from .calibration import calibrated
from .forking import SMALL_ROWS, SMALL_STEP, one_thread
from .loop import StageTrainer, batch_size, epochs, mixed_precision
from .stage_store import Choice, Finished, StageStore

Choices = Mapping[str, Choice]
"""What was chosen on validation rows, by the name of the stage."""
CALIBRATION = "calibration"
NOT_TRAINING = ("explaining", "exporting", "finetuning", "inference", "reports", "runs", "sweep")
"""The folders of this package that hold no code which a stage runs."""


@dataclass(frozen=True)
class Fit:
    head: Head
    val: Rows | None
    curve: list[Point]
    seconds: float
    choices: Choices = field(default_factory=dict)
    resolved: Mapping[str, Any] = field(default_factory=dict)
    """The values that were chosen automatically from the data and the machine, such as the batch size."""
    uses: tuple[str, ...] = ()


def fit_head(
    kind: type[Head],
    config: Config,
    data: Data,
    seed: int,
    store: StageStore | None = None,
    key: str = "",
    choices: Choices | None = None,
    lean: bool = False,
) -> Fit:
    """Fit a head on `data`. With a `store`, `key` must cover the data, and the source of a head that is not ours.

    If `data` has no validation rows, the fit follows `choices`, which come from earlier fits that had some.
    If `lean`, each small stage trains on one thread, and so gives the same weights here as in a forked process.
    """
    started, store, device = time.perf_counter(), store or StageStore(None), data.train.device
    head, curve, made = unfitted(kind, config, data, seed), list[Point](), dict[str, Choice]()
    key = digest(key, kind.__qualname__, our_source())
    if isinstance(head, ClosedFormHead):
        _solve(head, data, store, digest(key, _arithmetic(device)))
        if data.tuned and head.borrows and not data.problem.task.ranks:
            made[CALIBRATION] = calibrated(head, data.val) if data.val else (choices or {}).get(CALIBRATION, Choice())
            head.rescale(made[CALIBRATION].scale, made[CALIBRATION].shift)
    elif isinstance(head, TrainedHead):
        curve, made = _train(head, data, seed, store, key, choices or {}, lean)
    seconds = time.perf_counter() - started
    alone = lean and isinstance(head, TrainedHead) and all(is_small(head, stage) for stage in head.stages())
    values = resolved(head, data, made) | ({"threads": 1} if alone else {})
    return Fit(head.eval(), data.val, curve, seconds, made, values, head.also_uses(data))


def agreed(folds: Sequence[Choices]) -> Choices:
    """Each stage's median choice over the folds."""
    return {
        stage: Choice(*map(median_high, zip(*(astuple(fold[stage]) for fold in folds), strict=True)))
        for stage in (folds[0] if folds else ())
    }


def resolved(head: Head, data: Data, choices: Choices) -> dict[str, Any]:
    rows, views = len(data.train), data.train.views
    values = {
        "precision": "fp32",
        "threads": torch.get_num_threads(),
        "views": views.shape[1] if views is not None and "views" in head.also_uses(data) else 0,
    }
    if isinstance(head, TrainedHead):
        planned = {stage.name: epochs(head.config, rows, stage.effort) for stage in head.stages()}
        values["batch_size"] = batch_size(head.config, rows)
        values["augmentation"] = strength(head.problem)
        values["epochs"] = {name: round(n * choices.get(name, Choice()).progress) for name, n in planned.items()}
        values["precision"] = "bf16" if mixed_precision(head.config, data.train.device) else "fp32"
    return values


@torch.no_grad()
def _solve(head: ClosedFormHead, data: Data, store: StageStore, key: str) -> None:
    with seeded(data.train.device, 0, "fit"):
        finished = store.get(digest(key, head.config.model_dump(mode="json")), lambda: Finished(head.fit(data), []))
    head.fitted = {name: value.to(data.train.device) for name, value in finished.weights.items()}


def _train(
    head: TrainedHead, data: Data, seed: int, store: StageStore, key: str, choices: Choices, lean: bool
) -> tuple[list[Point], dict[str, Choice]]:
    key = digest(key, seed, mixed_precision(head.config, data.train.device), find_loss(head.config.loss).source)
    curve, made = [], {}
    ours = type(head).__module__.startswith("featcache.")
    idle = idle_settings(head.config, data.problem.task) if ours else {}  # a user's head may read any setting
    for stage in head.stages():
        modules, choice = nn.ModuleList(stage.modules), choices.get(stage.name, Choice())
        settings = head.config.model_dump(mode="json", exclude={*stage.ignores, *idle})
        with one_thread() if lean and is_small(head, stage) else nullcontext():
            key = digest(
                key, stage.name, settings, astuple(choice), modules.state_dict(), _arithmetic(data.train.device)
            )
            finished = store.get(key, partial(train_stage, head, stage, data, seed, choice))
        modules.load_state_dict(finished.weights)
        curve += finished.curve
        made[stage.name] = finished.choice
    return curve, made


def is_small(head: TrainedHead, stage: Stage) -> bool:
    """Whether the stage's steps are too short to gain much from several threads."""
    weights = sum(parameter.numel() for parameter in nn.ModuleList(stage.modules).parameters())
    return weights * batch_size(head.config, head.problem.rows) <= SMALL_STEP


def unfitted(kind: type[Head], config: Config, data: Data, seed: int) -> Head:
    with seeded(data.train.device, seed, "start"):
        head = kind(config, data.problem).to(data.train.device)
    if head.layer_mixer:
        head.layer_mixer.load_state_dict(data.mixer)
    if isinstance(head, TrainedHead):
        with one_thread() if len(data.train) <= SMALL_ROWS else nullcontext():  # as a forked process would sum
            head.mean, head.scale = (values.clone() for values in data.spread)
    return head


@torch.no_grad()
def start_stage(stage: Stage, data: Data) -> None:
    for start in stage.starts:
        start(data)


def train_stage(head: TrainedHead, stage: Stage, data: Data, seed: int, choice: Choice = Choice()) -> Finished:
    with seeded(data.train.device, seed, stage.name), torch.enable_grad():
        start_stage(stage, data)
        trainer = StageTrainer(head, stage, data, choice=choice)
        curve = trainer.run()
    return Finished(trainer.modules.state_dict(), curve, trainer.choice)


@contextmanager
def seeded(device: torch.device, seed: int, name: str) -> Iterator[None]:
    """Seed torch's generators for the CPU and for `device`, and restore their states afterwards."""
    number = int(digest(seed, name)[:15], 16)
    with TORCH_STATE, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(number)
        if device.type == "cuda":
            with torch.cuda.device(device):  # only the current GPU is seeded
                torch.cuda.manual_seed(number)
        elif device.type != "cpu":
            torch.get_device_module(device).manual_seed(number)
        yield


def _arithmetic(device: torch.device) -> tuple[object, ...]:
    if device.type == "cuda":
        return torch.__version__, torch.cuda.get_device_name(device)
    return torch.__version__, device.type, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()


def training_files() -> list[Path]:
    """All the code that a stage may run."""
    home = Path(__file__).parents[1]
    ours = [file for file in sorted(home.rglob("*.py")) if file.relative_to(home).parts[0] not in NOT_TRAINING]
    ours += sorted(Path(tasks.__file__).parent.glob("*.py"))
    return ours + [
        Path(str(module.__file__)) for module in (devices, capabilities, matmul, probe, linking, middle_layers)
    ]


@cache
def our_source() -> str:
    return digest([file.read_bytes() for file in training_files()])
