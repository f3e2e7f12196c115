"""Turning a sweep's fitted heads into a run, one variant at a time, so that memory does not grow with the sweep."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from pydantic import TypeAdapter

from featcache.errors import FeatcacheError, unknown
from featcache.store import EncoderRecord

from ..base import Head
from ..data.partition import ALL_ROWS
from ..data.study import Study
from ..digest import digest
from ..evaluation.intervals import stored_fields
from ..evaluation.selective import confidence
from ..inference.head_weights import save_head
from ..runs.charts import Figure
from ..runs.record import FORMAT, FORMAT_WITHOUT_FINAL, Encoder, Gain, Record, Result, Tuning
from ..runs.run import choose, is_far_ahead, variant_folder
from ..runs.run_rows import save_rows
from ..training.fitting import Fit
from . import notes
from .final_fit import FinalFit
from .holding_out import HeldOutRows
from .over_splits import over_splits
from .plan import Plan
from .rank_scoring import RankScorer
from .run_folder import write_results
from .scoring import Scorer
from .tally import Tally
from .telling_names import on_class_names
from .twins import Twins
from .variants import Variant

LIBRARIES = ("featcache", "torch", "numpy", "pandas", "h5py", "safetensors")
MOST_MARGINS = 2_500_000
FIGURES = TypeAdapter(list[Figure])


class Recorder:
    """Scores the fits and writes the run.

    For each variant, call `add` with every fit, the final ones last, and then `finish` or `fail`. At the end, call
    `write`.
    """

    def __init__(self, study: Study, plan: Plan, variants: Sequence[Variant]) -> None:
        names = list(dict.fromkeys(variant.row.removesuffix(f"/{variant.size}") for variant in variants))
        if plan.baseline is not None and plan.baseline not in names:
            raise unknown("variant", plan.baseline, names)
        studies = {size: study.drawn(size) for size in dict.fromkeys(variant.size for variant in variants)}
        bounds = plan.bounds or study.cache.bounds
        kind = RankScorer if study.task.ranks else Scorer
        self._scorers = {
            size: kind(drawn, bounds, plan.by, plan.draws // plan.splits) for size, drawn in studies.items()
        }
        largest = max(studies, key=lambda size: len(studies[size].training))
        self._study, self._scorer, self._size = studies[largest], self._scorers[largest], str(largest or "")
        others = [study.drawn(None, draw) for draw in range(1, plan.splits)]
        self._splits = [(self._study, self._scorer), *((each, kind(each, bounds, plan.by)) for each in others)]
        self._whole = [size for size, drawn in studies.items() if size and len(drawn.training) == len(study.training)]
        self._plan, self._variants = plan, variants
        self._results: list[Result] = []
        self._estimates: dict[str, dict[str, Any]] = {}
        self._predictions: dict[str, list[str]] = {}
        self._twins = Twins(study.task.exclusive)
        self._held_out = HeldOutRows(self._study)
        self._tallies: dict[int, Tally] = {}
        """The variant under way, by split. The run keeps the head and the predictions of the first."""

    def add(self, fit: Fit, seed: int, fold: int, study: Study) -> None:
        """Score one fit, which was made on `study`."""
        if (split := self._plan.split_of(seed)) not in self._tallies:
            self._tallies[split] = Tally(*self._splits[split])
        self._tallies[split].add(fit, seed, fold, study)

    def finish(self, variant: Variant, run: Path, tuning: Tuning | None = None) -> None:
        (first, *others), scorer = self._tallies.values(), self._scorers[variant.size]
        assert first.kept is not None
        (fit, margins), folder = first.kept, variant_folder(run, len(self._results))
        result, own = scorer.score(_described(variant), *first.margins)
        estimates: dict[str, Any] = dict(own)
        if others:
            results = [result, *(tally.scorer.score(result, *tally.margins)[0] for tally in others)]
            if not all("all" in each.scores for each in results):
                raise FeatcacheError(f"The test rows of some split have no {scorer.metric}; choose another --metric.")
            ratio = fmean(len(study.test) / len(study.training) for study, _ in self._splits)
            result, estimates["all"] = over_splits(results, ratio)
        result = replace(result, repeats=first.repeats, tuning=tuning, checksum=save_head(fit.head, folder))
        if not scorer.task.ranks:
            on_val, studies = first.validated
            rows = self._held_out.of_validation(on_val, variant.backbones, studies)
            abstention = self._held_out.save(run, rows, variant.backbones, studies[self._study.final])
            result = replace(result, abstention=abstention)
        arrays = _stored(margins, scorer) | {"units": scorer.jackknife.units}
        if estimate := estimates.get("all"):  # stored so that a report can compare any two variants
            arrays |= {name: getattr(estimate, name) for name in stored_fields(type(estimate))}
        (folder / "margins.safetensors").write_bytes(safetensors.numpy.save(arrays))
        self._predictions[f"prediction:{variant.row}"] = scorer.written(margins)
        self._estimates[variant.row] = estimates
        if (seeds := first.margins[1]) and not scorer.task.ranks:
            self._twins.add(variant.row, seeds[0])
        self._results.append(_with_hooks(replace(result, resolved=dict(fit.resolved), uses=list(fit.uses)), fit.head))
        self._tallies.clear()

    def fail(self, variant: Variant, cause: str) -> None:
        self._results.append(replace(_described(variant), failure=cause))
        self._tallies.clear()

    def _gain(self, name: str, other: str, score: str) -> Gain | None:
        estimates = [self._estimates.get(each, {}).get(score) for each in (name, other)]
        return Gain.of(estimates[0], estimates[1]) if estimates[0] and estimates[1] and name != other else None

    def _is_clearly_better(self, result: Result, other: Result) -> bool:
        gain = self._gain(result.name, other.name, "val")
        if gain is None or gain.low is None:
            return is_far_ahead(len(self._study.validation), result, other)
        return gain.low > 0

    def write(self, run: Path, final: FinalFit | None = None) -> Record:
        """With `final`, the chosen variant is first fitted again."""
        study, scorer, cache = self._study, self._scorer, self._study.cache
        if not self._estimates:
            first = self._results[0]
            fix = "a smaller batch_size or width" if "memory" in str(first.failure) else "a lower --set lr"
            raise FeatcacheError(f"Every variant failed ({first.name}: {first.failure}); try {fix}.")
        largest = [result for result in self._results if result.size == self._size and result.failure is None]
        if not largest:
            raise FeatcacheError(f"Every variant failed at {self._size}; try a lower --set lr.")
        asked = f"{self._plan.baseline}/{self._size}" if self._size else self._plan.baseline
        baseline = str(asked) if asked in self._estimates else largest[0].name
        stem = baseline.removesuffix(self._size)
        self._results = [replace(each, gain=self._gain(each.name, stem + each.size, "all")) for each in self._results]
        tuned = [each for each in self._results if each.tuning and each.head != "auto" and not study.folds]
        chosen = choose(tuned or largest, self._is_clearly_better).name
        place = [result.name for result in self._results].index(chosen)
        if final:
            folder = variant_folder(run, place)
            self._results[place] = final.added_to(self._results[place], run, folder, scorer, self._held_out)
        refitted = final.rows if final and self._results[place].final else None
        rows = {"train": len(study.training), "val": len(study.validation), "test": len(study.test)}
        rows |= {"set aside": len(cache.failures)} | scorer.counted_rows()
        used = pd.concat([study.development, study.test])[["label", "words", "text", "split"]]
        record = Record(
            format=FORMAT_WITHOUT_FINAL if refitted is None else FORMAT,
            versions={"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
            device=str(study.device),
            cache=str(cache.path),
            fingerprint=digest(cache.fingerprint(), pd.util.hash_pandas_object(used).to_numpy().tobytes()),
            plan=self._plan.model_dump(exclude={"heads", "variants", "settings", "tune", "table", "final"})
            | {"edited_table": study.edited},
            task=study.task,
            metric=study.metric,
            split="test" if len(study.test) else "val",
            rows=rows,
            classes=scorer.classes,
            counts=scorer.counts.tolist(),
            groups=scorer.groups.tolist(),
            bounds=scorer.bounds,
            by=scorer.by,
            backbones=[described_encoder(record) for record in cache.index.manifest.backbones],
            text_encoders=[described_encoder(cache.text_encoder(name)) for name in cache.text_encoders],
            baseline=baseline,
            results=self._results,
            notes=[*self._notes(chosen), *(final.notes if final else ())],
            chosen=chosen,
            validation=study.validated_on,
            size=self._size,
        )
        scored = scorer.frame.drop(columns="words").reset_index(drop=True)
        save_rows(run, cache, study.frame.index.to_numpy(), study.frame["text"], self._row_splits(), refitted)
        write_results(run, record, pd.concat([scored, pd.DataFrame(self._predictions, dtype=str)], axis=1))
        return record

    def _notes(self, chosen: str) -> list[str]:
        study, scorer, results = self._study, self._scorer, self._results
        lines = [
            *notes.on_variants(study, self._variants, results, chosen),
            *notes.on_scoring(study, scorer, results, self._plan.splits),
        ]
        lines += filter(None, (size.shortfall(s.counts[s.counts > 0]) for size, s in self._scorers.items() if size))
        lines += (f"At {size} all training rows are kept, so draws differ only in their seeds." for size in self._whole)
        lines += self._twins.notes()
        return [*lines, *notes.on_data(study, scorer, self._plan.hold_out), *on_class_names(study)]

    def _row_splits(self) -> pd.Series:
        """The split in which each row of the study was used. It is empty for a row that `--hold-out` excluded."""
        study = self._study
        splits = study.frame["split"]
        splits = splits.mask(splits == "val", "train") if study.final == ALL_ROWS else splits
        for column, value in self._plan.hold_out.items():
            splits = splits.mask((study.frame[column] == value) & (study.frame["split"] != "test"), "")
        return splits


def _stored(margins: np.ndarray, scorer: Scorer) -> dict[str, np.ndarray]:
    """All the margins, or if they are very many, those of the true and the predicted classes, which reports read."""
    if margins.size <= MOST_MARGINS or scorer.task.outputs:
        return {"margins": margins}
    cells = np.flatnonzero(scorer.truth | scorer.task.decide(margins))
    if 3 * len(cells) >= margins.size:
        return {"margins": margins}
    return {"cells": cells, "values": margins.ravel()[cells], "confidence": confidence(scorer.task, margins)}


def _with_hooks(result: Result, head: Head) -> Result:
    """Record the head's explanations, spaces and figures. A faulty hook loses only those, and not hours of training."""
    explains = any(getattr(type(head), name) is not hook for name, hook in vars(Head).items() if "explain_" in name)
    try:
        figures = [*head.report_figures(), *([head.layer_mixer.figure()] if head.layer_mixer else [])]
        figures = FIGURES.validate_json(FIGURES.dump_json(figures))  # as `open_run` will read them
        return replace(result, explains=explains, spaces=list(map(str, head.report_spaces())), figures=figures)
    except Exception:
        logging.getLogger("featcache").exception("A report hook of %s failed, so the report omits them:", result.name)
        return replace(result, explains=explains)


def _described(variant: Variant) -> Result:
    config = variant.config.model_dump(mode="json")
    head = variant.head
    result = Result(variant.row, head.name, not head.ours, config, list(variant.backbones), head_file=head.file)
    return replace(result, tuned=variant.tuned_to, size=str(variant.size or ""))


def described_encoder(record: EncoderRecord) -> Encoder:
    return Encoder(record.name, record.source, record.identity, record.width, record.text_layer, record.pixel_range)
