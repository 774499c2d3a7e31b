"""Reductions, scans, sorts and products. PyTorch's positions are int64, and it takes axis 0 or -1 of a scalar."""

from __future__ import annotations

import math
from typing import Any

from ..dtype import DType, dtypes
from ..helpers import make_tuple
from ..tensor import Tensor
from .table import CATEGORY, TABLE, Function, adjoint, op, to_type, widened


def axes_of(x: Tensor, dim: Any) -> Any:
    """An empty list means every axis."""
    return None if dim in (None, [], ()) or x.ndim == 0 else dim


def accumulator(x: Tensor, dtype: DType | None) -> Tensor:
    """`x` in the type that it adds up in: int64 for bool and integers."""
    return to_type(x, dtype or (x.dtype if CATEGORY[x.dtype] >= 2 else dtypes.int64))


def wrapping(x: Tensor) -> Tensor:
    """Integers in 64 bits, where a total is no fault, so that it wraps when it is cast back, as PyTorch's does."""
    return x.cast(dtypes.int64) if CATEGORY[x.dtype] == 1 else x


def running(method: Function) -> Function:
    def scan(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
        x = accumulator(x, dtype)
        return method(wrapping(x), dim).cast(x.dtype)

    return along_axis(scan)


def along_axis(function: Function) -> Function:
    """Lets `function(x, axis, ...)`, which keeps the rank, take a scalar."""

    def lifted(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        result = function(x.reshape(1), *args, **kwargs)
        return tuple(each.reshape(()) for each in result) if isinstance(result, tuple) else result.reshape(())

    return lifted


def with_positions(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return pair[0], pair[1].long()


def total(method: Function) -> Function:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
        x = accumulator(x, dtype)
        return to_type(method(wrapping(x), axes_of(x, dim), keepdim), x.dtype)

    return reduce


def check_candidates(x: Tensor, dim: Any) -> None:
    """Where Tinsmith's maximum of nothing is the least value, PyTorch has none."""
    axes = axes_of(x, dim)
    if axes is None and x.numel() == 0:
        raise RuntimeError(f"a tensor of shape {x.shape} has no greatest or least element")
    if axes is not None and any(x.shape[axis] == 0 for axis in make_tuple(axes, 1)):
        raise IndexError(f"a tensor of shape {x.shape} has no greatest or least element along {dim}")


def extreme(method: Function) -> Function:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        check_candidates(x, dim)
        return method(x, axes_of(x, dim), keepdim)

    return reduce


def position(method: Function) -> Function:
    def find(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        check_candidates(x, dim)
        if dim is None or x.ndim == 0:
            return method(x.flatten()).reshape((1,) * x.ndim if keepdim else ()).long()
        return method(x, dim, keepdim).long()

    return find


def truth(method: Function) -> Function:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        result = method(x, dim if x.ndim else None, keepdim)
        return result.cast(dtypes.uint8) if x.dtype is dtypes.uint8 else result

    return reduce


def spread(method: Function) -> Function:
    def reduce(x: Tensor, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Any:
        return method(x, axes_of(x, dim), keepdim, 1 if correction is None else correction)

    return reduce


op("sum", "sum.dim_IntList")(total(Tensor.sum))
op("prod", "prod.dim_int")(total(Tensor.prod))
op("amax", "max")(extreme(Tensor.max))
op("amin", "min")(extreme(Tensor.min))
op("logsumexp")(lambda x, dim, keepdim=False: x.logsumexp(axes_of(x, dim), keepdim))
op("histc")(Tensor.histc)
op("_is_all_true")(Tensor.all)
op("_is_any_true")(Tensor.any)
op("argmax")(position(Tensor.argmax))
op("argmin")(position(Tensor.argmin))
op("max.dim")(lambda *args: (extreme(Tensor.max)(*args), position(Tensor.argmax)(*args)))
op("min.dim")(lambda *args: (extreme(Tensor.min)(*args), position(Tensor.argmin)(*args)))
op("any", "any.dim", "any.dims")(truth(Tensor.any))
op("all", "all.dim", "all.dims")(truth(Tensor.all))
for name in ["var", "std", "var_mean", "std_mean"]:
    op(f"{name}.correction")(spread(getattr(Tensor, name)))


@op("mean", "mean.dim")
def mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    x = x.cast(dtype)
    if not x.is_floating_point():
        raise RuntimeError(f"mean: the dtype must be a float type, but it is {x.dtype}")
    return x.mean(axes_of(x, dim), keepdim)


op("cumsum")(running(Tensor.cumsum))
op("cumprod")(running(Tensor.cumprod))
op("logcumsumexp")(along_axis(Tensor.logcumsumexp))
op("cummax")(along_axis(lambda x, dim: with_positions(x.cummax(dim))))
op("cummin")(along_axis(lambda x, dim: with_positions(x.cummin(dim))))
op("_softmax")(along_axis(lambda x, dim, to_float: x.softmax(dim, dtypes.float32 if to_float else None)))
op("_log_softmax")(along_axis(lambda x, dim, to_float: x.log_softmax(dim, dtypes.float32 if to_float else None)))


@op("sort", "sort.stable")
@along_axis
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return with_positions(x.sort(dim, descending))


@op("topk")
@along_axis
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> tuple[Tensor, Tensor]:
    return with_positions(x.topk(k, dim, largest))


@op("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return with_positions(x.kthvalue(k, dim, keepdim))


@op("median.dim")
def median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.median(dim, keepdim), x.argmedian(dim, keepdim).long()


@op("nanmedian.dim")
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.nanmedian(dim, keepdim), x.argmedian(dim, keepdim, skip_nan=True).long()


op("median")(lambda x: x.median() if x.numel() else to_type(math.nan, x.dtype))
op("nanmedian")(lambda x: x.nanmedian() if x.numel() else to_type(math.nan, x.dtype))


@op("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, mode: int | None = None) -> Tensor:
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).vector_norm(p)


@op("_cdist_backward")
def cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return adjoint(lambda a: cdist(a, b, p), gradient, a.expand(*gradient.shape[:-1], a.shape[-1]).clone())[0]


@op("_pdist_forward")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    count = len(x)
    pairs = Tensor.ones(count, count, dtype=dtypes.bool, device=x.device).triu(1).nonzero(count * (count - 1) // 2)
    return (x[pairs[:, 0]] - x[pairs[:, 1]]).vector_norm(p)


op("_pdist_backward")(lambda gradient, x, p, distances: adjoint(lambda x: pdist(x, p), gradient, x)[0])


@op("_softmax_backward_data")
def softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: DType) -> Tensor:
    gradient, y = widened(gradient), widened(y)
    return to_type(y * (gradient - (gradient * y).sum(axes_of(y, dim), keepdim=True)), dtype)


@op("_log_softmax_backward_data")
def log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: DType) -> Tensor:
    gradient, y = widened(gradient), widened(y)
    return to_type(gradient - y.exp() * gradient.sum(axes_of(y, dim), keepdim=True), dtype)


def product(*ranks: int) -> Function:
    """A matrix product that, unlike matmul, neither broadcasts nor promotes."""

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2] or a.dtype is not b.dtype:
            raise RuntimeError(f"cannot multiply {a} by {b}: expected ranks {ranks}, one batch size and one dtype")
        return a.matmul(b, dtype=a.dtype)

    return multiply


def plus_product(*ranks: int) -> Function:
    def add(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        result = product(*ranks)(a, b)
        result = result if alpha == 1 else result * alpha
        # With a beta of 0, not even a NaN in `x` counts.
        return to_type(result if beta == 0 else result + (x if beta == 1 else x * beta).expand(result.shape), a.dtype)

    return add


op("mm")(product(2, 2))
op("bmm")(product(3, 3))
op("mm.dtype", "bmm.dtype")(Tensor.dot)
op("_int_mm")(lambda a, b: a.dot(b, dtypes.int32))
op("mv")(product(2, 1))
op("dot", "vdot")(product(1, 1))
op("addmm")(plus_product(2, 2))
op("baddbmm")(plus_product(3, 3))
op("addmv")(plus_product(2, 1))


@op("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    return plus_product(2, 2)(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@op("_grouped_mm")
def grouped_mm(
    a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: DType | None = None
) -> Tensor:
    if bias is not None:
        raise RuntimeError("grouped_mm takes no bias")
    return a.matmul(b, dtype=dtype) if ends is None else a.grouped_matmul(b, ends, dtype)


def grouped_mm_backward(x: Tensor, weights: Tensor, ends: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return grouped_mm(gradient, weights.transpose(1, 2), ends), grouped_mm(x.T, gradient, ends)


# transformers calls these in place of _grouped_mm, which PyTorch traces only in bfloat16.
TABLE.by_name["transformers.grouped_mm_fallback.default"] = grouped_mm
TABLE.by_name["transformers.grouped_mm_fallback_backward.default"] = grouped_mm_backward
