import numpy as np
import pytest
from sklearn import metrics as sk

from featcache.heads.evaluation.metrics import Jackknife, Outcome
from featcache.heads.evaluation.thresholds import choose_threshold
from featcache.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


def sample(task, rows=200):
    """Answers and scores with ties. The last class of a single-label sample never occurs."""
    random = np.random.default_rng(1)
    if task == "single":
        truth = np.eye(5, dtype=bool)[random.choice(4, rows, p=[0.5, 0.3, 0.1, 0.1])]
    else:
        truth = random.random((rows, 1 if task == "pairs" else 4)) < 0.25
    return truth, (truth - 0.7 + random.normal(size=truth.shape)).round(1).astype(np.float32)


def expected(task, metric, truth, margins, weights):
    if task == "single":
        y, said = truth.argmax(1), margins.argmax(1)
    else:
        y, said = truth.squeeze(), margins.squeeze() > 0
    drawn = np.repeat(np.arange(len(y)), weights)
    y, said, scores = y[drawn], said[drawn], margins.squeeze()[drawn]
    return {
        "balanced-accuracy": lambda: sk.balanced_accuracy_score(y, said),
        "accuracy": lambda: sk.accuracy_score(y, said),
        "macro-f1": lambda: sk.f1_score(y, said, average="macro"),
        "map": lambda: sk.average_precision_score(y, scores),
        "roc-auc": lambda: sk.roc_auc_score(y, scores),
    }[metric]()


CASES = {
    "single": ["balanced-accuracy", "accuracy", "macro-f1"],
    "multi": ["map", "macro-f1"],
    "pairs": ["macro-f1", "accuracy", "map", "roc-auc"],
}


@pytest.mark.parametrize(("task", "metric"), [(task, metric) for task in CASES for metric in CASES[task]])
def test_scores_equal_scikit_learns_on_all_rows_and_with_a_group_left_out(task, metric):
    truth, margins = sample(task)
    outcome = Outcome.of(TASKS[task], truth, margins)
    assert outcome.score(TASKS[task], metric) == pytest.approx(expected(task, metric, truth, margins, 1))

    jackknife = Jackknife.of([np.arange(200) // 2], truth)
    assert (jackknife.units[0, ::2] == jackknife.units[0, 1::2]).all()
    scores = outcome.by_class(metric, jackknife).of(TASKS[task].averaged(metric)).mean()
    for unit in range(3):
        assert scores[1 + unit] == pytest.approx(
            expected(task, metric, truth, margins, 1 * (jackknife.units[0] != unit))
        )


def test_the_threshold_parts_classes_that_can_be_parted():
    logits = np.linspace(3, 9, 100, dtype=np.float32)[:, None]
    truth = logits > 8
    assert ((logits > choose_threshold(TASKS["pairs"], "macro-f1", truth, logits)) == truth).all()


@pytest.mark.parametrize("task", ["multi", "pairs"])
def test_the_threshold_is_close_to_the_best_of_a_full_search(task):
    truth, logits = sample(task, 2000)

    def f1(cut):
        return sk.f1_score(truth.squeeze(), logits.squeeze() + 5 > cut, average="macro")

    chosen = choose_threshold(TASKS[task], "macro-f1", truth, logits + 5)
    assert f1(chosen) > max(map(f1, np.arange(4.05, 6, 0.1))) - 0.015
