"""Where the winner goes wrong: the classes that it confuses, and the rows on which it is most confident and wrong."""

from typing import Any

import numpy as np
import pandas as pd

from .evidence import Contender

SHOWN = 12


def confusions(contender: Contender) -> pd.DataFrame:
    """How many `rows` miss the class `true` and are wrongly given the class `given`; the commonest first.

    Classes are positions in the run's list.
    """
    given, missed = _wrong(contender)
    both = missed["column"].rename("true").to_frame().join(given["column"].rename("given"), how="inner")
    counts = both.groupby(["true", "given"]).size()
    return counts.sort_values(ascending=False, kind="stable").reset_index(name="rows")


def worst(contender: Contender) -> dict[str, list[Any]]:
    """Galleries by title. Each entry has the `image`, `label` and `text` of its row, and the `error` in words."""
    evidence, task, (given, missed) = contender.evidence, contender.evidence.record.task, _wrong(contender)
    if task.exclusive:  # the confidence is the lead over the true class; a class without training rows has no logit
        given = given.assign(margin=given["margin"] - missed["margin"])
    kinds = {"predicted": given, "missed": missed.assign(margin=-missed["margin"])}
    galleries = {}
    for title, (verb, wrong) in zip(task.mistake_titles, kinds.items(), strict=False):
        wrong = wrong[np.isfinite(wrong["margin"])].sort_values("margin", ascending=False, kind="stable")
        errors = [f"{verb} {evidence.record.classes[column]}" for column in wrong["column"]]
        shown = evidence.rows.iloc[wrong.index].assign(error=errors).drop_duplicates("image")
        galleries[title] = list(shown.head(SHOWN // len(task.mistake_titles)).itertuples())
    return {title: mistakes for title, mistakes in galleries.items() if mistakes}


def _wrong(contender: Contender) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The false positives and the false negatives, indexed by row, with the `column` and `margin` of each."""
    truth = contender.evidence.truth
    rows, columns = np.divmod(np.flatnonzero(truth != contender.decisions), truth.shape[1])
    cells = pd.DataFrame({"column": columns, "margin": contender.margins[rows, columns]}, rows)
    return cells[~truth[rows, columns]], cells[truth[rows, columns]]
