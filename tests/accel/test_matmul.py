"""The quick products give what torch's own do, with and without gradients."""

import pytest
import torch
from torch import nn

from featcache.accel.matmul import QuickLayers, dots
from featcache.heads.models.matchers.transformer import TokenLinear


@pytest.mark.parametrize("shape", [(3, 70), (100, 70), (9, 11, 70), (0, 70), (70,)])
@pytest.mark.parametrize("bias", [True, False])
def test_quick_layers_change_no_result(shape, bias):
    layer, inputs = nn.Linear(70, 65, bias), torch.randn(shape)
    with torch.no_grad(), QuickLayers():
        quick = layer(inputs)
    torch.testing.assert_close(quick, layer(inputs))


@pytest.mark.parametrize("bias", ["column", "scalar", "expanded", "row", "matrix", "sparse weight"])
def test_whatever_a_users_head_gives_a_linear_layer_has_its_usual_meaning(bias):
    inputs, joined = torch.randn(80, 70), torch.randn(65, 71)
    forms = {"column": joined[:, -1], "scalar": joined[0, 0], "expanded": joined[0, :1].expand(65)}
    forms |= {"row": torch.randn(1, 65), "matrix": torch.randn(80, 65)}
    weight = joined[:, :-1] if bias in forms else joined[:, :-1].to_sparse()
    with QuickLayers():
        quick = nn.functional.linear(inputs, weight, forms.get(bias))
    torch.testing.assert_close(quick, inputs @ joined[:, :-1].T + forms.get(bias, 0), atol=1e-4, rtol=1e-4)


def test_gradients_pass_through_dots():
    left, right = torch.randn(80, 70), torch.randn(65, 70, requires_grad=True)
    dots(left, right).sum().backward()
    torch.testing.assert_close(right.grad, left.sum(0).expand(65, 70))


@pytest.mark.parametrize("tokens", [1, 17, 1001])
@pytest.mark.parametrize("stored", [torch.half, torch.float])
def test_the_rows_that_round_a_batch_of_tokens_up_reach_no_output_and_no_gradient(tokens, stored):
    layer, states = TokenLinear(8, 4), torch.randn(tokens, 8).to(stored)
    outputs = layer(states)
    outputs.sum().backward()
    torch.testing.assert_close(outputs, states.float() @ layer.weight.T + layer.bias)
    torch.testing.assert_close(layer.bias.grad, torch.full((4,), float(tokens)))
