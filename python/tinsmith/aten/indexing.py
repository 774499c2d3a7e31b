"""Ops that take positions or masks. A position out of range is a fault, which the next read raises."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import _core
from ..dtype import dtypes
from ..tensor import Tensor
from .shapes import whole_axes, zeros_like
from .table import TABLE, adjoint, filled, op, result_type, to_type

COMBINE = {"add": "sum", "multiply": "prod"}


def at_least_vector(x: Any) -> Any:
    return x.reshape(1) if isinstance(x, Tensor) and x.ndim == 0 else x


def subscript(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x.bool() if x.dtype is dtypes.uint8 else x for x in indices)


op("index", "_unsafe_index")(lambda x, indices: x[subscript(indices)])
op("take")(lambda x, index: x.flatten()[index])
op("embedding")(lambda table, ids, *training_options: table.embedding(ids))
op("nonzero")(lambda x: x.nonzero().long())
op("nonzero_static")(lambda x, size, fill_value=-1: x.nonzero(size, fill_value).long())


@op("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    index = _core.require_positions(index.flatten(), x.shape[dim] if x.ndim else 1, False, "index_select")
    return x[(*whole_axes(x, dim), index)] if x.ndim else x.reshape(1)[index].reshape(())


@op("gather")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if index.numel() == 0:
        return filled(index.shape, 0, x.dtype)
    return at_least_vector(x).gather(dim, at_least_vector(index)).reshape(index.shape)


@op("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Any,
    reduce: str | None = None,
    include_self: bool = True,
    out_of_range: str = "raise",
) -> Tensor:
    if index.numel() == 0:
        return x
    index = at_least_vector(index)
    values = at_least_vector(values) if isinstance(values, Tensor) else filled(index.shape, values, x.dtype)
    if reduce is None:
        return at_least_vector(x).scatter(dim, index, values, None, out_of_range).reshape(x.shape)
    combined = at_least_vector(x).scatter_reduce(
        dim, index, values, COMBINE.get(reduce, reduce), include_self, out_of_range
    )
    return to_type(combined if x.is_floating_point() else combined.floor(), x.dtype).reshape(x.shape)


op("scatter_add")(lambda x, dim, index, values: scatter(x, dim, index, values, "sum"))


@op("index_reduce")
def index_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    reduce: Any,
    include_self: bool = True,
    out_of_range: str = "raise",
) -> Tensor:
    values = at_least_vector(values)
    index = index.reshape([index.numel() if axis == dim % values.ndim else 1 for axis in range(values.ndim)])
    return scatter(x, dim, index.expand(values.shape), values, reduce, include_self, out_of_range)


op("index_add")(
    lambda x, dim, index, values, alpha=1: index_reduce(x, dim, index, to_type(values * alpha, x.dtype), "sum")
)
op("index_copy")(lambda x, dim, index, values: index_reduce(x, dim, index, values, None))


@op("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    result = x.clone(x.device or values.device)
    if accumulate:
        _core.add_item(result, subscript(indices), to_type(values, x.dtype))
    else:
        result[subscript(indices)] = to_type(values, x.dtype)
    return result


@op("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """PyTorch decomposes this into index_copy, which has no negative positions."""
    whole = at_least_vector(x)
    return index_put(whole, [*[None] * (dim % whole.ndim), index.long().flatten()], to_type(value, x.dtype)).reshape(
        x.shape
    )


@op("put")
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return index_put(x.flatten(), [index.flatten()], values.flatten(), accumulate).reshape(x.shape)


def broadcast_pair(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    shape = mask.where(x, x).shape
    return x.expand(shape), mask.expand(shape)


op("masked_select")(lambda x, mask: Tensor.masked_select(*broadcast_pair(x, mask)))


@op("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    x, mask = broadcast_pair(x, mask)
    turn = mask.flatten().cumsum(0).reshape(x.shape) - 1
    enough = turn < values.numel()
    x = _core.require(x, enough, turn + 1, f"masked_scatter: the mask selects more than the {values.numel()} values")
    return mask.where(values.flatten().embedding(turn, "ignore"), x) if values.numel() else x


@op("masked_scatter_backward")
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    return gradient.masked_select(mask, math.prod(shape)).reshape(shape)


@op("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Tensor:
    size = repeats.sum().item() if output_size is None else output_size
    repeats = _core.require(repeats, repeats >= 0, repeats, "repeat_interleave: repeats cannot be negative")
    if output_size is not None:
        total = repeats.sum()
        repeats = _core.require(repeats, total == size, total, f"repeat_interleave: the repeats must add up to {size}")
    starts = filled((size,), 0, repeats.dtype).scatter_reduce(0, repeats.cumsum(0), 1, "sum", out_of_range="ignore")
    return starts.cumsum(0)


@op("embedding_dense_backward")
def embedding_backward(gradient: Tensor, ids: Tensor, rows: int, padding_idx: int, by_frequency: bool) -> Tensor:
    # The forward op has checked the ids.
    ids = ids if padding_idx < 0 else (ids == padding_idx).where(-1, ids)
    table = zeros_like(gradient, (rows, gradient.shape[-1]))
    (total,) = adjoint(lambda table: table.embedding(ids, "ignore"), gradient, table)
    if not by_frequency:
        return total
    (counts,) = adjoint(lambda table: table.embedding(ids, "ignore"), gradient.const_like(1), table)
    return total / counts.maximum(1)


@op("searchsorted")
def searchsorted(
    sequence: Tensor, x: Any, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Tensor:
    dtype = result_type(sequence, x)
    sequence, x = to_type(sequence if sorter is None else sequence.gather(-1, sorter), dtype), to_type(x, dtype)
    return sequence.searchsorted(x, right or side == "right").cast(dtypes.int32 if out_int32 else dtypes.int64)


op("bucketize")(lambda x, boundaries, **options: searchsorted(boundaries, x, **options))


@op("embedding_renorm")
def embedding_renorm(table: Tensor, ids: Tensor, max_norm: float, p: float) -> Tensor:
    rows = table[ids.flatten()]
    norms = rows.vector_norm(p).unsqueeze(1)
    return index_put(table, [ids.flatten()], (norms > max_norm).where(rows * (max_norm / (norms + 1e-7)), rows))


@op("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    last_offset_ends: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """The sum, mean or maximum of each bag of rows; then each id's bag, the bags' sizes and the ids of the maxima."""
    skipped = None if padding_idx < 0 else padding_idx
    result = table.embedding_bag(ids, offsets, ("sum", "mean", "max")[mode], weights, last_offset_ends, skipped)
    bag_of = offsets.searchsorted(Tensor.arange(len(ids)), right=True).cast(ids.dtype) - 1
    target = (ids == padding_idx).where(-1, bag_of)
    sizes = scatter(filled(result.shape[:1], 0, ids.dtype), 0, target, 1, "sum", out_of_range="ignore")
    if mode != 2:
        return result, bag_of, sizes, sizes
    candidates = (table.embedding(ids) == result.embedding(target, "ignore")).where(ids.unsqueeze(1), -1)
    winners = index_reduce(filled(result.shape, -1, ids.dtype), 0, target, candidates, "amax", True, "ignore")
    return result, bag_of, sizes, winners


@op("_embedding_bag_backward")
def embedding_bag_backward(gradient: Tensor, ids: Tensor, offsets: Tensor, *saved: Any) -> Tensor:
    bag_of, sizes, winners, rows, by_frequency, mode, sparse, weights, *padding_idx = saved
    if sparse:
        raise NotImplementedError("Tinsmith has no sparse gradients")
    if mode == 2:
        return scatter(
            filled((rows, gradient.shape[1]), 0, gradient.dtype), 0, winners, gradient, "sum", True, "ignore"
        )
    shares = (gradient / sizes.maximum(1).unsqueeze(1) if mode == 1 else gradient).embedding(bag_of, "ignore")
    shares = shares if weights is None else shares * weights.unsqueeze(1)
    return embedding_backward(shares, ids, rows, padding_idx[0] if padding_idx else -1, by_frequency)


@op("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    gradient: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, bag_of: Tensor, mode: int, padding_idx: int = -1
) -> Tensor:
    return (ids == padding_idx).where(0, (gradient.embedding(bag_of, "ignore") * table.embedding(ids)).sum(1))


@op("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None:
        return x.bincount(None, minlength).long()
    return x.bincount(weights if weights.dtype is dtypes.float32 else weights.double(), minlength)


def unique_groups(x: Tensor, consecutive: bool) -> tuple[Tensor, ...]:
    values, inverse, counts = x.unique_groups(consecutive)
    return values, inverse.long(), counts.long()


@op("unique_consecutive")
def runs(x: Tensor, with_inverse: bool = False, with_counts: bool = False, dim: Any = None) -> tuple[Tensor, ...]:
    """The value of each run of equal elements, the run that each element is in, and the lengths of the runs."""
    if dim is not None and x.ndim > 1:
        raise NotImplementedError("Tinsmith covers aten.unique_consecutive only without `dim`")
    return unique_groups(x, True)


@op("_unique2")
def unique(x: Tensor, *wanted: bool, **also_wanted: bool) -> tuple[Tensor, ...]:
    """Always sorted, and with the inverse and the counts."""
    return unique_groups(x, False)


op("_unique")(lambda x, *wanted, **also_wanted: unique(x)[:2])

TABLE.by_name["torchvision.nms.default"] = lambda boxes, scores, iou_threshold: boxes.non_max_suppression(
    scores, iou_threshold
)[:, 0].long()
