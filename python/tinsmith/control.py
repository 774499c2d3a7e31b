"""scan, while_loop and cond. The library does the work; this takes lists, tuples and dicts of tensors apart for it."""

from __future__ import annotations

from . import _core
from .engine.arguments import TENSOR, fill, map_leaves
from .tensor import Tensor
from .uop.ops import UOp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any


class Tree:
    """The tensors in a value, and its form. Numbers count as tensors, since they may change as a plan runs."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[Any] = []
        self.form = map_leaves(value, self._take)

    def _take(self, item: Any) -> Any:
        if not isinstance(item, Tensor | UOp | int | float | complex):
            return item
        self.tensors.append(item)
        return TENSOR

    def like(self, other: Tree, complaint: str) -> list[Any]:
        """Its tensors, in the order of those of `other`, which must have the same form."""
        mine, theirs = (dict(paths(each.form)) for each in (self, other))
        if mine != theirs:
            raise TypeError(f"{complaint}: {other.describe()} and {self.describe()}")
        found = dict(zip((path for path in mine if mine[path] is TENSOR), self.tensors, strict=True))
        return [found[path] for path in theirs if theirs[path] is TENSOR]

    def describe(self) -> str:
        return repr(fill(self.form, iter(self.tensors)))


def paths(form: Any, path: tuple[Any, ...] = ()) -> list[tuple[Any, Any]]:
    """Each leaf with the keys and positions that lead to it."""
    if isinstance(form, dict | list | tuple):
        items = form.items() if isinstance(form, dict) else enumerate(form)
        return [leaf for key, item in items for leaf in paths(item, (*path, key))]
    return [(path, form)]


def carry_and_output(op: str, returned: Any) -> tuple[Tree, Tree]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"{op}: the body must return a pair, (carry, output), not {returned!r}")
    return Tree(returned[0]), Tree(returned[1])


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `carry, y = body(carry, x)` for each `x` along the first axis of `xs`, or `length` times, as one loop.

    Returns the last carry and the stacked `y`s. Each of these may be a tensor, None, or a list, tuple or dict of them.
    """
    carries, sequences, outputs = Tree(init), Tree(xs), []

    def trip(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        carry, output = carry_and_output("scan", body(fill(carries.form, given), fill(sequences.form, given)))
        outputs.append(output.form)
        return carry.like(carries, "scan: the carry changes its form") + output.tensors

    results = iter(_core.scan_loop(trip, carries.tensors, sequences.tensors, length, reverse))
    return fill(carries.form, results), fill(outputs[-1], results)


def while_loop(
    condition: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    max_trips: Any = None,
    collect: bool = False,
) -> Any:
    """Runs `carry = body(carry)` while `condition(carry)` holds, at most `max_trips` times, and returns the last carry.

    With `collect` the body returns `carry, y`, and the result is the last carry and the stacked `y`s.
    """
    carries, outputs = Tree(init), []

    def test(*tensors: Tensor) -> list[Any]:
        return [condition(fill(carries.form, iter(tensors)))]

    def trip(*tensors: Tensor) -> list[Any]:
        returned = body(fill(carries.form, iter(tensors)))
        carry, output = carry_and_output("while_loop", returned if collect else (returned, None))
        outputs.append(output.form)
        return carry.like(carries, "while_loop: the carry changes its form") + output.tensors

    results = iter(_core.while_loop(test, trip, carries.tensors, max_trips))
    last = fill(carries.form, results)
    return (last, fill(outputs[-1], results)) if collect else last


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if the one element of `predicate` is not zero, and else `if_false(*operands)`.

    Only that branch is computed, and the choice is made as the plan runs.
    """
    results: list[Tree] = []

    def traced(branch: Callable[..., Any]) -> Callable[[], Sequence[Any]]:
        def run() -> Sequence[Any]:
            results.append(Tree(branch(*operands)))
            return results[-1].like(results[0], "cond: the branches give different forms")

        return run

    tensors = _core.cond(predicate, traced(if_true), traced(if_false), ())
    return fill(results[0].form, iter(tensors))
