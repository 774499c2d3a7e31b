"""The copies around attention that the op can do without: repeated heads before it, and a transpose after it."""

from __future__ import annotations

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .graph import (
    RESHAPES,
    argument,
    can_wait,
    example,
    is_tensor,
    keeps_gradients,
    name_of,
    readers,
    same_sizes,
)
from .ops import has_heads_inner

TRANSPOSES = ("transpose", "permute", "swapaxes", "movedim")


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


def share_heads(query: Node, key: Node, value: Node, end: Node) -> tuple[Node, Node] | None:
    """The keys and values before both were repeated for the heads of a group."""
    keys, values = ungrouped(key), ungrouped(value)
    if not keys or not values or not statically_known_true(keys[1] == values[1]):
        return None
    if not same_sizes(example(query).shape[:2], example(key).shape[:2]):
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
