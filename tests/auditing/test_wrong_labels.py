"""`wrong_label` is a probability, and comes from neither a row's own group nor the test labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import average_precision_score

import featcache
from featcache.heads.auditing.left_out import GROUP, fit_left_out
from featcache.heads.models.classifiers.auto import examples, learning


def test_probabilities_agree_with_bayes_rule_on_the_true_model(imported, blobs):
    features, truth, given = blobs(600, wrong=0.15, distance=3.0)
    table = featcache.audit(imported(features, label=given, split="train")).table
    own = softmax(3.0 * features[:, :5], 1)[np.arange(600), pd.factorize(given, sort=True)[0]]
    ideal = (1 - own) * 0.15 / 4 / ((1 - own) * 0.15 / 4 + own * 0.85)
    wrong, suspect = given != truth, table["problems"].str.contains("wrong label")
    assert np.abs(table["wrong_label"] - ideal).mean() < 0.04
    assert table["wrong_label"].sum() == pytest.approx(wrong.sum(), rel=0.15)
    assert average_precision_score(wrong, table["wrong_label"]) > average_precision_score(wrong, ideal) - 0.04
    assert (table["suggested_label"] != given).equals(suspect)
    assert (table["suggested_label"] == truth)[suspect].mean() > 0.8
    assert table["label"].tolist() == given.tolist()


def test_clean_labels_of_overlapping_classes_are_not_called_wrong(imported, blobs):
    features, truth, _ = blobs(400, distance=2.0)
    table = featcache.audit(imported(features, label=truth, split="train")).table
    assert (table["looks_like"] != truth).sum() > 80
    assert (table["wrong_label"] > 0.5).sum() <= 4


def test_classes_of_three_rows_are_not_called_wrong_for_being_one_short(imported):
    random, labels = np.random.default_rng(0), np.arange(50).repeat(3)
    features = 0.5 * random.normal(size=(50, 32))[labels] + random.normal(size=(150, 32))
    found = featcache.audit(imported(features, label=[f"c{label}" for label in labels], split="train"))
    assert found.table["wrong_label"].sum() < 20
    assert len(found.having("wrong label")) <= 2
    assert "They are rough" in found.summary[0]


def test_missing_and_spurious_labels_are_found_among_several(imported):
    random, names = np.random.default_rng(0), np.array(["ant", "bee", "cat"])
    truth = random.random((300, 3)) < 0.3
    given = truth ^ (random.random((300, 3)) < 0.03)
    labels, true_labels = (["|".join(names[row]) or "[]" for row in flags] for flags in (given, truth))
    features = np.pad(6.0 * truth, ((0, 0), (0, 5))) + random.normal(size=(300, 8))
    table = featcache.audit(imported(features, label=labels)).table
    wrong, known = (given != truth).any(1), (table["split"] == "train").to_numpy()
    assert average_precision_score(wrong, table["wrong_label"]) > 0.9
    assert table["wrong_label"].sum() == pytest.approx(wrong.sum(), rel=0.25)
    assert (table["suggested_label"] == true_labels)[wrong & known].mean() > 0.8


def test_a_subject_cannot_confirm_its_own_wrong_label(imported, blobs):
    features, truth, _ = blobs(40, distance=6.0)
    features = features.repeat(8, 0) + 0.05 * np.random.default_rng(0).normal(size=(320, 12))
    subject, labels = np.arange(40).repeat(8), truth.repeat(8)
    labels[subject == 0] = "ant" if truth[0] != "ant" else "bee"
    grouped, alone = (
        featcache.audit(imported(features, label=labels, split="train", **columns)).table["wrong_label"]
        for columns in ({"patient_id": subject}, {})
    )
    assert grouped[subject == 0].min() > 0.5 > grouped[subject != 0].max()
    assert alone[subject == 0].max() < 0.1


@pytest.mark.parametrize("large", [False, True])
def test_every_row_gets_the_logits_of_a_fit_without_its_group(imported, blobs, monkeypatch, large):
    """A large cache has rows outside the sample that sets the weights. Group 0 is so large that it is refitted."""
    if large:
        monkeypatch.setattr(examples, "sample_size", lambda classes: 60)
        monkeypatch.setattr(learning, "EXACT_UP_TO", 50)
        monkeypatch.setattr(learning, "LANDMARKS", 40)
    features, truth, _ = blobs(200, distance=5.0)
    cache, groups = imported(features, label=truth, split="train"), np.maximum(np.arange(200) // 2 - 19, 0)
    labels = torch.tensor(pd.get_dummies(truth).to_numpy()).float()

    def predicted(labels):
        head = fit_left_out(cache, cache.table.assign(**{GROUP: groups}), cache.task, ("x",), labels)
        return head.left_out_logits(labels).argmax(1)

    assert (predicted(labels) == labels.argmax(1)).float().mean() > 0.97
    changed = torch.cat([labels[:40].roll(1, 1), labels[40:]])
    assert (predicted(changed) == labels.argmax(1))[:40].float().mean() > 0.97


def test_test_labels_are_judged_but_change_nothing_else_and_are_never_changed(imported, blobs):
    features, truth, given = blobs(240)
    splits = np.array(["train", "train", "val", "test"] * 60)
    given[:20], is_test = "", splits == "test"
    first = featcache.audit(imported(features, label=given, split=splits)).table
    other = np.where(is_test & (given != ""), "fox", given)
    second = featcache.audit(imported(features, label=other, split=splits)).table
    pd.testing.assert_frame_equal(first[~is_test], second[~is_test])
    assert first["suggested_label"][is_test | (given == "")].equals(first["label"][is_test | (given == "")])
    scored = is_test & (given != "")
    assert average_precision_score((given != truth)[scored], first["wrong_label"][scored]) > 0.9
    assert first["wrong_label"][:20].isna().all()
    assert (first["looks_like"] == truth)[:20].mean() >= 0.9


def test_the_only_row_of_a_class_gets_the_usual_rate_and_keeps_its_label(imported, blobs):
    features, truth, given = blobs()
    features[0], given[0] = 4 * np.eye(12)[8], "fox"
    row = featcache.audit(imported(features, label=given, split="train")).table.iloc[0]
    assert row["wrong_label"] == pytest.approx((given != truth).mean(), abs=0.04)
    assert (row["suggested_label"], row["problems"]) == ("fox", "only group of its class")


@pytest.mark.parametrize(
    ("labels", "splits", "task", "judged"),
    [
        (["a"], "train", None, 0),
        (["a", "a", ""], "train", "single", 0),
        (["", "", ""], "", None, 0),
        (["a", "b"], "train", None, 2),
        (["a", "b", "a", "b"], "test", None, 4),
        (["a", "b", "c"], ["train", "val", "test"], None, 3),
        (["a", "a", "b"], ["train", "train", "test"], None, 1),
        (["a", "[]", "a", "[]", ""], "train", "multi", 4),
        (["a|b", "c"], "train", "multi", 2),
    ],
)
def test_tiny_caches_get_an_answer_without_accusations(imported, labels, splits, task, judged):
    features = np.random.default_rng(0).normal(size=(len(labels), 4))
    found = featcache.audit(imported(features, task, label=labels, split=splits), out="audit.csv")
    assert found.table["wrong_label"].between(0, 0.5).sum() == found.table["wrong_label"].count() == judged
    assert found.table["suggested_label"].tolist() == labels
    assert f"<h1>{found.findings[0].claim}</h1>" in found.page.read_text()
