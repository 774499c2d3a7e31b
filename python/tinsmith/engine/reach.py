"""Finding all that a function can reach, and making a guard for each step of the way.

The walk follows the access paths of the function's bytecode through the objects as they are now, into every function
and method that it meets. An object escapes if a path ends at it, as when it is passed on or iterated over. Any code may
then have it, so all its items are followed, and every path that starts with one of its attributes.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextvars
import functools
import gc
import os
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _core
from ..conversion import is_numpy
from ..dtype import dtypes
from ..tensor import Tensor
from ..uop.ops import UOp
from .bytecode import ANY_KEY, APPENDS, Access, Link, Summary, Use, summarize
from .guards import Guard, Load, Test, is_plain
from .opaque import fields_of, is_opaque_class, is_opaque_function, is_opaque_module, is_transparent_class
from .sources import Sources, global_generator

CONTAINERS = (dict, list, tuple, collections.deque)
DICT_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# Opaque objects that hold one value, and the method that gives it.
GETTERS: dict[type, Callable[[Any], Any]] = {
    weakref.ref: weakref.ref.__call__,
    contextvars.ContextVar: contextvars.ContextVar.get,
    threading.Event: threading.Event.is_set,
}
FEW_ITEMS = 16  # more plain ones than this share a guard
SMALL_ARRAY = 1 << 20  # bytes; of a larger one a guard keeps only a checksum
SMALL_TENSOR = 1024  # elements of one of PyTorch's
ARRAY_METADATA = ("shape", "dtype", "ndim", "size")
# Special methods that using an object does not call.
LIFE_CYCLE = {"__init__", "__new__", "__post_init__", "__del__", "__init_subclass__", "__setattr__", "__delattr__"}
LIFE_CYCLE |= {"__repr__", "__getstate__", "__setstate__", "__reduce__", "__replace__", "__annotate_func__"}


def array_contents(values: Any) -> tuple[Any, ...]:
    if values.nbytes <= SMALL_ARRAY:
        return values.dtype, values.shape, values.tobytes()
    return values.dtype, values.shape, zlib.crc32(values.ravel().view("u1"))


def torch_contents(tensor: Any) -> Any:
    """Writes through `.data` or NumPy leave its version alone, so it is compared by value."""
    if tensor.numel() <= SMALL_TENSOR and tensor.is_cpu and not tensor.is_sparse:
        return tensor.dtype, repr(tensor.tolist())  # NaN is not equal to itself
    is_dense = str(tensor.layout) == "torch.strided" and not tensor.is_nested and not tensor.is_quantized
    if not tensor.is_meta and is_dense and type(tensor).__module__ in ("torch", "torch.nn.parameter"):
        import ctypes  # which PyTorch has loaded. Its `numpy` would forbid resizing the tensor

        values = tensor.detach().cpu().contiguous()
        return tensor.dtype, tensor.shape, zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))
    return tensor.shape, 0 if tensor.is_inference() else tensor._version


def has_base(value: Any, module: str, name: str) -> bool:
    """isinstance, for a class whose module may not be imported."""
    return any(base.__name__ == name and base.__module__ == module for base in type(value).__mro__)


def dict_contents(items: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(items), tuple(items.values())


def is_bound_integer(value: Any) -> bool:
    if not isinstance(value, UOp) or value.dtype is not dtypes.weakint or not value.variables():
        return False
    try:
        return value.val is not None
    except RuntimeError:
        return False


def is_interchangeable(value: Any) -> bool:
    """Whether another object of the type of `value` acts the same, if its parts pass the same guards."""
    if isinstance(value, types.FunctionType):
        return not is_opaque_function(value)
    return isinstance(value, Tensor | functools.partial) or is_numpy(value) or is_transparent_class(type(value))


def compares_by_value(kind: type) -> bool:
    return kind.__hash__ is not None and kind.__eq__ is not object.__eq__


def definition(kind: type, name: str) -> tuple[Any, Any]:
    """The class that defines `name` for `kind`, and its definition; or None twice."""
    return next(((base, vars(base)[name]) for base in kind.__mro__ if name in vars(base)), (None, None))


class Experience:
    """What earlier walks of one function have shown: the places that do not always hold the same object."""

    def __init__(self) -> None:
        self.varying: set[str] = set()
        self.latest: dict[str, Any] = {}

    def varies(self, place: str, value: Any) -> bool:
        if self.latest.get(place, value) is not value:
            self.varying.add(place)
        return place in self.varying


class GuardList:
    """Guards in the making, with the values that they load now. Methods take and give the numbers of guards."""

    def __init__(self, roots: list[Any], experience: Experience) -> None:
        self.roots, self.experience = roots, experience
        self.guards: list[Guard] = []
        self.values: list[Any] = []
        self.inputs: list[int] = []
        self.varying: set[int] = set()
        self.number_of_object: dict[int, int] = {}
        self.number_of_load: dict[tuple[Any, ...], int] = {}

    def append(self, guard: Guard, value: Any) -> int:
        self.guards.append(guard)
        self.values.append(value)
        if guard.parent in self.varying:
            self.varying.add(len(self.guards) - 1)
        return len(self.guards) - 1

    def load(self, load: Load, parent: int, key: Any) -> Any:
        return _core.load_guarded(load, self.roots if load <= Load.CONSTANT else self.values[parent], key)

    def passage(self, load: Load, parent: int, key: Any, test: Test = Test.NOTHING) -> int:
        """A guard on what the program has no name for: a `__dict__`, or with a test, a length or a snapshot."""
        identity = (load, parent, id(key) if load is Load.CONSTANT else key, None)
        if identity not in self.number_of_load:
            value, place = self.load(load, parent, key), self.guards[parent].place if parent >= 0 else ""
            expected, use = (value, Use.READ) if test else (None, None)
            guard = Guard(load, parent, key, test, expected, use, None, place)
            self.number_of_load[identity] = self.append(guard, value)
        return self.number_of_load[identity]

    def snapshot(self, parent: int, contents: Callable[[Any], Any]) -> int:
        return self.passage(Load.CALL, parent, contents, Test.VALUE)

    def constant(self, value: Any) -> int:
        return self.add(Load.CONSTANT, -1, value, place=getattr(value, "__qualname__", type(value).__name__))

    def add(self, load: Load, parent: int, key: Any, use: Use = Use.READ, *, place: str, name: Any = None) -> int:
        """A guard on a value. For an object that has one already, that is the number to go on from."""
        value = self.load(load, parent, key)
        if use in (Use.APPENDED, Use.COUNTED):
            use = Use.COUNTED if is_plain(value) else Use.READ
        identity = (load, parent, id(key) if load is Load.CONSTANT else key, use)
        if identity not in self.number_of_load:
            number = self.append(Guard(load, parent, key, Test.NOTHING, None, use, name, place), value)
            test, expected = self.choose_test(number)
            self.guards[number] = self.guards[number]._replace(test=test, expected=expected)
            self.number_of_load[identity] = expected if test is Test.ALIAS else number
        return self.number_of_load[identity]

    def choose_test(self, number: int) -> tuple[Test, Any]:
        guard, value = self.guards[number], self.values[number]
        if is_plain(value):
            return Test.VALUE, value
        if guard.use is Use.STORED or isinstance(value, types.MethodType):
            return Test.TYPE, None
        if self.number_of_object.setdefault(id(value), number) != number:
            return Test.ALIAS, self.number_of_object[id(value)]
        if guard.load is not Load.CONSTANT and self.experience.varies(guard.place, value):
            self.varying.add(number)
        if is_bound_integer(value) or (number in self.varying and is_interchangeable(value)):
            if isinstance(value, _core.Handle):
                self.inputs.append(number)
            return Test.TYPE, None
        is_value = not isinstance(value, _core.Handle) and is_opaque_class(type(value))
        return Test.VALUE if is_value and compares_by_value(type(value)) else Test.IDENTITY, value

    def finish(self) -> None:
        held = {guard.place: guard.expected for guard in self.guards if guard.test is Test.IDENTITY}
        self.experience.latest = held
        ids = frozenset(id(guard.expected) for guard in self.guards if guard.test is Test.IDENTITY)
        for number, (guard, value) in enumerate(list(zip(self.guards, self.values))):
            if guard.test is not Test.TYPE:
                continue
            self.guards[number] = guard._replace(expected=(type(value), ids))
            if guard.use is Use.STORED and id(value) in self.number_of_object:
                # The function may assign the very object that is there, and that would leave no trace.
                self.guards[number] = guard._replace(test=Test.NOTHING)
                self.append(guard._replace(test=Test.ALIAS, expected=self.number_of_object[id(value)], use=None), value)


class Walk(GuardList):
    """The guards for a call of roots[0]. The other roots are the objects in `arguments`, by position or name."""

    def __init__(self, roots: list[Any], arguments: dict[Any, Any], experience: Experience) -> None:
        super().__init__(roots, experience)
        self.stores: set[Any] = set()
        self.queries: set[str] = set()
        self.sources = Sources()
        self.reflects = False
        self.paths_by_attribute: dict[str, dict[tuple[tuple[Link, ...], Use], None]] = {}
        self.summaries: set[Summary] = set()
        self.escaped: set[int] = set()
        self.escaped_objects: list[int] = []
        self.whole: set[int] = set()  # opaque code looks things up in these, so every attribute counts
        self.done: set[tuple[Any, ...]] = set()
        self.work: collections.deque[Callable[[], None]] = collections.deque()

        self.call_root(arguments)
        while self.work:
            while self.work:
                self.work.popleft()()
            for number in self.escaped_objects:
                self.follow_attributes(number)
        self.finish()

    def later(self, step: Callable[..., None], *arguments: Any) -> None:
        if (step, *arguments) not in self.done:
            self.done.add((step, *arguments))
            self.work.append(functools.partial(step, *arguments))

    def call_root(self, arguments: dict[Any, Any]) -> None:
        function = self.add(Load.ROOT, -1, 0, place="the function")
        bound: dict[int | str, int] = {}
        for position, root in enumerate(self.roots[1:], 1):
            key = next((key for key, argument in arguments.items() if argument is root and key not in bound), None)
            number = self.add(Load.ROOT, -1, position, place=f"<{type(root).__name__} argument {position}>")
            if key is None:
                self.escape(number)
            else:
                bound[key] = number
        self.later(self.call, function, tuple(bound.items()))

    # Paths.

    def follow(self, number: int, links: tuple[Link, ...], use: Use) -> None:
        if not links:
            only_grows = use is Use.APPENDED and type(self.values[number]) in (list, collections.deque, set)
            if use is not Use.STORED and not only_grows:
                self.escape(number)
            return
        (is_item, key), rest = links[0], links[1:]
        for found in (self.items if is_item else self.attribute)(number, key, Use.READ if rest else use):
            self.follow(found, rest, use)

    def item(self, number: int, key: Any, use: Use) -> int:
        spelled = repr(key) if is_plain(key) else hex(id(key))
        return self.add(Load.ITEM, number, key, use, place=f"{self.guards[number].place}[{spelled}]", name=ANY_KEY)

    def items(self, number: int, key: Any, use: Use) -> list[int]:
        container = self.values[number]
        if isinstance(container, CONTAINERS) and is_opaque_class(definition(type(container), "__getitem__")[0]):
            if key is ANY_KEY:
                return self.all_items(number, use)
            # Appending moves what a negative index, or any in a deque, stands for.
            is_in_list = isinstance(container, list) and isinstance(key, int) and 0 <= key < len(container)
            if is_in_list or isinstance(container, dict | tuple):
                return [self.item(number, key, use)]
        self.escape(number)
        return []

    def all_items(self, number: int, use: Use) -> list[int]:
        container = self.values[number]
        if is_plain(container):
            return []
        is_dict = isinstance(container, dict)
        keys = list(container) if is_dict else range(len(container))
        if is_dict:
            for key in keys:
                if not is_plain(key):
                    self.escape(self.constant(key))
        if use is Use.READ and len(keys) > FEW_ITEMS and is_plain(tuple(container.values() if is_dict else container)):
            self.snapshot(number, dict_contents if is_dict else tuple)
            return []
        self.snapshot(number, tuple if is_dict else len)
        return [self.item(number, key, use) for key in keys]

    def field(self, number: int, name: str, use: Use = Use.READ) -> int:
        """An entry of the object's `__dict__`."""
        place = f"{self.guards[number].place}.{name}"
        if name in getattr(type(self.values[number]), "_jit_inputs", ()):
            self.experience.varying.add(place)
        return self.add(Load.ITEM, self.passage(Load.ATTRIBUTE, number, "__dict__"), name, use, place=place, name=name)

    def member(self, number: int, name: str, use: Use = Use.READ) -> int:
        """An attribute that can be got with no effect: a slot, or a class's."""
        return self.add(Load.ATTRIBUTE, number, name, use, place=f"{self.guards[number].place}.{name}", name=name)

    def attribute(self, number: int, name: str, use: Use) -> list[int]:
        owner = self.values[number]
        if is_plain(owner):
            return []
        if isinstance(owner, types.ModuleType):
            if not is_opaque_module(owner.__name__):
                return [self.field(number, name, use)]
            self.sources.add(global_generator(owner.__name__, name))
            return [self.constant(os.environ)] if owner is os and name in ("environ", "getenv") else []
        if isinstance(owner, type):
            return [] if is_opaque_class(owner) else [self.member(number, name, use)]
        if is_numpy(owner) and name in ARRAY_METADATA:
            self.member(number, name)
            return []

        base, found = definition(type(owner), name)
        if isinstance(found, types.MemberDescriptorType):
            return [self.member(number, name, use)]
        if name in fields_of(owner) and not isinstance(found, property):
            return [self.field(number, name, use)]
        if base and is_opaque_class(base):
            is_ours = str(base.__module__).partition(".")[0] == "tinsmith"
            answers_from_fields = name in self.queries and not is_ours and not is_transparent_class(type(owner))
            self.escape_all([number], whole=answers_from_fields)
            return []
        has_length_guard = number in self.escaped and callable(found)
        if hasattr(owner, "__dict__") and not has_length_guard:
            self.field(number, name, use)  # which may yet appear
        if base:
            return self.class_attribute(number, name, found, use)
        if hasattr(type(owner), "__getattr__"):
            self.escape(number)
        elif is_transparent_class(type(owner)):
            self.member(self.constant(type(owner)), name)
        return []

    def class_attribute(self, number: int, name: str, found: Any, use: Use) -> list[int]:
        kind = type(self.values[number])
        member = self.member(self.constant(kind), name, max(use, Use.COUNTED))
        if not hasattr(type(found), "__get__") or isinstance(found, staticmethod | classmethod):
            return [member]
        if isinstance(found, property):
            for accessor in filter(None, (found.fget, found.fset if use is not Use.READ else None)):
                self.later(self.call, self.constant(accessor), ((0, number),))
        elif callable(found):
            self.later(self.call, member, ((0, number),))
        else:
            self.escape(self.constant(found))
            self.escape(number)
        return []

    # Calls.

    def call(self, number: int, arguments: tuple[tuple[int | str, int], ...]) -> None:
        """`arguments` has the position or the name of each that is known, and its guard."""
        callee = self.values[number]
        is_function = isinstance(callee, types.FunctionType)
        if isinstance(callee, types.MethodType):
            shifted = [(key + 1 if isinstance(key, int) else key, each) for key, each in arguments]
            self.later(self.call, self.member(number, "__func__"), ((0, self.member(number, "__self__")), *shifted))
        elif is_function and not is_opaque_function(callee):
            self.enter(number, arguments)
        elif "__wrapped__" in fields_of(callee) and (is_function or is_opaque_class(type(callee))):
            self.later(self.call, self.field(number, "__wrapped__"), arguments)
        else:
            self.escape_all([number, *(each for _, each in arguments)])
            if is_function:
                self.escape_all(self.cell(number, name) for name in callee.__code__.co_freevars)

    def cell(self, function: int, name: str, use: Use = Use.READ) -> int:
        position = self.values[function].__code__.co_freevars.index(name)
        cell = self.passage(Load.ITEM, self.passage(Load.ATTRIBUTE, function, "__closure__"), position)
        place = f"{name} (in {self.guards[function].place})"
        return self.add(Load.ATTRIBUTE, cell, "cell_contents", use, place=place, name=name)

    def bind(self, number: int, arguments: tuple[tuple[int | str, int], ...]) -> dict[str, int]:
        """The guards for the function's parameters."""
        function = self.values[number]
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        variables = {}
        if function.__defaults__ and not is_plain(self.values[defaults := self.member(number, "__defaults__")]):
            first = code.co_argcount - len(function.__defaults__)
            variables = dict(zip(names[first:], self.all_items(defaults, Use.COUNTED)))
        if function.__kwdefaults__:
            defaults = self.member(number, "__kwdefaults__")
            variables |= {name: self.item(defaults, name, Use.READ) for name in function.__kwdefaults__}
        for key, each in arguments:
            if isinstance(key, int) and key < code.co_argcount:
                variables[names[key]] = each
            elif key in names:
                variables[str(key)] = each
            else:
                self.escape(each)
        return variables

    def enter(self, number: int, arguments: tuple[tuple[int | str, int], ...]) -> None:
        function = self.values[number]
        code, summary = function.__code__, summarize(function.__code__)
        if self.guards[number].test is Test.TYPE:
            self.member(number, "__code__")
        if summary not in self.summaries:
            self.take_in(summary, function.__globals__.get("__package__"))
        variables = self.bind(number, arguments)
        for access in summary.accesses:
            use = Use.READ if access.links else access.use
            if access.is_global and access.variable == "super" and code.co_argcount:
                self.escape_all(each for name, each in variables.items() if name == code.co_varnames[0])
            elif access.is_global:
                self.follow_global(function.__globals__, access, use)
            elif access.variable in code.co_freevars and access.variable != "__class__":
                self.follow(self.cell(number, str(access.variable), use), access.links, access.use)
            elif access.variable in variables:
                self.follow(variables[access.variable], access.links, access.use)

    def follow_global(self, names: dict[str, Any], access: Access, use: Use) -> None:
        name = str(access.variable)
        if str(names.get("__name__")).startswith("tinsmith."):  # nothing rebinds these, so only code matters
            if isinstance(names.get(name), type | types.FunctionType) and names[name] is not Tensor:
                self.follow(self.constant(names[name]), access.links, access.use)
        elif name in names or not hasattr(builtins, name):
            parent, place = self.passage(Load.CONSTANT, -1, names), f"{names.get('__name__')}.{name}"
            self.follow(self.add(Load.ITEM, parent, name, use, place=place, name=name), access.links, access.use)

    def take_in(self, summary: Summary, package: str | None) -> None:
        self.summaries.add(summary)
        self.stores |= summary.stores
        self.queries |= summary.queries
        self.reflects |= summary.reflections > 0
        for access in summary.accesses:
            for start, link in enumerate(access.links):
                if not link.is_item:
                    self.paths_by_attribute.setdefault(link.key, {})[access.links[start:], access.use] = None
        for name in summary.imports:
            modules = map(sys.modules.get, (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")))
            self.escape_all(self.constant(module) for module in modules if module)

    # Objects that escape.

    def escape(self, number: int) -> None:
        if number not in self.escaped and not is_plain(self.values[number]):
            self.escaped.add(number)
            self.later(self.open, number)

    def escape_all(self, numbers: Iterable[int], whole: bool = False) -> None:
        for number in numbers:
            if whole:
                self.whole.add(number)
            self.escape(number)

    def open(self, number: int) -> None:
        value = self.values[number]
        if isinstance(value, types.FunctionType | types.MethodType) or "__wrapped__" in fields_of(value):
            self.later(self.call, number, ())
        if isinstance(value, types.MethodType):
            return
        self.sources.add_object(value, self.guards[number].place)
        if isinstance(value, CONTAINERS):
            self.escape_all(self.all_items(number, Use.READ), number in self.whole)
        elif isinstance(value, set | frozenset):
            self.snapshot(number, frozenset)
            self.escape_all(self.constant(item) for item in list(value) if not is_plain(item))
        elif is_numpy(value):
            self.snapshot(number, array_contents)
        elif isinstance(value, bytearray | memoryview | array.array) or has_base(value, "_ctypes", "_CData"):
            self.snapshot(number, bytes)
        elif has_base(value, "torch", "Tensor"):
            self.snapshot(number, torch_contents)
        elif isinstance(value, functools.partial):
            self.escape_all(self.member(number, name) for name in ("func", "args", "keywords"))
        elif isinstance(value, DICT_VIEWS):
            self.escape_all(map(self.constant, gc.get_referents(value)))
        elif isinstance(value, types.BuiltinMethodType) and value.__name__ not in APPENDS:
            self.escape(self.constant(value.__self__))
        elif value is os.getenv:
            self.escape(self.constant(os.environ))
        elif getter := next((getter for kind, getter in GETTERS.items() if isinstance(value, kind)), None):
            self.escape(self.add(Load.CALL, number, getter, place=f"{self.guards[number].place}()"))

        if isinstance(value, types.ModuleType):
            if is_opaque_module(value.__name__):
                return
        elif is_transparent_class(type(value)) and hasattr(value, "__dict__"):
            self.snapshot(self.passage(Load.ATTRIBUTE, number, "__dict__"), len)
        elif isinstance(value, Mapping) or hasattr(type(value), "__getattr__"):
            self.whole.add(number)
        self.escaped_objects.append(number)

    def follow_attributes(self, number: int) -> None:
        """Follows every path so far that starts with an attribute of an object that has escaped."""
        value = self.values[number]
        is_class = isinstance(value, type)
        bases = [base for base in (value if is_class else type(value)).__mro__ if not is_opaque_class(base)]
        members = [(name, member) for base in bases for name, member in vars(base).items()]
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType) and not is_class]
        fields = [*fields_of(value), *slots]
        for name in (*fields, *(name for name, _ in members)):
            for links, use in self.paths_by_attribute.get(name, ()):
                self.later(self.follow, number, links, use)

        for name, member in members:
            if isinstance(member, types.FunctionType) and self.may_call(value, name):
                self.later(self.call, self.constant(member), () if is_class else ((0, number),))

        if number in self.whole:
            self.escape_all([self.field(number, name) for name in list(fields_of(value))], whole=True)
        elif self.reflects and is_transparent_class(type(value)):
            for name in fields:
                uses = {use for _, use in self.paths_by_attribute.get(name, ())} - {Use.STORED}
                if not uses or Use.READ in uses:
                    self.later(self.follow, number, (Link(False, name),), Use.COUNTED)

    def may_call(self, owner: Any, name: str) -> bool:
        """Whether a method may run that no path leads to: a special one, or one that `super` finds."""
        if not (name.startswith("__") and name.endswith("__")):
            return name in self.paths_by_attribute or self.reflects
        if isinstance(owner, type):
            return True
        return name not in LIFE_CYCLE and (name != "__eq__" or type(owner).__hash__ is not None)
