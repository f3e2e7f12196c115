"""Near copies stay in one part, and a split that a cache stores stays as it is."""

import json
import shutil
import zipfile
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pandas as pd
from PIL import Image

from featcache import import_features, train_heads
from featcache.store.checksummed import open_verified, with_checksum
from featcache.store.index import INDEX, read_index


def bursts(album):
    """Three crops of each of 30 emoji. Returns the number of the emoji in each row."""
    random, rows = np.random.default_rng(0), []
    with files("featcache").joinpath("emoji.zip").open("rb") as file, zipfile.ZipFile(file) as archive:
        table = pd.read_csv(archive.open("table.csv"))
        for origin, name in enumerate(table["image"][table["label"].str.startswith("food")][::3][:30]):
            for shot in range(3):
                left, top, right, bottom = random.integers(0, 4, 4).tolist()
                image = Image.open(archive.open(name)).crop((left, top, 64 - right, 64 - bottom))
                image.save(album.folder / f"{origin}-{shot}.jpg", quality=int(random.integers(70, 95)))
                rows.append((f"{origin}-{shot}.jpg", "ab"[origin % 2]))
    album.table = pd.DataFrame(rows, columns=["image", "label"])
    return np.arange(90) // 3


def as_format_1(cache):
    """Take away what format 2 added."""
    with open_verified(cache / INDEX, mapped=False) as file:
        meta = {key: value for key, value in file.meta.items() if key not in ("former", "val_from_train", "group")}
        arrays = {name: file[name] for name in file.extents if name != "meta"}
    meta["rows"] = [column for column in meta["rows"] if column != "copy"]
    meta["shards"] = [name for name in meta["shards"] if not name.startswith("thumbnails")]
    (cache / INDEX).write_bytes(with_checksum(meta, arrays)[1])
    (cache / "featcache.json").write_text('{"format": 1}')
    for shard in cache.glob("shards/thumbnails-*"):
        shard.unlink()


def test_near_copies_and_only_they_are_kept_together(album, tiny_timm):
    origin = bursts(album)
    cache = album.extract(tiny_timm, views=1)
    assert cache.groups.tolist() == origin.tolist()
    assert cache.table["split"].groupby(origin).nunique().max() == 1
    assert cache.table["split"].value_counts().to_dict() == {"train": 66, "val": 12, "test": 12}
    assert cache.views()[1][cache.table["split"] == "train"].all()
    assert album.said("90 images are copies or near copies")


def test_making_only_thumbnails_is_not_called_nothing(album, tiny_timm):
    cache = album.extract(tiny_timm)
    as_format_1(cache.path)
    album.extract(tiny_timm)
    assert album.said(f"Made only {len(cache.table)} thumbnails")
    assert not album.said("Nothing to compute")


def test_a_later_copy_of_a_test_image_goes_to_test(album, tiny_timm):
    origin, whole = bursts(album), album.table
    album.table = whole[np.arange(90) % 3 < 2]
    before = album.extract(tiny_timm).table["split"]
    album.table = whole
    assert album.extract().table["split"].tolist() == before.to_numpy()[2 * origin].tolist()


def test_a_cache_of_format_1_keeps_its_split_and_learns_of_its_leak(album, tiny_timm):
    origin, stored = bursts(album), ["train", "test", "train"] * 20 + ["val"] * 30
    album.table["split"] = stored
    album.extract(tiny_timm)
    as_format_1(album.cache)
    album.table["split"] = album.table["split"].replace("val", "train")  # 0.2 took its validation rows from these
    for _ in range(2):
        cache = album.extract()
        assert (cache.table["split"].tolist(), cache.groups.tolist(), album.encoded) == (stored, origin.tolist(), [])
    assert album.said("20 test rows share an image, a near copy or a subject with a training row")
    assert json.loads((album.cache / "featcache.json").read_bytes()) == {"format": 2}
    assert train_heads(cache, "auto", out=album.folder / "run").record.rows["train"] == 70  # the val rows train too
    assert "val" not in set(album.extract(tiny_timm, replace=True).table["split"])
    assert not read_index(album.cache).manifest.val_from_train


def test_the_negatives_of_a_cache_of_format_1_count(tmp_path):
    table = pd.DataFrame(
        {"image": range(60), "label": ["a|b", "", "b", "a", ""] * 12, "split": ["train", "val", "test"] * 20}
    )
    cache = import_features(
        table.replace("", "a"), {"x": np.random.default_rng(0).normal(size=(60, 4))}, tmp_path / "c"
    )
    index = replace(cache.index, table=cache.index.table.assign(label=table["label"]))
    (cache.path / INDEX).write_bytes(index.serialised()[1])
    as_format_1(cache.path)
    assert train_heads(cache.path, "auto", out=tmp_path / "run").record.rows["test"] == 20


def test_one_file_under_two_labels_is_named(album, tiny_timm):
    shutil.copy(album.folder / "0.bmp", album.folder / "1.bmp")
    album.extract(tiny_timm)
    assert album.said("0.bmp (cat) and 1.bmp (dog)")
