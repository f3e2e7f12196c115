"""The regressions against refitting with scikit-learn, and what each matcher can learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score

from featcache.heads.evaluating import score_rows
from featcache.heads.fitting import fit_head
from featcache.heads.matchers.regression import Shelf, logistic, ridge, two_way_ridge
from featcache.heads.registry import MATCHERS
from featcache.heads.thresholds import choose_threshold


def precision(name, data, **settings):
    head = fit_head(MATCHERS[name], MATCHERS[name].Config(**settings), data, 0).head
    return average_precision_score(data.val.labels.numpy(), score_rows(head, data.val))


def refitted(vectors, targets, penalty, left_out):
    """Ridge regression's prediction for a row that it never saw, with the centring and the penalty of all rows."""
    centred, kept = (vectors - vectors.mean(0)).numpy(), np.arange(len(vectors)) != left_out
    model = Ridge(penalty * (centred**2).sum(1).mean(), fit_intercept=False).fit(centred[kept], targets[kept])
    return model.predict(centred[[left_out]])[0]


def test_ridge_leaves_each_known_item_out():
    torch.manual_seed(0)
    vectors, targets, known, shelf = torch.randn(12, 5), torch.randn(12, 2), torch.arange(12) < 9, Shelf({})
    predicted, mean = ridge(shelf, vectors, targets, 0.3, known), targets[:9].mean(0).numpy()
    expected = [mean + refitted(vectors[:9], targets[:9].numpy() - mean, 0.3, item) for item in range(9)]
    np.testing.assert_allclose(predicted[:9], expected, atol=1e-5)
    torch.testing.assert_close(ridge(shelf, vectors[9:], None, 0.3), predicted[9:])


def test_two_way_ridge_leaves_out_a_pairs_text_and_its_picture():
    torch.manual_seed(0)
    texts, pictures = torch.randn(7, 4), torch.randn(6, 9)
    text, picture, labels = torch.arange(50) % 7, torch.arange(50) % 6, (torch.rand(50) < 0.4).float()
    scores = two_way_ridge(Shelf({}), texts, pictures, text, picture, labels, 1.0)
    matrix = np.zeros((7, 6))
    np.add.at(matrix, (text.numpy(), picture.numpy()), labels.numpy())
    matrix /= np.sqrt(np.outer(matrix.sum(1), matrix.sum(0)).clip(1))
    pairs = zip(text.tolist(), picture.tolist(), strict=True)
    expected = [refitted(pictures, refitted(texts, matrix, 1.0, t), 1.0, p) for t, p in pairs]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_logistic_regression_is_scikit_learns():
    torch.manual_seed(0)
    evidence = torch.randn(200, 3) * torch.tensor([0.01, 1, 30]) + 5
    labels = (evidence[:, 1] + torch.randn(200) > 6).float()
    standard = ((evidence - evidence.mean(0)) / evidence.std(0, correction=0)).numpy()
    expected = LogisticRegression(tol=1e-8).fit(standard, labels.numpy()).decision_function(standard)
    np.testing.assert_allclose(logistic(Shelf({}), evidence, labels), expected, atol=2e-3)


def test_the_threshold_is_near_the_populations_best():
    """With N(2, 1) for a tenth of the rows and N(0, 1) for the rest, the best cut is known."""
    cuts = np.linspace(0, 4, 401)
    hit, alarm = (share * torch.special.ndtr(torch.tensor(mean - cuts)).numpy() for share, mean in ((0.1, 2), (0.9, 0)))
    best = cuts[(hit / (0.1 + hit + alarm) + (0.9 - alarm) / (1.9 - hit - alarm)).argmax()]
    truth, random = np.arange(1000)[:, None] < 100, np.random.default_rng(0)
    chosen = [
        choose_threshold("pairs", "macro-f1", truth, 2 * truth + random.normal(size=(1000, 1))) for _ in range(30)
    ]
    assert np.abs(np.array(chosen) - best).mean() < 0.06


def test_auto_and_igfe_correct_the_cosine(world):
    data = world()
    cosine = precision("cosine", data)
    assert precision("auto", data) > cosine + 0.1
    assert precision("igfe", data, epochs=2) > cosine + 0.1


def test_auto_reads_other_languages_through_a_sentence_encoder(world):
    data = world(foreign=0.6)
    tower_alone = replace(data, problem=replace(data.problem, sizes={"text:clip": 24}))
    assert precision("auto", data) > 0.9 > 0.7 > precision("auto", tower_alone)


@pytest.mark.parametrize(("name", "settings"), [("auto", {}), ("igfe", {}), ("cross-encoder", {"epochs": 12})])
def test_matches_are_learned_without_a_tower(world, name, settings):
    trained = {} if name == "auto" else {"width": 32, "precision": "fp32", "lr": 1e-2, "epochs": 6}
    assert precision(name, world(tower=False), **trained | settings) > 0.6  # chance is 0.125


@pytest.mark.parametrize(("name", "other"), [("text-only", "image-only"), ("image-only", "text-only")])
def test_a_control_finds_answers_that_lie_on_its_own_side_only(world, name, other):
    def leaky(rows):
        return replace(rows, labels=((rows.texts if name == "text-only" else rows.pictures) % 8 < 2)[:, None])

    data = world()
    data = replace(data, train=leaky(data.train), val=leaky(data.val))
    assert precision(name, data) > 0.9 > 0.4 > precision(other, data)
