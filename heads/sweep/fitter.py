"""The fits of a sweep, one for each variant, seed and fold, and how they are shared between processes.

Other processes, whether forked or ranks of `torchrun`, only leave finished stages in the store. The process that writes
the run then goes through every fit, reuses the stages that it finds, and trains any that are missing.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from featcache.progress import Progress
from featcache.ranks import Share

from ..base import ClosedFormHead, TrainedHead
from ..batch import TEXT_NEEDS
from ..data.partition import ALL_ROWS
from ..data.study import Study
from ..digest import digest
from ..runs.record import Result
from ..training import forking
from ..training.fitting import Choices, Fit, agreed, fit_head, is_small, unfitted
from ..training.stage_store import StageStore
from ..training.validation import Failed, failures_named, validation_score
from .plan import Plan
from .variants import Variant


class Job(NamedTuple):
    variant: str
    seed: int
    fold: int


def fit_variant(study: Study, variant: Variant, fold: int, seed: int, store: StageStore, choices: Choices) -> Fit:
    """One fit. On fine-tuned features, a head that `borrows` is first fitted on the untuned ones."""
    kind, config, backbones, borrowed = variant.head.kind, variant.config, variant.backbones, {}
    if variant.borrows and (untuned := study.untuned(backbones, study.texts_read(kind, config, backbones))):
        guide = fit_variant(untuned, variant, fold, seed, store, {}).head
        assert isinstance(guide, ClosedFormHead)
        borrowed = guide.fitted
        untuned.release()
    data, key = study.data(kind, config, backbones, fold, seed)
    if borrowed:
        data, key = replace(data, untuned_fit=borrowed), digest(key, borrowed)
    kept = None if variant.head.source is None else store
    return fit_head(kind, config, data, seed, kept, key + str(variant.head.source), choices, _is_lean(study, variant))


def _is_lean(study: Study, variant: Variant) -> bool:
    """Whether the variant's small stages train on one thread.

    This depends on no other variant or seed, and so neither do its scores.
    """
    kind, rows = variant.head.kind, len(study.training)
    if not forking.FORKS or study.device.type != "cpu" or study.task.paired or rows > forking.SMALL_ROWS:
        return False
    return variant.head.ours and issubclass(kind, TrainedHead) and {*kind.needs, *kind.uses} <= {*TEXT_NEEDS}


class Fitter:
    def __init__(self, study: Study, variants: Sequence[Variant], plan: Plan, progress: Progress) -> None:
        self._study, self._variants = study, {variant.name: variant for variant in variants}
        self._plan = plan
        self._seconds_ahead: dict[Job, float] = {}
        self._choices: dict[Job, Choices] = {}
        self._small = {variant.name for variant in variants if self._is_small(variant)}
        self.store = StageStore.beside(study.cache.path, progress)
        self.jobs = [job for variant in variants for job in self.jobs_of(variant)]

    def jobs_of(self, variant: Variant) -> list[Job]:
        """A variant's fits. Those with validation rows come first, because the final fits follow their choices."""
        step = self._plan.seeds if issubclass(variant.head.kind, ClosedFormHead) else 1
        seeds = range(0, self._plan.draws * self._plan.seeds, step)
        return [Job(variant.name, seed, fold) for fold in self._study.fitted_folds for seed in seeds]

    def fit(self, job: Job, advance: Callable[[int], None] = lambda count: None) -> Fit:
        variant = self._variants[job.variant]
        guided = job.fold == ALL_ROWS and (issubclass(variant.head.kind, TrainedHead) or variant.borrows)
        choices = self._agreed(job) if guided else {}
        fit = fit_variant(self.study_of(job), variant, job.fold, job.seed, self.store, choices)
        self._choices[job] = fit.choices
        advance(job not in self._seconds_ahead)
        return replace(fit, seconds=self._seconds_ahead.get(job, fit.seconds))

    def fit_on(self, whole: Study, variant: Variant, seed: int) -> Fit:
        """A fit on all the rows of another study, which follows the choices that the seed made on validation here."""
        return fit_variant(whole, variant, ALL_ROWS, seed, self.store, self._agreed(Job(variant.name, seed, ALL_ROWS)))

    def _agreed(self, job: Job) -> Choices:
        earlier = [job._replace(fold=fold) for fold in self._study.folds]
        return agreed([self._choices[each] if each in self._choices else self.fit(each).choices for each in earlier])

    def variant_of(self, result: Result) -> Variant:
        return next(v for v in self._variants.values() if (v.row, v.tuned_to) == (result.name, result.tuned))

    def chosen(self, candidates: Sequence[Variant], advance: Callable[[int], None]) -> tuple[Variant, list[Job]]:
        """The jobs of the candidate with the best mean score on validation. No test row is scored.

        Each split makes its own choice, as its validation rows are another's test rows. The variant is the first's.
        """

        def score(jobs: list[Job]) -> float:
            with suppress(Failed), failures_named():
                fits = (self.fit(job) for job in jobs if job.fold != ALL_ROWS)
                return fmean(validation_score(fit.head, fit.val) for fit in fits if fit.val)
            return -1.0

        every, chosen = list(map(self.jobs_of, candidates)), list[Job]()
        for split in range(self._plan.splits):
            options = [[job for job in jobs if self._plan.split_of(job.seed) == split] for jobs in every]
            chosen += max(options, key=score) if len(options) > 1 else options[0]
        advance(len({job for jobs in every for job in jobs} - {*chosen, *self._seconds_ahead}))
        return self._variants[chosen[0].variant], chosen

    def study_of(self, job: Job) -> Study:
        return self._study.drawn(self._variants[job.variant].size, self._plan.draw_of(job.seed))

    def fit_share(self, share: Share) -> None:
        for job in self.jobs[share.rank :: share.ranks]:
            if self._variants[job.variant].head.source is not None:
                with suppress(Failed), failures_named():
                    self.fit(job)

    def fit_small(self, advance: Callable[[int], None]) -> None:
        """Train the small heads side by side in forked processes, on one thread each."""
        quiet = StageStore(self.store.folder, None)  # a forked process must not touch the terminal's locks

        def work(job: Job) -> tuple[float, int]:
            self.store, before = quiet, quiet.trained  # in the forked process alone
            seconds = self.fit(job).seconds if quiet.folder else 0
            if quiet.folder is None:
                raise OSError("Stages cannot be kept, so training them here is of no use.")
            return seconds, quiet.trained - before

        with closing(forking.in_processes(work, [job for job in self.jobs if job.variant in self._small])) as done:
            for job, (seconds, trained) in done:
                self._seconds_ahead[job] = seconds
                self.store.trained += trained
                self.store.reused -= trained  # reading them back will count as reuse
                advance(1)

    def _is_small(self, variant: Variant) -> bool:
        """Whether all of the variant's stages train on one thread."""
        study = self.study_of(first := self.jobs_of(variant)[0])
        if not _is_lean(study, variant):
            return False
        try:
            with failures_named():
                data = study.data(variant.head.kind, variant.config, variant.backbones, first.fold, 0)[0]
                head = unfitted(variant.head.kind, variant.config, data, 0)
        except Failed:  # it will fail again in its turn, and be reported then
            return False
        assert isinstance(head, TrainedHead)
        return all(is_small(head, stage) for stage in head.stages())
