"""Finds attention in a graph of Dynamo's, before AOTAutograd takes it apart, and calls the op in its place."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

from .dot_product import attention_or
from .flex import fuse_flex_attention
from .graph import (
    can_wait,
    dtype_of,
    example,
    is_in_place,
    is_operand,
    is_tensor,
    name_of,
)
from .operands import share_heads, wants_heads_inner
from .spelled import fuse_spelled
from .terms import Builder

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
            elif node.target is multi_head_attention_forward:
                fuse_multi_head(node)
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


def dot_product_attention(**arguments: Any) -> torch.Tensor:
    return attention_or(scaled_dot_product_attention, **arguments)


def fuse_dot_product(node: Node) -> None:
    given: dict[str, Any] = {**dict(zip(DOT_PRODUCT_ARGUMENTS, node.args)), **node.kwargs}
    mask = given.get("attn_mask")
    if not all(is_operand(given[name]) for name in DOT_PRODUCT_ARGUMENTS[:3]) or not (mask is None or is_operand(mask)):
        return
    if mask is not None:
        builder = Builder(node)
        builder.score.cast(builder.term(mask), dtype_of(mask))
        if builder.score.fits and can_wait([*builder.score.terms, *builder.moved], builder.moved, node):
            given["mask_expression"] = str(builder.score), builder.score.terms
    if shared := share_heads(given["query"], given["key"], given["value"], node):
        given |= {"key": shared[0], "value": shared[1], "enable_gqa": True}
    node.target, node.args, node.kwargs = dot_product_attention, (), {**given, "heads_inner": wants_heads_inner(node)}


def multi_head_attention(masked_is_nan: bool, **arguments: Any) -> Any:
    """PyTorch's function, which Dynamo does not look into, with the op for its scaled_dot_product_attention."""
    theirs, names = multi_head_attention_forward, dict(multi_head_attention_forward.__globals__)
    names["scaled_dot_product_attention"] = functools.partial(
        attention_or, scaled_dot_product_attention, masked_is_nan=masked_is_nan
    )
    names[theirs.__name__] = types.FunctionType(theirs.__code__, names, argdefs=theirs.__defaults__)
    return names[theirs.__name__](**arguments)


def fuse_multi_head(node: Node) -> None:
    """nn.MultiheadAttention spells attention out to give its weights, which few callers read."""
    given = dict(inspect.signature(multi_head_attention_forward).bind(*node.args, **node.kwargs).arguments)
    if not all(is_operand(x) for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)):
        return
    is_spelled = given.get("need_weights", True)
    if is_spelled:
        if any(user.target is not operator.getitem or (user.args[1] != 0 and user.users) for user in node.users):
            return
        given |= {"need_weights": False, "is_causal": False}  # that is only a hint, which the spelled form ignores
    node.target, node.args, node.kwargs = multi_head_attention, (bool(is_spelled),), given
