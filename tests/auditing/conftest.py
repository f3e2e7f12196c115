"""Generated features whose true labels are known, as imported caches."""

import itertools

import numpy as np
import pandas as pd
import pytest

import featcache

NAMES = np.array(["ant", "bee", "cat", "dog", "eel"], dtype=object)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Makes a cache from features and columns. The working folder is the test's own."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def make(features, task=None, **columns):
        table = pd.DataFrame({"image": [f"{row}.jpg" for row in range(len(features))], **columns})
        return featcache.import_features(table, {"x": np.float32(features)}, f"cache-{next(numbers)}", task=task)

    return make


@pytest.fixture
def blobs():
    """Makes normal classes of unit variance: the features, the true labels, and labels of which a share is wrong."""

    def make(rows=200, wrong=0.1, distance=4.0, shares=None):
        random = np.random.default_rng(0)
        truth = random.choice(len(NAMES), rows, p=shares)
        given = np.where(
            random.random(rows) < wrong, (truth + random.integers(1, len(NAMES), rows)) % len(NAMES), truth
        )
        return distance * np.eye(12)[truth] + random.normal(size=(rows, 12)), NAMES[truth], NAMES[given]

    return make
