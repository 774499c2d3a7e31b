"""flex_attention by way of the op.

Its score_mod and mask_mod are graphs over single numbers. Their pointwise nodes become the score. Anything else,
such as `table[head, query - key]`, becomes a term, with an axis for each position that it depends on.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from .graph import NotPointwise, dtype_of, example, is_tensor, needed_by, record
from .ops import FLOATS, Options, as_tensor, attend_heads, has_heads_inner
from .score import Score, Value


class UnderVmap(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Python's indexing would read the value of a tensor of rank 0."""
        if target is not operator.getitem or not isinstance(args[0], torch.Tensor):
            return super().call_function(target, args, kwargs)
        x, key = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        is_single = [isinstance(each, torch.Tensor) and each.ndim == 0 for each in key]
        result = x[tuple(each[None] if single else each for each, single in zip(key, is_single))]
        if not any(is_single):
            return result
        return result.reshape(x[tuple(0 if single else each for each, single in zip(key, is_single))].shape)


def flex_term(module: GraphModule, name: str, query: torch.Tensor, key: torch.Tensor, *captured: Any) -> Any:
    """The node `name` of a score_mod or mask_mod at every position, as (batch, heads, queries, keys)."""
    wanted = next(node for node in module.graph.nodes if node.name == name)
    needed, inputs = needed_by(wanted), module.graph.find_nodes(op="placeholder")
    inputs = inputs[len(inputs) - len(captured) - 4 :]

    def at(*positions: torch.Tensor) -> Any:
        interpreter = UnderVmap(module)
        interpreter.env = dict(zip(inputs, (*positions, *captured)))
        for node in sorted(needed - set(inputs)):
            interpreter.env[node] = interpreter.run_node(node)
        return as_tensor(interpreter.env[wanted], query)

    sizes = [size if node in needed else 1 for node, size in zip(inputs, (*query.shape[:3], key.shape[2]))]
    for axis in reversed(range(4)):
        at = torch.vmap(at, tuple(0 if i == axis else None for i in range(4)))
    return at(*(torch.arange(size, dtype=torch.int32, device=query.device) for size in sizes))


def add_function(score: Score, module: GraphModule, product: Value | None, source: tuple[Any, ...]) -> Value:
    """Adds a score_mod, or a mask_mod if there is no `product`. Each term is the arguments for `flex_term`."""
    inputs = module.graph.find_nodes(op="placeholder")
    positions = inputs[product is not None :]
    values = {inputs[0]: product} if product else {}
    values |= {node: score.add(name, torch.int32) for node, name in zip(positions[2:], ("query", "key"))}

    def value_of(node: Node) -> Value:
        if node not in values:
            if all(not is_tensor(x) or example(x).ndim == 0 for x in node.all_input_nodes) and record(node):
                recording = record(node, [value_of(x).dtype for x in node.all_input_nodes])
                if not recording:
                    raise NotPointwise
                values[node] = recording.add_to(score, value_of)
            elif (product and inputs[0] in needed_by(node)) or (is_tensor(node) and example(node).ndim):
                raise NotPointwise
            else:
                values[node] = score.term((source[0], node.name, *source[1:]), dtype_of(node))
        return values[node]

    result = module.graph.output_node().args[0]
    return value_of(result[0] if isinstance(result, tuple | list) else result)


def flex_attention(
    operands: Sequence[torch.Tensor], score: str, scale: float, heads_inner: bool
) -> tuple[torch.Tensor, ...]:
    """Gives the logsumexp and the highest score too, both to the base 2, as PyTorch's op does."""
    query, key, value, *terms = operands
    out, peak, log_total = attend_heads(query, key, value, terms, Options(score, float(scale), heads_inner=heads_inner))
    masked_rows = log_total == math.inf
    return out, *(x.masked_fill(masked_rows, -math.inf) / math.log(2) for x in (peak + log_total, peak))


def fuse_flex_attention(module: GraphModule, node: Node) -> None:
    """Leaves the node alone if a score_mod does more to the score than pointwise ops."""
    query, key, value, score_mod, block_mask, scale, _, score_captures, mask_captures = node.args
    if not all(is_tensor(x) and dtype_of(x) in FLOATS for x in (query, key, value)):
        return
    score, mask_mod = Score(), block_mask[-1]
    try:
        product = score.product(dtype_of(query))
        result = add_function(
            score, getattr(module, score_mod.target), product, (score_mod, query, key, *score_captures)
        )
        visible = add_function(score, getattr(module, mask_mod.target), None, (mask_mod, query, key, *mask_captures))
    except NotPointwise:
        return
    score.hide(score.cast(result, product.dtype), score.cast(visible, torch.bool))
    if not score.fits:
        return
    with node.graph.inserting_before(node):
        terms = [node.graph.call_function(flex_term, arguments) for arguments in score.terms]
    heads_inner = has_heads_inner(example(node)[0])
    node.target, node.args = flex_attention, ([query, key, value, *terms], str(score), scale, heads_inner)
