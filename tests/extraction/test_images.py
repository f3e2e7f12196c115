import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from featcache import FeatcacheError, encoders, import_features, open_cache
from featcache.extraction import scanning
from featcache.progress import Progress
from featcache.store.reclaiming import reclaim
from featcache.store.writer import writing

EXACT = {"precision": "fp32", "text": "none"}


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_two_backbones_in_one_pass_and_each_image_once(album, tiny_timm, tiny_hf_clip, assert_fresh):
    shutil.copy(album.folder / "0.bmp", album.folder / "5.bmp")
    cache = album.extract(tiny_timm, tiny_hf_clip, **EXACT)
    assert cache.table["image"].tolist() == album.table["image"].tolist()
    assert len(album.encoded) == 2 * 11
    assert cache.image_keys[0] == cache.image_keys[5]
    assert cache.features("tiny_timm", dtype=None).dtype == np.float16
    assert_fresh(cache, tiny_timm)
    assert_fresh(cache, tiny_hf_clip)
    assert album.said("reading")


def test_an_unchanged_run_with_a_bad_file_and_reading_a_moved_cache_import_no_torch(album, tiny_hf_clip, tmp_path):
    (album.folder / "3.bmp").write_bytes(b"not an image")
    album.extract(tiny_hf_clip)
    album.table.to_csv(album.folder / "table.csv", index=False)
    script = (
        "import sys, shutil, featcache; table, cache, model, moved = sys.argv[1:]\n"
        "featcache.extract(table, cache, backbones=model)\n"
        "assert featcache.open_cache(shutil.move(cache, moved)).features().shape == (11, 16)\n"
        "assert not {'torch', 'timm', 'open_clip', 'transformers'} & set(sys.modules)"
    )
    arguments = [album.folder / "table.csv", album.cache, tiny_hf_clip, tmp_path / "moved"]
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True, cwd=tmp_path)


def test_only_what_is_new_is_computed_and_rows_keep_their_splits(album, tiny_timm, assert_fresh):
    first = album.extract(tiny_timm, **EXACT)
    (album.folder / "1.bmp").rename(album.folder / "renamed.bmp")
    album.table.loc[1, "image"] = "renamed.bmp"
    album.table.loc[2, "label"] = "dog"
    assert album.extract(tiny_timm, **EXACT).fingerprint() == first.fingerprint()
    assert not album.encoded

    album.add(5)
    held_out = first.table.index[first.table["split"] == "test"][-1]
    (album.folder / album.table["image"][held_out]).write_bytes(album.picture(99))
    cache = album.extract(tiny_timm, **EXACT)
    assert len(album.encoded) == 6
    assert album.said("1 files have new content")
    assert cache.table["split"][:12].tolist() == first.table["split"].tolist()
    assert cache.fingerprint() != first.fingerprint()
    assert_fresh(cache, tiny_timm)


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of last change")
def test_settled_files_are_not_read_again_unless_they_change(album, tiny_timm, assert_fresh, monkeypatch):
    monkeypatch.setattr(scanning, "SETTLED_NS", 0)
    for path in album.folder.glob("*.bmp"):
        os.utime(path, (1, 1))
    album.extract(tiny_timm, **EXACT)
    hashed, key_of = [], scanning.key_of
    monkeypatch.setattr(scanning, "key_of", lambda content: hashed.append(content) or key_of(content))
    album.extract(tiny_timm, **EXACT)
    assert not hashed

    (album.folder / "0.bmp").write_bytes(album.picture(99))  # the same size and, next, the same time
    os.utime(album.folder / "0.bmp", (1, 1))
    assert_fresh(album.extract(tiny_timm, **EXACT), tiny_timm)
    assert set(hashed) == {album.picture(99)}


def test_a_file_changed_within_one_tick_of_the_clock(album, tiny_timm, assert_fresh, monkeypatch):
    path, stat = album.folder / "0.bmp", os.stat
    frozen = path.stat()
    monkeypatch.setattr(scanning, "SETTLED_NS", 3600 * 10**9)
    monkeypatch.setattr(os, "stat", lambda file, **options: frozen if str(file) == str(path) else stat(file, **options))
    album.extract(tiny_timm, **EXACT)
    path.write_bytes(album.picture(99))
    assert_fresh(album.extract(tiny_timm, **EXACT), tiny_timm)


def test_a_file_changed_between_hashing_and_encoding_is_set_aside(album, tiny_timm, monkeypatch):
    load = encoders.load_backbone

    def load_slowly(name):
        (album.folder / "0.bmp").write_bytes(album.picture(99))
        return load(name)

    monkeypatch.setattr(encoders, "load_backbone", load_slowly)
    assert "changed" in album.extract(tiny_timm, **EXACT).failures["reason"].item()


def test_bad_files_cost_their_own_rows_and_are_tried_again(album, tiny_timm, assert_fresh):
    splits = album.extract(tiny_timm, **EXACT).table["split"]
    (album.folder / "0.bmp").unlink()
    (album.folder / "1.bmp").write_bytes(b"")
    (album.folder / "2.bmp").write_bytes(album.picture(2)[:900])
    cache = album.extract(tiny_timm, **EXACT)
    assert cache.failures["image"].tolist() == ["0.bmp", "1.bmp", "2.bmp"]
    assert cache.failures["reason"].nunique() == 3
    assert album.said("Set aside 3 of 12")
    assert_fresh(cache, tiny_timm)

    for number in range(3):
        (album.folder / f"{number}.bmp").write_bytes(album.picture(number))
    assert album.extract(tiny_timm, **EXACT).table["split"].equals(splits)
    assert not album.encoded


def test_mistakes_leave_the_cache_as_it_was(album, tiny_timm):
    album.extract(tiny_timm, **EXACT)
    before, table = files_of(album.cache), album.table

    def refused(match, *backbones, **options):
        with pytest.raises(FeatcacheError, match=match):
            album.extract(*backbones, **EXACT | options)
        assert files_of(album.cache) == before

    refused("resnet50", "resnet5O")
    refused("images only", tiny_timm, text=tiny_timm)
    refused("precision", tiny_timm, precision="int8")
    refused("pairs only", tiny_timm, text_layer=1)
    album.table = table.drop(columns="image")
    refused("image")
    album.table = table.assign(image="elsewhere-" + table["image"])
    refused("--root")
    album.table = table
    for number in range(7):
        (album.folder / f"{number}.bmp").write_text(f"error page {number}")
    refused("7 of 12 rows failed")


def test_a_mistake_makes_no_folder(album, tiny_timm):
    with pytest.raises(FeatcacheError):
        album.extract(tiny_timm, text=tiny_timm)
    assert not album.cache.exists()


def test_another_table_needs_replace(album, tiny_timm, tiny_hf_clip, assert_fresh):
    album.extract(tiny_timm, tiny_hf_clip, **EXACT)
    album.add(12)
    album.table = album.table[10:]
    with pytest.raises(FeatcacheError, match="--replace"):
        album.extract(tiny_timm, **EXACT)
    cache = album.extract(tiny_timm, replace=True, **EXACT)
    assert (cache.backbones, len(album.encoded)) == (["tiny_timm"], 12)
    assert_fresh(cache, tiny_timm)
    reclaim(album.cache)
    assert len(list(album.cache.glob("shards/vectors-*"))) == 1


def test_fewer_options_drop_nothing(album, tiny_timm, tiny_hf_clip, assert_fresh):
    album.extract(tiny_timm, grid=True, views=2, precision="fp32")
    album.extract(tiny_hf_clip, precision="fp32")
    assert {name for _, name in album.encoded} == {"tiny_hf_clip"}
    album.add(3)
    cache = album.extract(precision="fp32")
    assert (cache.backbones, cache.text_encoders) == (["tiny_timm", "tiny_hf_clip"], ["tiny_hf_clip"])
    assert_fresh(cache, tiny_timm)
    assert_fresh(cache, tiny_hf_clip)

    vectors, (views, found) = cache.features("tiny_timm"), cache.views("tiny_timm", rows=np.arange(15))
    np.testing.assert_allclose(cache.grid("tiny_timm").astype(float).mean(1), vectors, atol=5e-3)  # a CNN pools so
    assert views.shape == (15, 2, 32)
    assert found.tolist() == (cache.table["split"] == "train").tolist()
    assert views[found].any(axis=2).all()


def test_only_an_explicit_fp32_redoes_rows(album, tiny_timm, assert_fresh):
    album.extract(tiny_timm, text="none")
    assert_fresh(album.extract(tiny_timm, **EXACT), tiny_timm)
    assert len(album.encoded) == 12
    assert_fresh(album.extract(tiny_timm, text="none"), tiny_timm)
    assert not album.encoded


def test_an_encoder_is_known_by_its_weights(album, tiny_timm, tmp_path, assert_fresh):
    album.extract(tiny_timm, **EXACT)
    copy = shutil.copytree(tiny_timm, tmp_path / "tiny_timm")
    album.extract(str(copy), **EXACT)
    assert not album.encoded

    weights = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    weights["conv1.weight"] *= -1
    save_file(weights, copy / "model.safetensors")
    album.extract(**EXACT)
    assert album.said("files of tiny_timm have changed")
    assert_fresh(album.extract(str(copy), **EXACT), str(copy))
    assert album.said("weights or the preprocessing of tiny_timm changed")


def test_a_source_that_only_the_cache_names_is_not_loaded(album, tiny_timm, tiny_hf_clip, monkeypatch):
    index = album.extract(tiny_timm, **EXACT).index
    record = replace(index.manifest.backbones[0], source=tiny_hf_clip)  # with stamps of files that do exist
    with writing(album.cache, Progress()) as writer:
        writer.commit(replace(index, manifest=replace(index.manifest, backbones=(record,))), ())
    monkeypatch.setattr(encoders, "load_backbone", pytest.fail)
    assert len(album.extract(**EXACT).table) == 12
    album.add(1)
    with pytest.raises(FeatcacheError, match="name it with --backbone"):
        album.extract(**EXACT)


def test_a_damaged_shard_is_computed_again(album, tiny_timm, assert_fresh):
    album.extract(tiny_timm, grid=True, **EXACT)
    shard = next(album.cache.glob("shards/vectors*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(FeatcacheError, match="checksum"):
        open_cache(album.cache).features()
    assert_fresh(album.extract(**EXACT), tiny_timm)
    assert album.said("fails its checksum")


def test_imported_and_extracted_features_share_a_cache(album, tiny_timm, assert_fresh):
    numbers = np.arange(12.0)[:, None]
    import_features(album.table, {"before": numbers}, album.cache)
    splits = open_cache(album.cache).table["split"]
    assert album.extract(tiny_timm, **EXACT).table["split"].equals(splits)
    cache = import_features(album.table[::-1], {"after": -numbers[::-1]}, album.cache)
    assert cache.backbones == ["before", "tiny_timm", "after"]
    assert cache.features("before").tolist() == (-cache.features("after")).tolist() == numbers[::-1].tolist()
    assert_fresh(cache, tiny_timm)
    album.add(1)
    with pytest.raises(FeatcacheError, match="import them again"):
        album.extract(tiny_timm, **EXACT)
