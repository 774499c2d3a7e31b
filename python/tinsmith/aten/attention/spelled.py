"""Attention that is spelled out: a product, pointwise ops, a softmax, perhaps dropout, and a second product."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .graph import (
    MAX_CHAIN,
    RESHAPES,
    Recording,
    argument,
    can_wait,
    dtype_of,
    erase_unused,
    example,
    is_in_place,
    is_operand,
    is_tensor,
    keeps_gradients,
    name_of,
    readers,
    record,
    same_sizes,
)
from .operands import share_heads, wants_heads_inner
from .ops import FLOATS, Options, as_tensor, attend_heads, stacked
from .score import Value
from .terms import Builder, count_axes


def as_product(node: Node) -> tuple[Node, Node, bool] | None:
    """The operands of a matrix product, and whether the second has its rows where the result has its columns."""
    name, found = name_of(node), None
    if name in ("matmul", "bmm", "mm") and len(node.args) == 2 and not node.kwargs:
        found = node.args[0], node.args[1], False
    elif name == "baddbmm" and len(node.args) + len(node.kwargs.keys() & {"batch1", "batch2"}) == 3:
        found = argument(node, 1, "batch1"), argument(node, 2, "batch2"), False
    elif name == "einsum" and len(node.args) == 3 and isinstance(node.args[0], str):
        a, b, result = (*node.args[0].replace(" ", "").replace("->", ",").split(","), "")[:3]
        is_batched = len(a) >= 2 and a[:-2] == b[:-2] and a[:-1] == result[:-1]
        letters = (a + result[-1:]).replace("...", "")
        if is_batched and len(set(letters)) == len(letters) and b[-2:] in (a[-1] + result[-1], result[-1] + a[-1]):
            found = node.args[1], node.args[2], b[-1] == a[-1]
    if not found or not all(is_operand(x) and example(x).ndim == example(node).ndim >= 2 for x in found[:2]):
        return None
    inner = example(found[0]).shape[-1], example(found[1]).shape[-1 if found[2] else -2]
    return found if statically_known_true(inner[0] == inner[1]) else None


def keeps_rows(node: Node) -> bool:
    return (
        name_of(node) in RESHAPES
        and dtype_of(node) == dtype_of(node.args[0])
        and same_sizes(example(node).shape[-2:], example(node.args[0]).shape[-2:])
    )


def find_chain(node: Any, length: int = 0) -> list[Node] | None:
    """The nodes from a product to `node`, each pointwise or a reshape, and the only reader of the one before."""
    if not is_tensor(node) or len(readers(node)) != 1 or length > MAX_CHAIN or not keeps_gradients(node):
        return None
    if dtype_of(node) not in FLOATS:
        return None
    if as_product(node):
        return [node]
    if keeps_rows(node):
        sources = node.all_input_nodes[:1]
    else:
        recording = record(node)
        sources = [x for x in recording.operands if x is node.args[0] or not is_in_place(node)] if recording else []
        sources = [x for x in sources if is_tensor(x) and same_sizes(example(x).shape, example(node).shape)]
    chain = next(filter(None, (find_chain(x, length + 1) for x in sources)), None)
    return chain and [*chain, node]


def find_tail(softmax: Node) -> tuple[list[Node], Any] | None:
    """The nodes from a softmax to the product with the values, and the probability of the dropout among them."""
    tail, dropout = [softmax], None
    while len(users := readers(tail[-1])) == 1 and is_tensor(users[0]) and keeps_gradients(users[0]):
        node, product = users[0], as_product(users[0])
        if product and name_of(node) != "baddbmm":
            return ([*tail, node], dropout or 0.0) if product[0] is tail[-1] and product[1] is not tail[-1] else None
        if not node.args or node.args[0] is not tail[-1] or dtype_of(node) not in FLOATS:
            return None
        if name_of(node) == "dropout" and dropout is None:
            training = argument(node, 2, "training", node.kwargs.get("train", True))
            dropout = argument(node, 1, "p", 0.5) if training else 0.0
        elif not keeps_rows(node) and factor_of(record(node)) != 1:
            return None
        tail.append(node)
    return None


def factor_of(recording: Recording | None) -> float | None:
    """What a node multiplies its first input by, if it does no more than that and casts."""
    factor, latest = 1.0, 0
    for i, (name, dtype, args, kwargs) in enumerate(recording.steps if recording else ()):
        if kwargs or dtype not in FLOATS or not isinstance(args[0], Value) or args[0].step != latest:
            return None
        if name.split(".")[0] in ("mul", "div") and isinstance(args[1], int | float) and 0 < abs(args[1]) < math.inf:
            factor = factor * args[1] if name.startswith("mul") else factor / args[1]
        elif name != "cast":
            return None
        latest = len(recording.inputs) + i if recording else 0
    return factor if recording and recording.result.step == latest else None


def build_score(chain: Sequence[Node], builder: Builder) -> tuple[float, list[Node]]:
    """Gives the scale, which takes in the factors at the chain's start, and the node that uses each term."""
    score, first = builder.score, chain[0]
    value, scale, users = score.product(dtype_of(first)), 1.0, []
    is_scaling = True
    if name_of(first) == "baddbmm":
        scale, beta = first.kwargs.get("alpha", 1), first.kwargs.get("beta", 1)
        if beta != 0:
            value, is_scaling = (
                score.add("add.Tensor", dtype_of(first), value, builder.term(first.args[0]), alpha=beta),
                False,
            )
            users = [first] * len(score.terms)
    for before, node in itertools.pairwise(chain):
        recording = None if keeps_rows(node) else record(node)
        if not recording:
            continue
        if is_scaling and recording.inputs[0] is before and (factor := factor_of(recording)):
            scale *= factor
            continue
        if is_scaling:
            value, is_scaling = score.cast(value, dtype_of(before)), False
        value = builder.continue_with(recording, before, value)
        users += [node] * (len(score.terms) - len(users))
    score.cast(value, value.dtype)
    return scale, users


def spelled_attention(
    operands: Sequence[Any], leading: Sequence[Any] | None, heads: int | None, dtype: torch.dtype, *options: Any
) -> torch.Tensor:
    """`operands` are q, k, v and the terms. If the scores were reshaped, `leading` has the leading axes that
    each broadcasts to, and `heads` says how to stack them."""
    query, key, value = (x.to(dtype) for x in operands[:3])
    operands = [query, key, value, *(as_tensor(x, query) for x in operands[3:])]
    if leading is None or heads is None:
        shape = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        heads = (query.shape[-3] if query.shape[-3] != 1 else key.shape[-3]) if query.ndim > 2 else 1
        leading = [(*shape, heads) if query.ndim > 2 else ()] * len(operands)
    query, key, value, *terms = (stacked(x, axes, heads) for x, axes in zip(operands, leading))
    score, scale, dropout, heads_inner = options
    out = attend_heads(query, key, value, terms, Options(score, scale, float(dropout), True, heads_inner))[0]
    return out if len(leading[2]) == 2 and leading[2][1] == heads else out.reshape(*leading[2], *out.shape[2:])


def as_rows(x: Node, is_transposed: bool, end: Node) -> Node:
    """`x`, transposed if it has to be, without undoing a transpose by another."""
    if not is_transposed:
        return x
    if name_of(x) == "transpose" and len(x.args) == 3 and all(isinstance(axis, int) for axis in x.args[1:]):
        rank = example(x).ndim
        if {axis % rank for axis in x.args[1:]} == {rank - 2, rank - 1} and keeps_gradients(x):
            return x.args[0]
    with end.graph.inserting_before(end):
        return end.graph.call_method("transpose", (x, -2, -1))


def without_shift(scores: Any) -> list[Node]:
    """The nodes of `x - x.amax(-1, keepdim=True)`, which a softmax does not need, from x on; else just `scores`."""
    if name_of(scores) != "sub" or scores.kwargs or len(readers(scores)) != 1:
        return [scores]
    (x, peak), nodes = scores.args, [scores]
    while name_of(peak) == "detach" or (name_of(peak) in ("getitem", "getattr") and peak.args[1] in (0, "values")):
        if name_of(peak) != "detach" and name_of(peak.args[0]) != "max":
            return [scores]
        nodes.append(peak)
        peak = peak.args[0]
    if name_of(peak) not in ("amax", "max") or peak.args[0] is not x or argument(peak, 2, "keepdim") is not True:
        return [scores]
    if argument(peak, 1, "dim") not in (-1, example(x).ndim - 1) or not keeps_gradients(scores):
        return [scores]
    return [x, peak, *nodes]


def drop_shift(softmax: Node) -> None:
    scores = argument(softmax, 0, "input")
    x, *shift = without_shift(scores)
    if shift and can_wait([x, scores], shift, softmax):
        softmax.replace_input_with(scores, x)
        erase_unused([*shift, *(user for user in shift[0].users if name_of(user) in ("getitem", "getattr"))])


def fuse_spelled(softmax: Node) -> None:
    axis = argument(softmax, 1, "dim", softmax.kwargs.get("axis"))
    if not is_operand(softmax) or axis not in (-1, example(softmax).ndim - 1) or not keeps_gradients(softmax):
        return
    drop_shift(softmax)
    chain, found = find_chain(argument(softmax, 0, "input")), find_tail(softmax)
    if not chain or not found:
        return
    tail, dropout = found
    first, end = chain[0], tail[-1]
    (query, key, keys_in_rows), (_, value, values_in_columns) = as_product(first), as_product(end)  # type: ignore[misc]
    leading = [tuple(example(x).shape[:-2]) for x in (first, end)]
    is_reshaped = any(not same_sizes(example(x).shape[:-2], leading[0]) for x in (*chain, *tail))
    if dtype_of(first) != dtype_of(end) or not same_sizes(example(tail[-2]).shape[:-2], leading[1]):
        return
    if any(isinstance(x, Node) for x in (first.kwargs.get("alpha"), first.kwargs.get("beta"))):
        return
    if any(statically_known_true(example(x).numel() == 0) for x in (query, key, value)):
        return
    if is_reshaped and not all(isinstance(size, int) for x in (*chain, end) for size in example(x).shape[:-2]):
        return

    for takes_over_terms in (True, False):
        builder = Builder(end, takes_over_terms)
        scale, users = build_score(chain, builder)
        operands, moved = [query, key, value, *builder.score.terms], [*chain, *tail, *builder.moved]
        if builder.score.fits and can_wait([*operands, *builder.moved], moved, end):
            break
    else:
        return

    operands[1:3] = as_rows(key, not keys_in_rows, end), as_rows(value, values_in_columns, end)
    stacking: tuple[Any, Any] = None, None
    if is_reshaped:
        largest = max(zip(builder.score.terms, users), key=lambda pair: count_axes(pair[0]), default=(None, first))[1]
        all_leading = [leading[0], leading[0], leading[1], *(tuple(example(x).shape[:-2]) for x in users)]
        stacking = all_leading, (1, *example(largest).shape[:-2])[-1]
    elif all(map(is_tensor, operands[1:3])) and (shared := share_heads(query, operands[1], operands[2], end)):
        operands[1:3] = shared
    options = str(builder.score), scale, dropout, wants_heads_inner(end)
    end.op, end.target = "call_function", spelled_attention
    end.args, end.kwargs = (operands, *stacking, dtype_of(end), *options), {}
    erase_unused([*chain, *tail[:-1]])
