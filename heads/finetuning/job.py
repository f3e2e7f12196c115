"""The steps of a fine-tuning: the frozen head, the stage with live encoders, and the stages after it.

The saved encoders go through `extract`, so later stages, the run's table and `predict` all see the same features.
"""

import copy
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
from ..inference.reencoding import cached_table, extract_for, texts_read
from ..losses import find_loss
from ..runs.record import Tuning
from ..sweep.recorder import described_encoder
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
from .tuned_encoders import Sources, live_encoders, save_tuned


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

    def __post_init__(self) -> None:
        study, fold, variant, sources = self.study, self.fold, self.variant, self.sources
        self.data, key = study.data(variant.head.kind, variant.config, variant.backbones, fold, self.tuning.seed)
        self.key = key + str(variant.head.source)
        reusable = variant.head.source is not None
        self.store = StageStore.beside(study.cache.path, self.progress) if reusable else StageStore(None)
        self.checkpoint, self._origin, self._started = Checkpoint(None), "fresh", 0.0
        self.frozen: Fit | None = None
        """The head as fitted on the cache. While it is None, training starts from random weights."""
        problem = self.data.problem
        self.origins = (
            {name: sources.of(study.cache.encoder(name)) for name in problem.backbones},
            {name: sources.of(study.cache.text_encoder(name)) for name in texts_read(problem)},
        )
        self.training, self.validation = study.parts(fold)
        self.is_final = fold == study.final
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
        self._started, study, tuning, frozen = time.perf_counter(), self.study, self.tuning, self.frozen
        head = self._unfitted(self.variant.config) if frozen is None else copy.deepcopy(frozen.head)
        assert isinstance(head, TrainedHead)
        if head.stages()[0].frozen is not None:
            raise FeatcacheError(f"The first stage of {self.variant.head.name} is `frozen`; fine-tune another head.")
        if frozen is None:
            with seeded(study.device, tuning.seed, "start stage"):
                start_stage(head.stages()[0], self.data)
        name = head.stages()[0].name
        choice = choices.get(name, Choice())
        exact = tuning.precision == "fp32"
        train, val = (ImageLoader(study.cache, frame, self.root, exact) for frame in (self.training, self.validation))
        encoders = live_encoders(head, self.sources, train, tuning, self.progress)
        # The key leaves out the machine, the ranks and `accumulate`, so that a restart may change them.
        settings = self.variant.config.model_dump(), tuning.model_dump(exclude={"accumulate"})
        code = our_source(), type(head).__name__, find_loss(head.config.loss).source
        key = digest(self.key, code, settings, self._origin, astuple(choice))
        self.checkpoint = Checkpoint(self.store.folder and self.store.folder / f"checkpoint-{key}", self.progress)
        trainer = LiveTrainer(head, self.data, Live(encoders, train, val), self.checkpoint, self.progress, choice)
        count = sum(parameter.numel() for parameter in trainer.optimizer.parameters)
        ranks = f", shared by {trainer.share.ranks} ranks" if trainer.share.ranks > 1 else ""
        self.progress.note(
            f"Fine-tuning {self.variant.head.name} on {' and '.join(self.variant.backbones)}: {count:,} weights, "
            f"for {trainer.last_epoch} epochs in batches of {tuning.batch_size}{ranks}."
        )
        curve = trainer.run()
        precision = "bf16" if mixed_precision(trainer.config, study.device) else "fp32"
        values = {"batch_size": trainer.batch_size, "epochs": {name: trainer.last_epoch}, "precision": precision}
        values |= {"threads": torch.get_num_threads(), "views": 0}
        return Fit(head, None, curve, 0, {name: trainer.choice}, values), encoders

    def finish(
        self, first: Fit, encoders: LiveEncoders, choices: Choices, run: Path
    ) -> tuple[Fit, Rows | None, Tuning]:
        """Save the encoders in `run`, and train any later stages on their features.

        Also returns the test rows' features.
        """
        study, problem = self.study, first.head.problem
        folders = save_tuned(encoders, run, set(study.cache.image_keys[self.training.index]))
        backbones, texts = (
            origins | {name: str(run / folder) for name, folder in saved.items()}
            for origins, saved in zip(self.origins, folders, strict=True)
        )
        layer = next((study.cache.text_encoder(name).text_layer for name in problem.encoders("tokens")), None)
        table = cached_table(study.cache, self.frame, self.root)
        pixel_range = study.cache.index.manifest.pixel_range
        cache = extract_for(problem, backbones, texts, layer, pixel_range, table, study.device, _Bars(self.progress))
        if cache.image_keys.tolist() != study.cache.image_keys[self.frame.index].tolist():
            raise FeatcacheError(f"Images in {self.root} changed during training; put them back, and run again.")
        ends = len(self.training), len(self.training) + len(self.validation)
        frames = cache.table[: ends[0]], cache.table[ends[0] : ends[1]], cache.table[ends[1] :]
        train, val, test = (
            read_rows(cache, frame, problem.backbones, problem.sizes, study.device) if len(frame) else None
            for frame in frames
        )
        assert train is not None
        if mixer := first.head.layer_mixer:
            train, val = mixer.mixed_rows(train), val and mixer.mixed_rows(val)
        train = replace(train, labels=self.data.train.labels, words=self.data.train.words)
        val = replace(val, labels=self.data.val.labels) if val and self.data.val else None
        fit = self._later_stages(first, replace(self.data, train=train, val=val), choices)
        read = folders[1] | {name: folders[0][name] for name in problem.towers if name in folders[0]}
        described = Tuning(
            self.tuning.model_dump(mode="json"),
            [replace(described_encoder(cache.encoder(name)), source=saved) for name, saved in folders[0].items()],
            [replace(described_encoder(cache.text_encoder(name)), source=saved) for name, saved in read.items()],
        )
        return fit, test, described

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
        seconds = time.perf_counter() - self._started
        return Fit(head, data.val, curve, seconds, made, tuned.resolved, head.also_uses(data))

    def _unfitted(self, config: Any) -> TrainedHead:
        head = unfitted(self.variant.head.kind, config, self.data, self.tuning.seed)
        assert isinstance(head, TrainedHead)
        return head


class _Bars(Progress):
    """Passes on progress bars but drops notes, which would be about an extraction that the user did not ask for."""

    def __init__(self, progress: Progress) -> None:
        self.bar = progress.bar  # type: ignore[method-assign]
