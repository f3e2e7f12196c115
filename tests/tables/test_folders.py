import json
import sys

import pytest

from featcache import FeatcacheError
from featcache.data.readers.reading import read_table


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
def test_words_beside_an_image(write, tmp_path, note, words):
    for name in ("x/a.1.jpg", "x/b.jpg", "y/c.jpg"):
        write(name)
    write("x/a.1.txt", note)
    write("y/c.jpg.txt", "blue")
    assert read_table(tmp_path).frame["words"].tolist() == [words, "", "blue"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.cr2"], r"no images \(only 1 .cr2\)"),
        (["train/cat/a.jpg", "extra/b.jpg"], "'train' beside 'extra'"),
        (["seg_train/cat/a.jpg", "seg_test/cat/b.jpg"], "'seg_test' and 'seg_train', which seem to be splits"),
        (["cat/train/a.jpg", "cat/test/b.jpg", "dog/c.jpg"], "images of 'dog' are in none"),
        (["pets/cat/a.jpg", "pets/dog/b.jpg"], "one class folder, 'pets'"),
        (["train/cat/a.jpg", "test/Cat/b.jpg"], "'Cat' beside 'cat'"),
    ],
)
def test_ambiguous_folders(write, tmp_path, names, cause):
    for name in names:
        write(name)
    with pytest.raises(FeatcacheError, match=cause):
        read_table(tmp_path)


def test_new_images_for_a_known_task(write, tmp_path):
    image = write("batch/a.jpg")
    assert read_table(tmp_path, task="multi").files == ["batch/a.jpg"]
    table = read_table(image, task="multi")
    assert [table.root / file for file in table.files] == [image]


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


def rows(table):
    return dict(zip(table.files, zip(table.frame["label"], table.frame["split"], strict=True), strict=True))


CAT, DOG, NONE = ("cat", ""), ("dog", ""), ("", "")
PETS = {"cat/a.jpg": CAT, "dog/b.jpg": DOG}
TRAIN = {"train/cat/a.jpg": ("cat", "train"), "train/dog/b.jpg": ("dog", "train")}


@pytest.mark.parametrize(
    "expected",
    [
        PETS | {"no_label/c.jpg": NONE, "_Unlabeled/d.jpg": NONE},
        PETS | {"test/c.jpg": NONE},
        PETS | {"thumbnails/a.jpg": None, "thumbnails/b.jpg": None},
        PETS | {"masks/cat/a.png": None, "cat/a_mask.png": None, "dog/thumbs/b.jpg": None},
        {"cat/images/a.jpg": CAT, "cat/masks/a.png": None, "dog/images/b.jpg": DOG, "dog/masks/b.png": None},
        {"images/cat/a.jpg": CAT, "images/dog/b.jpg": DOG, "masks/a.png": None},
        {"images_001/a.jpg": NONE, "images_002/b.jpg": NONE},
        {"cat_images/a.jpg": ("cat_images", ""), "dog_images/b.jpg": ("dog_images", "")},
        {"mask/1.jpg": ("mask", ""), "no_mask/1.jpg": ("no_mask", "")},
        {"mask/1.jpg": ("mask", ""), "scarf/1.jpg": ("scarf", ""), "bare/1.jpg": ("bare", "")},
        {"mask/1.jpg": ("mask", ""), "photo/2.jpg": ("photo", "")},
        PETS | {"cat_masks/a.png": None, "dog_masks/b.png": None, "cat/thumb_a.jpg": None},
        {"face/1.jpg": ("face", ""), "face_mask/1.jpg": ("face_mask", "")},
        {"control/a.jpg": ("control", ""), "test/b.jpg": ("test", "")},
        TRAIN | {"val/images/c.jpg": ("", "val"), "test/test/d.jpg": ("", "test"), "unlabeled/e.jpg": NONE},
        TRAIN | {"test/unknown/c.jpg": ("", "test"), "ground_truth/cat/a.png": None},
        PETS | {"cat/masks/other.png": None},
        {"train/a.jpg": ("", "train"), "test1/b.jpg": ("", "test")},
        {"images/train/a.jpg": ("", "train"), "images/val/b.jpg": ("", "val")},
    ],
)
def test_folders_that_are_no_class(tree, expected):
    assert rows(read_table(tree(*expected))) == {name: row for name, row in expected.items() if row}


@pytest.mark.parametrize("box", ["0 0.5 0.5 0.2 0.1\n1 0.3 0.3 0.1 0.1\n", "Car 0.0 0 -1.5 587 173", '{"a": "b c"}'])
def test_boxes_beside_an_image_are_no_words(tree, box):
    table = read_table(tree(*PETS, **{"cat/a.txt": box, "dog/b.txt": ""}))
    assert table.given == {"image", "label"}


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (
            {"metadata.csv": "file_name,label\nx/a.jpg,cat\ny/b.jpg,dog\n"},
            {"x/a.jpg": CAT, "y/b.jpg": DOG, "y/unlisted.jpg": None},
        ),
        (
            {
                "train/_classes.csv": "filename, cat, dog\na.jpg, 1, 0\n",
                "valid/_classes.csv": "filename, cat, dog\na.jpg, 0, 1\n",
            },
            {"train/a.jpg": ("cat", "train"), "valid/a.jpg": ("dog", "val"), "test/a.jpg": ("", "test")},
        ),
        (
            {"val/val_annotations.txt": "c.jpg\tdog\t0\t3\t44\t62\n", "words.txt": "cat\tfelid\n"},
            TRAIN | {"val/images/c.jpg": ("dog", "val"), "test/images/d.jpg": ("", "test")},
        ),
        (
            {"LT_train.txt": "train/x/a.jpg 0\n", "LT_val.txt": "train/y/b.jpg 1\n", "LT_test.txt": "val/x/c.jpg 0\n"},
            {"train/x/a.jpg": ("0", "train"), "train/y/b.jpg": ("1", "val"), "val/x/c.jpg": ("0", "test")}
            | {"train/x/thinned.jpg": None},
        ),
        (
            {"train.csv": "id,label\n1,cat\n", "test.csv": "id\n1\n", "sample_submission.csv": "id,label\n1,dog\n"},
            {"train_images/1.png": ("cat", "train"), "test_images/1.png": ("", "test")},
        ),
        (
            {"HAM_metadata.csv": "image_id,label\na,cat\nb,dog\n", "pixels.csv": "p0,p1,label\n1,2,0\n"},
            {"HAM_images_part_1/a.jpg": CAT, "HAM_images_part_2/b.jpg": DOG},
        ),
        ({"old.csv": "image,label\ncat/a.jpg,dog\n", "train_log.txt": "epoch 1, loss 2\nend,1,2,3\n"}, PETS),
    ],
    ids=["metadata", "Roboflow", "Tiny ImageNet", "ImageNet-LT", "Kaggle", "HAM10000", "class folders win"],
)
def test_tables_in_a_folder(tree, tables, expected):
    table = read_table(tree(*expected, **tables))
    assert rows(table) == {name: row for name, row in expected.items() if row}
    assert table.frame["image"].is_unique


def test_two_tables_for_the_same_images_are_refused(tree):
    folder = tree("a.jpg", **{"old.csv": "image,label\na.jpg,x\n", "new.csv": "image,label\na.jpg,y\n"})
    with pytest.raises(FeatcacheError, match=r"both new\.csv and old\.csv"):
        read_table(folder)
    assert rows(read_table(folder, columns={"label": "none"})) == {"a.jpg": NONE}


def test_a_table_must_agree_with_the_class_folders_of_other_splits(tree):
    with pytest.raises(FeatcacheError, match=r"'dog', which are not among the labels in val\.txt"):
        read_table(tree(*TRAIN, "val/c.jpg", **{"val.txt": "c.jpg 0\n"}))


def test_a_fault_in_one_of_several_tables_names_its_file(tree):
    folder = tree(**{"train.csv": "image,label\na.jpg,cat\nb.jpg,cat\n", "val.csv": "image,label\nc.jpg,Cat\n"})
    with pytest.raises(FeatcacheError, match=r"row 2 of val\.csv"):
        read_table(folder)


def test_class_folders_under_a_table_without_labels_can_be_chosen(tree):
    folder = tree(*PETS, **{"metadata.csv": "file_name,text\ncat/a.jpg,one\ndog/b.jpg,two\n"})
    assert read_table(folder).task == "retrieval"
    assert rows(read_table(folder, columns={"label": "folder"})) == PETS


def test_a_stray_json_file_does_not_replace_the_class_folders(tree):
    assert rows(read_table(tree(*PETS, **{"cat/a.json": '{"label": "blurred"}'}))) == PETS


@pytest.mark.parametrize(
    ("expected", "tables"),
    [
        ({"1.jpg": NONE}, {"notes.txt": "2024 trip to the coast\n", "products.csv": "id,category\nA7,shoe\n"}),
        ({"cat/1.jpg": CAT, "dog/2.jpg": DOG}, {"train_log.txt": "1 0.53\n2 0.41\n"}),
        (PETS, {"train_loss.txt": "1 0.53\n2 0.41\n"}),
        (TRAIN | {"test/cat/c.jpg": ("cat", "test")}, {"test_results.csv": "id,label\nc,dog\n"}),
    ],
)
def test_tables_about_something_else_do_not_decide(tree, expected, tables):
    assert rows(read_table(tree(*expected, **tables))) == expected


def test_a_camera_traps_file_decides_over_the_folders_of_its_cameras(tree):
    expected = {"north/a.jpg": CAT, "south/b.jpg": DOG}
    document = {
        "images": [{"id": n, "file_name": file, "location": file[:5]} for n, file in enumerate(expected)],
        "annotations": [{"image_id": n, "category_id": n} for n in (0, 1)],
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
    }
    table = read_table(tree(*expected, **{"survey.json": json.dumps(document)}))
    assert (rows(table), table.group) == (expected, "location")


def test_a_table_of_labels_beside_class_folders_is_named(tree, caplog):
    assert rows(read_table(tree(*PETS, **{"labels.csv": "image,label\ncat/a.jpg,ill\n"}))) == PETS
    assert "if labels.csv has the labels" in caplog.text


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_lone_training_table_is_left_to_be_split(tree, end):
    table = read_table(tree("a.jpg", "b.jpg", **{"train.csv": "image,label\na.jpg,cat\nb.jpg,dog" + end}))
    assert rows(table) == {"a.jpg": CAT, "b.jpg": DOG}
