"""Special functions, and ops on the bits of floats."""

from __future__ import annotations

from ..dtype import dtypes
from ..tensor import Tensor
from .pointwise import promoted
from .table import Function, op, result_type, to_type

BITS_OF_SIZE = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}

for name in ["erfc", "erfinv", "lgamma", "digamma", "i0"]:
    op(name)(promoted(getattr(Tensor, name), 1, to_float=True))
for name in ["erfcx", "log_ndtr", "ndtri", "i0e", "i1", "i1e"]:
    op(f"special_{name}")(promoted(getattr(Tensor, name), 1, to_float=True))
op("special_modified_bessel_i0")(promoted(Tensor.i0, 1, to_float=True))
op("special_modified_bessel_i1")(promoted(Tensor.i1, 1, to_float=True))
op("special_spherical_bessel_j0")(promoted(lambda x: (x == 0).where(1, x.isinf().where(0, x.sin() / x)), 1, True))
op("special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar")(promoted(Tensor.zeta, 2, to_float=True))
op("hypot")(promoted(Tensor.hypot, 2))
op("polygamma")(lambda n, x: promoted(Tensor.polygamma, 1, to_float=True)(x, n))


def chebyshev(kind: str, shifted: bool) -> Function:
    return promoted(lambda x, n: (2 * x - 1 if shifted else x).chebyshev(n, kind), 2, to_float=True)


for kind in "tuvw":
    for prefix in ("", "shifted_"):
        name = f"special_{prefix}chebyshev_polynomial_{kind}"
        op(name, f"{name}.x_scalar", f"{name}.n_scalar")(chebyshev(kind, shifted=bool(prefix)))


@op("nextafter")
def nextafter(x: Tensor, goal: Tensor) -> Tensor:
    """Floats of one sign are in the order of their bits."""
    dtype = result_type(x, goal)
    x, goal, bits = to_type(x, dtype), to_type(goal, dtype), BITS_OF_SIZE[dtype.itemsize]
    outwards = (x == 0) | ((x < goal) == (x > 0))
    size = (x.abs().bitcast(bits) & bits.max) + outwards.where(1, -1)
    stepped = size.bitcast(dtype) * ((x == 0).where(goal, x) < 0).where(-1, 1)
    return (x.isnan() | goal.isnan()).where(x + goal, (x == goal).where(goal, stepped))


@op("frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x if x.dtype is dtypes.float64 else x.float()
    (exponent_bits, fraction_bits), bits = dtypes.finfo(wide.dtype), BITS_OF_SIZE[wide.dtype.itemsize]
    is_small = wide.abs() < 2.0**-64  # and perhaps subnormal
    pattern = is_small.where(wide * 2.0**64, wide).bitcast(bits)
    exponent = ((pattern & bits.max) >> fraction_bits) - (2 ** (exponent_bits - 1) - 2)
    fraction = to_type((pattern - (exponent << fraction_bits)).bitcast(wide.dtype), x.dtype)
    is_usual = wide.isfinite() & (wide != 0)
    return is_usual.where(fraction, x), is_usual.where(exponent - is_small.where(64, 0), 0).int()
