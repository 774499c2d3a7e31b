"""The layers: each holds its tensors under tinygrad's attribute names, and computes in C."""

from __future__ import annotations

from .. import _core, habits
from ..context import TRAINING
from ..dtype import dtypes, least_upper_dtype
from ..tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..argument_forms import Sizes


def _per_axis(value: Sizes, count: int) -> tuple[int, ...]:
    return (value,) * count if isinstance(value, int) else tuple(value)


def _scale_and_shift(shape: Sizes, affine: bool) -> tuple[Any, Any]:
    return (Tensor.ones(shape), Tensor.zeros(shape)) if affine else (None, None)


class Layer:
    """Its only part is to say what to write for the methods of PyTorch's modules."""


habits.advise(Layer, habits.MODULE_REMEDIES)


class Linear(Layer):
    """x @ weight.T + bias."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight, self.bias = _core.nn_init_linear(in_features, out_features, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return _core.nn_linear(x, self.weight, self.bias)


class Conv2d(Layer):
    """A convolution over two axes, or over one for each entry of `kernel_size`. `padding` may be "same"."""

    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.kernel_size = _per_axis(kernel_size, 2)
        self.stride, self.dilation, self.groups = stride, dilation, groups
        self.padding = self._same_padding(padding) if isinstance(padding, str) else padding
        self.weight, self.bias = _core.nn_init_conv(
            in_channels, out_channels, self.kernel_size, groups, self._transposed, bias
        )

    def _same_padding(self, padding: str) -> tuple[int, ...]:
        if padding.lower() != "same":
            raise ValueError(f"Invalid padding string {padding!r}, only 'same' is supported")
        if set(_per_axis(self.stride, 1)) != {1}:
            raise ValueError("padding='same' is not supported for strided convolutions")
        dilations = _per_axis(self.dilation, len(self.kernel_size))
        totals = [dilation * (size - 1) for dilation, size in zip(dilations, self.kernel_size)]
        return tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding)


class ConvTranspose2d(Conv2d):
    """The adjoint of a convolution."""

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = output_padding

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv_transpose2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding, self.output_padding
        )


def Conv1d(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    bias: bool = True,
) -> Conv2d:
    """A convolution over one axis."""
    return Conv2d(in_channels, out_channels, _per_axis(kernel_size, 1), stride, padding, dilation, groups, bias)


def ConvTranspose1d(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    bias: bool = True,
) -> ConvTranspose2d:
    """The adjoint of a convolution over one axis."""
    kernel = _per_axis(kernel_size, 1)
    return ConvTranspose2d(in_channels, out_channels, kernel, stride, padding, output_padding, dilation, groups, bias)


class BatchNorm(Layer):
    """Normalises each channel: by the batch's statistics while TRAINING is set, and otherwise by the running ones."""

    def __init__(
        self, sz: int, eps: float = 1e-5, affine: bool = True, track_running_stats: bool = True, momentum: float = 0.1
    ) -> None:
        if isinstance(affine, float):
            raise _core.BadTypeError("BatchNorm: the third argument is `affine`; write momentum=")
        self.eps, self.track_running_stats, self.momentum = eps, track_running_stats, momentum
        self.weight, self.bias = _scale_and_shift(sz, affine)
        self.num_batches_tracked = Tensor.zeros(dtype=dtypes.int64).is_param_(False)
        if track_running_stats:
            self.running_mean = Tensor.zeros(sz).is_param_(False)
            self.running_var = Tensor.ones(sz).is_param_(False)

    def calc_stats(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance by which `x` is normalised."""
        if self.track_running_stats and not TRAINING:
            return self.running_mean, self.running_var
        return _core.nn_batch_stats(x)

    def __call__(self, x: Tensor) -> Tensor:
        tracks = self.track_running_stats and TRAINING
        running: tuple[Any, Any] = (self.running_mean, self.running_var) if tracks else (None, None)
        mean, var = self.calc_stats(x)
        if self.track_running_stats and not TRAINING:  # stored statistics are operands, whose dtype counts
            x = x.cast(least_upper_dtype(x.dtype, mean.dtype, var.dtype))
        normalised = _core.nn_batch_norm_by(x, mean, var, self.weight, self.bias, *running, self.momentum, self.eps)
        if tracks:
            self.num_batches_tracked += 1
        return normalised


BatchNorm2d = BatchNorm3d = BatchNorm


class GroupNorm(Layer):
    """Normalises each sample within groups of channels."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _scale_and_shift(num_channels, affine)

    def __call__(self, x: Tensor) -> Tensor:
        return _core.nn_group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class InstanceNorm(Layer):
    """Normalises each channel of each sample."""

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_features, self.eps = num_features, eps
        self.weight, self.bias = _scale_and_shift(num_features, affine)

    def __call__(self, x: Tensor) -> Tensor:
        return _core.nn_group_norm(x, self.num_features, self.weight, self.bias, self.eps)


class LayerNorm(Layer):
    """Normalises along `axis`, which starts as the last axes, those of `normalized_shape`."""

    def __init__(self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True) -> None:
        self.normalized_shape = _per_axis(normalized_shape, 1)
        self.axis = tuple(-1 - i for i in range(len(self.normalized_shape)))
        self.eps = eps
        self.weight, self.bias = _scale_and_shift(self.normalized_shape, elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        return _core.nn_layer_norm_along(x, self.normalized_shape, self.axis, self.weight, self.bias, self.eps)


class LayerNorm2d(LayerNorm):
    """Normalises over the channels of (batch, channels, height, width)."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class RMSNorm(Layer):
    """Divides by the root mean square over the last axis."""

    def __init__(self, dim: int, eps: float = 1e-6, elementwise_affine: bool = True) -> None:
        self.eps = eps
        self.weight: Any = Tensor.ones(dim) if elementwise_affine else None

    def _norm(self, x: Tensor) -> Tensor:
        return _core.nn_rms_norm(x, None, self.eps)

    def __call__(self, x: Tensor) -> Tensor:
        if type(self)._norm is RMSNorm._norm:
            return _core.nn_rms_norm(x, self.weight, self.eps)
        normalised = self._norm(x.float()).cast(x.dtype)
        return normalised if self.weight is None else normalised * self.weight


class Embedding(Layer):
    """A table of vectors, looked up by integer. An index out of range is an IndexError, or zeros if ignored."""

    out_of_range = "raise"

    def __init__(self, vocab_size: int, embed_size: int, out_of_range: str = "raise") -> None:
        self.vocab_sz, self.embed_sz, self.out_of_range = vocab_size, embed_size, out_of_range
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size)

    def __call__(self, idx: Tensor) -> Tensor:
        return self.weight.embedding(idx, self.out_of_range)


class LSTMCell(Layer):
    """One step of an LSTM: takes an input and (hidden, cell), and returns the next (hidden, cell)."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.weight_ih, self.weight_hh = _core.nn_init_lstm(input_size, hidden_size)
        self.bias_ih: Any = Tensor.zeros(4 * hidden_size) if bias else None
        self.bias_hh: Any = Tensor.zeros(4 * hidden_size) if bias else None

    def __call__(self, x: Tensor, hc: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return _core.nn_lstm_cell(x, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, *(hc or ()))
