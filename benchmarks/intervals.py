"""Simulates pairs of models on small test sets, and counts how often the 95% intervals give a wrong verdict.

    python benchmarks/intervals.py

In every case but the last the two models are equally good, so the interval of their difference should exclude zero in
about 5% of the trials. A model's own interval should miss its mean over all trials about as often.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from featcache.heads.evaluation.intervals import Estimate
from featcache.heads.evaluation.metrics import Jackknife, Outcome
from featcache.tasks import TASKS

LONG_TAIL = [60, 40, 20, 10, 6, 4, 3, 2, 2, 2, *[1] * 10]


class Trial(NamedTuple):
    task: str
    metric: str
    truth: np.ndarray
    groups: np.ndarray
    models: list[list[np.ndarray]]
    """The scores of each seed of each of the two models."""


Case = Callable[[np.random.Generator], Trial]


def classes(
    counts: list[int],
    metric: str = "balanced-accuracy",
    accuracies: tuple[float, float] = (0.6, 0.6),
    seeds: int = 1,
    seed_spread: float = 0,
    group_size: int = 1,
) -> Case:
    """Classes with `counts` groups each. A model is right or wrong about all the rows of a group together."""
    labels, one_hot = np.arange(len(counts)).repeat(counts), np.eye(len(counts), dtype=bool)

    def scores(rng: np.random.Generator, accuracy: float) -> np.ndarray:
        right = rng.random(len(labels)) < accuracy + seed_spread * rng.normal()
        wrong = (labels + rng.integers(1, len(counts), len(labels))) % len(counts)
        return one_hot[np.where(right, labels, wrong)].astype(float).repeat(group_size, axis=0)

    def trial(rng: np.random.Generator) -> Trial:
        models = [[scores(rng, accuracy) for _ in range(seeds)] for accuracy in accuracies]
        groups = np.arange(len(labels)).repeat(group_size)
        return Trial("single", metric, one_hot[labels[groups]], groups, models)

    return trial


def labels(task: str, metric: str, rates: list[float], rows: int = 200) -> Case:
    """Labels that are positive at the given rates, and two models that share half of their noise."""

    def trial(rng: np.random.Generator) -> Trial:
        truth = rng.random((rows, len(rates))) < rates
        shared = 2 * truth - 1.5 + 0.7 * rng.normal(size=truth.shape)
        models = [[shared + 0.7 * rng.normal(size=truth.shape)] for _ in range(2)]
        return Trial(task, metric, truth, np.arange(rows), models)

    return trial


CASES = {
    "A long tail: 20 classes, from 60 rows down to 1": classes(LONG_TAIL),
    "The same, by macro-F1": classes(LONG_TAIL, "macro-f1"),
    "30 classes of 2 rows": classes([2] * 30),
    "Two classes, of 200 rows and 5": classes([200, 5]),
    "10 groups of 6 rows": classes([5, 5], group_size=6),
    "Three seeds whose accuracy varies by 5 points": classes([500, 500], seeds=3, seed_spread=0.05),
    "mAP over 6 labels, positive in 30% down to 1% of 200 rows": labels(
        "multi", "map", [0.3, 0.1, 0.03, 0.02, 0.01, 0.01]
    ),
    "200 pairs, a tenth of them YES": labels("pairs", "macro-f1", [0.1]),
    "A true gap of 12 points on 300 rows": classes([30] * 10, accuracies=(0.6, 0.72)),
}


def estimates(trial: Trial) -> list[Estimate]:
    task, jackknife = TASKS[trial.task], Jackknife.of([trial.groups], trial.truth)

    def scored(scores: np.ndarray):
        return Outcome.of(task, trial.truth, scores).by_class(trial.metric, jackknife).of(task.averaged(trial.metric))

    return [Estimate.of([scored(scores) for scores in seeds], jackknife) for seeds in trial.models]


def main(trials: int) -> None:
    print("| Test rows | The gain's interval excludes zero | A score's interval misses |\n|---|---:|---:|")
    for name, case in CASES.items():
        rng = np.random.default_rng(0)
        pairs = [estimates(case(rng)) for _ in range(trials)]
        gains = np.array([first.over(second) for first, second in pairs])
        own = np.array([first.interval() for first, _ in pairs])
        mean = np.mean([first.mean for first, _ in pairs])
        excluded, missed = (gains[:, 0] > 0) | (gains[:, 1] < 0), (own[:, 0] > mean) | (own[:, 1] < mean)
        print(f"| {name} | {excluded.mean():.1%} | {missed.mean():.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=2000)
    main(parser.parse_args().trials)
