"""From a variant's predictions to its row of the table. Before any final fit, only this reads test labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from featcache.data.tables.name_lists import count_names, multi_hot
from featcache.errors import unknown
from featcache.tasks import Metric

from ..base import Head
from ..batch import Rows
from ..data.study import Study
from ..evaluation.intervals import Estimate
from ..evaluation.metrics import ClassScores, Jackknife, Outcome
from ..evaluation.thresholds import choose_threshold
from ..runs.record import Result, Spread, Thinned
from ..training.validation import score_rows

MOST_GROUPS = 200


class Scorer:
    """Scores on the test rows, or on the validation rows where no test row has a label."""

    def __init__(self, study: Study, bounds: tuple[int, int] | None, by: str | None, draws: int = 1) -> None:
        self._study, self._draws = study, draws
        self.task, self.metric, self.classes = study.task, study.metric, study.classes
        rows = study.test if len(study.test) else study.validation
        self.frame, self.truth = study.as_given(rows), multi_hot(rows["label"], self.classes)
        self._val_truth = multi_hot(study.validation["label"], self.classes)
        self.counts = count_names(study.training["label"]).reindex(self.classes, fill_value=0).to_numpy()
        self.bounds = low, high = bounds or _thirds(self.counts)
        self.groups = np.where(self.counts > high, "head", np.where(self.counts < low, "tail", "medium"))
        self._thinned = Thinned(len(study.training), self.counts.tolist(), self.groups.tolist(), self.bounds)

        self.unseen = ~study.seen(rows, study.development) if len(study.test) else np.ones(len(rows), bool)
        for fold in () if len(study.test) else study.folds:
            self.unseen[study.fold_of[study.fold_of >= 0] == fold] = ~study.seen(*study.parts(fold)[::-1])
        self._groupings = study.groupings(rows)
        self.group_count = min(len(np.unique(groups)) for groups in self._groupings)
        self.jackknife = Jackknife.of(self._groupings, self.truth)
        self._val_jackknife = Jackknife.of(study.groupings(study.validation), self._val_truth)

        if by is None and self.task.paired and "language" in self.frame and self.frame["language"].nunique() > 1:
            by = "language"
        if by is not None and by not in self.frame:
            raise unknown("column", by, self.frame.columns)
        self.by = by
        values = [] if by is None else sorted(self.frame[by].value_counts().index[:MOST_GROUPS])
        self._parts = {value: (self.frame[by] == value).to_numpy() for value in values}

    @property
    def width(self) -> int:
        """The columns of `outputs`."""
        return len(self.classes)

    def outputs(self, head: Head, rows: Rows, positions: np.ndarray | None = None) -> np.ndarray:
        """The head's logits for all scored classes. A class that training lacked is never predicted.

        `positions` are the rows' places among all validation rows, if they are one fold of those.
        """
        margins, classes = score_rows(head, rows), head.problem.classes
        if list(classes) == self.classes:
            return margins
        wide = np.full((len(margins), len(self.classes)), -np.inf, np.float32)
        wide[:, pd.Index(self.classes).get_indexer(pd.Index(classes))] = margins
        return wide

    def validated(self, outputs: np.ndarray) -> tuple[float, float]:
        """The score on the validation rows, and the threshold that is chosen on them."""
        truth, trained = self._val_truth, self.counts > 0
        lowest = outputs.min(where=np.isfinite(outputs), initial=0)  # for a class that some fold did not train on
        threshold = choose_threshold(self.task, self.metric, truth[:, trained], outputs[:, trained].clip(lowest))
        score = self._outcome(outputs - threshold, on_val=True).score(self.task, self.metric)
        return float(np.nan_to_num(score)), threshold

    def written(self, margins: np.ndarray) -> list[str]:
        return self.task.written(margins, self.classes)

    def counted_rows(self) -> dict[str, int]:
        """The scorer's entries of `Record.rows`."""
        return {"seen": int((~self.unseen).sum()), "groups": self.group_count}

    def score(
        self, result: Result, val: Sequence[np.ndarray], scored: Sequence[np.ndarray]
    ) -> tuple[Result, dict[str, Estimate]]:
        """Fill in `result` from the margins on the validation rows and on the scored rows, one array for each seed.

        Also returns the estimates of "val" and "all", by which variants are compared, unless they are undefined.
        """
        result = replace(result, thinned=self._thinned if result.size else None)
        if not len(self.truth):
            return replace(result, by_class=[None] * len(self.classes)), {}
        on_val = [self._outcome(margins, on_val=True) for margins in val]
        estimates = {"val": self._estimate(on_val, self.metric, self._val_jackknife)} if on_val else {}
        outcomes = [self._outcome(margins) for margins in scored]
        measures, values = self._measures(outcomes, self.jackknife)
        estimates |= measures
        if not self.unseen.all() and self.unseen.any():
            unseen, jackknife = self._subset(scored, self.unseen)
            estimates["unseen"] = self._estimate(unseen, self.metric, jackknife)
        parts = {key: _spreads(self._measures(*self._subset(scored, rows))[0]) for key, rows in self._parts.items()}
        by_class = [float(value) if rows else None for value, rows in zip(values, self.truth.sum(0), strict=True)]
        result = replace(result, scores=_spreads(estimates), by_group=parts, by_class=by_class)
        counted = {key: self._counted(self.truth[rows]) for key, rows in self._parts.items()}
        result = replace(result, rows=self._counted(self.truth), rows_by_group=counted)
        return result, {name: estimates[name] for name in result.scores.keys() & {"val", "all"}}

    def _counted(self, truth: np.ndarray) -> dict[str, int]:
        groups = () if self.task.outputs else ("head", "medium", "tail")
        return {"all": len(truth)} | {name: int(truth[:, self.groups == name].any(1).sum()) for name in groups}

    def _outcome(self, margins: np.ndarray, rows: np.ndarray | slice = slice(None), *, on_val: bool = False) -> Outcome:
        return Outcome.of(self.task, (self._val_truth if on_val else self.truth)[rows], margins[rows])

    def _subset(self, scored: Sequence[np.ndarray], rows: np.ndarray) -> tuple[list[Outcome], Jackknife]:
        jackknife = Jackknife.of([groups[rows] for groups in self._groupings], self.truth[rows])
        return [self._outcome(margins, rows) for margins in scored], jackknife

    def _estimate(self, outcomes: Sequence[Outcome], metric: Metric, jackknife: Jackknife) -> Estimate:
        return self._of([o.by_class(metric, jackknife).of(self.task.averaged(metric)) for o in outcomes], jackknife)

    def _of(self, seeds: Sequence[ClassScores], jackknife: Jackknife) -> Estimate:
        estimate = Estimate.of(seeds, jackknife)
        return estimate.by_draw(self._draws) if self._draws > 1 else estimate

    def _measures(self, outcomes: Sequence[Outcome], jackknife: Jackknife) -> tuple[dict[str, Estimate], np.ndarray]:
        """Every score by name, and each class's value of the run's metric."""
        divided, parts = self.task.parts(self.metric, self.groups)
        measures, by_part = {}, {}
        for metric in self.task.metrics_for(len(self.classes)):
            seeds = [outcome.by_class(metric, jackknife) for outcome in outcomes]
            measures[str(metric)] = self._of([seed.of(self.task.averaged(metric)) for seed in seeds], jackknife)
            for name, classes in parts.items() if metric == divided else ():
                by_part[name] = self._of([seed.of(classes) for seed in seeds], jackknife)
            if metric == self.metric:
                values = np.mean([seed.values[0] for seed in seeds], 0)[-len(self.classes) :]
        return {"all": measures[self.metric], **by_part, **measures}, values


def _thirds(counts: np.ndarray) -> tuple[int, int]:
    """Bounds that put about a third of the trained classes in each group. Equal counts always share a group."""
    ordered = np.sort(counts[counts > 0] if counts.any() else [0])
    return int(ordered[len(ordered) // 3]), int(ordered[-1 - len(ordered) // 3])


def _spreads(estimates: dict[str, Estimate]) -> dict[str, Spread]:
    """A score that is undefined, as for a group without classes, is left out."""
    return {name: Spread.of(estimate) for name, estimate in estimates.items() if not np.isnan(estimate.mean)}
