"""Values from Python, NumPy and DLPack into tensors, and back out."""

from __future__ import annotations

import functools
import math
import sys

from . import _core
from .dtype import DType, dtypes, strong_dtype, to_dtype

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    import numpy as np

    from .tensor import Tensor


def is_numpy(data: object) -> bool:
    """Whether `data` is a NumPy array or scalar, without importing NumPy to find out."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(data, (numpy.ndarray, numpy.generic))


def plain_lists(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [plain_lists(item) for item in data]
    if isinstance(data, _core.Handle):
        raise _core.BadTypeError("Tensor: the list holds tensors; write Tensor.stack(tensors)")
    return data.tolist() if is_numpy(data) else data


def from_lists(data: Any, dtype: DType | None, device: str | None) -> Tensor:
    try:
        return _core.from_nested(data, dtype, device)
    except _core.BadTypeError:
        pass  # there may be NumPy values inside
    return _core.from_nested(plain_lists(data), dtype, device)


@functools.cache
def dtype_for(numpy_dtype: Any) -> DType:
    return to_dtype(numpy_dtype.name)


def from_numpy(array: Any, dtype: DType | None, device: str | None) -> Tensor:
    own_dtype = dtype_for(array.dtype)
    if array.ndim == 0:
        return _core.from_number(array.item(), dtype or own_dtype)
    if not (array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    tensor = _core.from_data(array, array.shape, own_dtype, device)
    return tensor if dtype is None or dtype is own_dtype else tensor.cast(dtype)


def from_bytes(data: bytes | bytearray, dtype: DType, device: str | None) -> Tensor:
    count, left_over = divmod(len(data), dtype.itemsize)
    if left_over:
        raise _core.BadValueError(f"Tensor: {len(data)} bytes are not a whole number of {dtype} elements")
    if dtype is dtypes.bool:
        return _core.from_data(data, count, dtypes.uint8, device).cast(dtype)
    return _core.from_data(data, count, dtype, device)


def from_data(data: Any, dtype: DType | None, device: str | None) -> Tensor:
    """A new tensor from anything but a path or a UOp."""
    if data is None or isinstance(data, int | float):
        return _core.from_number(0.0 if data is None else data, dtype)
    if isinstance(data, complex) and not is_numpy(data):
        return _core.from_number(data, dtype or _core.promote(dtypes.complex64, dtypes.default_float))
    if dtype in dtypes.weaks:
        raise _core.BadTypeError(f"Tensor: cannot create storage for the weak type {dtype}")
    if isinstance(data, list | tuple):
        return from_lists(data, dtype, device)
    if is_numpy(data):
        return from_numpy(data, dtype, device)
    if isinstance(data, bytes | bytearray):
        return from_bytes(data, dtype or dtypes.uint8, device)
    if isinstance(data, range):
        return from_lists(list(data), dtype, device)
    if isinstance(data, _core.Handle):
        raise _core.BadTypeError("Tensor: this is a Tensor already; write x.clone() for a copy")
    if hasattr(data, "__dlpack__"):
        raise _core.BadTypeError("Tensor: for another library's array, write Tensor.from_dlpack(x).clone()")
    raise _core.BadTypeError(f"Tensor: can't create a tensor from {data!r}, of type {type(data).__name__}")


def to_operand(data: Any) -> Any:
    """What stands for `data` in an op: a Python number, a tensor, or NotImplemented."""
    if is_numpy(data):
        if data.ndim == 0:
            return data.item() if data.dtype.kind in "biufc" else NotImplemented
        return from_numpy(data, None, None)
    return from_lists(data, None, None) if isinstance(data, list | tuple) else NotImplemented


def plain_shape(tensor: _core.Handle) -> tuple[int, ...]:
    """With each symbolic size at its value."""
    return tuple(size if isinstance(size, int) else _core.dim_value(size) for size in tensor.shape)


def readable(tensor: _core.Handle) -> tuple[_core.Handle, DType]:
    """`tensor` in a dtype that Python and NumPy know, and that dtype."""
    dtype = strong_dtype(tensor.dtype)
    return (tensor, dtype) if dtype.fmt or dtype in dtypes.complexes else (tensor.cast(dtypes.float32), dtypes.float32)


def to_numpy(tensor: _core.Handle) -> np.ndarray:
    import numpy as np  # imported late so that NumPy stays optional

    tensor, dtype = readable(tensor)
    values = np.empty(plain_shape(tensor), dtype.tin_name)
    _core.read_into(tensor, values, values.nbytes)
    return values


def to_bytes(tensor: _core.Handle) -> bytearray:
    """The elements as they are stored, dense and row-major."""
    raw = bytearray(math.prod(plain_shape(tensor)) * strong_dtype(tensor.dtype).itemsize)
    _core.read_into(tensor, raw, len(raw))
    return raw


def to_memoryview(tensor: _core.Handle) -> memoryview:
    """A read-only copy. Floats that a memoryview cannot index come as float32, and complex numbers as pairs."""
    tensor, dtype = readable(tensor)
    if dtype in dtypes.complexes:
        return to_memoryview(tensor.as_real())
    shape = plain_shape(tensor)
    if dtype is dtypes.float16 and sys.version_info < (3, 12):
        tensor, dtype = tensor.cast(dtypes.float32), dtypes.float32
    view: Any = memoryview(to_bytes(tensor)).toreadonly()
    return view.cast(dtype.fmt) if 0 in shape else view.cast(dtype.fmt, shape)


def empty_lists(shape: tuple[int, ...]) -> list[Any]:
    return [empty_lists(shape[1:]) for _ in range(shape[0])]


def joined_pairs(lists: Any, depth: int) -> Any:
    return [joined_pairs(each, depth - 1) for each in lists] if depth else complex(*lists)


def to_lists(tensor: _core.Handle) -> Any:
    if 0 in plain_shape(tensor):
        return empty_lists(plain_shape(tensor))
    lists = to_memoryview(tensor).tolist()
    return joined_pairs(lists, tensor.ndim) if tensor.dtype in dtypes.complexes else lists


# DLPack's numbers for the kinds of memory that Tinsmith can share.
DLPACK_CPU, DLPACK_CUDA = 1, 2
CUDA_DEFAULT_STREAM = 1


def dlpack_device(device: str | None) -> tuple[int, int]:
    backend, _, number = (device or "CPU").partition(":")
    if backend == "CUDA":
        return DLPACK_CUDA, int(number or 0)
    if backend in ("CPU", "INTERP"):
        return DLPACK_CPU, 0
    raise BufferError(f"DLPack cannot share the memory of {device}; move the tensor with to('CPU')")


def to_dlpack(tensor: Tensor, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    if tensor.device is None:
        if copy is False:
            raise BufferError("a tensor with no device has no memory to share, and copy is False")
        tensor = tensor.cast(strong_dtype(tensor.dtype)).clone("CPU")
    own_place = dlpack_device(tensor.device)
    place = own_place if dl_device is None else tuple(dl_device)
    if place != own_place and (copy is False or place[0] not in (DLPACK_CPU, DLPACK_CUDA)):
        raise BufferError(f"cannot share a tensor on {tensor.device} with DLPack device {place}")
    copied = bool(copy) or place != own_place
    if copied:
        tensor = tensor.clone("CPU" if place[0] == DLPACK_CPU else f"CUDA:{place[1]}")
    versioned = max_version is not None and max_version[0] >= 1
    return _core.to_dlpack(tensor, place[0], place[1], versioned, copied, copy is not False)


def from_dlpack(source: Any) -> Tensor:
    if not hasattr(source, "__dlpack__"):
        return _core.from_dlpack(source)
    # The producer orders its work before CUDA's default stream, and ours follows that. PyTorch does so only if asked.
    on_cuda = hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == DLPACK_CUDA
    order = {"stream": CUDA_DEFAULT_STREAM} if on_cuda else {}
    try:
        capsule = source.__dlpack__(max_version=(1, 1), **order)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = source.__dlpack__(**order)
    return _core.from_dlpack(capsule)
