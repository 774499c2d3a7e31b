"""Factorizations and solutions. These ops report a bad matrix in `info`, from which PyTorch raises its own error."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from .. import _core
from ..dtype import dtypes
from ..tensor import Tensor
from .table import TABLE, check, formula, op

aten = torch.ops.aten
EARLIER_OPS = frozenset(TABLE)


def transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def identity(x: Tensor, rows: int, columns: int) -> Tensor:
    return Tensor.eye(rows, columns, x.dtype).expand(*x.shape[:-2], rows, columns)


def first_failure(failed: Tensor, check_errors: bool, message: str) -> Tensor:
    """LAPACK's `info`: the first position that failed, counted from 1, or else 0."""
    n = failed.shape[-1]
    info = (failed.any(-1).where(failed.argmax(-1) + 1, 0) if n else failed.sum(-1)).int()
    return _core.require(info, info == 0, info, message) if check_errors else info


@op("linalg_cholesky_ex")
def cholesky(x: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factor = x.cholesky(upper, check=False)
    return factor, first_failure(~(diagonal(factor) > 0), check_errors, "cholesky: a matrix is not positive definite")


@op("linalg_lu_factor_ex")
def lu_factor(x: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    check(pivot, "lu_factor: LU without pivoting is not implemented")
    lu, pivots = x.lu_factor()
    return lu, pivots.int() + 1, first_failure(diagonal(lu) == 0, check_errors, "a matrix is singular")


@op("lu_unpack")
def lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> tuple[Tensor, ...]:
    rows, rank, nothing = lu.shape[-2], min(lu.shape[-2:]), lu.flatten()[:0]
    lower, upper = lu[..., :rank].tril(-1) + identity(lu, rows, rank), lu[..., :rank, :].triu()
    swaps = nothing
    if unpack_pivots:
        swaps = ((pivots - 1).pivots_to_order(rows).unsqueeze(-2) == Tensor.arange(rows)[:, None]).cast(lu.dtype)
    return (swaps, lower, upper) if unpack_data else (swaps, nothing, nothing)


op("linalg_lu")(lambda x, pivot=True: lu_unpack(*lu_factor(x, pivot)[:2]))


@op("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return transposed(solve_triangular(transposed(a), transposed(b), not upper, True, unitriangular))
    return a.solve_triangular(b, upper, unitriangular, check=False)


@op("triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    x = solve_triangular(transposed(a) if transpose else a, b, upper != transpose, True, unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


def with_rows(x: Tensor, order: Tensor) -> Tensor:
    shape = (*torch.broadcast_shapes(x.shape[:-2], order.shape[:-1]), *x.shape[-2:])
    return x.expand(shape).gather(-2, order.unsqueeze(-1).expand(shape), out_of_range="ignore")


@op("linalg_lu_solve")
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return transposed(lu_solve(lu, pivots, transposed(b), True, not adjoint))
    order = (pivots - 1).pivots_to_order(lu.shape[-1])
    if not adjoint:
        return solve_triangular(lu, solve_triangular(lu, with_rows(b, order), False, True, True), True)
    x = solve_triangular(transposed(lu), solve_triangular(transposed(lu), b, False), True, True, True)
    return with_rows(x, order.argsort())


@op("linalg_inv_ex")
def inverse(x: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = lu_factor(x, True, check_errors)
    return lu_solve(lu, pivots, identity(x, *x.shape[-2:])), info


@op("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = transposed(factor) if upper else factor
    return solve_triangular(transposed(lower), solve_triangular(lower, b, False), True)


@op("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    lower = transposed(factor) if upper else factor
    half = lower.solve_triangular(identity(factor, *factor.shape[-2:]))
    return transposed(half) @ half


# These three also return LU factors, for their gradients. Those of a row-major matrix may be of its transpose, which
# depends on the op and on PyTorch's version.


@functools.cache
def factors_the_transpose(overload: Any) -> bool:
    with (
        torch._C._DisableTorchDispatch(),
        torch.utils._python_dispatch._disable_current_modes(),
        unset_fake_temporarily(),
    ):
        a = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float32, device="cpu")
        results = overload(a, a) if overload is aten._linalg_solve_ex.default else overload(a)
        return next(each for each in reversed(results) if each.ndim == 2)[0, 1].item() == 0


def factors_for(overload: Any, a: torch.Tensor, check_errors: bool = False) -> tuple[Any, ...]:
    check(a.ndim >= 2 and a.shape[-1] == a.shape[-2], f"{overload}: A must be batches of square matrices")
    flipped = a.is_contiguous() and factors_the_transpose(overload)
    return *aten.linalg_lu_factor_ex(a.mT if flipped else a, check_errors=check_errors), flipped


def signed_pivots(lu: torch.Tensor, pivots: torch.Tensor) -> torch.Tensor:
    values = lu.diagonal(0, -2, -1)
    return torch.where(pivots == torch.arange(1, lu.shape[-1] + 1, device=lu.device), values, -values)


def det(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    lu, pivots, *_ = factors_for(aten._linalg_det.default, a)
    return signed_pivots(lu, pivots).prod(-1), lu, pivots


def slogdet(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    lu, pivots, *_ = factors_for(aten._linalg_slogdet.default, a)
    values = signed_pivots(lu, pivots)
    return values.sign().prod(-1), values.abs().log().sum(-1), lu, pivots


def solve(a: torch.Tensor, b: torch.Tensor, left: bool = True, check_errors: bool = False) -> tuple[torch.Tensor, ...]:
    lu, pivots, info, flipped = factors_for(aten._linalg_solve_ex.default, a, check_errors)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = aten.linalg_lu_solve(lu, pivots, b.unsqueeze(-1) if is_vector else b, left=left, adjoint=flipped)
    return x.squeeze(-1) if is_vector else x, lu, pivots, info


formula("_linalg_det", det)
formula("_linalg_slogdet", slogdet)
formula("_linalg_solve_ex", solve)
op("linalg_matrix_exp")(Tensor.matrix_exp)

# Orthogonal factors.


@op("_linalg_eigh")
def eigh(x: Tensor, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    values, vectors = x.eigh(upper=UPLO.upper() == "U")
    return values, vectors if compute_v else x.flatten()[:0]


@op("_linalg_svd")
def svd(x: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None) -> tuple[Tensor, ...]:
    u, values, vt = x.svd(full_matrices)
    return (u, values, vt) if compute_uv else (x.flatten()[:0], values, x.flatten()[:0])


@op("linalg_qr")
def qr(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    check(mode in ("reduced", "complete", "r"), f"qr received unrecognized mode {mode!r}")
    (q, r), kept = x.qr(), x.shape[-2] if mode == "complete" else min(x.shape[-2:])
    return x.flatten()[:0] if mode == "r" else q[..., :kept], r[..., :kept, :]


@op("linalg_pinv.atol_rtol_tensor")
def pseudoinverse(x: Tensor, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if hermitian:
        values, u = x.eigh()
        vt = transposed(u)
    else:
        u, values, vt = x.svd(full_matrices=False)
    if rtol is None:
        rtol = 2.0 ** -dtypes.finfo(x.dtype)[1] * max(x.shape[-2:])
        rtol = rtol if atol is None else (atol > 0).where(0, rtol)
    limit = (values.abs().max(-1) * rtol).maximum(0 if atol is None else atol).unsqueeze(-1)
    return transposed(vt) * (values.abs() > limit).where(1 / values, 0).unsqueeze(-2) @ transposed(u)


def reflected(reflectors: Tensor, scales: Tensor, x: Tensor, backwards: bool) -> Tensor:
    """`x` after each of the reflections that LAPACK keeps below a diagonal."""
    normals = reflectors.tril(-1) + identity(reflectors, *reflectors.shape[-2:])
    for i in range(scales.shape[-1])[:: -1 if backwards else 1]:
        normal = normals[..., i : i + 1]
        x = (x - scales[..., i, None, None] * normal * (transposed(normal) @ x)).contiguous()
    return x


op("linalg_householder_product")(lambda x, scales: reflected(x, scales, identity(x, *x.shape[-2:]), True))


@op("ormqr")
def times_q(reflectors: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if left:
        return reflected(reflectors, scales, x, backwards=not transpose)
    return transposed(reflected(reflectors, scales, transposed(x), backwards=transpose))


# All of the above, which take a step for each row of their first argument.
FACTORIZATIONS = frozenset(TABLE) - EARLIER_OPS
