"""`finetune`: train a head's first stage with its encoders, then finish and score it as any run is.

The saved encoders go through `extract`, so later stages, the run's table and `predict` all see the same features.
"""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from torch import nn

from featcache.errors import FeatcacheError
from featcache.extraction.work import Share
from featcache.heads.data import Data, Rows
from featcache.heads.digest import digest
from featcache.heads.encoding import cached_table, extract_for, texts_read
from featcache.heads.finetuning.checkpoint import Checkpoint
from featcache.heads.finetuning.encoders import Sources, live_encoders, save_tuned
from featcache.heads.finetuning.live import LiveEncoders
from featcache.heads.finetuning.pictures import Pictures, require_pictures
from featcache.heads.finetuning.ranks import joined
from featcache.heads.finetuning.settings import TuningConfig, tuning_config
from featcache.heads.finetuning.start import carried_over, chosen_variant, starting_model
from featcache.heads.finetuning.trainer import Live, LiveTrainer
from featcache.heads.fitting import Fit, fit_head, our_source, seeded, start_stage, train_stage, unfitted
from featcache.heads.head import TrainedHead
from featcache.heads.inputs import read_rows
from featcache.heads.model import Model
from featcache.heads.registry import HeadName
from featcache.heads.runs import Run, open_run
from featcache.heads.runs.record import Encoder, Point, Tuning
from featcache.heads.runs.writing import drafting
from featcache.heads.stage_store import StageStore
from featcache.heads.sweep.plan import listed, make_plan
from featcache.heads.sweep.recording import Recorder, described_encoder
from featcache.heads.sweep.running import open_study, refuse_learned_pictures
from featcache.heads.sweep.study import Study
from featcache.heads.sweep.variants import Variant
from featcache.heads.training import Diverged
from featcache.progress import Progress
from featcache.store import Cache

WISER = "wrn50", {"slices": 320}
INHERITED = ("metric", "bounds", "by", "hold_out")
"""The options of the starting run that say what is learned and how it is scored."""


def finetune(
    cache: str | Path | Cache,
    head: HeadName | None = None,
    *,
    start: str | Path | Run | None = None,
    variant: str | None = None,
    backbones: str | Sequence[str] | None = None,
    text: str | None = None,
    unfreeze: int | str | None = None,
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    table: str | Path | pd.DataFrame | None = None,
    metric: str | None = None,
    root: str | Path | None = None,
    device: str = "auto",
    out: str | Path | None = None,
    progress: Progress = Progress(),
) -> Run | None:
    """Train a head together with its encoders, on the pictures of a cache, and return the run.

    The head comes from the run `start`, or is first fitted on the cache. Several `backbones` are joined. After an
    interruption the same call goes on from its last epoch. Under `torchrun`, ranks but the first return None.
    docs/finetuning.md has the settings.
    """
    settings = dict(settings or {}) | ({} if unfreeze is None else {"unfreeze": unfreeze})
    names = [str(name) for name in listed(backbones or [])]
    if "wiser" in names:
        names, settings = [WISER[0] if name == "wiser" else name for name in names], WISER[1] | settings
    model, options = None, {}
    if start is not None:
        model = starting_model(start if isinstance(start, Run) else open_run(start), variant, head, device, progress)
        if table is None and model.run.record.plan.get("edited_table"):
            raise FeatcacheError(f"The run {model.run.path} learned from an edited table; give that again as --table.")
        options = {key: model.run.record.plan.get(key) for key in INHERITED}
    elif variant is not None:
        raise FeatcacheError(f"The variant {variant!r} needs the run that has it; give that with --from.")
    plan = make_plan(None, options | {"recipe": recipe, "seeds": 1} | ({"metric": metric} if metric else {}))
    study = open_study(cache, table, plan, device, progress)
    sources = Sources(study.cache, names, text)
    frozen = chosen_variant(study, model, head, sources.backbones, settings, plan)
    refuse_learned_pictures(study, frozen.backbones)
    tuning = tuning_config(settings, frozen.head.kind, plan.recipe == "paper", study.task, len(study.training))
    job = _Job(study, frozen, tuning, sources, study.cache.root if root is None else Path(root).absolute(), progress)
    tuned = replace(frozen, name=f"{frozen.head.name}-tuned")
    fresh = plan.recipe == "paper" and model is None  # the papers start from random heads

    if Share.from_environment().rank:
        with _failures_explained():
            job.train(None if fresh else job.fit_frozen(model))
        return None
    recorder = Recorder(study, plan, [tuned] if fresh else [frozen, tuned])
    with drafting(out, f"{study.cache.path.name}-tuned") as draft, _failures_explained():
        first = None if fresh else job.fit_frozen(model)
        if first is not None:
            recorder.add(first, model.variant.kept.seed if model and first.head is model.head else tuning.seed, 0)
            recorder.finish(frozen, draft.folder)
        fit, test, described = job.finish(*job.train(first), draft.folder)
        recorder.add(fit, tuning.seed, 0, test)
        recorder.finish(tuned, draft.folder, described)
        record = recorder.write(draft.folder)
    job.checkpoint.delete()
    progress.note(f"Fine-tuned in {fit.seconds:.1f} s.")
    return Run(draft.path, record)


class _Job:
    def __init__(
        self, study: Study, variant: Variant, tuning: TuningConfig, sources: Sources, root: Path, progress: Progress
    ) -> None:
        self.study, self.variant, self.tuning, self.sources = study, variant, tuning, sources
        self.root, self.progress = root, progress
        self.data, key = study.data(variant.head.kind, variant.config, variant.backbones, 0, tuning.seed)
        self.key = key + str(variant.head.source)
        self.store = StageStore(None) if variant.head.source is None else StageStore.beside(study.cache.path, progress)
        self.checkpoint, self._origin, self._started = Checkpoint(None), "fresh", 0.0
        problem = self.data.problem
        self.origins = (
            {name: sources.of(study.cache.encoder(name)) for name in problem.backbones},
            {name: sources.of(study.cache.text_encoder(name)) for name in texts_read(problem)},
        )
        self.frame = pd.concat([study.training, study.validation, study.test])
        require_pictures(study.cache, self.frame, root, progress)

    def fit_frozen(self, start: Model | None) -> Fit:
        if start is not None and (fit := carried_over(start, self.variant, self.data, self.progress)):
            self._origin = digest(fit.head.state_dict())
            return fit
        self._origin = "fitted"
        return fit_head(self.variant.head.kind, self.variant.config, self.data, self.tuning.seed, self.store, self.key)

    def train(self, frozen: Fit | None) -> tuple[TrainedHead, LiveEncoders, list[Point]]:
        """The first stage, on every rank."""
        self._started, study, tuning = time.perf_counter(), self.study, self.tuning
        head = self._unfitted(self.variant.config) if frozen is None else copy.deepcopy(frozen.head)
        assert isinstance(head, TrainedHead)
        if head.stages()[0].frozen is not None:
            raise FeatcacheError(f"The first stage of {self.variant.head.name} is `frozen`, so no gradient gets past.")
        if frozen is None:
            with seeded(study.device, tuning.seed, "start stage"):
                start_stage(head.stages()[0], self.data)
        exact = tuning.precision == "fp32"
        train, val = (Pictures(study.cache, frame, self.root, exact) for frame in (study.training, study.validation))
        encoders = live_encoders(head, self.sources, train, tuning, self.progress)
        # Nothing of the machine, the ranks or `accumulate` is in the key, so that a restart may change them.
        settings = self.variant.config.model_dump(), tuning.model_dump(exclude={"accumulate"})
        key = digest(self.key, our_source(), type(head).__name__, settings, self._origin)
        self.checkpoint = Checkpoint(self.store.folder and self.store.folder / f"checkpoint-{key}", self.progress)
        with joined(study.device) as share:
            live = Live(encoders, train, val, share)
            trainer = LiveTrainer(head, self.data, live, self.checkpoint, self.progress)
            count = sum(parameter.numel() for parameter in trainer.optimizer.parameters)
            ranks = f", shared by {share.ranks} ranks" if share.ranks > 1 else ""
            self.progress.note(
                f"Fine-tuning {self.variant.head.name} on {' and '.join(self.variant.backbones)}: {count:,} weights, "
                f"for {tuning.epochs} epochs in batches of {tuning.batch_size}{ranks}."
            )
            return head, encoders, trainer.run()

    def finish(
        self, head: TrainedHead, encoders: LiveEncoders, curve: list[Point], run: Path
    ) -> tuple[Fit, Rows | None, Tuning]:
        """Save the encoders, and train any later stages on their features. The rows are those of the test."""
        study, problem = self.study, head.problem
        folders = save_tuned(encoders, run, set(study.cache.pictures[study.training.index]))
        backbones, texts = (
            origins | {name: str(run / folder) for name, folder in saved.items()}
            for origins, saved in zip(self.origins, folders, strict=True)
        )
        layer = next((study.cache.text_encoder(name).text_layer for name in problem.encoders("tokens")), None)
        table = cached_table(study.cache, self.frame, self.root)
        with TemporaryDirectory(prefix="featcache-", ignore_cleanup_errors=True) as folder:
            cache = extract_for(
                problem, backbones, texts, layer, table, Path(folder), study.device, _Bars(self.progress)
            )
            if cache.pictures.tolist() != study.cache.pictures[self.frame.index].tolist():
                raise FeatcacheError(f"Pictures in {self.root} changed during training; put them back, and run again.")
            ends = len(study.training), len(study.training) + len(study.validation)
            frames = cache.table[: ends[0]], cache.table[ends[0] : ends[1]], cache.table[ends[1] :]
            train, val, test = (
                read_rows(cache, frame, problem.backbones, problem.sizes, study.device) if len(frame) else None
                for frame in frames
            )
        assert train is not None
        assert val is not None
        train = replace(train, labels=self.data.train.labels, words=self.data.train.words)
        data = replace(self.data, train=train, val=replace(val, labels=self.data.val.labels))
        head, later = self._later_stages(head, data)
        fit = Fit(head, data.val, curve + later, time.perf_counter() - self._started)

        def within_run(encoder: Encoder, saved: Mapping[str, str]) -> Encoder:
            return replace(encoder, source=saved[encoder.name])

        read = folders[1] | {name: folders[0][name] for name in problem.towers if name in folders[0]}
        described = Tuning(
            self.tuning.model_dump(mode="json"),
            [within_run(described_encoder(cache.encoder(name)), folders[0]) for name in folders[0]],
            [within_run(described_encoder(cache.text_encoder(name)), read) for name in read],
        )
        return fit, test, described

    def _later_stages(self, tuned: TrainedHead, data: Data) -> tuple[TrainedHead, list[Point]]:
        """They start afresh: what they learned on the cache was of other features."""
        head = self._unfitted(tuned.config.model_copy(update={"keep": self.tuning.keep}))
        first, *later = head.stages()
        nn.ModuleList(first.modules).load_state_dict(nn.ModuleList(tuned.stages()[0].modules).state_dict())
        return head, [point for stage in later for point in train_stage(head, stage, data, self.tuning.seed).curve]

    def _unfitted(self, config: Any) -> TrainedHead:
        head = unfitted(self.variant.head.kind, config, self.data, self.tuning.seed)
        assert isinstance(head, TrainedHead)
        return head


class _Bars(Progress):
    """Another's bars, without the notes of work that the user did not ask for by name."""

    def __init__(self, progress: Progress) -> None:
        self.bar = progress.bar  # type: ignore[method-assign]


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except Diverged as cause:
        raise FeatcacheError(f"Training diverged: {cause}; try a lower --set backbone_lr or lr.") from None
    except torch.OutOfMemoryError:
        raise FeatcacheError(
            "The device ran out of memory; take each batch in more parts, as with --set accumulate=4, "
            "or train fewer layers with --unfreeze."
        ) from None
