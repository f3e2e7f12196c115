import pandas as pd
import pytest

from featcache import FeatcacheError
from featcache.data.readers.describing import describe_table, require_labels
from featcache.data.readers.reading import read_table


def test_what_was_understood(read, tmp_path):
    table = read("image,label,split,patient_id\na,x|y,train,1\nb,y,train,1\nc,[],train,2\nd,y,,3\ne,,test,\n")
    assert describe_table(table) == [
        "Task:       multi-label, as 1 row has several labels.",
        "Rows:       5 (3 train, 1 test, 1 with no split given).",
        f"Images:     5 of 5 sampled files are not there, such as {tmp_path / 'a'}.",
        "Classes:    2 ('y' 3, 'x' 1); rows to which no label applies: 1.",
        "Groups:     3 by `patient_id`, the largest of size 2.",
        "Unlabelled: 1 (1 test); such rows are not trained on or scored.",
    ]


def test_thousands_of_classes_take_one_short_line():
    frame = pd.DataFrame({"image": "a", "label": [f"class{n:04}" for n in range(3000)] + ["class0007"]})
    classes = describe_table(read_table(frame, root="nowhere"))[3]
    assert classes.startswith("Classes:    3,000 ('class0007' 2, 'class0000' 1,")
    assert "2,988 more" in classes
    assert len(classes) < 250


def test_a_guess_of_pairs_names_the_other_reading(read):
    assert "--task single" in describe_table(read("image,label,text\na,0,t\nb,1,u\n"))[0]


def test_labels_under_another_header_are_named_before_any_work(read):
    text = "image,Common Species,site\na,fox,1\nb,owl,1\nc,owl,2\nd,owl,2\n"
    with pytest.raises(FeatcacheError, match=r'--column "label=Common Species".*--column label=none'):
        require_labels(read(text), "table.csv")
    for choice in ("Common Species", "none"):
        require_labels(read(text, columns={"label": choice}), "table.csv")
    table = read(text.replace("Common Species", "Tier"))
    require_labels(table, "table.csv")
    assert "--column label=Tier" in describe_table(table)[3]
