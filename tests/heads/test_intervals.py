"""Between equally good variants, a 95% interval leaves out zero about one time in twenty."""

import numpy as np
import pytest
from scipy import stats

from featcache.heads.evaluation.intervals import Estimate
from featcache.heads.evaluation.metrics import Jackknife, Outcome
from featcache.tasks import TASKS

LONG_TAIL = [60, 40, 20, 10, 6, 4, 3, 2, 2, 2] + [1] * 10


def estimate(y, rights, groups=None, metric="balanced-accuracy"):
    """`rights` says for each seed which rows it gets right."""
    one_hot = np.eye(y.max() + 1)
    truth = one_hot[y] > 0
    jackknife = Jackknife.of(np.atleast_2d(np.arange(len(y)) if groups is None else groups), truth)
    outcomes = (Outcome.of(TASKS["single"], truth, one_hot[np.where(right, y, y - 1)]) for right in rights)
    return Estimate.of([outcome.by_class(metric, jackknife) for outcome in outcomes], jackknife)


def claims(counts, chances=(0.6, 0.6), seeds=1, luck=0.0, copies=1, trials=600):
    """The share of intervals that leave out zero. Each scored group is `copies` rows that are right or wrong alike."""
    random, y, found = np.random.default_rng(0), np.arange(len(counts)).repeat(counts), []
    for _ in range(trials):
        rights = (random.random((seeds, len(y))) < p + luck * random.normal(size=(seeds, 1)) for p in chances)
        a, b = (estimate(y.repeat(copies), r.repeat(copies, 1), np.arange(len(y)).repeat(copies)) for r in rights)
        low, high = a.over(b)
        found.append(low > 0 or high < 0)
    return np.mean(found)


@pytest.mark.parametrize(
    "case",
    [
        {"counts": LONG_TAIL},
        {"counts": [2] * 30},
        {"counts": [4] * 4, "copies": 8},
        {"counts": [150, 150], "seeds": 3, "luck": 0.1},
    ],
    ids=["long tail", "two rows a class", "few groups", "three seeds"],
)
def test_equally_good_variants_are_told_apart_about_one_time_in_twenty(case):
    assert 0.025 < claims(**case) < 0.075


def test_luck_that_goes_by_image_and_by_text_is_covered():
    random, found = np.random.default_rng(0), []
    image, text = np.divmod(np.arange(600), 15)
    y, ways = (image + text) % 2, [image, text, np.arange(600)]
    for _ in range(400):
        luck = (random.normal(0.6, 0.1, 40)[image] + random.normal(0, 0.1, 15)[text] for _ in "ab")
        a, b = (estimate(y, [random.random(600) < chance], ways) for chance in luck)
        found.append(np.prod(a.over(b)) > 0)
    assert 0.015 < np.mean(found) < 0.075
    assert estimate(y, [y > 0], [image, text % 3, np.arange(600)]).interval() is None


def test_a_scores_own_interval_covers_although_a_rare_class_is_often_all_right():
    random, y = np.random.default_rng(0), np.r_[np.zeros(294, int), np.ones(6, int)]
    intervals = np.array([estimate(y, [random.random(300) < 0.84]).interval() for _ in range(400)])
    assert ((intervals[:, 0] < 0.84) & (intervals[:, 1] > 0.84)).mean() > 0.93


def test_a_real_gap_is_found():
    assert claims([30] * 10, (0.6, 0.72), trials=100) > 0.75


def test_one_image_with_many_pairs_or_one_row_of_a_class_gives_no_interval():
    y = np.arange(300) % 2
    one_image = [estimate(y, [np.arange(300) % step > 0], np.zeros(300)) for step in (3, 30)]
    assert (one_image[0].over(one_image[1]), one_image[0].interval()) == (None, None)
    assert estimate(np.r_[np.zeros(300, int), 1], [np.ones(301, bool)]).interval() is None


def test_a_lead_of_a_few_rows_is_no_verdict():
    y, rows = np.arange(200) % 2, np.arange(200)
    for lead in (1, 2, 3, 4):
        assert estimate(y, [rows >= 0]).over(estimate(y, [rows >= lead]))[0] < 0


@pytest.mark.parametrize("right", [100, 160, 200])
def test_an_accuracys_own_interval_is_wilsons(right):
    interval = estimate(np.arange(200) % 2, [np.arange(200) < right], metric="accuracy").interval()
    assert interval == pytest.approx(stats.binomtest(right, 200).proportion_ci(method="wilson"), abs=2e-3)


@pytest.mark.parametrize("metric", ["accuracy", "balanced-accuracy"])
def test_a_large_test_set_gets_the_interval_of_its_rows_although_they_are_left_out_in_batches(metric):
    right = np.random.default_rng(0).random(10_000) < 0.65
    low, high = estimate(np.arange(10_000) % 100, [right], metric=metric).interval()
    expected = stats.binomtest(int(right.sum()), 10_000).proportion_ci(method="wilson")
    assert high - low == pytest.approx(expected.high - expected.low, rel=0.2)


def test_a_rare_class_that_is_all_right_stays_uncertain_among_very_many_rows():
    y = np.r_[np.zeros(20_000, int), np.ones(6, int)]
    assert estimate(y, [(y > 0) | (np.arange(len(y)) % 10 > 0)]).interval()[0] < 0.85
