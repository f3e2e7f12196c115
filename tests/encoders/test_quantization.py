import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.nn import functional

from featcache.accel import quantization as int8
from featcache.accel.tracing import record, replay
from featcache.devices import CPU
from featcache.encoders import load_backbone
from featcache.encoders.runtime.image_engine import ImageEngine
from featcache.encoders.runtime.precision import lowest_cosine
from featcache.errors import FeatcacheError


def quantised(tokens, weight, bias):
    graph = record(lambda tokens: [functional.linear(tokens, weight, bias)], torch.zeros_like(tokens))
    assert int8.quantise(graph) == 1
    return replay(graph)(tokens)[0]


@pytest.fixture(scope="module")
def backbone(tiny_hf_vit):
    return load_backbone(f"int8:{tiny_hf_vit}")


@pytest.mark.parametrize("emulated", [False, True])
def test_a_layer_is_the_integer_product_that_stored_features_rest_on(emulated, monkeypatch):
    if emulated:
        monkeypatch.setattr(int8, "has_onednn", lambda device: False)
        monkeypatch.setattr(int8, "fastest_linear", lambda device: functional.linear)
    draw = np.random.default_rng(0)
    rotation = np.kron(np.eye(2), scipy.linalg.hadamard(32)) / 32**0.5

    def near_levels(rows, peak):
        """Values that rotate to within 0.4 of known levels, and what they should be rounded to."""
        levels, scales = draw.integers(1 - peak, peak, (rows, 64)), draw.uniform(0.001, 0.01, (rows, 1))
        noise = draw.uniform(-0.4, 0.4, levels.shape)
        levels[:, 0], noise[:, 0] = draw.choice([-peak, peak], rows), 0
        return torch.tensor((levels + noise) * scales @ rotation).float(), levels * scales

    (tokens, rounded_tokens), (weight, rounded_weight) = near_levels(10, 127), near_levels(7, 64)
    bias = torch.arange(7.0)
    expected = rounded_tokens @ rounded_weight.T + bias.numpy()
    np.testing.assert_allclose(quantised(tokens.view(2, 5, 64), weight, bias).flatten(0, 1), expected, atol=1e-4)


def test_a_huge_channel_or_token_does_not_drown_the_others():
    torch.manual_seed(0)
    tokens, weight = torch.randn(1, 9, 64), torch.randn(48, 64)
    tokens[..., 5], weight[:, 5] = 40, 0
    tokens[0, 3] *= 1000
    tokens[0, 4] = 0
    ours, exact = quantised(tokens, weight, None)[0].numpy(), (tokens[0] @ weight.T).numpy()
    assert np.abs(ours[4]).max() < 1e-6
    assert lowest_cosine(np.delete(ours, 4, 0), np.delete(exact, 4, 0)) > 0.99


def test_the_largest_products_do_not_saturate_without_vnni():
    """oneDNN reads its limit once, so this takes a process of its own."""
    code = """
import torch
from featcache.accel import quantization as int8
weight = torch.tensor([[1.0], [-1.0]]) * torch.ones(32) @ int8.HADAMARD
print(*int8._product(weight, 1)(torch.full((1, 32), 255, dtype=torch.uint8))[0].round().tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert [float(value) for value in printed.split()] == [127 * 32, -127 * 32]


def test_features_are_near_fp32_and_depend_on_their_image_alone(backbone, tiny_hf_vit, device, pictures, collect):
    engine, name, floating = ImageEngine([backbone], device), backbone.name, load_backbone(tiny_hf_vit)
    vectors = collect(engine, pictures, name)
    exact = collect(ImageEngine([floating], CPU, exact=True), pictures, name)
    assert engine.runners[name].precision == "int8"
    assert 0.995 < lowest_cosine(vectors, exact) < 0.99999
    assert backbone.identity != floating.identity
    np.testing.assert_array_equal(collect(ImageEngine([backbone], CPU), pictures[:4:-1], name), vectors[:4:-1])
    assert (
        lowest_cosine(collect(engine, pictures, name, wants={name: {"vectors": True, "grid": True}}), vectors) > 0.9999
    )


def test_models_that_it_does_not_suit_are_refused(backbone, tiny_timm):
    def fragile(module, pixels, grid):
        return functional.linear(pixels.flatten(1)[:, :32] + 1e4 * torch.eye(32)[0], torch.eye(32)[1:]), None

    def branching(module, pixels, grid):
        return backbone.forward(module, pixels if pixels.sum() > 0 else -pixels, grid)

    for unsuited, cause in [
        (load_backbone(f"int8:{tiny_timm}"), "linear layers"),
        (replace(backbone, forward=fragile), "cosine of only"),
        (replace(backbone, forward=branching), "cannot be recorded"),
    ]:
        with pytest.raises(FeatcacheError, match=f"does not suit int8.*{cause}"):
            ImageEngine([unsuited], CPU)
