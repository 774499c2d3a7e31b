"""Works out a model's arithmetic on shapes on the host, where the next Reshape or Slice can read it at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from .values import HOST_LIMIT, dtype_of, sizes_array


def is_symbolic(*arrays: np.ndarray | np.generic) -> bool:
    return any(array.dtype == object for array in arrays)


def divide(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return a // b if is_symbolic(a, b) else (a - np.fmod(a, b)) // b


def equal(a: np.ndarray, b: np.ndarray) -> Any:
    """A symbolic size equals no negative number, which is all that models usually ask."""
    if not is_symbolic(a, b):
        return a == b
    if is_symbolic(b):
        return None
    pairs = list(np.broadcast(a, b))
    if any(y >= 0 and not isinstance(x, int) for x, y in pairs):
        return None
    return np.array([isinstance(x, int) and x == y for x, y in pairs]).reshape(np.broadcast_shapes(a.shape, b.shape))


def gather(x: np.ndarray, indices: np.ndarray, axis: int = 0) -> Any:
    return None if is_symbolic(indices) else x.take(indices, axis)


def cast(x: np.ndarray, to: int, **_: Any) -> Any:
    if is_symbolic(x):
        return x if to == onnx.TensorProto.INT64 else None
    return x.astype(onnx.helper.tensor_dtype_to_np_dtype(to)) if dtype_of(to).fmt else None


def slice_vector(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    if x.ndim != 1 or is_symbolic(np.asarray(starts), np.asarray(ends)) or (steps is not None and steps[0] < 0):
        return None
    return x[starts[0] : ends[0] : 1 if steps is None else steps[0]]


def constant_of_shape(shape: np.ndarray, value: Any = None) -> Any:
    small = not is_symbolic(shape) and math.prod(shape.tolist()) <= HOST_LIMIT
    return np.full(shape, value.flat[0]) if small and isinstance(value, np.ndarray) else None


FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": divide,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Equal": equal,
    "Where": np.where,
    "Cast": cast,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Gather": gather,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Reshape": lambda x, shape, allowzero=0: None if is_symbolic(shape) or 0 in shape else x.reshape(shape),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Slice": slice_vector,
    "ConstantOfShape": constant_of_shape,
}


def fold(op: str, inputs: list[Any], attributes: dict[str, Any]) -> np.ndarray | None:
    """The node's value, or None if it takes tensors to find it."""
    if op not in FOLDS or not all(x is None or isinstance(x, np.ndarray) for x in inputs):
        return None
    with np.errstate(all="ignore"):
        result = FOLDS[op](*inputs, **attributes)
    if result is None:
        return None
    if not isinstance(result, np.ndarray | np.generic):  # NumPy unwraps an object of rank 0
        return sizes_array([result]).reshape(())
    return sizes_array(result.reshape(-1).tolist()).reshape(result.shape) if is_symbolic(result) else np.asarray(result)
