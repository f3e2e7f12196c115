"""A feature kind comes from one small file, and large features are read in batches with the same results."""

import gc
import runpy
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from featcache import FeatcacheError, explain, extract, load_model, open_cache, train_heads
from featcache.encoders import load_backbone
from featcache.heads.batch import Lazy
from featcache.heads.data import stored_columns
from featcache.heads.data.study import Study
from featcache.heads.registry import find_head
from featcache.kinds import FEATURE_KINDS, FeatureKind
from featcache.store.exporting import export
from featcache.store.reclaiming import reclaim
from featcache.store.summary import summary
from featcache.store.writer import Writer

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "channel_maxima.py"
EXACT = {"precision": "fp32", "device": "cpu"}


@pytest.fixture
def registered():
    runpy.run_path(str(EXAMPLE))
    yield
    FEATURE_KINDS.pop("maxima", None)


def test_a_new_kind_is_extracted_stored_trained_on_and_predicted_from(table, tiny_timm, registered, monkeypatch):
    plain = extract(table, "c", backbones=tiny_timm, text="none", **EXACT)
    with pytest.raises(FeatcacheError, match=r"needs the maxima of 'tiny_timm'.* --extra maxima"):
        train_heads(plain, str(EXAMPLE))
    estimates = []
    monkeypatch.setattr(Writer, "require_room", lambda writer, size: estimates.append(size))
    cache = extract(table, "c", extras={"maxima": True}, **EXACT)
    assert estimates == [24 * (40 + 2 * 32)]

    backbone = load_backbone(tiny_timm)
    with torch.no_grad():
        pixels = torch.stack([backbone.preprocessing(Image.open(file)) for file in table["image"]])
        expected = backbone.module.forward_features(pixels).flatten(2).max(2).values.numpy()
    np.testing.assert_allclose(cache.read("maxima")[0][:, 0], expected, atol=1e-3, rtol=2e-3)
    assert summary(cache)["backbones"][0]["stored"] == {"vectors": 24, "layers": 24, "maxima": 24}

    run = train_heads(cache, str(EXAMPLE), seeds=1, settings={"epochs": 60, "lr": 0.05})
    assert (run.variant().uses, run.results["accuracy"].item()) == (["maxima"], 100)
    model = load_model(run.path, head=EXAMPLE)
    cached, fresh = model.predict(cache=cache, scores=True), model.predict(table["image"].tolist(), scores=True)
    np.testing.assert_allclose(fresh["score:red"], cached["score:red"], atol=0.03)
    assert explain(run, "0.png", head=EXAMPLE)[0].probability == pytest.approx(cached["score:red"][0], abs=0.01)

    extract(table[:20], "c", **EXACT)
    del FEATURE_KINDS["maxima"]  # what is stored can be kept and read without the kind's code, but not computed
    assert reclaim("c") > 0
    export(open_cache("c"), "all.h5")
    with h5py.File("all.h5") as file:
        np.testing.assert_allclose(file["backbones/tiny_timm/maxima"][:, 0], expected[:20], atol=1e-3, rtol=2e-3)
    with pytest.raises(FeatcacheError, match="'maxima' is not registered"):
        extract(table, "c", **EXACT)
    with pytest.raises(FeatcacheError, match="did you mean 'grid'"):
        extract(table, "c", extras={"grids": True})


def test_a_kind_with_an_unusable_name_or_shape_is_refused(table, tiny_timm, monkeypatch):
    class Flat(FeatureKind):
        def compute(self, activations, setting):
            return activations.vectors

    with pytest.raises(FeatcacheError, match="only the letters"):
        Flat("top5")
    monkeypatch.setitem(FEATURE_KINDS, "flat", Flat("flat"))
    with pytest.raises(FeatcacheError, match="gives 2 axes"):
        extract(table, "c", backbones=tiny_timm, text="none", extras={"flat": True})


@pytest.mark.parametrize("head", ["cmrr", "mlp", "auto", "igfe", "cross-encoder"])
def test_lazy_reading_changes_no_weight_and_no_prediction(table, tiny_timm, tiny_bert, monkeypatch, tmp_path, head):
    if paired := head in ("igfe", "cross-encoder"):
        texts = ["a red dog", "a blue cat runs", "the dog"] * 8
        table = table.assign(text=texts, words="", label=["YES", "NO"] * 12)
    cache = extract(table, "c", backbones=tiny_timm, text=tiny_bert, grid=True, views=2, **EXACT)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    results = []
    for held in (2**28, 0):
        monkeypatch.setattr(stored_columns, "HELD_BYTES", held)
        run = train_heads(cache, head, seeds=1, settings={} if head == "auto" else {"epochs": 2})
        for stage in Path("c/stages").iterdir():
            stage.unlink()
        model = load_model(run.path)
        rows = model.encoders.new_inputs(run.read_table(table[-4:], None))
        scores = model.head.scores(next(rows.batches(4))).tolist()
        results.append(((run.path / "variants/0/weights.safetensors").read_bytes(), scores))
    assert results[0] == results[1]
    assert all(isinstance(rows.extra[name].values, Lazy) for name in {"grid", "tokens"} & set(rows.extra))
    assert paired == ("tokens" in rows.extra)
    del rows
    gc.collect()
    assert not list(temporary.glob("featcache-*"))


@pytest.mark.parametrize(("head", "kind"), [("cmrr", "grid"), ("mlp", "views")])
def test_the_stage_key_follows_the_content_of_lazy_features(table, tiny_timm, monkeypatch, head, kind):
    monkeypatch.setattr(stored_columns, "HELD_BYTES", 0)
    cache = extract(table, "c", backbones=tiny_timm, text="none", grid=True, views=2, **EXACT)

    def key():
        chosen, study = (
            find_head(head, cache.task).kind,
            Study(cache, cache.table, cache.task, None, torch.device("cpu")),
        )
        return study.data(chosen, chosen.Config(), ("tiny_timm",), 0, 0)[1]

    def with_one_value_changed(wanted, *args, rows=None, **options):
        values, found = read(wanted, *args, rows=rows, **options)
        values[np.asarray(rows) == 15, -1, -1] += wanted == kind
        return values, found

    before, read = key(), cache.read
    assert key() == before
    monkeypatch.setattr(cache, "read", with_one_value_changed)
    assert key() != before
