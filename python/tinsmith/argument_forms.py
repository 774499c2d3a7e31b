"""The ops of Tensor whose arguments take more than one form. Each picks the C function that its arguments mean."""

from __future__ import annotations

from . import _core, habits
from .dtype import dtypes
from .uop.ops import UOp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

    from typing_extensions import Self

    from .tensor import Tensor

    Sizes = int | Sequence[int]


class ArgumentForms(_core.Handle):
    """A base of Tensor."""

    __slots__ = ()

    def sequential(self, ll: Iterable[Callable[[Self], Self]]) -> Self:
        """Applies each function to the result of the one before."""
        for layer in ll:
            self = layer(self)
        return self

    def cat(self: Any, *args: Any, **options: Any) -> Tensor:
        """Joins tensors along the axis `dim`, by default 0. `Tensor.cat` takes them in a list too."""
        return _join(_core.Handle.cat, self, args, options)

    def stack(self: Any, *args: Any, **options: Any) -> Tensor:
        """Joins tensors of one shape along the new axis `dim`, by default 0. `Tensor.stack` takes a list too."""
        return _join(_core.Handle.stack, self, args, options)

    def nonzero(self, size: Any = None, fill_value: Any = 0) -> Self:
        """A row of coordinates for each element that is not zero, cut or filled up to `size` rows if that is given."""
        return super().nonzero(size, int(fill_value))

    def where(self, x: Any, y: Any) -> Self:
        """`x` where this holds, and `y` elsewhere."""
        if isinstance(x, ArgumentForms) and x.dtype is dtypes.bool and dtypes.is_float(self.dtype):
            raise _core.BadTypeError("where: the condition comes first; write condition.where(x, y)")
        return super().where(x, y)

    def sort(self, *args: Any, **options: Any) -> tuple[Self, Self]:
        """The `values` in order along `dim`, the last by default, and their `indices`. It may be `descending`."""
        return habits.Ranked(*super().sort(*args, **options))

    alu, ufix, usum, uprod = UOp.alu, UOp.ufix, UOp.usum, UOp.uprod

    def pad(self, padding: Any, mode: str | float = "constant", value: Any = None) -> Self:
        """Adds elements around the axes: a (before, after) pair for each, or a flat list from the last axis back.

        Negative widths remove elements. `mode` is "constant", with `value` or 0, "reflect", "replicate" or "circular".
        """
        if not isinstance(mode, str):  # the older spelling had no mode
            mode, value = "constant", mode
        if mode not in ("constant", "reflect", "replicate", "circular"):
            raise NotImplementedError(f"pad: the mode {mode!r} is not supported")
        return super().pad(padding, mode, value)

    def split(self, sizes: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
        """Cuts an axis into pieces of one size, or of each of several."""
        if isinstance(sizes, list | tuple):
            return _core.split(self, sizes, dim)
        return _core.split_every(self, sizes, dim)  # type: ignore[arg-type]

    def rearrange(self, formula: str, **sizes: Any) -> Tensor:
        """Splits, reorders and merges axes by name, as in "b (h d) -> b h d"."""
        return _core.rearrange(self, formula, tuple(sizes), tuple(sizes.values()))

    def scatter(
        self: Any, dim: int, index: _core.Handle, src: Any, reduce: str | None = None, out_of_range: str = "raise"
    ) -> Tensor:
        """A copy with result[i][index[i][j]] = src[i][j], for `dim` 1. `reduce` is "add" or "multiply"."""
        if reduce is None:
            return _core.scatter(self, dim, index, src, out_of_range)
        if reduce not in ("add", "multiply") or isinstance(src, ArgumentForms):
            raise _core.BadTypeError("scatter: reduce is 'add' or 'multiply', with a number; see scatter_reduce")
        return self.scatter_reduce(dim, index, src, "sum" if reduce == "add" else "prod", out_of_range=out_of_range)

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True, *, sorted: bool = True
    ) -> tuple[Self, Self]:
        """The `k` largest or smallest elements along an axis, in order, and their positions."""
        if not sorted_:
            raise NotImplementedError("topk always sorts its result")
        return habits.Ranked(*_core.topk(self, k, dim, largest))

    def _pool(self: Any, k_: Sequence[int], stride: Sizes = 1, dilation: Sizes = 1) -> Tensor:
        """The windows over the last axes: (..., positions...) gives (..., windows..., kernel...)."""
        strides, dilations = ((each,) * len(k_) if isinstance(each, int) else each for each in (stride, dilation))
        for axis, window in enumerate(zip(k_, strides, dilations, strict=True), self.ndim - len(k_)):
            self = _core.window(self, axis, *window)
        return self

    def _pool_kernel(self, kernel_size: Sizes) -> Sizes:
        return (kernel_size,) * 2 if isinstance(kernel_size, int) else kernel_size

    def avg_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        """The mean of each window over the last axes: two of them, or one for each entry of `kernel_size`."""
        kernel = self._pool_kernel(kernel_size)
        return _core.avg_pool(self, kernel, stride, dilation, padding, ceil_mode, count_include_pad)

    def max_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The greatest element of each window over the last axes and, with `return_indices`, where it is."""
        window = (self._pool_kernel(kernel_size), stride, dilation, padding, ceil_mode)
        pooled = _core.max_pool(self, *window)
        return (pooled, _core.argmax_pool(self, *window)) if return_indices else pooled

    def max_unpool2d(
        self,
        indices: _core.Handle,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_size: Sizes | None = None,
    ) -> Tensor:
        """Puts the values of `max_pool2d` back where they came from, among zeros."""
        return _core.max_unpool(self, indices, self._pool_kernel(kernel_size), stride, dilation, padding, output_size)


class NoTensorsError(_core.BadValueError, IndexError):
    """An empty list to join, for which tinygrad and PyTorch raise different errors."""


def _join(op: Callable[..., Any], first: Any, rest: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not isinstance(first, list | tuple):
        return op(first, *rest, **options)
    if len(rest) == 1 and isinstance(rest[0], int):
        return _join(op, first, (), dict(dim=rest[0], **options))
    if not first and not rest:
        raise NoTensorsError(f"{op.__name__}: there are no tensors")
    return op(*first, *rest, **options)
