"""A tensor's values as text, laid out as NumPy's default options would, without NumPy."""

from __future__ import annotations

import math
import struct

from . import _core
from .dtype import dtypes, strong_dtype

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .dtype import DType
    from .tensor import Tensor

MOST_ELEMENTS = 1000  # of a larger tensor only the edges are shown
EDGE = 3
LINE_WIDTH = 75
PLACES = 8


def outline(x: Tensor, remark: str = "") -> str:
    """All that can be said of `x` without computing it."""
    return f"<Tensor {x.shape} {x.dtype.tin_name} on {x.device}{remark and ': '}{remark}>"


def shortest(value: float, dtype: DType) -> float:
    """The decimal number with the fewest digits that rounds to `value` in `dtype`."""
    code = dtype.fmt or "f"
    for digits in range(9 if code in "ef" and math.isfinite(value) else 0):
        decimal = float(f"{value:.{digits}e}")
        try:
            if struct.unpack(code, struct.pack(code, decimal))[0] == value:
                return decimal
        except OverflowError:  # it was rounded up, past the largest number
            continue
    return value


def exponent_from(dtype: DType) -> float:
    """The size from which numbers get an exponent, since the dtype does not have all their digits."""
    return {"e": 1e3, "d": 1e8}.get(dtype.fmt or "f", 1e6)


def float_writer(values: list[float], dtype: DType, sign: str = "") -> Callable[[float], str]:
    """Writes any of `values` so that their points line up."""
    finite = [value for value in values if math.isfinite(value)]
    sizes = [abs(value) for value in finite if value] or [1.0]
    has_exponent = max(sizes) >= exponent_from(dtype) or shortest(min(sizes), dtype) < 1e-4
    has_exponent |= max(sizes) / min(sizes) > 1e3

    def parts(value: float) -> tuple[str, str, str]:
        texts = (f"{shortest(value, dtype):{sign}#.{n}{'e' if has_exponent else 'f'}}" for n in range(PLACES + 1))
        text = next((text for text in texts if float(text) == shortest(value, dtype)), None)
        mantissa, _, exponent = (text or f"{value:{sign}.{PLACES}{'e' if has_exponent else 'f'}}").partition("e")
        whole, _, fraction = mantissa.partition(".")
        return whole, fraction.rstrip("0"), exponent

    left, places, exponent_width = (max((len(parts(value)[i]) for value in finite), default=0) for i in range(3))
    right = places + (1 + exponent_width if has_exponent else 0)
    width = max([left + 1 + right, *(len(f"{value:{sign}}") for value in values if not math.isfinite(value))])

    def write(value: float) -> str:
        if not math.isfinite(value):
            return f"{value:{sign}}".rjust(width)
        whole, fraction, _ = parts(value)
        if not has_exponent:
            return f"{whole}.{fraction:<{places}}".rjust(width)
        mantissa, _, exponent = f"{value:{sign}#.{places}e}".partition("e")
        return f"{mantissa}e{int(exponent):+0{exponent_width}}".rjust(width)

    return write


def writer(values: list[Any], dtype: DType) -> Callable[[Any], str]:
    if isinstance(values[0], complex):
        part = dtypes.float32 if dtype.itemsize == 8 else dtypes.float64
        real = float_writer([value.real for value in values], part)
        imaginary = float_writer([value.imag for value in values], part, "+")
        return lambda z: real(z.real) + (imaginary(z.imag).rstrip() + "j").ljust(len(imaginary(z.imag)) + 1)
    if isinstance(values[0], float):
        return float_writer(values, dtype)
    width = len("False") if dtype is dtypes.bool else max(len(str(value)) for value in values)
    return lambda value: str(value).rjust(width)


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


def lay_out(rows: list[Any], cut: list[bool], write: Callable[[Any], str], comma: str, indent: int, width: int) -> str:
    """`cut` says of each axis whether its middle is missing. The text starts in column `indent` and ends by `width`."""
    is_innermost = len(cut) == 1
    items = [write(row) if is_innermost else lay_out(row, cut[1:], write, comma, indent + 1, width - 1) for row in rows]
    if cut[0]:
        items.insert(EDGE, "...")
    margin = " " * (indent + 1)
    if not is_innermost:
        return "[" + (comma + "\n" * (len(cut) - 1) + margin).join(items) + "]"
    lines = [margin + items[0]]
    for item in items[1:]:
        lines[-1] += comma
        if len(lines[-1]) + 1 + len(item) > width - 1:
            lines[-1:] = lines[-1].rstrip(), margin + item
        else:
            lines[-1] += " " + item
    return "[" + "\n".join(lines)[len(margin) :] + "]"


def values_text(x: Tensor, comma: str = "", indent: int = 0, width: int = LINE_WIDTH) -> str:
    """Computes the part of `x` that is shown. A symbolic size counts with the value that it is bound to."""
    dtype, shape = strong_dtype(x.dtype), [_core.dim_value(size) for size in x.shape]
    if not shape:
        return str(shortest(value, dtype) if isinstance(value := x.item(), float) else value)
    if 0 in shape:
        return "[]"
    if not all(isinstance(size, int) for size in x.shape):
        x = x[tuple(map(slice, shape))]
    cut = [size > 2 * EDGE and math.prod(shape) > MOST_ELEMENTS for size in shape]
    for axis, size in enumerate(shape):
        if cut[axis]:
            x = _core.narrow(x, axis, 0, EDGE).cat(_core.narrow(x, axis, size - EDGE, EDGE), dim=axis)
    rows = x.tolist()
    return lay_out(rows, cut, writer(list(leaves(rows)), dtype), comma, indent, width)


def is_readable(x: Tensor) -> bool:
    """Not while a JIT or a transform runs its function, nor if `x` depends on a placeholder or an unbound variable."""
    if _core.is_tracing():
        return False
    try:
        for size in x.shape:
            _core.dim_value(size)
    except _core.StateError:
        return False
    return _core.is_realized(x) or not any(_core.node_op(n) == "PARAM" for n in _core.node_toposort(x, False))


def as_str(x: Tensor) -> str:
    return values_text(x) if is_readable(x) else outline(x)


def as_repr(x: Tensor) -> str:
    """Debuggers and tracebacks call this on whatever they find, so it tells of a failure in place of raising it."""
    try:
        if not is_readable(x):
            return outline(x)
        values = values_text(x, ",", len("Tensor("), LINE_WIDTH - 1)
    except Exception as error:
        try:
            return outline(x, str(error))
        except _core.StateError:
            return "<Tensor before its __init__>"
    shape = f", shape={x.shape}" if "..." in values or (values == "[]" and x.ndim > 1) else ""
    device = "" if x.device in (None, "CPU") else f", device={x.device!r}"
    return f"Tensor({values}{shape}, dtype={x.dtype.tin_name}{device})"
