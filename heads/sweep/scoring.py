"""From a variant's predictions to its row of the table. Test labels are read here and nowhere else."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from featcache.errors import unknown
from featcache.heads.metrics import METRICS, Outcome, Resampling, mean_over
from featcache.heads.runs.record import Gain, Spread
from featcache.heads.sweep.study import Study
from featcache.tables.names import count_names, multi_hot

MOST_GROUPS = 200


@dataclass(frozen=True)
class Scores:
    overall: dict[str, Spread]
    by_group: dict[str, dict[str, Spread]]
    by_class: list[float | None]
    draws: np.ndarray
    """[resamplings] the mean over resampled repeats of the metric on resampled pictures."""


class Scorer:
    """Scores on the test rows, or on the validation rows where no test row has a label."""

    def __init__(self, study: Study, bounds: tuple[int, int] | None, by: str | None) -> None:
        self.task, self.metric, self.classes = study.task, study.metric, study.classes
        self.frame = study.test if len(study.test) else study.validation
        self.truth = multi_hot(self.frame["label"], self.classes)
        self._val_truth = multi_hot(study.validation["label"], self.classes)
        self.counts = count_names(study.training["label"]).reindex(self.classes, fill_value=0).to_numpy()
        self.bounds = low, high = bounds or _thirds(self.counts)
        self.groups = np.where(self.counts > high, "head", np.where(self.counts < low, "tail", "medium"))

        pictures = pd.Index(study.cache.pictures[self.frame.index])
        learned = study.development if len(study.test) else study.development[study.fold_of < 0]
        self.unseen = ~pictures.isin(study.cache.pictures[learned.index])
        self._resampling = Resampling.bootstrap(pd.factorize(pictures)[0], self.truth)

        if by is None and self.task == "pairs" and "language" in self.frame and self.frame["language"].nunique() > 1:
            by = "language"
        if by is not None and by not in self.frame:
            raise unknown("column", by, self.frame.columns)
        self.by = by
        values = [] if by is None else sorted(self.frame[by].value_counts().index[:MOST_GROUPS])
        self._parts = {value: (self.frame[by] == value).to_numpy() for value in values}

    def widen(self, margins: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Margins for every scored class, from those for `classes`: one that training lacked is never predicted."""
        if list(classes) == self.classes:
            return margins
        wide = np.full((len(margins), len(self.classes)), -np.inf, np.float32)
        wide[:, pd.Index(self.classes).get_indexer(pd.Index(classes))] = margins
        return wide

    def score(self, val: Sequence[np.ndarray], scored: Sequence[np.ndarray]) -> Scores:
        """Summarise margins on the validation rows and on the scored rows, an array for each repeat."""
        outcomes = [Outcome.of(self.task, self.truth, margins) for margins in scored]
        on_val = (Outcome.of(self.task, self._val_truth, margins).score(self.task, self.metric)[0] for margins in val)
        overall = _spreads([{"val": score} for score in on_val]) | _spreads([self._measures(o) for o in outcomes])
        if not self.unseen.all() and self.unseen.any():
            overall |= _spreads([{"unseen": o.subset(self.unseen).score(self.task, self.metric)[0]} for o in outcomes])
        by_group = {
            value: _spreads([self._measures(outcome.subset(rows)) for outcome in outcomes])
            for value, rows in self._parts.items()
        }
        values = np.mean([outcome.by_class(self.metric)[0][0] for outcome in outcomes], 0)[-len(self.classes) :]
        by_class = [float(value) if rows else None for value, rows in zip(values, self.truth.sum(0), strict=True)]
        draws = np.array([outcome.score(self.task, self.metric, self._resampling) for outcome in outcomes])
        draws = draws[:, 1:] - draws[:, :1] + [outcome.score(self.task, self.metric) for outcome in outcomes]
        repeats = np.random.default_rng(0).integers(len(draws), size=draws.shape)
        return Scores(overall, by_group, by_class, np.take_along_axis(draws, repeats, 0).mean(0))

    def _measures(self, outcome: Outcome) -> dict[str, float]:
        measures = {str(metric): outcome.score(self.task, metric)[0] for metric in METRICS[self.task]}
        values, weights = outcome.by_class("macro-f1" if self.task == "pairs" else self.metric)
        if self.task == "pairs":
            parts = {"f1-no": np.array([0]), "f1-yes": np.array([1])}
        else:
            parts = {group: self.groups == group for group in ("head", "medium", "tail")}
        by_part = {name: mean_over(values, weights, classes)[0] for name, classes in parts.items()}
        return {"all": measures[self.metric], **by_part, **measures}


def gain(scores: Scores, baseline: Scores) -> Gain | None:
    """The difference from the baseline, with a 95% interval from the same resamplings of both."""
    if "all" not in scores.overall:  # as for ROC AUC, when the scored pairs are all NO
        return None
    return Gain.of(scores.overall["all"].mean - baseline.overall["all"].mean, scores.draws - baseline.draws)


def _thirds(counts: np.ndarray) -> tuple[int, int]:
    """Bounds that leave about a third of the trained classes in each group. Equal counts are never parted."""
    ordered = np.sort(counts[counts > 0])
    return int(ordered[len(ordered) // 3]), int(ordered[-1 - len(ordered) // 3])


def _spreads(repeats: Sequence[Mapping[str, float]]) -> dict[str, Spread]:
    """Mean and standard deviation by name. A measure that is undefined, as for an empty group, is left out."""
    columns = defaultdict(list)
    for repeat in repeats:
        for name, value in repeat.items():
            if not np.isnan(value):
                columns[name].append(value)
    return {
        name: Spread(float(np.mean(v)), float(np.std(v, ddof=1)) if len(v) > 1 else None) for name, v in columns.items()
    }
