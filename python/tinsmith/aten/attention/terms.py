"""How much of the making of a mask or a bias goes into the score, and what is left as its terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .graph import (
    MAX_CHAIN,
    Recording,
    can_wait,
    dtype_of,
    example,
    function_of,
    is_in_place,
    is_tensor,
    keeps_gradients,
    name_of,
    needed_by,
    record,
)
from .score import Score, Value

MAX_CONSTANT_ELEMENTS = 1 << 26


class Repeatable(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise NotImplementedError
        return op(*args, **(kwargs or {}))


def compute_constant(nodes: Sequence[Node]) -> torch.Tensor | None:
    """The value of the last of these nodes, which read no others, if every run gives the same."""
    if not all(name_of(x) and is_tensor(x) and not example(x).requires_grad for x in nodes):
        return None
    if not all(statically_known_true(example(x).numel() <= MAX_CONSTANT_ELEMENTS) for x in nodes):
        return None
    values: dict[Node, Any] = {}
    try:
        with torch._C._DisableAutocast(), Repeatable():
            for node in nodes:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = function_of(node)(*args, **kwargs)
    except (RuntimeError, IndexError):  # a real error is left for the run to raise
        return None
    return values[nodes[-1]] if all(values[x].dtype == dtype_of(x) for x in nodes) else None


class Band(NamedTuple):
    """A mask that is `inside` where key - query is from `first` to `last`, each of which may be None."""

    inside: float
    outside: float
    first: int | None = None
    last: int | None = None


def as_band(mask: torch.Tensor) -> Band | None:
    if mask.numel() == 0:
        return None
    outside, inside = mask.min().item(), mask.max().item()
    if inside == outside:
        return Band(inside, outside)
    if mask.ndim < 2 or 1 in mask.shape[-2:] or math.isnan(inside):
        return None
    queries, keys = (torch.arange(size, dtype=torch.int32, device=mask.device) for size in mask.shape[-2:])
    diagonals = keys - queries[:, None]
    shown = diagonals[(mask == inside).reshape(-1, *diagonals.shape).any(0)]
    first, last = int(shown.min()), int(shown.max())
    if not (mask == torch.where((diagonals >= first) & (diagonals <= last), mask.max(), mask.min())).all():
        return None
    return Band(inside, outside, first if first > 1 - len(queries) else None, last if last < len(keys) - 1 else None)


def find_band(node: Node, end: Node) -> Band | None:
    """Models build their masks anew on each call, even those that follow from the sizes alone and hide nothing."""
    if "band" not in node.meta:
        nodes = sorted(needed_by(node))
        with _disable_current_modes():
            mask = compute_constant(nodes)
            node.meta["band"] = (None if mask is None else as_band(mask)), nodes
    band, nodes = node.meta["band"]
    return band if band and can_wait(nodes, nodes, end) else None


def add_band(score: Score, band: Band, dtype: torch.dtype) -> Value:
    within = None
    for name, bound in (("ge.Scalar", band.first), ("le.Scalar", band.last)):
        if bound is not None:
            diagonal = score.add(
                "sub.Tensor", torch.int32, score.add("key", torch.int32), score.add("query", torch.int32)
            )
            holds = score.add(name, torch.bool, diagonal, bound)
            within = score.add("bitwise_and.Tensor", torch.bool, within, holds) if within else holds
    if within and dtype is torch.bool:
        return within
    inside = score.add("number", dtype, band.inside)
    return (
        score.add("where.self", dtype, within, inside, score.add("number", dtype, band.outside)) if within else inside
    )


def count_axes(node: Node) -> int:
    return sum(not statically_known_true(size == 1) for size in example(node).shape) if is_tensor(node) else 0


def before_broadcast(node: Node) -> Node:
    while (
        name_of(node) in ("expand", "expand_as", "broadcast_to") and is_tensor(node.args[0]) and keeps_gradients(node)
    ):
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
    """A score whose terms are nodes, and the nodes that it takes over. The op will stand at `end`."""

    def __init__(self, end: Node, takes_over_terms: bool = True) -> None:
        self.end = end
        self.score = Score()
        self.moved: list[Node] = []
        self.takes_over_terms = takes_over_terms

    def term(self, node: Node, plan: dict[Node, Recording] | None = None) -> Value:
        node = before_broadcast(node)
        if self.takes_over_terms and (band := find_band(node, self.end)):
            return add_band(self.score, band, dtype_of(node))
        if plan is None:
            plan = plan_term(node) if self.takes_over_terms else {}
        if node not in plan:
            return self.score.term(node, dtype_of(node))
        self.moved.append(node)
        return plan[node].add_to(self.score, lambda x: self.term(x, plan))

    def continue_with(self, recording: Recording, before: Node, value: Value) -> Value:
        """Adds the steps of a node that reads `before`, which has `value`, and terms."""
        return recording.add_to(self.score, lambda x: value if x is before else self.term(x))
