"""Writes _core.pyi, the types and docstrings of the extension."""

from __future__ import annotations

import textwrap

from headers import REQUIRED, Parameter
from matching import Enums, Match, result_crossing

PREAMBLE = '''\
# Generated from the headers by python/generator.
import builtins
from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias

from typing_extensions import Self

from .dtype import DType
from .tensor import Tensor
from .uop.ops import UOp

Operand: TypeAlias = Handle | float | Sequence[Any]
Dim: TypeAlias = int | Any  # or a UOp, where a size is symbolic
Ints: TypeAlias = int | Sequence[int | Sequence[int] | None]
Dims: TypeAlias = int | UOp | Sequence[Any]

version: str

class BadValueError(ValueError, RuntimeError, AssertionError): ...
class BadIndexError(IndexError, RuntimeError, AssertionError): ...
class BadTypeError(TypeError, RuntimeError, AssertionError): ...
class BadChoiceError(BadValueError, NotImplementedError): ...
class StateError(RuntimeError, AssertionError): ...
class Object: ...

class Handle:
    """What Tensor and UOp share: every op of the library."""
    def __getitem__(self, key: Any) -> Self: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def __hash__(self) -> builtins.int: ...
    def __eq__(self, other: object) -> Any: ...
    def __ne__(self, other: object) -> Any: ...
'''
ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
BINARY = [side + name for name in ARITHMETIC for side in ("", "r", "i") if side + name != "imod"] + [
    "lt",
    "le",
    "gt",
    "ge",
]
UNARY = ["neg", "pos", "abs", "invert"]


def parameter_text(match: Match, parameter: Parameter) -> str:
    hint = "builtins.bool"  # `reverse`, which fills no C parameter
    for argument in match.arguments:
        if argument.crossing and parameter in (argument.source.first, argument.source.rest):
            hint = argument.crossing.hint
    if parameter.is_rest:
        return f"*{parameter.name}: {hint} | None"
    if parameter.takes_none or hint in ("DType | str", "str | Sequence[str]"):
        hint += " | None"
    return f"{parameter.name}: {hint}" + ("" if parameter.default is REQUIRED else " = ...")


def parameters_text(match: Match) -> str:
    parts = ["self"] if match.entry.is_method else []
    for parameter in match.entry.parameters:
        if parameter.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(parameter_text(match, parameter))
    if not (match.entry.is_method or match.entry.in_module):
        parts.append("**older: Any")
    return ", ".join(parts)


def result_text(match: Match, enums: Enums) -> str:
    entry = match.entry
    if "returns_list" in entry.flags:
        hint = "list[{tensor}]"
    elif entry.function.result == "tin_tensor **":
        hint = "tuple[{tensor}, ...]"
    elif entry.function.result not in ("tin_status", "void"):
        hint = result_crossing(entry.function.result, enums).hint
    elif match.outputs:
        hints = [result_crossing(output.type, enums).hint for output in match.outputs]
        hint = hints[0] if len(hints) == 1 else f"tuple[{', '.join(hints)}]"
    else:
        hint = "Self" if "returns_self" in entry.flags else "None"
    return hint.format(tensor="Self" if entry.is_method else "Tensor")


def definition_text(match: Match, enums: Enums) -> str:
    entry = match.entry
    decorator = "@property\n" if "property" in entry.flags else ""
    if not (entry.is_method or entry.in_module):
        decorator = "@staticmethod\n"
    doc = entry.function.doc.replace("\\", "\\\\").replace('"', '\\"')
    return f'{decorator}def {entry.name}({parameters_text(match)}) -> {result_text(match, enums)}:\n    """{doc}"""\n'


def stub_text(matches: list[Match], enums: Enums) -> str:
    methods = [f"def __{name}__(self, other: Operand) -> Self: ...\n" for name in BINARY]
    methods += [f"def __{name}__(self) -> Self: ...\n" for name in UNARY]
    methods += [definition_text(match, enums) for match in matches if not match.entry.in_module]
    functions = [definition_text(match, enums) for match in matches if match.entry.in_module]
    return PREAMBLE + textwrap.indent("".join(methods), "    ") + "\n" + "".join(functions)
