"""Making tensors and rearranging them. Eager tensors leave their views to PyTorch; torch.compile uses those here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..dtype import DType, dtypes
from ..tensor import Tensor
from .table import TABLE, Function, adjoint, default_float, dtype_of, filled, op, overloads_of, result_type, to_type

# Creation. Results are constants with no device; whoever keeps one gives it a storage.


def constant(value: float) -> Function:
    return lambda shape, *strides, dtype=None: filled(shape, value, dtype or default_float())


def constant_like(value: float) -> Function:
    return lambda x, dtype=None: filled(x.shape, value, dtype or x.dtype)


op("empty.memory_format", "empty_strided", "empty_permuted", "zeros", "_efficientzerotensor")(constant(0))
op("ones")(constant(1))
op("empty_like", "zeros_like", "zero")(constant_like(0))
op("ones_like")(constant_like(1))
op("full")(lambda shape, value, dtype=None: filled(shape, value, dtype or dtype_of(value)))
op("full_like", "fill")(lambda x, value, dtype=None: filled(x.shape, value, dtype or x.dtype))
op("scalar_tensor")(lambda value, dtype=None: to_type(value, dtype or default_float()))
op("eye", "eye.m")(lambda n, m=None, dtype=None: Tensor.eye(n, m, dtype or default_float()))
op("_to_copy")(lambda x, dtype=None: to_type(x, dtype or x.dtype))
# torch.compile passes a Python float that varies as a float64 tensor, and converts it with this.
TABLE[torch.ops.prims.convert_element_type.default] = Tensor.cast
op("copy")(lambda x, source, non_blocking=False: filled(x.shape, source, x.dtype))
op("clone", "alias", "detach", "detach_copy", "lift_fresh", "lift_fresh_copy")(lambda x: x)


@op("arange", "arange.start", "arange.start_step")
def arange(*numbers: float, dtype: DType | None = None) -> Tensor:
    own = result_type(*numbers)
    start, stop, step = (*numbers, 1)[:3] if len(numbers) > 1 else (0, *numbers, 1)
    return Tensor.arange(start, stop, step, dtypes.int64 if own is dtypes.int64 else dtypes.float64).cast(dtype or own)


# Views.


def whole_axes(x: Tensor, dim: int) -> tuple[slice, ...]:
    return (slice(None),) * (dim % x.ndim)


op("view", "_unsafe_view")(Tensor.reshape)
op("_reshape_alias")(lambda x, shape, strides: x.reshape(shape))
op("view.dtype")(Tensor.bitcast)
op("permute")(Tensor.permute)
op("unsqueeze")(Tensor.unsqueeze)
op("diagonal")(Tensor.diagonal)
op("expand")(lambda x, shape, implicit=False: x.expand(shape))
op("t")(lambda x: x.T if x.ndim == 2 else x)
op("transpose.int")(lambda x, first, second: x.transpose(first, second) if x.ndim else x)
op("unfold")(lambda x, dim, size, step: x.unfold(dim, size, step) if x.ndim else x.expand(size))
op("select.int")(lambda x, dim, index: x[(*whole_axes(x, dim), index)])
op("slice")(lambda x, dim=0, start=None, end=None, step=1: x[(*whole_axes(x, dim), slice(start, end, step))])
op("split", "split_with_sizes")(lambda x, sizes, dim=0: x.split(sizes, dim))
op("unbind.int")(lambda x, dim=0: [x[(*whole_axes(x, dim), i)] for i in range(x.shape[dim])])


@op("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(x: Tensor, dim: Any = None) -> Tensor:
    chosen = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    dropped = {axis % max(x.ndim, 1) for axis in chosen}
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in dropped])


# Copies.

op("flip")(lambda x, dims: x.flip(dims) if x.ndim else x)
op("repeat")(Tensor.repeat)
op("tril")(Tensor.tril)
op("triu")(Tensor.triu)
op("roll")(lambda x, shifts, dims=(): x.roll(shifts, dims or None) if x.ndim and x.numel() else x)
op("constant_pad_nd")(lambda x, widths, value=0: x.pad(widths, value=to_type(value, x.dtype)) if widths else x)
op("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(lambda x, widths: x.pad(widths, "reflect"))
op("replication_pad1d", "replication_pad2d", "replication_pad3d")(lambda x, widths: x.pad(widths, "replicate"))


@op("cat")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = result_type(*tensors)
    # An empty vector may stand among tensors of any rank.
    pieces = [to_type(x, dtype) for x in tensors if x.shape != (0,)]
    return Tensor.cat(*pieces, dim=dim) if pieces else filled((0,), 0, dtype)


def with_part(view: Function) -> Function:
    """A copy of a tensor with other values in the part that `view` selects."""

    def replace(x: Tensor, values: Tensor, *args: Any) -> Tensor:
        result = x.clone(x.device or values.device)
        view(result, *args).assign(to_type(values, x.dtype))
        return result

    return replace


def from_part(view: Function) -> Function:
    """The backward op of `view`: zeros, with the gradient in its part."""
    return lambda gradient, shape, *args: adjoint(lambda x: view(x, *args), gradient, zeros_like(gradient, shape))[0]


def zeros_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    return Tensor.zeros(shape, dtype=x.dtype, device=x.device)


for name, overload in {"slice": "Tensor", "select": "int", "diagonal": "default"}.items():
    viewer = TABLE[overloads_of(f"{name}.{overload}")[0]]
    op(f"{name}_scatter")(with_part(viewer))
    op(f"{name}_backward")(from_part(viewer))
op("unfold_backward")(from_part(TABLE[overloads_of("unfold")[0]]))
