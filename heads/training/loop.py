"""The training loop: one stage of one head, on rows held on the device. Fine-tuning gives it live features."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from featcache.accel.capabilities import has_fast_bf16

from ..base import Stage, TrainedHead
from ..batch import Batch, Data
from ..config import TrainingConfig
from ..losses.criterion import Criterion
from ..runs.record import Point
from .augmentation import Augmenter
from .optimizer import Adam, rate
from .stage_store import Choice
from .validation import SCORING_ROWS, Diverged, finite, validate, validation_score

CURVE_POINTS = 6
SHRINKAGES = (0.1, 0.3, 1.0)
FROZEN_ROWS = 8192
"""A small training set passes through frozen stages several times, with fresh noise, to make about this many rows."""


def batch_size(config: TrainingConfig, rows: int) -> int:
    return config.batch_size or (128 if rows < 4000 else 256 if rows < 32_000 else 512)


def epochs(config: TrainingConfig, rows: int, effort: float = 1.0) -> int:
    """Automatic epochs fall with the square root of the rows: 32 for 1,000 rows, 10 for 10,000, and never under 2."""
    return config.epochs or max(2, round(effort * min(100, 1000 / math.sqrt(rows))))


def mixed_precision(config: TrainingConfig, device: torch.device) -> bool:
    return config.precision == "auto" and has_fast_bf16(device)


class StageTrainer:
    """Trains one stage. It draws its random numbers from torch's global generator, which the caller seeds."""

    Optimizer: Any = Adam

    def __init__(
        self,
        head: TrainedHead,
        stage: Stage,
        data: Data,
        config: TrainingConfig | None = None,
        choice: Choice = Choice(),
    ) -> None:
        """`choice` is followed if `data` has no validation rows. Otherwise the trainer makes its own."""
        assert data.train.labels is not None
        self.head, self.stage, self.data = head, stage, data
        self.config: TrainingConfig = config or head.config
        self.device = data.train.device
        self.batch_size = batch_size(self.config, len(data.train))
        self.epochs = epochs(self.config, len(data.train), stage.effort)
        self.criterion = Criterion(self.config, data.problem, data.train.labels)
        self.modules = nn.ModuleList(stage.modules)
        trainable = [p for p in self.modules.parameters() if p.requires_grad]
        self.optimizer = self.Optimizer(trainable, self.config, stage.rates)
        most_rows = max(min(self.batch_size, len(data.train)), SCORING_ROWS)
        self.augment = Augmenter(self.config, data.problem, most_rows, self.device)
        self.autocast = torch.autocast("cpu", enabled=False)
        if mixed_precision(self.config, self.device):
            self.autocast = torch.autocast(self.device.type, torch.bfloat16)
        self.choosing = self.config.keep == "best" and stage.logits is not None and data.val is not None
        self.choice = choice if data.val is None else Choice()
        self.curve: list[Point] = []
        self.best: dict[str, Tensor] | None = None

    @property
    def epochs_done(self) -> int:
        return self.curve[-1].epoch if self.curve else 0

    @property
    def last_epoch(self) -> int:
        """The epoch at which training stops. After `run`, it is the epoch whose weights were kept."""
        return round(self.choice.progress * self.epochs)

    def run(self) -> list[Point]:
        """Train the stage's modules in place, from the end of `curve` on, and return the curve."""
        self.head.eval()
        self._take = self._fresh_batch if self.stage.frozen is None else self._frozen_batches()
        if self.choosing and not self.curve:
            self._reached(Point(self.stage.name, 0, None, self._validate()))
        for epoch in range(self.epochs_done + 1, self.last_epoch + 1):
            loss = self._epoch(epoch)
            measured = self.choosing or (self.epochs - epoch) % math.ceil(self.epochs / CURVE_POINTS) == 0
            self._reached(Point(self.stage.name, epoch, loss, self._validate() if measured else None))
        del self._take  # it refers to the trainer, which only the garbage collector could then free
        if self.best is not None:
            self.modules.load_state_dict(self.best)
            kept = max(reversed(self.curve), key=lambda point: point.val or 0)
            self.choice = replace(self.choice, progress=kept.epoch / self.epochs)
        if self.stage.correction is not None:
            self._shrink(self.stage.correction)
        self.head.eval()
        return self.curve

    def _reached(self, point: Point) -> None:
        if self.choosing and all((point.val or 0) >= (earlier.val or 0) for earlier in self.curve):
            self.best = self._snapshot()
        self.curve.append(point)

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.modules.state_dict().items()}

    def _shrink(self, layer: nn.Module) -> None:
        learned = {name: value.clone() for name, value in layer.state_dict().items()}

        def score(factor: float) -> float:
            layer.load_state_dict({name: factor * value for name, value in learned.items()})
            return self._validate() or 0

        if self.data.val is not None:
            self.choice = replace(self.choice, shrinkage=max(SHRINKAGES, key=score))
        reached = score(self.choice.shrinkage)
        if self.data.val is not None:
            self.curve[-1] = replace(self.curve[-1], val=reached)

    def _epoch(self, epoch: int) -> float:
        order = self._order(epoch)
        steps = order.tensor_split(math.ceil(len(order) / self.batch_size))  # even sizes: no small, noisy last batch
        total = torch.zeros((), device=self.device)
        self.modules.train()
        with closing(self._backward_passes(steps, epoch)) as losses:
            for step in range(len(steps)):
                self.criterion.loss.progress = (epoch - 1 + (step + 0.5) / len(steps)) / self.epochs
                total += next(losses)
                self.optimizer.step(self.config.lr * rate(self.config, self.criterion.loss.progress))
        if not total.isfinite():
            raise Diverged(f"its loss is not finite in epoch {epoch} of stage {self.stage.name!r}")
        return float(total) / len(steps)

    def _order(self, epoch: int) -> Tensor:
        rows, sampling = len(self.data.train), self.criterion.sampling
        return torch.randperm(rows, device=self.device) if sampling is None else sampling.multinomial(rows, True)

    def _backward_passes(self, steps: Sequence[Tensor], epoch: int) -> Generator[Tensor, None, None]:
        """For the rows of each step, leave their gradients on the weights and yield their loss."""
        for index in steps:
            batch = self._take(index, epoch)
            with self.autocast:
                loss = self.stage.loss(batch, self.criterion)
            loss.backward(inputs=self.optimizer.parameters)
            yield loss.detach()

    def _fresh_batch(self, index: Tensor, epoch: int) -> Batch:
        batch = self.data.train.take(index, augment=self.config.views, as_stored=self.head.as_stored)
        return self.augment(self.head.standardise(batch))

    @torch.no_grad()
    def _frozen_batches(self) -> Callable[[Tensor, int], Batch]:
        """Run the earlier stages ahead of time, and return a function that only looks their results up."""
        assert self.stage.frozen is not None
        train = self.data.train
        varies = self.augment.active or train.views is not None
        copies = min(self.epochs, max(1, FROZEN_ROWS // len(train))) if varies else 1
        table: dict[str, Tensor] = {}
        for slots in torch.randperm(copies * len(train), device=self.device).split(SCORING_ROWS):
            batch = self._fresh_batch(slots % len(train), 0)
            with self.autocast:
                results = {**self.stage.frozen(batch), "labels": batch.labels}
            for name, result in results.items():
                if name not in table:
                    table[name] = result.new_empty(copies * len(train), *result.shape[1:])
                table[name].index_copy_(0, slots, result)

        def take(index: Tensor, epoch: int) -> Batch:
            slots = index + epoch % copies * len(train)
            extra = {name: column.index_select(0, slots) for name, column in table.items()}
            return Batch(torch.empty(0), extra.pop("labels"), extra=extra)

        return take

    @torch.no_grad()
    def _validate(self) -> float | None:
        if self.stage.logits is None or self.data.val is None:
            return None
        self.head.eval()
        if self.data.problem.task.ranks:
            return validation_score(self.head, self.data.val)
        with self.autocast:
            logits = finite(self._validation_logits())
        return validate(self.data.problem, self.data.val, logits)[0]

    def _validation_logits(self) -> Iterator[Tensor]:
        assert self.stage.logits is not None
        assert self.data.val is not None
        batches = map(self.head.standardise, self.data.val.blind().batches(SCORING_ROWS, as_stored=self.head.as_stored))
        if self.stage.frozen is None:
            return map(self.stage.logits, batches)
        if not hasattr(self, "_frozen_val"):
            self._frozen_val = [Batch(torch.empty(0), extra=self.stage.frozen(batch)) for batch in batches]
        return map(self.stage.logits, self._frozen_val)
