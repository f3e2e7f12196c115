"""What a paper's tables hold: a row for each variant, few columns, and the best of each column marked.

They leave out what does not fit one column of a paper, which is the validation scores and the ends of the intervals.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import PureWindowsPath

import pandas as pd

from . import result_tables
from .record import Gain, Record, Result, Spread
from .result_tables import TextTable

MOST_SCORES = 4
MOST_VALUES = 12
"""Of the column of a breakdown."""
SHORT_TITLES = {"medium": "Med.", "accuracy": "Acc.", "roc-auc": "AUC"}
SHORT_TITLES |= {"mean-recall": "Mean R", "to-image-1": "Image R@1", "to-text-1": "Text R@1"}
BOLD = " The best of each column is in bold."

Cell = Spread | Gain | str


@dataclass(frozen=True)
class Column:
    header: tuple[str, ...]
    """A text for each of the table's header lines."""
    cells: Mapping[str, Cell]
    """By variant. A variant that is missing here was not trained for this column."""

    @property
    def best(self) -> set[str]:
        """The variants with the highest score as it is printed, so that equal numbers look alike."""
        shown = {name: round(100 * cell.mean, 1) for name, cell in self.cells.items() if isinstance(cell, Spread)}
        return {name for name in shown if shown[name] == max(shown.values())} if len(shown) > 1 else set()


@dataclass(frozen=True)
class PaperTable:
    caption: str
    label: str
    corner: tuple[str, ...]
    """What each header line has above the variants' names."""
    columns: Sequence[Column]
    uses: Mapping[str, str] = field(default_factory=dict)
    """What a variant learned from beside images and labels."""

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(name for column in self.columns for name in column.cells))

    def as_text(self) -> TextTable:
        def text(cell: Cell) -> str:
            if isinstance(cell, Gain):
                return result_tables.gain_text(cell)
            return cell if isinstance(cell, str) else result_tables.spread_text(cell)

        names = self.variants
        rows = [[name, *(text(column.cells.get(name, "n/a")) for column in self.columns)] for name in names]
        bold = {(names.index(name), place) for place, column in enumerate(self.columns, 1) for name in column.best}
        return TextTable(["Variant", *map(self._title, self.columns)], rows, bold=frozenset(bold))

    def as_frame(self) -> pd.DataFrame:
        """The scores in percent, unrounded, each with its standard deviation and the ends of its interval."""
        frames = []
        for column in self.columns:
            scores = {name: asdict(cell) for name, cell in column.cells.items() if isinstance(cell, Spread)}
            frame = pd.DataFrame(scores, ["mean", "std", "low", "high"], self.variants, float).T
            frames.append(frame.add_prefix(f"{self._title(column)} "))
        return 100 * pd.concat(frames, axis=1).rename_axis("variant")

    def _title(self, column: Column) -> str:
        first, *others = column.header
        named = (
            f"{kind.lower()}={text}" if kind else text
            for kind, text in zip(self.corner[1:], others, strict=True)
            if text
        )
        return "/".join([first, *named])


def paper_tables(record: Record) -> list[PaperTable]:
    """The run's main table, then the breakdown by a column if there is one."""
    main = _by_size(record) if len(record.sizes) > 1 else _by_score(record)
    return [main, _by_value(record)] if any(result.by_group for result in _largest(record)) else [main]


def across_runs(records: Mapping[str, Record]) -> PaperTable:
    """A column for each run, and for each size of a run. Each has its run's own metric."""
    kinds = {_kind(record.size) for record in records.values() if record.size}
    corner = ("Variant", *([""] if len(kinds) > 1 else kinds))
    columns, described = [], dict[str, list[str]]()
    for name, record in records.items():
        for size in record.sizes:
            header = (name, size if len(kinds) > 1 else size.partition("=")[2])[: len(corner)]
            columns.append(Column(header, _scores(r for r in record.results if r.size == size)))
        over = result_tables.repeated_over(record)
        text = f"{result_tables.metric_name(record)} (%) on {result_tables.scored_rows(record)}"
        text += f", for {record.refitted.name} from before its final fit" if record.refitted else ""
        described.setdefault(text + (over and f", ± the standard deviation over {over}"), []).append(name)
    caption = " ".join(f"{', '.join(names)}: {text}." for text, names in described.items()) + BOLD
    results = [result for record in records.values() for result in record.results]
    return PaperTable(caption, _label("runs", records.values()), corner, columns, _uses(results))


def _by_score(record: Record) -> PaperTable:
    (names, titles), results = result_tables.score_columns(record), record.results
    first = "all" if "all" in names else record.metric
    others = [name for name in names if name != first and any(name in result.scores for result in results)]
    others = sorted(others, key=lambda name: name in ("accuracy", "roc-auc"))[: MOST_SCORES - 1]
    others = ["to-image-1", "to-text-1"] if record.task.ranks and others else others
    columns = [Column((SHORT_TITLES.get(first, titles[first]),), _scores(results))]
    for name in others + ["unseen"] * (record.rows["seen"] > 0):
        means = {r.stem: Spread(r.scores[name].mean, None) for r in results if name in r.scores}
        columns.append(Column((SHORT_TITLES.get(name, titles[name]),), means))
    caption = result_tables.caption(record) + _settings(record, record.size) + BOLD * (len(results) > 1)
    if gains := {result.stem: result.gain for result in results if result.gain}:
        columns.append(Column(("Gain",), gains))
        baseline = next(result.stem for result in results if result.name == record.baseline)
        caption += f" Gains are over {baseline}"
        if any(gain.low is not None for gain in gains.values()):
            caption += "; * marks one whose paired 95% interval leaves out zero"
        caption += "."
    return PaperTable(caption, _run_label(record), ("Variant",), columns, _uses(results))


def _by_size(record: Record) -> PaperTable:
    columns = [
        Column((size.partition("=")[2],), _scores(result for result in record.results if result.size == size))
        for size in record.sizes
    ]
    caption = _opening(record, f"by {_kind(record.size).lower()}") + _settings(record, "") + BOLD
    return PaperTable(caption, _run_label(record), (_kind(record.size),), columns, _uses(record.results))


def _by_value(record: Record) -> PaperTable:
    results = [result for result in _largest(record) if result.by_group]
    values, counts = list(results[0].by_group), {key: rows["all"] for key, rows in results[0].rows_by_group.items()}
    shown = sorted(sorted(values, key=lambda value: -counts.get(value, 0))[:MOST_VALUES])
    columns = [
        Column(
            (value, f"{counts[value]:,}") if counts else (value,),
            {result.stem: result.by_group[value].get("all", "n/a") for result in results},
        )
        for value in shown
    ]
    caption = _opening(record, f"by {record.by}") + _settings(record, record.size) + BOLD * (len(results) > 1)
    if len(shown) < len(values):
        caption += f" The {len(shown)} commonest values are shown."
    corner = (str(record.by), record.task.unit.capitalize()) if counts else (str(record.by),)
    return PaperTable(caption, f"{_run_label(record)}-by", corner, columns, _uses(results))


def _largest(record: Record) -> list[Result]:
    return [result for result in record.results if result.size == record.size]


def _scores(results: Iterable[Result]) -> dict[str, Cell]:
    return {result.stem: "failed" if result.failure else result.scores.get("all", "n/a") for result in results}


def _uses(results: Iterable[Result]) -> dict[str, str]:
    """By variant. An input that it used in only some of its columns is said to be so."""
    by_variant: dict[str, list[list[str]]] = {}
    for result in results:
        if result.failure is None:
            by_variant.setdefault(result.stem, []).append(result.uses)
    return {
        name: ", ".join(
            used + " in some columns" * any(used not in uses for uses in columns)
            for used in dict.fromkeys(chain(*columns))
        )
        for name, columns in by_variant.items()
        if any(columns)
    }


def _kind(size: str) -> str:
    return size.partition("=")[0].capitalize()


def _opening(record: Record, division: str) -> str:
    spread = result_tables.spread_sentence(result_tables.repeated_over(record))
    return f"{result_tables.measured(record)}, {division}.{spread}{result_tables.estimate_sentence(record)}"


def _settings(record: Record, size: str) -> str:
    """The sentences on what the variants' names leave out."""
    tuned = dict.fromkeys(key for result in record.results for key in re.findall(r"([\w.]+)=", result.tuned))
    text = size and f" The training rows are thinned to {size}."
    return text + (f" Chosen on validation for each variant: {', '.join(tuned)}." if tuned else "")


def _run_label(record: Record) -> str:
    return _label(PureWindowsPath(record.cache).name, [record])


def _label(name: str, records: Iterable[Record]) -> str:
    """It depends on the data and the settings and not on the scores, so that a rerun keeps a paper's references."""
    experiments = [
        (record.fingerprint, record.plan, [(r.name, r.backbones, r.config, r.head_file) for r in record.results])
        for record in records
    ]
    key = hashlib.sha256(ascii(experiments).encode()).hexdigest()[:6]
    return "tab:" + "-".join([*re.findall("[a-z0-9]+", name.lower()), key])
