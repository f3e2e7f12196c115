"""Decomposes `nn.MultiheadAttention`, which is traced as one call and so hides its linear layers from the rewrites."""

import inspect
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import functional

SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
UNUSUAL = ("bias_k", "bias_v", "key_padding_mask", "attn_mask", "static_k", "static_v")


def spelled_out(*args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
    """Compute `multi_head_attention_forward` by simple calls, without attention weights. Unusual options give None."""
    bound = SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    if any(bound.arguments[name] is not None for name in UNUSUAL) or call.query.ndim != 3:
        return None
    if call.use_separate_proj_weight or call.add_zero_attn or call.is_causal or call.training:
        return None
    inputs, weights = (call.query, call.key, call.value), call.in_proj_weight.chunk(3)
    biases = (None,) * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    query, key, value = (  # from [tokens, n, channels] to [n, heads, tokens, channels of a head]
        functional.linear(tokens.transpose(0, 1), weight, bias).unflatten(2, (call.num_heads, -1)).transpose(1, 2)
        for tokens, weight, bias in zip(inputs, weights, biases, strict=True)
    )
    mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    return functional.linear(mixed, call.out_proj_weight, call.out_proj_bias).transpose(0, 1), None
