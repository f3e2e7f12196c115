"""The regressions against refitting with scikit-learn, and what each matcher can learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score

from featcache.heads.batch import Data, Problem, Rows
from featcache.heads.evaluation.thresholds import choose_threshold
from featcache.heads.models.matchers.pairs import Pairs
from featcache.heads.models.matchers.regression import Fitted, logistic, ridge, two_way_ridge
from featcache.heads.registry import MATCHERS
from featcache.heads.training.fitting import fit_head
from featcache.heads.training.validation import score_rows
from featcache.tasks import TASKS


def precision(name, data, **settings):
    head = fit_head(MATCHERS[name], MATCHERS[name].Config(**settings), data, 0).head
    return average_precision_score(data.val.labels.numpy(), score_rows(head, data.val))


GROUPS = {
    "none": lambda count: None,
    "pairs": lambda count: torch.arange(count) // 2,
    "larger than the width": lambda count: (torch.arange(count) - count // 2).clamp(min=0) // 2,
}


def refitted(vectors, targets, penalty, item, groups, intercept=False):
    """Ridge regression's prediction for an item whose group it never saw, with the centring and the penalty of all."""
    groups = np.arange(len(vectors)) if groups is None else groups.numpy()
    centred, kept = (vectors - vectors.mean(0)).numpy(), groups != groups[item]
    model = Ridge(penalty * (centred**2).sum(1).mean(), fit_intercept=intercept).fit(centred[kept], targets[kept])
    return model.predict(centred[[item]])[0] + intercept * (targets.mean(0) - targets[kept].mean(0))


@pytest.mark.parametrize("grouping", GROUPS)
def test_ridge_leaves_each_known_items_group_out(grouping):
    torch.manual_seed(0)
    vectors, targets, known, fitted = torch.randn(23, 5), torch.randn(23, 2), torch.arange(23) < 20, Fitted({})
    groups = GROUPS[grouping](23)
    predicted = ridge(fitted, vectors, targets, 0.3, known, groups)
    groups = None if groups is None else groups[:20]
    expected = [refitted(vectors[:20], targets[:20].numpy(), 0.3, item, groups, intercept=True) for item in range(20)]
    np.testing.assert_allclose(predicted[:20], expected, atol=1e-4)
    torch.testing.assert_close(ridge(fitted, vectors[20:], None, 0.3), predicted[20:])


@pytest.mark.parametrize("grouping", GROUPS)
def test_two_way_ridge_leaves_out_the_groups_of_a_pairs_text_and_image(grouping):
    torch.manual_seed(0)
    texts, images = torch.randn(11, 4), torch.randn(9, 5)
    text, image, labels = torch.arange(110) % 11, torch.arange(110) % 9, (torch.rand(110) < 0.4).float()
    of_texts, of_images = GROUPS[grouping](11), GROUPS[grouping](9)
    scores = two_way_ridge(Fitted({}), texts, images, text, image, labels, 1.0, of_texts, of_images)
    matrix = np.zeros((11, 9))
    np.add.at(matrix, (text.numpy(), image.numpy()), labels.numpy())
    matrix /= np.sqrt(np.outer(matrix.sum(1), matrix.sum(0)).clip(1))
    pairs = zip(text.tolist(), image.tolist(), strict=True)
    expected = [refitted(images, refitted(texts, matrix, 1.0, t, of_texts), 1.0, i, of_images) for t, i in pairs]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def subjects(count, groups=True):
    """Each subject has four alike images with alike texts, and an answer that nothing but its identity tells."""
    subject, rows = torch.arange(count).repeat(4), torch.arange(4 * count)
    image, text = (torch.randn(count, 128)[subject] + 0.2 * torch.randn(4 * count, 128) for _ in range(2))
    labels = (subject % 2 == 0)[:, None]
    train = Rows(image, rows, labels, extra={"text:t": text[:, None]}, texts=rows, groups=subject if groups else None)
    problem = Problem("pairs", "map", ("YES",), (2 * count,), 4 * count, ("b",), (128,), sizes={"text:t": 128})
    return Data(problem, train, None)


def logits(name, data, rows):
    head = MATCHERS[name](MATCHERS[name].Config(), data.problem)
    head.fitted = head.fit(data)
    return score_rows(head, rows)


@pytest.mark.parametrize("name", ["auto", "image-only", "text-only"])
def test_rows_of_one_group_do_not_vouch_for_each_other(name):
    torch.manual_seed(0)
    new = subjects(100).train
    grouped, alone = (np.abs(logits(name, subjects(100, groups), new)).mean() for groups in (True, False))
    assert grouped < 0.5 < 1.5 < alone


def test_the_numbers_of_groups_do_not_matter_and_a_lone_group_is_like_none():
    torch.manual_seed(0)
    data, new = subjects(20), subjects(5).train

    def grouped(groups):
        return logits("auto", replace(data, train=replace(data.train, groups=groups)), new)

    np.testing.assert_array_equal(grouped(data.train.groups), grouped(torch.randperm(20)[data.train.groups]))
    np.testing.assert_array_equal(grouped(None), grouped(0 * data.train.groups))


def test_a_text_goes_with_the_group_of_its_matches_unless_several_share_it():
    rows = [(0, 0, 1), (1, 1, 1), (1, 2, 0), (2, 0, 0), (2, 3, 1), (0, 4, 1), (2, 4, 1), (0, 5, 0), (2, 5, 0)]
    image, text, labels = torch.tensor(rows).T
    extra = {"text:t": torch.randn(9, 1, 128)}
    train = Rows(torch.randn(9, 128), image, labels[:, None] > 0, extra=extra, texts=text, groups=image // 2)
    groups = Pairs.to_learn(replace(subjects(1), train=train)).text_groups
    assert groups[0] == groups[1] == groups[2]
    assert len(groups.unique()) == 4


def test_logistic_regression_is_scikit_learns():
    torch.manual_seed(0)
    evidence = torch.randn(200, 3) * torch.tensor([0.01, 1, 30]) + 5
    labels = (evidence[:, 1] + torch.randn(200) > 6).float()
    standard = ((evidence - evidence.mean(0)) / evidence.std(0, correction=0)).numpy()
    expected = LogisticRegression(tol=1e-8).fit(standard, labels.numpy()).decision_function(standard)
    np.testing.assert_allclose(logistic(Fitted({}), evidence, labels), expected, atol=2e-3)


def test_the_threshold_is_near_the_populations_best():
    """With N(2, 1) for a tenth of the rows and N(0, 1) for the rest, the best cut is known."""
    cuts = np.linspace(0, 4, 401)
    hit, alarm = (share * torch.special.ndtr(torch.tensor(mean - cuts)).numpy() for share, mean in ((0.1, 2), (0.9, 0)))
    best = cuts[(hit / (0.1 + hit + alarm) + (0.9 - alarm) / (1.9 - hit - alarm)).argmax()]
    truth, random = np.arange(1000)[:, None] < 100, np.random.default_rng(0)
    chosen = [
        choose_threshold(TASKS["pairs"], "macro-f1", truth, 2 * truth + random.normal(size=(1000, 1)))
        for _ in range(30)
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
    assert precision(name, world(tower=False), **trained | settings) > 0.6  # probability is 0.125


@pytest.mark.parametrize(("name", "other"), [("text-only", "image-only"), ("image-only", "text-only")])
def test_a_control_finds_answers_that_lie_on_its_own_side_only(world, name, other):
    def leaky(rows):
        return replace(rows, labels=((rows.texts if name == "text-only" else rows.image_ids) % 8 < 2)[:, None])

    data = world()
    data = replace(data, train=leaky(data.train), val=leaky(data.val))
    assert precision(name, data) > 0.9 > 0.4 > precision(other, data)
