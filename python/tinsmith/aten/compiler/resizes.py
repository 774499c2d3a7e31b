"""Has `interpolate` reach the backend whole. Tracing would spell it as indexing, whose gradient is many scatters."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn.functional import interpolate

from ..attention.ops import FLOATS, is_transformed
from ..table import TABLE
from .traced import aten

# ATen's op for each mode and number of resized axes.
OPS = {("linear", 1): "upsample_linear1d", ("bilinear", 2): "upsample_bilinear2d"}
OPS |= {("trilinear", 3): "upsample_trilinear3d", ("bicubic", 2): "upsample_bicubic2d"}
OPS |= {("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)}
OPS |= {("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)}

# ATen's `op`, or its backward op, with the result's axes in that `order` in memory.
# The options that it lacks are empty lists.
OPTIONS = "str op, bool[] align_corners, float[] scales, int[] order"
torch.library.define("tinsmith::resize", f"(Tensor x, SymInt[] size, bool backward, {OPTIONS}) -> Tensor")


def call_of(x: Any, size: Any, backward: bool, op: str, align_corners: Any, scales: Any, order: Any) -> tuple[Any, ...]:
    """ATen's op and its arguments. `size` is that of the result, in either direction."""
    if backward:
        return getattr(aten, f"{op}_backward").default, x, x.shape[2:], (*x.shape[:2], *size), *align_corners, *scales
    return getattr(aten, op).default, x, size, *align_corners, *scales


def resize(*args: Any) -> Any:
    op, *arguments = call_of(*args)
    return TABLE[op](*arguments)


TABLE[torch.ops.tinsmith.resize.default] = resize


@torch.library.register_fake("tinsmith::resize")
def empty_result(x: torch.Tensor, size: Any, *options: Any) -> torch.Tensor:
    return torch.empty_permuted((*x.shape[:2], *size), options[-1], dtype=x.dtype, device=x.device)


@torch.library.impl("tinsmith::resize", ("cpu", "cuda"))
def resize_in_torch(*args: Any) -> torch.Tensor:
    """For the parts of a graph that the compile backend leaves to PyTorch."""
    op, *arguments = call_of(*args)
    return empty_result(*args).copy_(op(*arguments))


class Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, size: Any, *options: Any) -> torch.Tensor:
        ctx.size, ctx.options = x.shape[2:], options
        return torch.ops.tinsmith.resize(x, size, False, *options)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return torch.ops.tinsmith.resize(gradient, ctx.size, True, *ctx.options), None, *(None for _ in ctx.options)


def whole_interpolate(*args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch's own result checks the arguments and gives the shape, dtype and layout. It is then dead code."""
    theirs = interpolate(*args, **kwargs)
    given = inspect.signature(interpolate).bind(*args, **kwargs).arguments
    x, mode, rank = given["input"], given.get("mode", "nearest"), theirs.ndim - 2
    scales = None if given.get("recompute_scale_factor") else given.get("scale_factor")
    scales = [] if scales is None else scales if isinstance(scales, list | tuple) else [scales] * rank
    is_plain = x.dtype in FLOATS and not is_transformed() and all(isinstance(each, int | float) for each in scales)
    if (mode, rank) not in OPS or given.get("antialias") or not is_plain:
        return theirs
    align_corners = [] if "nearest" in mode else [bool(given.get("align_corners"))]
    order = [0, 1, *range(2, rank + 2)] if theirs.is_contiguous() else [0, *range(2, rank + 2), 1]
    return Resize.apply(x.to(theirs.dtype), theirs.shape[2:], OPS[mode, rank], align_corners, list(scales), order)


def keep_resizes_whole(module: GraphModule) -> None:
    """In a graph of Dynamo's and in those inside it."""
    for each in module.modules():
        if isinstance(each, GraphModule) and (nodes := each.graph.find_nodes(op="call_function", target=interpolate)):
            for node in nodes:
                node.target = whole_interpolate
            each.recompile()
