"""Reads the C headers: their enums, and each function that has a `@python` line. docs/bindings.md has the rules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

REQUIRED = ...


class HeaderError(Exception):
    """A `@python` line that does not fit its function."""


@dataclass
class CParameter:
    type: str  # without const, as in "tin_tensor **"
    name: str
    is_const: bool


@dataclass
class Function:
    name: str
    result: str
    parameters: list[CParameter]
    doc: str
    lines: list[str]  # the text of each @python line


@dataclass
class Parameter:
    name: str
    default: object = REQUIRED
    is_rest: bool = False
    keyword_only: bool = False
    takes_none: bool = False


@dataclass
class Source:
    """What fills one C argument: a C expression, a parameter, or `first` and `rest` gathered into one list."""

    first: Parameter | None = None
    rest: Parameter | None = None
    fixed: str | None = None

    @property
    def name(self) -> str:
        parameter = self.first or self.rest
        return parameter.name if parameter else ""


SELF = Parameter("self")


@dataclass
class Entry:
    """One `@python` line."""

    function: Function
    name: str
    in_module: bool
    flags: set[str]
    parameters: list[Parameter] = field(default_factory=list)  # without self
    sources: list[Source] = field(default_factory=list)

    @property
    def is_method(self) -> bool:
        return any(source.first is SELF for source in self.sources)


def split_commas(text: str) -> list[str]:
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def take_parenthesized(text: str) -> tuple[str, str]:
    """The inside of the parentheses that `text` opens with, and what follows them."""
    depth = 0
    for place, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:place], text[place + 1 :].strip()
    raise HeaderError("its parentheses do not close")


def read_declarator(text: str) -> CParameter:
    *words, name = re.findall(r"\w+|\.\.\.", re.sub(r"\[.*\]", "", text))
    stars = "*" * (text.count("*") + text.count("["))
    base = " ".join(word for word in words if word != "const")
    return CParameter(f"{base} {stars}".strip(), name, "const" in words)


def read_functions(text: str) -> Iterator[Function]:
    for comment, head, parameters in re.findall(r"/\*\*((?:(?!\*/).)*)\*/\s*([^;(/]+)\(([^;]*)\);", text, re.DOTALL):
        doc, *lines = re.sub(r"\s*\n\s*\*?\s*", " ", comment).split("@python ")
        if lines:
            declared = read_declarator(head.replace("TIN_API", ""))
            listed = [read_declarator(part) for part in split_commas(parameters) if part != "void"]
            yield Function(declared.name, declared.type, listed, doc.strip(), [line.strip() for line in lines])


def read_enums(text: str) -> dict[str, dict[str, str]]:
    """For each enum, the Python spelling of each enumerator."""
    enums = {}
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    for body, name in re.findall(r"typedef enum \w*\s*\{(.*?)\}\s*(\w+);", text, re.DOTALL):
        members = [member.split("=")[0].strip() for member in split_commas(body)]
        prefix_length = os.path.commonprefix(members).rfind("_") + 1  # noqa: RUF071 (these are no paths)
        enums[name] = {member[prefix_length:].lower(): member for member in members}
    return enums


def read_parameter(text: str, keyword_only: bool) -> Parameter:
    name, _, default = (part.strip() for part in text.partition("="))
    parameter = Parameter(name.strip("*?"), is_rest=name.startswith("*"), keyword_only=keyword_only)
    if parameter.is_rest:
        parameter.default = ()
    elif default.startswith("dtypes."):
        parameter.default = default.removeprefix("dtypes.")
    elif default:
        parameter.default = eval(default, {"inf": float("inf")})
    parameter.takes_none = name.endswith("?") or parameter.default is None
    return parameter


def read_signature(entry: Entry, text: str) -> None:
    keyword_only = False
    for part in split_commas(text.replace("self+*", "self, +*")):
        if part.startswith("{"):
            entry.sources.append(Source(fixed=part[1:-1]))
        elif part == "self":
            entry.sources.append(Source(SELF))
        elif part == "*":
            keyword_only = True
        else:
            parameter = read_parameter(part.lstrip("+"), keyword_only)
            entry.parameters.append(parameter)
            keyword_only |= parameter.is_rest
            if part.startswith("+") or (part == "*args" and entry.sources):
                entry.sources[-1].rest = parameter
            else:
                entry.sources.append(Source(rest=parameter) if parameter.is_rest else Source(parameter))


def read_entry(function: Function, line: str) -> Entry:
    name, opening, rest = line.partition("(")
    signature, rest = take_parenthesized(opening + rest)
    order = None
    if rest.startswith("->"):
        order, rest = take_parenthesized(rest[2:].strip())
    flags = set(re.sub(r"returns\s+", "returns_", rest).split())
    if unknown := flags - {"property", "waits", "returns_self", "returns_list"}:
        raise HeaderError(f"it ends in {sorted(unknown)}, which means nothing")

    entry = Entry(function, name.removeprefix("_core."), name.startswith("_core."), flags)
    read_signature(entry, signature)
    if order is not None:
        by_name = {source.name: source for source in entry.sources}
        entry.sources = []
        for part in split_commas(order):
            source = Source(fixed=part[1:-1]) if part.startswith("{") else by_name.get(part.split("+")[0].strip("*"))
            if source is None:
                raise HeaderError(f"there is no parameter {part}")
            entry.sources.append(source)
    return entry
