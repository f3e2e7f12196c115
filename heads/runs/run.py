"""Reading a run. Nothing in it is executed."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from featcache.data.readers.reading import read_table
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.tasks import TASKS

from . import result_tables
from .record import FORMAT, Record, Result

RECORD = "run.json"
REPORT = "report.html"
PREDICTIONS = "predictions.csv"
FINAL = "final"
"""The folder of a final head, inside its variant's."""


def open_run(path: str | Path) -> "Run":
    """Open the folder that `train_heads` wrote."""
    path = Path(path)
    if not (path / RECORD).is_file():
        raise FeatcacheError(f"There is no run at {path}; give the folder that `featcache train-heads` wrote.")
    try:
        content = json.loads((path / RECORD).read_bytes())
        if content["format"] > FORMAT:
            raise FeatcacheError(
                f"The run {path} has format {content['format']}, and this featcache reads up to {FORMAT}; upgrade it."
            )
        for result in content["results"] if content["format"] == 1 else ():
            _add_hooks_to_format_1(result)
        return Run(path, TypeAdapter(Record).validate_python(content))
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(path / RECORD) from None


def _add_hooks_to_format_1(result: dict[str, Any]) -> None:
    """Format 1 does not record what a head can show. Only two heads of that release showed anything of their own."""
    result["explains"] = result["head"] in ("cmltnet", "igfe") and not (result["own_head"] or result["failure"])
    if result["explains"] and result["head"] == "cmltnet":
        later = {"align": [], "infer": ["Inferred"], "fused": ["Inferred", "Fused"]}[result["config"]["branch"]]
        result["spaces"] = ["Visual", "Semantic", "Aligned", *later]


def damaged(file: Path) -> FeatcacheError:
    return FeatcacheError(f"{file} is missing or damaged; copy the run again, or train it again.")


@dataclass(frozen=True)
class Run:
    path: Path
    record: Record

    def __repr__(self) -> str:
        return result_tables.markdown(self.record)

    @property
    def results(self) -> pd.DataFrame:
        """A row for each variant, with every score in percent."""
        return result_tables.results_frame(self.record)

    @property
    def per_class(self) -> pd.DataFrame:
        """A row for each class, with its training rows, its group, and each variant's score in percent."""
        return result_tables.class_frame(self.record)

    def predictions(self, columns: list[str] | None = None) -> pd.DataFrame:
        """The scored rows as text, with a column `prediction:NAME` for each variant; or only some `columns`."""
        try:
            return pd.read_csv(self.path / PREDICTIONS, usecols=columns, dtype=str, na_filter=False)
        except (OSError, ValueError):
            raise damaged(self.path / PREDICTIONS) from None

    def variant(self, name: str | None = None) -> Result:
        """The variant called `name`.

        The default is `auto`, unless the run has none or another is clearly better on validation.
        """
        results = {result.name: result for result in self.record.results}
        if (name := self.record.chosen if name is None else name) is None:  # format 1 did not record its choice
            return choose(self.record.results, partial(is_far_ahead, self.record.rows["val"]))
        if name not in results:
            raise unknown(f"variant in {self.path} called", name, results)
        if results[name].failure:
            raise FeatcacheError(f"The variant {name!r} has no weights, as {results[name].failure}; choose another.")
        return results[name]

    def read_table(
        self,
        data: str | Path | pd.DataFrame,
        root: str | Path | None = None,
        columns: Mapping[str, str] | None = None,
        progress: Progress = Progress(),
        encoding: str | None = None,
    ) -> Table:
        """Read a table of new images. Its labels are not used, so a row may have several whatever the run's task."""
        task = self.record.task
        if task.exclusive and (isinstance(data, pd.DataFrame) or not Path(data).expanduser().is_dir()):
            task = TASKS["multi"]
        task = TASKS["pairs"] if task.ranks else task  # or its NO rows would be left out
        columns = columns if task.paired else {"label": "none", **(columns or {})}
        root = Path(root) if root else None
        return read_table(data, root=root, columns=columns, task=task, encoding=encoding, progress=progress)

    def folder(self, result: Result) -> Path:
        return variant_folder(self.path, [each.name for each in self.record.results].index(result.name))


def choose(results: Iterable[Result], is_clearly_better: Callable[[Result, Result], bool]) -> Result:
    """The variant to predict with.

    Among many variants, the best on validation is often only the luckiest. So `auto` is chosen unless the best is
    clearly better than it.
    """
    trained = [result for result in results if result.failure is None]
    best = result_tables.best(trained)
    automatic = [result for result in trained if result.head == "auto" and not result.own_head]
    default = result_tables.best(automatic or trained)
    return best if best is default or is_clearly_better(best, default) else default


def is_far_ahead(rows: int, result: Result, other: Result) -> bool:
    """Whether `result` leads by more than chance explains on this many validation rows. Used without an interval."""
    return result_tables.on_validation(result) - result_tables.on_validation(other) > 1.96 * (0.5 / max(rows, 1)) ** 0.5


def variant_folder(run: Path, position: int) -> Path:
    """Folders are numbered, because a variant's name is the user's text and need not be a safe file name."""
    return run / "variants" / str(position)
