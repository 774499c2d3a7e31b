"""What flows along a graph's edges.

Shapes, axes and small constants stay on the host as NumPy arrays, so that reading one never runs a kernel and a model
can be captured by the JIT. An array that holds symbolic sizes has the dtype `object`. All else is a Tensor.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from ...dtype import DType, dtypes
from ...tensor import Tensor

Value = Tensor | np.ndarray
Ints = list[int]
Floats = list[float]

HOST_LIMIT = 64  # elements

DTYPES = {
    "BOOL": dtypes.bool,
    "INT8": dtypes.int8,
    "INT16": dtypes.int16,
    "INT32": dtypes.int32,
    "INT64": dtypes.int64,
    "UINT8": dtypes.uint8,
    "UINT16": dtypes.uint16,
    "UINT32": dtypes.uint32,
    "UINT64": dtypes.uint64,
    "FLOAT8E4M3FN": dtypes.fp8e4m3,
    "FLOAT8E4M3FNUZ": dtypes.fp8e4m3fnuz,
    "FLOAT8E5M2": dtypes.fp8e5m2,
    "FLOAT8E5M2FNUZ": dtypes.fp8e5m2fnuz,
    "FLOAT16": dtypes.float16,
    "BFLOAT16": dtypes.bfloat16,
    "FLOAT": dtypes.float32,
    "DOUBLE": dtypes.float64,
}


def dtype_of(code: int) -> DType:
    name = onnx.TensorProto.DataType.Name(code)
    if name not in DTYPES:
        raise NotImplementedError(f"ONNX: the element type {name} is not supported")
    return DTYPES[name]


def code_of(value: Value) -> int:
    if isinstance(value, Tensor):
        return next(onnx.TensorProto.DataType.Value(name) for name, dtype in DTYPES.items() if dtype == value.dtype)
    return onnx.TensorProto.INT64 if value.dtype == object else onnx.helper.np_dtype_to_tensor_dtype(value.dtype)


def sizes_array(sizes: Any) -> np.ndarray:
    """A vector of integers, some of which may be symbolic."""
    if all(isinstance(size, int) for size in sizes):
        return np.array(sizes, np.int64)
    array = np.empty(len(sizes), object)
    for i, size in enumerate(sizes):
        array[i] = size
    return array


def to_tensor(value: Value, device: str | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value.dtype == object:
        return Tensor.stack([Tensor(size).cast(dtypes.int64) for size in value.flat]).reshape(value.shape)
    dtype = dtype_of(code_of(value))
    if dtype.fmt is None:  # NumPy itself does not know this type
        return Tensor(value.tobytes(), device, dtype).reshape(value.shape)
    return Tensor(value, device)


def from_array(array: np.ndarray, device: str | None) -> Value:
    known_to_numpy = dtype_of(code_of(array)).fmt is not None
    return array if array.size <= HOST_LIMIT and known_to_numpy else to_tensor(array, device)


def to_host(value: Value) -> np.ndarray:
    return value.numpy() if isinstance(value, Tensor) else value
