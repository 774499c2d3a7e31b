"""Fourier transforms and determinants. ONNX keeps the parts of a signal along its last axis: one or two of them."""

from __future__ import annotations

from ...tensor import Tensor
from .registry import operator


def signal_of(x: Tensor) -> Tensor:
    return x.as_complex() if x.shape[-1] == 2 else x.squeeze(-1)


@operator
def DFT(
    x: Tensor, length: int | None = None, axis: int | None = None, inverse: int = 0, onesided: int = 0, opset: int = 20
) -> Tensor:
    axis = (axis if axis is not None else -2 if opset >= 20 else 1) % x.ndim
    if inverse and onesided:
        return signal_of(x).irfft(length, axis).unsqueeze(-1).cast(x.dtype)
    transform = Tensor.ifft if inverse else Tensor.rfft if onesided else Tensor.fft
    return transform(signal_of(x), length, axis).as_real().cast(x.dtype)


@operator
def STFT(x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, onesided: int = 1) -> Tensor:
    signal = signal_of(x) if x.ndim == 3 else x
    length = length or (signal if window is None else window).shape[-1]
    return signal.stft(length, step, window, center=False, onesided=onesided).transpose(1, 2).as_real().cast(x.dtype)


@operator
def Det(x: Tensor) -> Tensor:
    return x.det()
