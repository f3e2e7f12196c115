"""Small invented files in the layouts of the public data sets."""

import json

import pytest

from featcache import FeatcacheError
from featcache.data.readers.musti import write_musti
from featcache.data.readers.reading import read_table

NUS_WIDE = {
    "ConceptsList/Concepts81.txt": "lake\r\nsky\r\n",
    "ImageList/TrainImagelist.txt": "actor\\1_7.jpg\r\nactor\\2_8.jpg\r\nzoo\\1_7.jpg\r\nzoo\\3_9.jpg\r\n",
    "ImageList/TestImagelist.txt": "C:\\ImageData\\Flickr\\zoo\\4_1.jpg\r\n",
    "Groundtruth/TrainTestLabels/Labels_lake_Train.txt": "1\n0\n-1130179\n1\n",
    "Groundtruth/TrainTestLabels/Labels_sky_Train.txt": "1\n0\n1\n0\n",
    "Groundtruth/TrainTestLabels/Labels_lake_Test.txt": "1\n",
    "Groundtruth/TrainTestLabels/Labels_sky_Test.txt": "0\n",
    "NUS_WID_Tags/TagList1k.txt": "blue\r\nnull\r\nwater\r\n",
    "NUS_WID_Tags/Train_Tags1k.dat": "1\t0\t1\t\r\n1\t0\t0\t\r\n0\t1\t0\t\r\n0\t0\t0\t\r\n",
    "NUS_WID_Tags/Test_Tags1k.dat": "0\t0\t1\t\r\n",
    "NUS_WID_Tags/Train_Tags81.txt": "0 1\n1 1\n1 0\n0 1\n",
    "Flickr/actor/1_7.jpg": "",
    "Flickr/zoo/1_7.jpg": "",
}


def rows(table):
    return table.frame[["image", "label", "words", "split"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "unpack",
    [str, lambda name: name.partition("/")[2], lambda name: f"{name.partition('/')[0]}/{name}"],
    ids=["with top folders", "without", "inside another"],
)
def test_nus_wide(write, tmp_path, unpack):
    for name, content in NUS_WIDE.items():
        write(unpack(name), content)
    table = read_table(tmp_path)
    assert rows(table) == [
        ["actor/1_7.jpg", "lake|sky", "blue|water", "train"],
        ["zoo/1_7.jpg", "sky", "null", "train"],
        ["zoo/4_1.jpg", "lake", "water", "test"],
    ]
    assert (table.task, table.bounds) == ("multi", (2000, 5000))
    assert table.root / table.files[0] == tmp_path / unpack("Flickr/actor/1_7.jpg")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("Groundtruth/TrainTestLabels/Labels_sky_Train.txt", "1\n0\n1\n", "3 lines for 4 images"),
        ("NUS_WID_Tags/Test_Tags1k.dat", "0\t0\t", "line 1 is not 3 flags"),
        ("NUS_WID_Tags/TagList1k.txt", None, "lacks TagList1k.txt"),
    ],
)
def test_an_incomplete_download_is_never_joined(write, tmp_path, name, content, cause):
    for file, text in {**NUS_WIDE, name: content}.items():
        if text is not None:
            write(file, text)
    with pytest.raises(FeatcacheError, match=cause):
        read_table(tmp_path)


def test_vireo_food(write, tmp_path):
    lists = {
        "FoodList": "".join(f"Dish {n}\r\n" for n in range(1, 11)),
        "IngredientList": "Minced green onion\r\nRice\r\nPork, sliced\r\n",
        "IngreLabel": "/10/c.jpg -1 -1 1\r\n/1/a.jpg 1 1 -1 \r\n/2/a.jpg -1 -1 -1\r\n",
        "TR": "/1/a.jpg\r\n",
        "VAL": "/2/a.jpg\r\n",
        "TE": "/10/c.jpg\r\n\r\n",
    }
    for name, content in lists.items():
        write(f"SplitAndIngreLabel/{name}.txt", content)
    image = write("ready_chinese_food/1/a.jpg")
    table = read_table(tmp_path)
    assert rows(table) == [
        ["1/a.jpg", "Dish 1", "Minced green onion|Rice", "train"],
        ["2/a.jpg", "Dish 2", "", "val"],
        ["10/c.jpg", "Dish 10", "Pork, sliced", "test"],
    ]
    assert (table.task, table.bounds, table.root / table.files[0]) == ("single", (300, 500), image)


@pytest.fixture
def musti(write):
    def musti(urls, labels=None):
        pairs = [{"id": n, "image": url, "language": "de", "text": "Käse", "title": "T"} for n, url in enumerate(urls)]
        for pair, label in zip(pairs, labels or [], strict=False):
            pair.update(subtask1_label=label, subtask2_labels=["cheese"] if label == "YES" else [])
        return write("musti.json", json.dumps({"pairs": pairs}))

    return musti


def contents(table):
    return [path.read_text() if (path := table.root / file).exists() else None for file in table.files]


def test_musti_finds_files_by_last_part_and_names_the_missing(musti, write, caplog):
    for name in ("a.jpg", "b c.jpg", "d.jpg"):
        write(f"img/{name}", name)
    last = ["a.jpg", "b%20c.jpg", "d.jpg?w=1", "gone.jpg"]
    urls = [" https://x.example/1/a.jpg", *(f"http://x.example/1/{name}" for name in last)]
    table = read_table(musti(urls, ["YES", "NO", "NO", "NO", "NO"]))
    assert (table.task, table.frame["label"].tolist()) == ("pairs", ["YES", "NO", "NO", "NO", "NO"])
    assert contents(table) == ["a.jpg", "a.jpg", "b c.jpg", "d.jpg", None]
    assert "http://x.example/1/gone.jpg" in caplog.text


def test_any_bare_list_of_pairs_has_a_submission(write, tmp_path):
    write_musti(write("t.json", '[{"image": "a.jpg", "text": "t"}]'), ["NO"], tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [{"image": "a.jpg", "text": "t", "subtask1_label": "NO"}]


def test_a_pair_with_both_labels_is_kept_and_counted(musti, caplog):
    assert len(read_table(musti(["http://x.example/a.jpg"] * 2, ["YES", "NO"])).frame) == 2
    assert "1 pairs are labelled both YES and NO" in caplog.text


@pytest.mark.parametrize("other", ["x.example/2/a.jpg", "y.example/1/A.JPG"])
def test_urls_that_share_a_file_get_only_their_own_image(musti, write, caplog, other):
    urls = ["http://x.example/1/a.jpg", f"http://{other}", "http://x.example/b.jpg"]
    path = musti(urls)
    write("a.jpg", "whose?")
    write("b.jpg", "b")
    assert contents(read_table(path)) == [None, None, "b"]
    assert urls[0] in caplog.text
    assert urls[1] in caplog.text
    write(other, "second")
    assert contents(read_table(path)) == [None, "second", "b"]
    write("x.example/1/a.jpg", "first")
    assert contents(read_table(path)) == ["first", "second", "b"]


@pytest.mark.parametrize("bare", [False, True])
def test_a_submission_is_the_same_json_with_labels(musti, tmp_path, bare):
    path = musti([" http://x.example/a.jpg", "http://x.example/b.jpg"])
    if bare:
        path.write_text(json.dumps(json.loads(path.read_text())["pairs"]))
    assert read_table(path).task == "pairs"
    write_musti(path, ["NO", "YES"], tmp_path / "out.json")
    expected = json.loads(path.read_text())
    first, second = expected if bare else expected["pairs"]
    first["subtask1_label"], second["subtask1_label"] = "NO", "YES"
    assert json.loads((tmp_path / "out.json").read_text(encoding="utf-8")) == expected
