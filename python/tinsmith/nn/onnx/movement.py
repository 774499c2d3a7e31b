"""Shapes, slices, gathers and scatters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...tensor import Tensor
from .registry import OPERATORS, choose, operator
from .values import Ints, Value, sizes_array, to_tensor


def equals(size: Any, number: int) -> bool:
    """False for a symbolic size."""
    return isinstance(size, int) and size == number


@operator
def Identity(x: Value) -> Value:
    return x


@operator
def Shape(x: Value, start: int = 0, end: int | None = None) -> np.ndarray:
    return sizes_array(x.shape[start:end])


@operator
def Size(x: Value) -> np.ndarray:
    return sizes_array([math.prod(x.shape)]).reshape(())


@operator
def Reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[i] if equals(size, 0) and not allowzero else size for i, size in enumerate(shape)])


@operator
def Flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator
def Squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if not axes:
        return x.squeeze()
    dropped = {axis % x.ndim for axis in axes}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator
def Unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator
def Transpose(x: Tensor, perm: Ints | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.ndim))) if perm is None else perm)


@operator
def Expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand([-1] * (x.ndim - len(shape)) + [-1 if equals(size, 1) else size for size in shape])


@operator
def Tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@operator
def Concat(*tensors: Tensor, axis: int) -> Tensor:
    return Tensor.cat(*tensors, dim=axis)


def even_parts(length: int, count: int) -> Ints:
    size = -(-length // count)
    return [max(min(size, length - i * size), 0) for i in range(count)]


@operator
def Split(
    x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int | None = None, n_outputs: int = 1
) -> tuple[Tensor, ...]:
    return x.split(even_parts(x.shape[axis], n_outputs) if split is None else split, axis)


def clamped(bound: Any, size: Any) -> Any:
    """Keeps a slice's bound within a symbolic axis, as Python does within a plain one."""
    if isinstance(size, int) or not isinstance(bound, int) or abs(bound) <= size.vmin:
        return bound
    if abs(bound) >= size.vmax:
        return size if bound > 0 else 0
    return size.minimum(bound) if bound > 0 else (size + bound).maximum(0)


def slice_key(
    shape: Any, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> tuple[slice, ...]:
    key = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        size = shape[axis]
        if step > 0:
            key[axis] = slice(clamped(start, size), clamped(end, size), step)
        else:  # unlike in Python, a backward slice that starts before the front starts at the front
            key[axis] = slice(max(start, -size), end, step)
    return tuple(key)


@operator
def Slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    return x[slice_key(x.shape, starts, ends, axes, steps)]


@operator
def Pad(x: Tensor, pads: Ints, value: Tensor | None = None, axes: Ints | None = None, mode: str = "constant") -> Tensor:
    widths = [(0, 0)] * x.ndim
    for i, axis in enumerate(range(x.ndim) if axes is None else axes):
        widths[axis] = (pads[i], pads[i + len(pads) // 2])
    modes = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    fill = value.reshape(()) if isinstance(value, Tensor) else value
    if mode == "constant":  # a negative width may reach into what the other end adds
        grown = x.pad([(max(before, 0), max(after, 0)) for before, after in widths], value=fill)
        return grown.pad([(min(before, 0), min(after, 0)) for before, after in widths])
    return x.pad(widths, choose("mode", mode, modes))


@operator
def Trilu(x: Tensor, k: int = 0, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@operator
def DepthToSpace(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    depth = choose("mode", mode, {"DCR": "(i j c)", "CRD": "(c i j)"})
    return x.rearrange(f"b {depth} h w -> b c (h i) (w j)", i=blocksize, j=blocksize)


@operator
def SpaceToDepth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    depth = choose("mode", mode, {"DCR": "(i j c)", "CRD": "(c i j)"})
    return x.rearrange(f"b c (h i) (w j) -> b {depth} h w", i=blocksize, j=blocksize)


def from_front(indices: Tensor, size: int) -> Tensor:
    return (indices < 0).where(indices + size, indices)


@operator
def Gather(x: Tensor, indices: Value, axis: int = 0, device: str | None = None) -> Tensor:
    if isinstance(indices, np.ndarray):
        indices = indices.item() if indices.ndim == 0 else to_tensor(indices, device)
    return x[(*[slice(None)] * (axis % x.ndim), indices)]


@operator
def GatherElements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, from_front(indices, x.shape[axis]))


@operator
def GatherND(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batch = [Tensor.arange(x.shape[i]).reshape(-1, *[1] * (indices.ndim - 2 - i)) for i in range(batch_dims)]
    return x[(*batch, *[indices[..., i] for i in range(indices.shape[-1])])]


@operator
def ScatterElements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = from_front(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    combine = choose("reduction", reduction, {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"})
    return x.scatter_reduce(axis, indices, updates, combine)


OPERATORS["Scatter"] = OPERATORS["ScatterElements"]


@operator
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    indexed, rest = x.shape[: indices.shape[-1]], math.prod(x.shape[indices.shape[-1] :])
    rows = indices.sum(-1) * 0
    for i, size in enumerate(indexed):
        rows = rows * size + from_front(indices[..., i], size)
    values = updates.reshape(rows.numel(), rest)
    rows = rows.reshape(rows.numel(), 1).expand(values.shape)
    return ScatterElements(x.reshape(math.prod(indexed), rest), rows, values, 0, reduction).reshape(x.shape)


@operator
def OneHot(indices: Tensor, depth: int, values: Tensor, axis: int = -1) -> Tensor:
    order = list(range(indices.ndim))
    order.insert(axis % (indices.ndim + 1), indices.ndim)
    hot = from_front(indices.long(), int(depth)).one_hot(int(depth), "ignore").permute(order)
    return hot.bool().where(values[1], values[0])


@operator
def Compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    return Gather(x.flatten() if axis is None else x, condition.nonzero()[:, 0], axis or 0)


@operator
def NonZero(x: Tensor) -> Tensor:
    return x.nonzero().T.long()


@operator
def ReverseSequence(x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    time = Tensor.arange(x.shape[time_axis]).reshape(-1, *[1] * (x.ndim - 1 - time_axis))
    lengths = lengths.reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
    return x.gather(time_axis, (time < lengths).where(lengths - 1 - time, time).expand(x.shape))
