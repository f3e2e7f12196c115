"""Whether the class names tell the text towers anything. Codes such as sp_014 do not, and heads then lack that help."""

from collections.abc import Iterator

import numpy as np

from featcache.data.tables.name_lists import count_names, multi_hot

from ..data.needs import towers
from ..data.study import Study
from ..evaluation.metrics import Outcome

MOST_ROWS = 5000
LEAST_GAIN, MOST_TIMES = 0.1, 5
"""Accuracy is at chance if it gains less than this share of the way to 1, and is also under so many times chance.

A test of significance would not do: a class's images are alike, so a code that happens to suit one suits them all.
"""
LEAST_AUC = 0.625
"""For several labels a row. Made-up codes reached 0.57 on 18 labels, and their real names 0.88."""


def on_class_names(study: Study) -> Iterator[str]:
    """A note if no tower's zero-shot is better than chance on the training rows."""
    cache, rows = study.cache, study.training
    if study.task.paired or not (aligned := towers(cache, cache.backbones)):
        return
    rows = rows.sample(min(len(rows), MOST_ROWS), random_state=0)
    classes = count_names(rows["label"]).index.tolist()
    truth, scores = multi_hot(rows["label"], classes), []
    for tower in aligned:
        names, found = cache.class_vectors(tower, classes)
        if not found.all() or len(classes) < 1 + study.task.exclusive:
            return
        cosines = _unit(cache.features(tower, rows=rows.index)) @ _unit(names).T
        outcome = Outcome.of(study.task, truth, cosines)
        scores.append(outcome.score(study.task, "balanced-accuracy" if study.task.exclusive else "roc-auc"))
    title, chance = ("balanced accuracy", 1 / len(classes)) if study.task.exclusive else ("ROC AUC", 0.5)
    least = min(chance + LEAST_GAIN * (1 - chance), MOST_TIMES * chance) if study.task.exclusive else LEAST_AUC
    if max(scores) < least:
        yield (
            f"The class names tell the text tower next to nothing: zero-shot has a {title} of {100 * max(scores):.1f} "
            f"on training rows, and chance is {100 * chance:.1f}. If the classes are codes, give names or "
            "descriptions with `featcache extract --class-names FILE`."
        )


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
