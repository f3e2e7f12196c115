"""A head's logits on some rows, and how good they are on validation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from featcache.accel.matmul import QuickLayers

from ..base import Head
from ..batch import Problem, Rows
from ..evaluation.metrics import Outcome
from ..evaluation.thresholds import choose_threshold
from .galleries import rank_rows

SCORING_ROWS = 512


class Failed(Exception):
    """One variant cannot be trained, but the sweep goes on.

    The message is the cause, as in "its loss is not finite".
    """


class Diverged(Failed):
    """The loss or the scores stopped being finite."""


@contextmanager
def failures_named() -> Iterator[None]:
    """Turn running out of memory into `Failed`. On a CPU and on Apple's GPUs, torch raises a plain RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        texts = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in texts):
            raise Failed("it ran out of memory") from None
        raise


@torch.no_grad()
def score_rows(head: Head, rows: Rows) -> np.ndarray:
    """[rows, classes] logits. The head is given no labels and no words."""
    head.eval()
    with QuickLayers():
        return finite(map(head.scores, rows.blind().batches(SCORING_ROWS, as_stored=head.as_stored)))


def validate(problem: Problem, rows: Rows, logits: np.ndarray) -> tuple[float, float]:
    """The problem's metric on labelled rows, and the threshold chosen on them."""
    assert rows.labels is not None
    truth = rows.labels.cpu().numpy()
    threshold = choose_threshold(problem.task, problem.metric, truth, logits)
    score = Outcome.of(problem.task, truth, logits - threshold).score(problem.task, problem.metric)
    return float(np.nan_to_num(score)), threshold


def ranked_rows(head: Head, rows: Rows) -> np.ndarray:
    """For retrieval, how the head ranks these rows among each other: see `runs/rankings.py`."""
    return rank_rows(head, rows, lambda scores: finite([scores]))


def validation_score(head: Head, rows: Rows) -> float:
    """The head's metric on labelled rows."""
    problem = head.problem
    if not problem.task.ranks:
        return validate(problem, rows, score_rows(head, rows))[0]
    assert rows.texts is not None
    items = torch.stack([rows.texts, rows.image_ids], 1).cpu().numpy()
    return Outcome.of(problem.task, items, ranked_rows(head, rows)).score(problem.task, problem.metric)


def finite(parts: Iterable[Tensor]) -> np.ndarray:
    logits = torch.cat(list(parts)).float().cpu().numpy()
    if not np.isfinite(logits).all():
        raise Diverged("its scores are not finite")
    return logits
