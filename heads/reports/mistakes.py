"""Where the winner goes wrong: the classes that it confuses, and the rows on which it is surest and wrong."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .evidence import Contender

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
    given, missed = _wrong(contender)
    both = missed["column"].rename("true").to_frame().join(given["column"].rename("given"), how="inner")
    counts = both.groupby(["true", "given"]).size()
    return counts.sort_values(ascending=False, kind="stable").reset_index(name="rows")


def worst(contender: Contender) -> dict[str, list[Mistake]]:
    """Galleries by title. A class that training lacked has no score, and is no mistake of the head's."""
    evidence, record, (given, missed) = contender.evidence, contender.evidence.record, _wrong(contender)
    if record.task.exclusive:
        lead = given.assign(sureness=given["sureness"] - missed["sureness"])
        galleries = {"Surest of the wrong class": (lead, "taken for {}", SHOWN)}
    else:
        pairs = record.task.paired
        titles = ("NO taken for YES", "YES taken for NO") if pairs else ("Labels wrongly given", "Labels missed")
        missed = missed.assign(sureness=-missed["sureness"])
        galleries = {
            titles[0]: (given, "taken for YES" if pairs else "given {}", SHOWN // 2),
            titles[1]: (missed, "taken for NO" if pairs else "missed {}", SHOWN // 2),
        }

    found = {}
    for title, (wrong, error, count) in galleries.items():
        wrong = wrong[np.isfinite(wrong["sureness"])].sort_values("sureness", ascending=False, kind="stable")
        shown = evidence.rows.iloc[wrong.index].assign(column=wrong["column"].to_numpy())
        found[title] = [
            Mistake(
                row["image"],
                row["label"].replace("|", ", "),
                error.format(record.classes[row["column"]]),
                row["text"] if record.task.paired else "",
            )
            for row in shown.drop_duplicates("image").head(count).to_dict("records")
        ]
    return {title: mistakes for title, mistakes in found.items() if mistakes}


def _wrong(contender: Contender) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The classes wrongly given, and those missed, by row: each one's `column`, and its margin as `sureness`."""
    truth = contender.evidence.truth
    rows, columns = np.divmod(np.flatnonzero(truth != contender.decisions), truth.shape[1])
    cells = pd.DataFrame({"column": columns, "sureness": contender.margins[rows, columns]}, rows)
    return cells[~truth[rows, columns]], cells[truth[rows, columns]]
