"""The ops `tinsmith::attention` and `tinsmith::attention_backward`. src/ir/attention.h has their formulas.

All tensors have the axes (batch, heads, length, width). With `heads_inner`, an op gives its result or its gradients as
(batch, length, heads, width) instead. With `dropout`, the last term is a seed for each head.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ... import _core
from ...tensor import Tensor
from ..table import TABLE
from .graph import same_sizes
from .score import Score, on_leaves, on_torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Options(NamedTuple):
    score: str
    scale: float
    dropout: float = 0.0
    masked_is_nan: bool = False  # as a softmax gives for a query that sees no key; otherwise its result is 0
    heads_inner: bool = False


OPTIONS = "str score, float scale, float dropout, bool masked_is_nan, bool heads_inner"
torch.library.define("tinsmith::attention", f"(Tensor[] operands, {OPTIONS}) -> (Tensor, Tensor, Tensor)")
torch.library.define(
    "tinsmith::attention_backward", f"(Tensor[] operands, Tensor[] saved, int[] wanted_terms, {OPTIONS}) -> Tensor[]"
)


def swapped(x: Any, heads_inner: bool) -> Any:
    return x.transpose(1, 2) if heads_inner else x


def core_arguments(operands: Sequence[Tensor], options: Options) -> tuple[Any, Tensor, float, float, bool, bool]:
    return operands, on_leaves(options.score, operands[0], operands[3:]), *options[1:]


def attention(operands: Sequence[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    """`operands` are q, k, v and the terms. Gives the result, the peak and the log of the total."""
    options = Options(*arguments)
    out, *statistics = _core.attention(*core_arguments(operands, options))
    return swapped(out, options.heads_inner), *statistics


def attention_backward(
    operands: Sequence[Tensor], saved: Sequence[Tensor], wanted_terms: Sequence[int], *arguments: Any
) -> list[Tensor]:
    """`saved` are those three, the result's gradient and perhaps that of the log. Gives the gradients of q, k, v and
    the wanted terms."""
    options = Options(*arguments)
    gradients = _core.attention_backward(*core_arguments(operands, options), saved, sum(1 << i for i in wanted_terms))
    return [swapped(x, options.heads_inner and i < 3) for i, x in enumerate(gradients)]


TABLE[torch.ops.tinsmith.attention.default] = attention
TABLE[torch.ops.tinsmith.attention_backward.default] = attention_backward


def empty_heads(like: torch.Tensor, width: int, heads_inner: bool) -> torch.Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, *((length, heads) if heads_inner else (heads, length)), width)


@torch.library.register_fake("tinsmith::attention")
def fake_attention(operands: Sequence[torch.Tensor], *arguments: Any) -> tuple[torch.Tensor, ...]:
    query, _, value = operands[:3]
    wide = torch.promote_types(query.dtype, torch.float32)
    out = empty_heads(query, value.shape[3], Options(*arguments).heads_inner)
    return out, query.new_empty(query.shape[:3], dtype=wide), query.new_empty(query.shape[:3], dtype=wide)


@torch.library.register_fake("tinsmith::attention_backward")
def fake_backward(
    operands: Sequence[torch.Tensor], saved: Any, wanted_terms: Any, *arguments: Any
) -> list[torch.Tensor]:
    gradients = [empty_heads(x, x.shape[3], Options(*arguments).heads_inner) for x in operands[:3]]
    return gradients + [operands[3 + i].new_empty(operands[3 + i].shape) for i in wanted_terms]


def kept_weights(operands: Sequence[torch.Tensor], dropout: float) -> torch.Tensor | None:
    """Dropout's mask, read off an attention that weighs all keys alike and has one value for each."""
    if not dropout:
        return None
    (batch, heads, queries, _), keys, seeds = operands[0].shape, operands[1].shape[2], operands[-1]
    query, key = (Tensor.zeros(batch, heads, length, 1, dtype="float32", device="CPU") for length in (queries, keys))
    value = Tensor.eye(keys, dtype="float32").to("CPU").expand(batch, heads, keys, keys)
    score = Score()
    score.product(torch.float32)
    uniform = [query, key, value, Tensor(seeds.tolist(), dtype="int64", device="CPU")]
    kept = attention(uniform, str(score), 1.0, dropout)[0] != 0
    return torch.from_dlpack(kept.contiguous()).to(seeds.device)


def by_formula(
    operands: Sequence[torch.Tensor], options: Options, kept: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    """The op in PyTorch's own, which have every kind of derivative. Without `kept`, dropout draws anew."""
    query, key, value, *terms = operands
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with torch._C._DisableAutocast():
        products = query.to(wide) @ key.to(wide).transpose(2, 3) * options.scale
        scores = on_torch(options.score, products, terms).to(wide).expand_as(products)
        peak = scores.detach().amax(3, keepdim=True)
        masked_rows = peak == -math.inf
        peak = peak.masked_fill(masked_rows, 0)
        powers = (scores - peak).exp()
        total = powers.sum(3, keepdim=True).masked_fill(masked_rows, math.nan if options.masked_is_nan else math.inf)
        weights = powers / total
        if kept is None:
            weights = torch.dropout(weights, options.dropout, True)
        else:
            weights = weights * kept * (1 / (1 - options.dropout) if options.dropout < 1 else 0.0)
        return weights.to(value.dtype) @ value, peak.squeeze(3), total.log().squeeze(3)


@torch.library.impl("tinsmith::attention", ("cpu", "cuda"))
def attention_in_torch(operands: Sequence[torch.Tensor], *arguments: Any) -> tuple[torch.Tensor, ...]:
    """For the parts of a graph that the compile backend leaves to PyTorch."""
    options = Options(*arguments)
    out, *statistics = by_formula(operands, options, kept_weights(operands, options.dropout))
    return tuple(x.contiguous() for x in (swapped(out, options.heads_inner), *statistics))


@torch.library.impl("tinsmith::attention_backward", ("cpu", "cuda"))
def backward_in_torch(
    operands: Sequence[torch.Tensor], saved: Any, wanted_terms: Any, *arguments: Any
) -> list[torch.Tensor]:
    options, places = Options(*arguments), [0, 1, 2, *(3 + i for i in wanted_terms)]
    kept = kept_weights(operands, options.dropout)

    def results(*targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(places, targets))
        out, _, log_total = by_formula([given.get(i, x) for i, x in enumerate(operands)], options, kept)
        return (out, log_total)[: len(saved) - 3]

    gradients = torch.func.vjp(results, *(operands[i] for i in places))[1](tuple(saved[3:]))
    return [swapped(x, options.heads_inner and i < 3).contiguous() for i, x in enumerate(gradients)]


def has_heads_inner(x: torch.Tensor) -> bool:
    return x.ndim == 4 and bool(x.stride(1) < x.stride(2))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = torch.ops.tinsmith.attention(operands, *options)
        ctx.options = options
        ctx.save_for_backward(*operands, *results)
        ctx.mark_non_differentiable(results[1])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor | None, _: Any, d_log_total: torch.Tensor | None) -> tuple[Any, ...]:
        *operands, out, peak, log_total = ctx.saved_tensors
        options, wanted = ctx.options, ctx.needs_input_grad[1:]
        d_out = swapped(torch.zeros_like(out) if d_out is None else d_out, options.heads_inner)
        d_results = [d_out] if d_log_total is None else [d_out, d_log_total]
        if torch.is_grad_enabled():  # the gradient is to have a gradient
            operands = [x.view_as(x) for x in operands]  # which tells equal operands apart
            out, _, log_total = by_formula(operands, options, kept_weights(operands, options.dropout))
            targets = [x for x, is_wanted in zip(operands, wanted) if is_wanted]
            results = [out, log_total][: len(d_results)]
            found = iter(torch.autograd.grad(results, targets, d_results, create_graph=True, allow_unused=True))
            return None, *(next(found) if is_wanted else None for is_wanted in wanted)

        saved = [swapped(out, options.heads_inner), peak, log_total, *d_results]
        wanted_terms = [i for i, is_wanted in enumerate(wanted[3:]) if is_wanted]
        options = options._replace(heads_inner=options.heads_inner or has_heads_inner(operands[0]))
        found = iter(torch.ops.tinsmith.attention_backward(operands, saved, wanted_terms, *options))
        gradients = [swapped(next(found), options.heads_inner) for _ in range(3)]
        return None, *gradients, *(next(found) if is_wanted else None for is_wanted in wanted[3:])


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0


def run(operands: Sequence[torch.Tensor], options: Options) -> tuple[torch.Tensor, ...]:
    """The op with its gradient, and the result's axes in their usual order. Draws the seeds for dropout."""
    if is_transformed():
        out, *statistics = by_formula(operands, options, None)
        return swapped(swapped(out, options.heads_inner).contiguous(), options.heads_inner), *statistics
    if options.dropout:
        query = operands[0]
        operands = [*operands, torch.randint(2**63 - 1, (*query.shape[:2], 1, 1), device=query.device)]
    out, *statistics = Attention.apply(options, *operands)
    return swapped(out, options.heads_inner), *statistics


def stacked(x: torch.Tensor, leading: Sequence[int], heads: int) -> torch.Tensor:
    """`x`, which broadcasts to the `leading` axes before its last two, as (batch or 1, heads or 1, rows, columns)."""
    leading = tuple(leading) or (1,)
    x = x[(None,) * (len(leading) + 2 - x.ndim)] if x.ndim < len(leading) + 2 else x
    if len(leading) == 2 and leading[1] == heads:
        return x
    kept = x.shape[-3:] if leading[-1] == heads else (1, *x.shape[-2:])
    if x.numel() == math.prod(kept):
        return x.reshape(1, *kept)
    if leading[-1] == heads:
        return x.expand(*leading[:-1], *kept).reshape(-1, *kept)
    return x.expand(*leading, *kept[1:]).reshape(-1, heads, *kept[1:])


def as_tensor(term: Any, like: torch.Tensor) -> torch.Tensor:
    """A term may be a number that is known only at run time, or one that PyTorch keeps on the CPU."""
    if isinstance(term, torch.Tensor):
        return term.to(like.device)
    is_float = isinstance(term, float | torch.SymFloat)
    return like.new_full((), term, dtype=torch.promote_types(like.dtype, torch.float32) if is_float else torch.int64)


def attend_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, terms: Any, options: Options) -> Any:
    """`run`, for operands of four axes that still have to be broadcast."""
    batch = torch.broadcast_shapes(query.shape[:1], key.shape[:1], value.shape[:1])[0]
    groups = torch.broadcast_shapes(key.shape[1:2], value.shape[1:2])[0]
    heads = groups if query.shape[1] == 1 else query.shape[1]
    operands = [
        x if same_sizes(x.shape[:2], (batch, n)) else x.expand(batch, n, -1, -1)  # each op takes time to trace
        for x, n in ((query, heads), (key, groups), (value, groups))
    ]
    return run([*operands, *terms], options)
