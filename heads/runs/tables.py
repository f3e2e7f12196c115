"""A run's results as tables: for the terminal, Markdown, LaTeX and pandas. Users' text stays text in each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from featcache.heads.runs.record import Gain, Record, Result, Spread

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
_LATEX = {char: "\\" + char for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class TextTable:
    header: list[str]
    rows: list[list[str]]
    names: int = 1
    """How many leading columns hold names rather than numbers."""


def on_validation(result: Result) -> float:
    return result.scores["val"].mean if "val" in result.scores else 0


def best(results: Iterable[Result]) -> Result:
    """The first of the trained variants that are best on validation."""
    trained = (result for result in results if result.failure is None)
    return max(trained, key=on_validation)


def score_columns(record: Record) -> tuple[list[str], dict[str, str]]:
    """The scores that a table shows, and the title of any score."""
    if record.task == "pairs":
        return ["macro-f1", "f1-no", "f1-yes", "accuracy", "map", "roc-auc"], TITLES | {"map": "AP"}
    return ["all", "head", "medium", "tail"], TITLES


def text_tables(record: Record) -> list[TextTable]:
    """The main table, then the breakdown by a column if there is one."""
    columns, titles = score_columns(record)
    main = ["val"] * (record.split == "test") + columns + ["unseen"] * (record.rows["seen"] > 0)
    header = ["Variant", *(titles[column] for column in main)]
    rows = [[r.name, *(["diverged"] * len(main) if r.failure else cells(r.scores, main))] for r in record.results]
    if len(rows) > 1:
        header.append("Gain [95% interval]")
        for row, result in zip(rows, record.results, strict=True):
            row.append("baseline" if result.name == record.baseline else gain_text(result.gain))
    tables = [TextTable(header, rows)]
    if record.by is not None:
        rows = [[r.name, value, *cells(s, columns)] for r in record.results for value, s in r.by_group.items()]
        tables.append(TextTable(["Variant", record.by, *(titles[column] for column in columns)], rows, 2))
    return tables


def caption(record: Record) -> str:
    split = "test" if record.split == "test" else "validation"
    text = f"{TITLES[record.metric]} (%) on {record.rows[record.split]:,} {split} rows"
    if record.task == "pairs":
        text = (
            f"Scores (%) on {record.rows[record.split]:,} {split} pairs, chosen and compared by {TITLES[record.metric]}"
        )
    if max(len(result.repeats) for result in record.results) > 1:
        seeds, folds = record.plan["seeds"], record.plan["folds"]
        over = [f"{seeds} seeds"] * (seeds > 1) + [f"{folds} folds"] * bool(folds and record.split == "test")
        text += f"; mean ± standard deviation over {' and '.join(over)}" * bool(over)
    if record.task != "pairs":
        low, high = record.bounds
        text += f". Head classes have over {high:,} training rows, tail classes under {low:,}"
    return text + "."


def gain_text(gain: Gain | None) -> str:
    return "n/a" if gain is None else f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]"


def markdown(record: Record) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_<>|&~$]|\](?=[(\[:]))", r"\\\1", " ".join(text.split()))

    parts = [escape(caption(record))]
    for table in text_tables(record):
        rule = ["---"] * table.names + ["---:"] * (len(table.header) - table.names)
        lines = ("| " + " | ".join(map(escape, row)) + " |" for row in (table.header, rule, *table.rows))
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, *map(escape, record.notes)]) + "\n"


def latex(record: Record) -> str:
    """Tables for the booktabs package."""

    def escape(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))

    lines = []
    for table in text_tables(record):
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (table.header, *table.rows))
        alignment = "l" * table.names + "r" * (len(table.header) - table.names)
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{escape(caption(record))}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def results_frame(record: Record) -> pd.DataFrame:
    rows = []
    for result in record.results:
        row: dict[str, object] = {}
        for name, spread in result.scores.items():
            row |= {name: 100 * spread.mean, f"{name} std": None if spread.std is None else 100 * spread.std}
        if gain := result.gain:
            row |= {"gain": 100 * gain.mean, "gain low": 100 * gain.low, "gain high": 100 * gain.high}
        rows.append(row)
    return pd.DataFrame(rows, pd.Index([result.name for result in record.results], name="variant"), dtype=float)


def class_frame(record: Record) -> pd.DataFrame:
    index = pd.Index(record.classes, name="class")
    scores = {
        result.name: pd.Series(result.by_class, index, float) * 100 for result in record.results if result.by_class
    }
    facts = pd.DataFrame({"training rows": record.counts, "group": record.groups}, index)
    return pd.concat([facts, pd.DataFrame(scores)], axis=1)


def cells(scores: Mapping[str, Spread], columns: Iterable[str]) -> list[str]:
    def cell(spread: Spread) -> str:
        return f"{100 * spread.mean:.1f}" + ("" if spread.std is None else f" ± {100 * spread.std:.1f}")

    return [cell(scores[column]) if column in scores else "n/a" for column in columns]
