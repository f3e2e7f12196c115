"""The middle layers in a cache equal the upstream models' own states, and a cache remembers what was chosen."""

import logging
import shutil
from dataclasses import replace
from threading import Thread

import h5py
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image

from featcache import FeatcacheError, extract
from featcache.encoders import blocks, load_backbone
from featcache.encoders.names import DEFAULT_BACKBONES, SHORT_NAMES, NotDownloaded
from featcache.encoders.preprocessing import sample_image
from featcache.extraction import forecast, layer_choice
from featcache.kinds.feature_kind import Block
from featcache.kinds.middle_layers import as_setting, offered, preferred, summaries
from featcache.progress import Progress
from featcache.store.exporting import export
from featcache.store.writer import writing

QUIET = {"text": "none", "device": "cpu"}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(5):
        sample_image(number, 70, 64).save(f"{number}.png")
    return pd.DataFrame({"image": [f"{number}.png" for number in range(5)]})


def stored(cache):
    chosen = summaries(cache.encoder().extras["layers"])
    parts = np.split(cache.read("layers")[0][:, 0], np.cumsum([each.width for each in chosen])[:-1], 1)
    return {each.name: part.astype(float) for each, part in zip(chosen, parts, strict=True)}


def undecide(cache):
    """Make the cache one from before there were middle layers."""
    manifest = replace(cache.index.manifest, backbones=(replace(cache.encoder(), layers_chosen=False),))
    with writing(cache.path, Progress()) as writer:
        writer.commit(replace(cache.index, manifest=manifest), manifest.shelves())


def upstream_states(model, module, pixels):
    if model == "tiny_timm":
        return module.forward_intermediates(pixels, intermediates_only=True)[1:]
    if model == "tiny_clip":
        found = module.forward_intermediates(pixels, output_fmt="NLC", output_extra_tokens=True)
        both = zip(found["image_intermediates_prefix"], found["image_intermediates"], strict=True)
        return [torch.cat(pair, 1) for pair in both]
    return getattr(module, "vision_model", module)(pixels, output_hidden_states=True).hidden_states[1:]


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("model", ["tiny_timm", "tiny_clip", "tiny_hf_vit", "tiny_hf_clip"])
def test_the_summaries_are_those_of_the_librarys_own_states(photos, request, model, precision):
    backbone = load_backbone(folder := request.getfixturevalue(model))
    pixels, expected = torch.stack([backbone.preprocessing(Image.open(file)) for file in photos["image"]]), {}
    with torch.no_grad():
        for number, states in enumerate(upstream_states(model, backbone.module, pixels), 1):
            if states.ndim == 4:
                expected |= {f"mean{number}": states.mean((2, 3)), f"max{number}": states.amax((2, 3))}
            else:
                normed = F.layer_norm(states, states.shape[2:])
                expected |= {f"mean{number}": normed[:, 1:].mean(1), f"class{number}": normed[:, 0]}
    cache = extract(photos, "all", backbones=folder, layers="all", precision=precision, **QUIET)
    assert stored(cache).keys() == expected.keys()
    for name, values in stored(cache).items():
        error = np.linalg.norm(values - expected[name].numpy(), axis=1) / np.linalg.norm(values, axis=1)
        assert error.max() < (2e-3 if precision == "fp32" else 0.1), name
    plain = extract(photos, "none", backbones=folder, layers="none", precision=precision, **QUIET)
    np.testing.assert_array_equal(cache.features(), plain.features())


@pytest.mark.parametrize(
    ("build", "count", "first", "last"),
    [
        (lambda: timm.create_model("swin_tiny_patch4_window7_224"), 12, "mean1:96", "mean12:768"),
        (lambda: timm.create_model("convnext_atto"), 12, "mean1:40", "mean12:320"),
        (lambda: timm.create_model("densenet121"), 10, "mean1:64", "mean10:1024"),
        (lambda: torchvision.models.VisionTransformer(224, 32, 3, 2, 16, 32), 3, "mean1:16", "mean3:16"),
    ],
)
def test_the_blocks_of_other_architectures_and_their_channels_are_found(tiny_timm, build, count, first, last):
    blocks.watch(module := build().eval())
    backbone = replace(load_backbone(tiny_timm), forward=lambda module, pixels, _: (module(pixels), None))
    with torch.no_grad():
        found = backbone.activations(module, torch.randn(1, 3, 224, 224), False).blocks
    means = as_setting(each for each in offered(found) if each.pooling == "mean").split(",")
    assert (len(found), means[0], means[-1]) == (count, first, last)


def test_a_pass_in_another_thread_is_not_collected(tiny_timm):
    module = load_backbone(tiny_timm).module
    with blocks.block_outputs() as outputs:
        (other := Thread(target=module, args=[torch.zeros(2, 3, 64, 64)])).start()
        other.join()
        module(torch.zeros(1, 3, 64, 64))
    assert [len(output) for output in outputs] == [1] * 4


@pytest.mark.parametrize(("depth", "width", "count"), [(12, 768, 10), (24, 1024, 7), (1, 8, 2)])
def test_the_default_takes_at_most_16_kb_an_image(depth, width, count):
    chosen = preferred([Block(torch.zeros(1, 5, width), 1)] * depth)
    assert len(set(chosen)) == len(chosen) == count
    assert 2 * sum(each.width for each in chosen) < 16_000


def test_a_choice_is_kept_until_another_is_made(photos, tiny_clip):
    def layers(rows, **options):
        return extract(photos[:rows], "c", **QUIET, **options).encoder().extras.get("layers")

    assert layers(3, backbones=tiny_clip, layers="none") is None
    assert layers(4) is layers(4, backbones=tiny_clip) is None
    assert layers(4, layers=[1, "class2"]) == layers(5) == "class1:32,mean1:32,class2:32"
    assert layers(5, layers="none") is None
    assert len(summaries(layers(5, layers="auto"))) == 4
    for wrong, message in (("3", "no layer 3 in the backbone 'tiny_clip'; choose from class1"), ("0", "Cannot use")):
        with pytest.raises(FeatcacheError, match=message):
            layers(5, layers=wrong)


def test_a_cache_from_before_the_middle_layers_is_extended_and_keeps_its_vectors(photos, tiny_timm, caplog):
    old = extract(photos, "c", backbones=tiny_timm, layers="none", **QUIET)
    undecide(old)
    with caplog.at_level(logging.INFO, "featcache"):
        new = extract(photos, "c", **QUIET)
    assert caplog.text.count("Adding the middle layers of tiny_timm") == 1
    assert set(old.index.manifest.shards) < set(new.index.manifest.shards)
    fresh = extract(photos, "fresh", backbones=tiny_timm, **QUIET)
    np.testing.assert_array_equal(new.read("layers")[0], fresh.read("layers")[0])


def test_an_older_cache_is_still_updated_where_its_model_cannot_be_had(photos, tiny_timm, monkeypatch, caplog):
    def offline(name):
        raise NotDownloaded("offline")

    old = extract(photos, "c", backbones=tiny_timm, layers="none", **QUIET)
    undecide(old)
    monkeypatch.setattr("featcache.encoders.load_backbone", offline)
    with caplog.at_level(logging.INFO, "featcache"):
        assert len(extract(photos[:4], "c", **QUIET).table) == 4
    assert "middle layers of tiny_timm are not added" in caplog.text


@pytest.mark.parametrize("named", [True, False])
def test_another_architecture_in_the_same_folder_gets_layers_of_its_own(photos, tiny_timm, tiny_hf_vit, named):
    extract(photos[:4], "c", backbones=shutil.copytree(tiny_timm, "model"), **QUIET)
    shutil.rmtree("model")
    cache = extract(
        photos, "c", backbones=shutil.copytree(tiny_hf_vit, "model"), layers="auto" if named else None, **QUIET
    )
    assert {name: part.shape for name, part in stored(cache).items()} == dict.fromkeys(
        ["class1", "mean1", "class2", "mean2"], (5, 32)
    )


def test_an_export_names_the_summaries(photos, tiny_clip):
    export(extract(photos, "c", backbones=tiny_clip, layers=[1], **QUIET), "all.h5")
    with h5py.File("all.h5") as file:
        assert file["backbones/tiny_clip/layers"].attrs["setting"] == "class1:32,mean1:32"


def test_a_very_large_set_gets_fewer_and_is_told_why(photos, tiny_clip, monkeypatch, caplog):
    monkeypatch.setattr(layer_choice, "MOST_BYTES", 5 * 2 * 70)
    with caplog.at_level(logging.INFO, "featcache"):
        assert len(stored(extract(photos, "c", backbones=tiny_clip, **QUIET))) == 2
    assert "Keeping 2 summaries of the middle layers of tiny_clip and not 4, so that 5 images" in caplog.text


def test_a_new_cache_gets_the_default_backbones_and_a_forecast(photos, tiny_clip, monkeypatch, caplog, tmp_path):
    for name in DEFAULT_BACKBONES:
        monkeypatch.delitem(SHORT_NAMES, name)
        shutil.copytree(tiny_clip, name)
    monkeypatch.setattr(forecast, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(forecast, "worker_count", lambda device: 1)
    monkeypatch.setattr(forecast, "LONG_MINUTES", 0)
    with caplog.at_level(logging.INFO, "featcache"):
        cache = extract(photos, "new", **QUIET)
    np.testing.assert_array_equal(cache.features(), cache.features("siglip2-b16"))
    assert cache.backbones == ["siglip2-b16", "dinov2-s", "clip-b32"]
    assert caplog.text.count("these 5 will take about") == caplog.text.count("quick choice is --backbone clip-b32") == 1
    extract(photos[:4], "old", backbones="clip-b32", **QUIET)
    assert extract(photos, "old", **QUIET).backbones == ["clip-b32"]
