"""tinygrad's device "DISK:path": a tensor over the bytes of a file.

A disk tensor reads its part of the file when its values are first needed, and owns them from then on. A write through
it, or through a dense view of it, reaches the file at once. Any other op gives an ordinary tensor on the CPU.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import _core, conversion, habits
from .dtype import DType, DTypeLike, strong_dtype, to_dtype
from .tensor import Tensor

# Files are stamped by a clock that moves in ticks, so a second write within the tick of the first would not show.
LONGEST_TICK_NS = 10_000_000


def stamp_of(file: int | str) -> tuple[int, ...]:
    facts = os.stat(file)
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns


class OpenFile:
    """A file, which all of the process's tensors over it share, so that it can tell their writes from anyone else's."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.writable = not os.path.exists(path) or os.access(path, os.W_OK)
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT if self.writable else os.O_RDONLY, 0o666)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.stamp = stamp_of(self.descriptor)
        self.lock = threading.Lock()
        self.loaded: weakref.WeakValueDictionary[int, DiskTensor] = weakref.WeakValueDictionary()
        if self.stamp[2] and 0 <= time.time_ns() - self.stamp[-1] < LONGEST_TICK_NS:
            time.sleep(LONGEST_TICK_NS / 1e9)

    def is_at(self, path: str) -> bool:
        """Whether `path` still names this file, and nobody else has written to it."""
        return os.path.exists(path) and stamp_of(path) == self.stamp

    def read(self, offset: int, size: int) -> bytearray:
        raw, done = bytearray(size), 0
        with self.lock:
            while done < size and (count := os.preadv(self.descriptor, [memoryview(raw)[done:]], offset + done)):
                done += count
            if done < size or stamp_of(self.descriptor) != self.stamp:
                raise OSError(f"{self.path} has changed since it was opened; make a new tensor of it")
        return raw

    def write(self, offset: int, raw: bytes | bytearray) -> None:
        if not self.writable:
            raise PermissionError(f"{self.path} is read-only")
        with self.lock:
            was_known, done = stamp_of(self.descriptor) == self.stamp, 0
            while done < len(raw):
                done += os.pwrite(self.descriptor, memoryview(raw)[done:], offset + done)
            if was_known:
                facts = os.stat(self.descriptor)
                with contextlib.suppress(PermissionError):  # a time that no later write can get
                    os.utime(self.descriptor, ns=(facts.st_atime_ns, facts.st_mtime_ns - 1))
                self.stamp = stamp_of(self.descriptor)
        for tensor in list(self.loaded.values()):
            tensor._update(offset, raw)


open_files: weakref.WeakValueDictionary[str, OpenFile] = weakref.WeakValueDictionary()


def open_file(path: str, size: int) -> OpenFile:
    """The file at `path`, which is created or extended to hold `size` bytes."""
    file = open_files.get(os.path.realpath(path))
    if file is None or not file.is_at(path):
        file = open_files[os.path.realpath(path)] = OpenFile(path)
    if file.stamp[2] < size:
        file.write(size - 1, b"\0")
    return file


class DiskTensor(Tensor):
    """Dense elements at `offset` in a file. The extension calls `_load` when it first needs the tensor's handle."""

    def __init__(self, file: OpenFile, path: str, offset: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._file, self._path, self._offset = file, path, offset
        self._form = Tensor.empty(shape, dtype=dtype, device="CPU")  # never computed

    def _read(self) -> Tensor:
        raw = self._file.read(self._offset, self.nbytes())
        return conversion.from_bytes(raw, self.dtype, "CPU").reshape(self.shape)

    def _load(self) -> DiskTensor:
        return self._hold(self._read())

    def _hold(self, values: Tensor) -> DiskTensor:
        _core.adopt(self, values)
        self._file.loaded[id(self)] = self
        return self

    def _is_loaded(self) -> bool:
        return id(self) in self._file.loaded

    def _values(self) -> Tensor:
        """An ordinary tensor on the storage of this one."""
        return _core.adopt(Tensor.__new__(Tensor), self)

    def _update(self, offset: int, raw: bytes | bytearray) -> None:
        """Follows a write to the file."""
        size, skipped = self.dtype.itemsize, offset - self._offset
        start, end = max(skipped, 0), min(skipped + len(raw), self.nbytes())
        if start < end:
            part = self._values().flatten()[start // size : -(-end // size)]
            patched = conversion.to_bytes(part)
            patched[start % size : start % size + end - start] = raw[start - skipped : end - skipped]
            part.assign(conversion.from_bytes(patched, self.dtype, "CPU")).realize()

    def whole_path(self) -> str | None:
        """The path of a file that holds just this tensor's bytes, if there is one."""
        return self._path if self._file.is_at(self._path) and self.nbytes() == self._file.stamp[2] else None

    @property
    def device(self) -> Any:
        return f"DISK:{self._path}"

    @property
    def shape(self) -> Any:
        return self._form.shape

    @property
    def dtype(self) -> DType:
        return self._form.dtype

    @property
    def ndim(self) -> int:
        return self._form.ndim

    def numel(self) -> Any:
        return self._form.numel()

    def _part(self, skipped: int, form: Tensor, values: Tensor | None) -> DiskTensor:
        part = DiskTensor(self._file, self._path, self._offset + skipped * self.dtype.itemsize, form.shape, form.dtype)
        return part if values is None else part._hold(values)

    def bitcast(self, dtype: DTypeLike | None) -> Any:
        return self._part(0, self._form.bitcast(dtype), self._values().bitcast(dtype) if self._is_loaded() else None)

    def clone(self, device: Any = None) -> Any:
        return self.to(device or "CPU")

    def to(self, device: Any = ..., dtype: Any = None, non_blocking: bool = False) -> Any:
        device, dtype = habits.destination(device, dtype)
        if device is ... or dtype is not None:
            return super().to(device, dtype)
        if device == self.device:
            return self
        return (self._values().clone() if self._is_loaded() else self._read()).to(device)

    def to_(self, device: Any) -> Any:
        return self.replace(self.to(device))

    def replace(self, x: Any) -> Any:
        super().replace(x)
        del self._file.loaded[id(self)]
        self.__class__ = Tensor  # type: ignore[assignment]
        return self

    def assign(self, x: Any) -> Any:
        values = Tensor.empty(self.shape, dtype=self.dtype, device="CPU").assign(on_cpu(x))
        self._file.write(self._offset, conversion.to_bytes(values))
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        part = self[key]
        if isinstance(part, DiskTensor):
            part.assign(value)
        else:
            changed = self.clone()
            changed[key] = on_cpu(value)
            self.assign(changed)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.clone().__reduce__()


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def staying_on_disk(method: Callable[..., Any]) -> Any:
    """`method`, whose dense views are parts of the file. Any others are copies."""

    def view(self: DiskTensor, *args: Any, **kwargs: Any) -> Any:
        result = method(self._form, *args, **kwargs)
        forms = as_tuple(result)
        starts = [_core.dense_offset(form) if _core.same_storage(form, self._form) else -1 for form in forms]
        needs_values = self._is_loaded() or min(starts, default=0) < 0
        views: Any = as_tuple(method(self._values(), *args, **kwargs)) if needs_values else [None] * len(forms)
        parts = tuple(
            values.clone() if start < 0 else self._part(start, form, values)
            for start, form, values in zip(starts, forms, views)
        )
        return parts if isinstance(result, tuple) else parts[0]

    return view


def writing_to_disk(operator: Callable[..., Any]) -> Any:
    return lambda self, other: self.assign(operator(self, other))


VIEWS = """__getitem__ chunk detach expand flatten permute rearrange reshape shrink shrink_to split squeeze transpose
unflatten unsqueeze view"""
for name in VIEWS.split():
    setattr(DiskTensor, name, staying_on_disk(getattr(Tensor, name)))
for name in "add sub mul truediv floordiv matmul pow and or xor lshift rshift".split():
    setattr(DiskTensor, f"__i{name}__", writing_to_disk(getattr(Tensor, f"__{name}__")))


def on_cpu(value: Any) -> Any:
    return value.to("CPU") if isinstance(value, Tensor) else value


def take_place(target: Any, source: DiskTensor) -> Tensor:
    """Turns the Python object `target` into a tensor like `source`."""
    target.__class__ = DiskTensor
    vars(target).update(vars(source))
    return target._hold(source) if source._is_loaded() else target


def empty(path: str, shape: tuple[int, ...], dtype: DTypeLike) -> DiskTensor:
    """The start of the file at `path`, with whatever it holds."""
    dtype = strong_dtype(to_dtype(dtype))
    return DiskTensor(open_file(path, math.prod(shape) * dtype.itemsize), path, 0, shape, dtype)


def whole_file(path: str | os.PathLike[str], dtype: DType) -> DiskTensor:
    return empty(os.path.abspath(path), (os.path.getsize(path) // dtype.itemsize,), dtype)
