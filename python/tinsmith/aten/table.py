"""The table from ATen overloads to functions over Tinsmith tensors, and PyTorch's rules for dtypes.

A function of the table takes the op's arguments, with Tensors and DTypes in place of PyTorch's, and without those that
say where a result lives (PLACEMENT). It changes nothing: for an in-place op it returns the new value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _core
from ..dtype import DType, _to_torch_dtype, dtypes
from ..tensor import Tensor
from ..transforms import with_gradients
from ..uop.ops import UOp

Function = Callable[..., Any]


class Table(dict[Any, Function]):
    """Also has ops of other libraries, by name: such an op exists only once its library is imported."""

    def __init__(self) -> None:
        self.by_name: dict[str, Function] = {}

    def __missing__(self, overload: Any) -> Function:
        return self.by_name[str(overload)]

    def __contains__(self, overload: Any) -> bool:
        return super().__contains__(overload) or str(overload) in self.by_name

    def get(self, overload: Any, default: Any = None) -> Any:
        return self[overload] if overload in self else default  # noqa: SIM401


TABLE = Table()
# Ops that are other PyTorch ops under another name, and that PyTorch has no decomposition for. These take its tensors.
FORMULAS: dict[Any, Function] = {}

PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
USUAL_OVERLOADS = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")

TO_TORCH = {dtype: _to_torch_dtype(dtype) for dtype in dtypes.all + dtypes.complexes}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
NARROW_FLOATS = frozenset((*dtypes.fp8s, dtypes.float16, dtypes.bfloat16))
# Promotion never goes down this order.
CATEGORY = {dtype: 2 if dtypes.is_float(dtype) else int(dtype is not dtypes.bool) for dtype in dtypes.all}
CATEGORY |= dict.fromkeys(dtypes.complexes, 3)

# The ops whose functions hold for complex tensors too. Others may leave out a conjugate, so they count as uncovered.
COMPLEX_OPS = """
    complex polar view_as_real view_as_complex _conj_physical sgn angle abs _fft_c2c _fft_r2c _fft_c2r
    add sub rsub mul div neg reciprocal pow addcmul addcdiv lerp eq ne isnan isinf where masked_fill logical_not
    sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh sigmoid
    sum mean cumsum mm bmm mv dot addmm baddbmm any all
    empty empty_strided empty_permuted zeros _efficientzerotensor ones empty_like zeros_like zero ones_like
    full full_like fill scalar_tensor eye _to_copy copy clone alias detach lift_fresh lift_fresh_copy
    view _unsafe_view _reshape_alias permute unsqueeze squeeze diagonal expand t transpose unfold select slice split
    split_with_sizes unbind flip repeat tril triu roll cat constant_pad_nd reflection_pad1d replication_pad1d
    slice_scatter select_scatter diagonal_scatter slice_backward select_backward diagonal_backward unfold_backward
    index index_select gather index_put _index_put_impl index_add scatter_add im2col col2im
"""


@functools.cache
def has_kernel(overload: Any, key: str) -> bool:
    name = overload.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def overloads_of(name: str) -> list[Any]:
    """The overloads that "add" or "sum.dim_IntList" stands for, but for those that PyTorch always decomposes."""
    packet_name, _, overload_name = name.partition(".")
    packet = getattr(torch.ops.aten, packet_name, None)
    found = [getattr(packet, each, None) for each in ([overload_name] if overload_name else USUAL_OVERLOADS)]
    dispatched = [each for each in found if each is not None and torch._C._dispatch_has_kernel(each.name())]
    return [each for each in dispatched if not has_kernel(each, "CompositeImplicitAutograd")]


def op(*names: str) -> Callable[[Function], Function]:
    """Enters a function in the table."""

    def enter(function: Function) -> Function:
        TABLE.update((overload, function) for name in names for overload in overloads_of(name))
        return function

    return enter


def formula(name: str, function: Function) -> None:
    FORMULAS.update((overload, function) for overload in overloads_of(name))


def written_arguments(overload: Any) -> list[Any]:
    return [each for each in overload._schema.arguments if each.alias_info and each.alias_info.is_write]


@functools.cache
def takes_complex(overload: Any) -> bool:
    return overload.overloadpacket.__name__ in COMPLEX_OPS.split()


def from_torch_dtype(dtype: torch.dtype) -> DType:
    if dtype not in FROM_TORCH:
        raise NotImplementedError(f"Tinsmith has no {dtype}")
    return FROM_TORCH[dtype]


def default_float() -> DType:
    return FROM_TORCH[torch.get_default_dtype()]


def dtype_of(value: Any) -> DType:
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, UOp):  # a size, or a float that follows from one
        return default_float() if dtypes.is_float(value.dtype) else dtypes.int64
    if isinstance(value, complex):
        return _core.promote(dtypes.complex64, default_float())
    return dtypes.bool if isinstance(value, bool) else dtypes.int64 if isinstance(value, int) else default_float()


def result_type(*operands: Any) -> DType:
    """PyTorch's promotion: numbers yield to tensors of rank 0, and those to the rest, within a category."""
    tiers: list[DType | None] = [None, None, None]
    for operand in operands:
        tier = 2 if not isinstance(operand, Tensor) else 0 if operand.ndim else 1
        dtype, so_far = dtype_of(operand), tiers[tier]
        tiers[tier] = dtype if so_far is None or so_far is dtype else _core.promote(so_far, dtype)
    first, *others = filter(None, tiers)
    dtype = max((first, *others), key=CATEGORY.__getitem__) if others else first
    # A complex operand of a later tier takes the precision of the floats.
    return _core.promote(first, dtypes.complex64) if (CATEGORY[first], CATEGORY[dtype]) == (2, 3) else dtype


def as_float(dtype: DType) -> DType:
    return dtype if CATEGORY[dtype] >= 2 else default_float()


def working_type(dtype: DType) -> DType:
    """The type in which PyTorch computes with `dtype`."""
    return dtypes.float32 if dtype in NARROW_FLOATS else dtype


def to_type(value: Any, dtype: DType) -> Tensor:
    if isinstance(value, UOp):
        return to_type(Tensor(value).cast(dtypes.float64 if dtypes.is_float(value.dtype) else dtypes.int64), dtype)
    if not isinstance(value, Tensor):
        return _core.from_number(value, dtype)
    if value.dtype is dtype:
        return value
    if value.dtype in dtypes.complexes and CATEGORY[dtype] in (1, 2):
        return to_type(value.real, dtype)
    if dtype not in dtypes.fp8s:
        return value.cast(dtype)
    # PyTorch saturates in one type alone, and there even the infinities.
    return (
        value.float().clamp(-448, 448).cast(dtype) if dtype is dtypes.fp8e4m3 else _core.cast_unsaturated(value, dtype)
    )


def widened(x: Tensor) -> Tensor:
    return to_type(x, working_type(x.dtype))


def filled(shape: Sequence[int], value: Any, dtype: DType) -> Tensor:
    return to_type(value, dtype).expand(shape)


def adjoint(function: Function, gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
    """What `gradient`, of the result of `function(*inputs)`, sends back to each input. Backward ops are made so."""
    leaves = [x.detach() for x in inputs]
    return with_gradients(function)(*leaves).gradient(*leaves, gradient=gradient)


@functools.cache
def decompositions() -> dict[Any, Function]:
    """Formulas in other PyTorch ops, most of them PyTorch's own, for the ops that the table lacks."""
    known = {**FORMULAS, **torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions().materialize()}
    return {overload: function for overload, function in known.items() if overload not in TABLE}


def check(holds: object, message: str = "an assertion on a tensor failed") -> None:
    if not holds:
        raise RuntimeError(message)


def uncovered(overload: Any) -> NotImplementedError:
    return NotImplementedError(
        f"Tinsmith does not cover {overload}; set TINSMITH_CPU_FALLBACK=1 to run such ops in PyTorch on the CPU"
    )
