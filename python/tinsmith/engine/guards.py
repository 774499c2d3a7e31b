"""Guards: the Python state that a recording rests on, as a flat list that python/src/guards.c checks before a replay.

A guard loads one value, mostly from the value of an earlier guard, and tests it. For `model.rate` they load the
globals, their item "model", its `__dict__`, and that one's item "rate", which must equal 0.1.
"""

from __future__ import annotations

import array
import bisect
import copy
import enum
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _core
from ..tensor import Tensor
from .bytecode import ANY_NAME, Use
from .opaque import fields_of, is_opaque_class, is_transparent_class

if TYPE_CHECKING:
    from .reach import Walk

MISSING = _core.missing()  # the value of an attribute or an item that is not there
MAX_DEPTH = 16  # of a value that the function leaves behind


class Load(enum.IntEnum):
    ROOT = 0  # number `key` of the function and the objects among its arguments
    CONSTANT = 1  # `key` itself
    ITEM = 2
    ATTRIBUTE = 3
    CALL = 4  # key(parent), as for a length


class Test(enum.IntEnum):
    NOTHING = 0
    IDENTITY = 1
    VALUE = 2
    ALIAS = 3  # it is the value of guard number `expected`
    TYPE = 4  # any object of the type that no other guard names; later guards test its parts


class Guard(NamedTuple):
    load: Load
    parent: int
    key: Any
    test: Test
    expected: Any
    use: Use | None  # None if it only leads to other guards, as a `__dict__` does
    name: Any  # that an assignment to it has in bytecode
    place: str  # as the program would spell it


def pack(guards: Sequence[Guard]) -> tuple[bytes, tuple[Any, ...], tuple[Any, ...]]:
    """The guards' numbers, their keys and what they expect."""
    numbers = array.array("i")
    for guard in guards:
        numbers.extend((guard.load, guard.parent, guard.test, guard.expected if guard.test is Test.ALIAS else 0))
    return numbers.tobytes(), tuple(guard.key for guard in guards), tuple(guard.expected for guard in guards)


def is_plain(value: Any) -> bool:
    """Whether `value` cannot change, and leads to nothing that can."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or value is MISSING or isinstance(value, int | float | str | bytes | complex | range | slice)


class CannotReplayError(Exception):
    """The function changed something in a way that a replay could not repeat."""


def describe(value: Any, known: dict[int, int], results: list[Tensor], depth: int = 0) -> tuple[Any, ...]:
    """A recipe for `value`. New tensors join `results`; `known` has the guard for the id of each old object."""
    if is_plain(value):
        return "plain", value
    if id(value) in known:
        return "known", known[id(value)]
    if isinstance(value, Tensor):
        results.append(value)
        return "tensor", value.requires_grad, {name: each for name, each in vars(value).items() if is_plain(each)}
    kind = type(value)
    if depth < MAX_DEPTH and (kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make"))):
        return "sequence", kind, [describe(item, known, results, depth + 1) for item in value]
    bases = [base for base in kind.__mro__[:-1] if is_opaque_class(base) or vars(base).get("__slots__")]
    if depth < MAX_DEPTH and (kind in (dict, types.SimpleNamespace) or (kind is not object and not bases)):
        items = value if kind is dict else fields_of(value)
        return "fields", kind, {name: describe(item, known, results, depth + 1) for name, item in items.items()}
    raise CannotReplayError


def build(recipe: tuple[Any, ...], values: list[Any], results: Iterator[Tensor]) -> Any:
    match recipe:
        case "plain", value:
            return value
        case "known", number:
            return values[number]
        case "tensor", requires_grad, fields:
            tensor = next(results)
            tensor.requires_grad = requires_grad
            vars(tensor).update(fields)
            return tensor
        case "sequence", kind, items:
            return getattr(kind, "_make", kind)([build(item, values, results) for item in items])
    _, kind, items = recipe
    made = kind() if is_opaque_class(kind) else object.__new__(kind)
    (made if kind is dict else vars(made)).update({name: build(item, values, results) for name, item in items.items()})
    return made


def may_hold_tensors(value: Any) -> bool:
    return isinstance(value, _core.Handle) or (not is_plain(value) and is_transparent_class(type(value)))


Writes = list[tuple[int, tuple[Any, ...]]]  # the number of a guard, and the recipe for its new value


class Variant:
    """One state of all that a function reaches. The library keeps the recordings for it under its `number`."""

    numbers = itertools.count()

    def __init__(self, walk: Walk) -> None:
        self.guards, self.packed = walk.guards, pack(walk.guards)
        self.inputs = walk.inputs  # the guards whose tensors may be others in each call
        self.stores = walk.stores  # as in a Summary, for all the code that was reached
        self.sources = walk.sources
        self.key, self.number = 0, next(self.numbers)
        self.outcomes: dict[int, tuple[Any, Writes]] = {}  # the form of the result and the writes, by a recording's tag

    def copy(self) -> Variant:
        """The same guards, with no recordings."""
        made = copy.copy(self)
        made.guards, made.number, made.outcomes = list(self.guards), next(self.numbers), {}
        return made

    def first_failure(self, roots: list[Any]) -> str:
        def fails(number: int) -> bool:
            return _core.check_guards(pack(self.guards[: number + 1]), roots) is None

        return self.guards[bisect.bisect_left(range(len(self.guards) - 1), True, key=fails)].place

    def changes(self, values: list[Any]) -> Iterator[tuple[int, Any]]:
        """The guards that no longer load `values`, each with what it loads now."""
        for number, now in _core.reload_guards(self.packed, values):
            guard, before = self.guards[number], values[number]
            if guard.use is None:
                continue
            by_value = guard.test is Test.VALUE or is_plain(before) or isinstance(before, types.MethodType)
            if not (by_value and _core.is_same_value(now, before)):
                yield number, now

    def carried_state(self, values: list[Any]) -> list[str]:
        """The places that the function both reads and has changed."""
        changed = [self.guards[number] for number, _ in self.changes(values)]
        return [guard.place for guard in changed if guard.use is Use.READ]

    def find_writes(self, values: list[Any], results: list[Tensor]) -> Writes | None:
        """What a replay must assign, as the function just did, or None if it cannot. New tensors join `results`."""
        changes = list(self.changes(values))
        if not changes:
            return []
        known = {id(value): number for number, value in enumerate(values) if self.guards[number].use is Use.READ}
        writes: dict[tuple[int, Any], tuple[int, Any]] = {}
        can_replay = True
        for number, now in changes:
            guard = self.guards[number]
            if guard.load is Load.CALL or now is MISSING or self.stores.isdisjoint((guard.name, ANY_NAME)):
                can_replay = False  # a container has grown, say, or another thread made the change
            elif guard.use is not Use.READ and not may_hold_tensors(values[number]) and not may_hold_tensors(now):
                if guard.test is not Test.NOTHING:  # a side effect, such as a count of the calls
                    self.guards[number] = guard._replace(test=Test.NOTHING)
                    self.packed = pack(self.guards)
            else:
                writes[id(values[guard.parent]), guard.key] = number, now
        try:
            recipes = [(number, describe(now, known, results)) for number, now in writes.values()]
        except CannotReplayError:
            return None
        return recipes if can_replay else None

    def write(self, writes: Writes, values: list[Any], results: Iterator[Tensor]) -> None:
        for number, recipe in writes:
            guard, value = self.guards[number], build(recipe, values, results)
            parent = values[guard.parent]
            if guard.load is Load.ITEM:
                parent[guard.key] = value
            else:
                (setattr if isinstance(parent, type) else object.__setattr__)(parent, guard.key, value)
