import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featcache


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports the first `count` of some rows into `cache`, in the test's own folder, and returns their vectors."""
    monkeypatch.chdir(tmp_path)

    def run(count, classes=("cat", "dog"), **options):
        numbers = np.arange(count)
        table = pd.DataFrame({"image": [f"{i}.jpg" for i in numbers], "label": [classes[i % 2] for i in numbers]})
        vectors = np.float32(np.stack([numbers, 40 * (numbers % 2), numbers % 7], 1))
        featcache.import_features(table, {"x": vectors}, "cache", **options)
        return vectors

    return run


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A table of 30 small images whose colour tells their class."""
    folder, random, rows = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), []
    for number in range(30):
        label, split = ("red", "green", "blue")[number % 3], ("train", "train", "train", "val", "test")[number % 5]
        pixels = np.clip(90 + 80 * np.eye(3)[number % 3] + 40 * random.normal(size=(4, 4, 3)), 0, 255)
        Image.fromarray(np.uint8(pixels)).resize((40, 40)).save(folder / f"{number}.png")
        rows.append((str(folder / f"{number}.png"), label, f"{label}ish|other{number % 2}", split))
    return pd.DataFrame(rows, columns=["image", "label", "words", "split"])
