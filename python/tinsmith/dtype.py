"""Element types. The C library defines them and how they combine; these are their Python names."""

from __future__ import annotations

import builtins
import functools
import os

from . import _core
from .context import Option

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeAlias

ConstType: TypeAlias = float | int | bool
PyConst: TypeAlias = ConstType
DTypeLike: TypeAlias = "str | DType"


class DType:
    """An element type. There is one instance of each, in `dtypes`."""

    __slots__ = ("_short_name", "bitsize", "fmt", "itemsize", "name", "priority", "tin_name")

    def __init__(self, tin_name: str, short_name: str, name: str, priority: int, bitsize: int, fmt: str | None) -> None:
        self.tin_name = tin_name  # the C library's name, which is NumPy's too where it has the type
        self._short_name = short_name
        self.name = name
        self.priority = priority
        self.bitsize = bitsize
        self.itemsize = bitsize // 8
        self.fmt = fmt  # the struct module's code

    @property
    def min(self) -> Any:
        """The least value: minus infinity for a float type."""
        if dtypes.is_int(self):
            return 0 if dtypes.is_unsigned(self) else -(2 ** (self.bitsize - 1))
        return -float("inf") if dtypes.is_float(self) else False

    @property
    def max(self) -> Any:
        """The greatest value: infinity for a float type."""
        if dtypes.is_int(self):
            return 2**self.bitsize - 1 + self.min
        return float("inf") if dtypes.is_float(self) else True

    def const(self, value: ConstType) -> ConstType:
        """`value` as the kind of Python number that this type holds."""
        if dtypes.is_float(self):
            return float(value) if self is dtypes.weakfloat else _round_to(self, value)
        return bool(value) if self is dtypes.bool else int(value)

    def scalar(self) -> DType:
        return self

    def __lt__(self, other: DType) -> bool:
        return (self.priority, self.bitsize, self.name) < (other.priority, other.bitsize, other.name)

    def __repr__(self) -> str:
        return f"dtypes.{self._short_name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return to_dtype, (self.tin_name,)


class DTypes:
    """Every dtype, groups of them, and questions about them."""

    void = DType("void", "void", "void", -1, 0, None)
    bool = DType("bool", "bool", "bool", 0, 1, "?")
    bool.itemsize = 1
    int8 = char = DType("int8", "char", "signed char", 1, 8, "b")
    uint8 = uchar = DType("uint8", "uchar", "unsigned char", 2, 8, "B")
    int16 = short = DType("int16", "short", "short", 3, 16, "h")
    uint16 = ushort = DType("uint16", "ushort", "unsigned short", 4, 16, "H")
    int32 = int = DType("int32", "int", "int", 5, 32, "i")
    uint32 = uint = DType("uint32", "uint", "unsigned int", 6, 32, "I")
    int64 = long = DType("int64", "long", "long", 7, 64, "q")
    uint64 = ulong = DType("uint64", "ulong", "unsigned long", 8, 64, "Q")
    fp8e4m3 = DType("fp8e4m3", "fp8e4m3", "float8_e4m3", 10, 8, None)
    fp8e5m2 = DType("fp8e5m2", "fp8e5m2", "float8_e5m2", 11, 8, None)
    fp8e4m3fnuz = DType("fp8e4m3fnuz", "fp8e4m3fnuz", "float8_e4m3fnuz", 10, 8, None)
    fp8e5m2fnuz = DType("fp8e5m2fnuz", "fp8e5m2fnuz", "float8_e5m2fnuz", 11, 8, None)
    float16 = half = DType("float16", "half", "half", 12, 16, "e")
    bfloat16 = DType("bfloat16", "bfloat16", "__bf16", 13, 16, None)
    float32 = float = DType("float32", "float", "float", 14, 32, "f")
    float64 = double = DType("float64", "double", "double", 15, 64, "d")
    complex64 = cfloat = DType("complex64", "complex64", "complex64", 16, 64, None)
    complex128 = cdouble = DType("complex128", "complex128", "complex128", 17, 128, None)
    weakint = DType("weakint", "weakint", "weakint", 0, 800, None)
    weakfloat = DType("weakfloat", "weakfloat", "weakfloat", 9, 800, None)

    fp8_ocp = (fp8e4m3, fp8e5m2)
    fp8_fnuz = (fp8e4m3fnuz, fp8e5m2fnuz)
    fp8s = fp8_ocp + fp8_fnuz
    floats = (*fp8s, float16, bfloat16, float32, float64)
    int8s = (uint8, int8)
    int16s = (uint16, int16)
    int32s = (uint32, int32)
    int64s = (uint64, int64)
    uints = (uint8, uint16, uint32, uint64)
    sints = (int8, int16, int32, int64)
    ints = uints + sints
    weaks = (weakint, weakfloat)
    complexes = (complex64, complex128)
    all = (*floats, *ints, bool)  # of the real types, as in tinygrad

    @property
    def default_float(self) -> DType:
        return BY_CODE[_core.option_get("DEFAULT_FLOAT")]

    @default_float.setter
    def default_float(self, dtype: DTypeLike) -> None:
        DEFAULT_FLOAT.value = dtype

    @property
    def default_int(self) -> DType:
        return BY_CODE[_core.option_get("DEFAULT_INT")]

    @default_int.setter
    def default_int(self, dtype: DTypeLike) -> None:
        DEFAULT_INT.value = dtype

    @staticmethod
    def is_float(x: DType) -> builtins.bool:
        return x in DTypes.floats or x is DTypes.weakfloat

    @staticmethod
    def is_complex(x: DType) -> builtins.bool:
        return x in DTypes.complexes

    @staticmethod
    def is_int(x: DType) -> builtins.bool:
        return x in DTypes.ints or x is DTypes.weakint

    @staticmethod
    def is_unsigned(x: DType) -> builtins.bool:
        return x in DTypes.uints

    @staticmethod
    def is_bool(x: DType) -> builtins.bool:
        return x is DTypes.bool

    @staticmethod
    def min(dtype: DType) -> Any:
        return dtype.min

    @staticmethod
    def max(dtype: DType) -> Any:
        return dtype.max

    @staticmethod
    def finfo(dtype: DType) -> tuple[builtins.int, builtins.int]:
        """The bits of the exponent and of the mantissa."""
        if dtype not in DTypes.floats:
            raise ValueError(f"{dtype} is not a floating point type")
        exponent = dict(zip(DTypes.floats, (4, 5, 4, 5, 5, 8, 8, 11)))[dtype]
        return exponent, dtype.bitsize - 1 - exponent

    @staticmethod
    def from_py(x: object) -> DType:
        """The dtype that a tensor made from the number or list `x` has."""
        if isinstance(x, list | tuple):
            return strong_dtype(max(map(DTypes.from_py, x), default=dtypes.weakfloat))
        for kind, dtype in (
            (bool, dtypes.bool),
            (int, dtypes.weakint),
            (float, dtypes.weakfloat),
            (complex, dtypes.complex64),
        ):
            if isinstance(x, kind):
                return dtype
        raise _core.BadTypeError(f"could not infer the dtype of {x!r}")


dtypes = DTypes()

DTYPES_DICT = {name: dtype for name, dtype in vars(DTypes).items() if dtype in dtypes.all}
INVERSE_DTYPES_DICT = {dtype.name: dtype._short_name for dtype in (*dtypes.all, *dtypes.weaks, dtypes.void)}

# Users see the type of sizes as a weak integer.
BY_CODE: tuple[DType, ...] = tuple(
    getattr(DTypes, name, dtypes.weakint if name == "index" else dtypes.void) for name in _core.dtype_names()
)
CODES: dict[DTypeLike, int] = {dtype: _core.dtype_names().index(dtype.tin_name) for dtype in set(BY_CODE)}
CODES.update({name: CODES[dtype] for name, dtype in DTYPES_DICT.items()})


class UnknownDTypeError(AttributeError, TypeError):
    """Something that names no dtype."""


def to_dtype(dtype: DTypeLike) -> DType:
    """A DType, given one or its name."""
    found = getattr(dtypes, dtype.lower(), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, DType):
        raise UnknownDTypeError(f"{dtype!r} is not a dtype; use one of `dtypes`, or its name")
    return found


class DefaultDType(Option):
    """An option that holds a dtype. Its environment variable holds a name."""

    def __init__(self, key: str, allowed: tuple[DType, ...]) -> None:
        super().__init__(key)
        self._allowed = allowed
        if os.environ.get(key):
            self.value = os.environ[key]

    def _get(self) -> str:
        return BY_CODE[super()._get()].tin_name

    def _parse(self, value: DTypeLike) -> int:
        dtype: Any = getattr(dtypes, value.lower(), None) if isinstance(value, str) else value
        if not any(dtype is allowed for allowed in self._allowed):
            raise _core.BadValueError(f"{self.key} cannot be {value!r}")
        return CODES[dtype]


class OptionalDType(DefaultDType):
    """One that is off at None or 0."""

    def _get(self) -> Any:
        return super()._get() if _core.option_get(self.key) else None

    def _parse(self, value: Any) -> int:
        return 0 if value in (None, 0, "0") else super()._parse(value)


AUTOCAST = OptionalDType("AUTOCAST", (dtypes.float16, dtypes.bfloat16, dtypes.float32))
DEFAULT_FLOAT = DefaultDType("DEFAULT_FLOAT", dtypes.floats)
DEFAULT_INT = DefaultDType("DEFAULT_INT", dtypes.ints)


def least_upper_dtype(*ds: DType) -> DType:
    """The least type that all of `ds` promote to."""
    return functools.reduce(_core.promote, ds)


def least_upper_float(dt: DType) -> DType:
    """The type in which `exp` and its kind compute `dt`."""
    if dt in dtypes.weaks:
        return dtypes.weakfloat
    return dt if dtypes.is_float(dt) else dtypes.default_float


def strong_dtype(dtype: DType) -> DType:
    """The type as which `dtype` is stored: the default one for a weak type."""
    if dtype is dtypes.weakint:
        return dtypes.default_int
    return dtypes.default_float if dtype is dtypes.weakfloat else dtype


def weak_dtype(dtype: DType) -> DType:
    """The type of a Python number of the same kind."""
    return dtypes.weakfloat if dtypes.is_float(dtype) else dtypes.weakint if dtypes.is_int(dtype) else dtype


def sum_acc_dtype(dt: DType) -> DType:
    """The type in which elements of `dt` add up."""
    narrowest = dtypes.float32 if dtypes.is_float(dt) else dtypes.uint32 if dtypes.is_unsigned(dt) else dtypes.int32
    return least_upper_dtype(dt, narrowest)


def can_lossless_cast(dt0: DType, dt1: DType) -> bool:
    """Whether `dt1` holds every value of `dt0` exactly."""
    if dt0 is dt1 or dt0 is dtypes.bool:
        return True
    if dt1 not in dtypes.floats:
        return dtypes.is_int(dt0) and dtypes.is_int(dt1) and dt1.min <= dt0.min and dt0.max <= dt1.max
    exponent, mantissa = dtypes.finfo(dt1)
    if dt0 in dtypes.floats:
        return dt0.bitsize < dt1.bitsize and dtypes.finfo(dt0)[0] <= exponent and dtypes.finfo(dt0)[1] <= mantissa
    return dt0.bitsize <= mantissa


def _round_to(dtype: DType, value: ConstType) -> Any:
    return _core.from_nested([value], dtype, "INTERP").item()


# For each dtype, the function that rounds or wraps a Python number as a cast to it does.
truncate: dict[DType, Callable[[ConstType], Any]] = {dtype: functools.partial(_round_to, dtype) for dtype in dtypes.all}
float_to_fp16 = truncate[dtypes.float16]
float_to_bf16 = truncate[dtypes.bfloat16]


def float_to_fp8(x: float, dtype: DType) -> int:
    """The bits of `x` as the fp8 type `dtype`."""
    return _core.from_nested([x], dtype, "INTERP").bitcast(dtypes.uint8).item()


def fp8_to_float(x: int, dtype: DType) -> float:
    """The value of the bits `x` of the fp8 type `dtype`."""
    return _core.from_nested([x], dtypes.uint8, "INTERP").bitcast(dtype).item()


def _to_np_dtype(dtype: DType) -> Any:
    """NumPy's scalar type for `dtype`: float32 for the floats that it lacks."""
    import numpy as np

    if dtype.fmt is None and dtype not in dtypes.complexes:
        return np.float32 if dtype in dtypes.floats else None
    return np.dtype(dtype.tin_name).type


def _from_np_dtype(npdtype: Any) -> DType:
    import numpy as np

    return to_dtype(np.dtype(npdtype).name)


def _torch_name(dtype: DType) -> str:
    if dtype is dtypes.fp8e4m3:
        return "float8_e4m3fn"
    return dtype.name if dtype in dtypes.fp8s else dtype.tin_name


def _to_torch_dtype(dtype: DType) -> Any:
    import torch

    return getattr(torch, _torch_name(dtype), None)


def _from_torch_dtype(torchdtype: Any) -> DType:
    return {f"torch.{_torch_name(dtype)}": dtype for dtype in dtypes.all + dtypes.complexes}[str(torchdtype)]
