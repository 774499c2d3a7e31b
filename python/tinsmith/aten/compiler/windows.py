"""Spells an `as_strided` whose elements overlap as `unfold`s. PyTorch's gradient of it scatters every element, which
takes a sort here. Theirs adds up windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule


def span_of(axes: Sequence[tuple[int, int]]) -> int:
    """The elements from the first to the last of a view with those strides and sizes."""
    return 1 + sum(stride * (size - 1) for stride, size in axes)


def as_windows(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
    """The same view of the same memory. PyTorch's own checks the arguments, and stays if `x` is not dense."""
    theirs = x.as_strided(size, stride, storage_offset)
    if storage_offset is not None:  # it counts from the start of the storage, and no guard holds `x` to its place there
        return theirs
    numbers = [number for each in (x, theirs) for number in (*each.shape, *each.stride())]
    if not theirs.requires_grad or theirs.numel() <= 1 or not all(type(number) is int for number in numbers):
        return theirs
    dense = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    order = sorted((i for i in range(theirs.ndim) if theirs.shape[i] > 1), key=theirs.stride, reverse=True)
    axes = [(theirs.stride(i), theirs.shape[i]) for i in order]
    overlaps = any(0 < stride < span_of(axes[i + 1 :]) for i, (stride, _) in enumerate(axes))
    if not (overlaps and axes[-1][0] > 0 and dense.is_contiguous() and span_of(axes) <= x.numel()):
        return theirs

    windows = dense.view(-1)[: span_of(axes)]
    for i, (stride, _) in enumerate(axes):
        windows = windows.unfold(-1, span_of(axes[i + 1 :]), stride)
    return windows.squeeze(-1).permute([order.index(i) for i in sorted(order)]).view(theirs.shape)


def spell_windows(module: GraphModule) -> None:
    """In a graph of Dynamo's and in those inside it."""
    for each in module.modules():
        if not isinstance(each, GraphModule):
            continue
        for node in each.graph.nodes:
            if node.op.startswith("call_") and node.target in ("as_strided", torch.as_strided) and node.args:
                node.op, node.target = "call_function", as_windows
        each.recompile()
