"""The training loop: one stage of one head, on rows held on the device."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from featcache.devices import has_fast_bf16
from featcache.heads.augmenting import Augmenter
from featcache.heads.config import TrainingConfig
from featcache.heads.data import Batch, Data, Problem, Rows
from featcache.heads.head import Head, Stage, TrainedHead
from featcache.heads.losses import Criterion
from featcache.heads.metrics import Outcome, choose_threshold
from featcache.heads.optimizer import Adam, rate
from featcache.heads.runs.record import Point

SCORING_ROWS = 512
CURVE_POINTS = 6
FROZEN_ROWS = 8192
"""A small training set passes through frozen stages several times, with fresh noise, to make about this many rows."""


class Diverged(Exception):
    """The loss or the scores stopped being finite."""


def batch_size(config: TrainingConfig, rows: int) -> int:
    return config.batch_size or (128 if rows < 4000 else 256 if rows < 32_000 else 512)


def epochs(config: TrainingConfig, rows: int, effort: float = 1.0) -> int:
    """Automatic epochs fall with the root of the rows: 32 at a thousand rows, 10 at ten thousand, and never under 2."""
    return config.epochs or max(2, round(effort * min(100, 1000 / math.sqrt(rows))))


def mixed_precision(config: TrainingConfig, device: torch.device) -> bool:
    return config.precision == "auto" and has_fast_bf16(device)


@torch.no_grad()
def score_rows(head: Head, rows: Rows) -> np.ndarray:
    """[rows, classes] logits. The head is given no labels and no words."""
    head.eval()
    return _finite(head.scores(batch) for batch in rows.blind().batches(SCORING_ROWS))


def validate(problem: Problem, rows: Rows, logits: np.ndarray) -> tuple[float, float]:
    """The problem's metric on labelled rows, and the threshold chosen on them."""
    assert rows.labels is not None
    truth = rows.labels.cpu().numpy()
    threshold = choose_threshold(problem.task, problem.metric, truth, logits)
    score = Outcome.of(problem.task, truth, logits - threshold).score(problem.task, problem.metric)[0]
    return float(np.nan_to_num(score)), threshold


def _finite(parts: Iterable[Tensor]) -> np.ndarray:
    logits = torch.cat(list(parts)).float().cpu().numpy()
    if not np.isfinite(logits).all():
        raise Diverged("its scores are not finite")
    return logits


class StageTrainer:
    """Draws its random numbers from torch's global generator, which the caller seeds."""

    def __init__(self, head: TrainedHead, stage: Stage, data: Data) -> None:
        assert data.train.labels is not None
        self.head, self.stage, self.data = head, stage, data
        self.config: TrainingConfig = head.config
        self.device = data.train.device
        self.batch_size = batch_size(self.config, len(data.train))
        self.epochs = epochs(self.config, len(data.train), stage.effort)
        self.criterion = Criterion(self.config, data.problem, data.train.labels)
        self.modules = nn.ModuleList(stage.modules)
        self.optimizer = Adam((p for p in self.modules.parameters() if p.requires_grad), self.config, stage.rates)
        self.augment = Augmenter(self.config, data.problem, max(self.batch_size, SCORING_ROWS), self.device)
        self.autocast = torch.autocast("cpu", enabled=False)
        if mixed_precision(self.config, self.device):
            self.autocast = torch.autocast(self.device.type, torch.bfloat16)

    def run(self) -> list[Point]:
        """Train the stage's modules in place, and return the curve."""
        self.head.eval()
        take = self._fresh_batch if self.stage.frozen is None else self._frozen_batches()
        choosing = self.config.keep == "best" and self.stage.logits is not None
        curve = [Point(self.stage.name, 0, None, self._validate())] if choosing else []
        best_val, best = (curve[0].val, self._snapshot()) if choosing else (None, None)
        for epoch in range(1, self.epochs + 1):
            loss = self._epoch(epoch, take)
            measured = choosing or (self.epochs - epoch) % math.ceil(self.epochs / CURVE_POINTS) == 0
            val = self._validate() if measured else None
            curve.append(Point(self.stage.name, epoch, loss, val))
            if best_val is not None and val is not None and val >= best_val:
                best_val, best = val, self._snapshot()
        if best is not None:
            self.modules.load_state_dict(best)
        self.head.eval()
        return curve

    def _epoch(self, epoch: int, take: Callable[[Tensor, int], Batch]) -> float:
        rows, sampling = len(self.data.train), self.criterion.sampling
        order = torch.randperm(rows, device=self.device) if sampling is None else sampling.multinomial(rows, True)
        steps = order.tensor_split(math.ceil(rows / self.batch_size))  # even sizes: no small, noisy last batch
        total = torch.zeros((), device=self.device)
        self.modules.train()
        for step, index in enumerate(steps):
            self.criterion.progress = (epoch - 1 + (step + 0.5) / len(steps)) / self.epochs
            batch = take(index, epoch)
            with self.autocast:
                loss = self.stage.loss(batch, self.criterion)
            loss.backward(inputs=self.optimizer.parameters)
            self.optimizer.step(self.config.lr * rate(self.config, self.criterion.progress))
            total += loss.detach()
        if not total.isfinite():
            raise Diverged(f"its loss is not finite in epoch {epoch} of stage {self.stage.name!r}")
        return float(total) / len(steps)

    def _fresh_batch(self, index: Tensor, epoch: int) -> Batch:
        return self.augment(self.head.standardise(self.data.train.take(index, augment=self.config.views)))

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
        if self.stage.logits is None:
            return None
        self.head.eval()
        with self.autocast:
            logits = _finite(map(self.stage.logits, self._validation_batches()))
        return validate(self.data.problem, self.data.val, logits)[0]

    def _validation_batches(self) -> Iterator[Batch]:
        batches = map(self.head.standardise, self.data.val.blind().batches(SCORING_ROWS))
        if self.stage.frozen is None:
            return batches
        if not hasattr(self, "_frozen_val"):
            self._frozen_val = [Batch(torch.empty(0), extra=self.stage.frozen(batch)) for batch in batches]
        return iter(self._frozen_val)

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.modules.state_dict().items()}
