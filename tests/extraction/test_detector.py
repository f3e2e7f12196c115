"""Detected objects: in the cache, as a table's words, and as all that a matcher knows of an image."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from PIL import Image
from typer.testing import CliRunner

import featcache
from featcache import FeatcacheError
from featcache.cli import app
from featcache.store.exporting import export
from featcache.store.reclaiming import reclaim

NAMES = ["kite", "hot dog", "vase"]
QUICK = {"precision": "fp32", "layers": "none"}


@pytest.fixture(autouse=True)
def small_inputs(monkeypatch):
    monkeypatch.setattr("featcache.encoders.backends.from_detr.SIDE", 96)


@pytest.fixture
def cache(album, tiny_timm, tiny_bert, tiny_detr):
    return album.extract(tiny_timm, text=tiny_bert, detector=tiny_detr, **QUICK)


def test_the_objects_are_those_that_transformers_finds(album, cache, tiny_detr, tmp_path):
    model = transformers.DetrForObjectDetection.from_pretrained(tiny_detr)
    processor = transformers.DetrImageProcessorPil(size={"height": 96, "width": 96})
    images = [Image.open(album.folder / file) for file in cache.files]
    with torch.no_grad():
        boxes = processor.post_process_object_detection(model(**processor(images, return_tensors="pt")), 0.7)
    ranked = (each["labels"][each["scores"].argsort(descending=True)].tolist() for each in boxes)
    expected = [list(dict.fromkeys(NAMES[label - 1] for label in labels if label)) for labels in ranked]
    assert len(set(map(tuple, expected))) > 2
    assert (cache.objects(), cache.objects(rows=[3])) == (expected, [expected[3]])
    assert (cache.backbones, cache.detector, cache.features().shape) == (["tiny_timm"], "tiny_detr", (12, 32))

    reclaim(cache.path)
    shown = CliRunner().invoke(app, ["inspect", str(cache.path)]).output
    assert "12 images' detected objects" in shown
    assert ["kite", str(sum("kite" in names for names in expected))] in [line.split() for line in shown.splitlines()]
    joined, cache = ["|".join(names) for names in expected], featcache.open_cache(cache.path)
    export(cache, tmp_path / "all.h5")
    export(cache, tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv", na_filter=False)["detected_objects"].tolist() == joined
    with h5py.File(tmp_path / "all.h5") as file:
        assert file["detector/objects"].asstr()[:].tolist() == joined
        assert sorted(file["text_encoders/tiny_bert/words/strings"].asstr()) == sorted(NAMES)


def test_they_are_the_words_of_a_table_that_has_none(album, cache):
    def are_words(cache):
        return cache.table["words"].tolist() == ["|".join(names) for names in cache.objects()]

    assert are_words(cache)
    assert album.said("Taking the objects that tiny_detr found as the words")
    edited = album.table[::-1]
    run = featcache.train_heads(cache, "auto", table=edited, out=album.folder / "run")
    problem = featcache.load_model(run).head.problem
    trained = cache.objects(rows=np.flatnonzero(cache.table["split"] != "test"))
    assert (problem.backbones, bool(problem.vocabulary)) == (("tiny_timm",), True)
    assert set(problem.vocabulary) <= {name for names in trained for name in names}

    album.add(1)
    (album.folder / "0.bmp").write_bytes(album.picture(1))
    (album.folder / "2.bmp").write_bytes(b"no image")
    later = album.extract()
    assert [name for _, name in album.encoded].count("tiny_detr") == 2  # the new image, and the broken one
    assert later.objects()[:2] == [cache.objects()[1]] * 2
    assert are_words(later)
    album.table["words"] = later.index.table["words"][:-1]  # as exported, before a row was added
    assert are_words(album.extract())
    del album.table["words"]
    assert are_words(featcache.import_features(album.table, {"x": np.eye(13)}, album.cache))

    album.table["words"] = ["fur"] + [""] * 12
    assert set(album.extract().table["words"]) == {"fur", ""}
    assert album.said("has words of its own")
    with pytest.raises(FeatcacheError, match="extract with --detector"):
        album.extract(cache=album.folder / "plain", backbones=cache.encoder().source, text="none", **QUICK).objects()


def test_a_detector_and_a_backbone_cannot_change_places(album, tiny_timm, tiny_hf_vit, tiny_detr):
    with pytest.raises(FeatcacheError, match="is a detector and not a backbone"):
        album.extract(tiny_detr)
    with pytest.raises(FeatcacheError, match="not a DETR detector"):
        album.extract(tiny_timm, detector=tiny_hf_vit)
    assert not album.cache.exists()


def test_the_matcher_learns_from_objects_alone_and_predicts_for_new_images(album, cache, tiny_timm, tiny_bert):
    album.add(28)
    found = album.extract(precision="fp32").objects()
    rows = [(f"{n}.bmp", f"{name} {n % 5}", name in names) for n, names in enumerate(found) for name in NAMES]
    album.table = pd.DataFrame(rows, columns=["image", "text", "label"])
    album.table["split"] = np.repeat(["train"] * 24 + ["val"] * 8 + ["test"] * 8, 3)
    pairs = album.extract(precision="fp32")
    run = featcache.train_heads(pairs, ["detector", "text-only"], metric="roc-auc", out=album.folder / "run")
    matcher, control = run.record.results
    assert (matcher.backbones, matcher.uses) == (["tiny_detr"], ["detected objects"])
    assert matcher.scores["all"].mean > max(0.9, control.scores["all"].mean)

    model, test = featcache.load_model(run, "detector", device="cpu"), album.table[-24:]
    expected = model.predict(cache=pairs, split="test", scores=True)["score:YES"]
    shutil.rmtree(album.cache)
    album.encoded.clear()
    assert_allclose(model.predict(test, root=album.folder, scores=True)["score:YES"], expected, atol=0.05)
    assert {name for _, name in album.encoded} == {"tiny_detr"}
    with pytest.raises(FeatcacheError, match="no backbone to look into"):
        featcache.explain(run, album.folder / "0.bmp", texts="kite", variant="detector")
    with pytest.raises(FeatcacheError, match="extract again with --detector"):
        featcache.train_heads(album.extract(tiny_timm, text=tiny_bert, **QUICK), "detector")
