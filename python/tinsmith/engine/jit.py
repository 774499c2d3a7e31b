"""TinyJit. The C library captures and replays; this takes Python's arguments apart and puts its results together."""

from __future__ import annotations

import functools
import itertools
import threading

from .. import _core
from ..context import JIT, ContextVar, Option
from ..conversion import is_numpy
from ..tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

JitError = _core.StateError

MAX_KEYS = 256  # well above what the library keeps plans for
TENSOR = object()  # stands for a tensor in an outline


class Identity:
    """An unhashable argument in a key."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def outline(value: Any, tensors: list[Any]) -> Any:
    """A hashable picture of `value`, without the tensors, which it appends to `tensors`."""
    if isinstance(value, _core.Handle):
        tensors.append(value)
        return TENSOR
    if isinstance(value, tuple | list):
        return (type(value), *[outline(item, tensors) for item in value])
    if isinstance(value, dict):
        return (dict, *[(name, outline(item, tensors)) for name, item in value.items()])
    if isinstance(value, float):
        return value.hex()  # tells -0.0 from 0.0, and makes NaN equal itself
    if is_numpy(value):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | bytearray):
        return type(value), tuple(value)
    return (type(value), value) if type(value).__hash__ is not None else Identity(value)


def map_leaves(value: Any, replacement: Callable[[Any], Any]) -> Any:
    """`value` with whatever is in its lists, tuples and dicts passed through `replacement`."""
    if isinstance(value, dict):
        items = {name: map_leaves(item, replacement) for name, item in value.items()}
        return items if type(value) is dict else copy_with(value, items)
    if not isinstance(value, tuple | list):
        return replacement(value)
    listed = [map_leaves(item, replacement) for item in value]
    return type(value)(*listed) if hasattr(value, "_fields") else type(value)(listed)


def copy_with(mapping: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    copied = mapping.copy()
    copied.update(items)
    return copied


def with_stand_ins(argument: Any, stand_ins: Iterator[Tensor]) -> Any:
    """The library tells arguments from other tensors by having the function use handles of its own."""
    tensors: list[Any] = []
    outline(argument, tensors)
    if not tensors:
        return argument

    def swap(value: Any) -> Any:
        if not isinstance(value, _core.Handle):
            return value
        stand_in = _core.adopt(type(value).__new__(type(value)), next(stand_ins))
        vars(stand_in).update(vars(value))
        return stand_in

    return map_leaves(argument, swap)


def result_form(result: Any, tensors: list[Tensor], constants: tuple[type, ...]) -> Any:
    """`result` with TENSOR for each tensor, which it appends to `tensors`."""

    def take(value: Any) -> Any:
        if isinstance(value, constants):
            return value
        if not isinstance(value, Tensor):
            raise JitError(f"JIT return contains non-Tensor value of type {type(value).__name__}, which cannot replay")
        tensors.append(value)
        return TENSOR

    return map_leaves(result, take)


def fill(form: Any, tensors: Iterator[Tensor]) -> Any:
    return map_leaves(form, lambda value: next(tensors) if value is TENSOR else value)


@functools.lru_cache(maxsize=64)
def python_settings(changes: int, thread: int) -> Any:
    """The settings that the library does not know. The arguments make the cache look again."""
    settings = ContextVar._cache.values()
    return outline([(each.key, each.value) for each in settings if not isinstance(each, Option) and each.changed], [])


class TinyJit:
    """Wraps a function of tensors so that, from the third call with like arguments, its kernels replay without Python.

    Results are realized. Python state that the function reads, other than its arguments, is frozen at the second call.
    """

    constant_results: tuple[type, ...] = (type(None),)  # what may be returned besides tensors

    def __new__(cls, fxn: Callable[..., Any] | None = None, **options: Any) -> Any:
        return super().__new__(cls) if fxn is not None else functools.partial(cls, **options)

    def __init__(self, fxn: Callable[..., Any] | None = None, *, prune: bool = False) -> None:
        assert fxn is not None
        functools.update_wrapper(self, fxn, updated=())
        self.fxn = fxn
        self.prune = prune
        self._jit = _core.jit_new()
        self._key_numbers = itertools.count()
        self.reset()

    def reset(self) -> None:
        """Forgets all that was captured."""
        _core.jit_reset(self._jit)
        self.cnt = 0
        self._keys: dict[Any, int] = {}
        self._forms: dict[int, Any] = {}

    @property
    def captured(self) -> TinyJit | None:
        """None until the second call, and with JIT=0."""
        return self if self.cnt >= 2 and JIT else None

    def free_intermediates(self) -> None:
        """Returns cached memory to the devices. What a replay needs stays."""
        _core.device_trim()

    @property
    def replays(self) -> int:
        """How many calls did not run the function."""
        return _core.jit_replays(self._jit)

    def _number_of(self, key: Any) -> int:
        number = self._keys.get(key)
        if number is None:
            if len(self._keys) >= MAX_KEYS:
                del self._keys[next(iter(self._keys))]
            number = self._keys[key] = next(self._key_numbers)
        return number

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        kwargs = dict(sorted(kwargs.items())) if kwargs else kwargs
        outlines = (outline(args, tensors), outline(kwargs, tensors) if kwargs else None)
        key = self._number_of((outlines, python_settings(ContextVar.changes, threading.get_ident())))
        new_form = []

        def run(*given: Tensor) -> list[Tensor]:
            stand_ins = iter(given)
            positional = [with_stand_ins(argument, stand_ins) for argument in args]
            named = {name: with_stand_ins(argument, stand_ins) for name, argument in kwargs.items()}
            results: list[Tensor] = []
            new_form.append(result_form(self.fxn(*positional, **named), results, self.constant_results))
            return results

        results, entry = _core.jit_call(self._jit, tensors, run, key)
        self.cnt += 1
        if new_form:
            self._forms[entry] = new_form[0]
        form = new_form[0] if new_form else self._forms[entry]
        return results[0] if form is TENSOR else fill(form, iter(results))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        from .by_value import by_value  # which is slow to import

        return TinyJit, (by_value(self.fxn, {}),)

    def __deepcopy__(self, memo: dict[int, Any]) -> TinyJit:
        import copy

        return TinyJit(copy.deepcopy(self.fxn, memo))

    def __copy__(self) -> TinyJit:
        return TinyJit(self.fxn)
