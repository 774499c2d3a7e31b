"""What a function's bytecode may read and write outside itself.

An access path is a variable and the links that follow it: `self.layers[i].rate` is the variable `self`, the attribute
`layers`, any item, and the attribute `rate`. An instruction that is not understood ends the path, and the value there
then counts as read in every way.
"""

from __future__ import annotations

import dis
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple


class Use(enum.IntEnum):
    """What becomes of the value at the end of a path."""

    STORED = 0  # it is replaced
    APPENDED = 1  # by `.append` or `+=`, which do not read a list
    COUNTED = 2  # it only updates itself, as in `n = n + 1`, or is logged
    READ = 3


class Link(NamedTuple):
    is_item: bool
    key: Any  # a name, a constant or ANY_KEY


ANY_KEY = object()
ANY_NAME = object()


class Access(NamedTuple):
    variable: str | None  # None for a value that was computed, as in `f().weight`
    is_global: bool
    links: tuple[Link, ...]
    use: Use


class Instruction(NamedTuple):
    op: str
    argument: Any


ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
VARIABLE_LOADS = (*GLOBAL_LOADS, "LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
COPIES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")
CALLS = ("CALL", "PRECALL")

APPENDS = {"append", "appendleft", "extend", "add"}
MUTATORS = {*APPENDS, "pop", "popleft", "insert", "update", "setdefault", "reverse", "rotate"}
LOGGERS = {"print", "append", "debug", "info", "warning"}
REFLECTION = {"getattr", "hasattr", "setattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "methodcaller"}


def instructions(code: types.CodeType) -> Iterator[Instruction]:
    """The instructions of `code`, spelled alike for every version of Python."""
    cells = (*code.co_cellvars, *code.co_freevars)
    for step in dis.get_instructions(code):
        op, argument = step.opname.replace("_BORROW", "").removesuffix("_CHECK"), step.argval
        parts = [(op, argument)]
        if op.count("_FAST") == 2:
            first, _, second = op.partition("_FAST_")
            parts = [(f"{first}_FAST", argument[0]), (second, argument[1])]
        elif op == "BINARY_OP" and step.argrepr == "[]":
            parts = [("BINARY_SUBSCR", None)]
        elif op == "LOAD_SMALL_INT":
            parts = [("LOAD_CONST", argument)]
        for op, argument in parts:
            makes_closure = op == "LOAD_FAST" and argument in cells
            if not makes_closure and op not in ("EXTENDED_ARG", "PUSH_NULL", "NOP"):
                yield Instruction(op, argument)


class Summary:
    """The accesses of one code object, and of the functions and comprehensions inside it."""

    def __init__(self, code: types.CodeType) -> None:
        self.accesses: dict[Access, None] = {}  # an ordered set
        self.imports: list[str] = []
        self.stores: set[Any] = set()  # the names that it may assign or ANY_NAME, and ANY_KEY for items
        self.queries: set[str] = set()  # the attributes that it uses for a value, and not as in `log.write(x)`
        self.reflections = 0  # places where it may use an attribute that it does not name

        self._code = [*instructions(code), *[Instruction("RETURN", None)] * 5]
        self._free_variables = code.co_freevars
        self._position = 0
        self._statement: list[Access] = []
        self._log: Access | None = None  # what the next call prints or appends to
        while self._position < len(self._code) - 4:
            self._parse_instruction()
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self._merge(summarize(inner), inner.co_freevars)

    def _merge(self, inner: Summary, shared: tuple[str, ...]) -> None:
        for access in inner.accesses:
            is_ours = access.is_global or access.variable in shared
            self.accesses[access if is_ours else access._replace(variable=None)] = None
        self.imports += inner.imports
        self.stores |= inner.stores
        self.queries |= inner.queries
        self.reflections += inner.reflections

    def _peek(self, ahead: int = 0) -> Instruction:
        return self._code[self._position + ahead]

    def _parse_instruction(self) -> None:
        op, argument = self._peek()
        if op in ATTRIBUTE_LOADS:
            self._parse_path(None, False)
            return
        self._position += 1
        if op in VARIABLE_LOADS:
            self._parse_path(argument, op in GLOBAL_LOADS)
        elif op in ("STORE_GLOBAL", "STORE_DEREF"):
            self._statement.append(Access(argument, op == "STORE_GLOBAL", (), Use.STORED))
            self.stores.add(argument)
        elif op == "STORE_ATTR":
            self._statement.append(Access(None, False, (Link(False, argument),), Use.STORED))
            self.stores.add(argument)
        elif op == "STORE_SUBSCR":
            self.stores.add(ANY_KEY)
        elif op == "IMPORT_NAME":
            self.imports.append(argument)
        elif op.startswith(CALLS):
            self._log = None
        elif op in COPIES:  # the value goes to a second place too
            self._end_statement()
        if op.startswith(("STORE", "POP_", "RETURN", "YIELD")) or "JUMP" in op:
            self._end_statement(is_command=op == "POP_TOP")

    def _parse_link(self) -> tuple[Link, Use] | None:
        op, argument = self._peek()
        if op in ATTRIBUTE_LOADS:
            self._position += 1
            return Link(False, argument), Use.READ
        if op == "STORE_ATTR":
            return Link(False, argument), Use.STORED
        if op in COPIES and self._peek(1).op == "LOAD_ATTR":  # x.n += 1
            self._position += 2
            return Link(False, self._peek(-1).argument), Use.APPENDED

        is_constant = op == "LOAD_CONST" and isinstance(argument, int | str)
        if not is_constant and op not in VARIABLE_LOADS:
            return None
        link = Link(True, argument if is_constant else ANY_KEY)
        if self._peek(1).op == "STORE_SUBSCR":
            return link, Use.STORED
        copies = 0  # x[i] += 1
        while self._peek(1 + copies).op in COPIES:
            copies += 1
        if self._peek(1 + copies).op != "BINARY_SUBSCR":
            return None
        if not is_constant:
            self.accesses[Access(argument, op in GLOBAL_LOADS, (), Use.READ)] = None
        self._position += 2 + copies
        return link, Use.APPENDED if copies else Use.READ

    def _constant_argument(self) -> str | None:
        """The string that comes next, if the call's arguments end with it, or with a constant after it."""
        op, argument = self._peek()
        end = self._peek(2 if self._peek(1).op == "LOAD_CONST" else 1)
        return argument if op == "LOAD_CONST" and isinstance(argument, str) and end.op.startswith(CALLS) else None

    def _parse_path(self, variable: str | None, is_global: bool) -> None:
        before = self._code[self._position - 2]
        links: list[Link] = []
        use = Use.READ
        while use is Use.READ and (found := self._parse_link()):
            link, use = found
            links.append(link)
        names = {link.key for link in links if not link.is_item} | ({variable} if is_global else set())
        self.reflections += len(names & REFLECTION)
        if names & MUTATORS:
            self.stores.add(ANY_KEY)
        if "setattr" in names:
            self.stores.add(ANY_NAME)

        last = variable if not links else None if links[-1].is_item else links[-1].key
        constant = self._constant_argument()
        if constant and variable and before in (("LOAD_GLOBAL", "getattr"), ("LOAD_GLOBAL", "hasattr")):
            links.append(Link(False, constant))
            self.reflections -= 1
        elif links and use is Use.READ and (last in APPENDS or (constant and last == "get")):
            self._statement.append(Access(None, False, (links.pop(),), Use.READ))  # it may be a method of the user's
            if last == "get":
                links.append(Link(True, constant))
            else:
                use = Use.APPENDED

        access = Access(variable, is_global, tuple(links), use)
        if self._log and use is Use.READ:
            access = access._replace(use=self._log.use if access[:3] == self._log[:3] else Use.COUNTED)
        is_outside = is_global or links or variable in self._free_variables
        if last in LOGGERS and is_outside:
            self._log = access
        self._statement.append(access)

    def _end_statement(self, is_command: bool = False) -> None:
        for access in self._statement[is_command:]:
            if access.use is Use.READ:
                self.queries.update(link.key for link in access.links if not link.is_item)
        targets = [access[:3] for access in self._statement if access.use is Use.STORED]
        for position, access in enumerate(self._statement):
            # x.n = x.n + 1, but not x.n = advance(x.n), which may act on it.
            updates_itself = position == 0 and access.use is Use.READ and access[:3] in targets
            self.accesses[access._replace(use=Use.COUNTED) if updates_itself else access] = None
        self._statement, self._log = [], None


summarize = functools.lru_cache(maxsize=4096)(Summary)
