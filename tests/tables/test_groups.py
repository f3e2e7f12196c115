import numpy as np
import pandas as pd
import pytest

from featcache import FeatcacheError
from featcache.data.groups.linking import linked, linked_by_text
from featcache.data.groups.subjects import subject_columns, subjects
from featcache.data.readers.reading import read_table
from featcache.tasks import TASKS


def frame(column, values):
    return pd.DataFrame({"image": list("uvwxyz"), "label": list("ababab"), column: values})


@pytest.mark.parametrize(
    "column",
    [
        "group",
        "patient_id",
        "Patient ID",
        "PatientID",
        "lesion_id",
        "individual",
        "animal-id",
        "ID Patient",
        "bcr_patient_barcode",
        "MRN",
        "whale_id",
        "video_name",
        "Subject #",
    ],
)
def test_a_column_that_names_a_subject_is_taken_unless_declined(column):
    rows = frame(column, list("112233"))
    assert subject_columns(rows, None) == [column]
    assert subject_columns(rows, read_table(rows, columns={"group": "none"}).group) == []


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("patient_age", "112233"),
        ("animal", "112233"),
        ("id", "112233"),
        ("lesion_type_id", "112233"),
        ("SeriesNumber", "112233"),
        ("group", "111222"),
        ("patient_id", "121212"),
    ],
)
def test_other_columns_and_twins_of_the_label_are_not(column, values):
    assert subject_columns(frame(column, list(values)), None) == []


def test_the_users_column_is_found_in_any_spelling_and_keeps_its_name():
    table = read_table(frame("Site", list("111222")), columns={"group": "site"})
    assert subject_columns(table.frame, table.group) == ["Site"]
    with pytest.raises(FeatcacheError, match="did you mean 'Site'"):
        read_table(frame("Site", list("111222")), columns={"group": "Sites"})


def test_rows_are_joined_through_each_other_but_not_by_an_unknown_subject():
    images, patients = pd.Series(list("ppqrst")), pd.Series(["A", "B", "b", "unknown", "unknown", ""])
    assert linked([images, subjects(patients)]).tolist() == [0, 0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("column", "values", "taken"), [("lesion_no", 12, False), ("Group", 3, False), ("study_id", 600, True)]
)
def test_a_second_column_may_not_chain_the_patients(column, values, taken):
    rows = np.arange(600)
    second = rows // 6 % values if column == "Group" else rows % values
    table = pd.DataFrame(
        {"image": rows, "label": rows % 7, column: second, "PatientID": rows // 5 if values == 12 else rows // 6}
    )
    assert subject_columns(table.astype(str), None) == ["PatientID", *[column] * taken]


def joined_by_text(images, texts, *pieces):
    return linked_by_text(images, pd.DataFrame({"image": images, "text": texts}), TASKS["pairs"], *pieces)


def test_texts_join_pairs_but_never_chain_the_table():
    rows = np.arange(600)
    passages = pd.Series(rows // 30).astype(str)
    assert joined_by_text(rows // 2, passages).tolist() == (rows // 30).tolist()

    chain = pd.Series((rows + 1) // 2).astype(str)  # each text is shared by one image and the next
    groups = joined_by_text(rows // 2, chain)
    assert np.bincount(groups).max() <= 12
    assert (groups[::2] == groups[1::2]).all()
    assert (pd.Series(groups).groupby(chain).nunique() > 1).mean() < 0.3
    assert (pd.Series(joined_by_text(rows // 2, chain, [0.15, 0.15])).groupby(chain).nunique() > 1).sum() == 2
