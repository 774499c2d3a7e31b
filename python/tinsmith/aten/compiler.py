"""The torch.compile backend "tinsmith".

AOTAutograd gives a forward and a backward graph of functional ATen ops. Each is run through the table under a JIT, on
the memory of PyTorch's own tensors, and its results go back by DLPack. Every new set of sizes is captured once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from .. import _core
from ..engine.jit import TinyJit
from ..tensor import Tensor
from .attention import fuse_attention
from .draws import DRAWING, Draws, new_key
from .fallback import CPU_FALLBACK, fallback_counts
from .storage import Window, dense_strides, stride_order, view_of
from .table import PLACEMENT, TABLE, check, decompositions, from_torch_dtype, uncovered

aten = torch.ops.aten

# The ops of a graph that make no tensor.
QUESTIONS: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: Tensor.size,
    aten.sym_numel.default: Tensor.numel,
    aten._assert_scalar.default: check,
    aten._assert_tensor_metadata.default: lambda *args, **kwargs: None,  # tracing has checked it
    aten.sym_constrain_range_for_size.default: lambda *args, **kwargs: None,
}
# These need a value, so a graph that has one cannot be replayed.
READS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: Tensor.item,
    aten._assert_async.msg: lambda condition, message: check(condition.item(), message),
}
# These count in a storage, so they need to know how their first argument lies in it.
STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default)


def device_name(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f'the backend "tinsmith" takes CPU and CUDA tensors, but got one on {device}')
    return f"CUDA:{device.index or 0}" if device.type == "cuda" else "CPU"


def borrow(tensor: torch.Tensor) -> Tensor:
    """A tensor over the same memory."""
    dtype, device = from_torch_dtype(tensor.dtype), device_name(tensor.device)
    if tensor.numel() == 0:
        return Tensor.empty(tuple(tensor.shape), dtype=dtype, device=device)
    if tensor.is_contiguous():
        return _core.from_memory(tensor.data_ptr(), tensor.shape, dtype, device, False, tensor)
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    elements = _core.from_memory(tensor.data_ptr(), count, dtype, device, False, tensor)
    return view_of(elements, Window(tuple(tensor.shape), tensor.stride(), 0))


def lend(tensor: Tensor) -> torch.Tensor:
    return torch.from_dlpack(tensor.__dlpack__(max_version=(1, 1)))


def as_traced(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Symbolic sizes at the values that they had while tracing; one that depends on data counts as 2."""
    return tuple(size if isinstance(size, int) else 2 if size.node.hint is None else size.node.hint for size in sizes)


def traced_order(node: Node) -> tuple[int, ...] | None:
    """The order in memory of the axes that PyTorch would give the value of `node`. None is row-major."""
    order = stride_order(as_traced(node.meta["val"].stride()))
    return None if order == tuple(range(len(order))) else order


def is_dense(node: Node) -> bool:
    shape, strides = as_traced(node.meta["val"].shape), as_traced(node.meta["val"].stride())
    expected = dense_strides(shape, traced_order(node))
    return all(size == 1 or stride == dense for size, stride, dense in zip(shape, strides, expected))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def laid_out(values: Tensor, node: Node) -> Tensor:
    """`values` in a storage of their own, with the device and strides that PyTorch expects of `node`."""
    order, device = traced_order(node), device_name(node.meta["val"].device)
    if order is None:
        return values.clone(device)
    return values.permute(order).clone(device).permute(tuple(map(order.index, range(len(order)))))


class GraphJit(TinyJit):
    """The numbers that a graph returns are sizes, which follow from the key."""

    constant_results = (type(None), int, float)


class CompiledGraph:
    """One graph, as a function of a list of PyTorch's tensors and numbers."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        self._boxed_call = True  # AOTAutograd then passes one list, which may be emptied
        self.nodes = list(module.graph.nodes)
        self.constants = {
            node: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")
        }
        # What a result is a view of needs PyTorch's layout, as the caller may rely on its strides.
        self.stored = {base_of(node) for node in self.nodes[-1].all_input_nodes}
        self.stored |= {base_of(node.args[0]) for node in self.nodes if node.target in STRIDED}

        ops = [node.target for node in self.nodes if isinstance(node.target, torch._ops.OperatorBase)]
        missing = [op for op in ops if op not in TABLE and op not in (*QUESTIONS, *READS, *STRIDED)]
        if missing and not CPU_FALLBACK:
            raise uncovered(missing[0])
        self.draws = any(TABLE.get(op) in DRAWING for op in ops)
        values = [node.meta.get("val") for node in self.nodes]
        self.gpus = {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
        reads_values = missing or READS.keys() & ops or any(map(has_unknown_size, values))
        self.run: Callable[..., Any] = self.interpret if reads_values else GraphJit(self.interpret)

    def __call__(self, args: list[Any]) -> list[Any]:
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()
        inputs = [borrow(arg) if isinstance(arg, torch.Tensor) else arg for arg in (*args, *self.constants.values())]
        args.clear()
        key = new_key(device_name(next(iter(self.gpus), torch.device("cpu")))) if self.draws else None
        return [lend(result) if isinstance(result, Tensor) else result for result in self.run(key, *inputs)]

    def interpret(self, key: Tensor | None, *inputs: Any) -> list[Any]:
        given = [node for node in self.nodes if node.op == "placeholder"] + list(self.constants)
        values: dict[Node, Any] = dict(zip(given, inputs))
        draws = None if key is None else Draws(key)
        for node in self.nodes:
            if node.op != "call_function":
                continue
            result = self.evaluate(node, values, draws)
            if node in self.stored and isinstance(result, Tensor):
                result = laid_out(result, node)
            values[node] = result
        results = list(torch.fx.map_arg(self.nodes[-1].args[0], values.__getitem__))
        _core.realize([result for result in results if isinstance(result, Tensor)])
        return results

    def evaluate(self, node: Node, values: dict[Node, Any], draws: Draws | None) -> Any:
        op = node.target
        if op is aten.as_strided.default:
            return self.as_strided(node, values)
        if op is aten.as_strided_scatter.default:
            return self.as_strided_scatter(node, values)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if not isinstance(op, torch._ops.OperatorBase):
            return op(*args, **kwargs)  # getitem, or arithmetic on sizes
        if answer := QUESTIONS.get(op) or READS.get(op):
            return answer(*args, **kwargs)
        if op not in TABLE:
            fallback_counts[str(op)] += 1
            args, kwargs = tree_map_only(Tensor, lambda x: lend(x.clone(x.device or "CPU")), (args, kwargs))
            return tree_map_only(torch.Tensor, borrow, op(*args, **kwargs))

        convert = functools.partial(to_table_argument, result_device(node))
        args = torch.fx.node.map_aggregate(args, convert)
        options = {name: convert(value) for name, value in kwargs.items() if name not in (*PLACEMENT, "generator")}
        function = TABLE[op]
        return function(draws, *args, **options) if function in DRAWING else function(*args, **options)

    def as_strided(self, node: Node, values: dict[Node, Any]) -> Tensor:
        base = base_of(node.args[0])
        return strided_part(values[base], node.args[0], *torch.fx.map_arg(node.args[1:], values.__getitem__))

    def as_strided_scatter(self, node: Node, values: dict[Node, Any]) -> Tensor:
        """A copy with other values in a part. Writes to inputs that overlap one another arrive as this."""
        x = node.args[0]
        if is_view(x):
            raise NotImplementedError("Tinsmith covers as_strided_scatter only into a whole tensor")
        new_values, *window = torch.fx.map_arg(node.args[1:], values.__getitem__)
        result = laid_out(values[x], x)
        strided_part(result, x, *window).assign(new_values)
        return result


def strided_part(whole: Tensor, x: Node, shape: Any, strides: Any, offset: int | None = None) -> Tensor:
    """`x.as_strided(...)`, given the values of the base of `x`, in whose storage the strides count."""
    base = base_of(x)
    start = (x.meta["val"].storage_offset() if offset is None else offset) - base.meta["val"].storage_offset()
    if not (is_dense(base) and is_concrete_int(start) and int(start) >= 0):
        raise NotImplementedError("Tinsmith covers as_strided only within a dense tensor, and at a known offset")
    order = traced_order(base)
    return view_of(whole if order is None else whole.permute(order), Window(tuple(shape), tuple(strides), int(start)))


def has_unknown_size(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(free_unbacked_symbols(value))


def result_device(node: Node) -> str | None:
    value = node.meta.get("val")
    results = value if isinstance(value, list | tuple) else [value]
    return next((device_name(each.device) for each in results if isinstance(each, torch.Tensor)), None)


def to_table_argument(device: str | None, value: Any) -> Any:
    if isinstance(value, Tensor) and device and value.device:
        return _core.Handle.to(value, device)  # PyTorch lets a CPU scalar or index meet a CUDA tensor
    return from_torch_dtype(value) if isinstance(value, torch.dtype) else value


def backend(module: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """What `torch.compile(backend="tinsmith")` finds."""
    fuse_attention(module)
    with sdpa_kernel(SDPBackend.MATH):
        return aot_autograd(fw_compiler=CompiledGraph, decompositions=functional_decompositions())(
            module, example_inputs
        )


@functools.cache
def functional_decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's formulas for what the table lacks, but for the ops that tracing handles itself."""
    return {
        op: formula
        for op, formula in decompositions().items()
        if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable and not (op.is_view or op in STRIDED)
    }
