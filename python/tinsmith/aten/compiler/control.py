"""PyTorch's higher-order ops for loops and branches, over functions of lazy tensors in place of their graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from ... import control
from .traced import value_of

Body = Callable[..., list[Any]]  # it gives a flat list


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> list[Any]:
    return control.cond(predicate, if_true, if_false, *operands)


def while_loop(condition: Body, body: Body, carries: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return control.while_loop(lambda now: condition(*now, *others)[0], lambda now: body(*now, *others), list(carries))


def scan(body: Body, carries: Sequence[Any], sequences: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    def trip(now: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*now, *rows, *others)
        return results[: len(now)], results[len(now) :]

    last, stacks = control.scan(trip, list(carries), list(sequences))
    return last + stacks


def map_rows(body: Body, sequences: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return scan(body, [], sequences, others)


LOOPS: dict[str, Callable[..., list[Any]]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": map_rows,
}


def loop_of(node: Node) -> Callable[..., list[Any]] | None:
    """Its function above, if it is one of these ops, and writes to none of its operands."""
    is_higher_order = getattr(node.target, "namespace", None) == "higher_order" and not any(node.kwargs.values())
    return LOOPS.get(node.target.__name__) if is_higher_order else None


def is_body(node: Node) -> bool:
    return node.op == "get_attr" and isinstance(value_of(node), GraphModule)
