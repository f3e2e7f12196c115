"""Predicting and querying take what a cache holds, and encode only the rest."""

import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import normalize

import featcache
from featcache import FeatcacheError, encoders
from featcache.encoders.runtime.text_engine import TextEngine


@pytest.fixture
def loads(monkeypatch):
    """The kinds of model that are loaded, in order."""
    loaded = []
    for kind, load in (("backbone", encoders.load_backbone), ("text_encoder", encoders.load_text_encoder)):

        def recorded(source, kind=kind, load=load):
            loaded.append(kind)
            return load(source)

        monkeypatch.setattr(f"featcache.encoders.load_{kind}", recorded)
        monkeypatch.setattr(f"featcache.heads.inference.run_encoders.load_{kind}", recorded)
    return loaded


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def trained(album, head, backbone, **options):
    cache = album.extract(backbone, precision="fp32", **options)
    run = featcache.train_heads(cache, head, seeds=1, out=album.folder / "run")
    album.encoded.clear()
    return cache, run


def scores(run, album, data):
    frame = featcache.load_model(run, device="cpu").predict(data, root=album.folder, scores=True)
    return frame.filter(like="score:").to_numpy()


def test_predict_encodes_only_the_images_that_the_runs_cache_lacks(album, tiny_timm, loads):
    cache, run = trained(album, "auto", tiny_timm)
    expected = featcache.load_model(run).predict(cache=cache, scores=True).filter(like="score:").to_numpy()
    before = state_of(album.cache)
    loads.clear()
    shutil.copy(album.folder / "3.bmp", album.folder / "renamed.bmp")
    assert_allclose(scores(run, album, album.table), expected, atol=1e-6)
    assert_allclose(scores(run, album, ["renamed.bmp", "0.bmp"]), expected[[3, 0]], atol=1e-5)
    assert loads == []

    (album.folder / "0.bmp").write_bytes(album.picture(100))  # an old name with new content
    mixed = scores(run, album, album.table)
    assert (len(album.encoded), loads) == (1, ["backbone"])
    assert_allclose(mixed[1:], expected[1:], atol=1e-6)
    assert state_of(album.cache) == before
    shutil.rmtree(album.cache)
    assert_allclose(scores(run, album, ["0.bmp"]), mixed[:1], atol=1e-5)


@pytest.mark.parametrize("fault", ["shard", "index", "other weights"])
def test_a_spoiled_cache_only_means_encoding(album, tiny_timm, tiny_hf_vit, fault):
    _, run = trained(album, "linear", tiny_timm, layers="none")
    expected = scores(run, album, album.table)
    if fault == "other weights":
        album.extract(shutil.copytree(tiny_hf_vit, album.folder / "tiny_timm"), replace=True)
    else:
        [file] = album.cache.glob("index.h5" if fault == "index" else "shards/vectors-*")
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    album.encoded.clear()
    before = state_of(album.cache)
    assert_allclose(scores(run, album, album.table), expected, atol=0.05)
    assert (len(album.encoded), state_of(album.cache)) == (12, before)


def test_a_new_text_for_cached_images_loads_only_the_text_side(album, tiny_hf_clip, loads, monkeypatch):
    rows = [(f"{n}.bmp", f"text {n + k}", ("YES", "NO")[k]) for n in range(12) for k in (0, 1)]
    album.table = pd.DataFrame(rows, columns=["image", "text", "label"]).assign(split="train")
    _, run = trained(album, "cosine", tiny_hf_clip, text=tiny_hf_clip)
    asked, encode = [], TextEngine.encode
    monkeypatch.setattr(TextEngine, "encode", lambda self, texts, layer: asked.extend(texts) or encode(self, texts))
    loads.clear()
    model = featcache.load_model(run, device="cpu")
    for text in ("new", "newer"):
        model.predict(pd.DataFrame({"image": ["0.bmp", "1.bmp"], "text": ["text 5", text]}), root=album.folder)
    assert (asked, loads) == (["new", "newer"], ["text_encoder"])


def test_queries_get_the_vectors_that_an_extraction_would_store(album, tiny_hf_clip, loads):
    album.table["text"] = "a pet"
    cache, name = album.extract(tiny_hf_clip, precision="fp32"), "tiny_hf_clip"
    album.add(1)
    album.table.loc[12, "text"] = "a {new} text"
    whole = album.extract(tiny_hf_clip, precision="fp32", cache=album.folder / "whole")
    searcher, before = featcache.Searcher(cache, device="cpu"), state_of(album.cache)
    images = normalize(cache.features())

    def assert_cosines(query, vector):
        scores = searcher.search(query, top=12).set_index("image")["score"][cache.table["image"]]
        assert_allclose(scores, images @ normalize(vector)[0], atol=0.02)

    loads.clear()
    assert_cosines(album.folder / "4.bmp", cache.features(rows=[4]))
    assert_cosines("a pet", cache.text_vectors(name, ["a pet"])[0])
    assert loads == []
    for _ in range(2):
        assert_cosines("a {new} text", whole.text_vectors(name, ["a {new} text"])[0])
    assert loads == ["text_encoder"]
    assert_cosines(album.folder / "12.bmp", whole.features(rows=[12]))
    assert state_of(album.cache) == before
    with pytest.raises(FeatcacheError, match=r"absent\.bmp"):
        searcher.search("absent.bmp")


def test_a_query_is_never_encoded_with_other_weights_than_the_caches(album, tiny_timm, tiny_hf_vit):
    folder = shutil.copytree(tiny_timm, album.folder / "model")
    cache = album.extract(folder, layers="none")
    shutil.rmtree(folder)
    shutil.copytree(tiny_hf_vit, folder)
    album.add(1)
    with pytest.raises(FeatcacheError, match="moved or changed"):
        featcache.search(cache, album.folder / "12.bmp")
    imported = featcache.import_features(album.table, {"x": np.eye(13)}, album.folder / "imported")
    with pytest.raises(FeatcacheError, match="imported features"):
        featcache.search(imported, album.folder / "12.bmp")
