"""Convolutions, pools, normalisations and losses, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _core
from ..dtype import dtypes
from ..tensor import Tensor
from .shapes import zeros_like
from .table import Function, adjoint, filled, formula, op, to_type, widened

Ints = Sequence[int]


def wanted(results: Sequence[Tensor | None], mask: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, mask))


def with_channels_in_fours(x: Tensor) -> Tensor:
    """A copy with its channels together in memory and padded with zeros to a multiple of 4. So is its gradient."""
    last = x.permute(0, *range(2, x.ndim), 1).pad((0, -x.shape[1] % 4)).contiguous().contiguous_backward()
    return last.permute(0, -1, *range(1, x.ndim - 1))


@op("convolution", "convolution_overrideable")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if x.dtype is not weight.dtype:
        raise RuntimeError(f"convolution: the input is {x.dtype}, but the weight is {weight.dtype}")
    if transposed:
        return x.conv_transpose2d(weight, bias, groups, stride, dilation, padding, output_padding)
    # Tensor cores cannot read an odd number of 16-bit channels in place, so every window would be written out.
    is_odd = groups == 1 and weight.shape[1] % 2 and weight.shape[1] > 1 and x.dtype.itemsize == 2
    if is_odd and str(x.device).startswith("CUDA") and math.prod(weight.shape[2:]) > 2 * math.prod(stride):
        x, weight = with_channels_in_fours(x), with_channels_in_fours(weight)
    return x.conv2d(weight, bias, groups, stride, dilation, padding)


@op("convolution_backward")
def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *options: Any) -> Any:
    *geometry, mask = options
    gradients = adjoint(lambda x, weight: convolution(x, weight, None, *geometry), gradient, x, weight)
    return wanted([*gradients, gradient.sum([0, *range(2, gradient.ndim)])], mask)


# Pools. An empty stride is the kernel.


def per_axis(sizes: Ints, rank: int) -> Ints:
    return list(sizes) * rank if len(sizes) == 1 else sizes


def max_pool(rank: int) -> Function:
    def pool(
        x: Tensor, kernel: Ints, stride: Ints = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
    ) -> Any:
        values, positions = x.max_pool2d(per_axis(kernel, rank), stride or None, dilation, padding, ceil, True)
        return values, positions.long()

    return pool


def max_pool_backward(rank: int) -> Function:
    """Each input looks at the few windows that hold it, which needs no scatter."""

    def gather(
        gradient: Tensor,
        x: Tensor,
        kernel: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        ceil: bool,
        positions: Tensor,
    ) -> Tensor:
        kernel, stride, padding, dilation = (
            per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)
        )
        axes = zip(gradient.shape[-rank:], kernel, stride, dilation)
        spans = [(0, (size - 1) * step + (window - 1) * gap + 1) for size, window, step, gap in axes]
        widths = [(pad, pad + step) for pad, step in zip(padding, stride)]

        def windows(y: Tensor) -> Tensor:
            batch = [None] * (y.ndim - rank)
            return y.pad(batch + widths).shrink(batch + spans)._pool(kernel, stride, dilation)

        numbers = Tensor.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:])
        shape = (*gradient.shape, *[1] * rank)
        is_picked = windows(numbers) == positions.cast(numbers.dtype).reshape(shape)
        return adjoint(windows, is_picked.where(gradient.reshape(shape), 0), x)[0]

    return gather


def adaptive_max_pool_backward(rank: int) -> Function:
    def spread(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
        planes = filled(x.shape, 0, gradient.dtype).flatten(-rank)
        positions = options[-1].flatten(-rank)
        return planes.scatter_reduce(-1, positions, gradient.flatten(-rank), "sum", True, "ignore").reshape(x.shape)

    return spread


def max_unpool(x: Tensor, positions: Tensor, size: Ints, *geometry: Ints) -> Tensor:
    batch = x.shape[: -len(size)]
    planes = filled((*batch, math.prod(size)), 0, x.dtype)
    return planes.scatter(-1, positions.flatten(len(batch)), x.flatten(len(batch))).reshape(*batch, *size)


def avg_pool(rank: int) -> Function:
    def pool(
        x: Tensor,
        kernel: Ints,
        stride: Ints = (),
        padding: Any = 0,
        ceil: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Tensor:
        kernel = per_axis(kernel, rank)
        if divisor is None:
            return x.avg_pool2d(kernel, stride or None, 1, padding, ceil, count_padding)
        # Extra zeros at the end stand for an overhang, so that every window has the full size.
        sizes = x.avg_pool2d(kernel, stride or None, 1, padding, ceil).shape[-rank:]
        pads = per_axis([padding] if isinstance(padding, int) else padding, rank)
        axes = zip(x.shape[-rank:], sizes, kernel, per_axis(stride or kernel, rank), pads)
        widths = [(pad, (size - 1) * step + window - length - pad) for length, size, window, step, pad in axes]
        padded = x.pad([None] * (x.ndim - rank) + widths)
        return padded.avg_pool2d(kernel, stride or None) * (math.prod(kernel) / divisor)

    return pool


def adaptive_max_pool(x: Tensor, sizes: Ints) -> tuple[Tensor, Tensor]:
    values, positions = x.adaptive_max_pool(sizes)
    return values, positions.long()


def backward_of(function: Function) -> Function:
    """The backward op that takes the gradient and then the arguments of `function`."""
    return lambda gradient, x, *options: adjoint(lambda x: function(x, *options), gradient, x)[0]


for rank in (2, 3):
    op(f"max_pool{rank}d_with_indices")(max_pool(rank))
    op(f"adaptive_max_pool{rank}d")(adaptive_max_pool)
    op(f"max_pool{rank}d_with_indices_backward")(max_pool_backward(rank))
    op(f"adaptive_max_pool{rank}d_backward")(adaptive_max_pool_backward(rank))
    op(f"max_unpool{rank}d")(max_unpool)
    op(f"avg_pool{rank}d")(avg_pool(rank))
    op(f"avg_pool{rank}d_backward")(backward_of(avg_pool(rank)))
    op(f"_adaptive_avg_pool{rank}d")(Tensor.adaptive_avg_pool)
    op(f"_adaptive_avg_pool{rank}d_backward")(
        lambda gradient, x, rank=rank: backward_of(Tensor.adaptive_avg_pool)(gradient, x, gradient.shape[-rank:])
    )
for rank in (1, 2, 3):
    op(f"reflection_pad{rank}d_backward")(backward_of(lambda x, widths: x.pad(widths, "reflect")))
    op(f"replication_pad{rank}d_backward")(backward_of(lambda x, widths: x.pad(widths, "replicate")))


@op("im2col")
def image_to_columns(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    """(..., channels, height, width) to (..., channels * taps, windows)."""
    padded = x.pad([None] * (x.ndim - 2) + [(pad, pad) for pad in padding])
    windows = padded._pool(kernel, stride, dilation).flatten(-2).flatten(-3, -2)
    return windows.transpose(-1, -2).flatten(-3, -2)


@op("col2im")
def columns_to_image(columns: Tensor, size: Ints, kernel: Ints, *options: Ints) -> Tensor:
    if columns.dtype == dtypes.bool:
        return columns_to_image(columns.float(), size, kernel, *options).bool()
    shape = *columns.shape[:-2], columns.shape[-2] // math.prod(kernel), *size
    return backward_of(image_to_columns)(columns, zeros_like(columns, shape), kernel, *options)


def resizer(name: str, mode: str, antialias: bool = False) -> None:
    def resize(x: Tensor, size: Ints, *options: Any) -> Tensor:
        align_corners, *scales = (False, *options) if "nearest" in mode else options
        scales = [max(scale or 0, 0) for scale in (*scales, *[0] * len(size))][: len(size)]
        return x.interpolate(size, mode, align_corners, antialias, scales)

    op(name)(resize)
    op(f"{name}_backward")(
        lambda gradient, size, shape, *options: backward_of(resize)(
            gradient, zeros_like(gradient, shape), size, *options
        )
    )


for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    resizer(f"upsample_nearest{rank}d", "nearest")
    resizer(f"_upsample_nearest_exact{rank}d", "nearest-exact")
    resizer(f"upsample_{linear}{rank}d", "linear")
resizer("upsample_bicubic2d", "cubic")
resizer("_upsample_bilinear2d_aa", "linear", antialias=True)
resizer("_upsample_bicubic2d_aa", "cubic", antialias=True)


def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return x.grid_sample(grid, modes[mode], paddings[padding], align_corners)


@op("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(gradient: Tensor, x: Tensor, grid: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(adjoint(lambda x, grid: grid_sample(x, grid, *options[:3]), gradient, x, grid))


op("grid_sampler_2d", "grid_sampler_3d")(grid_sample)
op("cudnn_grid_sampler")(lambda x, grid: grid_sample(x, grid, 0, 0, True))
op("cudnn_grid_sampler_backward")(lambda x, grid, gradient: grid_sample_backward(gradient, x, grid, 0, 0, True))


# Normalisations. Their statistics are results too, which the backward ops take.


@op("_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    if not training:
        result = _core.nn_batch_norm(x, weight, bias, running_mean, running_var, eps=eps)
        return to_type(result, x.dtype), running_mean[:0], running_var[:0], running_mean, running_var

    mean, variance = _core.nn_batch_stats(x)
    invstd = (variance + eps).rsqrt()
    if running_mean is not None:
        count = x.numel() // x.shape[1]
        running_mean, running_var = _core.nn_running_stats(running_mean, running_var, mean, variance, momentum, count)
    return to_type(x.batchnorm(weight, bias, mean, invstd), x.dtype), mean, invstd, running_mean, running_var


@op("_native_batch_norm_legit_no_training")
def batch_norm_in_inference(x: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    *tensors, momentum, eps = operands
    return batch_norm(x, *tensors, False, momentum, eps)[:3]


@op("native_layer_norm")
def layer_norm(x: Tensor, shape: Ints, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    variance, mean = widened(x).var_mean(range(-len(shape), 0), keepdim=True, correction=0)
    return to_type(_core.nn_layer_norm(x, shape, weight, bias, eps), x.dtype), mean, (variance + eps).rsqrt()


@op("native_layer_norm_backward")
def layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Ints, mean: Tensor, invstd: Tensor, weight: Any, bias: Any, mask: Any
) -> Any:
    inner, outer = range(x.ndim - len(shape), x.ndim), range(x.ndim - len(shape))
    gradient, normalised = widened(gradient), (widened(x) - mean) * invstd
    scaled = gradient if weight is None else gradient * weight
    through_statistics = scaled.mean(inner, keepdim=True) + normalised * (scaled * normalised).mean(inner, keepdim=True)
    results = [(scaled - through_statistics) * invstd, (gradient * normalised).sum(outer), gradient.sum(outer)]
    owners = (x, weight, bias)
    return wanted([None if owner is None else to_type(each, owner.dtype) for each, owner in zip(results, owners)], mask)


formula("_weight_norm_interface_backward", torch.ops.aten._weight_norm_differentiable_backward.default.decompose)


# Losses. The classes are axis 1, or the only one.

REDUCTIONS = ("none", "mean", "sum")


@op("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    labels = labels.reshape(()) if x.ndim == 1 else labels
    counted = (labels != ignored).where(
        to_type(1, x.dtype) if weight is None else weight.embedding(labels, "ignore"), 0
    )
    return x.nll_loss(labels, weight, ignored, REDUCTIONS[reduction]), counted.sum()


@op("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    return adjoint(lambda x: nll_loss(x, *options[:-1])[0], gradient, zeros_like(gradient, x.shape))[0]


@op("binary_cross_entropy")
def binary_cross_entropy(p: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1) -> Tensor:
    p = _core.require(p, (p >= 0) & (p <= 1), p, "binary_cross_entropy: a probability must be between 0 and 1")
    target = _core.require(
        target, (target >= 0) & (target <= 1), target, "binary_cross_entropy: a target must be between 0 and 1"
    )
    if weight is None:
        return p.binary_crossentropy(target, REDUCTIONS[reduction])
    losses = p.binary_crossentropy(target, "none") * weight
    return (losses, losses.mean(), losses.sum())[reduction]


def enter_distance_loss(name: str) -> None:
    """Its last arguments are the reduction and, for some, a threshold."""

    @op(name)
    def loss(x: Tensor, target: Tensor, reduction: int = 1, *threshold: float, **named: float) -> Tensor:
        return getattr(x, name)(target, REDUCTIONS[reduction], *threshold, **named)

    @op(f"{name}_backward")
    def backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
        return adjoint(lambda x: loss(x, *options), gradient, x)[0]


for name in ("mse_loss", "huber_loss", "smooth_l1_loss"):
    enter_distance_loss(name)


@op("_ctc_loss")
def ctc_loss(
    scores: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int = 0, _: bool = False
) -> tuple[Tensor, Tensor]:
    """The second result is PyTorch's table of partial sums, which only its own backward op reads."""
    longest = targets.shape[-1] if isinstance(target_lengths, Tensor) else max(target_lengths, default=0)
    table = zeros_like(scores, (scores.shape[1], scores.shape[0], 2 * longest + 1))
    return scores.ctc_loss(targets, input_lengths, target_lengths, blank, "none"), table


@op("_ctc_loss_backward")
def ctc_loss_backward(gradient: Tensor, scores: Tensor, *arguments: Any) -> Tensor:
    """PyTorch adds the probabilities, which the gradient of a log_softmax before it takes away again."""
    targets, input_lengths, target_lengths, losses, _, blank, *zero_infinity = arguments
    own = adjoint(lambda x: x.ctc_loss(targets, input_lengths, target_lengths, blank, "none"), gradient, scores)[0]
    frames = (
        input_lengths.to(scores.device) if isinstance(input_lengths, Tensor) else Tensor(input_lengths, scores.device)
    )
    counts = Tensor.arange(scores.shape[0]).reshape(-1, 1) < frames
    whole = own + scores.exp() * gradient.reshape(-1, 1)
    whole = losses.isinf().reshape(-1, 1).where(0.0 if any(zero_infinity) else math.nan, whole)
    return counts.unsqueeze(-1).where(whole, 0)
