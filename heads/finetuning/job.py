"""The steps of a fine-tuning: the frozen head, the stage with live encoders, and the stages after it."""

import copy
import gc
import time
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from featcache.errors import FeatcacheError
from featcache.progress import Progress

from ..base import TrainedHead
from ..batch import Data, Rows
from ..data.inputs import read_rows
from ..data.study import Study
from ..digest import digest
from ..inference.model import Model
from ..losses import find_loss
from ..runs.record import Tuning
from ..sweep.variants import Variant
from ..training.fitting import Choices, Fit, fit_head, our_source, seeded, start_stage, train_stage, unfitted
from ..training.loop import mixed_precision
from ..training.stage_store import Choice, StageStore
from .checkpoint import Checkpoint
from .image_loader import ImageLoader
from .live import LiveEncoders
from .settings import TuningConfig
from .start import carried_over
from .trainer import Live, LiveTrainer
from .tuned_encoders import Sources, live_encoders
from .tuned_features import Saved


@dataclass
class Job:
    """One pass of fine-tuning, on one fold of a study.

    The final pass has no validation rows if an earlier one held some out. It then follows that pass's `choices`.
    """

    study: Study
    fold: int
    variant: Variant
    tuning: TuningConfig
    sources: Sources
    root: Path
    progress: Progress
    is_final: bool
    """Whether the run keeps this pass's encoders, which then encode the test rows too."""
    validates: bool = True
    """Whether the head is scored on the fold's validation rows while it trains."""

    def __post_init__(self) -> None:
        study, fold, variant = self.study, self.fold, self.variant
        data, key = study.data(variant.head.kind, variant.config, variant.backbones, fold, self.tuning.seed)
        self.data, self.key = data if self.validates else replace(data, val=None), key + str(variant.head.source)
        reusable = variant.head.source is not None
        self.store = StageStore.beside(study.cache.path, self.progress) if reusable else StageStore(None)
        self.checkpoint, self._origin, self.started = Checkpoint(None), "fresh", 0.0
        self.frozen: Fit | None = None
        """The head as fitted on the cache. While it is None, training starts from the stage's initial weights."""
        for record in study.encoders(variant.head.kind, variant.config, variant.backbones):
            self.sources.of(record)  # an encoder that is not at hand should show before any training
        self.training, self.validation = study.parts(fold)
        self.frame = study.as_given(pd.concat([self.training, self.validation, *[study.test] * self.is_final]))

    def fit_frozen(self, start: Model | None, choices: Choices) -> Fit:
        """Take the head of `start` if it learned from these very rows, and otherwise fit one on the cache."""
        fit = carried_over(start, self.variant, self.data, self.progress) if start and self.is_final else None
        self._origin = digest(fit.head.state_dict()) if fit else "fitted"
        kind, config = self.variant.head.kind, self.variant.config
        self.frozen = fit or fit_head(kind, config, self.data, self.tuning.seed, self.store, self.key, choices)
        return self.frozen

    def train(self, choices: Choices) -> tuple[Fit, LiveEncoders]:
        """Train the head's first stage together with the encoders. Every rank calls this, inside `joined`."""
        self.started, study, tuning, frozen = time.perf_counter(), self.study, self.tuning, self.frozen
        head = self._unfitted(self.variant.config) if frozen is None else copy.deepcopy(frozen.head)
        assert isinstance(head, TrainedHead)
        if head.stages()[0].frozen is not None:
            raise FeatcacheError(f"The first stage of {self.variant.head.name} is `frozen`; fine-tune another head.")
        if frozen is None:
            with seeded(study.device, tuning.seed, "start stage"):
                start_stage(head.stages()[0], self.data)
        name = head.stages()[0].name
        choice = choices.get(name, Choice())
        reading = self.root, tuning.precision == "fp32", tuning.least_area
        train, val = (ImageLoader(study.cache, frame, *reading) for frame in (self.training, self.validation))
        encoders = live_encoders(head, self.sources, train, tuning, self.progress)
        # The key leaves out the machine, the ranks and `accumulate`, so that a restart may change them.
        settings = self.variant.config.model_dump(), tuning.model_dump(exclude={"accumulate"})
        code = our_source(), type(head).__name__, find_loss(head.config.loss).source
        key = digest(self.key, code, settings, self._origin, astuple(choice), self.validates)
        self.checkpoint = Checkpoint(self.store.folder and self.store.folder / f"checkpoint-{key}", self.progress)
        live = Live(encoders, train, val, len(set(study.cache.image_keys[self.frame.index])))
        trainer = LiveTrainer(head, self.data, live, self.checkpoint, self.progress, choice)
        count = sum(parameter.numel() for parameter in trainer.optimizer.parameters)
        ranks = f", shared by {trainer.share.ranks} ranks" if trainer.share.ranks > 1 else ""
        what = "adapters in" if tuning.unfreeze == "adapters" else f"{self.variant.head.name} on"
        rows = trainer.epoch_rows
        capped = f" (at most {rows.cap:,} of a class)" if rows.count < len(self.training) else ""
        self.progress.note(
            f"Fine-tuning {what} {' and '.join(self.variant.backbones)}: {count:,} weights, for {trainer.last_epoch} "
            f"epochs of {rows.count:,} rows{capped} in batches of {tuning.batch_size}{ranks}."
        )
        curve = trainer.run()
        precision = "bf16" if mixed_precision(trainer.config, study.device) else "fp32"
        values = {"batch_size": trainer.batch_size, "epochs": {name: trainer.last_epoch}, "precision": precision}
        values |= {"threads": torch.get_num_threads(), "views": 0}
        return Fit(head, None, curve, 0, {name: trainer.choice}, values), encoders

    def encode(self, encoders: LiveEncoders, run: Path) -> tuple[Study, Tuning]:
        """Save the encoders in `run`. Return the study with their features, and their description for its record."""
        cache, kept = self.study.cache, self.checkpoint.folder
        saved = Saved.of(encoders, cache, run, set(cache.image_keys[self.training.index]))
        folder = kept / "features" if kept and kept.is_dir() else None
        tuned = saved.encoded(self.study, self.frame, self.root, folder, self.progress)
        gc.collect()  # a model in a cycle keeps its file mapped, and Windows could then not rename or delete `run`
        return tuned, saved.described(tuned.cache)

    def finish(self, first: Fit, tuned: Study, choices: Choices) -> Fit:
        """Train any later stages on the `tuned` features."""
        problem, mixer = first.head.problem, first.head.layer_mixer

        def read(frame: pd.DataFrame, old: Rows) -> Rows:
            rows = read_rows(tuned.cache, frame, problem.backbones, problem.sizes, tuned.device)
            return replace(mixer.mixed_rows(rows) if mixer else rows, labels=old.labels, words=old.words)

        train, val = read(self.training, self.data.train), self.data.val and read(self.validation, self.data.val)
        return self._later_stages(first, replace(self.data, train=train, val=val), choices)

    def _later_stages(self, tuned: Fit, data: Data, choices: Choices) -> Fit:
        """Train the later stages from scratch, since what they learned on the cache was for the untuned features."""
        assert isinstance(tuned.head, TrainedHead)
        head = self._unfitted(tuned.head.config.model_copy(update={"keep": self.tuning.keep}))
        first, *later = head.stages()
        nn.ModuleList(first.modules).load_state_dict(nn.ModuleList(tuned.head.stages()[0].modules).state_dict())
        curve, made = list(tuned.curve), dict(tuned.choices)
        for stage in later:
            finished = train_stage(head, stage, data, self.tuning.seed, choices.get(stage.name, Choice()))
            curve, made[stage.name] = curve + finished.curve, finished.choice
        seconds = time.perf_counter() - self.started
        return Fit(head, data.val, curve, seconds, made, tuned.resolved, head.also_uses(data))

    def _unfitted(self, config: Any) -> TrainedHead:
        head = unfitted(self.variant.head.kind, config, self.data, self.tuning.seed)
        assert isinstance(head, TrainedHead)
        return head
