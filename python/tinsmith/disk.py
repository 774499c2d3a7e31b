"""tinygrad's device "DISK:path": a tensor over the bytes of a file.

The file is mapped into CPU memory, so reading needs nothing special. What this adds is that a write through the tensor,
or through a dense view of it, reaches the file at once. Any other op gives an ordinary tensor on the CPU.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from collections.abc import Callable
from typing import Any

from . import _core, conversion
from .dtype import DType, DTypeLike, strong_dtype, to_dtype
from .tensor import Tensor


class MappedFile:
    """The first `size` bytes of a file, which is created or extended to hold them."""

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.writable = not os.path.exists(path) or os.access(path, os.W_OK)
        with open(path, "a+b" if self.writable else "rb") as file:
            if os.fstat(file.fileno()).st_size < size:
                file.truncate(size)
            access = mmap.ACCESS_WRITE if self.writable else mmap.ACCESS_COPY
            self.memory = mmap.mmap(file.fileno(), size, access=access) if size else mmap.mmap(-1, 1)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))


VIEWS = """__getitem__ chunk detach expand flatten permute rearrange reshape shrink shrink_to split squeeze transpose
unflatten unsqueeze view"""


def staying_on_disk(method: Callable[..., Any]) -> Any:
    def view(self: DiskTensor, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        return tuple(map(self._part, result)) if isinstance(result, tuple) else self._part(result)

    return view


class DiskTensor(Tensor):
    """Dense elements at `offset` in a file."""

    def __init__(self, file: MappedFile, offset: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._file, self._offset = file, offset
        self._map(shape, dtype)

    def _map(self, shape: tuple[int, ...], dtype: DType) -> None:
        address = self._file.address + self._offset
        if address % dtype.itemsize:  # kernels need aligned elements
            _core.adopt(self, _core.from_data(address, shape, dtype, "CPU"))
        else:
            _core.adopt(self, _core.from_memory(address, shape, dtype, "CPU", False, self._file))

    @property
    def device(self) -> Any:
        return f"DISK:{self._file.path}"

    def _part(self, view: Tensor) -> Tensor:
        """`view` on the disk, if it is dense."""
        address = _core.dense_address(view) if view is not self and _core.same_storage(view, self) else 0
        skipped = address - _core.dense_address(self)
        if not 0 <= skipped < self.nbytes():
            return view
        return DiskTensor(self._file, self._offset + skipped, view.shape, view.dtype)

    def bitcast(self, dtype: DTypeLike | None) -> Any:
        result = super().bitcast(dtype)
        return DiskTensor(self._file, self._offset, result.shape, result.dtype)

    def clone(self, device: Any = None) -> Any:
        """The values as they are now, since a later write changes the file at once."""
        return super().clone(device or "CPU").realize()

    def to(self, device: Any) -> Any:
        return self if device == self.device else self.clone().to(device)

    def to_(self, device: Any) -> Any:
        return self.replace(self.to(device))

    def replace(self, x: Any) -> Any:
        super().replace(x)
        self.__class__ = Tensor  # type: ignore[assignment]
        return self

    def assign(self, x: Any) -> Any:
        if not self._file.writable:
            raise PermissionError(f"{self._file.path} is read-only")
        raw = conversion.to_bytes(Tensor.empty(self.shape, dtype=self.dtype, device="CPU").assign(on_cpu(x)))
        self._file.memory[self._offset : self._offset + len(raw)] = raw
        self._map(self.shape, self.dtype)
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        part = self[key]
        if isinstance(part, DiskTensor):
            part.assign(value)
            self._map(self.shape, self.dtype)
        else:
            changed = self.clone()
            changed[key] = on_cpu(value)
            self.assign(changed)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.clone().__reduce__()


for name in VIEWS.split():
    setattr(DiskTensor, name, staying_on_disk(getattr(Tensor, name)))


def on_cpu(value: Any) -> Any:
    return value.to("CPU") if isinstance(value, Tensor) else value


def empty(path: str, shape: tuple[int, ...], dtype: DTypeLike) -> DiskTensor:
    """The start of the file at `path`, with whatever it holds."""
    dtype = strong_dtype(to_dtype(dtype))
    return DiskTensor(MappedFile(path, math.prod(shape) * dtype.itemsize), 0, shape, dtype)


def whole_file(path: os.PathLike[str], dtype: DType) -> DiskTensor:
    return empty(os.path.realpath(path), (os.path.getsize(path) // dtype.itemsize,), dtype)
