"""PyTorch's symbolic sizes, which are SymPy expressions, as numbers and as Tinsmith's variables."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch._guards import CompileContext
from torch.fx import Node

from ...dtype import dtypes
from ...uop.ops import UOp, Variable
from .traced import Layout, has_strides, value_of

Symbols = dict[Any, Any]  # an integer or a variable for each
FIRST_CLASS, CLASS_RATIO = 1024, 16
MOST_IN_A_BATCH = 64
LARGEST = 1 << 30


def larger(a: Any, b: Any) -> Any:
    return a.maximum(b) if isinstance(a, UOp) else b.maximum(a) if isinstance(b, UOp) else max(a, b)


def power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int) or exponent < 0:
        raise NotImplementedError("a size has an exponent that is no natural number")
    return math.prod([base] * exponent)


OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Max": larger,
    "Min": lambda a, b: -larger(-a, -b),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
    **dict.fromkeys(("Pow", "PowByNatural"), power),
}
ON_FLOATS: dict[Any, Callable[..., Any]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg)},
    torch.sym_float: operator.pos,
    torch._sym_sqrt: UOp.sqrt,
}


def evaluate(size: Any, symbols: Symbols) -> Any:
    """Raises KeyError for a symbol or an operation that is not known."""
    if isinstance(size, int):
        return size
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    if expression.is_Integer or expression.is_Symbol:
        return int(expression) if expression.is_Integer else symbols[expression]
    return functools.reduce(OPERATIONS[type(expression).__name__], (evaluate(x, symbols) for x in expression.args))


def evaluate_all(sizes: Iterable[Any], symbols: Symbols) -> tuple[Any, ...]:
    return tuple(evaluate(size, symbols) for size in sizes)


def calculate(node: Node, args: Sequence[Any], symbols: Symbols) -> Any:
    """Arithmetic on sizes, of which some are variables. A comparison fails unless their bounds decide it."""
    value, op = value_of(node), node.target
    if isinstance(value, torch.SymInt):
        return evaluate(value, symbols)
    if op in (operator.lt, operator.le, operator.gt, operator.ge):
        return bool(op(*args))
    if not isinstance(value, torch.SymFloat):
        raise NotImplementedError(f"{op} needs plain numbers")
    return ON_FLOATS[op](*(each.cast(dtypes.float64) if isinstance(each, UOp) else each for each in args))


def layout_at(node: Node, symbols: Symbols) -> Layout:
    value = value_of(node)
    strides = evaluate_all(value.stride(), symbols)
    return Layout(evaluate_all(value.shape, symbols), strides, value.is_neg(), value.dtype)


def numbers_in(node: Node, layout: Any) -> Iterator[tuple[Any, Any]]:
    """Each traced integer of an input, with what it is now."""
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        yield from zip((*value.shape, *value.stride()), (*layout.shape, *layout.strides))
    elif isinstance(value, torch.SymInt):
        yield value, layout


def sources_of_sizes(nodes: Collection[Node]) -> set[Node]:
    """The graph's integer inputs that give those symbols which the shapes of `nodes` have only inside expressions."""
    shapes = (value_of(node).shape for node in nodes if isinstance(value_of(node), torch.Tensor))
    sizes = {size.node.expr for shape in shapes for size in shape if isinstance(size, torch.SymInt)}
    hidden = {symbol for size in sizes for symbol in size.free_symbols} - sizes
    inputs = next(iter(nodes)).graph.find_nodes(op="placeholder") if hidden else ()
    return {node for node in inputs if isinstance(value_of(node), torch.SymInt) and value_of(node).node.expr in hidden}


class History:
    """The first value of each symbol, and which have had another.

    PyTorch traces a function again when a guard fails, and names its symbols as before. So all its graphs share this.
    """

    of_frames: ClassVar[dict[int | None, History]] = {}

    def __init__(self) -> None:
        self.first: Symbols = {}
        self.changed: set[Any] = set()

    @classmethod
    def begin_graph(cls) -> None:
        if (graph := CompileContext.current_compile_id()) and not graph.frame_compile_id:
            cls.of_frames[graph.frame_id] = cls()

    @classmethod
    def current(cls) -> History:
        graph = CompileContext.current_compile_id()
        return cls.of_frames.get(graph.frame_id, cls()) if graph else cls()

    def add(self, symbols: Symbols) -> None:
        self.changed.update(each for each, number in symbols.items() if self.first.setdefault(each, number) != number)


class Sizes:
    """Follows the symbols in the inputs of a part from call to call. Those that have changed become variables."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.inputs, self.history = inputs, History.current()
        self.ranges: dict[Any, Any] = {}  # to which PyTorch's guards hold them

    def read(self, layouts: Sequence[Any]) -> Symbols:
        symbols = {}
        for node, layout in zip(self.inputs, layouts):
            for size, number in numbers_in(node, layout):
                if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol and symbol not in symbols:
                    symbols[symbol], self.ranges[symbol] = number, size.node.shape_env.var_to_range[symbol]
        self.history.add(symbols)
        return symbols

    def explain(self, symbols: Symbols, layouts: Sequence[Any]) -> bool:
        """Whether the inputs are as traced. An op that ran in PyTorch may have laid out its result in another way."""
        for node, layout in zip(self.inputs, layouts):
            if isinstance(layout, Layout):
                traced = layout_at(node, symbols)
                is_alike = traced._replace(strides=layout.strides) == layout
                if not (is_alike and has_strides(layout.shape, layout.strides, traced.strides)):
                    return False
            elif any(evaluate(size, symbols) != number for size, number in numbers_in(node, layout)):
                return False
        return True

    def classes(self, symbols: Symbols) -> Symbols:
        """The bounds of each symbol that is to be a variable, and the value of any other.

        PyTorch may guard that two symbols are equal and still keep both. So one that has had the values of another is
        given that symbol.
        """
        moving = [each for each, number in symbols.items() if each in self.history.changed and 2 <= number <= LARGEST]
        shapes = (value_of(node).shape for node in self.inputs if isinstance(value_of(node), torch.Tensor))
        axes = (
            [isinstance(x, torch.SymInt) and x.node.expr in moving and x.node.expr for x in each] for each in shapes
        )
        batches = {each[0] for each in axes if any(each[1:])}
        classes = dict(symbols)
        leaders: dict[tuple[int, int], Any] = {}
        for symbol in moving:
            number, known = symbols[symbol], self.ranges[symbol]
            bound = MOST_IN_A_BATCH if symbol in batches and number <= MOST_IN_A_BATCH else FIRST_CLASS
            while bound < number:
                bound *= CLASS_RATIO
            classes[symbol] = int(max(2, min(known.lower, number))), int(min(bound, max(known.upper, number)))
            if (leader := leaders.setdefault((self.history.first[symbol], number), symbol)) != symbol:
                classes[symbol] = leader
        return classes


def variables_for(classes: Iterable[tuple[Any, Any]]) -> Symbols:
    symbols: Symbols = {}
    for symbol, each in classes:
        is_bounds = isinstance(each, tuple)
        symbols[symbol] = Variable(str(symbol), *each) if is_bounds else evaluate(each, symbols)
    return symbols
