from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featcache import FeatcacheError
from featcache.data.groups.splits import assign_folds, assign_splits, hold_out, splits_to_keep
from featcache.data.tables.table import Table
from featcache.tasks import TASKS

LONG_TAIL = ["a"] * 100 + ["b"] * 20 + ["c"] * 4 + ["d"] * 2 + ["e"]


def numbers(keys):
    return pd.factorize(np.array(keys))[0]


def split(labels, splits="", images=None, groups=None, **options):
    images = images or [f"p{n}" for n in range(len(labels))]
    frame = pd.DataFrame({"image": images, "label": labels, "split": splits})
    return assign_splits(
        Table(frame, TASKS["multi"], Path(), images), images, numbers(groups or images), **options
    ).frame


def kept(frame):
    return splits_to_keep(frame, frame["image"].to_numpy())


def counts(frame):
    return pd.crosstab(frame["label"], frame["split"]).reindex(columns=["train", "val", "test"], fill_value=0)


def test_each_class_is_shared_out_and_rare_ones_train():
    assert counts(split(LONG_TAIL)).to_numpy().tolist() == [[70, 15, 15], [14, 3, 3], [2, 1, 1], [1, 0, 1], [1, 0, 0]]


def test_the_seed_decides_and_the_order_of_rows_does_not():
    first = split(LONG_TAIL)
    assert kept(split(LONG_TAIL[::-1], images=first["image"].tolist()[::-1])) == kept(first)
    assert kept(split(LONG_TAIL, seed=1)) != kept(first)


def test_a_whole_split_is_left_alone():
    splits = ["train", "test", "val", "train"]
    assert split(list("aaab"), splits, ["p", "p", "q", "r"])["split"].tolist() == splits


def test_the_users_training_rows_all_stay_and_their_test_labels_change_nothing():
    labels = [*LONG_TAIL, *["a|b"] * 30]
    assert set(split([*labels, "a"], ["train"] * 100 + [""] * 57 + ["test"])["split"][:157]) == {"train"}
    frames = [split(labels + [test] * 200, [""] * 157 + ["test"] * 200) for test in ("", "b", "e|z")]
    assert frames[0]["split"].tolist() == frames[1]["split"].tolist() == frames[2]["split"].tolist()
    assert set(frames[0]["split"][:157]) == {"train", "val"}


@pytest.mark.parametrize("seed", range(5))
def test_groups_of_very_uneven_sizes_stay_whole_and_the_rows_keep_their_shares(seed):
    groups = np.arange(120).repeat([400, 300, *np.random.default_rng(seed).integers(1, 30, 118)]).tolist()
    frame = split(["ab"[group % 2] for group in groups], groups=groups, seed=seed)
    assert frame.groupby(groups)["split"].nunique().max() == 1
    assert np.allclose(counts(frame).apply(lambda row: row / row.sum(), axis=1), [0.7, 0.15, 0.15], atol=0.13)


@pytest.mark.parametrize(("sites", "expected"), [(2, [1, 0, 1]), (3, [1, 1, 1]), (12, [8, 2, 2])])
def test_a_few_sites_that_each_have_many_classes_still_give_a_test_part(sites, expected):
    labels = [name for site in range(sites) for name in [*"a" * 20, *"b" * 10, f"only at {site}" * (sites < 9) or "c"]]
    groups = np.arange(sites).repeat(31).tolist()
    parts = split(labels, groups=groups).groupby(groups)["split"].agg(set)
    assert [(parts == {part}).sum() for part in ("train", "val", "test")] == expected


def test_a_new_row_joins_its_group_and_a_stored_one_stays_although_its_group_is_elsewhere():
    previous = {"p0": "test", "p1": "train", "p2": "val", "p3": "train"}
    frame = split(["a"] * 5, groups=list("xxyzy"), previous=previous)
    assert frame["split"].tolist() == ["test", "train", "val", "train", "val"]


def test_a_hold_out_takes_the_second_row_of_a_class_but_never_the_last():
    images = [str(n) for n in range(127)]
    held = hold_out(LONG_TAIL, images, numbers(images))
    assert Counter(np.array(LONG_TAIL)[held]) == {"a": 15, "b": 3, "c": 1, "d": 1}
    assert not hold_out(list("aabb"), list("pqrs"), numbers(list("xxyy"))).any()


def test_empty_cells_follow_their_image_and_add_nothing_to_the_users_parts():
    frame = split(["a"] * 23, ["test", "val", *[""] * 21], ["p", "q", "p", *map(str, range(20))])
    assert frame["split"].tolist() == ["test", "val", "test", *["train"] * 20]


def test_unlabelled_rows_are_predicted_and_dealt_once_labelled():
    before = split([""] * 127)
    assert set(before["split"]) == {"test"}
    assert split(LONG_TAIL, previous=kept(before)).equals(split(LONG_TAIL))


@pytest.mark.parametrize("stated", ["", "train"])
def test_rows_added_one_by_one_move_nobody_and_keep_the_shares(stated):
    frame = split(["a"] * 10, stated)
    for size in range(11, 41):
        before, frame = frame, split(["a"] * size, stated, previous=kept(frame))
        assert frame["split"][:-1].tolist() == before["split"].tolist()
    assert counts(frame).loc["a"].tolist() == ([40, 0, 0] if stated else [28, 6, 6])


def test_the_users_new_split_beats_the_stored_one():
    frame = split(LONG_TAIL, ["test"] * 50 + ["train"] * 77, previous=kept(split(LONG_TAIL)))
    assert (frame["split"] == "test").tolist() == [True] * 50 + [False] * 77


def test_pairs_keep_their_share_of_yes():
    rng = np.random.default_rng(0)
    images = [str(n) for n in rng.integers(0, 600, 2400)]
    shares = counts(split(rng.choice(["YES", "NO"], 2400, p=[0.25, 0.75]), images=images)).apply(
        lambda row: row / row.sum(), axis=1
    )
    assert np.allclose(shares, [0.7, 0.15, 0.15], atol=0.02)


def test_a_class_seen_only_beside_rarer_ones_still_trains():
    labels = ["shy|a", "a", "shy|b", "b", "shy|c", "c"]
    for seed in range(20):
        frame = split(labels, seed=seed)
        assert set("|".join(frame["label"][frame["split"] == "train"]).split("|")) == {"shy", "a", "b", "c"}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 20), st.sets(st.sampled_from("abcdef"), max_size=3)), min_size=1, max_size=40))
def test_no_image_crosses_parts_and_every_class_trains(rows):
    frame = split(["|".join(sorted(row[1])) for row in rows], images=[str(row[0]) for row in rows])
    assert frame.groupby("image")["split"].nunique().max() == 1
    trained = [row[1] for row, part in zip(rows, frame["split"], strict=True) if part == "train"]
    assert set().union(*trained) == set().union(*(row[1] for row in rows))


def test_folds_spread_classes_and_keep_images_whole():
    images = [str(n) for n in range(127)]
    folds = assign_folds(LONG_TAIL * 2, images * 2, numbers(images * 2), 5)
    assert (folds[:127] == folds[127:]).all()
    assert Counter(folds[:100]) == dict.fromkeys(range(5), 20)
    assert len(set(folds[120:124])) == 4
    assert (folds != assign_folds(LONG_TAIL * 2, images * 2, numbers(images * 2), 5, seed=1)).any()
    with pytest.raises(FeatcacheError, match="3 folds of 2 groups"):
        assign_folds(["a", "a", "b"], ["p", "p", "q"], numbers(list("ppq")), 3)
