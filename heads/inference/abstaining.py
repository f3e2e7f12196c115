"""The two answers that are no class: "unsure", and "none of these". Their thresholds come from the run's folder."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.store import Cache

from ..batch import Problem
from ..evaluation.novelty import Gaussians, directions, most_novelty, novelty, novelty_signs
from ..evaluation.selective import LEVEL, confidence, independent_rows, least_confidence, rows_needed
from ..runs.held_out import HeldOut, load_arrays
from ..runs.record import Abstention

ANSWERED, UNSURE, NONE_OF_THESE, UNREADABLE = "answered", "unsure", "none of these", "unreadable"
KEEP_KNOWN = 0.95
READ_ROWS = 4096
_MORE_ROWS = "label more rows, or hold more of them out with --folds 5"


def cached_directions(cache: Cache, backbones: Sequence[str], positions: np.ndarray) -> np.ndarray:
    return directions([cache.features(name, rows=positions) for name in backbones])


def cached_distances(gaussians: Gaussians, cache: Cache, backbones: Sequence[str], positions: np.ndarray) -> np.ndarray:
    parts = np.array_split(positions, 1 + len(positions) // READ_ROWS)
    return np.concatenate([gaussians.distances(cached_directions(cache, backbones, part)) for part in parts])


class Abstainer:
    """Decides which rows get an answer. It refuses at once what the held-out rows cannot promise.

    `refitted` says that the head was fitted again after those rows were measured.
    """

    def __init__(
        self,
        run: Path,
        stored: Abstention | None,
        problem: Problem,
        max_error: float | None,
        keep_known: float | None,
        refitted: bool,
        progress: Progress,
    ) -> None:
        _refuse_unfit(problem, max_error, keep_known)
        if stored is None:
            raise FeatcacheError(
                f"The run {run} is from a release that kept no held-out rows for --max-error and --none-of-these; "
                "train it again."
            )
        self._problem, self._progress = problem, progress
        self._gaussians: Gaussians | None = None
        self._most_novelty, self._least_confidence = np.inf, -np.inf
        rows = load_arrays(run, HeldOut, stored.held_out)
        if not len(rows):
            raise FeatcacheError(
                f"The run {run} has no held-out row that shares no group with a training row, so no threshold can be "
                "set; train it again with --folds 5, or with validation rows of other subjects."
            )
        if keep_known is not None:
            self._gaussians, known = load_arrays(run, Gaussians, str(stored.gaussians)), rows.only(rows.known)
            self._usual = known.signs.T
            self._most_novelty = self._novelty_threshold(known, keep_known)
            rows = rows.only(novelty(rows.signs.T, self._usual) <= self._most_novelty)  # the others get no answer
        if max_error is not None:
            self._least_confidence = self._confidence_threshold(rows, max_error)
        if refitted:
            progress.note("The head was fitted again with those rows afterwards, so this holds only approximately.")

    def columns(
        self, cache: Cache, positions: np.ndarray, margins: np.ndarray, guesses: list[str], with_scores: bool
    ) -> dict[str, Any]:
        """The output's columns for these rows of the cache. `prediction` is empty unless `status` is "answered"."""
        task, scores = self._problem.task, {}
        status = np.where(confidence(task, margins) >= self._least_confidence, ANSWERED, UNSURE).astype(object)
        if self._gaussians is not None:
            distances = cached_distances(self._gaussians, cache, self._problem.backbones, positions)
            scores["novelty"] = novelty(novelty_signs(task, distances, margins), self._usual)
            status[scores["novelty"] > self._most_novelty] = NONE_OF_THESE
        predictions = np.where(status == ANSWERED, np.array(guesses, object), "").tolist()
        return {"prediction": predictions, "status": status.tolist(), "guess": guesses} | (
            scores if with_scores else {}
        )

    def _novelty_threshold(self, known: HeldOut, share: float) -> float:
        usual = novelty(self._usual, self._usual) if len(known) else np.zeros(0)
        if (threshold := most_novelty(usual, _independent(known), share)) is None:
            raise FeatcacheError(
                f"Keeping {_percent(share)} of the known images takes {np.ceil(share / (1 - share) - 1e-6):,.0f} "
                f"independent held-out rows, and this run has {_counted(known)}; lower --keep-known, {_MORE_ROWS}."
            )
        self._progress.note(
            f'"None of these" is set to keep {_percent(share)} of known images, on {_counted(known, " held-out rows")}.'
        )
        return threshold

    def _confidence_threshold(self, rows: HeldOut, rate: float) -> float:
        def threshold_at(rate: float) -> float | None:
            return least_confidence(rows.confidence, rows.wrong, rows.groupings, rate)

        if (threshold := threshold_at(rate)) is None:
            higher = (percent / 100 for percent in range(1, 100) if percent / 100 > rate)
            possible = next((each for each in higher if threshold_at(each) is not None), None)
            cause = f"even the surest answers on its {_counted(rows, ' held-out rows')} do not show so low a rate"
            if _independent(rows) < rows_needed(rate):
                cause = f"that takes {rows_needed(rate):,} independent held-out rows, and it has {_counted(rows)}"
            fix = f"ask for --max-error {possible:g}, " if possible else ""
            raise FeatcacheError(
                f"This run cannot promise an error rate of {_percent(rate)}, as {cause}; {fix}{_MORE_ROWS}."
            )
        self._progress.note(
            f"With {1 - LEVEL:.0%} confidence, at most {_percent(rate)} of the answers are wrong for images like the "
            f"{_counted(rows, ' held-out rows')}, of which {(rows.confidence >= threshold).mean():.0%} get an answer."
        )
        return threshold


def _refuse_unfit(problem: Problem, max_error: float | None, keep_known: float | None) -> None:
    for option, value, example in (("--max-error", max_error, 0.05), ("--keep-known", keep_known, KEEP_KNOWN)):
        if value is not None and not (isinstance(value, Real) and 1e-9 < value < 1):
            raise FeatcacheError(
                f"{option} {value!r} is not a share between 0 and 1; write {_percent(example)} as {example}."
            )
    if problem.task.ranks and max_error is not None:
        raise FeatcacheError("A retrieval run gives similarities, which are never right or wrong; drop --max-error.")
    if problem.task.paired and keep_known is not None:
        raise FeatcacheError("This run matches images with texts, so it has no classes; drop --none-of-these.")


def _independent(rows: HeldOut) -> float:
    return float(independent_rows(rows.groupings)[-1]) if len(rows) else 0


def _counted(rows: HeldOut, unit: str = "") -> str:
    worth = int(_independent(rows) + 1e-6)
    return f"{len(rows):,}{unit}" + f" (in groups, so worth {worth:,})" * (worth < len(rows))


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
