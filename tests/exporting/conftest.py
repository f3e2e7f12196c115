"""Small images of many shapes whose colour tells their class, and runs on them with tiny models."""

import gc
import re
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import featcache
from featcache.encoders.preprocessing import sample_image

CLASSES = {"007": "red", 'é "b", c': "green", "null": "blue"}


@pytest.fixture(scope="module", autouse=True)
def rare_collections():
    """As in the command. Tracing makes so many objects that collecting them is a good part of its work."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*before)


@pytest.fixture(scope="session")
def gallery(tmp_path_factory):
    """A folder with the images, `single.csv` and `multi.csv`."""
    folder, rows = tmp_path_factory.mktemp("gallery"), []
    for number in range(30):
        label, image = list(CLASSES)[number % 3], sample_image(number, 50 + 3 * number, 101 - number)
        Image.blend(image, Image.new("RGB", image.size, CLASSES[label]), 0.3).save(folder / f"{number}.png")
        split = ("train", "train", "train", "val", "test")[number % 5]
        rows.append((f"{number}.png", label, f"{CLASSES[label]}|other{number % 2}", split))
    table = pd.DataFrame(rows, columns=["image", "label", "words", "split"])
    table.to_csv(folder / "single.csv", index=False)
    table.assign(label=table["label"] + ["", "|odd"] * 15).to_csv(folder / "multi.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def run_of(gallery, tmp_path_factory):
    """Extracts in float32, trains `heads` briefly, and returns the cache and the run."""

    def make(backbones, heads="linear", task="single", **options):
        folder, options = tmp_path_factory.mktemp("study"), {"text": "none", "precision": "fp32"} | options
        cache = featcache.extract(gallery / f"{task}.csv", folder / "cache", backbones=backbones, **options)
        settings = {} if heads == "auto" else {"epochs": 3, "lr": 0.01}
        return cache, featcache.train_heads(cache, heads, seeds=1, settings=settings, out=folder / "run")

    return make


@pytest.fixture(scope="session")
def manual_code():
    """The manual's code for running an exported file."""
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text("utf-8")
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture
def manual(manual_code):
    """Its names."""
    exec(manual_code, names := {})
    return names
