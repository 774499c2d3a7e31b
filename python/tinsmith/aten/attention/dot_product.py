"""PyTorch's scaled_dot_product_attention by way of the op."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...tensor import Tensor
from ..table import Function, adjoint, op, widened
from .ops import FLOATS, Options, as_tensor, attend_heads, has_heads_inner, is_transformed, stacked
from .score import Score


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    return query.scaled_dot_product_attention(key, value, mask, 0.0, causal, key.shape[-3] != query.shape[-3], scale)


def attend_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(adjoint(lambda q, k, v: attend(q, k, v, *options), gradient, query, key, value))


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    is_lowered = dtype.is_floating_point and dtype is not torch.float64 and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_lowered else dtype


def fit_together(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, grouped: bool) -> bool:
    if not (query.ndim == key.ndim == value.ndim >= 3 and key.shape[:-1] == value.shape[:-1]):
        return False
    if any(statically_known_true(x.numel() == 0) for x in (query, value)) or query.shape[-1] != key.shape[-1]:
        return False
    heads, groups, scores = query.shape[-3], key.shape[-3], (*query.shape[:-1], key.shape[-2])
    masked = () if mask is None else mask.shape
    return (
        query.shape[:-3] == key.shape[:-3]
        and (heads == groups or groups == 1 or (grouped and heads % groups == 0))
        and len(masked) <= len(scores)
        and all(a in (1, b) for a, b in zip(masked[::-1], scores[::-1]))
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
    mask_expression: tuple[str, list[Any]] | None = None,
    heads_inner: bool | None = None,
    masked_is_nan: bool = False,
) -> torch.Tensor:
    """What the op does not take, or is an error, goes to `spelled_out`. The op reads `mask_expression`, which is a
    score's text and its terms, in place of the mask. Unless told, the heads of the result lie side by side if those of
    the query do, as from PyTorch's kernels."""
    score = Score()
    if mask_expression:
        score = Score(mask_expression[0], [as_tensor(x, query) for x in mask_expression[1]])
    elif attn_mask is not None:
        score.term(attn_mask, attn_mask.dtype)
    dtype, *others = (autocast_dtype(x.dtype, query.device) for x in (query, key, value))
    mask_dtype = autocast_dtype(score.last.dtype, query.device) if score.steps else torch.bool
    is_taken = dtype in FLOATS and others == [dtype, dtype] and mask_dtype in (torch.bool, torch.float32, dtype)
    if (
        not is_taken
        or not 0 <= dropout_p <= 1
        or is_transformed()
        or not fit_together(query, key, value, attn_mask, enable_gqa)
    ):
        return spelled_out(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    shown = score.cast(score.last, mask_dtype) if score.steps else None
    result = score.product(dtype)
    if shown:
        result = (
            score.hide(result, shown)
            if mask_dtype is torch.bool
            else score.add("add.Tensor", result.dtype, result, shown)
        )
    if is_causal:
        score.hide(
            result, score.add("le.Tensor", torch.bool, score.add("key", torch.int32), score.add("query", torch.int32))
        )

    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    heads_inner = has_heads_inner(query) if heads_inner is None else heads_inner
    options = Options(str(score), float(scale), float(dropout_p), masked_is_nan, heads_inner)
    operands = [stacked(x.to(dtype), x.shape[:-2], x.shape[-3]) for x in (query, key, value)]
    terms = [stacked(x, query.shape[:-2], query.shape[-3]) for x in score.terms]
    out = attend_heads(operands[0], operands[1], operands[2], terms, options)[0]
    return out if query.ndim == 4 else out.reshape(*query.shape[:-1], value.shape[-1])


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
