"""The quick products give what torch's own do, with and without gradients."""

import pytest
import torch
from torch import nn

from featcache.heads.matchers.transformer import TokenLinear
from featcache.heads.products import QuickLayers, dots


@pytest.mark.parametrize("shape", [(3, 70), (100, 70), (9, 11, 70), (0, 70), (70,)])
@pytest.mark.parametrize("bias", [True, False])
def test_quick_layers_change_no_result(shape, bias):
    layer, inputs = nn.Linear(70, 65, bias), torch.randn(shape)
    with torch.no_grad(), QuickLayers():
        quick = layer(inputs)
    torch.testing.assert_close(quick, layer(inputs))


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
