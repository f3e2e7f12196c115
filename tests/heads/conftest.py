"""Small generated caches whose classes and words can be learned from their features."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import featcache
from featcache.encoders.preprocessing import sample_image
from featcache.heads.batch import Batch, Problem

SIZES = {"ant": 60, "bee": 36, "cat": 24, "dog": 16, "eel": 12, "fox": 8}


def generated(multi):
    """A table with a quarter of each class in val and in test, and its features."""
    random = np.random.default_rng(0)
    centres = dict(zip(SIZES, random.normal(size=(len(SIZES), 16)), strict=True))
    rows, features = [], []
    for name, size in SIZES.items():
        for number in range(size):
            labels = sorted({name, str(random.choice(list(SIZES)))} if multi and number % 3 == 0 else {name})
            words = [f"{label}{random.integers(2)}" for label in labels] + [f"other{random.integers(4)}"]
            split = ("train", "val", "train", "test")[number % 4]
            rows.append((f"{name}{number}.jpg", "|".join(labels), "|".join(words), split, "ab"[number // 4 % 2]))
            features.append(sum(centres[label] for label in labels) + 0.9 * random.normal(size=16))
    return pd.DataFrame(rows, columns=["image", "label", "words", "split", "site"]), np.float32(features)


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    for task in ("single", "multi"):
        table, features = generated(task == "multi")
        featcache.import_features(table, {"x": features}, folder / task)
    return folder


@pytest.fixture
def make_cache(originals, tmp_path, monkeypatch):
    """A cache that has trained nothing yet. Runs land in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    return lambda task="single", name="cache": featcache.open_cache(shutil.copytree(originals / task, tmp_path / name))


@pytest.fixture
def single(make_cache):
    return make_cache()


@pytest.fixture
def example():
    """Makes a problem and a batch of six rows, the last of which has no words."""

    def make(task):
        torch.manual_seed(0)
        vocabulary = {"vocabulary": tuple("uvwxy"), "word_counts": (9, 7, 5, 3, 2), "words_per_row": 2}
        metric = "balanced-accuracy" if task == "single" else "map"
        problem = Problem(task, metric, tuple("abc"), (40, 8, 2), 50, ("x",), (7,), sizes={"grid": 4}, **vocabulary)
        labels = torch.eye(3)[[0, 1, 2, 0, 1, 0]]
        if task == "multi":
            labels[0, 2] = labels[4, 0] = 1
        words = torch.eye(5)[[0, 1, 2, 3, 4, 0]] + torch.eye(5)[[1, 2, 3, 4, 0, 1]]
        words[5] = 0
        return problem, Batch(torch.randn(6, 7), labels, words, {"grid": torch.randn(6, 9, 4)})

    return make


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Two dozen image files, tinted red or blue, in the current folder."""
    monkeypatch.chdir(tmp_path)
    labels = ["red", "blue"] * 12
    for number, label in enumerate(labels):
        Image.blend(sample_image(number, 64, 64), Image.new("RGB", (64, 64), label), 0.6).save(f"{number}.png")
    images, splits = [f"{number}.png" for number in range(24)], ["train"] * 16 + ["val"] * 4 + ["test"] * 4
    return pd.DataFrame({"image": images, "label": labels, "words": labels, "split": splits})
