"""A run's scored rows and scores, from which every claim of a report is drawn."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open

from featcache.data.tables.name_lists import multi_hot
from featcache.errors import FeatcacheError

from ..evaluation.intervals import Estimate, OverSplits, stored_fields
from ..evaluation.selective import confidence, mistaken
from ..runs.rankings import WIDTH
from ..runs.record import Gain, Record, Result
from ..runs.result_tables import on_validation
from ..runs.run import PREDICTIONS, Run, damaged

ONE_SIDED = {"text-only": "the text alone", "image-only": "the image alone", "always-no": "always answering NO"}
"""The controls for pairs, and how each one answers."""


class Evidence:
    """`variant` and `baseline` name the two to set against each other. Either name may leave out its size."""

    def __init__(self, run: Run, variant: str | None = None, baseline: str | None = None) -> None:
        self.run, self.named, self.asked = run, variant is not None, (variant, baseline) != (None, None)
        trained = sorted((r for r in run.record.results if r.failure is None), key=on_validation, reverse=True)
        self._contenders = {result.name: Contender(self, result) for result in trained}
        self.default = self._contenders[run.variant().name]
        """The variant that `predict` uses."""
        sizes = {result.name: result.size for result in run.record.results}
        size = next((sizes[name] for name in (variant, baseline) if name and name in sizes), run.record.size)
        self.ranked = [contender for contender in self._contenders.values() if contender.result.size == size]
        """The trained variants of the winner's size, the best on validation first. Test scores choose nothing."""
        self.baseline = None if baseline is None else self._called(baseline, size)
        """The baseline that was asked for."""
        offered = [self.default] * (self.default in self.ranked) + self.ranked
        offered = offered if variant is None else [self._called(variant, size)]
        if (winner := next((contender for contender in offered if contender is not self.baseline), None)) is None:
            raise FeatcacheError(f"{baseline} would be compared with itself; give --variant and --baseline two names.")
        self.winner = winner
        """The variant that the report is about: `default`, unless another was asked for."""
        self.record = run.record.at(winner.result)
        others = [contender for contender in self.ranked if contender is not winner]
        usual = next((c for c in others if c.name == self.record.baseline), others[0] if others else None)
        self.rival = self.baseline or usual
        """What the winner is measured against: the baseline, or the runner-up if the baseline won."""
        self.controls = [c for c in self.ranked if c.result.head in ONE_SIDED and not c.result.own_head]
        self.with_spaces = [c for c in self.ranked if c.result.spaces and not self.record.task.paired]
        """The variants that a t-SNE can show. It colours images by class, so it has no use for pairs."""

    def _called(self, name: str, size: str) -> "Contender":
        results = self.run.record.results
        sized = next((result.name for result in results if (result.stem, result.size) == (name, size)), name)
        return self._contenders[self.run.variant(sized).name]

    @cached_property
    def tabled(self) -> Record:
        """The record for the tables. Each gain is over the baseline that was asked for, at the variant's own size."""
        if self.baseline is None:
            return self.record
        stem, size = self.baseline.result.stem, self.record.size
        record, results = replace(self.record, baseline=f"{stem}/{size}" if size else stem), []
        for result in record.results:
            one, other = (self._contenders.get(name) for name in (result.name, record.baseline_of(result)))
            results.append(replace(result, gain=one.over(other) if one and other and one is not other else None))
        return replace(record, results=results)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The `image`, `label` and `text` of the scored rows."""
        return self.run.predictions(["image", "label", "text"])

    @cached_property
    def truth(self) -> np.ndarray:
        """[rows, classes] booleans."""
        return multi_hot(self.rows["label"], self.record.classes)


@dataclass(frozen=True, eq=False)
class Contender:
    """A trained variant, with what its folder holds."""

    evidence: Evidence
    result: Result

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def score(self) -> float:
        return self.result.scores["all"].mean if "all" in self.result.scores else np.nan

    @cached_property
    def margins(self) -> np.ndarray:
        """[rows, classes] logits less the threshold, of the repeat that the run kept.

        A large run keeps only those of the true and the predicted classes. The others are then -inf.
        """
        if (margins := self._found("margins")) is None:
            margins, cells = np.full(self.evidence.truth.shape, -np.inf, np.float32), self._array("cells")
            if cells.max(initial=0) >= margins.size:
                raise damaged(self.evidence.run.path / PREDICTIONS)
            margins.ravel()[cells] = self._array("values")
        if margins.shape != self.evidence.truth.shape:
            raise damaged(self.evidence.run.path / PREDICTIONS)
        return margins

    @cached_property
    def rankings(self) -> np.ndarray:
        """What a retrieval run keeps in place of margins."""
        ranked, rows = self._array("margins").astype(int), len(self.evidence.rows)
        if ranked.shape != (rows, WIDTH) or ranked[:, 2:].max(initial=-1) >= rows:
            raise damaged(self.evidence.run.path / PREDICTIONS)
        return ranked

    @cached_property
    def decisions(self) -> np.ndarray:
        return self.evidence.record.task.decide(self.margins)

    @cached_property
    def confidence(self) -> np.ndarray:
        """[rows]. A large run stores it, as it needs all the margins. One of an older release lacks it, and has NaN."""
        if (stored := self._found("confidence")) is not None:
            if stored.shape != (len(self.evidence.rows),):
                raise damaged(self.evidence.run.path / PREDICTIONS)
            return stored
        if self._found("cells") is not None:
            return np.full(len(self.evidence.rows), np.nan)
        return confidence(self.evidence.record.task, self.margins)

    @cached_property
    def wrong(self) -> np.ndarray:
        return mistaken(self.evidence.record.task, self.evidence.truth, self.margins)

    @property
    def has_vocabulary(self) -> bool:
        file = self.evidence.run.folder(self.result) / "head.json"
        try:
            return bool(json.loads(file.read_bytes())["problem"]["vocabulary"])
        except (OSError, ValueError, KeyError, TypeError):
            raise damaged(file) from None

    def over(self, other: "Contender") -> Gain | None:
        """The lead over a variant that was scored on the same rows, with an interval if they were grouped alike."""
        lead, formats = self.score - other.score, {self.evidence.record.format, other.evidence.record.format}
        if np.isnan(lead):
            return None
        if formats == {1}:  # it holds bootstrap draws, from which its table's intervals come
            draws = self._array("draws") - other._array("draws")
            return Gain(lead) if np.isnan(draws).all() else Gain(lead, *np.nanpercentile(draws, [2.5, 97.5]).round(6))
        if 1 in formats or not np.array_equal(self._array("units"), other._array("units")):
            return Gain(lead)
        kind: Any = OverSplits if self.evidence.record.splits > 1 else Estimate
        return Gain.of(*(kind(**{name: c._array(name) for name in stored_fields(kind)}) for c in (self, other)))

    def _array(self, name: str) -> np.ndarray:
        if (array := self._found(name)) is None:
            raise damaged(self._file)
        return array

    def _found(self, name: str) -> np.ndarray | None:
        try:
            with safe_open(self._file, "numpy") as arrays:
                return arrays.get_tensor(name) if name in set(arrays.keys()) else None
        except (OSError, SafetensorError):
            raise damaged(self._file) from None

    @property
    def _file(self) -> Path:
        return self.evidence.run.folder(self.result) / "margins.safetensors"
