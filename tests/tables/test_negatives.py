import pandas as pd
import pytest

from featcache.data.readers.reading import read_table

SPLITS = ["train", "train", "val", "val", "test", "test"]


def read(labels, splits=SPLITS, **options):
    return read_table(pd.DataFrame({"image": list("uvwxyz"), "label": labels, "split": splits}), **options)


@pytest.mark.parametrize("nothing", ["[]", "[ ]", "()", "set()", [], (), set()])
def test_an_empty_list_is_a_negative_and_makes_the_task_multi_label(nothing):
    table = read(["a", nothing, "b", "", "a", nothing])
    assert (table.task, table.frame["label"].tolist()) == ("multi", ["a", "[]", "b", "", "a", "[]"])


def test_empty_cells_of_rows_that_are_meant_to_train_are_negatives_and_are_counted(caplog):
    caplog.set_level("INFO", "featcache")
    assert read(["a|b", "", "b", "", "a", ""]).frame["label"].tolist() == ["a|b", "[]", "b", "[]", "a", "[]"]
    assert "3 rows with a split and an empty label (1 train, 1 val, 1 test)" in caplog.text


@pytest.mark.parametrize("hidden", ["", "[]"])
def test_a_test_set_without_answers_stays_unlabelled(hidden):
    assert read(["a|b", hidden, "b", "a", hidden, hidden]).frame["label"].tolist() == ["a|b", "[]", "b", "a", "", ""]
    assert read(["a", "b", "b", "a", hidden, hidden]).task == "single"


def test_empty_cells_without_a_split_stay_unlabelled_and_are_counted(caplog):
    assert read(["a|b", "", "b", "", "a", ""], "").frame["label"].tolist() == ["a|b", "", "b", "", "a", ""]
    assert "3 rows with an empty label" in caplog.text


def test_a_single_label_task_has_no_negatives():
    assert read(["a", "", "b", "[]", "a", "b"], task="single").frame["label"].tolist() == ["a", "", "b", "", "a", "b"]
