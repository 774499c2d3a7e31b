"""Pickles the functions that another process could not import: their code, and the values that the code reads."""

from __future__ import annotations

import dis
import importlib.util
import marshal
import sys
import types
from collections.abc import Iterator
from typing import Any


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from global_names(inner)


def is_importable(function: types.FunctionType) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function and function.__module__ != "__main__"


def by_value(value: Any, seen: dict[int, ByValue]) -> Any:
    """What to pickle so that `value` is loaded. `seen` lets functions call each other."""
    if isinstance(value, types.ModuleType) or (isinstance(value, types.FunctionType) and not is_importable(value)):
        return seen.setdefault(id(value), ByValue(value, seen))
    return value


class ByValue:
    """Loads as the function or the module that it wraps."""

    def __init__(self, value: Any, seen: dict[int, ByValue]) -> None:
        self.value, self.seen = value, seen

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.value, types.ModuleType):
            return importlib.import_module, (self.value.__name__,)
        function, code = self.value, self.value.__code__
        outer = {**function.__globals__, "__name__": function.__module__}
        names = {name: by_value(outer[name], self.seen) for name in ("__name__", *global_names(code)) if name in outer}
        cells = [by_value(cell.cell_contents, self.seen) for cell in function.__closure__ or ()]
        state = (names, cells, function.__defaults__, function.__kwdefaults__)
        return blank_function, (importlib.util.MAGIC_NUMBER, marshal.dumps(code)), state, None, None, fill_function


def blank_function(version: bytes, marshalled: bytes) -> types.FunctionType:
    if version != importlib.util.MAGIC_NUMBER:
        raise ValueError("this pickle holds bytecode, so only the Python version that wrote it can load it")
    code = marshal.loads(marshalled)
    return types.FunctionType(code, {}, closure=tuple(types.CellType() for _ in code.co_freevars))


def fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    names, values, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(names)
    for cell, value in zip(function.__closure__ or (), values):
        cell.cell_contents = value
