"""An exported file gives the answers of `predict`. Conversions are slow, so each one here covers several things."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image
from scipy.special import expit, softmax
from typer.testing import CliRunner

import featcache
from featcache.cli import app
from featcache.encoders.adapters import adapters_of
from featcache.heads.base import Head
from featcache.heads.exporting.whole_model import WholeModel
from featcache.heads.models.classifiers.auto.examples import CHUNK
from featcache.heads.registry import CLASSIFIERS

WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "featcache", "onnx"]))  # importing these now fails
{}
labels, probabilities = classify(onnxruntime.InferenceSession(sys.argv[1]), sys.argv[2:])
print(json.dumps([labels, probabilities.tolist()]))
"""


def scores_in(frame):
    return frame.filter(like="score:").to_numpy()


def metadata_of(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


@pytest.fixture(scope="module")
def exported(run_of, tiny_timm, tiny_clip, tmp_path_factory):
    """`auto` on a CNN and a ViT that resize differently, with their middle layers, exported by the command."""
    cache, run = run_of([tiny_timm, tiny_clip], "auto", text=tiny_clip, layers=[2])
    out = tmp_path_factory.mktemp("exported") / "new" / "model.onnx"
    result = CliRunner().invoke(app, ["export", str(run.path), str(out)], catch_exceptions=False)
    assert f"{out}: auto, 3 classes" in result.stdout
    model = featcache.load_model(run)
    assert list(model.head.problem.layers) == ["tiny_timm", "tiny_clip"]
    return cache, model, out


def test_the_manuals_code_agrees_with_predict_in_a_process_without_torch(exported, gallery, manual_code, tmp_path):
    cache, model, out = exported
    image, exif = Image.open(gallery / "0.png"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "turned.jpg", exif=exif)
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(tmp_path / "clear.png")
    files = [str(file) for file in (*sorted(gallery.glob("*.png")), tmp_path / "turned.jpg", tmp_path / "clear.png")]
    command = [sys.executable, "-c", WITHOUT_TORCH.format(manual_code), out, *files]
    labels, probabilities = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    frame = model.predict(files, scores=True)  # in bfloat16, where the processor has it
    assert np.array(probabilities) == pytest.approx(scores_in(frame), abs=0.05)
    exact = model.predict(cache=cache, scores=True).set_index("image").loc[[Path(file).name for file in files[:-2]]]
    assert np.log(probabilities[:-2]) == pytest.approx(np.log(scores_in(exact)), abs=0.02)
    assert labels[:-2] == [[name] for name in exact["prediction"]]
    assert exact["prediction"].nunique() == 3


def test_the_metadata_has_the_classes_and_each_resize(exported):
    common = {"fit": "shortest", "interpolation": "bicubic", "round_crop": True}
    assert metadata_of(exported[2]) == {
        "task": "single",
        "classes": list(exported[1].head.problem.classes),
        "backbones": ["tiny_timm", "tiny_clip"],
        "inputs": {
            "pixels_0": common | {"size": [64, 64], "resize": [71, 71], "fill": [124, 116, 104]},
            "pixels_1": common | {"size": [32, 32], "resize": [32, 32], "fill": [0, 0, 0]},
        },
    }
    assert set(exported[1].head.problem.classes) == {"007", 'é "b", c', "null"}


def test_the_file_is_valid_alone_and_holds_no_path(exported, tiny_timm):
    out = exported[2]
    onnx.checker.check_model(out, full_check=True)
    assert list(out.parent.iterdir()) == [out]
    places = Path(__file__).parents[2], Path(tiny_timm).parents[1], Path(torch.__file__).parent, 'File "'
    assert [place for place in places if str(place).encode() in out.read_bytes()] == []


def test_a_batch_may_be_larger_than_autos_chunks(exported):
    session, random = onnxruntime.InferenceSession(exported[2]), np.random.default_rng(0)
    assert {value.shape[0] for value in (*session.get_inputs(), *session.get_outputs())} == {"batch"}
    pixels = {
        each.name: random.integers(256, size=(CHUNK + 1, *each.shape[1:]), dtype=np.uint8)
        for each in session.get_inputs()
    }
    [together] = session.run(["logits"], pixels)
    [alone] = session.run(["logits"], {name: values[-1:] for name, values in pixels.items()})
    assert together[CHUNK:] == pytest.approx(alone, abs=1e-3)


def test_an_earlier_export_is_replaced_but_not_by_a_file_that_disagrees(exported, monkeypatch, tmp_path):
    _, model, earlier = exported
    out, proto = Path(shutil.copy(earlier, tmp_path)), onnx.load(earlier)
    monkeypatch.setattr("featcache.heads.exporting.conversion.converted", lambda whole: proto)
    proto.model_version = 7
    model.export(out)
    assert onnx.load(out).model_version == 7

    weights = max(proto.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = bytes(len(weights.raw_data))
    before = out.read_bytes()
    with pytest.raises(featcache.FeatcacheError, match="logits differ from torch's"):
        model.export(out)
    assert (out.read_bytes(), list(tmp_path.iterdir())) == (before, [out])


class SideBySide(Head):
    """The logits of several heads, joined, so that one conversion covers them all."""

    def __init__(self, heads):
        problems = [head.problem for head in heads]
        classes = tuple(f"{number}:{name}" for number, problem in enumerate(problems) for name in problem.classes)
        sizes, settings = (
            {k: v for p in problems for k, v in getattr(p, part).items()} for part in ("sizes", "settings")
        )
        super().__init__(None, replace(problems[0], task="multi", classes=classes, sizes=sizes, settings=settings))
        self.heads, self.layer_mixer = torch.nn.ModuleList(WholeModel([], head, 0).head for head in heads), None

    def forward(self, batch):
        return torch.cat([head.scores(batch) for head in self.heads], 1)


def test_every_classifier_agrees_with_predict_in_both_tasks(run_of, tiny_clip, manual, tmp_path):
    models = []
    for task in ("single", "multi"):
        heads = [name for name, kind in CLASSIFIERS.items() if task in kind.tasks]
        if task == "single":
            heads.remove("auto")  # it is the slowest to convert, and `exported` covers it
        cache, run = run_of(tiny_clip, heads, task, text=tiny_clip, grid=True, layers="none")
        models += [(featcache.load_model(run, name, device="cpu"), cache) for name in heads]
    last, out = models[-1][0], tmp_path / "all.onnx"
    replace(last, head=SideBySide([model.head for model, _ in models])).export(out)
    threshold = last.variant.kept.threshold

    about, images = metadata_of(out), [manual["read"](cache.root / file) for file in cache.files]
    pixels = np.stack([manual["resized"](image, **about["inputs"]["pixels"]) for image in images])
    probabilities, predicted, logits = onnxruntime.InferenceSession(out).run(None, {"pixels": pixels})
    assert about["threshold"] == pytest.approx(expit(threshold))
    assert probabilities == pytest.approx(expit(logits), abs=1e-6)
    assert (predicted == (logits > threshold)).all()
    assert (predicted != (logits > 0)).any()
    for model, cache in models:
        own, logits = np.split(logits, [len(model.head.problem.classes)], 1)
        found = softmax(own, 1) if cache.task.exclusive else expit(own)
        assert found == pytest.approx(scores_in(model.predict(cache=cache, scores=True)), abs=0.005), model


def test_adapters_and_five_crops_are_in_the_file(run_of, tiny_hf_vit, manual, tmp_path):
    cache, _ = run_of(tiny_hf_vit, layers="none")
    settings = {"epochs": 2, "backbone_lr": 0.5, "precision": "fp32"}
    run = featcache.finetune(cache, recipe="lift", settings=settings, out=tmp_path / "run")
    model = featcache.load_model(run, next(result.name for result in run.record.results if result.tuning))
    model.export(tmp_path / "tuned.onnx")
    assert metadata_of(tmp_path / "tuned.onnx")["inputs"]["pixels"]["size"] == [36 + 24, 36 + 24]
    files = [cache.root / file for file in cache.files]
    _, probabilities = manual["classify"](onnxruntime.InferenceSession(tmp_path / "tuned.onnx"), files)
    assert np.log(probabilities) == pytest.approx(np.log(scores_in(model.predict(files, scores=True))), abs=0.5)

    whole = WholeModel(model.encoders.load_backbones(), model.head, 0).requires_grad_(False)
    for adapter in adapters_of(whole):
        adapter.scale.zero_()
    untuned = whole(torch.from_numpy(whole.pixels(list(map(manual["read"], files)))["pixels"]))[0]
    assert np.abs(np.log(probabilities / untuned.numpy())).max() > 2
