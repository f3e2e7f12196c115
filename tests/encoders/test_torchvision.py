"""torchvision's models by name. Seeded random weights lie where torchvision keeps its downloads."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import models

import featcache
from featcache.encoders import load_backbone, parse_name
from featcache.encoders.runtime.image_engine import ImageEngine
from featcache.encoders.runtime.precision import lowest_cosine
from featcache.encoders.saving_encoders import save_backbone
from featcache.errors import FeatcacheError


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", unreachable)

    def make(architecture):
        torch.manual_seed(0)
        model, weights = models.get_model(architecture), models.get_model_weights(architecture).DEFAULT
        (tmp_path / "hub/checkpoints").mkdir(parents=True)
        with torch.no_grad():  # batch norms that keep the images apart
            for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
                norm.momentum = 1.0
            model(torch.nn.functional.interpolate(torch.randn(4, 3, 8, 8), 64))
        torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / Path(weights.url).name)
        return model.eval(), weights.transforms()

    return make


@pytest.mark.parametrize(
    ("architecture", "last_map", "vector"),
    [
        ("shufflenet_v2_x0_5", "conv5", lambda model, maps: maps.mean((2, 3))),
        ("mobilenet_v3_small", "features", lambda model, maps: model.classifier[:3](maps.mean((2, 3)))),
        ("squeezenet1_1", "features", lambda model, maps: maps.mean((2, 3))),
    ],
)
@torch.no_grad()
def test_features_equal_torchvisions(downloaded, images, pictures, collect, tmp_path, architecture, last_map, vector):
    (model, transform), maps = downloaded(architecture), []
    model.get_submodule(last_map).register_forward_hook(lambda module, inputs, output: maps.append(output))
    model(torch.stack([transform(image) for image in images[:3]]))
    backbone = load_backbone(name := f"torchvision:{architecture}")
    assert backbone.source == f"{name}/IMAGENET1K_V1"
    engine = ImageEngine([backbone], torch.device("cpu"), exact=True)
    np.testing.assert_allclose(collect(engine, pictures[:3], name), vector(model, maps[0]), atol=1e-3, rtol=1e-3)
    cells = torch.nn.functional.adaptive_avg_pool2d(maps[0], 7).flatten(2).mT.numpy()
    assert (
        lowest_cosine(collect(engine, pictures[:3], name, "grid", {name: {"vectors": True, "grid": True}}), cells)
        > 0.9999
    )
    save_backbone(backbone, tmp_path / "saved")  # which checks that it loads again with the same features


def test_a_run_predicts_and_is_explained(downloaded, table, tmp_path):
    downloaded("shufflenet_v2_x0_5")
    cache = featcache.extract(table, tmp_path / "cache", backbones="torchvision:shufflenet_v2_x0_5")
    run = featcache.train_heads(cache, heads="linear", seeds=1, out=tmp_path / "run")
    model = featcache.load_model(run)
    assert model.predict(table[:4])["prediction"].tolist() == model.predict(cache=cache)["prediction"][:4].tolist()
    assert len(list(featcache.explain(run, table["image"][0]))) == 1


@pytest.mark.parametrize(
    ("name", "download", "message"),
    [
        ("resnet5O", True, "did you mean 'resnet50'"),
        ("resnet50/imagenet1k_v3", True, "did you mean 'resnet50/IMAGENET1K_V"),
        ("fcn_resnet50", True, "no torchvision classifier"),
        ("squeezenet1_1", True, "check the connection, or save"),
        ("squeezenet1_1", False, "add --download"),
    ],
)
def test_a_model_that_is_not_there_is_one_sentence(downloaded, name, download, message):
    with pytest.raises(FeatcacheError, match=message):
        load_backbone(replace(parse_name(f"torchvision:{name}"), download=download))
