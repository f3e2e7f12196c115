"""The caches in format-1/ were written by the first release. They are never remade: every later one must read them."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
from numpy.testing import assert_array_equal

from featcache import open_cache
from featcache.store.exporting import export
from featcache.store.reclaiming import reclaim

FOLDER = Path(__file__).parent / "format-1"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
CLIP, BERT = "tiny_hf_clip", "tiny_bert"
TEXTS = ["a cat", "two dogs", " ".join(["a very long passage about a dog"] * 4)]


def check_labels(cache):
    assert (cache.task, cache.backbones, cache.text_encoders) == ("single", [CLIP, "large"], [CLIP])
    assert cache.table.loc[1, ["image", "label", "words", "place"]].tolist() == ["1.bmp", "dog", "fur|bark", "园"]
    assert cache.failures["image"].to_dict() == {3: "3.bmp"}
    assert_array_equal(cache.features("large"), np.delete(np.arange(50).reshape(25, 2), 3, axis=0) * 1e4)
    assert_array_equal(cache.features(CLIP), EXPECTED["vectors"])
    assert_array_equal(cache.grid(CLIP, rows=[0, 5]), EXPECTED["grid"])
    assert_array_equal(cache.views(CLIP)[0], EXPECTED["views"])
    assert_array_equal(cache.word_vectors(CLIP, ["bark", "fur"])[0], EXPECTED["words"])
    assert_array_equal(cache.class_vectors(CLIP, ["cat", "dog"])[0], EXPECTED["classes"])
    assert_array_equal(cache.text_vectors(CLIP, ["a dog, café"])[0], EXPECTED["texts"])


def check_pairs(cache):
    assert (cache.task, len(cache.table), cache.text_encoder(BERT).text_layer) == ("pairs", 36, 1)
    assert_array_equal(cache.text_windows(BERT, TEXTS)[0], EXPECTED["windows"])
    assert_array_equal(cache.token_states(BERT, TEXTS[:2])[0], EXPECTED["tokens"])
    assert_array_equal(cache.text_layers(BERT)[1]["layer.0.output.dense.weight"], EXPECTED["layer"])


def test_every_kind_is_read_and_reading_writes_nothing():
    before = sorted(FOLDER.rglob("*"))
    check_labels(open_cache(FOLDER / "labels"))
    check_pairs(open_cache(FOLDER / "pairs"))
    assert sorted(FOLDER.rglob("*")) == before


def test_reclaiming_keeps_every_kind(tmp_path):
    for name, check in [("labels", check_labels), ("pairs", check_pairs)]:
        reclaim(shutil.copytree(FOLDER / name, tmp_path / name))
        check(open_cache(tmp_path / name))


def test_exports_hold_every_kind_of_feature(tmp_path):
    for name in ("labels", "pairs"):
        export(open_cache(FOLDER / name), tmp_path / f"{name}.h5")
    with h5py.File(tmp_path / "labels.h5") as file:
        backbone = file["backbones"][CLIP]
        assert_array_equal(backbone["grid"][[0, 5]], EXPECTED["grid"])
        assert_array_equal(backbone["views"], EXPECTED["views"])
        assert_array_equal(backbone["has_views"], EXPECTED["views"].any(axis=(1, 2)))
        assert_array_equal(file["text_encoders"][CLIP]["classes/vectors"], EXPECTED["classes"])
    with h5py.File(tmp_path / "pairs.h5") as file:
        texts = file["text_encoders"][BERT]["texts"]
        assert texts["strings"].asstr()[:].tolist() == TEXTS
        assert_array_equal(texts["token_states"][: texts["token_offsets"][2]], EXPECTED["tokens"])


def test_the_documented_h5py_reader():
    page = (Path(__file__).parents[2] / "docs" / "cache-format.md").read_text(encoding="utf-8")
    script, names = page.split("```python")[1].split("```")[0], {}
    exec(script.replace('"featcache-demo/cache"', json.dumps(str(FOLDER / "labels"))), names)
    assert_array_equal(names["features"], EXPECTED["vectors"])
