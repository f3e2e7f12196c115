import sys

import pytest

from featcache import FeatcacheError
from featcache.tables import read_table


@pytest.mark.parametrize(
    "expected",
    [
        {"007/a.JPG": ("007", ""), "cat/deep/b.heic": ("cat", ""), "loose.png": ("", "")},
        {"Training/cat/a.jpg": ("cat", "train"), "test/c.jpg": ("", "test"), "valid/dog/b.jpg": ("dog", "val")},
        {"cat/train/a.jpg": ("cat", "train"), "dog/test/b.jpg": ("dog", "test")},
        {"car/a.jpg": ("car", ""), "train/b.jpg": ("train", "")},
        {"train/car/a.jpg": ("car", "train"), "train/train/b.jpg": ("train", "train")},
        {"freight_train/a.jpg": ("freight_train", ""), "test_tube/b.jpg": ("test_tube", "")},
        {" a.jpg": ("", ""), "b.webp": ("", "")},
    ],
    ids=["classes", "splits", "splits within classes", "a class called train", "train in train", "split words", "flat"],
)
def test_layouts(write, tmp_path, expected):
    litter = ["cat/._a.jpg", "cat/Thumbs.db", ".ipynb_checkpoints/a.jpg", "__MACOSX/cat/a.jpg", "docs/notes.pdf"]
    for name in [*expected, *litter]:
        write(name)
    table = read_table(tmp_path)
    assert table.frame["image"].tolist() == table.files == list(expected)
    assert list(zip(table.frame["label"], table.frame["split"], strict=True)) == list(expected.values())
    assert table.root == tmp_path


@pytest.mark.parametrize(
    ("note", "words"),
    [
        ("red|soy sauce\n", "red|soy sauce"),
        ("\ufeffred\r\nsoy sauce\r\n", "red|soy sauce"),
        ("red, soy sauce", "red|soy sauce"),
        ("A red bowl of soup, on the old table.", "red|bowl|soup|old|table"),
    ],
)
def test_words_beside_a_picture(write, tmp_path, note, words):
    for name in ("x/a.1.jpg", "x/b.jpg", "y/c.jpg"):
        write(name)
    write("x/a.1.txt", note)
    write("y/c.jpg.txt", "blue")
    assert read_table(tmp_path).frame["words"].tolist() == [words, "", "blue"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.cr2"], r"no pictures \(only 1 .cr2\)"),
        (["train/cat/a.jpg", "extra/b.jpg"], "'train' beside 'extra'"),
        (["seg_train/cat/a.jpg", "seg_test/cat/b.jpg"], "'seg_test' and 'seg_train', which seem to be splits"),
        (["cat/train/a.jpg", "cat/test/b.jpg", "dog/c.jpg"], "pictures of 'dog' are in none"),
        (["images/cat/a.jpg", "images/dog/b.jpg"], "one class folder, 'images'"),
        (["train/cat/a.jpg", "test/Cat/b.jpg"], "'Cat' beside 'cat'"),
    ],
)
def test_ambiguous_folders(write, tmp_path, names, cause):
    for name in names:
        write(name)
    with pytest.raises(FeatcacheError, match=cause):
        read_table(tmp_path)


def test_new_pictures_for_a_known_task(write, tmp_path):
    picture = write("batch/a.jpg")
    assert read_table(tmp_path, task="multi").files == ["batch/a.jpg"]
    table = read_table(picture, task="multi")
    assert [table.root / file for file in table.files] == [picture]


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_links_are_followed_but_not_in_circles(write, tmp_path):
    write("data/cat/a.jpg")
    (tmp_path / "data/dog").symlink_to(write("elsewhere/b.jpg").parent)
    (tmp_path / "data/cat/up").symlink_to(tmp_path / "data")
    assert read_table(tmp_path / "data").files == ["cat/a.jpg", "dog/b.jpg"]


def test_a_plain_folder_holds_no_pairs(write, tmp_path):
    write("cats/a.jpg")
    with pytest.raises(FeatcacheError, match="has no texts to pair"):
        read_table(tmp_path, task="pairs")
