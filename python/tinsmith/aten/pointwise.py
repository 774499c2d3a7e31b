"""Elementwise ops, with PyTorch's promotion."""

from __future__ import annotations

import math
import operator
from typing import Any

from .. import _core
from ..dtype import DType, dtypes
from ..tensor import Tensor
from .table import TABLE, Function, adjoint, as_float, op, result_type, to_type, widened, working_type


def later_operand(x: Any, dtype: DType) -> Any:
    """A number stays one, so that ops can see a constant exponent. Past int64, as a hash's multiplier is, it wraps."""
    if isinstance(x, int) and x > dtypes.int64.max:
        x = Tensor(x)
    return to_type(x, dtype) if isinstance(x, Tensor) else x


def promoted(function: Function, operands: int, to_float: bool = False) -> Function:
    """`function`, with its first arguments brought to one dtype, which its result has too."""

    def promoting(*args: Any, **kwargs: Any) -> Tensor:
        dtype = result_type(*args[:operands])
        dtype = as_float(dtype) if to_float else dtype
        working = working_type(dtype)
        first, *others = args[:operands]
        others = [later_operand(x, working) for x in others]
        return to_type(function(to_type(first, working), *others, *args[operands:], **kwargs), dtype)

    return promoting


def dividing(name: str, function: Function) -> Function:
    """`function`, for which an integer divisor of 0 is a fault."""

    def divide(a: Tensor, b: Any, **options: Any) -> Tensor:
        if not a.is_floating_point() and a.numel() != 0 and not (isinstance(b, int) and b != 0):
            b = to_type(b, a.dtype)
            b = _core.require(b, b != 0, b, f"ZeroDivisionError: {name}: an integer divisor cannot be 0")
        return function(a, b, **options)

    return divide


def comparison(function: Function) -> Function:
    def compare(a: Any, b: Any) -> Tensor:
        dtype = result_type(a, b)
        # An integer that the dtype cannot hold must not wrap.
        if isinstance(b, int) and dtype not in dtypes.complexes and not dtype.min <= b <= dtype.max:
            dtype = dtypes.int64
        return function(to_type(a, dtype), to_type(b, dtype))

    return compare


def logical(function: Function) -> Function:
    return lambda a, b: function(a.bool(), b.bool())


def scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


for name in ["abs", "neg", "sign", "ceil", "floor", "trunc", "round", "relu", "bitwise_not", "logical_not", "isnan"]:
    op(name)(getattr(Tensor, name))
for name in ["isinf", "silu", "mish", "hardswish", "hardsigmoid", "leaky_relu", "celu"]:
    op(name)(getattr(Tensor, name))
for name in ["sqrt", "rsqrt", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "sigmoid"]:
    op(name)(promoted(getattr(Tensor, name), 1, to_float=True))
for name in ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]:
    op(name)(promoted(getattr(Tensor, name), 1, to_float=True))
for name in ["mul", "pow", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"]:
    op(name)(promoted(getattr(Tensor, name), 2))
for name in ["div", "atan2", "copysign", "logaddexp"]:
    op(name)(promoted(getattr(Tensor, name), 2, to_float=True))
for name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    op(name)(comparison(getattr(Tensor, name)))

op("add")(promoted(lambda a, b, alpha=1: a + scaled(b, alpha), 2))
op("sub")(promoted(lambda a, b, alpha=1: a - scaled(b, alpha), 2))
op("rsub")(promoted(lambda a, b, alpha=1: b - scaled(a, alpha), 2))
op("floor_divide")(promoted(dividing("floor_divide", operator.floordiv), 2))
op("remainder")(promoted(dividing("remainder", operator.mod), 2))
op("fmod")(promoted(dividing("fmod", Tensor.fmod), 2))
op("bitwise_left_shift", "__lshift__")(promoted(operator.lshift, 2))
op("bitwise_right_shift", "__rshift__")(promoted(operator.rshift, 2))
op("logical_and")(logical(operator.and_))
op("logical_or")(logical(operator.or_))
op("logical_xor")(logical(operator.xor))
op("lerp")(promoted(Tensor.lerp, 3))
op("addcmul")(promoted(lambda x, a, b, value=1: x + scaled(a, value) * b, 3))
op("addcdiv")(promoted(lambda x, a, b, value=1: x + scaled(a, value) / b, 3))
# Dynamo spells a write with a tensor for `alpha` or `value` as this op, which Inductor defines.
TABLE.by_name["prims.fma.default"] = promoted(lambda a, b, c: a * b + c, 3)
op("round.decimals")(promoted(lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals, 1))
op("signbit")(lambda x: Tensor(1.0).copysign(x.float() if x.dtype is not dtypes.float64 else x) < 0)
op("gelu")(lambda x, approximate="none": x.gelu(approximate))
op("log_sigmoid_forward")(lambda x: (x.logsigmoid(), x.flatten()[:0]))


@op("div.Tensor_mode", "div.Scalar_mode")
def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    return promoted(dividing("div", Tensor.div), 2, to_float=rounding_mode is None)(a, b, rounding_mode=rounding_mode)


@op("where.self")
def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    dtype = result_type(a, b)
    return condition.where(to_type(a, dtype), to_type(b, dtype))


@op("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return x.masked_fill(mask, to_type(value, x.dtype))


@op("clamp", "clamp_min")
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    dtype = result_type(*(operand for operand in (x, low, high) if operand is not None))
    return to_type(x, dtype).clamp(*(None if bound is None else to_type(bound, dtype) for bound in (low, high)))


op("clamp_max")(lambda x, high: clamp(x, None, high))
op("hardtanh")(lambda x, low=-1, high=1: to_type(clamp(x, low, high), x.dtype))


@op("_assert_async", "_assert_async.msg")
def assertion(condition: Tensor, message: str = "an assertion on a tensor failed") -> Tensor:
    """The op has no result. This one is true, or a fault when it is computed."""
    holds = condition.reshape(()).bool()
    return _core.require(holds, holds, holds, message)


@op("threshold_backward")
def threshold_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return (x <= threshold).where(0, gradient)


@op("gelu_backward")
def gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return to_type(adjoint(lambda x: x.gelu(approximate), widened(gradient), widened(x))[0], x.dtype)


op("silu_backward")(promoted(lambda gradient, x: adjoint(Tensor.silu, gradient, x)[0], 2))
op("hardshrink_backward")(lambda gradient, x, limit: (x.abs() <= limit).where(0, gradient))
op("log_sigmoid_backward")(promoted(lambda gradient, x, buffer: gradient * (-x).sigmoid(), 2))
op("tanh_backward")(promoted(lambda gradient, y: gradient * (1 - y * y), 2))
op("sigmoid_backward")(promoted(lambda gradient, y: gradient * y * (1 - y), 2))
op("fmax")(promoted(lambda a, b: a.isnan().where(b, b.isnan().where(a, a.maximum(b))), 2))
op("fmin")(promoted(lambda a, b: a.isnan().where(b, b.isnan().where(a, a.minimum(b))), 2))


@op("angle")
def angle(x: Tensor) -> Tensor:
    if dtypes.is_complex(x.dtype):
        return x.angle()
    return promoted(lambda x: x.isnan().where(x, (x < 0).where(math.pi, x.const_like(0))), 1, to_float=True)(x)
