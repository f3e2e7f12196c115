"""Each feature on the stand-in device, against the CPU. `test_stand_in.py` runs these tests.

The device draws the CPU's random numbers, so even trained heads must agree.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import featcache
from featcache.heads.models.classifiers.auto import ensemble, learning
from featcache.heads.registry import HEADS
from featcache.heads.training.stage_store import StageStore
from tests.platforms import stand_in_device
from tests.platforms.stand_in_device import DEVICE

QUICK = {"epochs": 1, "precision": "fp32", "width": 16}
DEVICES = ("auto", "cpu")
NAMES = {task: [name for name, kind in heads.items() if task in kind.tasks] for task, heads in HEADS.items()}


@pytest.fixture(autouse=True)
def own_folder_and_a_cpu_that_encodes_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("featcache.encoders.runtime.precision.has_fast_bf16", lambda device: False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def caches(photos, tmp_path_factory, tiny_hf_clip, tiny_bert, tiny_detr):
    """A cache for each family of tasks, extracted on the device."""
    names = photos["label"].to_numpy()
    captions = [f"{name} thing {number}" * (1 + 4 * (number == 0)) for number, name in enumerate(names)]
    captioned = photos[["image", "split"]].assign(text=captions, language=["en", "de"] * 15)
    tables = {
        "single": photos,
        "multi": photos.assign(label=photos["label"] + ["|odd", ""] * 15),
        "pairs": pd.concat([captioned.assign(label="YES"), captioned.assign(text=np.roll(captions, 5), label="NO")]),
        "retrieval": captioned,
    }
    folder, made = tmp_path_factory.mktemp("caches"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("featcache.encoders.backends.from_detr.SIDE", 64)
        for task, table in tables.items():
            options = {"text": tiny_bert, "text_layer": 1} if "text" in table else {}
            options |= {"detector": tiny_detr} if task == "pairs" else {}
            made[task] = featcache.extract(table, folder / task, backbones=tiny_hf_clip, grid=True, **options)
    return made


@pytest.fixture(scope="module")
def runs(caches, tmp_path_factory):
    """Gives the runs of a task's every head, on the device and on the CPU."""
    folder = tmp_path_factory.mktemp("runs")

    def trained(task):
        for device in DEVICES:
            if not (out := folder / f"{task}-{device}").exists():
                featcache.train_heads(caches[task], NAMES[task], settings=QUICK, seeds=1, device=device, out=out)
        return [folder / f"{task}-{device}" for device in DEVICES]

    return trained


def models(runs, name):
    ours, plain = (featcache.load_model(run, name, device=device) for run, device in zip(runs, DEVICES, strict=True))
    assert ours.device == DEVICE
    return ours, plain


def assert_same_scores(pair, cache, tolerance=1e-3):
    ours, plain = (model.predict(cache=cache, split="test", scores=True).select_dtypes(float) for model in pair)
    assert ours.size
    assert_allclose(ours, plain, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ones: ones + torch.ones(2, 2), "both the CPU and"),
        (lambda ones: torch.ones(2, 2)[ones.long()], "both the CPU and"),
        (lambda ones: ones.numpy(), "numpy"),
        (lambda ones: ones.double(), "no float64"),
        (lambda ones: torch.tensor(np.ones(2), device=DEVICE), "no float64"),
        (lambda ones: torch.randperm(2, device=DEVICE, generator=torch.Generator()), "CPU generator"),
        (torch.linalg.eigh, "lacks"),
    ],
)
def test_the_device_refuses_what_a_real_one_does(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(2, 2, device=DEVICE))


def test_extraction(photos, tiny_timm, tiny_hf_clip, caplog):
    options = {"backbones": [tiny_timm, tiny_hf_clip], "grid": True}
    with caplog.at_level("INFO", "featcache"):
        ours = featcache.extract(photos[:6], "ours", **options)
    assert (f"Computing on {DEVICE}" in caplog.text, "fp16" in caplog.text, "failed" in caplog.text) == (1, 1, 0)
    plain = featcache.extract(photos[:6], "plain", device="cpu", precision="fp32", **options)
    for read in (
        lambda cache: cache.features("tiny_timm"),
        lambda cache: cache.grid("tiny_hf_clip"),
        lambda cache: cache.word_vectors("tiny_hf_clip", ["redish"])[0],
    ):
        assert_allclose(read(ours), read(plain), atol=0.03 * np.abs(read(plain)).max())


@pytest.mark.parametrize(("task", "name"), [(task, name) for task, names in NAMES.items() for name in names])
def test_every_head(caches, runs, task, name):
    assert_same_scores(models(runs(task), name), caches[task])


def test_recalls(runs):
    ours, plain = (featcache.open_run(run).results["mean-recall"] for run in runs("retrieval"))
    assert_allclose(ours, plain)


@pytest.mark.parametrize(("task", "exact_up_to"), [("single", 2000), ("single", -16), ("multi", -16)])
def test_auto_solved_on_the_device_as_on_cuda_and_as_for_many_rows(caches, task, exact_up_to, monkeypatch):
    monkeypatch.setattr(ensemble, "solving_device", lambda device: device)
    monkeypatch.setattr(stand_in_device, "LACKING", set())
    monkeypatch.setattr(StageStore, "_read", lambda *arguments: None)
    for module in (ensemble, learning):
        monkeypatch.setattr(module, "EXACT_UP_TO", exact_up_to)
    trained = [featcache.train_heads(caches[task], "auto", device=device) for device in DEVICES]
    assert_same_scores(models(trained, "auto"), caches[task])


@pytest.mark.parametrize(("task", "name"), [("retrieval", "auto"), ("retrieval", "igfe"), ("pairs", "detector")])
def test_similarity_and_search(caches, runs, photos, task, name):
    pair, images = models(runs(task), name), photos["image"][:3].tolist()
    ours, plain = (model.similarity(images, ["a red thing", "blue"]) for model in pair)
    assert_allclose(ours, plain, atol=0.03 * np.abs(plain).max())
    searchers = [featcache.Searcher(caches[task], model) for model in pair]
    for query, texts in (("a red thing", False), (images[0], False), (images[0], True)):
        ours, plain = (searcher.search(query, texts=texts)["score"] for searcher in searchers)
        assert_allclose(ours, plain, atol=0.03 * np.abs(plain).max())


def test_the_estimator_with_a_row_that_is_far_out_of_scale(caches):
    features, labels = caches["single"].features(), caches["single"].table["label"]
    features[0] *= 1e6
    with pytest.warns(UserWarning, match="out of scale"):
        ours, plain = (featcache.HeadClassifier(device=device).fit(features, labels) for device in DEVICES)
    assert_allclose(ours.predict_proba(features[1:]), plain.predict_proba(features[1:]), atol=1e-3)


def test_search_without_a_run(caches):
    ours, plain = (featcache.search(caches["single"], "red", device=device)["score"] for device in DEVICES)
    assert_allclose(ours, plain, atol=0.01)


@pytest.mark.parametrize(("task", "name"), [("single", "auto"), ("retrieval", "auto"), ("pairs", "igfe")])
def test_fine_tuning(caches, runs, task, name):
    """`auto` gets adapters, and IGFE trains all the weights of both its encoders."""
    options = {"variant": name, "settings": {"epochs": 1, "precision": "fp32"}}
    starts = zip(runs(task), DEVICES, strict=True)
    tuned = [featcache.finetune(caches[task], start=run, device=device, **options) for run, device in starts]
    assert_same_scores(models(tuned, f"{name}-tuned"), caches[task], 0.03)
