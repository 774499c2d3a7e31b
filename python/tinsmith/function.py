"""@function, which keeps a Python function whole in the graph, and Function, an op with a gradient of its own."""

from __future__ import annotations

import collections
import functools
import itertools
import types

from . import _core
from .tensor import Tensor
from .uop.ops import UOp, as_node, node_rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def reachable_handles(*roots: Any) -> list[_core.Handle]:
    """The tensors and nodes in `roots`, once each: first those that are roots, then those in containers and objects."""
    handles, seen, queue = [], set(), list(roots)
    for value in queue:
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, _core.Handle):
            handles.append(value)
        elif isinstance(value, list | tuple | collections.deque):
            queue.extend(value)
        elif isinstance(value, dict):
            queue.extend(value.values())
        elif isinstance(value, types.MethodType):
            queue.append(value.__self__)
        elif isinstance(value, functools.partial):
            queue.extend((value.func, *value.args, *value.keywords.values()))
        else:
            queue.extend(getattr(value, "__dict__", {}).values())
            queue.extend(getattr(value, name, None) for name in slot_names(type(value)))
    return handles


def slot_names(kind: type) -> list[str]:
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in slotted for name, each in vars(base).items() if type(each) is types.MemberDescriptorType]


def in_order_of_parameters(fxn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a call of `fxn`, as a gradient rule must list them however they were passed."""
    if len(kwargs) < 2:
        return (*args, *kwargs.values())
    import inspect  # imported late, as it is slow to load

    bound = inspect.signature(fxn).bind(*args, **kwargs)
    return (*bound.args, *bound.kwargs.values())


class function:
    """Decorates a function that returns a Tensor or a tuple of them, so that each use of it is one call in the graph.

    With `precompile` its body is scheduled once for all equal calls. `checkpoint`, or `precompile_backward`, does so
    for its gradient, which then computes again what it needs instead of keeping it. With `allow_implicit` it may use
    tensors that its arguments do not lead to. `grad_fxn(*gradients, call)` gives one node, or None, for each tensor.
    """

    def __new__(cls, fxn: Callable[..., Any] | None = None, **options: Any) -> Any:
        return super().__new__(cls) if fxn is not None else functools.partial(cls, **options)

    def __init__(
        self,
        fxn: Callable[..., Any] | None = None,
        *,
        precompile: bool = False,
        precompile_backward: bool = False,
        checkpoint: bool = False,
        allow_implicit: bool = False,
        grad_fxn: Callable[..., Any] | None = None,
    ) -> None:
        assert fxn is not None
        functools.update_wrapper(self, fxn, updated=())
        self.fxn, self.grad_fxn = fxn, grad_fxn
        self.name = getattr(fxn, "__name__", type(fxn).__name__)
        self.options = (precompile, precompile_backward or checkpoint, allow_implicit)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        counts: list[int | None] = []  # of the results, or None for a bare Tensor
        makers: list[Callable[..., Any]] = []  # of the kind of tuple that the function returns
        grad_fxn = self.grad_fxn

        def run(*_: Tensor) -> tuple[Tensor, ...]:
            returned = self.fxn(*args, **kwargs)
            results = returned if isinstance(returned, tuple) else (returned,)
            if not all(isinstance(result, Tensor) for result in results):
                raise RuntimeError(f"{self.name}: a function must return a Tensor or a tuple of them, not {returned!r}")
            counts.append(len(results) if results is returned else None)
            makers.append(getattr(results, "_make", tuple))
            return results

        def rule(*tensors: Tensor) -> Any:
            return node_rule(grad_fxn, counts[0] or 1)(*tensors)  # type: ignore[misc]

        arguments = in_order_of_parameters(self.fxn, args, kwargs) if grad_fxn else (*args, *kwargs.values())
        handles = reachable_handles(*arguments, self.fxn)
        if grad_fxn:  # a tensor that is passed twice has two gradients
            direct = [each for each in arguments if isinstance(each, _core.Handle)]
            handles[: len(set(map(id, direct)))] = direct
        results = _core.call(run, handles, self.name, *self.options, grad_fxn and rule)
        return results[0] if counts[0] is None else makers[0](results)


class Function:
    """An op of your own: define `forward` and, unless its graph should be differentiated, `backward`; call `apply`.

    Both get Tensors, or nodes if `forward` annotates its first operand as a UOp or a LazyBuffer. `backward` gets the
    gradient of each result, and returns one gradient, or None, for each tensor that `apply` was given, or for each
    argument. As in PyTorch, both may be static methods that take the context first.
    """

    backward: Callable[..., Any]

    def __init__(self, device: Any, *tensors: Tensor) -> None:
        self.device = device
        self.needs_input_grad = [each.is_floating_point() and each.requires_grad is not False for each in tensors]
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *values: Any) -> None:
        """Keeps `values` in `saved_tensors`, as they are now."""
        self.saved_tensors += tuple(map(snapshot, values))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    @classmethod
    def _takes_nodes(cls) -> bool:
        first = next(iter(getattr(cls.forward, "__annotations__", {}).values()), None)
        return first is UOp or first in ("UOp", "LazyBuffer")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Runs the op."""
        arguments = in_order_of_parameters(cls.forward, (None, *args), kwargs)[1:]
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        context = cls(tensors[0].device if tensors else None, *tensors)
        on_nodes = cls._takes_nodes()
        counts: list[int | None] = []

        is_tensor = [isinstance(each, Tensor) for each in arguments]

        def operand(value: Any) -> Any:
            # What `forward` keeps must not follow later writes, nor hold a `grad` that leads back to this call.
            return value.uop if on_nodes and isinstance(value, Tensor) else snapshot(value)

        def run(*_: Tensor) -> list[Tensor]:
            returned = cls.forward(context, *map(operand, args), **{key: operand(kwargs[key]) for key in kwargs})
            counts.append(len(returned) if isinstance(returned, tuple) else None)
            return [Tensor(each) if isinstance(each, UOp) else each for each in as_tuple(returned)]

        def rule(*given: Tensor) -> list[Any]:
            gradients = given[: counts[0] or 1]
            found = as_tuple(cls.backward(context, *(map(as_node, gradients) if on_nodes else gradients)))
            if len(found) > sum(is_tensor) and all(each is None for each in found[len(is_tensor) :]):
                found = tuple(itertools.compress(found, is_tensor))
            return [0 if each is None else each for each in found]

        if hasattr(cls, "backward"):
            results = _core.call(run, tensors, cls.__name__, False, False, True, rule)
        else:
            results = tuple(run())
        return results[0] if counts[0] is None else results


def snapshot(value: Any) -> Any:
    return _core.Handle.clone(value) if isinstance(value, Tensor) and value.device else value


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
