"""Finds attention in a graph of Dynamo's, before AOTAutograd takes it apart, and calls the op in its place."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn.functional import scaled_dot_product_attention

from .dot_product import attention_or
from .flex import fuse_flex_attention
from .graph import (
    Recording,
    argument,
    can_wait,
    dtype_of,
    erase_unused,
    example,
    is_in_place,
    is_tensor,
    keeps_gradients,
    name_of,
    readers,
    record,
)
from .ops import FLOATS, Options, as_tensor, attend_heads, has_heads_inner, stacked
from .score import Score, Value

MAX_CHAIN = 16
RESHAPES = ("view", "reshape", "flatten", "unflatten")
TRANSPOSES = ("transpose", "permute", "swapaxes", "movedim")
DOT_PRODUCT_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def fuse_attention(module: GraphModule) -> None:
    """Puts the op in the place of attention, in a graph of Dynamo's and in those inside it."""
    for each in module.modules():
        if not isinstance(each, GraphModule):
            continue
        follow_writes(each)
        for node in list(each.graph.nodes):
            if node.target is scaled_dot_product_attention:
                fuse_dot_product(node)
            elif node.target is torch.ops.higher_order.flex_attention:
                fuse_flex_attention(each, node)
            elif name_of(node) in ("softmax", "special_softmax"):
                fuse_spelled(node)
        each.recompile()


def follow_writes(module: GraphModule) -> None:
    """Has what comes after `x.masked_fill_(...)` read that node, which is the same tensor, in place of `x`."""
    for node in module.graph.nodes:
        if (
            node.op == "call_method"
            and is_in_place(node)
            and is_tensor(node)
            and example(node) is example(node.args[0])
        ):
            node.args[0].replace_all_uses_with(node, lambda user, write=node: user > write and user.op != "output")


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b))


def is_operand(node: Any) -> bool:
    return is_tensor(node) and not free_unbacked_symbols(example(node))


# Terms.


def count_axes(node: Node) -> int:
    return sum(not statically_known_true(size == 1) for size in example(node).shape) if is_tensor(node) else 0


def before_broadcast(node: Node) -> Node:
    while name_of(node) in ("expand", "expand_as", "broadcast_to") and is_tensor(node.args[0]):
        node = node.args[0]
    return node


def plan_term(node: Node, depth: int = 0) -> dict[Node, Recording]:
    """The pointwise nodes that end in `node` and are better done in the score, because they make a tensor with an axis
    for the heads out of smaller ones. An example is a bias for each head plus a mask for each sequence."""
    spans_heads = (
        is_tensor(node) and example(node).ndim >= 3 and not statically_known_true(example(node).shape[-3] == 1)
    )
    recording = record(node) if spans_heads and depth < MAX_CHAIN and not is_in_place(node) else None
    if not recording or not recording.operands or not keeps_gradients(node):
        return {}
    plan = {node: recording}
    for x in map(before_broadcast, recording.operands):
        inner = plan_term(x, depth + 1)
        if not inner and count_axes(x) >= count_axes(node):
            return {}
        plan |= inner
    return plan


class Builder:
    """A score whose terms are nodes, and the nodes that it takes over."""

    def __init__(self, takes_over_terms: bool) -> None:
        self.score = Score()
        self.moved: list[Node] = []
        self.takes_over_terms = takes_over_terms

    def term(self, node: Node, plan: dict[Node, Recording] | None = None) -> Value:
        node = before_broadcast(node)
        if plan is None:
            plan = plan_term(node) if self.takes_over_terms else {}
        if node not in plan:
            return self.score.term(node, dtype_of(node))
        self.moved.append(node)
        return plan[node].add_to(self.score, lambda x: self.term(x, plan))

    def continue_with(self, recording: Recording, before: Node, value: Value) -> Value:
        """Adds the steps of a node that reads `before`, which has `value`, and terms."""
        return recording.add_to(self.score, lambda x: value if x is before else self.term(x))


# Operands and results.


def ungrouped(node: Node) -> tuple[Node, int] | None:
    """The keys or values whose heads `node` repeats, and how often. They may have an axis of size 1 after the heads."""
    source, shape = argument(node, 0, "input"), example(node).shape
    if len(shape) != 4 or not is_tensor(source):
        return None
    if name_of(node) == "repeat_interleave" and argument(node, 2, "dim") in (1, -3):
        repeats = argument(node, 1, "repeats")
        return (source, repeats) if isinstance(repeats, int) else None
    if name_of(node) in RESHAPES and name_of(source) == "expand" and example(source).ndim == 5:
        batch, groups, repeats, *rest = example(source).shape
        fits = same_sizes(example(source.args[0]).shape, (batch, groups, 1, *rest))
        return (source.args[0], repeats) if fits and same_sizes(shape, (batch, groups * repeats, *rest)) else None
    return None


def share_heads(key: Node, value: Node, end: Node) -> tuple[Node, Node] | None:
    """The keys and values before both were repeated for the heads of a group."""
    keys, values = ungrouped(key), ungrouped(value)
    if not keys or not values or not statically_known_true(keys[1] == values[1]):
        return None
    if not can_wait([keys[0], values[0], key, value], [key, value], end) or not all(map(keeps_gradients, (key, value))):
        return None
    with end.graph.inserting_before(end):
        key, value = (
            end.graph.call_method("squeeze", (x, 2)) if example(x).ndim == 5 else x for x, _ in (keys, values)
        )
    return key, value


def hides_layout(node: Node) -> bool:
    """Whether no user can tell the strides of `node`."""
    passing = (*TRANSPOSES, "reshape", "flatten", "to", "type_as")
    return all(
        name_of(user) in ("contiguous", "linear", "matmul") or (name_of(user) in passing and hides_layout(user))
        for user in readers(node)
    )


def is_transposed_next(node: Node) -> bool:
    return any(
        name_of(x) in TRANSPOSES or (name_of(x) in ("reshape", "to") and is_transposed_next(x)) for x in readers(node)
    )


def wants_heads_inner(node: Node) -> bool:
    """The result lies as in eager mode, unless it is about to be transposed and nobody can tell."""
    return has_heads_inner(example(node)) or (
        example(node).ndim == 4 and is_transposed_next(node) and hides_layout(node)
    )


# scaled_dot_product_attention.


def dot_product_attention(**arguments: Any) -> torch.Tensor:
    return attention_or(scaled_dot_product_attention, **arguments)


def fuse_dot_product(node: Node) -> None:
    given: dict[str, Any] = {**dict(zip(DOT_PRODUCT_ARGUMENTS, node.args)), **node.kwargs}
    mask = given.get("attn_mask")
    if not all(is_operand(given[name]) for name in DOT_PRODUCT_ARGUMENTS[:3]) or not (mask is None or is_operand(mask)):
        return
    if mask is not None:
        builder = Builder(True)
        builder.score.cast(builder.term(mask), dtype_of(mask))
        if builder.score.fits and can_wait([*builder.score.terms, *builder.moved], builder.moved, node):
            given["attn_mask"] = str(builder.score), builder.score.terms
    if shared := share_heads(given["key"], given["value"], node):
        given |= {"key": shared[0], "value": shared[1], "enable_gqa": True}
    node.target, node.args, node.kwargs = dot_product_attention, (), {**given, "heads_inner": wants_heads_inner(node)}


# Attention that is spelled out.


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


def fuse_spelled(softmax: Node) -> None:
    scores, axis = argument(softmax, 0, "input"), argument(softmax, 1, "dim", softmax.kwargs.get("axis"))
    if not is_operand(softmax) or axis not in (-1, example(softmax).ndim - 1) or not keeps_gradients(softmax):
        return
    chain, found = find_chain(scores), find_tail(softmax)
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
        builder = Builder(takes_over_terms)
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
    elif all(map(is_tensor, operands[1:3])) and (shared := share_heads(operands[1], operands[2], end)):
        operands[1:3] = shared
    options = str(builder.score), scale, dropout, wants_heads_inner(end)
    end.op, end.target = "call_function", spelled_attention
    end.args, end.kwargs = (operands, *stacking, dtype_of(end), *options), {}
    erase_unused([*chain, *tail[:-1]])
