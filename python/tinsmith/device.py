"""Devices, their names, and counters of the work done on them."""

from __future__ import annotations

import itertools
import os
import sys

from . import _core
from .context import UNSET, ContextVar
from .dtype import DType, dtypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any


def add_pip_libraries() -> None:
    """pip puts NVIDIA's libraries in nvidia/PACKAGE/lib, where the system's loader does not look."""
    for root in (os.path.abspath(os.path.join(entry, "nvidia")) for entry in sys.path if isinstance(entry, str)):
        for package in sorted(os.listdir(root)) if os.path.isdir(root) and os.access(root, os.R_OK) else ():
            _core.add_library_folder(os.path.join(root, package, "lib"))


add_pip_libraries()


def backend_names() -> list[str]:
    return list(itertools.takewhile(bool, map(_core.backend_name, itertools.count())))


def disk_path(device: object) -> str | None:
    """The file that a device such as "DISK:/tmp/weights" names."""
    return device[5:] if isinstance(device, str) and device[:5].upper() == "DISK:" else None


def library_name(device: str | Sequence[str]) -> str:
    """What the C library calls a device, or a list of them."""
    if disk_path(device):
        return "CPU"  # what is made for a file's tensor lies beside its mapping
    return device if isinstance(device, str) else ",".join(map(Device.canonicalize, device))


def is_dtype_supported(dtype: DType, device: str | None = None) -> bool:
    """Whether `device` computes with `dtype`."""
    return _core.device_supports(Device.canonicalize(device), dtype)


class OpenDevice:
    """One device, as `Device[name]` gives it."""

    def __init__(self, name: str) -> None:
        self.device: str = _core.device_name(name)
        self.description: str = _core.device_description(name)

    @property
    def renderer(self) -> OpenDevice:
        """tinygrad asks a device's renderer what it supports."""
        return self

    def supported_dtypes(self) -> set[DType]:
        return {dtype for dtype in dtypes.all if is_dtype_supported(dtype, self.device)}

    def synchronize(self) -> None:
        """Waits for all work given to the device."""
        _core.device_synchronize(self.device)

    def counters(self) -> dict[str, Any]:
        """The fields of the C library's tin_counters."""
        return _core.counters(self.device)

    def __repr__(self) -> str:
        return f"<Device {self.device}: {self.description}>"


class Devices:
    """The type of `Device`."""

    def __init__(self) -> None:
        self._opened: dict[str, OpenDevice] = {}

    @property
    def DEFAULT(self) -> str:
        """The name of the device that new tensors go to."""
        return _core.device_name()

    @DEFAULT.setter
    def DEFAULT(self, device: str) -> None:
        DEV.value = device

    @property
    def default(self) -> OpenDevice:
        return self[self.DEFAULT]

    def canonicalize(self, device: str | None) -> str:
        """The usual spelling: "cuda:0" is "CUDA"."""
        if device is None:
            return self.DEFAULT
        return _core.device_spelling(device) if (path := disk_path(device)) is None else f"DISK:{path}"

    def get_available_devices(self) -> Iterator[str]:
        """The names of the back ends that work on this machine."""
        for name in backend_names():
            try:
                yield self[name].device
            except RuntimeError:
                continue

    def __getitem__(self, device: str | None) -> OpenDevice:
        name = self.canonicalize(device)
        if name not in self._opened:
            self._opened[name] = OpenDevice(name)
        return self._opened[name]


Device = Devices()


class DefaultDevice(ContextVar):
    """The setting DEV. Empty means the library's own choice."""

    interface = renderer = arch = ""

    def __init__(self) -> None:
        super().__init__("DEV", "")

    def _parse(self, value: object) -> str:
        if value is not None and not isinstance(value, str):
            raise _core.BadValueError(f"DEV must name a device, not {value!r}")
        return value or ""

    def _set(self, value: str) -> None:
        _core.device_set_default(value or None)
        self._value = value

    def _set_for_thread(self, value: str) -> None:
        _core.device_set_default_for_thread(None if value is UNSET or not value else value)

    @property
    def device(self) -> str:
        return Device.canonicalize(self.value)

    def __repr__(self) -> str:
        return str(self.value)


def _counter(field: str) -> Any:
    def get(counters: Counters) -> Any:
        return _core.counters()[field] + counters._offsets.get(field, 0)

    def set_(counters: Counters, value: float) -> None:
        counters._offsets[field] = value - _core.counters()[field]

    return property(get, set_)


class Counters:
    """The type of `GlobalCounters`: work done since `reset`, and memory held now, over all devices."""

    kernel_count = _counter("kernels")
    compile_count = _counter("compiles")
    schedule_count = _counter("schedules")
    global_ops = _counter("ops")
    global_mem = _counter("bytes")
    time_sum_s = _counter("seconds")
    mem_used = _counter("memory_used")
    mem_peak = _counter("memory_peak")

    def __init__(self) -> None:
        self._offsets: dict[str, float] = {}

    @property
    def mem_used_per_device(self) -> MemoryByDevice:
        return MemoryByDevice()

    def reset(self) -> None:
        self._offsets.clear()
        _core.counters_reset()


class MemoryByDevice(dict[str, int]):
    """Lists the default device and those opened through `Device`, and answers for any other too."""

    def __init__(self) -> None:
        super().__init__({name: self.__missing__(name) for name in (Device.DEFAULT, *Device._opened)})

    def __missing__(self, device: str) -> int:
        return _core.counters(device)["memory_used"]


GlobalCounters = Counters()
DEV: DefaultDevice = DefaultDevice()
