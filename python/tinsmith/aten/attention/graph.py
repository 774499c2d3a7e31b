"""What the nodes of Dynamo's graphs do.

Those nodes call anything that a program can: methods, operators, functions with any arguments. To learn whether one is
pointwise, and to put it in a score, it is run on fake tensors while its ATen ops are recorded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..table import FROM_TORCH, TABLE
from .score import Score, Value

aten = torch.ops.aten

MAX_CHAIN = 16
RESHAPES = ("view", "reshape", "flatten", "unflatten")
# Each of these is a few elementwise primitives.
POINTWISE = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "neg",
    "abs",
    "reciprocal",
    "sqrt",
    "rsqrt",
    "pow",
    "exp",
    "exp2",
    "log",
}
POINTWISE |= {
    "tanh",
    "sigmoid",
    "relu",
    "clamp",
    "clamp_min",
    "clamp_max",
    "maximum",
    "minimum",
    "where",
    "masked_fill",
}
POINTWISE |= {"lt", "le", "gt", "ge", "eq", "ne", "floor_divide", "remainder"}
POINTWISE |= {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "xor", "not")}
CONSTANTS = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.new_full.default: 2}  # where the number is
FILLS = {aten.new_ones.default: 1, aten.ones.default: 1, aten.new_zeros.default: 0, aten.zeros.default: 0}
COPIES = (aten._to_copy.default, aten.clone.default, aten.alias.default)
IN_PLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """Whether it is an ordinary tensor: no subclass, and under no transform."""
    return (
        type(example(node)) is FakeTensor
        and example(node).dtype in FROM_TORCH
        and example(node).layout is torch.strided
    )


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b))


def is_operand(node: Any) -> bool:
    return is_tensor(node) and not free_unbacked_symbols(example(node))


def needed_by(node: Node) -> set[Node]:
    found, waiting = {node}, [node]
    while waiting:
        fresh = set(waiting.pop().all_input_nodes) - found
        found |= fresh
        waiting += fresh
    return found


def function_of(node: Node) -> Any:
    return getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target


def name_of(node: Any) -> str:
    """The name of the method, or of the function of PyTorch's or Python's, that a node calls."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    if node.target is getattr:
        return "getattr"
    module = getattr(node.target, "__module__", None) or "torch"
    is_known = module.split(".")[0] in ("torch", "_operator") and not module.startswith(("torch._ops", "torch.ops"))
    return getattr(node.target, "__name__", "") if is_known else ""


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def is_in_place(node: Node) -> bool:
    name = name_of(node)
    return (
        name in IN_PLACE_OPERATORS
        or name.removeprefix("__").removesuffix("__") in IN_PLACE_OPERATORS
        or (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_"))
    )


def may_write(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    if str(getattr(node.target, "__module__", "")).startswith(__name__.rpartition(".")[0]):
        return False  # an attention that is fused already
    is_unknown = node.op in ("call_function", "call_module") and not name_of(node)
    asks = "out" in node.kwargs or node.kwargs.get("inplace") or (len(node.args) > 1 and node.args[-1] is True)
    return is_unknown or is_in_place(node) or bool(asks)


def can_wait(operands: Iterable[Any], moved: Sequence[Node], end: Node) -> bool:
    """Whether the nodes `moved` may read their operands as late as `end`: nothing on the way writes to those."""
    storages = {example(x).untyped_storage()._cdata for x in operands if is_tensor(x)}
    node, skipped = min(moved, default=end), set(moved)
    while node is not end:
        reads = (x for x in node.all_input_nodes if is_tensor(x))
        if (
            node not in skipped
            and may_write(node)
            and any(example(x).untyped_storage()._cdata in storages for x in reads)
        ):
            return False
        node = node.next
    return True


def readers(node: Node) -> list[Node]:
    """The users that need more of it than its shape and dtype."""

    def reads(user: Node) -> bool:
        if name_of(user) in ("type_as", "to"):
            return user.args[0] is node
        return name_of(user) not in ("size", "dim", "numel")

    return list(filter(reads, node.users))


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


@dataclass
class Recording:
    """The ATen ops of a pointwise node. Its own values count through `inputs`, and then through `steps`."""

    inputs: list[Node]
    steps: list[tuple[str, torch.dtype, Any, dict[str, Any]]]
    result: Value

    @property
    def operands(self) -> list[Node]:
        """The inputs whose values matter, and not just their dtype."""
        used = {x.step for x in tree_leaves((self.steps, self.result)) if isinstance(x, Value)}
        return [node for i, node in enumerate(self.inputs) if i in used]

    def add_to(self, score: Score, value_of: Callable[[Node], Value]) -> Value:
        values: list[Any] = [value_of(node) if node in self.operands else None for node in self.inputs]
        for name, dtype, *arguments in self.steps:
            args, kwargs = tree_map_only(Value, lambda x: values[x.step], arguments)
            values.append(score.add(name, dtype, *args, **kwargs))
        return values[self.result.step]


class NotPointwise(Exception):
    pass


class Recorder(TorchDispatchMode):
    def __init__(self, samples: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = list(samples)
        self.steps: list[Any] = []

    def value_of(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            if not isinstance(x, int | float | str | None):
                raise NotPointwise
            return x
        places = [i for i, known in enumerate(self.tensors) if known is x]
        if not places:
            raise NotPointwise
        return Value(places[-1], x.dtype)

    def step_of(self, op: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> tuple[str, Any, Any]:
        if op in COPIES and result.device == args[0].device:
            return "cast", args[:1], {}
        if (op in CONSTANTS or op in FILLS) and result.ndim == 0:
            return "number", [FILLS[op] if op in FILLS else args[CONSTANTS[op]]], {}
        name = op.overloadpacket.__name__.removesuffix("_")
        functional = getattr(getattr(aten, name), op._overloadname, None) if name in POINTWISE else None
        # Integers are checked for a divisor of zero or a negative power, which an expression cannot do.
        is_checked = name in ("div", "floor_divide", "remainder", "pow") and not result.is_floating_point()
        if functional not in TABLE or (is_checked and not (isinstance(args[1], int) and args[1] > 0)):
            raise NotPointwise
        return f"{name}.{op._overloadname}", args, kwargs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "prim":
            return result
        if op.namespace != "aten" or not isinstance(result, torch.Tensor) or result.dtype not in FROM_TORCH:
            raise NotPointwise
        name, args, kwargs = self.step_of(op, args, kwargs or {}, result)
        self.steps.append(
            (name, result.dtype, list(map(self.value_of, args)), {k: self.value_of(x) for k, x in kwargs.items()})
        )
        self.tensors.append(result)
        return result


def dtype_of(node: Node) -> torch.dtype:
    value = example(node)
    return (
        value.dtype if is_tensor(node) else torch.float32 if isinstance(value, float | torch.SymFloat) else torch.int64
    )


def record(node: Node, dtypes: Sequence[torch.dtype] | None = None) -> Recording | None:
    """None unless the node is pointwise. With `dtypes`, for inputs of those in place of their own."""
    inputs, like = node.all_input_nodes, example(node)
    numbers = (int, float, torch.SymInt, torch.SymFloat)
    if (
        not name_of(node)
        or not is_tensor(node)
        or not all(is_tensor(x) or isinstance(example(x), numbers) for x in inputs)
    ):
        return None
    if "out" in node.kwargs or node.target in (operator.getitem, getattr):
        return None
    try:
        with like.fake_mode, torch.no_grad(), torch._C._DisableAutocast():
            samples = {
                x: torch.empty_like(example(x), dtype=dtype) if is_tensor(x) else like.new_empty((), dtype=dtype)
                for x, dtype in zip(inputs, dtypes or map(dtype_of, inputs))
            }
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), samples.__getitem__)
            with Recorder(list(samples.values())) as recorder:
                result = recorder.value_of(function_of(node)(*args, **kwargs))
    except (NotPointwise, TypeError, RuntimeError):  # the last two, if a tensor cannot stand for a number
        return None
    if dtypes or result.dtype == like.dtype:
        return Recording(inputs, recorder.steps, result)
    # Autocast has widened the inputs.
    wide = record(node, [like.dtype if dtype_of(x).is_floating_point else dtype_of(x) for x in inputs])
    if not wide or wide.result.dtype != like.dtype:
        return None
    casts: list[Any] = [
        ("cast", like.dtype if dtype_of(x).is_floating_point else dtype_of(x), [Value(i, dtype_of(x))], {})
        for i, x in enumerate(inputs)
    ]
    later = tree_map_only(Value, lambda x: Value(x.step + len(inputs), x.dtype), (wide.steps, wide.result))
    return Recording(inputs, [*casts, *later[0]], later[1])


def keeps_gradients(node: Node) -> bool:
    """False for a node that ran with gradients turned off. A view that is made so still says that it requires one."""
    result = example(node)
    is_cut_off = result._is_view() and _get_creation_meta(result) == CreationMeta.NO_GRAD_MODE
    passes = any(is_tensor(x) and example(x).requires_grad for x in node.all_input_nodes)
    return (result.requires_grad and not is_cut_off) or not passes or not result.is_floating_point()
