"""The whole-layer ops that nn.MultiheadAttention and nn.TransformerEncoderLayer call for inference."""

from __future__ import annotations

import math
from typing import Any

from ..tensor import Tensor
from .attention import attend
from .table import op

KEY_PADDING = 1  # the kind of mask that is (batch, keys)


@op("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The operands are (batch, length, width). Whatever is not 0 in `mask` hides a key."""
    query, key, value = (
        x.linear(weight.T, bias).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    visible = None if mask is None else (mask[:, None, None] if mask_kind == KEY_PADDING else mask) == 0
    result = attend(query, key, value, visible, False, None).transpose(1, 2).flatten(2).linear(out_weight.T, out_bias)
    if not need_weights:
        return result, None
    scores = query @ key.transpose(-1, -2) / math.sqrt(width // heads)
    weights = (scores if visible is None else visible.where(scores, -math.inf)).softmax(-1)
    return result, weights.mean(1) if average_weights else weights


@op("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps) = arguments[:6], arguments[6:9]
    first_norm, second_norm = arguments[9:11], arguments[11:13]
    up_weight, up_bias, down_weight, down_bias = arguments[13:17]
    mask, mask_kind = (*arguments[17:], None, None)[:2]

    def self_attention(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, *attention, mask, False, False, mask_kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = x.linear(up_weight.T, up_bias)
        return (hidden.gelu("none") if use_gelu else hidden.relu()).linear(down_weight.T, down_bias)

    for block, (scale, shift) in ((self_attention, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(x.layernorm(eps=eps) * scale + shift)
        else:
            x = (x + block(x)).layernorm(eps=eps) * scale + shift
    return x
