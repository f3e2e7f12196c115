import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from featcache.encoders import load_backbone
from featcache.encoders.preprocessing import Preprocessing, sample_image
from featcache.encoders.runtime import precision
from featcache.encoders.runtime.image_engine import ImageEngine, ImageSource
from featcache.errors import FeatcacheError

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def backbone(tiny_timm):
    return load_backbone(tiny_timm)


@pytest.fixture(scope="module")
def engine(backbone, device):
    return ImageEngine([backbone], device)


def test_a_bad_image_costs_its_own_row_only(engine, pictures, collect, tmp_path):
    bad = [
        ImageSource("cut", lambda: pictures[0].read()[:300]),
        ImageSource("missing", (tmp_path / "no.jpg").read_bytes),
        ImageSource("empty", lambda: b""),
    ]
    batches = list(engine.encode([bad[0], *pictures[:3], bad[1], *pictures[3:], bad[2]]))
    failures = {key: reason for batch in batches for key, reason in batch.failures.items()}
    assert [key for batch in batches for key in batch.keys] == [picture.key for picture in pictures]
    assert list(failures) == ["cut", "missing", "empty"]
    assert "No such file" in failures["missing"]
    vectors = np.concatenate([batch.features["tiny_timm", "vectors"][:, 0] for batch in batches])
    np.testing.assert_allclose(vectors, collect(engine, pictures, "tiny_timm"), atol=1e-5)
    [nothing] = engine.encode(bad, {"tiny_timm": {"grid": True, "views": 2}})
    assert [features.shape for features in nothing.features.values()] == [(0, 4, 32), (0, 2, 32)]
    assert min(engine.seconds.values()) > 0


def test_other_backbones_in_the_pass_change_nothing(backbone, engine, tiny_hf_clip, device, as_image, collect):
    large = [as_image("large", sample_image(0, 800, 600), "JPEG")]  # drafted differently for 32 and 64 pixels
    small = load_backbone(tiny_hf_clip)
    both = ImageEngine([backbone, small], device)
    np.testing.assert_array_equal(collect(both, large, backbone.name), collect(engine, large, backbone.name))
    alone = ImageEngine([small], device)
    np.testing.assert_array_equal(collect(both, large, small.name), collect(alone, large, small.name))


def test_a_view_depends_on_its_key_and_number_only(engine, pictures, collect):
    def views(pictures, count):
        return collect(engine, pictures, "tiny_timm", "views", {"tiny_timm": {"views": count}})

    three = views(pictures, 3)
    np.testing.assert_allclose(views(pictures[4:5], 2), three[4:5, :2], atol=1e-5)
    assert len(np.unique(three.reshape(33, -1), axis=0)) == 33
    assert not np.allclose(views([pictures[4]._replace(key="another")], 2), three[4:5, :2])


def test_it_reads_only_a_little_ahead_and_stops_cleanly(engine, pictures):
    taken, threads = itertools.count(), torch.get_num_threads()
    batches = engine.encode(pictures[0] for _ in taken)
    size = len(next(batches).keys)
    batches.close()
    assert next(taken) <= size * (2 * max(threads, 32) + 1)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("featcache")]
    assert torch.get_num_threads() == threads


def test_without_native_bf16_it_stays_in_fp32(backbone, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    outputs = ImageEngine([backbone], CPU).runners[backbone.name]
    assert (outputs.precision, outputs.reason) == ("fp32-fast", "no native bf16 is available")


def test_it_steps_back_when_half_precision_disagrees(backbone, monkeypatch):
    def fragile(module, pixels, grid):
        return (pixels.mean(2).flatten(1) + 1000) - 1000, None

    monkeypatch.setattr(precision, "half_precision", lambda device: torch.bfloat16)
    outputs = ImageEngine([replace(backbone, forward=fragile)], CPU).runners[backbone.name]
    assert (outputs.precision, outputs.reason) == ("fp32-fast", "bf16 changed its features on samples")


def test_an_image_that_overflows_float16_is_redone(backbone, device, as_image, collect, monkeypatch):
    def steep(module, pixels, grid):
        return (pixels.mean((2, 3)) * 7).exp(), None

    monkeypatch.setattr(precision, "half_precision", lambda device: torch.float16)
    engine = ImageEngine([replace(backbone, forward=steep)], device)
    white = sample_image(0).point(lambda value: 255)
    assert engine.runners[backbone.name].precision == "fp16"
    expected = np.exp(7 * (1 - np.array(backbone.preprocessing.mean)) / backbone.preprocessing.std)
    np.testing.assert_allclose(collect(engine, [as_image("white", white)], backbone.name)[0], expected, rtol=1e-3)


def test_weights_that_give_nan_are_refused(backbone):
    with pytest.raises(FeatcacheError, match="NaN"):
        ImageEngine([replace(backbone, forward=lambda module, pixels, grid: (module(pixels) * np.nan, None))], CPU)


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize(("mode", "fit"), [("center", "shortest"), ("squash", "squash"), ("border", "longest")])
def test_each_way_of_fitting_equals_timms(images, size, mode, fit):
    from timm.data import create_transform

    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    theirs = create_transform((3, *size), crop_pct=0.8, crop_mode=mode, interpolation="bilinear", mean=mean, std=std)
    ours = Preprocessing(size, (size[0] * 5 // 4, size[1] * 5 // 4), fit, "bilinear", mean, std, (102, 128, 153))
    for image in images:
        torch.testing.assert_close(ours(image), theirs(image))
        assert np.abs(ours.quick_centre(np.array(image)) - np.asarray(ours.centre(image), int)).max() <= 2


@pytest.mark.parametrize("shape", [(1, 1), (2, 60_000), (60_000, 1)])
def test_slivers_and_single_pixels_are_images_too(backbone, shape):
    pixels, preprocessing = np.array(sample_image(0, *shape)), backbone.preprocessing
    assert preprocessing.quick_centre(pixels).shape == preprocessing.view(pixels, "key").shape == (64, 64, 3)
