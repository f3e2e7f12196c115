"""What cannot be exported faithfully gets one sentence, and leaves no file."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import featcache
from featcache import FeatcacheError
from featcache.cli import app
from featcache.heads.base import Head
from featcache.heads.exporting import export_onnx
from featcache.tasks import TASKS, SingleLabel


@pytest.fixture(scope="module")
def study(run_of, tiny_timm):
    return run_of(tiny_timm, layers="none")


@pytest.fixture
def model(study):
    return featcache.load_model(study[1], device="cpu")


@pytest.fixture
def refused(tmp_path):
    """Asserts that exporting a head on some encoders fails for `reason`."""

    def check(reason, head, encoders):
        with pytest.raises(FeatcacheError, match=reason) as caught:
            export_onnx(head, 0.0, encoders, tmp_path / "out" / "model.onnx")
        assert "\n" not in str(caught.value)
        assert not (tmp_path / "out").exists()

    return check


def export(*arguments):
    CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


def test_a_matcher(model, refused):
    refused("matches images with texts", Head(None, replace(model.head.problem, task="pairs")), model.encoders)


def test_a_task_with_its_own_decisions(model, refused, monkeypatch):
    class Cautious(SingleLabel):
        def decide(self, margins):
            return margins > 100

    monkeypatch.setitem(TASKS, "cautious", Cautious("cautious"))
    refused("'cautious' decides by code", Head(None, replace(model.head.problem, task="cautious")), model.encoders)


def test_a_head_that_reads_random_views(model, refused):
    problem = replace(model.head.problem, sizes={"views": 32}, settings={"views": 2})
    refused("feature kind 'views'", Head(None, problem), model.encoders)


def test_imported_features(study, refused, tmp_path):
    cache = featcache.import_features(study[0].table, {"x": study[0].features()}, tmp_path / "cache")
    model = featcache.load_model(featcache.train_heads(cache, "auto", out=tmp_path / "run"))
    refused("imported features 'x'", model.head, model.encoders)


def test_deep_images(gallery, tiny_timm, refused, tmp_path):
    table = pd.read_csv(gallery / "single.csv", dtype=str, na_filter=False)
    for name in table["image"]:
        Image.fromarray(np.asarray(Image.open(gallery / name).convert("L"), np.uint16) * 13).save(tmp_path / name)
    table.to_csv(tmp_path / "table.csv", index=False)
    options = {"backbones": tiny_timm, "text": "none", "precision": "fp32", "layers": "none"}
    cache = featcache.extract(tmp_path / "table.csv", tmp_path / "cache", **options)
    model = featcache.load_model(featcache.train_heads(cache, "auto", out=tmp_path / "run"))
    refused("deep, multichannel or DICOM", model.head, model.encoders)


def test_int8(run_of, tiny_clip, refused):
    model = featcache.load_model(run_of(tiny_clip, "auto", precision="int8", layers="none")[1])
    refused("'tiny_clip' in int8", model.head, model.encoders)


def test_a_missing_extra(model, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    refused(r"needs onnxscript.*\[onnx\]", model.head, model.encoders)


@pytest.fixture
def colours(model):
    """Encoders that are quick to trace: the mean colour of an image."""
    [backbone] = model.encoders.load_backbones()
    mean = replace(backbone, module=torch.nn.Identity(), forward=lambda module, pixels, _: (pixels.mean((2, 3)), None))
    return SimpleNamespace(pixel_range="plain", load_backbones=lambda: [mean])


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda image: image if image.sum() > 0 else -image, "torch cannot convert it"),
        (lambda image: image.reshape(len(image), -1), "depends on the number of images"),
        (lambda image: torch.cat(image.split(100)), "depends on the number of images"),
    ],
)
def test_a_head_that_cannot_be_traced(model, colours, refused, capfd, forward, reason):
    class Own(Head):
        def forward(self, batch):
            return forward(batch.image)

    refused(f"Own on tiny_timm cannot be exported.*{reason}", Own(None, model.head.problem), colours)
    assert capfd.readouterr() == ("", "")


def test_too_many_weights(model, colours, refused, monkeypatch):
    class Scaled(Head):
        def forward(self, batch):
            return batch.image @ torch.ones(3, 3)

    monkeypatch.setattr("featcache.heads.exporting.conversion.MOST_BYTES", 30)
    refused("one ONNX file holds 2 GB", Scaled(None, model.head.problem), colours)


@pytest.mark.parametrize("content", [b"my notes", onnx.ModelProto(producer_name="pytorch").SerializeToString()])
def test_another_file_is_not_overwritten(model, tmp_path, content):
    (out := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(FeatcacheError, match="not an earlier export"):
        model.export(out)
    assert out.read_bytes() == content


def test_the_command_tells_a_run_from_a_cache(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache, run = (each.path for each in study)
    for arguments, reason in [
        ((run, "model.h5"), r"end the name in \.onnx"),
        ((cache, "model.onnx"), "There is no run at"),
        ((cache, "table.csv", "--variant", "linear"), "are for a run"),
        ((run, "model.onnx", "--variant", "liner"), "did you mean 'linear'"),
    ]:
        with pytest.raises(FeatcacheError, match=reason):
            export(*arguments)
    assert list(Path().iterdir()) == []
