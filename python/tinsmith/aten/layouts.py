"""How PyTorch's CPU kernels lay out their results. Programs depend on it: it decides whether `reshape`, `flatten` and
`contiguous` give a view or a copy, and whether `view` works.

An order lists the axes from the outermost in memory to the innermost, and None is row-major.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import compute_elementwise_output_strides, suggest_memory_format

from .storage import Shape, stride_order

# Takes the shape of a result and the op's arguments.
Rule = Callable[[Shape, Any], Shape | None]


def described(shape: Shape, strides: Shape) -> torch.Tensor:
    return torch.empty_strided(shape, strides, device="meta")


def tensors_in(args: Any) -> list[torch.Tensor]:
    return [each for each in args if isinstance(each, torch.Tensor)]


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


@functools.lru_cache(maxsize=4096)
def broadcast_order(shape: Shape, *operands: tuple[Shape, Shape]) -> Shape:
    return stride_order(compute_elementwise_output_strides(*(described(*each).expand(shape) for each in operands)))


@functools.lru_cache(maxsize=4096)
def is_channels_last(shape: Shape, strides: Shape) -> bool:
    return suggest_memory_format(described(shape, strides)) is not torch.contiguous_format


def row_major(shape: Shape, args: Any) -> None:
    return None


def like_operands(shape: Shape, args: Any) -> Shape | None:
    operands = tensors_in(args)
    if len(shape) < 2 or all(x.is_contiguous() for x in operands):
        return None
    return broadcast_order(shape, *((x.shape, x.stride()) for x in operands))


def like_first(shape: Shape, args: Any) -> Shape | None:
    return like_operands(shape, args[:1]) if args[0].shape == shape else None


def like_indexed(shape: Shape, args: Any) -> Shape | None:
    """The axes that positions select from have no say."""
    x, indices = args
    if x.ndim != len(shape) or x.is_contiguous():
        return None
    strides = (0 if axis < len(indices) and indices[axis] is not None else n for axis, n in enumerate(x.stride()))
    return broadcast_order(shape, (shape, tuple(strides)))


def like_images(shape: Shape, args: Any) -> Shape | None:
    """Channels last if they are in either of the first two arguments, such as an image and a weight."""
    follows = len(shape) in (4, 5) and any(is_channels_last(x.shape, x.stride()) for x in tensors_in(args[:2]))
    return channels_last(len(shape)) if follows else None


def like_pieces(shape: Shape, args: Any) -> Shape | None:
    follows = len(shape) in (4, 5) and all(is_channels_last(x.shape, x.stride()) for x in args[0])
    return channels_last(len(shape)) if follows else None


# By a part of the name, so that all ranks and the backward ops are included.
IMAGE_OPS = ("convolution", "pool", "_pad", "batch_norm", "group_norm", "shuffle", "upsample")
RULES: dict[str, Rule] = {
    **dict.fromkeys(["floor_divide", "hardswish", "native_dropout", "rsub", "threshold_backward"], like_operands),
    **dict.fromkeys(["clone", "flip", "sort", "put", "index_fill", "index_put", "_unsafe_index_put"], like_first),
    **dict.fromkeys(["slice_scatter", "select_scatter", "diagonal_scatter"], like_first),
    "_scaled_dot_product_flash_attention_for_cpu": like_first,
    "cat": like_pieces,
    "index": like_indexed,
    "masked_fill": row_major,
    "nonzero": lambda shape, args: (1, 0),
}


@functools.cache
def rule_for(op: Any) -> Rule:
    name = op.overloadpacket.__name__
    if name in RULES:
        return RULES[name]
    if name.endswith("_like"):
        return like_first
    if any(part in name for part in IMAGE_OPS):
        return like_images
    return like_operands if torch.Tag.pointwise in op.tags else row_major


def layout_order(shape: Shape, memory_format: Any, rule: Rule = row_major, args: Any = ()) -> Shape | None:
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return channels_last(len(shape))
    return None if memory_format is torch.contiguous_format else rule(shape, args)
