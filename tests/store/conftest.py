import numpy as np
import pandas as pd
import pytest

from featcache import import_features


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """No test cuts the power, and waiting for the disk would be most of their time."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def imported(tmp_path):
    """Imports rows 0 to `count` into one cache; row i's vector depends on i alone, and float16 holds it exactly."""

    def run(count, start=0, **options):
        numbers = np.arange(start, count)
        table = pd.DataFrame({"image": [f"{i}.jpg" for i in numbers], "label": [f"class {i % 3}" for i in numbers]})
        vectors = (numbers[:, None] * np.arange(1, 5) % 1021 + 1).astype(np.float32)
        import_features(table, {"x": vectors}, tmp_path / "cache", **options)
        return vectors

    return run


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def small_shards(monkeypatch):
    """Imports write ten rows a shard, which then need merging."""
    monkeypatch.setattr("featcache.extraction.importing.SHARD_BYTES", 480)


@pytest.fixture
def contents():
    def read(folder):
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.parent.name != "locks"}

    return read
