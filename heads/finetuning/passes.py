"""The passes of a fine-tuning, and the rows of the run's table that they make.

A table with validation rows takes one pass. Without them, a head that is kept gets a first pass that validates on
held-out training rows, and a final pass on all rows. Adapters for `auto` choose nothing, so they take one pass that
leaves the held-out rows alone. Under `torchrun`, every rank takes part in training, and the first does all the rest.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..data.study import Study
from ..inference.model import Model
from ..runs.record import Record, Tuning
from ..sweep.fitter import fit_variant
from ..sweep.plan import Plan
from ..sweep.recorder import Recorder
from ..sweep.variants import Variant
from ..training.fitting import Choices, Fit
from ..training.stage_store import Choice
from .distributed import joined
from .job import Job


@dataclass(frozen=True)
class Passes:
    jobs: Sequence[Job]
    head: Variant | None
    """The head that trains with the encoders, if the run keeps it."""
    auto: Variant | None
    """The `auto` that is fitted before and after, if any."""
    start: Model | None
    fresh: bool
    """Whether the head starts from its initial weights, and not from a fit on the cache."""

    def assist(self) -> None:
        """The work of any rank but the first: take a share of each pass's training, and write nothing to the run."""
        self._fit_frozen()
        choices: Choices = {}
        with joined(self.jobs[-1].study.device):
            for job in self.jobs:
                choices = job.train(choices)[0].choices

    def run(self, plan: Plan, run: Path) -> Record:
        """The first rank's work. Only the final pass leaves its encoders in the run."""
        *trials, final = self.jobs
        frozen, fits, studies = self._fit_frozen(), list[Fit](), list[Study]()
        choices: Choices = {}
        with joined(final.study.device):
            for job in trials:
                first, encoders = job.train(choices)
                with TemporaryDirectory(dir=run) as folder:
                    studies.append(job.encode(encoders, Path(folder))[0])
                fits.append(job.finish(first, studies[-1], choices))
                choices = fits[-1].choices
            first, encoders = final.train(choices)
        tuned, described = final.encode(encoders, run)
        del encoders
        fits.append(final.finish(first, tuned, choices) if self.head else first)
        study, folds = final.study, final.study.fitted_folds
        studies += [tuned] * (len(folds) - len(studies))
        untuned, rows = [study] * len(folds), list[_Row]()
        if self.head and frozen:
            carried = self.start and frozen[-1].head is self.start.head
            seed = self.start.variant.kept.seed if self.start and carried else final.tuning.seed
            rows.append(_Row(_named(self.head, "frozen"), frozen, untuned, seed))
        if self.head:
            rows.append(_Row(_named(self.head, "tuned"), fits, studies, final.tuning.seed, described))
        if self.auto:
            rows.append(_Row(_named(self.auto, "frozen"), self._fit_auto(untuned), untuned, 0))
            rows.append(_Row(_named(self.auto, "tuned"), self._fit_auto(studies, fits[-1]), studies, 0, described))
        recorder = Recorder(study, plan, [row.variant for row in rows])
        for row in rows:
            for fold, fit, fitted_on in zip(folds, row.fits, row.studies, strict=True):
                recorder.add(fit, row.seed, fold, fitted_on)
            recorder.finish(row.variant, run, row.tuning)
        return recorder.write(run)

    def _fit_frozen(self) -> list[Fit]:
        """Give each pass the head that it starts from. The final pass follows the choices of the one before it."""
        fits: list[Fit] = []
        for job in () if self.fresh else self.jobs:
            fits.append(job.fit_frozen(self.start if self.head else None, fits[-1].choices if fits else {}))
        return fits

    def _fit_auto(self, studies: Sequence[Study], trained: Fit | None = None) -> Iterator[Fit]:
        """A fit for each fold, on that fold's study. The curve and the time of the pass that `trained` go with them."""
        assert self.auto is not None
        final, choices = self.jobs[-1], dict[str, Choice]()
        for fold, study in zip(final.study.fitted_folds, studies, strict=True):
            fit = fit_variant(study, self.auto, fold, 0, final.store, choices)
            study.release()
            choices = dict(fit.choices)
            if trained:
                seconds = time.perf_counter() - final.started if fold == study.final else 0
                fit = replace(fit, curve=trained.curve, seconds=seconds)
            yield fit


class _Row(NamedTuple):
    """A row of the run's table."""

    variant: Variant
    fits: Iterable[Fit]
    studies: Sequence[Study]
    """A fit for each fold, and the study that has its features."""
    seed: int
    tuning: Tuning | None = None


def _named(variant: Variant, state: str) -> Variant:
    return replace(variant, name=(name := f"{variant.name}-{state}"), family=name)
