"""`--final`: the chosen head fitted again on every labelled row. The scored head stays in the run beside it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from featcache.data.tables.name_lists import count_names
from featcache.progress import Progress

from ..data.study import Study
from ..inference.head_weights import load_head, save_head
from ..runs.held_out import HeldOut, load_arrays
from ..runs.record import Final, Result
from ..runs.run import FINAL
from ..training.validation import Failed, failures_named
from .fitter import Fitter
from .holding_out import HeldOutRows
from .plan import Plan
from .scoring import Scorer


class FinalFit:
    def __init__(self, study: Study, plan: Plan, fitter: Fitter, progress: Progress) -> None:
        self._study, self._fitter, self._progress = study, fitter, progress
        frame, options = study.as_given(study.frame).assign(split="train"), {"hold_out": plan.hold_out}
        self._whole = Study(study.cache, frame, study.task, study.metric, study.device, validates=False, **options)
        self.notes: list[str] = []

    @property
    def rows(self) -> pd.Index:
        """The positions in the cache of the rows that it trains on."""
        return self._whole.training.index

    def added_to(self, result: Result, run: Path, folder: Path, scorer: Scorer, held_out: HeldOutRows) -> Result:
        """`result`, whose files are in `folder`, with its final head. A failure loses only that, and not the run."""
        if len(self.rows) == len(self._study.training):
            self.notes.append(f"{result.name} trained on all labelled rows already, so --final had nothing to add.")
            return result
        try:
            with failures_named(), self._progress.bar("Fitting on all labelled rows", 1):
                final = self._fitted(result, run, folder, scorer, held_out)
        except Failed as cause:
            self.notes.append(f"The final fit of {result.name} failed, as {cause}; predict uses the scored head.")
            self._progress.warn(self.notes[-1])
            return result
        self.notes += self._notes(result)
        return replace(result, final=final)

    def _fitted(self, result: Result, run: Path, folder: Path, scorer: Scorer, held_out: HeldOutRows) -> Final:
        """The test rows are scored by now, so they can join the validation rows in setting `predict`'s thresholds."""
        study, variant, abstention = self._study, self._fitter.variant_of(result), None
        if result.abstention:
            rows = load_arrays(run, HeldOut, result.abstention.held_out)
            if len(study.test):
                scored = load_head(variant.head.kind, variant.config, folder, study.device, result.checksum)
                margins = scorer.outputs(scored, study.test_rows(scored.problem)) - result.kept.threshold
                rows = rows.joined(held_out.of_test(margins, variant.backbones))
            abstention = held_out.save(run, rows, variant.backbones, self._whole)
        study.drawn(None).release()
        fit = self._fitter.fit_on(self._whole, variant, result.kept.seed)
        return Final(len(self.rows), save_head(fit.head, folder / FINAL), abstention, dict(fit.resolved))

    def _notes(self, result: Result) -> Iterator[str]:
        study, variant = self._study, self._fitter.variant_of(result)
        yield (
            f"predict uses {result.name} as fitted again on all {len(self.rows):,} labelled {study.task.unit}. "
            "No row is left to score that final head, so the scores are an estimate from the fit before it."
        )
        if left := len(study.test.index.difference(self.rows)):
            yield f"The {left:,} test rows that --hold-out names were kept out of the final fit too."
        new = set(count_names(self._whole.training["label"]).index) - set(count_names(study.training["label"]).index)
        if new and not study.task.outputs:
            yield f"Classes that only the final head learned, and no score covers: {len(new):,}, such as {min(new)!r}."
        for record in filter(study.is_tuned, study.encoders(variant.head.kind, variant.config, variant.backbones)):
            yield f"The final fit changed only the head; {record.name} stays as it was fine-tuned."
