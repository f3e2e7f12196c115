"""Near copies, outliers, and the images to label next."""

import numpy as np
import pandas as pd
import pytest
import torch

import featcache
from featcache.heads.auditing.distances import outlier_scores
from featcache.heads.auditing.next_labels import next_to_label


def test_copies_are_numbered_with_what_is_amiss_in_each_set(imported, blobs):
    features, labels, _ = blobs(60)
    splits = np.array(["train"] * 60, dtype=object)
    for first in (0, 2, 4, 6):
        features[first + 1], labels[first + 1] = features[first], labels[first]
    labels[3], splits[5], labels[7], splits[7] = ("ant" if labels[2] != "ant" else "bee"), "test", "", "test"
    found = featcache.audit(imported(features, label=labels, split=splits))
    assert found.table["copy_set"].dropna().to_dict() == {0: 1, 1: 1, 2: 2, 3: 2, 4: 3, 5: 3, 6: 4, 7: 4}
    assert found.having("copies with different labels").index.tolist() == [2, 3]
    assert found.having("copies in different splits").index.tolist() == [4, 5]
    assert found.having("wrong label").index.tolist() == [3]
    assert found.table["label_next"].isna().all()  # the one unlabelled image is a copy of a labelled one


@pytest.mark.parametrize("sizes", [[1] * 60, [3] * 10 + [1] * 10 + [20]])
def test_outlier_scores_follow_their_definition(sizes):
    random = np.random.default_rng(0)
    points, groups = random.normal(size=(60, 5)), random.permutation(np.arange(len(sizes)).repeat(sizes))
    members = random.random((60, 3)) < 0.7
    known, squares = members.any(1), ((points[:, None] - points) ** 2).sum(2)
    elsewhere = (groups[:, None] != groups) * 1.0
    means = ((squares * elsewhere) @ members + squares[:, known].mean(1, keepdims=True)) / (elsewhere @ members + 1)
    distances = means.min(1) ** 0.5
    median, upper = np.quantile(distances[known], [0.5, 0.75])
    scores = outlier_scores(torch.tensor(points).float(), torch.tensor(members), groups)
    np.testing.assert_allclose(scores, 0.6745 * (distances - median) / (upper - median), atol=1e-3)


def test_a_cluster_of_junk_is_found_and_is_not_offered_for_labelling(imported, blobs):
    features, labels, _ = blobs()
    features[:10] = 9 * np.eye(12)[9] + 0.3 * features[:10]
    labels[6:30], features[199, 0] = "", -9999
    found = featcache.audit(imported(features, label=labels, split=np.where(labels == "", "", "train")))
    assert found.having("outlier").index.tolist() == [*range(10), 199]
    assert found.table["label_next"].dropna().index.tolist() == list(range(10, 30))


def test_the_images_to_label_next_favour_a_rare_class(imported, blobs):
    features, truth, _ = blobs(500, shares=[0.24, 0.24, 0.24, 0.24, 0.04])
    labels = np.where(np.arange(500) < 150, truth, "")
    ranks = featcache.audit(imported(features, label=labels), label_next=8).table["label_next"]
    assert sorted(ranks.dropna()) == list(range(1, 9))
    assert (labels[ranks.notna()] == "").all()
    assert (truth[ranks.notna()] == "eel").sum() >= 4


def test_the_first_images_to_label_are_one_of_each_cluster(blobs):
    features, truth, _ = blobs(distance=12.0, shares=[0.6, 0.1, 0.1, 0.1, 0.1])
    points = torch.tensor(features).float()
    fresh = next_to_label(points, points[:0], torch.ones(200, 1), torch.zeros(1), 5)
    assert len(set(truth[fresh])) == 5
    later = next_to_label(points, points[np.isin(truth, ["ant", "bee"])], torch.ones(200, 1), torch.zeros(1), 3)
    assert sorted(truth[later]) == ["cat", "dog", "eel"]


def test_rows_that_are_labelled_after_an_audit_train(imported, blobs):
    features, truth, _ = blobs(100)
    splits = np.array(["train"] * 50 + ["val", "test"] * 10 + ["test"] * 30)
    cache = imported(features, label=np.where(np.arange(100) < 70, truth, ""), split=splits)
    table = featcache.audit(cache, label_next=10).table
    table["label"] = table["label"].mask(table["label_next"].notna(), pd.Series(truth))
    assert featcache.train_heads(cache, "auto", table=table).record.rows["train"] == 60
