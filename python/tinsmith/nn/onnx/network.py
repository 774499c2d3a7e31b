"""Convolutions, pools, normalizations and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ... import _core
from ...context import Context
from ...dtype import dtypes, least_upper_dtype
from ...tensor import Tensor
from .registry import OPERATORS, Operator, choose, operator
from .values import Ints, dtype_of


def halves(totals: Ints, auto_pad: str) -> Ints:
    """Splits each axis's padding in ONNX's order: all that goes before, then all that goes after."""
    before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before)]


class Window:
    """The attributes that convolutions and pools share."""

    def __init__(
        self,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        dilations: Ints | None = None,
        pads: Ints | None = None,
        strides: Ints | None = None,
    ) -> None:
        self.kernel, self.rank, self.auto_pad = list(kernel_shape), len(kernel_shape), auto_pad
        self.dilation, self.stride = dilations or [1] * self.rank, strides or [1] * self.rank
        self.pads = pads or [0] * (2 * self.rank)
        self.spans = [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilation)]

    def paired(self, pads: Ints) -> Ints:
        return [pads[axis + side] for axis in reversed(range(self.rank)) for side in (0, self.rank)]

    def options(self, x: Tensor) -> dict[str, Any]:
        pads = self.pads
        if self.auto_pad.startswith("SAME"):
            sizes = zip(x.shape[2:], self.stride, self.spans)
            pads = halves([max(span - 1 - (size - 1) % stride, 0) for size, stride, span in sizes], self.auto_pad)
        return {"stride": self.stride, "dilation": self.dilation, "padding": self.paired(pads)}


def windowed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers an operator that takes the attributes of a Window as `**window`."""
    entry = OPERATORS[function.__name__] = Operator(function)
    entry.attribute_names |= {"kernel_shape", "auto_pad", "dilations", "pads", "strides"}
    return function


@windowed
def Conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **window: Any) -> Tensor:
    return x.conv2d(weight, bias, group, **Window(**window | {"kernel_shape": weight.shape[2:]}).options(x))


def centered(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.int() if zero is None else x.int() - zero.int().reshape(-1, *[1] * (x.ndim - 1))


@windowed
def ConvInteger(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, group: int = 1, **window: Any
) -> Tensor:
    return Conv(centered(x, x_zero), centered(weight, w_zero), None, group, **window)


@windowed
def ConvTranspose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    **window: Any,
) -> Tensor:
    shape = Window(**window | {"kernel_shape": weight.shape[2:]})
    extra, pads = output_padding or [0] * shape.rank, shape.pads
    if output_shape or shape.auto_pad.startswith("SAME"):
        wanted = output_shape or [size * stride for size, stride in zip(x.shape[2:], shape.stride)]
        sizes = zip(x.shape[2:], shape.stride, shape.spans, extra, wanted[-shape.rank :])
        pads = halves(
            [(size - 1) * stride + span + more - out for size, stride, span, more, out in sizes], shape.auto_pad
        )
    return x.conv_transpose2d(weight, bias, group, shape.stride, shape.dilation, shape.paired(pads), extra)


@windowed
def AveragePool(x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Tensor:
    shape = Window(**window)
    if ceil_mode and count_include_pad and max(shape.dilation) > 1:
        raise NotImplementedError("runtimes disagree on what a dilated window that overhangs its padding counts")
    return x.avg_pool2d(
        shape.kernel, **shape.options(x), ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad)
    )


@windowed
def LpPool(x: Tensor, p: int = 2, ceil_mode: int = 0, **window: Any) -> Tensor:
    shape = Window(**window)
    options = shape.options(x)
    if ceil_mode:  # an overhanging window must not be averaged over fewer elements
        counted = x.avg_pool2d(shape.kernel, **options, ceil_mode=True).shape[2:]
        for axis, (count, stride, span) in enumerate(zip(counted, shape.stride, shape.spans)):
            before = 2 * (shape.rank - 1 - axis)
            options["padding"][before + 1] = (
                (count - 1) * stride + span - x.shape[2 + axis] - options["padding"][before]
            )
    return ((x.abs() ** p).avg_pool2d(shape.kernel, **options) * math.prod(shape.kernel)) ** (1 / p)


def plane_starts(x: Tensor, plane: int) -> Tensor:
    """The flat position at which each channel of each image starts."""
    return Tensor.arange(x.shape[0] * x.shape[1], dtype=dtypes.int64).reshape(*x.shape[:2], *[1] * (x.ndim - 2)) * plane


@windowed
def MaxPool(x: Tensor, ceil_mode: int = 0, storage_order: int = 0, n_outputs: int = 1, **window: Any) -> Any:
    shape = Window(**window)
    pooled = x.max_pool2d(shape.kernel, **shape.options(x), ceil_mode=bool(ceil_mode), return_indices=n_outputs > 1)
    if n_outputs == 1:
        return pooled
    values, positions = pooled
    plane = math.prod(x.shape[2:])
    if storage_order:
        positions = (
            Tensor.arange(plane).reshape(x.shape[:1:-1]).permute(*reversed(range(shape.rank))).flatten()[positions]
        )
    return values, positions + plane_starts(x, plane)


@windowed
def MaxUnpool(x: Tensor, positions: Tensor, output_shape: Ints | None = None, **window: Any) -> Tensor:
    shape = Window(**window)
    sizes = zip(x.shape[2:], shape.stride, shape.spans, shape.pads, shape.pads[shape.rank :])
    plane = [(size - 1) * stride + span - before - after for size, stride, span, before, after in sizes]
    if output_shape is not None:
        plane = output_shape[2:]
    return x.max_unpool2d(positions - plane_starts(x, math.prod(plane)), shape.kernel, output_size=plane)


def spatial_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@operator
def GlobalAveragePool(x: Tensor) -> Tensor:
    return x.mean(spatial_axes(x), keepdim=True)


@operator
def GlobalMaxPool(x: Tensor) -> Tensor:
    return x.max(spatial_axes(x), keepdim=True)


@operator
def GlobalLpPool(x: Tensor, p: int = 2) -> Tensor:
    return (x.abs() ** p).sum(spatial_axes(x), keepdim=True) ** (1 / p)


@operator
def BatchNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    if not training_mode:
        return x.batchnorm(scale, bias, mean, (var + epsilon).rsqrt()).cast(x.dtype)
    batch_mean, batch_var = _core.nn_batch_stats(x)
    result = BatchNormalization(x, scale, bias, batch_mean, batch_var, epsilon)
    return result, *_core.nn_running_stats(mean, var, batch_mean, batch_var, 1 - momentum)


@operator
def InstanceNormalization(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return x.layernorm(spatial_axes(x), epsilon) * per_channel(scale, x) + per_channel(bias, x)


@operator
def LayerNormalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    axes = tuple(range(axis % x.ndim, x.ndim))
    result = x.layernorm(axes, epsilon) * scale
    var, mean = x.cast(dtype_of(stash_type)).var_mean(axes, keepdim=True, correction=0)
    return result if bias is None else result + bias, mean, (var + epsilon).rsqrt()


@operator
def LpNormalization(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return (x == 0).where(x, x.normalize(p, axis, 0))


@operator
def LRN(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = (
        x.cast(least_upper_dtype(x.dtype, dtypes.float32))
        .square()
        .transpose(1, -1)
        .avg_pool2d((size,), 1, padding=((size - 1) // 2, size // 2))
    )
    return (x / (bias + alpha * squares.transpose(1, -1)) ** beta).cast(x.dtype)


@operator
def Dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    if seed is not None and training_mode and ratio:
        raise NotImplementedError("a seed of the node's own is not supported")
    with Context(TRAINING=int(training_mode)):
        factor = x.const_like(1).dropout(ratio)
    return x * factor, factor != 0


def recurrent(cell: Callable[..., list[Tensor]], gates: int, n_states: int) -> Operator:
    """`cell` takes the gates' inputs, the recurrent weight and bias, and the states, and gives the new states."""

    def apply(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Tensor]:
        def as_stored(t: Tensor) -> Tensor:
            return t.transpose(0, 1) if layout else t

        x, size = as_stored(x), r.shape[-1]
        backwards = choose(
            "direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        )
        biases = x.const_like(0).flatten()[0].expand(len(backwards), 2 * gates * size) if b is None else b
        outputs, finals = [], []
        for d, backward in enumerate(backwards):
            fed = x @ w[d].T + biases[d, : gates * size]
            zeros = fed[0, :, :size].const_like(0)
            states = [zeros if s is None else as_stored(s)[d] for s in (initial_h, initial_c)[:n_states]]
            extra = linear_before_reset if peepholes is None else peepholes[d]
            steps = {}
            for t in range(x.shape[0])[:: -1 if backward else 1]:
                running = Tensor(True) if sequence_lens is None else sequence_lens[:, None] > t
                updated = cell(fed[t], r[d], biases[d, gates * size :], extra, *states)
                states = [running.where(new, old).contiguous() for new, old in zip(updated, states)]
                steps[t] = running.where(states[0], 0)
            outputs.append(Tensor.stack([steps[t] for t in sorted(steps)]))
            finals.append(states)
        y = Tensor.stack(outputs, dim=1)
        return [y.permute(2, 0, 1, 3) if layout else y, *[as_stored(Tensor.stack(each)) for each in zip(*finals)]]

    return Operator(apply)


def rnn_cell(fed: Tensor, r: Tensor, bias: Tensor, _: Any, h: Tensor) -> list[Tensor]:
    return [(fed + h @ r.T + bias).tanh()]


def reordered(parts: Tensor, *order: int) -> Tensor:
    """ONNX has the gates in another order than PyTorch and Tinsmith."""
    each = parts.chunk(len(order), -1)
    return Tensor.cat(*[each[number] for number in order], dim=-1)


def gru_cell(fed: Tensor, r: Tensor, bias: Tensor, linear_before_reset: int, h: Tensor) -> list[Tensor]:
    if linear_before_reset:
        return [reordered(fed, 1, 0, 2).gru_step(reordered(h @ r.T + bias, 1, 0, 2), h)]
    gates, candidate = r.split(2 * h.shape[-1])
    return [reordered(fed + bias, 1, 0, 2).gru_step(reordered(h @ gates.T, 1, 0), h, candidate)]


def lstm_cell(fed: Tensor, r: Tensor, bias: Tensor, peepholes: Any, h: Tensor, c: Tensor) -> list[Tensor]:
    peepholes = reordered(peepholes, 0, 2, 1) if isinstance(peepholes, Tensor) else None
    return list(reordered(fed + h @ r.T + bias, 0, 2, 3, 1).lstm_step(c, peepholes))


OPERATORS.update(RNN=recurrent(rnn_cell, 1, 1), GRU=recurrent(gru_cell, 3, 1), LSTM=recurrent(lstm_cell, 4, 2))
