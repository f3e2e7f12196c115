"""A run's results as tables for the terminal, Markdown and pandas. Users' text is escaped in each format."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from .record import Gain, Record, Result, Spread

SIZES = ("head", "medium", "tail")
TITLES = {
    "val": "Val",
    "all": "All",
    "head": "Head",
    "medium": "Medium",
    "tail": "Tail",
    "unseen": "Unseen",
    "balanced-accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "macro-f1": "Macro-F1",
    "f1-no": "F1 NO",
    "f1-yes": "F1 YES",
    "map": "mAP",
    "roc-auc": "ROC AUC",
}
_PART_ROWS = "Rows: head / medium / tail"


@dataclass(frozen=True)
class TextTable:
    header: list[str]
    rows: list[list[str]]
    names: int = 1
    """How many leading columns hold names rather than numbers."""
    bold: frozenset[tuple[int, int]] = frozenset()
    """The row and column of each cell to set in bold."""


def on_validation(result: Result) -> float:
    return result.scores["val"].mean if "val" in result.scores else 0


def best(results: Iterable[Result]) -> Result:
    """The trained variant that is best on validation, or the first in a tie."""
    trained = (result for result in results if result.failure is None)
    return max(trained, key=on_validation)


def score_columns(record: Record) -> tuple[list[str], dict[str, str]]:
    """The names of the scores that a table shows, and the titles of all scores by name."""
    first, *others = record.task.columns
    extra = set(record.task.metrics_for(len(record.classes))) - {*record.task.metrics, record.metric}
    shown = [name for name in extra if any(name in result.scores for result in record.results)]
    sized = any(len(set(record.at(r).groups)) > 1 for r in record.results)  # balanced data has no head or tail
    return [first, *shown, *(name for name in others if sized or name not in SIZES)], {**TITLES, **record.task.titles}


def text_tables(record: Record) -> list[TextTable]:
    """The main table, then the breakdown by a column if there is one."""
    (columns, titles), results = score_columns(record), record.results
    main = ["val"] * (record.split == "test") + columns + ["unseen"] * (record.rows["seen"] > 0)
    names = [("Variant", [result.name for result in results]), *_differences(record)]
    numbers = []
    for column in main:
        numbers.append((titles[column], ["failed" if r.failure else cells(r.scores, [column])[0] for r in results]))
        if column in ("all", record.metric) and record.format > 1:
            numbers.append(("95% interval", [_range(result.scores.get(column)) for result in results]))
    if "tail" in columns and len({_part_rows(result.rows) for result in results if result.rows}) > 1:
        numbers.append((_PART_ROWS, [_part_rows(result.rows) for result in results]))
    if len(results) > len(record.sizes):
        gains = [
            "baseline" if result.name == record.baseline_of(result) else gain_text(result.gain) for result in results
        ]
        numbers.append(("Gain [95% interval]", gains))
    header, contents = zip(*names, *numbers, strict=True)
    tables = [TextTable(list(header), [list(row) for row in zip(*contents, strict=True)], len(names))]
    return tables if record.by is None else [*tables, _breakdown(record, record.by)]


def _breakdown(record: Record, by: str) -> TextTable:
    (columns, titles), rows = score_columns(record), []
    counted = any(result.rows_by_group for result in record.results)  # runs of release 0.2.0 have no counts
    counts = ["Rows", *[_PART_ROWS] * ("tail" in columns)] * counted
    for result in record.results:
        for value, scores in result.by_group.items():
            sizes = result.rows_by_group.get(value, {})
            shown = [f"{sizes.get('all', 0):,}", _part_rows(sizes)][: len(counts)]
            rows.append([result.name, value, *cells(scores, columns), *shown])
    return TextTable(["Variant", by, *(titles[column] for column in columns), *counts], rows, 2)


def _part_rows(rows: Mapping[str, int]) -> str:
    return " / ".join(f"{rows[part]:,}" for part in SIZES if part in rows) or "n/a"


def _differences(record: Record) -> Iterator[tuple[str, list[str]]]:
    """Columns that show what could make a comparison unfair: a different loss, tuning, or extra inputs."""
    results = record.results
    losses = [str(result.config.get("loss", "")) for result in results]
    if len(set(losses) - {""}) > 1 and not record.task.ranks:
        yield "Loss", losses
    if any(result.tuned for result in results):
        yield "Tuned", [result.tuned for result in results]
    if any(result.uses for result in results):
        yield "Also uses", [", ".join(result.uses) for result in results]


def _range(spread: Spread | None) -> str:
    if spread is None or spread.low is None or spread.high is None:
        return "n/a"
    return f"[{100 * spread.low:.1f}, {100 * spread.high:.1f}]"


def scored_rows(record: Record) -> str:
    rows = f"{record.rows[record.split]:,} {'test' if record.split == 'test' else 'validation'} {record.task.unit}"
    if record.task.ranks:
        each = " in each fold" * (record.split == "val" and record.validation == "folds")
        rows += f" (a gallery of {record.rows['images']:,} images and {record.rows['texts']:,} texts{each})"
    return f"{record.splits} splits with about {rows} each" if record.splits > 1 else rows


def metric_name(record: Record) -> str:
    title = score_columns(record)[1][record.metric]
    return title[0].lower() + title[1:] if title[1].islower() else title


def measured(record: Record) -> str:
    """The run's metric and its rows, as the start of a caption."""
    return f"{score_columns(record)[1][record.metric]} (%) on {scored_rows(record)}"


def repeated_over(record: Record) -> str:
    """What a standard deviation is taken over. It is empty if no score has one."""
    if record.splits > 1:
        return f"{record.splits} splits"
    if (draws := record.plan.get("draws", 1)) > 1:
        return f"{draws} draws of the training rows"
    repeats = [repeat for result in record.results for repeat in result.repeats]
    seeds, folds = len({repeat.seed for repeat in repeats}), len({repeat.fold for repeat in repeats})
    over = [f"{seeds} seeds"] * (seeds > 1) + [f"{folds} folds"] * (folds > 1 and record.split == "test")
    return " and ".join(over) if any(len(result.repeats) > 1 for result in record.results) else ""


def spread_sentence(over: str) -> str:
    """The sentence that explains ±, with a space before it; or nothing."""
    return over and f" A score with ± is the mean and standard deviation over {over}."


def estimate_sentence(record: Record) -> str:
    """The sentence that marks the scores of a variant with a final head, with a space before it; or nothing."""
    result = record.refitted
    return f" The scores of {result.name} are from before its final fit on all labelled rows." if result else ""


def caption(record: Record) -> str:
    columns, titles = score_columns(record)
    text = f"{measured(record)}."
    if "all" not in columns:
        text = f"Scores (%) on {scored_rows(record)}, chosen and compared by {titles[record.metric]}."
    text += spread_sentence(repeated_over(record))
    if "tail" in columns:
        low, high = record.bounds
        text += f" Head classes have over {high:,} training rows, and tail classes under {low:,}"
        if rows := next((r.rows for r in record.results if r.rows and r.size == record.size), None):
            text += (
                f"; head, medium and tail have {rows['head']:,}, {rows['medium']:,} and {rows['tail']:,} scored rows"
            )
        if len(record.sizes) > 1:
            text += f". That is at {record.size}; each size has its own head and tail"
        text += "."
    if seen := record.rows["seen"]:
        text += f" Unseen is the score on {record.rows[record.split] - seen:,} of the {record.task.unit}."
    return text + estimate_sentence(record)


def gain_text(gain: Gain | None) -> str:
    if gain is None or gain.low is None or gain.high is None:
        return "n/a" if gain is None else f"{100 * gain.mean:+.1f} [n/a]"
    return f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]"


def markdown(record: Record) -> str:
    return markdown_of(caption(record), text_tables(record), record.notes)


def markdown_of(caption: str, tables: Iterable[TextTable], notes: Iterable[str] = ()) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_<>|&~$]|\](?=[(\[:]))", r"\\\1", " ".join(text.split()))

    parts = [escape(caption)]
    for table in tables:
        rule = ["---"] * table.names + ["---:"] * (len(table.header) - table.names)
        header, *rows = ([escape(cell) for cell in row] for row in (table.header, *table.rows))
        for row, column in table.bold:
            rows[row][column] = f"**{rows[row][column]}**"
        parts.append("\n".join("| " + " | ".join(row) + " |" for row in (header, rule, *rows)))
    return "\n\n".join([*parts, *map(escape, notes)]) + "\n"


def results_frame(record: Record) -> pd.DataFrame:
    rows = []
    for result in record.results:
        row: dict[str, float | None] = {}
        for name, score in result.scores.items():
            row |= {name: score.mean, f"{name} std": score.std, f"{name} low": score.low, f"{name} high": score.high}
        if gain := result.gain:
            row |= {"gain": gain.mean, "gain low": gain.low, "gain high": gain.high}
        rows.append(row)
    frame = 100 * pd.DataFrame(rows, pd.Index([result.name for result in record.results], name="variant"), dtype=float)
    if record.refitted:
        frame["before final fit"] = [result.final is not None for result in record.results]
    return frame


def class_frame(record: Record) -> pd.DataFrame:
    index = pd.Index(record.classes, name="class")
    scores = {r.name: pd.Series(r.by_class, index, float) * 100 for r in record.results if r.by_class}
    facts = pd.DataFrame({"training rows": record.counts, "group": record.groups}, index)
    return pd.concat([facts, pd.DataFrame(scores)], axis=1)


def spread_text(spread: Spread) -> str:
    return f"{100 * spread.mean:.1f}" + ("" if spread.std is None else f" ± {100 * spread.std:.1f}")


def cells(scores: Mapping[str, Spread], columns: Iterable[str]) -> list[str]:
    return [spread_text(scores[column]) if column in scores else "n/a" for column in columns]
