"""Scaled dot-product attention as one op, forward and backward.

PyTorch picks among kernels of its own for each device, each with other saved values, or else spells attention out with
a T x T buffer. The device and the compile backend call the op `tinsmith::attention` in their place.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from ..tensor import Tensor
from .table import TABLE, Function, adjoint, op, widened

OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale"
torch.library.define("tinsmith::attention", f"({OPERANDS}) -> Tensor")
torch.library.define("tinsmith::attention_backward", f"(Tensor gradient, {OPERANDS}) -> (Tensor, Tensor, Tensor)")


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    return query.scaled_dot_product_attention(key, value, mask, 0.0, causal, key.shape[-3] != query.shape[-3], scale)


def attend_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(adjoint(lambda q, k, v: attend(q, k, v, *options), gradient, query, key, value))


TABLE[torch.ops.tinsmith.attention.default] = attend
TABLE[torch.ops.tinsmith.attention_backward.default] = attend_backward


def save_operands(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    return (*torch.ops.tinsmith.attention_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None)


torch.library.register_autograd("tinsmith::attention", differentiate, setup_context=save_operands)
torch.library.register_fake("tinsmith::attention", lambda q, k, v, *rest: q.new_empty(*q.shape[:-1], v.shape[-1]))
torch.library.register_fake(
    "tinsmith::attention_backward", lambda _, *rest: tuple(x.new_empty(x.shape) for x in rest[:3])
)


def attention_or(
    spelled_out: Function,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """PyTorch's scaled_dot_product_attention. What the one op does not take goes to `spelled_out`."""
    is_plain = (
        query.ndim == key.ndim == value.ndim == 4
        and query.dtype == key.dtype == value.dtype
        and query.shape[0] == key.shape[0] == value.shape[0]
        and key.shape[1] == value.shape[1]
        and (enable_gqa or query.shape[1] == key.shape[1])
        and (attn_mask is None or not (attn_mask.requires_grad or is_causal))
        and dropout_p == 0
        and not torch.is_autocast_enabled(query.device.type)
    )
    if not is_plain:
        return spelled_out(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    result = torch.ops.tinsmith.attention(query, key, value, attn_mask, is_causal, scale)
    # As from PyTorch's kernels, the heads lie side by side if those of the query do.
    return result.transpose(1, 2).contiguous().transpose(1, 2) if query.stride(1) < query.stride(2) else result


def attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    return attention_or(scaled_dot_product_attention, *args, **kwargs)


def fuse_attention(module: GraphModule) -> None:
    """Puts the op in the place of attention, in a graph of Dynamo's and in those inside it."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
                node.target = attention
            each.recompile()


# The subclass meets PyTorch's CPU kernel. The logsumexp is computed only if it outlives the next read.


@op("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    keys = widened(key).repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    scores = widened(query) @ keys.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.const_like(True, "bool").tril().where(scores, -math.inf)
    scores = scores if attn_mask is None else scores + attn_mask
    return attend(query, key, value, attn_mask, causal, scale), scores.logsumexp(-1)


@op("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    gradient: Tensor, *operands: Any, attn_mask: Tensor | None = None, scale: float | None = None
) -> tuple[Tensor, ...]:
    query, key, value, _result, _logsumexp, _dropout, causal = operands
    return attend_backward(gradient, query, key, value, attn_mask, causal, scale)
