"""One contract for every family of image encoder."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from featcache.encoders import load_backbone
from featcache.encoders.runtime.image_engine import ImageEngine
from featcache.encoders.runtime.precision import lowest_cosine
from featcache.encoders.weight_files import unchanged


def timm_upstream(folder, images):
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image) for image in images])
    return model(pixels), model.forward_features(pixels).flatten(2).mT


def open_clip_upstream(folder, images):
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    model.eval().visual.output_tokens = True
    return model.visual(torch.stack([transform(image) for image in images]))


def hf_inputs(folder, images):
    import transformers

    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")(images, return_tensors="pt")


def hf_vit_upstream(folder, images):
    import transformers

    states = transformers.ViTForImageClassification.from_pretrained(folder).vit(**hf_inputs(folder, images))[0]
    cells = torch.nn.functional.adaptive_avg_pool2d(states[:, 1:].mT.unflatten(2, (9, 9)), 7)
    return states[:, 0], cells.flatten(2).mT


def hf_clip_upstream(folder, images):
    import transformers

    model = transformers.CLIPModel.from_pretrained(folder)
    output = model.vision_model(**hf_inputs(folder, images))
    return model.visual_projection(output.pooler_output), output.last_hidden_state[:, 1:]


UPSTREAM = {
    "tiny_timm": timm_upstream,
    "tiny_clip": open_clip_upstream,
    "tiny_hf_vit": hf_vit_upstream,
    "tiny_hf_clip": hf_clip_upstream,
}


@pytest.fixture(scope="module", params=UPSTREAM)
def backbone(request):
    return load_backbone(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def upstream(backbone, images):
    with torch.no_grad():
        return [output.numpy() for output in UPSTREAM[backbone.name](backbone.source, images)]


@pytest.fixture(scope="module")
def engine(backbone, device):
    return ImageEngine([backbone], device)


def test_fp32_equals_the_upstream_model_and_transform(backbone, upstream, device, pictures, collect):
    engine, name = ImageEngine([backbone], device, exact=True), backbone.name
    np.testing.assert_allclose(collect(engine, pictures, name), upstream[0], atol=2e-5, rtol=1e-4)
    grids = collect(engine, pictures, name, "grid", {name: {"vectors": True, "grid": True}})
    np.testing.assert_allclose(grids, upstream[1], atol=2e-5, rtol=1e-4)
    assert engine.runners[name].precision == "fp32"
    assert engine.shapes({name: {"vectors": True, "grid": True}}) == [(1, upstream[0].shape[1]), upstream[1].shape[1:]]


def test_automatic_precision_agrees_with_upstream(backbone, upstream, engine, pictures, collect):
    name, wants = backbone.name, {backbone.name: {"vectors": True, "grid": True}}
    assert engine.runners[name].precision != "fp32"
    for vectors in (collect(engine, pictures, name), collect(engine, pictures, name, wants=wants)):
        # A random model's features share most of their length; what tells images apart must agree too.
        assert lowest_cosine(vectors - vectors.mean(0), upstream[0] - upstream[0].mean(0)) > 0.99
    grids = collect(engine, pictures, name, "grid", wants)
    assert lowest_cosine(grids.reshape(len(grids), -1), upstream[1].reshape(len(grids), -1)) > 0.998


def test_an_image_alone_equals_it_in_a_batch(backbone, engine, pictures, collect):
    together = collect(engine, pictures, backbone.name)
    np.testing.assert_allclose(collect(engine, pictures[5:6], backbone.name), together[5:6], atol=1e-5)
    np.testing.assert_allclose(collect(engine, pictures[::-1], backbone.name), together[::-1], atol=1e-5)


def test_the_module_is_left_fit_for_training(backbone, engine, images):
    vectors, _ = backbone.forward(backbone.module, backbone.preprocessing(images[0])[None], False)
    first = next(p for p in backbone.module.parameters() if p.ndim == 4)
    assert {p.dtype for p in backbone.module.parameters()} == {torch.float32}
    assert torch.autograd.grad(vectors.square().sum(), first)[0].abs().sum() > 0


def test_identity_follows_the_weights_and_not_their_place(backbone, tmp_path):
    folder = Path(shutil.copytree(backbone.source, tmp_path / "moved", copy_function=shutil.copy))
    moved = load_backbone(str(folder))
    assert moved.identity == backbone.identity
    assert unchanged([list(stamp) for stamp in moved.files])
    [weights] = folder.glob("*.safetensors")
    changed = bytearray(weights.read_bytes())
    changed[-4] ^= 1
    stamps = moved.files
    del moved  # Windows cannot replace a mapped file
    (tmp_path / "new").write_bytes(changed)
    (tmp_path / "new").replace(weights)
    assert not unchanged(stamps)
    assert load_backbone(str(folder)).identity != backbone.identity
