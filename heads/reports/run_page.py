"""The page of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

import numpy as np

from ..runs import result_tables
from ..runs.record import Record
from ..runs.result_tables import TextTable
from . import answer, figures, mistakes
from .charts import Figure
from .evidence import Evidence
from .pages import render

if TYPE_CHECKING:
    from PIL import Image


@dataclass
class Extras:
    """The costly parts, and a sentence in place of each that the page lacks."""

    thumbnails: Mapping[str, "Image.Image"] = field(default_factory=dict)
    spaces: Figure | None = None
    no_thumbnails: str = "The command “featcache report RUN” adds the images, and saves the figures as SVG and PDF."
    no_spaces: str = "The command “featcache report RUN” draws where CMLTNet puts a common and a rare class."


class RunPage:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        first = figures.precision_recall if evidence.record.task.paired else figures.classes
        drawn = (draw(evidence) for draw in (first, figures.breakdown, figures.training))
        self.figures = {figure.name: figure for figure in drawn if figure}
        self.mistakes = mistakes.worst(evidence.winner)

    def render(self, extras: Extras | None = None) -> str:
        evidence, record = self.evidence, self.evidence.record
        pairs = record.task.paired
        return render(
            "run.html",
            evidence=evidence,
            record=record,
            findings=answer.findings(evidence),
            subject=subject(record),
            caption=result_tables.caption(record),
            tables=result_tables.text_tables(record),
            gains=[result.gain for result in record.results],
            figures=self.figures,
            controls=self._controls() if pairs else None,
            classes=None if pairs else self._classes(),
            measure=figures.class_measure(evidence),
            confusions=None if pairs else self._confusions(),
            mistakes=self.mistakes,
            extras=extras or Extras(),
            has_cmltnet=bool(evidence.ours(["cmltnet"])),
            settings=_settings(record),
        )

    def _controls(self) -> tuple[TextTable, Sequence[object]] | None:
        controls, winner = self.evidence.ours(answer.ONE_SIDED), self.evidence.winner
        if not controls or winner in controls:
            return None
        gains = [winner.over(control) for control in controls]
        rows = [
            [
                control.name,
                answer.ONE_SIDED[control.result.head],
                f"{100 * control.score:.1f}",
                result_tables.gain_text(gain),
            ]
            for control, gain in zip(controls, gains, strict=True)
        ]
        return TextTable(["Control", "Answers by", "Score", f"Lead of {winner.name} [95% interval]"], rows, 2), gains

    def _classes(self) -> TextTable:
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

    def _confusions(self) -> TextTable:
        record, scored = self.evidence.record, self.evidence.truth.sum(0)
        rows = [
            [
                *(f"{record.classes[n]} ({record.groups[n]})" for n in (true, given)),
                f"{count:,}",
                f"{count / scored[true]:.0%}",
            ]
            for true, given, count in mistakes.confusions(self.evidence.winner).head(10).to_numpy()
        ]
        names = (
            ["True class", "Taken for"] if record.task.exclusive else ["Label missed", "Wrongly given in the same row"]
        )
        return TextTable([*names, "Rows", "Share of the class"], rows, 2)


def summary(evidence: Evidence) -> str:
    """The answer and the tables as a piece of HTML, for a notebook."""
    record = evidence.record
    values = {
        "caption": result_tables.caption(record),
        "tables": result_tables.text_tables(record),
        "notes": record.notes,
    }
    return render("summary.html", findings=answer.findings(evidence), **values)


def subject(record: Record) -> str:
    """The data in one line. Of a path only its last part is shown, since a report is for sending."""
    backbones = dict.fromkeys(name for result in record.results for name in result.backbones)
    classes = [] if record.task.paired else [f"{len(record.classes):,} classes"]
    parts = [PureWindowsPath(record.cache).name, record.task.long_name, *classes]
    return " · ".join([*parts, f"{record.rows['train']:,} training rows", ", ".join(backbones)])


def _settings(record: Record) -> TextTable:
    rows = []
    for result in record.results:
        settings = [*result.config.items(), *(result.tuning.settings.items() if result.tuning else ())]
        listed = [
            ", ".join(f"{key}={value}" for key, value in values if value not in (None, {}))
            for values in (settings, result.resolved.items())
        ]
        rows.append([result.name, result.head, "+".join(result.backbones), *listed])
    return TextTable(["Variant", "Head", "Backbones", "Settings", "As resolved"], rows, 5)
