"""Taking a JIT's arguments apart, and putting its results together."""

from __future__ import annotations

import operator
import types

from .. import _core
from ..conversion import is_numpy
from ..tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

TENSOR = object()  # stands for a tensor in an outline or a form
OBJECT = object()  # stands for an object that guards look into
OWN_FIELDS = {"is_param", "multiple_of"}  # a tensor's other attributes are the program's


class Reference:
    """A list, tuple or dict among the arguments, which the function changes. It counts as an object."""

    def __init__(self, value: Any) -> None:
        self.value = value


def outline(value: Any, tensors: list[Any], objects: list[Any]) -> Any:
    """A hashable picture of `value`, without its tensors and other objects, which it appends to those lists."""
    if isinstance(value, _core.Handle):
        tensors.append(value)
        if (fields := value.__dict__) and not fields.keys() <= OWN_FIELDS:
            objects.append(types.SimpleNamespace(**fields))
            return TENSOR, OBJECT
        return TENSOR
    if isinstance(value, (tuple, list)):
        return (type(value), *[outline(item, tensors, objects) for item in value])
    if isinstance(value, dict):
        return (dict, *[(name, outline(item, tensors, objects)) for name, item in value.items()])
    if isinstance(value, float):
        return value.hex()  # tells -0.0 from 0.0, and makes NaN equal itself
    if value is None or isinstance(value, (int, str, bytes)):
        return type(value), value
    if is_numpy(value):
        return value.dtype, value.shape, value.tobytes()
    objects.append(value.value if isinstance(value, Reference) else value)
    return OBJECT


def items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def with_items(container: Any, items: list[Any]) -> Any:
    """A container like `container`, which holds `items`."""
    if isinstance(container, dict):
        copied = container.copy()
        copied.update(zip(container, items))
        return copied
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def map_leaves(value: Any, replacement: Callable[[Any], Any]) -> Any:
    """`value` with whatever is in its lists, tuples and dicts passed through `replacement`."""
    if not isinstance(value, (tuple, list, dict)):
        return replacement(value)
    return with_items(value, [map_leaves(item, replacement) for item in items_of(value)])


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class StandIns:
    """The arguments as the function gets them. The library tells them from other tensors by handles of its own."""

    def __init__(self, handles: Iterator[Tensor]) -> None:
        self.handles = handles
        self.pairs: list[tuple[Any, Any]] = []  # each stand-in and its original
        self.containers: list[tuple[int | str, Any, Any, list[Any]]] = []  # argument, stand-in, original, contents

    def make(self, argument: int | str, value: Any) -> Any:
        if isinstance(value, Reference):
            return value.value
        if isinstance(value, _core.Handle):
            made = _core.adopt(type(value).__new__(type(value)), next(self.handles))
            vars(made).update(vars(value))
        elif isinstance(value, (tuple, list, dict)):
            items = [self.make(argument, item) for item in items_of(value)]
            made = value if are_same(items, items_of(value)) else with_items(value, items)
            self.containers.append((argument, made, value, contents(made)))
        else:
            return value
        self.pairs.append((made, value))
        return made

    def pass_changes_back(self) -> set[int | str]:
        """Does to the caller's lists and dicts what the function did to their stand-ins. Returns their arguments."""
        originals = {id(made): value for made, value in self.pairs}
        changed = [each for each in self.containers if not are_same(contents(each[1]), each[3])]
        for _, made, original, _ in changed:
            items = [originals.get(id(item), item) for item in items_of(made)]
            if isinstance(original, dict):
                pairs = list(zip(made, items))
                original.clear()
                original.update(pairs)
            else:
                original[:] = items
        return {argument for argument, *_ in changed}


def result_form(result: Any, tensors: list[Tensor], constants: tuple[type, ...]) -> Any:
    """`result` with TENSOR for each tensor, which it appends to `tensors`."""

    def take(value: Any) -> Any:
        if isinstance(value, constants):
            return value
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise _core.StateError(f"JIT return contains non-Tensor value of type {kind}, which cannot replay")
        tensors.append(value)
        return TENSOR

    return map_leaves(result, take)


def fill(form: Any, tensors: Iterator[Tensor]) -> Any:
    return map_leaves(form, lambda value: next(tensors) if value is TENSOR else value)
