"""The page of one run."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image

from ..runs import result_tables
from ..runs.record import Record
from ..runs.result_tables import TextTable
from . import answer, figures, mistakes, trust
from .evidence import ONE_SIDED, Evidence
from .pages import render
from .queries import example_queries


class RunPage:
    """What `templates/run.html` shows. `featcache report` adds `thumbnails`, and the t-SNE to `figures`."""

    no_thumbnails = "The command “featcache report RUN” adds the images, and saves the figures as SVG and PDF."
    no_spaces = "The command “featcache report RUN” draws a t-SNE of two classes in each space."

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.record, self.measure = evidence, evidence.record, figures.class_measure(evidence)
        self.mistakes = {} if self.record.task.ranks else mistakes.worst(evidence.winner)
        self.queries = example_queries(evidence.winner) if self.record.task.ranks else {}
        self.error_rates = trust.error_rates(evidence)
        self.thumbnails: dict[str, Image.Image] = {}
        drawn = {name: draw(evidence) for name, draw in figures.FIGURES.items()}
        self.figures = {name: figure for name, figure in drawn.items() if figure}
        """By the name of the figure's files, which is never text from a user or a run."""
        self.figures_of_heads: dict[str, list[str]] = {}
        """For the winner, and for the best variant of each other head, the names of the head's own figures."""
        best = {contender.result.head: contender.result for contender in (*evidence.ranked[::-1], evidence.winner)}
        for place, result in enumerate(self.record.results):
            for number, figure in enumerate(result.figures if result is best.get(result.head) else (), 1):
                self.figures[name := f"variant-{place}-{number}"] = figure
                self.figures_of_heads.setdefault(result.name, []).append(name)

    def render(self) -> str:
        return render("run.html", page=self, subject=subject(self.record), **_answer_and_tables(self.evidence))

    def controls(self) -> tuple[TextTable, Sequence[object]]:
        """The winner's lead over each control for pairs: as a table, and as the intervals to draw beside it."""
        controls, winner = self.evidence.controls, self.evidence.winner
        gains = [winner.over(control) for control in controls]
        rows = [
            [control.name, ONE_SIDED[control.result.head], f"{100 * control.score:.1f}", result_tables.gain_text(gain)]
            for control, gain in zip(controls, gains, strict=True)
        ]
        return TextTable(["Control", "Answers by", "Score", f"Lead of {winner.name} [95% interval]"], rows, 2), gains

    def classes(self) -> TextTable:
        evidence, record = self.evidence, self.evidence.record
        columns = [(c.name, figures.class_scores(c), "") for c in (evidence.rival, evidence.winner) if c]
        if evidence.rival:
            columns.append(("Gain", columns[1][1] - columns[0][1], "+"))
        scored = evidence.truth.sum(0)
        rows = [
            [record.classes[n], record.groups[n], f"{record.counts[n]:,}", f"{scored[n]:,}"]
            + ["n/a" if np.isnan(values[n]) else f"{values[n]:{sign}.1f}" for _, values, sign in columns]
            for n in np.argsort(-np.array(record.counts), kind="stable")
        ]
        return TextTable(["Class", "Group", "Training rows", "Scored rows", *(name for name, *_ in columns)], rows, 2)

    @cached_property
    def confusions(self) -> TextTable:
        record, scored = self.evidence.record, self.evidence.truth.sum(0)
        rows = [
            [
                *(f"{record.classes[n]} ({record.groups[n]})" for n in (true, given)),
                f"{count:,}",
                f"{count / scored[true]:.0%}",
            ]
            for true, given, count in mistakes.confusions(self.evidence.winner).head(10).to_numpy()
        ]
        return TextTable(["True class", "Predicted instead", "Rows", "Share of the class"], rows, 2)

    def settings(self) -> TextTable:
        rows = []
        for result in self.record.results:
            settings = [*result.config.items(), *(result.tuning.settings.items() if result.tuning else ())]
            listed = [
                ", ".join(f"{key}={value}" for key, value in values if value not in (None, {}))
                for values in (settings, result.resolved.items())
            ]
            rows.append([result.name, result.head, "+".join(result.backbones), *listed])
        return TextTable(["Variant", "Head", "Backbones", "Settings", "As resolved"], rows, 5)


def summary(evidence: Evidence) -> str:
    """The answer and the tables as a piece of HTML, for a notebook."""
    return render("summary.html", notes=evidence.record.notes, **_answer_and_tables(evidence))


def _answer_and_tables(evidence: Evidence) -> dict[str, Any]:
    caption, text_tables = result_tables.caption(evidence.tabled), result_tables.text_tables(evidence.tabled)
    return {"findings": answer.findings(evidence), "caption": caption, "tables": text_tables}


def subject(record: Record) -> str:
    """The data in one line. Of a path only its last part is shown, since a report is for sending."""
    backbones = dict.fromkeys(name for result in record.results for name in result.backbones)
    classes = [] if record.task.paired else [f"{len(record.classes):,} classes"]
    parts = [PureWindowsPath(record.cache).name, record.task.long_name, *classes]
    return " · ".join([*parts, f"{record.rows['train']:,} training rows", ", ".join(backbones)])
