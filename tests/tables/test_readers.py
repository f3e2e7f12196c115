"""Each format gives the same table as the plain CSV of the same rows. The writers here follow the formats' own docs."""

import io
import json
import shutil
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featcache import FeatcacheError
from featcache.data.archives import read_file
from featcache.data.readers.reading import read_table

NAMES = ["barn owl", "crème", "007", "猫", "NA", "moss"]
WRITERS = {}


def writer(multi=False, splits=False, names=NAMES):
    """Register a function that saves rows in a folder and returns the source, with what its format can say."""
    return lambda write: WRITERS.setdefault(write.__name__, (write, multi, splits, names))[0]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def content(image):
    return b"\xff\xd8" + image.encode()


def images(folder, rows):
    for image in rows["image"]:
        save(folder / image, content(image))


def classes(rows):
    return sorted({name for cell in rows["label"] for name in cell.split("|")})


@writer(multi=True, splits=True)
def plain(folder, rows):
    images(folder, rows)
    return save(folder / "table.csv", rows.to_csv(index=False))


@writer(multi=True, splits=True)
def ids_in_another_folder(folder, rows):
    images(folder / "pics", rows)
    return save(
        folder / "t.csv", rows.assign(image_id=rows["image"].str[:-4]).drop(columns="image").to_csv(index=False)
    )


@writer(multi=True, splits=True)
def class_columns(folder, rows):
    images(folder, rows)
    flags = rows["label"].str.get_dummies("|")
    return save(folder / "t.csv", rows[["image", "split"]].join(flags).to_csv(index=False))


@writer(multi=True, names=["Bald", "Big_Nose", "Young"])
def celeba(folder, rows):
    images(folder / "img_align", rows)
    flags = rows["label"].str.get_dummies("|").replace(0, -1).set_index(rows["image"])
    lines = [f"{image} " + " ".join(f"{flag:2}" for flag in row) for image, row in flags.iterrows()]
    return save(folder / "list_attr.txt", "\n".join([str(len(rows)), " ".join(flags.columns) + " ", *lines]))


@writer(splits=True)
def lists(folder, rows):
    images(folder, rows)
    for split, part in rows.groupby("split"):
        save(folder / f"Places_LT_{split}.txt", "\n".join(part["image"] + " " + part["label"]))
    return folder


@writer(multi=True, splits=True)
def metadata(folder, rows):
    for split, part in rows.groupby("split"):
        images(folder / split, part)
        cells = pd.DataFrame({"file_name": part["image"], "label": part["label"].str.split("|")})
        save(folder / split / "metadata.jsonl", cells.to_json(orient="records", lines=True))
    return folder


@writer(multi=True, splits=True)
def coco(folder, rows):
    names = classes(rows)
    for split, part in rows.groupby("split"):
        images(folder / f"{split}2017", part)
        pairs = [(at, names.index(name) + 5) for at, cell in part["label"].items() for name in cell.split("|")]
        document = {
            "images": [{"id": at, "file_name": image, "width": 9} for at, image in part["image"].items()],
            "annotations": [{"image_id": at, "category_id": number, "bbox": [0] * 4} for at, number in pairs * 2],
            "categories": [{"id": at + 5, "name": name} for at, name in enumerate(names)],
        }
        save(folder / "annotations" / f"instances_{split}2017.json", document)
    return folder


@writer(splits=True)
def coop(folder, rows):
    images(folder / "jpg", rows)
    entries = rows.assign(number=rows["label"].map(classes(rows).index))[["image", "number", "label"]]
    return save(
        folder / "split.json", {split: part.to_numpy().tolist() for split, part in entries.groupby(rows["split"])}
    )


@writer(multi=True)
def label_studio(folder, rows):
    images(folder / "upload/1", rows)
    tasks = [
        {
            "data": {"image": f"/data/upload/1/{image}"},
            "annotations": [
                {"was_cancelled": True, "result": []},
                {"result": [{"from_name": "kind", "type": "choices", "value": {"choices": cell.split("|")}}]},
            ],
            "predictions": [{"result": [{"from_name": "kind", "value": {"choices": ["guess"]}}]}],
        }
        for image, cell in zip(rows["image"], rows["label"], strict=True)
    ]
    return save(folder / "export.json", tasks)


@writer(multi=True)
def label_studio_csv(folder, rows):
    images(folder / "upload/1", rows)
    choice = rows["label"].map(lambda cell: json.dumps({"choices": cell.split("|")}) if "|" in cell else cell)
    cells = pd.DataFrame(
        {"annotator": 1, "choice": choice, "id": rows.index, "image": "/data/upload/1/" + rows["image"]}
    )
    return save(folder / "export.csv", cells.to_csv(index=False))


@writer(multi=True, splits=True)
def json_columns(folder, rows):
    images(folder, rows)
    return save(folder / "t.json", rows.to_json())


@writer(multi=True, splits=True)
def hub_shards(folder, rows):
    names = classes(rows)
    feature = {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"}
    info = {"huggingface": json.dumps({"info": {"features": {"img": {"_type": "Image"}, "tags": feature}}})}
    save(folder / "figure.png", "")
    (folder / "data").mkdir()
    for (split, shard), part in rows.groupby(["split", rows.index % 2]):
        cells = {
            "img": [{"bytes": content(image), "path": "same.jpg"} for image in part["image"]],
            "tags": [[names.index(name) for name in cell.split("|")] for cell in part["label"]],
        }
        pq.write_table(pa.table(cells, metadata=info), folder / f"data/{split}-0000{shard}-of-00002.parquet", 2)
    return folder


@writer(splits=True)
def webdataset(folder, rows):
    for (split, shard), part in rows.groupby(["split", rows.index % 2]):
        with tarfile.open(folder / f"pets-{split}-000{shard}.tar", "w") as archive:
            for at, image, label, _ in part.itertuples():
                for name, data in {f"{at}.rgb.jpg": content(image), f"{at}.cls": label.encode()}.items():
                    entry = tarfile.TarInfo(name)
                    entry.size = len(data)
                    archive.addfile(entry, io.BytesIO(data))
    return folder


@writer(splits=True)
def zipped_class_folders(folder, rows):
    for (split, label), part in rows.groupby(["split", "label"]):
        images(folder / "loose/pets" / split / label, part)
    return Path(shutil.make_archive(folder / "pets", "zip", folder / "loose"))


@writer(multi=True, splits=True)
def table_in_a_tar(folder, rows):
    images(folder / "loose/images", rows)
    save(folder / "loose/labels.csv", rows.to_csv(index=False))
    return Path(shutil.make_archive(folder / "pets", "tar", folder / "loose"))


@st.composite
def tables(draw, multi, splits, names):
    cell = st.sets(st.sampled_from(names), min_size=1, max_size=3 if multi else 1).map(sorted).map("|".join)
    labels = [*names[:2], *draw(st.lists(cell, max_size=8))]
    parts = ["train", "test", *(draw(st.sampled_from(["train", "val", "test"])) for _ in labels[2:])]
    stem = draw(st.sampled_from(["IMG_", "é ", "1.2."]))
    files = [f"{stem}{at}.jpg" for at in range(len(labels))]
    return pd.DataFrame({"image": files, "label": labels, "split": parts if splits else ""})


def meaning(write, rows):
    """The task, and the label and split that go with each image's bytes."""
    with TemporaryDirectory() as folder:
        table = read_table(write(Path(folder), rows))
        assert table.frame["image"].is_unique
        contents = [read_file(table.root / file) for file in table.files]
    return table.task, sorted(zip(contents, table.frame["label"], table.frame["split"], strict=True))


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=8, deadline=None)
@given(data=st.data())
def test_a_reader_gives_the_table_of_the_plain_csv(name, data):
    write, *abilities = WRITERS[name]
    rows = data.draw(tables(*abilities))
    expected = meaning(plain, rows)
    assert expected[1] == sorted(zip(rows["image"].map(content), rows["label"], rows["split"], strict=True))
    assert meaning(write, rows) == expected


def cells(source, *columns, **options):
    return read_table(source, **options).frame[list(columns)].to_numpy().tolist()


IMAGES = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}, {"id": 3, "file_name": "c.jpg"}]


def test_coco_boxes_locations_and_namesakes(tmp_path):
    marks = [{"image_id": 1, "category_id": 1, "bbox": []}, {"image_id": 2, "category_id": 2, "bbox": []}]
    document = {"images": IMAGES, "annotations": marks, "categories": [{"id": n, "name": "crane"} for n in (1, 2)]}
    assert cells(save(tmp_path / "t.json", document), "label") == [["crane (1)"], ["crane (2)"], ["[]"]]
    path = save(tmp_path / "t.json", document | {"images": [image | {"location": 7, "seq": 1} for image in IMAGES]})
    assert cells(path, "label", "location")[2] == ["", "7"]
    assert (read_table(path).group, read_table(path, columns={"group": "seq"}).group) == ("location", "seq")
    with pytest.raises(FeatcacheError, match="lacks the field or category '2'"):
        read_table(save(path, document | {"categories": document["categories"][:1]}))


def test_each_caption_is_a_row(tmp_path):
    texts = ["A cat sleeps on a sofa.", "One cat, asleep in a room."]
    sentences = [{"raw": text} for text in texts]
    forms = {
        "coco.json": {"images": IMAGES[:1], "annotations": [{"image_id": 1, "caption": text} for text in texts]},
        "karpathy.json": {"images": [{"filename": "a.jpg", "split": "restval", "sentences": sentences}]},
        "token.txt": "".join(f"a.jpg#{n}\t{text}\n" for n, text in enumerate(texts)),
    }
    for name, form in forms.items():
        assert cells(save(tmp_path / name, form), "image", "label", "text") == [
            ["a.jpg", "YES", text] for text in texts
        ]
    assert cells(tmp_path / "karpathy.json", "split") == [["train"]] * 2


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("t.csv", "a.jpg,cat\nb c.jpg,barn owl\n", ["cat", "barn owl"]),
        ("t.txt", "a.jpg 1 0 1\nb c.jpg 0 1 0\n", ["0|2", "1"]),
        ("t.txt", "a.jpg 3 17\nb c.jpg 4\n", ["3|17", "4"]),
        ("t.txt", "a.jpg\nb c.jpg\n", ["", ""]),
        ("t.txt", "image label\na.jpg cat\nb c.jpg barn owl\n", ["cat", "barn owl"]),
        ("t.json", '{"a.jpg": "cat", "b c.jpg": 4}', ["cat", "4"]),
        ("t.json", '{"data": [{"file": "a.jpg", "label": 1}, {"file": "b c.jpg"}]}', ["1", ""]),
    ],
)
def test_small_forms(write, name, text, labels):
    assert cells(write(name, text), "image", "label") == [["a.jpg", labels[0]], ["b c.jpg", labels[1]]]


def test_label_studio_with_two_questions(tmp_path):
    result = [{"from_name": name, "value": {"choices": [name.upper()]}} for name in ("kind", "sharp")]
    path = save(tmp_path / "t.json", [{"data": {"image": "a.jpg"}, "annotations": [{"result": result}]}])
    with pytest.raises(FeatcacheError, match="--column label=kind or --column label=sharp"):
        read_table(path)
    assert cells(path, "label", "kind", columns={"label": "sharp"}) == [["SHARP", "KIND"]]


def test_parquet_cells_of_each_kind(tmp_path):
    path, outside = tmp_path / "t.parquet", save(tmp_path / "b.jpg", content("b"))
    info = json.dumps({"info": {"features": {"label": {"names": ["tench, Tinca", "tench"], "_type": "ClassLabel"}}}})
    column = [{"bytes": content("a"), "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}]
    pq.write_table(pa.table({"image": column, "label": [0, -1]}, metadata={"huggingface": info}), path)
    assert cells(path, "image", "label") == [["a.jpg", "tench, Tinca"], ["b.jpg", ""]]
    assert read_table(path).files == ["t.parquet/image/0", outside.name]
    for cell, file in ((content("a"), "t.parquet/image/0"), (b"b.jpg", "b.jpg")):
        pq.write_table(pa.table({"image": [cell]}), path)
        assert read_table(path).files == [file]
    pq.write_table(pa.table({"left": [content("a")], "right": [content("b")]}), path)
    with pytest.raises(FeatcacheError, match="--column image=left or --column image=right"):
        read_table(path)
    assert read_table(path, columns={"image": "right"}).files == ["t.parquet/right/0"]


def test_a_table_beside_an_archive_finds_its_images_there(tmp_path):
    save(tmp_path / "loose/train/a.jpg", "a")
    archive = Path(shutil.make_archive(tmp_path / "kaggle/train", "zip", tmp_path / "loose"))
    for root in (None, archive):
        table = read_table(save(tmp_path / "kaggle/labels.csv", "id,label\na,cat\n"), root=root)
        assert read_file(table.root / table.files[0]) == b"a"


def test_the_numbered_list_of_cub_is_refused_with_a_fix_that_works(tree):
    paths = ["001.Albatross/a_1.jpg", "002.Auklet/b_2.jpg"]
    folder = tree(*(f"images/{path}" for path in paths), **{"images.txt": f"1 {paths[0]}\n2 {paths[1]}\n"})
    with pytest.raises(FeatcacheError, match=r"line number before each path.*give the folder that holds the class"):
        read_table(folder / "images.txt")
    for source in (folder, folder / "images"):
        assert read_table(source).frame["label"].tolist() == ["001.Albatross", "002.Auklet"]


def test_file_names_may_start_with_a_number_and_a_space(tree):
    folder = tree("1 a.jpg", "2 b.jpg", **{"list.txt": "1 a.jpg\n2 b.jpg\n"})
    assert read_table(folder / "list.txt").files == ["1 a.jpg", "2 b.jpg"]
