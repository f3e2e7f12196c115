"""What an audit found: its table, and the summary that the terminal, the page and a notebook share."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ..reports.answer import Finding, Verdict
from ..reports.pages import render

WRONG, OUTLIER = "wrong label", "outlier"
MIXED_LABELS, MIXED_SPLITS = "copies with different labels", "copies in different splits"
UNJUDGED = "only group of its class"
"""These are the entries of the column `problems`."""
ROUGH = 0.5
"""If fewer labels than this can be predicted, wrong labels are hard to tell from the model's own mistakes."""


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    table: pd.DataFrame
    """A row for each of the cache's, in its order. docs/audit.md lists the columns."""
    path: Path | None = None
    page: Path | None = None
    """Where the table and the page were written, if they were."""

    def having(self, problem: str) -> pd.DataFrame:
        """The rows that have this entry in `problems`."""
        return self.table[self.table["problems"].str.contains(problem, regex=False)]

    @property
    def findings(self) -> list[Finding]:
        return [self._labels(), self._copies(), self._outliers(), *self._next()]

    @property
    def summary(self) -> list[str]:
        return [f"{finding.claim}. {finding.grounds}".strip() for finding in self.findings]

    def __repr__(self) -> str:
        return "\n".join(self.summary)

    def _repr_html_(self) -> str:
        notes = [f"See {self.page}"] if self.page else []
        return render("summary.html", findings=self.findings, caption="", tables=[], notes=notes)

    def _labels(self) -> Finding:
        suspect, unjudged = self.having(WRONG), self.having(UNJUDGED)
        probabilities = self.table["wrong_label"].drop(unjudged.index).dropna()
        if probabilities.empty:
            return Finding("No label was judged", "That takes two classes, with several groups of images in one.")
        grounds = [f"The probabilities add up to about {counted(probabilities.sum(), 'wrong label')}."]
        if (matching := (self.table["label"] == self.table["looks_like"])[probabilities.index].mean()) < ROUGH:
            grounds.append(f"They are rough, as the other images predict only {matching:.0%} of the labels.")
        if tests := (suspect["split"] != "train").sum():
            grounds.append(f"Among the suspects, {counted(tests, 'held-out row')} must be judged by eye.")
        if len(unjudged):
            grounds.append(f"{counted(len(unjudged), 'row')} could not be judged, as no other group has the class.")
        verb = "is" if len(suspect) == 1 else "are"
        claim = f"{len(suspect):,} of {counted(len(probabilities), 'label')} {verb} probably wrong"
        return Finding(
            claim if len(suspect) else "No label is likely to be wrong", " ".join(grounds), _verdict(len(suspect))
        )

    def _copies(self) -> Finding:
        numbers = self.table["copy_set"]
        if not numbers.count():
            return Finding("No near copies were found", "", "better")
        labels, splits = (self.having(problem)["copy_set"].nunique() for problem in (MIXED_LABELS, MIXED_SPLITS))
        claim = f"{numbers.count():,} rows form {counted(numbers.nunique(), 'set')} of near copies"
        grounds = f"The labels differ in {counted(labels, 'set')}, and the splits in {counted(splits, 'set')}."
        return Finding(claim, grounds, _verdict(labels + splits))

    def _outliers(self) -> Finding:
        if not self.table["outlier"].count():
            return Finding("Outliers were not looked for", "There are too few images to say what is usual.")
        if not (count := len(self.having(OUTLIER))):
            return Finding("No image is far from every class", "", "better")
        claim = f"{counted(count, 'image')} {'is' if count == 1 else 'are'} far from every class"
        return Finding(claim, "An outlier may be junk, of a class that the table lacks, or only unusual.", "worse")

    def _next(self) -> list[Finding]:
        if not (count := self.table["label_next"].count()):
            return []
        claim = f"Label {count:,} of the {counted((self.table['label'] == '').sum(), 'unlabelled image')} next"
        return [Finding(claim, "The column label_next ranks them, for variety and for rare classes.")]


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def _verdict(problems: int) -> Verdict:
    return "worse" if problems else "better"
