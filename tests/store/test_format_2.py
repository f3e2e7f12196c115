"""The caches in format-2/ hold what format 2 added. They are never remade: every later release must read them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from featcache import open_cache
from featcache.store.reclaiming import reclaim

FOLDER = Path(__file__).parent / "format-2"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))


@pytest.mark.parametrize(("name", "task"), [("subjects", "single"), ("negatives", "multi"), ("pairs", "pairs")])
def test_the_features_are_read_and_reclaiming_keeps_them(name, task, tmp_path):
    reclaim(shutil.copytree(FOLDER / name, tmp_path / name))
    for cache in (open_cache(FOLDER / name), open_cache(tmp_path / name)):
        assert cache.task == task
        assert_array_equal(cache.features(), EXPECTED[name])


def test_groups_near_copies_former_rows_and_the_pixel_range_are_read():
    cache = open_cache(FOLDER / "subjects")
    rows, manifest = cache.index.rows, cache.index.manifest
    assert len(set(cache.groups)) == cache.table["subject"].nunique() == 36
    assert rows["copy"][0] == rows["copy"][1] != rows["copy"][2]
    assert (manifest.pixel_range, rows["depth"][2]) == ((0, 4095), "deep")
    assert cache.index.former[["image", "split"]].to_numpy().tolist() == [["71.png", "test"]]


def test_rows_to_which_no_label_applies_are_read():
    labels = open_cache(FOLDER / "negatives").table["label"]
    assert (labels[:3].tolist(), (labels == "[]").sum()) == (["[]", "cat|dog", "cat"], 28)
