"""Resampling. Where each output lies on the input depends only on the shapes and on ONNX's conventions."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from ...tensor import Tensor
from .registry import choose, operator
from .values import Floats, Ints

ROUNDINGS = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def places(mode: str, length: int, size: int, scale: Any, region: tuple[float, float]) -> np.ndarray:
    """Where along an input axis of `length` each of the `size` outputs lies.

    A place that falls on a pixel must not be rounded below it. So a scale that follows from sizes is an exact Fraction,
    and one that the model stores is divided by in its own float32, where 4 / 0.8 is 5.
    """
    is_exact = isinstance(scale, Fraction)
    times, over = (scale.denominator, scale.numerator) if is_exact else (1, np.float32(scale))
    i: Any = np.arange(size, dtype=np.float64 if is_exact else np.float32)
    exact_size = float(scale) * length
    centered, last = (i + 0.5) * times / over - 0.5, max(size - 1, 1)
    share = np.arange(size) / last if size > 1 else i + 0.5
    choices = {
        "half_pixel": centered,
        "half_pixel_symmetric": centered + length / 2 * (1 - size / exact_size),
        "pytorch_half_pixel": centered if size > 1 else i,
        "align_corners": np.arange(size) * (length - 1) / last,
        "asymmetric": i * times / over,
        "tf_crop_and_resize": (region[0] + share * (region[1] - region[0])) * (length - 1),
    }
    return choose("coordinate_transformation_mode", mode, choices).astype(np.float64)


def plain(size: Any) -> int:
    if not isinstance(size, int):
        raise NotImplementedError("an axis that is resized cannot have a symbolic size")
    return size


def take(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    inside = positions.clip(0, x.shape[axis] - 1).astype(np.int32)
    return x[(*[slice(None)] * axis, Tensor(inside, x.device))]


def along(values: np.ndarray, x: Tensor, axis: int) -> Tensor:
    return Tensor(values.reshape(values.shape + (1,) * (x.ndim - 1 - axis)), x.device)


@operator
def Resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int = 19,
) -> Tensor:
    if opset < 11:
        roi, scales, coordinate_transformation_mode, nearest_mode = None, roi, "asymmetric", "floor"
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    lengths = [x.shape[axis] for axis in axes]
    if not sizes:
        pairs = zip(lengths, scales or [], strict=True)
        sizes = [
            length if scale == 1 else int(np.float32(plain(length)) * np.float32(scale)) for length, scale in pairs
        ]
    else:
        ratios: Any = [
            1 if size == length else Fraction(plain(size), plain(length))
            for size, length in zip(sizes, lengths, strict=True)
        ]
        scales = ratios
        if keep_aspect_ratio_policy != "stretch":
            common = choose(
                "keep_aspect_ratio_policy", keep_aspect_ratio_policy, {"not_larger": min, "not_smaller": max}
            )(ratios)
            scales, sizes = [common] * len(axes), [int(common * plain(length) + 0.5) for length in lengths]

    result, outside = x, []
    for i, (axis, length, size, scale) in enumerate(zip(axes, lengths, sizes, scales or [])):
        region = (roi[i], roi[i + len(axes)]) if roi else (0, 1)
        if scale == 1 and (region == (0, 1) or coordinate_transformation_mode != "tf_crop_and_resize"):
            continue
        place = places(coordinate_transformation_mode, plain(length), size, scale, region)
        if np.array_equal(place, np.arange(length)):
            continue
        if coordinate_transformation_mode == "tf_crop_and_resize":
            outside.append(along((place < 0) | (place > length - 1), x, axis))
        if mode == "nearest":
            rounding = "ceil" if opset < 11 and scale < 1 else nearest_mode  # as ONNX Runtime does
            result = take(result, axis, choose("nearest_mode", rounding, ROUNDINGS)(place))
            continue
        cubic, width = choose("mode", mode, {"linear": False, "cubic": True}), max(1 / scale, 1) if antialias else 1
        where = Tensor(place if x.dtype.itemsize == 8 else place.astype(np.float32), x.device)
        wide = result if x.dtype.itemsize == 8 and x.is_floating_point() else result.float()
        result = wide.resample_axis(axis, where, cubic, cubic_coeff_a, float(width), exclude_outside)
    for mask in outside:
        result = mask.where(extrapolation_value, result)
    return (result if x.is_floating_point() else result.round()).cast(x.dtype)


@operator
def Upsample(x: Tensor, scales: Floats, mode: str = "nearest") -> Tensor:
    return Resize(x, scales, mode=mode, opset=10)


@operator
def GridSample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    return x.grid_sample(grid, mode.removeprefix("bi"), padding_mode, align_corners).cast(x.dtype)
