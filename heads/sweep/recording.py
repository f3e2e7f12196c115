"""Turning a sweep's fitted heads into a run, one variant at a time, so that memory does not grow with the sweep."""

import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

from featcache.errors import FeatcacheError, unknown
from featcache.heads.data import Rows
from featcache.heads.digest import digest
from featcache.heads.evaluating import score_rows, validate
from featcache.heads.fitting import Fit
from featcache.heads.head import Head
from featcache.heads.metrics import labels_of
from featcache.heads.runs import tables
from featcache.heads.runs.record import FORMAT, Encoder, Record, Repeat, Result, Tuning
from featcache.heads.runs.run import variant_folder
from featcache.heads.sweep.plan import Plan
from featcache.heads.sweep.scoring import Scorer, Scores, gain
from featcache.heads.sweep.study import Study
from featcache.heads.sweep.variants import Variant
from featcache.heads.sweep.writing import write_results
from featcache.heads.weights import save_head
from featcache.store import EncoderRecord

LIBRARIES = ("featcache", "torch", "numpy", "pandas", "h5py", "safetensors")


class Recorder:
    """Call `add` for each repeat of a variant, then `finish` or `fail`; after the last variant, `write`."""

    def __init__(self, study: Study, plan: Plan, variants: Sequence[Variant]) -> None:
        if plan.baseline is not None and plan.baseline not in (names := [variant.name for variant in variants]):
            raise unknown("variant", plan.baseline, names)
        self._study, self._plan, self._variants = study, plan, variants
        self._scorer = Scorer(study, plan.bounds or study.cache.bounds, plan.by)
        self._results: list[Result] = []
        self._scores: dict[str, Scores] = {}
        self._predictions: dict[str, list[str]] = {}
        self._begin()

    def _begin(self) -> None:
        self._repeats: list[Repeat] = []
        self._kept: tuple[Head, np.ndarray] | None = None
        self._test: list[np.ndarray] = []
        shape = len(self._study.validation), len(self._scorer.classes)
        self._val: dict[int, np.ndarray] = defaultdict(lambda: np.empty(shape, np.float32))
        """By seed. With folds, each fold's head fills in the rows that it did not train on."""

    def add(self, fit: Fit, seed: int, fold: int, test: Rows | None = None) -> None:
        """`test` stands in for the cache's features of the test rows."""
        study, problem = self._study, fit.head.problem
        logits = score_rows(fit.head, fit.val)
        val, threshold = validate(problem, fit.val, logits)
        margins = self._val[seed]
        margins[study.fold_of[study.fold_of >= 0] == fold] = self._scorer.widen(logits - threshold, problem.classes)
        if len(study.test):
            margins = self._scorer.widen(
                score_rows(fit.head, test or study.test_rows(problem)) - threshold, problem.classes
            )
            self._test.append(margins)
        if all(val > repeat.val for repeat in self._repeats):
            self._kept = fit.head, margins
        self._repeats.append(Repeat(seed, fold, val, threshold, round(fit.seconds, 3), fit.curve))

    def finish(self, variant: Variant, run: Path, tuning: Tuning | None = None) -> None:
        assert self._kept is not None
        (head, margins), folder, val = self._kept, variant_folder(run, len(self._results)), list(self._val.values())
        save_head(head, folder)
        self._predictions[f"prediction:{variant.name}"] = labels_of(self._study.task, margins, self._scorer.classes)
        self._scores[variant.name] = scores = self._scorer.score(val, self._test or val)
        arrays = {"margins": margins, "draws": scores.draws}  # the draws let a report compare any two variants
        (folder / "margins.safetensors").write_bytes(safetensors.numpy.save(arrays))
        measured = {"scores": scores.overall, "by_group": scores.by_group, "by_class": scores.by_class}
        self._results.append(replace(_described(variant), repeats=self._repeats, tuning=tuning, **measured))  # type: ignore[arg-type]
        self._begin()

    def fail(self, variant: Variant, cause: str) -> None:
        self._results.append(replace(_described(variant), failure=cause))
        self._begin()

    def write(self, run: Path) -> Record:
        study, scorer, cache = self._study, self._scorer, self._study.cache
        if not self._scores:
            first = self._results[0]
            raise FeatcacheError(f"Every variant diverged ({first.name}: {first.failure}); try a lower --set lr.")
        baseline = self._plan.baseline if self._plan.baseline in self._scores else next(iter(self._scores))
        gains = {
            name: gain(scores, self._scores[baseline]) for name, scores in self._scores.items() if name != baseline
        }
        self._results = [replace(result, gain=gains.get(result.name)) for result in self._results]
        rows = {"train": len(study.training), "val": len(study.validation), "test": len(study.test)}
        used = pd.concat([study.development, study.test])[["label", "words", "text", "split"]]
        record = Record(
            format=FORMAT,
            versions={"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
            device=str(study.device),
            cache=str(cache.path),
            fingerprint=digest(cache.fingerprint(), pd.util.hash_pandas_object(used).to_numpy().tobytes()),
            plan=self._plan.model_dump(exclude={"heads", "variants", "settings"}) | {"edited_table": study.edited},
            task=study.task,
            metric=study.metric,
            split="test" if len(study.test) else "val",
            rows=rows | {"set aside": len(cache.failures), "seen": int((~scorer.unseen).sum())},
            classes=scorer.classes,
            counts=scorer.counts.tolist(),
            groups=scorer.groups.tolist(),
            bounds=scorer.bounds,
            by=scorer.by,
            backbones=[described_encoder(cache.encoder(name)) for name in cache.backbones],
            text_encoders=[described_encoder(cache.text_encoder(name)) for name in cache.text_encoders],
            baseline=baseline,
            results=self._results,
            notes=list(self._notes()),
        )
        scored = scorer.frame.drop(columns="words").reset_index(drop=True)
        write_results(run, record, pd.concat([scored, pd.DataFrame(self._predictions)], axis=1))
        return record

    def _notes(self) -> Iterator[str]:
        study, scorer = self._study, self._scorer
        if len(self._scores) > 1:
            yield f"Best on validation: {tables.best(self._results).name}."
        yield from (f"{result.name} diverged: {result.failure}." for result in self._results if result.failure)
        yield from _edges(self._variants, self._results)
        if not len(study.test):
            yield "No test row has a label, so these scores come from the rows that choices are made on."
        if seen := (~scorer.unseen).sum():
            yield f"{seen:,} scored rows show a picture that was learned from; Unseen leaves them out."
        if aside := len(study.cache.failures):
            yield f"{aside:,} rows were set aside at extraction and are in no score; `featcache inspect` lists them."
        if untrained := [name for name, count in zip(scorer.classes, scorer.counts, strict=True) if not count]:
            yield f"Classes with no training rows are never predicted: {len(untrained):,}, such as {untrained[0]!r}."
        yield from (
            f"Rows whose {column} is {value!r} were held out of training."
            for column, value in self._plan.hold_out.items()
        )


def _edges(variants: Sequence[Variant], results: Sequence[Result]) -> Iterator[str]:
    """A note for each swept number whose best value on validation is the lowest or the highest that was tried."""
    families: dict[str, dict[str, tuple[Variant, Result]]] = defaultdict(dict)
    for variant, result in zip(variants, results, strict=True):
        families[variant.family][variant.name] = variant, result
    for family, members in families.items():
        if all(result.failure for _, result in members.values()):
            continue
        winner = members[tables.best(result for _, result in members.values()).name][0]
        for key, value in winner.swept.items():
            tried = [v.swept[key] for v, _ in members.values() if type(v.swept[key]) in (int, float)]
            if value and len(set(tried)) > 1 and value in (min(tried), max(tried)):
                side = "lower" if value == min(tried) else "higher"
                yield f"The best {key} for {family}, {value:g}, is at the edge of its grid; try {side} values."


def _described(variant: Variant) -> Result:
    config = variant.config.model_dump(mode="json")
    head = variant.head
    return Result(variant.name, head.name, not head.ours, config, list(variant.backbones), head_file=head.file)


def described_encoder(record: EncoderRecord) -> Encoder:
    return Encoder(record.name, record.source, record.identity, record.width, record.text_layer)
