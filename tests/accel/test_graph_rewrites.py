"""Recorded and rewritten models against the models themselves, in float32, on input other than the recorded one."""

import pytest
import timm
import torch

from featcache.accel.capabilities import has_onednn
from featcache.accel.graph_rewrites import simplify
from featcache.accel.onednn_fusion import fuse_for_cpu
from featcache.accel.tracing import record, replay

VIT = {"img_size": 64, "embed_dim": 24, "depth": 2}
MODELS = {
    "resnet": ("resnet50", {"layers": [1, 2, 1, 1], "channels": [8, 8, 8, 8]}),
    "efficientnet": ("test_efficientnet", {}),
    "convnext": ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}),
    "swin": ("swin_tiny_patch4_window7_224", {"img_size": 64, "window_size": 4, "depths": (2,), "num_heads": (3,)}),
    "quick_gelu": ("vit_tiny_patch16_224", VIT | {"act_layer": "quick_gelu", "init_values": 1.0}),
    "mean_pooled": ("vit_tiny_patch16_224", VIT | {"global_pool": "avg"}),
}


def rewritten(kind):
    torch.manual_seed(0)
    architecture, arguments = MODELS[kind]
    model = timm.create_model(architecture, num_classes=0, **arguments).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():  # no zero biases or unit scales to hide a mistake
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.5, 0.5) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    graph = record(lambda pixels: [model(pixels)], torch.zeros(2, 3, 64, 64).to(memory_format=torch.channels_last))
    simplify(graph)
    return model, graph


def calls(graph):
    return [node.target.__name__ for node in graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("kind", MODELS)
def test_rewrites_keep_the_features(kind):
    model, graph = rewritten(kind)
    pixels = torch.randn(2, 3, 64, 64).to(memory_format=torch.channels_last)
    torch.testing.assert_close(replay(graph)(pixels)[0], model(pixels), atol=1e-4, rtol=1e-4)
    if has_onednn(torch.device("cpu")):
        fuse_for_cpu(graph)
        assert not {"conv2d", "linear"} & set(calls(graph))
        torch.testing.assert_close(replay(graph)(pixels)[0], model(pixels), atol=1e-4, rtol=1e-4)


def test_rewrites_save_the_work_that_they_are_meant_to():
    assert "batch_norm" not in calls(rewritten("resnet")[1])
    for kind, last_tokens in (("quick_gelu", 1), ("mean_pooled", 17)):
        graph = rewritten(kind)[1]
        assert "sigmoid" not in calls(graph)
        tokens = [node.meta["shape"][1] for node in graph.nodes if node.target is torch.nn.functional.linear]
        assert tokens == [17] * 5 + [last_tokens] * 3


def writes_into_a_constant(x):
    total = torch.zeros(3)
    total += x
    return [total]


@pytest.mark.parametrize("program", [lambda x: [x if x.sum() > 0 else -x], writes_into_a_constant])
def test_what_a_replay_would_get_wrong_is_not_recorded(program):
    with pytest.raises(NotImplementedError):
        record(program, torch.zeros(3))


@pytest.mark.parametrize("masked", [False, True])
def test_multihead_attention_is_opened_up_unless_it_is_unusual(masked):
    torch.manual_seed(0)
    attention = torch.nn.MultiheadAttention(12, 3, batch_first=True).eval().requires_grad_(False)
    attention.in_proj_bias.normal_()
    attention.out_proj.bias.normal_()
    probes, mask = torch.randn(2, 4, 12), torch.randn(4, 5) if masked else None

    def pool(tokens):
        return [attention(probes, tokens, tokens.tanh(), attn_mask=mask)[0]]

    graph, tokens = record(pool, torch.zeros(2, 5, 12)), torch.randn(2, 5, 12)
    assert ("multi_head_attention_forward" in calls(graph)) == masked
    torch.testing.assert_close(replay(graph)(tokens)[0], pool(tokens)[0])
