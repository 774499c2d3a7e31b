"""grad, jvp and vmap. The library does the work; this takes lists, tuples and dicts of tensors apart for it."""

from __future__ import annotations

import functools

from . import _core
from .context import NO_GRAD, Context
from .engine.arguments import TENSOR, fill, map_leaves
from .tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any


def flatten(value: Any) -> tuple[list[Tensor], Any]:
    """The tensors in `value`, and a form that `fill` puts others into."""
    tensors: list[Tensor] = []

    def take(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        tensors.append(item)
        return TENSOR

    return tensors, map_leaves(value, take)


class FlatFunction:
    """`fxn` as a function from tensors to tensors, which remembers the form of its result."""

    def __init__(self, fxn: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.fxn = fxn
        self.tensors, self.argument_form = flatten(tuple(arguments))

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        results, self.result_form = flatten(self.fxn(*fill(self.argument_form, iter(tensors))))
        return results


def with_gradients(fxn: Callable[..., Any]) -> Callable[..., Any]:
    """`fxn` with NO_GRAD lifted, as a function that is to be differentiated needs it."""
    return Context(NO_GRAD=False)(fxn) if NO_GRAD else fxn


def value_and_grad(fxn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that returns the result of `fxn` and its gradient for the argument, or each argument, `argnums`.

    The result is a scalar, or a tuple that starts with one. An argument may be a list, tuple or dict of tensors.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fxn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        def with_chosen(*chosen: Any) -> Any:
            arguments = list(args)
            for position, argument in zip(positions, chosen, strict=True):
                arguments[position] = argument
            return fxn(*arguments, **kwargs)

        flat = FlatFunction(with_gradients(with_chosen), [args[position] for position in positions])
        results = iter(_core.value_and_grad(flat, flat.tensors))
        value, gradients = fill(flat.result_form, results), fill(flat.argument_form, results)
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(fxn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that returns the gradient of the scalar result of `fxn`; see `value_and_grad`."""
    both = value_and_grad(fxn, argnums)
    return functools.wraps(fxn, updated=())(lambda *args, **kwargs: both(*args, **kwargs)[1])


def jvp(fxn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fxn(*primals)`, and how fast it changes as the primals move along `tangents`."""
    if isinstance(primals, Tensor):
        primals, tangents = (primals,), (tangents,)
    flat = FlatFunction(with_gradients(fxn), primals)
    results = iter(_core.jvp(flat, flat.tensors, flatten(tangents)[0]))
    return fill(flat.result_form, results), fill(flat.result_form, results)


def vmap(fxn: Callable[..., Any], in_axes: int | Sequence[int | None] = 0, out_axes: int = 0) -> Callable[..., Any]:
    """A function that applies `fxn` at each position along an axis of its arguments, and stacks the results.

    `in_axes` is that axis for all arguments or for each; None passes an argument whole. The new axis is `out_axes`.
    """

    def moved(result: Tensor) -> Tensor:
        order = list(range(1, result.ndim))
        order.insert(range(result.ndim)[out_axes], 0)
        return result.permute(order)

    @functools.wraps(fxn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        each_axis = [in_axes] * len(args) if isinstance(in_axes, int) else in_axes
        axes = [axis for argument, axis in zip(args, each_axis, strict=True) for _ in flatten(argument)[0]]
        flat = FlatFunction(functools.partial(fxn, **kwargs), args)
        results = _core.vmap(flat, flat.tensors, axes)
        return fill(flat.result_form, map(moved, results))

    return mapped
