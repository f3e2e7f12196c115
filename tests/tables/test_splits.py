from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featcache import FeatcacheError
from featcache.tables import Table, assign_folds, assign_splits, splits_to_keep

LONG_TAIL = ["a"] * 100 + ["b"] * 20 + ["c"] * 4 + ["d"] * 2 + ["e"]


def split(labels, splits="", pictures=None, **options):
    pictures = pictures or [f"p{n}" for n in range(len(labels))]
    frame = pd.DataFrame({"image": pictures, "label": labels, "split": splits})
    return assign_splits(Table(frame, "multi", Path(), pictures), pictures, **options).frame


def kept(frame):
    return splits_to_keep(frame, frame["image"].to_numpy())


def counts(frame):
    return pd.crosstab(frame["label"], frame["split"]).reindex(columns=["train", "val", "test"], fill_value=0)


def test_each_class_is_shared_out_and_rare_ones_train():
    assert counts(split(LONG_TAIL)).to_numpy().tolist() == [[70, 15, 15], [14, 3, 3], [2, 1, 1], [1, 0, 1], [1, 0, 0]]


def test_the_seed_decides_and_the_order_of_rows_does_not():
    first = split(LONG_TAIL)
    assert kept(split(LONG_TAIL[::-1], pictures=first["image"].tolist()[::-1])) == kept(first)
    assert kept(split(LONG_TAIL, seed=1)) != kept(first)


def test_a_whole_split_is_left_alone():
    splits = ["train", "test", "val", "train"]
    assert split(list("aaab"), splits, ["p", "p", "q", "r"])["split"].tolist() == splits


def test_validation_comes_from_train_whatever_the_test_labels():
    labels, splits = [*LONG_TAIL, *["a|b"] * 30], ["train"] * 157 + ["test"] * 200
    frames = [split(labels + [test] * 200, splits) for test in ("", "b", "e|z")]
    assert frames[0]["split"].tolist() == frames[1]["split"].tolist() == frames[2]["split"].tolist()
    assert counts(frames[0]).loc["a"].tolist() == [85, 15, 0]
    assert (frames[0]["split"][157:] == "test").all()


def test_empty_cells_follow_their_picture_and_add_nothing_to_the_users_parts():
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
    assert counts(frame).loc["a"].tolist() == ([34, 6, 0] if stated else [28, 6, 6])


def test_the_users_new_split_beats_the_stored_one():
    frame = split(LONG_TAIL, ["test"] * 50 + ["train"] * 77, previous=kept(split(LONG_TAIL)))
    assert (frame["split"] == "test").tolist() == [True] * 50 + [False] * 77


def test_pairs_keep_their_share_of_yes():
    rng = np.random.default_rng(0)
    pictures = [str(n) for n in rng.integers(0, 600, 2400)]
    shares = counts(split(rng.choice(["YES", "NO"], 2400, p=[0.25, 0.75]), pictures=pictures)).apply(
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
def test_no_picture_crosses_parts_and_every_class_trains(rows):
    frame = split(["|".join(sorted(row[1])) for row in rows], pictures=[str(row[0]) for row in rows])
    assert frame.groupby("image")["split"].nunique().max() == 1
    trained = [row[1] for row, part in zip(rows, frame["split"], strict=True) if part == "train"]
    assert set().union(*trained) == set().union(*(row[1] for row in rows))


def test_folds_spread_classes_and_keep_pictures_whole():
    pictures = [str(n) for n in range(127)]
    folds = assign_folds(LONG_TAIL * 2, pictures * 2, 5)
    assert (folds[:127] == folds[127:]).all()
    assert Counter(folds[:100]) == dict.fromkeys(range(5), 20)
    assert len(set(folds[120:124])) == 4
    assert (folds != assign_folds(LONG_TAIL * 2, pictures * 2, 5, seed=1)).any()
    with pytest.raises(FeatcacheError, match="3 folds of 2 pictures"):
        assign_folds(["a", "a", "b"], ["p", "p", "q"], 3)
