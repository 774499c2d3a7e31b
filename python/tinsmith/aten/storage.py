"""The values behind a PyTorch storage.

PyTorch owns sizes, strides and offsets. A Cell holds the elements of one storage as a lazy tensor, in the storage's
order, and turns each strided window onto them into movement ops, which the scheduler can see through.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from .. import _core
from ..dtype import DType, dtypes
from ..tensor import Tensor
from .table import filled

Shape = tuple[int, ...]

PART_TYPES = {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}
MAX_PENDING_OPS = 4096
MAX_PENDING_BYTES = 1 << 28  # of uploads, which pending work keeps alive


class Window(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int


def stride_order(strides: Sequence[int]) -> Shape:
    """The axes from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


class Recipe(NamedTuple):
    """A window as a reshape to `grid`, a slice, a permutation, and a broadcast of `sizes`."""

    grid: Shape
    part: tuple[slice | int, ...] | None  # None if the window has every element once
    order: Shape | None
    sizes: Shape


@functools.lru_cache(maxsize=4096)
def recipe_for(window: Window, count: int) -> Recipe | None:
    """How to get `window` from `count` elements. None if its strides do not nest, as those of sliding windows."""
    shape, strides, offset = window
    axes = [axis for axis in stride_order(strides) if shape[axis] > 1 and strides[axis]]
    grid: list[int] = []
    part: list[slice | int] = []
    outer = count
    for axis in axes:
        start, offset = divmod(offset, strides[axis])
        size, left_over = divmod(outer, strides[axis])
        if left_over or start + shape[axis] > size:
            return None
        grid.append(size)
        part.append(slice(start, start + shape[axis]))
        outer = strides[axis]
    if outer > 1:
        grid.append(outer)
        part.append(offset)

    order = tuple(map(axes.index, sorted(axes)))
    sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    is_whole = math.prod(sizes) == count
    return Recipe(tuple(grid), None if is_whole else tuple(part), None if axes == sorted(axes) else order, sizes)


def view_of(elements: Tensor, window: Window) -> Tensor:
    recipe = recipe_for(window, elements.numel())
    if recipe is None:
        return _core.as_strided(elements, *window)
    view = elements
    if recipe.part is not None or recipe.order is not None:
        view = view.reshape(recipe.grid)
        view = view if recipe.part is None else view[recipe.part]
        view = view if recipe.order is None else view.permute(recipe.order)
    view = view if view.shape == recipe.sizes else view.reshape(recipe.sizes)
    return view if recipe.sizes == window.shape else view.expand(window.shape)


class Cell:
    """One storage. `elements` shares its Tinsmith storage with no other cell, and is None until it is first used."""

    __slots__ = ("__weakref__", "elements", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.elements: Tensor | None = None

    def hold(self, elements: Tensor) -> None:
        self.elements = _core.Handle.clone(elements)
        pending.add(self)

    def _elements_as(self, dtype: DType) -> Tensor:
        if self.elements is None:
            self.elements = filled((self.nbytes // dtype.itemsize,), 0, dtype).clone()
        if self.elements.dtype is dtype:
            return self.elements
        if PART_TYPES.get(self.elements.dtype) is dtype:
            return self.elements.as_real()
        if PART_TYPES.get(dtype) is self.elements.dtype:
            return self.elements.flatten()[: self.nbytes // dtype.itemsize * 2].reshape(-1, 2).as_complex()
        return self._bytes()[: self.nbytes - self.nbytes % dtype.itemsize].bitcast(dtype)

    def _bytes(self) -> Tensor:
        assert self.elements is not None
        raw = self.elements.flatten().bitcast(dtypes.uint8)
        return raw if len(raw) == self.nbytes else raw.pad_to(self.nbytes)

    def grow(self, nbytes: int) -> None:
        self.nbytes = nbytes
        if self.elements is not None:
            self.hold(self.elements.flatten().pad_to(nbytes // self.elements.dtype.itemsize))

    def read(self, window: Window, dtype: DType) -> Tensor:
        return filled(window.shape, 0, dtype) if 0 in window.shape else view_of(self._elements_as(dtype), window)

    def write(self, window: Window, values: Tensor) -> None:
        """`values` has the shape of the window."""
        if 0 in window.shape:
            return
        dtype = values.dtype
        recipe = recipe_for(window, self.nbytes // dtype.itemsize)
        if recipe and recipe.part is None and recipe.sizes == window.shape and self.nbytes % dtype.itemsize == 0:
            self.hold(values if recipe.order is None else values.permute(stride_order(window.strides)))
            return
        elements = self._elements_as(dtype)
        if elements is not self.elements:
            self.elements = elements = elements.clone()
        view_of(elements, window).assign(values)
        pending.add(self)


class Pending:
    """The cells with work left to do. They are computed together, so that none of that work is done twice."""

    def __init__(self) -> None:
        self._cells: list[weakref.ref[Cell]] = []
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, cell: Cell) -> None:
        self._cells.append(weakref.ref(cell))

    def add_upload(self, nbytes: int) -> None:
        self._bytes += nbytes

    def flush(self) -> None:
        with self._lock:
            count = len(self._cells)
            alive = dict.fromkeys(filter(None, (reference() for reference in self._cells[:count])))
            _core.realize([cell.elements for cell in alive if cell.elements is not None])
            del self._cells[:count]
            self._bytes = 0

    def bound(self) -> None:
        """Keeps a loop that never reads a value flat in memory."""
        if len(self._cells) >= MAX_PENDING_OPS or self._bytes >= MAX_PENDING_BYTES:
            self.flush()


pending = Pending()
