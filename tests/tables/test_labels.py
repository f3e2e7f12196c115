"""Labels as people and tools write them."""

import itertools

import pandas as pd
import pytest

from featcache import FeatcacheError
from featcache.data.readers.reading import read_table


def labels(cells, splits="", **options):
    frame = pd.DataFrame({"image": [f"{n}.jpg" for n in range(len(cells))], "label": cells, "split": splits})
    return read_table(frame, root="nowhere", **options).frame["label"].tolist()


WEATHER = [
    "cloudy",
    *(" ".join(some) for n in (2, 3) for some in itertools.combinations(["haze", "road", "water", "crop"], n)),
]


@pytest.mark.parametrize("cells", [["moss", "fern", "reed", "moss fern", "fern reed"], ["16 0", "7 1 2", "5"], WEATHER])
def test_combinations_are_split_at_spaces(cells):
    assert labels(cells) == [cell.replace(" ", "|") for cell in cells]
    assert labels(cells, task="single") == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["barn owl", "snowy owl", "owl", "blue tit"],
        [
            *(f"{kind} {bird}" for kind in ("great", "little", "grey") for bird in ("owl", "tit", "gull", "tern")),
            *("kiwi", "great crested grebe", "little ringed plover", "pied wagtail"),
        ],
        ["Apple Red 1", "Apple Red 2", "Apple Red Yellow 1", "Apple Golden 2", "Banana", "Banana Red", "Pear Red"],
        [f"Phone {number}{size}" for number in (13, 14) for size in ("", " Pro", " Pro Max")],
        ["apple", "pear", "fig", "rotten apple", "rotten pear", "rotten fig"],
        ["dog", "hot dog", "orange", "orange juice"],
        [f"{colour} {fruit}" for colour in ("red", "green", "pale") for fruit in ("apple", "pear", "plum")],
        ["joker", *(f"{rank} of {suit}" for rank in "23456789" for suit in ("hearts", "spades", "clubs"))],
        ["moss", "fern", "moss fern", "fern moss|moss"],
    ],
)
def test_names_with_spaces_stay_whole(cells):
    assert labels(cells) == labels(cells, task="multi") == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["cat fish", "cat", "fish"],
        ["cheese cake", "carrot cake", "cheese", "carrot", "cake"],
        ["clear forest", "clear forest water", "haze forest", "clear forest road", "cloudy"] * 4,
        [f"{colour} {item}" for colour in ("red", "blue", "light blue", "dark red") for item in ("shirt", "dress")],
        ["3 4", "4 5"],
    ],
)
def test_spaces_with_two_readings_need_a_task(cells):
    with pytest.raises(FeatcacheError, match=r"row 1.*--task single.*--task multi"):
        labels(cells)
    assert labels(cells, task="single") == cells
    assert labels(cells, task="multi") == [cell.replace(" ", "|") for cell in cells]


@pytest.mark.parametrize(
    ("cells", "splits", "expected"),
    [
        ([0, 1, -1, -1], ["train", "val", "test", "test"], ["0", "1", "", ""]),
        (["cat", "dog", "?"], ["train", "train", "test"], ["cat", "dog", ""]),
        (["cat", "dog", "-1"], "", ["cat", "dog", ""]),
        ([-1, -1], "", ["", ""]),
        ([1, -1, -1], ["train", "train", "test"], ["1", "-1", "-1"]),
        ([-1, 0, 1], "", ["-1", "0", "1"]),
    ],
)
def test_minus_one_is_a_class_only_where_it_is_used_as_one(cells, splits, expected):
    assert labels(cells, splits) == expected


def test_minus_one_among_class_numbers_needs_an_option():
    with pytest.raises(FeatcacheError, match=r"row 4.*--task single.*--uncertain unlabelled"):
        labels([0, 1, 2, -1])
    assert (labels([0, 1, 2, -1], task="single")[3], labels([0, 1, 2, -1], uncertain="unlabelled")[3]) == ("-1", "")


@pytest.mark.parametrize(
    "cells",
    [
        [1.5, 2.25, 3.1, 4],
        ["1,5", "2,7", "3,1", "9,9"],
        [n * n for n in range(30)] + [n * n for n in range(15)],
        ["NA", *(f"{n / 7:.2f}" for n in range(30))],
        [f"{n / 7:.1f} kg" for n in range(30)],
    ],
)
def test_measurements_are_refused(cells):
    with pytest.raises(FeatcacheError, match="does not do regression"):
        labels(cells)
    assert len(set(labels(cells, task="single"))) == len(set(cells))


@pytest.mark.parametrize(
    "cells", [list(range(100)), [n * n for n in range(30)] * 2, [0.5, 1.5, 2.5, 3] * 5, [10**n for n in range(9)] * 3]
)
def test_numbers_can_be_classes(cells):
    assert len(set(labels(cells))) == len(set(cells))


def test_label_studios_json_cells():
    cells = ['{"choices": ["a", "b c"]}', '[{"x": 1, "rectanglelabels": ["a"]}, {"rectanglelabels": ["d"]}]', "a"]
    assert labels(cells) == ["a|b c", "a|d", "a"]
    with pytest.raises(FeatcacheError, match="is JSON that lists no classes"):
        labels(['{"rating": 3}'])


@pytest.mark.parametrize(
    ("text", "task", "expected"),
    [
        ("image,MEL,NV,UNK\na,1.0,0.0,0.0\nb,0.0,1.0,0.0\nc,,,\n", "single", ["MEL", "NV", ""]),
        ("image,sex,age,a,b\na,0,31,1,1\nb,1,47,0,0\n", "multi", ["a|b", "[]"]),
        ("image,Bald,Young\na,-1,1\nb,1,1\nc,-1,-1\n", "multi", ["Young", "Bald|Young", "[]"]),
        ("image,a,b\na,x,\nb,,\nc,x,x\n", "multi", ["a", "[]", "a|b"]),
        ("image,a,b,Unlabeled\na,1,0,0\nb,0,1,0\nc,0,0,1\n", "single", ["a", "b", ""]),
        ("image,split,a,b\na,train,1,0\nb,train,0,1\nc,test,0,0\n", "single", ["a", "b", ""]),
        ("image,species,night,flash\na,fox,1,0\nb,owl,0,1\n", "single", ["", ""]),
        ("image,label,night,flash\na,fox,1,0\nb,owl,0,1\n", "single", ["fox", "owl"]),
        ("image,label,xmin\na,fox,1\nb,owl,2\na,owl,3\na,fox,4\n", "multi", ["fox|owl", "owl"]),
    ],
)
def test_a_column_for_each_class_or_a_row_for_each_box(read, text, task, expected):
    table = read(text)
    assert (table.task, table.frame["label"].tolist()) == (task, expected)


CHEXPERT = "Path,Sex,No Finding,Edema,Fracture\na.jpg,Male,1.0,,0.0\nb.jpg,Male,,-1.0,1.0\nc.jpg,Female,,1.0,1.0\n"


@pytest.mark.parametrize(
    ("choice", "label"), [("positive", "Edema|Fracture"), ("negative", "Fracture"), ("unlabelled", "")]
)
def test_uncertain_flags_need_an_option(read, choice, label):
    with pytest.raises(FeatcacheError, match=f"row 3, column `Edema`.*--uncertain {choice}"):
        read(CHEXPERT)
    assert read(CHEXPERT, uncertain=choice).frame["label"].tolist() == ["No Finding", label, "Edema|Fracture"]


def test_class_columns_can_be_chosen_or_declined(read):
    table = read(CHEXPERT, columns={"label": "fracture,No Finding"})
    assert table.frame["label"].tolist() == ["No Finding", "Fracture", "Fracture"]
    assert set(read(CHEXPERT, columns={"label": "none"}).frame["label"]) == {""}
    with pytest.raises(FeatcacheError, match="'Male' is not a flag"):
        read(CHEXPERT, columns={"label": "Sex,Edema"})


def test_years_can_be_classes(read):
    text = "image,year\n" + "".join(f"{n}.jpg,{1990 + n % 25}\n" for n in range(75))
    assert read(text, columns={"label": "year"}).frame["label"].nunique() == 25


def test_a_few_flags_beside_a_column_of_names_need_a_choice(read):
    text = "image,fruit,blurry,night\na,fig,1,0\nb,fig,0,0\nc,pear,1,1\nd,pear,0,1\n"
    with pytest.raises(FeatcacheError, match="--column label=fruit or --column label=blurry,night"):
        read(text)
    assert read(text, columns={"label": "fruit"}).frame["label"][2] == "pear"
    assert read(text, columns={"label": "blurry,night"}).frame["label"][2] == "blurry|night"


def test_boxes_keep_their_captions(read):
    assert read("image,label,xmin,text\na,cat,1,one\na,dog,2,two\n").frame["text"].tolist() == ["one", "two"]


def test_tags_that_may_be_the_labels_are_not_offered_as_words(read, caplog):
    read("image,tags\na,haze\nb,road\n")
    assert "words=tags" not in caplog.text


@pytest.mark.parametrize(("choice", "label"), [("positive", "1.0"), ("negative", "0.0"), ("unlabelled", "")])
def test_one_column_with_uncertain_flags_needs_an_option(choice, label):
    cells = ["-1.0", "1.0", "0.0", ""]
    with pytest.raises(FeatcacheError, match="--uncertain"):
        labels(cells)
    assert labels(cells, uncertain=choice) == [label, *cells[1:]]


@pytest.mark.parametrize("box", ["", ",XMin"])
def test_labels_that_open_images_marks_as_absent_are_refused(read, box):
    rows = [
        "ImageID,LabelName,Confidence" + box,
        *(row + ",0.5" * bool(box) for row in ("a,cat,1", "b,dog,1", "b,cat,0")),
    ]
    with pytest.raises(FeatcacheError, match=r"row 4, column `Confidence`: '0' says that the row's label is absent"):
        read("\n".join(rows), columns={"label": "LabelName"})
    assert read("\n".join(rows[:3]), columns={"label": "LabelName"}).frame["label"].tolist() == ["cat", "dog"]


def test_a_confidence_on_another_scale_is_an_ordinary_column(read):
    assert read("image,label,confidence\na,cat,0\nb,dog,5\n").frame["label"].tolist() == ["cat", "dog"]
