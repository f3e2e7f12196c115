"""Where the winner goes wrong: the classes that it confuses, and the rows on which it is surest and wrong."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from featcache.heads.reports.evidence import Contender

SHOWN = 12


@dataclass(frozen=True)
class Mistake:
    image: str
    label: str
    error: str
    text: str


def confusions(contender: Contender) -> pd.DataFrame:
    """How many `rows` miss the class `true` and are wrongly given the class `given`; the commonest first.

    Classes are positions in the run's list.
    """
    truth, decisions = contender.evidence.truth, contender.decisions
    missed = pd.DataFrame(np.argwhere(truth & ~decisions), columns=["row", "true"])
    added = pd.DataFrame(np.argwhere(decisions & ~truth), columns=["row", "given"])
    counts = missed.merge(added, on="row").groupby(["true", "given"]).size()
    return counts.sort_values(ascending=False, kind="stable").reset_index(name="rows")


def worst(contender: Contender) -> dict[str, list[Mistake]]:
    """Galleries by title. A class that training lacked has no score, and is no mistake of the head's."""
    evidence, margins, decisions = contender.evidence, contender.margins, contender.decisions
    truth, record = evidence.truth, evidence.record
    wrong = (truth != decisions) & np.isfinite(margins)
    if record.task == "single":
        right = np.where(truth, margins, -np.inf).max(1, keepdims=True)
        sureness = margins - np.where(np.isfinite(right), right, np.inf)
        galleries = {"Surest of the wrong class": (wrong & decisions, sureness, "taken for {}", SHOWN)}
    else:
        pairs = record.task == "pairs"
        titles = ("NO taken for YES", "YES taken for NO") if pairs else ("Labels wrongly given", "Labels missed")
        galleries = {
            titles[0]: (wrong & decisions, margins, "taken for YES" if pairs else "given {}", SHOWN // 2),
            titles[1]: (wrong & truth, -margins, "taken for NO" if pairs else "missed {}", SHOWN // 2),
        }

    found = {}
    for title, (cells, sureness, error, count) in galleries.items():
        sureness = np.where(cells, sureness, -np.inf)
        rows = evidence.rows.assign(sureness=sureness.max(1), column=sureness.argmax(1))
        rows = rows[np.isfinite(rows["sureness"])].sort_values("sureness", ascending=False, kind="stable")
        found[title] = [
            Mistake(
                row["image"],
                row["label"].replace("|", ", "),
                error.format(record.classes[row["column"]]),
                row["text"] if record.task == "pairs" else "",
            )
            for row in rows.drop_duplicates("image").head(count).to_dict("records")
        ]
    return {title: mistakes for title, mistakes in found.items() if mistakes}
