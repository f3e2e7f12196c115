"""The scikit-learn estimator: its contract, its place in scikit-learn's tools, and that it is the same head."""

import numpy as np
import pytest
import sklearn
from scipy import sparse
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from featcache import HeadClassifier, load_model, train_heads
from featcache.heads import estimators

SMALL = {"epochs": 3, "width": 16}


def arrays(cache, split="train"):
    rows = cache.table[cache.table["split"] == split]
    return cache.features(rows=rows.index), rows["label"], rows["words"]


@parametrize_with_checks([HeadClassifier(), HeadClassifier("linear", settings={"epochs": 8, "lr": 0.1})])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("head", "settings"), [("auto", {}), ("cmltnet", SMALL | {"words": "shuffled", "residual": False})]
)
def test_it_is_the_head_that_train_heads_fits(single, head, settings):
    run = train_heads(single, head, seeds=1, settings=settings)
    expected = load_model(run).predict(cache=single, split="test", scores=True)
    fitted = HeadClassifier(head, settings=settings).fit(*arrays(single))
    test = arrays(single, "test")[0]
    np.testing.assert_allclose(fitted.predict_proba(test), expected.filter(like="score:"), atol=1e-4)
    assert fitted.predict(test).tolist() == expected["prediction"].tolist()


def test_cmltnet_scales_its_fusion_on_rows_that_it_did_not_train_on_and_then_trains_on_all(single, monkeypatch):
    (X, y, words), given, fit = arrays(single), [], estimators.fit_head
    monkeypatch.setattr(estimators, "fit_head", lambda *args, **more: given.append(args[2]) or fit(*args, **more))
    HeadClassifier("cmltnet", settings=SMALL).fit(X, y, words=words, groups=np.arange(len(X)) // 2)
    trial, final = given
    assert (len(trial.train) + len(trial.val), len(final.train), final.val) == (len(X), len(X), None)
    assert trial.val.groups.bincount().tolist() == [2] * (len(trial.val) // 2)


def test_words_may_be_strings_lists_or_a_matrix(single):
    X, y, words = arrays(single)
    lists = words.str.split("|").tolist()
    matrix = MultiLabelBinarizer().fit_transform(lists)
    forms = (words[::-1], words, lists, matrix, sparse.csr_matrix(matrix))
    estimator = HeadClassifier("cmltnet", settings=SMALL)
    misplaced, first, *others = (estimator.fit(X, y, words=form).decision_function(X) for form in forms)
    assert [np.array_equal(scores, first) for scores in (misplaced, *others)] == [False, True, True, True]


def test_words_follow_their_rows_through_pipelines_folds_and_searches(single):
    X, y, words = arrays(single)
    pipeline = make_pipeline(StandardScaler(), HeadClassifier("cmltnet", settings=SMALL))
    scores = cross_val_score(pipeline, X, y, cv=2, params={"headclassifier__words": words}, error_score="raise")
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_validate(pipeline, X, y, cv=2, params={"words": words}, return_estimator=True)
    assert routed["test_score"].tolist() == scores.tolist()
    problems = [fold[-1].head_.problem for fold in routed["estimator"]]
    assert [sum(problem.word_counts) for problem in problems] == [2 * problem.rows for problem in problems]

    search = GridSearchCV(HeadClassifier("linear", settings={"epochs": 5}), {"settings__epochs": [1, 20]}, cv=2)
    search.fit(X, y)
    assert search.best_estimator_.head_.config.epochs == search.best_params_["settings__epochs"]
    assert search.estimator.settings == {"epochs": 5}


def test_multi_label_keeps_a_column_for_a_label_that_training_lacks(make_cache):
    cache, binarizer = (
        make_cache("multi"),
        MultiLabelBinarizer(classes=["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]),
    )
    (X, y, _), (test, truth, _) = arrays(cache), arrays(cache, "test")
    predicted = HeadClassifier().fit(X, binarizer.fit_transform(y.str.split("|"))).predict(test)
    assert sklearn.metrics.f1_score(binarizer.transform(truth.str.split("|")), predicted, average="micro") > 0.7
    assert not predicted[:, -1].any()


@pytest.mark.parametrize(
    ("estimator", "words", "message"),
    [
        (HeadClassifier("cmltnet"), None, r"words=\.\.\."),
        (HeadClassifier("cmltnet"), ["a", "b"], "a list of words for each row"),
        (HeadClassifier("zero-shot"), None, "train_heads"),
        (HeadClassifier("linear", settings={"epoch": 1}), None, "did you mean 'epochs'"),
        (HeadClassifier(metric="map"), None, "does not suit"),
    ],
)
def test_mistakes_are_named(estimator, words, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(np.eye(4), [0, 0, 1, 1], words=words)
