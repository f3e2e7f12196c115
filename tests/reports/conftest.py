"""Small runs on generated features and images. Each is trained once, and a test that writes takes a copy."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featcache

SCRIPT = "<script>document.title='ran'</script>"
SIZES = {"ant": 80, SCRIPT: 48, r"$\cat$": 32, "dog": 20, "eel": 16, "狐": 12}
QUICK = {"epochs": 4, "cmltnet.width": 16}


@pytest.fixture(scope="session")
def script():
    """The name of one class."""
    return SCRIPT


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Imported features, with a quarter of each class in val and in test."""
    random = np.random.default_rng(0)
    rows, features = [], []
    for kind, (name, size) in enumerate(SIZES.items()):
        for number in range(size):
            split = ("train", "val", "train", "test")[number % 4]
            rows.append((f"{kind}-{number}.jpg", name, f"w{kind}|other{number % 3}", split, "ab"[number // 4 % 2]))
            features.append(2 * np.eye(8)[kind] + random.normal(size=8))
    table = pd.DataFrame(rows, columns=["image", "label", "words", "split", "site"])
    return featcache.import_features(table, {"x": np.float32(features)}, tmp_path_factory.mktemp("imported") / "cache")


@pytest.fixture(scope="session")
def trained(cache):
    heads, out = ["linear", "cmltnet", "auto"], cache.path.with_name("first")
    return featcache.train_heads(cache, heads, seeds=2, settings=QUICK, by="site", out=out)


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return featcache.open_run(shutil.copytree(trained.path, tmp_path / "run"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A table of noisy images, wider than high, with a patch whose colour is the class in most of them."""
    folder, random, rows = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0), []
    for number in range(48):
        colour = number % 3
        pixels = random.integers(100, 140, (64, 96, 3), np.uint8)
        pixels[:32, 16:48] = 255 * np.eye(3)[(colour + (number >= 44)) % 3]
        Image.fromarray(pixels).save(folder / f"{number}.png")
        name = ("red", "green", "blue")[colour]
        rows.append((f"{number}.png", name, f"{name}|square", ("train", "val", "train", "test")[number % 4]))
    pd.DataFrame(rows, columns=["image", "label", "words", "split"]).to_csv(folder / "table.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def image_run(pictures, tiny_timm):
    cache = featcache.extract(
        pictures / "table.csv", pictures / "cache", backbones=tiny_timm, precision="fp32", grid=True
    )
    heads = ["auto", "linear", "cmltnet", "cmrr"]
    return featcache.train_heads(cache, heads, seeds=1, settings=QUICK, out=pictures / "run")


@pytest.fixture(scope="session")
def pair_run(pictures, tiny_hf_clip, tiny_bert):
    table = pd.read_csv(pictures / "table.csv").merge(pd.DataFrame({"text": ["red", "green", "blue"]}), how="cross")
    table["label"] = np.where(table["label"] == table["text"], "YES", "NO")
    table["language"] = np.where(table.index % 2, "en", "de")
    encoders = {"backbones": tiny_hf_clip, "text": tiny_bert, "precision": "fp32"}
    cache = featcache.extract(table.drop(columns="words"), pictures / "pairs", root=pictures, **encoders)
    return featcache.train_heads(cache, seeds=1, settings={"epochs": 3}, out=pictures / "pair-run")
