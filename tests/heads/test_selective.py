"""The statistics behind "unsure", "none of these" and the calibration figure, against independent answers."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logit, softmax

from featcache.heads.evaluation.novelty import Gaussians, directions, most_novelty
from featcache.heads.evaluation.reliability import Reliability
from featcache.heads.evaluation.selective import confidence, independent_rows, least_confidence, mistaken
from featcache.tasks import TASKS


def alone(rows):
    return np.arange(rows)[None]


def test_confidence_is_the_log_odds_of_the_top_probability_and_does_not_saturate():
    margins = np.float32([[1, 2, 0], [3, -np.inf, 3], [200, 0, -50], [300, 0, -50]])
    found = confidence(TASKS["single"], margins)
    assert found == pytest.approx([*logit(softmax(margins[:2], 1).max(1)), 200, 300], abs=1e-5)


def test_several_labels_are_as_sure_as_their_closest_decision_and_wrong_if_any_is():
    margins, truth = np.float32([[9, -0.5], [-4, -30]]), np.array([[True, True], [False, False]])
    assert confidence(TASKS["multi"], margins) == pytest.approx([0.5, 4], abs=1e-3)
    assert mistaken(TASKS["multi"], truth, margins).tolist() == [True, False]


def test_rows_count_as_their_groups_by_the_way_that_has_fewest():
    assert independent_rows(np.array([[0, 0, 1, 1, 2, 2], range(6)]))[[1, 3, 5]].tolist() == [1, 2, 3]
    assert independent_rows(np.array([[0, 0, 0, 1]]))[-1] == 16 / 10


def test_59_right_rows_are_the_fewest_that_show_five_percent():
    """0.95 ** 59 is the first power under 0.05."""
    found = [least_confidence(np.arange(n, dtype=float), np.zeros(n, bool), alone(n), 0.05) for n in (0, 58, 59)]
    assert found == [None, None, -np.inf]


def test_no_threshold_falls_between_equal_confidences():
    assert least_confidence(np.zeros(400), np.arange(400) >= 300, alone(400), 0.1) is None


@pytest.mark.parametrize(("slope", "floor", "copies"), [(0.6, 0, 1), (0, 0.11, 1), (0.6, 0, 8), (0, 0.11, 8)])
def test_the_true_error_rate_is_above_the_one_asked_for_in_at_most_one_draw_of_twenty(slope, floor, copies):
    """A row at u in [0, 1] is wrong with chance floor + slope * u, so those up to t err at floor + slope * t / 2."""
    random, reaches = np.random.default_rng(0), []
    for _ in range(200):
        doubt = random.random(500)
        rows = (np.repeat(each, copies) for each in (-doubt, random.random(500) < floor + slope * doubt))
        threshold = least_confidence(*rows, np.repeat(alone(500), copies, 1), 0.1)
        reaches.append(0 if threshold is None else min(-threshold, 1))
    reaches = np.array(reaches)
    assert ((reaches > 0) & (floor + slope * reaches / 2 > 0.1)).mean() <= 0.05
    assert not slope or (reaches > 0).mean() > 0.2  # it does not keep its promise only by refusing


def test_the_distances_are_mahalanobis_with_a_ridge():
    random, classes = np.random.default_rng(0), np.arange(90) % 3
    points = directions([random.normal(size=(100, 6)) + 2 * np.eye(6)[np.arange(100) % 3]])
    train, new = points[:90], points[90:]
    means = np.stack([train[classes == number].mean(0) for number in range(3)])

    def squared(centres, residuals):
        covariance = residuals.T @ residuals / 90
        precision = np.linalg.inv(covariance + np.trace(covariance) / 6 * np.eye(6))
        return cdist(new, centres, "mahalanobis", VI=precision).min(1) ** 2

    nearest, overall = squared(means, train - means[classes]), squared([train.mean(0)], train - train.mean(0))
    expected = np.stack([nearest, nearest - overall], 1)
    assert Gaussians.fit(train, classes).distances(new) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("train", [np.zeros((4, 3)), np.eye(300)[:4], 1e30 * np.eye(4), np.float32([[1], [-1]] * 2)])
def test_degenerate_features_have_finite_distances(train):
    points = directions([train])
    assert np.isfinite(Gaussians.fit(points, np.arange(4)).distances(np.vstack([points, -points]))).all()


def test_the_novelty_threshold_is_the_conformal_quantile():
    assert [most_novelty(np.arange(n), n, 0.95) for n in (0, 18, 19, 99)] == [None, None, 18, 94]
    assert most_novelty(np.arange(99), 18, 0.95) is None


def test_the_calibration_error_is_the_weighted_gap():
    stated, came_true = np.repeat([0.6, 0.9], 20), np.r_[np.arange(20) < 12, np.arange(20) < 10]
    found = Reliability.of(stated, came_true, np.repeat([3.0, 1.0], 20))
    assert [*found.stated, *found.observed, found.error] == pytest.approx([0.6, 0.9, 0.6, 0.5, 0.4 / 4])


def test_exact_probabilities_show_the_error_that_is_called_noise():
    random = np.random.default_rng(0)
    stated = random.random(400)
    found = [Reliability.of(stated, random.random(400) < stated, np.ones(400)) for _ in range(200)]
    assert np.mean([each.error for each in found]) == pytest.approx(found[0].noise, rel=0.1)
