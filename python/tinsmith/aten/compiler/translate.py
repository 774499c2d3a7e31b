"""The nodes of an ATen graph as lazy tensors."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._pytree import tree_leaves

from ... import _core
from ...dtype import dtypes
from ...tensor import Tensor
from ...uop.ops import UOp
from ..draws import DRAWING, Draws
from ..storage import Window, dense_strides, stride_order, view_of
from ..table import PLACEMENT, TABLE, check, from_torch_dtype, to_type
from .control import is_body, loop_of
from .sizes import Symbols, calculate, evaluate, evaluate_all
from .traced import (
    SYMBOLIC,
    Layout,
    aten,
    base_of,
    has_strides,
    is_dense,
    is_static,
    is_tensor,
    is_view,
    traced_order,
    value_of,
)

# The ops of a graph that make no tensor.
QUESTIONS: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: Tensor.size,
    aten.sym_numel.default: Tensor.numel,
    aten._assert_scalar.default: check,
    aten._assert_tensor_metadata.default: lambda *args, **kwargs: None,  # tracing has checked it
    aten.sym_constrain_range_for_size.default: lambda *args, **kwargs: None,
}
# These count in a storage, so they need to know how their first argument lies in it.
STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default)
ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg)


class Refusal(Exception):
    """Tinsmith does not take these nodes with the arguments that they have."""

    def __init__(self, nodes: Collection[Node]) -> None:
        super().__init__(f"Tinsmith cannot compile {', '.join(sorted({str(node.target) for node in nodes}))}")
        self.nodes = nodes


def draw_with_key(op: Any, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """In a graph, a random op that gives the same numbers whenever it has the same key."""
    raise NotImplementedError(f"Tinsmith cannot repeat the random numbers of {op} in a checkpoint")


def is_draw(node: Node) -> bool:
    return TABLE.get(node.target) in DRAWING


def is_arithmetic(node: Node) -> bool:
    """Whether `node` works on sizes, and not on the elements of tensors."""
    is_number = isinstance(value_of(node), SYMBOLIC | int | float)
    return node.target in QUESTIONS or (is_number and not isinstance(node.target, torch._ops.OperatorBase))


class Translation:
    """The values of nodes on one device, in terms of placeholders for the memory of their inputs.

    With `symbols`, sizes are what PyTorch's expressions make of those, and the variables among them are parameters.
    """

    def __init__(self, device: str, symbols: Symbols | None = None) -> None:
        self.device, self.symbols = device, symbols or {}
        self.values: dict[Node, Any] = {}
        self.variables = {each: symbol for symbol, each in self.symbols.items() if isinstance(each, UOp)}
        self.parameters: list[Any] = list(self.variables)
        self.input_slots: dict[Node | None, int] = {}  # None has that of the key
        self.targets: dict[Node, tuple[Tensor, bool]] = {}  # the view that writes an input, and whether it is negated
        self.writes: dict[Node, Tensor] = {}
        self.assertions: list[Tensor] = []
        self.draws: Draws | None = None
        self.slots: dict[tuple[bool, Node], int] = {}  # of each result, by whether it is the backward pass's
        self.sizes: set[Any] = set()  # the expressions for those of all values
        self.numbers: list[int] = []  # for the variables
        self.general: Translation | None = None  # what this is one size of
        self.executable: Any = None
        self.constants: Any = None
        self.passes: dict[bool, Any] = {}  # the first that were made for its sizes, which share this

    def at(self, symbols: Symbols) -> Translation | None:
        """A compiled translation at these values of its variables. None if an axis has no elements, or just one."""
        if any(evaluate(size, symbols) < 2 for size in self.sizes):
            return None
        sized = copy.copy(self)
        sized.general, sized.symbols = self, symbols
        sized.numbers = [symbols[symbol] for symbol in self.variables.values()]
        sized.executable = _core.executable_at(self.executable, sized.numbers)
        return sized

    @property
    def n_slots(self) -> int:
        return len(self.parameters) + len(self.slots)

    def add_parameter(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        self.parameters.append(_core.param(len(self.parameters), shape, dtype, self.device))
        return self.parameters[-1]

    def add_input(self, node: Node, layout: Layout) -> None:
        """An op that ran in PyTorch may have given another dtype than it did while tracing."""
        shape, strides, dtype = tuple(layout.shape), layout.strides, from_torch_dtype(layout.dtype)
        order = traced_order(node) if self.symbols else stride_order(strides)
        self.input_slots[node] = len(self.parameters)
        if 0 in shape or has_strides(shape, strides, dense_strides(shape)):
            view = self.add_parameter(shape, dtype)
        elif has_strides(shape, strides, dense_strides(shape, order)):
            view = from_order(self.add_parameter(tuple(shape[axis] for axis in order), dtype), order)
        else:
            count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
            elements, window = self.add_parameter((count,), dtype), Window(shape, strides, 0)
            is_symbolic = isinstance(count, UOp)
            view = _core.as_strided(elements, *window) if is_symbolic else view_of(elements, window)
        self.targets[node] = view, layout.negated
        self.values[node] = to_type(-view if layout.negated else view, from_torch_dtype(value_of(node).dtype))
        self.check_shape(node)

    def add_key(self) -> None:
        self.input_slots[None] = len(self.parameters)
        self.draws = Draws(self.add_parameter((), dtypes.uint64))

    def add(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            try:
                self.values[node] = self.evaluate(node)
                self.check_shape(node)
            except Exception as error:  # if the arguments are wrong, PyTorch will say so in its own words
                raise Refusal({node}) from error

    def check_shape(self, node: Node) -> None:
        if not (self.symbols and is_tensor(node) and isinstance(self.values[node], Tensor)):
            return
        shape = self.shape(node)
        if self.values[node].shape != shape:
            raise NotImplementedError("a shape is not known to be the traced one")
        self.sizes.update(x.node.expr for x, size in zip(value_of(node).shape, shape) if isinstance(size, UOp))

    def shape(self, node: Node) -> tuple[Any, ...]:
        """That of a tensor that has no value yet is the shape of one that was traced with the same sizes."""
        if self.symbols:
            return evaluate_all(value_of(node).shape, self.symbols)
        if node in self.values:
            return self.values[node].shape
        if is_static(node):
            return tuple(value_of(node).shape)
        sizes = str(value_of(node).shape)
        for other, value in reversed(self.values.items()):
            if isinstance(value, Tensor) and is_tensor(other) and str(value_of(other).shape) == sizes:
                return value.shape
        raise Refusal({node})

    def compile(self, forward: Sequence[Node], backward: Sequence[Node], rounded: Sequence[Node]) -> None:
        """Makes the executable with these results. The products and convolutions of `rounded` may use TF32."""
        results = [(False, node) for node in forward] + [(True, node) for node in backward]
        self.slots = {result: slot for slot, result in enumerate(results, len(self.parameters))}
        # Of a convolution's gradients, the third is the bias's.
        values = (self.values[node] for node in rounded)
        sums = [x for each in values for x in (each[:2] if isinstance(each, tuple) else [each]) if x is not None]
        try:
            stored = [self.stored(node) for _, node in results]
            self.attach_assertions(stored, len(forward))
            self.write_inputs()
            self.executable = _core.executable(self.device, self.parameters, stored, len(backward), sums)
        except (NotImplementedError, ValueError) as error:  # such as a kernel of too many loops
            raise Refusal(self.values) from error

    def stored(self, node: Node) -> Tensor:
        """The value of `node` as PyTorch has it in memory. Later writes to inputs leave it alone."""
        return self.typed(node).permute(traced_order(node)).clone()

    def attach_assertions(self, stored: list[Tensor], n_forward: int) -> None:
        """An assertion is computed only if a result depends on it, so the smallest of the forward pass is made to."""
        carriers = sorted((x.max_numel(), i) for i, x in enumerate(stored[:n_forward]) if x.max_numel())
        if self.assertions and not carriers:
            raise Refusal({node for node in self.values if node.target in ASSERTIONS})
        for holds in self.assertions:
            i = carriers[0][1]
            stored[i] = _core.require(stored[i], holds, holds, "an assertion failed").clone()

    def write_inputs(self) -> None:
        """Carries out the graph's writes. These come last, as each op reads the inputs as they were."""
        for node, values in self.writes.items():
            target, is_negated = self.targets[node]
            target.assign(to_type(-values if is_negated else values, target.dtype))

    def resolve(self, arguments: Any) -> Any:
        return torch.fx.map_arg(arguments, self.value)

    def value(self, node: Node) -> Any:
        if self.numbers and isinstance(self.values.get(node), UOp):
            return evaluate(value_of(node), self.symbols)
        return functools.partial(self.run_body, value_of(node)) if is_body(node) else self.values[node]

    def run_body(self, body: GraphModule, *args: Any) -> list[Any]:
        """The results of a graph inside this one."""
        inner = Translation(self.device, self.symbols)
        inner.sizes = self.sizes
        inner.values.update(zip(body.graph.find_nodes(op="placeholder"), args, strict=True))
        inner.add([node for node in body.graph.nodes if node.op in ("call_function", "get_attr") and not is_body(node)])
        return [inner.typed(x) if isinstance(x, Node) else x for x in tree_leaves(body.graph.output_node().args)]

    def typed(self, node: Node) -> Any:
        """The value of `node`, in the dtype that it was traced with."""
        value = self.values[node]
        return to_type(value, from_torch_dtype(value_of(node).dtype)) if is_tensor(node) else value

    def evaluate(self, node: Node) -> Any:
        op = node.target
        if node.op == "get_attr":
            return constant(value_of(node))
        args, kwargs = self.resolve((node.args, node.kwargs))
        if is_arithmetic(node) and any(isinstance(each, UOp) for each in args):
            return calculate(node, args, self.symbols)
        if op is operator.getitem or is_arithmetic(node):
            return QUESTIONS.get(op, op)(*args, **kwargs)
        if loop := loop_of(node):
            return loop(*args)
        if op is aten.copy_.default:
            self.writes[node.args[0]] = written = args[1].expand(args[0].shape).clone()
            return to_type(written, args[0].dtype)
        if op is aten.as_strided.default:
            base = base_of(node)
            return strided_part(self.stored(base), node.args[0], *args[1:], **kwargs)
        if op is aten.as_strided_scatter.default:
            return self.as_strided_scatter(node.args[0], *args[1:], **kwargs)
        if op in ASSERTIONS:
            self.assertions.append(TABLE[op](*args, **kwargs))
            return None
        if op is draw_with_key:
            return self.call(args[0], args[2:], kwargs, Draws(args[1].bitcast(dtypes.uint64)))
        return self.call(op, args, kwargs, self.draws)

    def call(self, op: Any, args: Any, kwargs: dict[str, Any], draws: Draws | None) -> Any:
        args = torch.fx.node.map_aggregate(args, to_table_argument)
        ignored = (*PLACEMENT, "generator")
        options = {name: to_table_argument(value) for name, value in kwargs.items() if name not in ignored}
        function = TABLE[op]
        return function(draws, *args, **options) if function in DRAWING else function(*args, **options)

    def as_strided_scatter(self, x: Node, new_values: Tensor, *window: Any, **named: Any) -> Tensor:
        """A copy with other values in a part. Writes to inputs that overlap one another arrive as this."""
        if is_view(x):
            raise NotImplementedError("as_strided_scatter is covered only into a whole tensor")
        result = self.stored(x).clone(self.device)
        strided_part(result, x, *window, **named).assign(new_values)
        return from_order(result, traced_order(x))


def constant(tensor: torch.Tensor) -> Tensor:
    if tensor.ndim == 0:
        return to_type(tensor.item(), from_torch_dtype(tensor.dtype))
    return Tensor.from_dlpack(tensor.detach().resolve_conj().resolve_neg().contiguous())


def from_order(stored: Tensor, order: tuple[int, ...]) -> Tensor:
    """Undoes `permute(order)`."""
    return stored.permute(tuple(map(order.index, range(len(order)))))


def strided_part(stored: Tensor, x: Node, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    """`x.as_strided(...)`, given the base of `x` as it is stored."""
    base = base_of(x)
    if base.op == "placeholder" and storage_offset is not None:
        raise NotImplementedError("an input may start anywhere in its storage, from whose start an offset counts")
    start = value_of(x).storage_offset() if storage_offset is None else storage_offset
    start -= value_of(base).storage_offset()
    if not (
        is_dense(base) and value_of(base).dtype is value_of(x).dtype and is_concrete_int(start) and int(start) >= 0
    ):
        raise NotImplementedError("as_strided is covered only within a dense tensor, and at a known offset")
    return view_of(stored, Window(tuple(size), tuple(stride), int(start)))


def to_table_argument(value: Any) -> Any:
    return from_torch_dtype(value) if isinstance(value, torch.dtype) else value
