"""What a node of an ATen graph says of its value: tracing leaves a fake tensor, or a symbolic number, in its `meta`."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..storage import Shape, dense_strides, stride_order
from ..table import FROM_TORCH

aten = torch.ops.aten
SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


class Layout(NamedTuple):
    """How a tensor lies in memory. PyTorch may keep one `negated`, and flip the sign when it reads it."""

    shape: Shape
    strides: Shape
    negated: bool
    dtype: torch.dtype


def layout_of(value: Any) -> Any:
    """What a kernel depends on: the layout of a tensor, or the value of a number."""
    if not isinstance(value, torch.Tensor):
        return value
    return Layout(value.shape, value.stride(), value.is_neg(), value.dtype)


def value_of(node: Node) -> Any:
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether kernels can use the memory of this tensor."""
    is_strided = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_conj()
    return is_strided and tensor.dtype in FROM_TORCH and tensor.device.type in ("cpu", "cuda")


def device_name(device: torch.device) -> str:
    return f"CUDA:{device.index or 0}" if device.type == "cuda" else "CPU"


def hint_of(number: Any) -> Any:
    """A symbolic number at the value that it had while tracing; one that depends on data counts as 2."""
    if not isinstance(number, SYMBOLIC):
        return number
    return 2 if number.node.hint is None else number.node.hint


def as_traced(sizes: Sequence[Any]) -> Shape:
    return tuple(map(hint_of, sizes))


def traced_layout(node: Node) -> Any:
    """`layout_of` the value that `node` had while tracing."""
    value = value_of(node)
    if not isinstance(value, torch.Tensor):
        return hint_of(value)
    return Layout(as_traced(value.shape), as_traced(value.stride()), value.is_neg(), value.dtype)


def is_static(node: Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and all(isinstance(each, int) for each in (*value.shape, *value.stride()))


def traced_order(node: Node) -> Shape:
    """The axes of the value of `node`, from the outermost in memory to the innermost."""
    return stride_order(as_traced(value_of(node).stride()))


def has_strides(shape: Sequence[int], strides: Sequence[int], expected: Sequence[int]) -> bool:
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, expected))


def is_dense(node: Node) -> bool:
    shape, strides, *_ = traced_layout(node)
    return has_strides(shape, strides, dense_strides(shape, traced_order(node)))


def is_view(node: Node) -> bool:
    """Whether `node` shares the memory of its first argument, as the result of a write to an input does too."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is aten.copy_.default or getattr(node.target, "is_view", False)


def base_of(node: Node, ends: Collection[Node] = ()) -> Node:
    """What `node` is a view of, going no further back than one of `ends`."""
    while is_view(node) and node not in ends:
        node = node.args[0]
    return node


def covers(view: Node, base: Node) -> bool:
    """Whether `view` shows each element of `base` once."""
    return is_dense(view) and statically_known_true(value_of(view).numel() == value_of(base).numel())
