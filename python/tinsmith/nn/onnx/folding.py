"""Works out a model's arithmetic on shapes on the host, where the next Reshape or Slice can read it at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx

from .movement import even_parts, slice_key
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


def take_slice(x: np.ndarray, *bounds: Any, **attributes: Any) -> Any:
    if any(is_symbolic(bound) for bound in bounds if bound is not None):
        return None
    lists: list[Any] = [None if bound is None else bound.tolist() for bound in bounds]
    key: Any = slice_key(x.shape, *lists, **attributes)
    return x[key]


def split(x: np.ndarray, n_outputs: int, split: Any = None, axis: int = 0, num_outputs: int | None = None) -> Any:
    lengths = np.asarray(even_parts(x.shape[axis], n_outputs) if split is None else split)
    if is_symbolic(lengths) or lengths.sum() != x.shape[axis]:
        return None
    return np.split(x, lengths.cumsum()[:-1], axis)


def expand(x: np.ndarray, shape: np.ndarray) -> Any:
    small = not is_symbolic(shape) and math.prod(shape.tolist()) <= HOST_LIMIT
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))).copy() if small else None


def reduce_vector(combine: np.ufunc) -> Callable[..., Any]:
    def apply(x: np.ndarray, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if x.ndim != 1 or x.size == 0 or x.dtype.kind not in "iO" or noop_with_empty_axes:
            return None
        return combine.reduce(x, dtype=x.dtype, keepdims=bool(keepdims))

    return apply


def on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that NumPy cannot apply to symbolic sizes."""
    return lambda *xs: None if is_symbolic(*xs) else function(*xs)


def constant_of_shape(shape: np.ndarray, value: Any = None) -> Any:
    small = not is_symbolic(shape) and math.prod(shape.tolist()) <= HOST_LIMIT
    return np.full(shape, value.flat[0]) if small and isinstance(value, np.ndarray) else None


FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": divide,
    "Mod": lambda a, b, fmod=0: a % b if not fmod else None if is_symbolic(a, b) else np.fmod(a, b),
    "Neg": np.negative,
    "Abs": on_numbers(np.abs),
    "Sqrt": on_numbers(np.sqrt),
    "Max": on_numbers(lambda *xs: reduce(np.maximum, xs)),
    "Min": on_numbers(lambda *xs: reduce(np.minimum, xs)),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Equal": equal,
    "Less": on_numbers(np.less),
    "LessOrEqual": on_numbers(np.less_equal),
    "Greater": on_numbers(np.greater),
    "GreaterOrEqual": on_numbers(np.greater_equal),
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
    "Cast": cast,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Gather": gather,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Reshape": lambda x, shape, allowzero=0: None if is_symbolic(shape) or 0 in shape else x.reshape(shape),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Slice": take_slice,
    "Split": split,
    "Expand": expand,
    "ReduceProd": reduce_vector(np.multiply),
    "ReduceSum": reduce_vector(np.add),
    "ConstantOfShape": constant_of_shape,
}


def as_array(result: Any) -> np.ndarray:
    if not isinstance(result, np.ndarray | np.generic):  # NumPy unwraps an object of rank 0
        return sizes_array([result]).reshape(())
    return sizes_array(result.reshape(-1).tolist()).reshape(result.shape) if is_symbolic(result) else np.asarray(result)


def fold(op: str, inputs: list[Any], attributes: dict[str, Any], n_outputs: int) -> list[np.ndarray] | None:
    """The node's values, or None if it takes tensors to find them."""
    if op not in FOLDS or not all(x is None or isinstance(x, np.ndarray) for x in inputs):
        return None
    if op == "Split":
        inputs = [inputs[0], n_outputs, *inputs[1:]]
    with np.errstate(all="ignore"):
        result = FOLDS[op](*inputs, **attributes)
    return None if result is None else [as_array(part) for part in (result if op == "Split" else [result])]
