"""Constants, casts, elementwise math, reductions and products."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ... import _core
from ...dtype import DType, dtypes
from ...tensor import Tensor
from .registry import OPERATORS, Operator, choose, operator
from .values import Floats, Ints, Value, code_of, dtype_of, to_host, to_tensor

SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish IsNaN Log Log1p Mish Neg
Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"""
UNARY = {name: name.lower() for name in SAME_NAME.split()} | {"Not": "logical_not", "BitwiseNot": "bitwise_not"}

BINARY = {"Add": "add", "Sub": "sub", "Mul": "mul", "Sum": "add", "Max": "maximum", "Min": "minimum"}
BINARY |= {
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "MatMul": "matmul",
}
BINARY |= {prefix + name: "bitwise_" + name.lower() for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")}


def unary(method: str) -> Operator:
    def apply(x: Tensor) -> Tensor:
        return getattr(x, method)().cast(dtypes.bool if method == "isnan" else x.dtype)

    return Operator(apply)


def chained(method: str) -> Operator:
    def apply(*operands: Tensor) -> Tensor:
        return reduce(getattr(Tensor, method), operands)

    return Operator(apply)


OPERATORS.update({name: unary(method) for name, method in UNARY.items()})
OPERATORS.update({name: chained(method) for name, method in BINARY.items()})


@operator
def Constant(
    value: Value | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@operator
def ConstantOfShape(shape: Ints, value: Value | None = None, device: str | None = None) -> Tensor:
    number = Tensor(0.0, dtype=dtypes.float32) if value is None else to_tensor(value.reshape(()), device)
    return number.expand(shape)


@operator
def Range(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Tensor:
    first, stop, step = (to_host(bound).item() for bound in (start, limit, delta))
    return Tensor.arange(first, stop, step, dtype=dtype_of(code_of(start)))


@operator
def EyeLike(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    on_diagonal = Tensor.arange(rows)[:, None] + k == Tensor.arange(columns)
    return on_diagonal.cast(x.dtype if dtype is None else dtype_of(dtype))


LARGEST_FP8 = {dtypes.fp8e4m3: 448, dtypes.fp8e4m3fnuz: 240, dtypes.fp8e5m2: 57344, dtypes.fp8e5m2fnuz: 57344}


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """`x` as `dtype`, with what is too large for it at its limits."""
    if dtype in LARGEST_FP8:
        return x.cast(dtypes.float32).clip(-LARGEST_FP8[dtype], LARGEST_FP8[dtype]).cast(dtype)
    return x.cast(dtype) if dtypes.is_float(dtype) else x.clip(dtype.min, dtype.max).cast(dtype)


@operator
def Cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = dtype_of(to)
    return saturated(x, dtype) if saturate and dtype in LARGEST_FP8 else _core.cast_unsaturated(x, dtype)


@operator
def CastLike(x: Tensor, like: Value, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return Cast(x, code_of(like), saturate)


@operator
def BitCast(x: Tensor, to: int) -> Tensor:
    return x.bitcast(dtype_of(to))


@operator
def Div(a: Tensor, b: Tensor) -> Tensor:
    return a.div(b, rounding_mode=None if a.is_floating_point() else "trunc")


@operator
def Mod(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return a.fmod(b) if fmod else a % b


@operator
def Pow(a: Tensor, b: Tensor) -> Tensor:
    return (a**b).cast(a.dtype)


@operator
def Mean(*operands: Tensor) -> Tensor:
    return reduce(Tensor.add, operands) / len(operands)


@operator
def BitShift(a: Tensor, b: Tensor, direction: str) -> Tensor:
    return choose("direction", direction, {"LEFT": a.lshift, "RIGHT": a.rshift})(b)


@operator
def IsInf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf(bool(detect_positive), bool(detect_negative))


@operator
def Where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return condition.where(x, y)


@operator
def Clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return x if min is None and max is None else x.clip(min, max)


@operator
def LeakyRelu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@operator
def Elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x.elu(alpha)


@operator
def Celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x.celu(alpha)


@operator
def Gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return x.gelu(approximate)


def reduction(formula: Callable[[Tensor, Any, bool], Tensor]) -> Operator:
    def apply(x: Tensor, axes: Ints | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        wide = x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x  # squares and sums outgrow a half
        return formula(wide, axes or (() if noop_with_empty_axes else None), bool(keepdims)).cast(x.dtype)

    return Operator(apply)


def mean(x: Tensor, axes: Any, keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    total = x.sum(axes, keep, "uint64" if x.dtype.tin_name == "uint64" else "int64")  # a float would lose the low bits
    return total.div(max(x.numel() // max(total.numel(), 1), 1), rounding_mode="trunc")


REDUCTIONS: dict[str, Callable[[Tensor, Any, bool], Tensor]] = {
    "Sum": Tensor.sum,
    "Prod": Tensor.prod,
    "Max": Tensor.max,
    "Min": Tensor.min,
    "Mean": mean,
    "LogSumExp": Tensor.logsumexp,
    "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "L2": lambda x, axes, keep: (x if x.is_floating_point() else x.double()).square().sum(axes, keep).sqrt(),
    "SumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
    "LogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
}
OPERATORS.update({"Reduce" + name: reduction(formula) for name, formula in REDUCTIONS.items()})


def position_of(find: Callable[[Tensor, int, bool], Tensor]) -> Operator:
    def apply(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims)).long()
        return find(x, axis, bool(keepdims)).long()

    return Operator(apply)


def running(scan: Callable[[Tensor, int], Tensor], identity: float) -> Operator:
    def apply(x: Tensor, axis: int = 0, exclusive: int = 0, reverse: int = 0) -> Tensor:
        total = scan(x.flip(axis) if reverse else x, axis)
        if exclusive:
            total = total.pad([(1, -1) if i == axis % x.ndim else (0, 0) for i in range(x.ndim)], value=identity)
        return (total.flip(axis) if reverse else total).cast(x.dtype)

    return Operator(apply)


def over_classes(formula: Callable[[Tensor, int], Tensor]) -> Operator:
    def apply(x: Tensor, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return formula(x, -1 if axis is None else axis)
        return formula(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return Operator(apply)


def hardmax(x: Tensor, axis: int) -> Tensor:
    return x.transpose(axis, -1).argmax(-1).one_hot(x.shape[axis]).transpose(axis, -1).cast(x.dtype)


OPERATORS.update(
    ArgMax=position_of(Tensor.argmax),
    ArgMin=position_of(Tensor.argmin),
    CumSum=running(Tensor.cumsum, 0),
    CumProd=running(Tensor.cumprod, 1),
    LogCumSumExp=running(Tensor.logcumsumexp, -np.inf),
    Softmax=over_classes(Tensor.softmax),
    LogSoftmax=over_classes(Tensor.log_softmax),
    Hardmax=over_classes(hardmax),
)


@operator
def TopK(x: Tensor, k: int, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    values, positions = x.topk(k, axis, bool(largest))
    return values, positions.long()


@operator
def Gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    product = (a.transpose(-1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b) * alpha
    return (product if c is None or beta == 0 else product + c * beta).cast(a.dtype)


@operator
def Einsum(*operands: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation, *operands).cast(operands[0].dtype)


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, for the whole of `x`, for each position of an axis, or for each block along it."""
    if block_size:
        return parameter.repeat_interleave(block_size, axis).shrink_to(x.shape)
    return (
        parameter.reshape(()) if parameter.numel() == 1 else parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    )


@operator
def QuantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point is not None else dtype_of(output_dtype) if output_dtype else dtypes.uint8
    steps = (x / spread(scale, x, axis, block_size)).float()
    if not dtypes.is_float(dtype):
        steps = steps.round()
    if zero_point is not None:
        steps = steps + spread(zero_point, x, axis, block_size).float()
    return saturated(steps, dtype) if saturate or not dtypes.is_float(dtype) else _core.cast_unsaturated(steps, dtype)


@operator
def DequantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.float() if zero_point is None else x.float() - spread(zero_point, x, axis, block_size).float()
    return (steps * spread(scale, x, axis, block_size)).cast(dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator
def MatMulInteger(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    left = a.int() if a_zero is None else a.int() - (a_zero[:, None] if a_zero.ndim == 1 else a_zero).int()
    return left.matmul(b.int() if b_zero is None else b.int() - b_zero.int(), dtype="int32")


@operator
def QLinearMatMul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = (a_scale[:, None] if a_scale.ndim == 1 else a_scale) * b_scale / scale
    return saturated((MatMulInteger(a, b, a_zero, b_zero).float() * factor).round() + zero.float(), zero.dtype)
