"""Complex numbers and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..dtype import dtypes
from ..tensor import Tensor
from .table import Function, op

op("complex")(Tensor.complex)
op("polar")(Tensor.polar)
op("view_as_real")(Tensor.as_real)
op("view_as_complex")(Tensor.as_complex)
op("_conj_physical")(Tensor.conj)


@op("sgn")
def sgn(x: Tensor) -> Tensor:
    return x / (x == 0).where(1, x.abs()) if dtypes.is_complex(x.dtype) else x.sign()


def along(transform: Function, x: Tensor, dims: Sequence[int], normalization: int, inverse: bool, n: Any = None) -> Any:
    """`normalization` is 0, 1 or 2 to divide by 1, the root of the length, or the length."""
    norm = ("backward", "ortho", "forward")[2 - normalization if inverse else normalization]
    for dim in dims:
        x = transform(x, n, dim, norm)
    return x


@op("_fft_c2c")
def complex_to_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    return along(Tensor.fft if forward else Tensor.ifft, x, dims, normalization, not forward)


@op("_fft_r2c")
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    x = along(Tensor.rfft if onesided else Tensor.fft, x, dims[-1:], normalization, False)
    return complex_to_complex(x, dims[:-1], normalization, True)


@op("_fft_c2r")
def complex_to_real(x: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    x = complex_to_complex(x, dims[:-1], normalization, False)
    return along(Tensor.irfft, x, dims[-1:], normalization, True, length)
