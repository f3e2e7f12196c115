"""The page that compares runs. Scores are set against each other only where the rows and the metric are the same."""

from collections.abc import Sequence

from ..runs import Run, result_tables
from ..runs.paper_tables import across_runs
from ..runs.record import Gain
from ..runs.result_tables import TextTable
from . import answer
from .answer import Finding
from .evidence import Evidence
from .pages import render
from .run_page import subject


class Comparison:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = dict(zip(_names(runs), map(Evidence, runs), strict=True))
        self.table = across_runs({name: evidence.record for name, evidence in self.runs.items()})
        self.groups: list[list[str]] = []
        for name, evidence in self.runs.items():
            alike = (group for group in self.groups if not _mismatch(self.runs[group[0]], evidence))
            if group := next(alike, None):
                group.append(name)
            else:
                self.groups.append([name])

    @property
    def findings(self) -> list[Finding]:
        found = [self._contest(name, group[0]) for group in self.groups for name in group[1:]]
        found.sort(key=lambda finding: finding.verdict != "better")
        if len(self.groups) == 1:
            return found
        first, *others = (group[0] for group in self.groups)
        reasons = (f"{name} and {first} {_mismatch(self.runs[first], self.runs[name])}." for name in others)
        claim = "These runs cannot all be compared" if found else "These runs cannot be compared"
        return [Finding(claim, " ".join([*reasons, "A difference between their scores says nothing."])), *found]

    def render(self) -> str:
        rows = [
            [
                name,
                subject(evidence.record),
                result_tables.scored_rows(evidence.record),
                " ".join(evidence.record.notes),
            ]
            for name, evidence in self.runs.items()
        ]
        return render(
            "comparison.html",
            findings=self.findings,
            subject=f"{len(self.runs)} runs",
            together=self.table,
            sections=[self._section(group) for group in self.groups],
            runs=TextTable(["Run", "Data", "Scored on", "Notes"], rows, 4),
        )

    def _title(self, run: str) -> str:
        return f"{self.runs[run].winner.name} of {run}"

    def _contest(self, name: str, first: str) -> Finding:
        winner, record = self.runs[name].winner, self.runs[name].record
        gain = winner.over(self.runs[first].winner)
        grounds = (
            "Each run is represented by the variant that predict uses. "
            f"On the same {result_tables.scored_rows(record)}, "
            f"{self._title(name)} scores {100 * winner.score:.1f}% {result_tables.metric_name(record)}, "
            f"{answer.difference(gain, self._title(first))}."
        )
        if record.refitted or self.runs[first].record.refitted:
            grounds += " The scores are from before any final fit on all labelled rows."
        if gain is not None and gain.low is None:
            grounds += " An interval needs enough groups of rows, and both runs must have grouped them alike."
        return Finding(answer.contest(self._title(name), self._title(first), gain), grounds, answer.verdict(gain))

    def _section(self, group: list[str]) -> tuple[str, str, TextTable, list[Gain | None]]:
        """The title, caption, table and gains for runs that can be compared."""
        first = self.runs[group[0]]
        # Head, medium and tail follow each run's own training rows, so they may mean other classes.
        grouped = all(self.runs[name].record.groups == first.record.groups for name in group)
        columns, titles = result_tables.score_columns(first.record)
        columns = columns if grouped else ["all"]
        rows, gains = [], []
        for name in group:
            for contender in self.runs[name].ranked:
                gains.append(None if contender is first.winner else contender.over(first.winner))
                gain = "baseline" if contender is first.winner else result_tables.gain_text(gains[-1])
                rows.append([name, contender.name, *result_tables.cells(contender.result.scores, columns), gain])
        header = ["Run", "Variant", *(titles[column] for column in columns), "Gain [95% interval]"]
        caption = f"Scores in percent, compared by {result_tables.metric_name(first.record)}. Gains are over "
        caption += f"{self._title(group[0])}. Within a run, the best on validation comes first."
        title = f"{', '.join(group)}: {result_tables.scored_rows(first.record)}"
        return title, caption, TextTable(header, rows, 2), gains


def _mismatch(one: Evidence, other: Evidence) -> str | None:
    if (one.record.task, one.record.split) != (other.record.task, other.record.split):
        return "were scored on different rows"
    if len({(record.splits, record.splits > 1 and record.fingerprint) for record in (one.record, other.record)}) > 1:
        return "were scored on different splits"
    columns = [*one.record.task.inputs, "label"]
    ours, theirs = one.rows[columns], other.rows[columns]
    if not ours.equals(theirs):
        if ours["image"].equals(theirs["image"]) and not ours["label"].equals(theirs["label"]):
            return "were scored against different labels"
        reordered = sorted(ours.to_numpy().tolist()) == sorted(theirs.to_numpy().tolist())
        return "have their rows in different orders" if reordered else "were scored on different rows"
    return None if one.record.metric == other.record.metric else "were scored by different metrics"


def _names(runs: Sequence[Run]) -> list[str]:
    """The folders' names, numbered if any two are the same."""
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [f"{name} ({n})" for n, name in enumerate(names, 1)]
