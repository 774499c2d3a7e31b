"""The small utilities that tinygrad programs import. Every setting, such as BEAM, is an attribute of this too."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from . import _core, reexports
from .context import DEBUG, JIT, NO_COLOR, TRAINING, Context, ContextVar, getenv, setting
from .device import DEV, GlobalCounters
from .diskcache import diskcache, diskcache_clear, diskcache_get, diskcache_put
from .download import fetch
from .dtype import DEFAULT_FLOAT, DEFAULT_INT
from .progress import tqdm, trange

T = TypeVar("T")

OSX = sys.platform == "darwin"
WIN = sys.platform == "win32"
CI = os.environ.get("CI", "") != ""


def __getattr__(name: str) -> ContextVar:
    try:
        return setting("TC" if name == "USE_TC" else name)
    except KeyError:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None


reexports.serve(__name__)


# Sequences.


def prod(x: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, x, 1)


def dedup(x: Iterable[T]) -> list[T]:
    """The distinct items, in the order in which they first occur."""
    return list(dict.fromkeys(x))


def argfix(*x: Any) -> tuple[Any, ...]:
    """Makes f(2, 3) and f((2, 3)) the same."""
    if not x or not isinstance(x[0], tuple | list):
        return x
    if len(x) > 1:
        raise ValueError(f"bad arg {x}")
    return tuple(x[0])


def argsort(x: Any) -> Any:
    return type(x)(sorted(range(len(x)), key=x.__getitem__))


def all_same(items: Sequence[Any]) -> bool:
    return all(item == items[0] for item in items)


def all_int(t: Iterable[Any]) -> bool:
    return all(isinstance(item, int) for item in t)


def make_tuple(x: int | Iterable[int], cnt: int) -> tuple[int, ...]:
    return (x,) * cnt if isinstance(x, int) else tuple(x)


def flatten(nested: Iterable[Iterable[T]]) -> list[T]:
    return [item for inner in nested for item in inner]


def fully_flatten(nested: Any) -> list[Any]:
    """The leaves of lists, tuples and arrays nested to any depth."""
    if getattr(nested, "shape", None) == ():
        return [nested[()]]
    if isinstance(nested, str) or not (hasattr(nested, "__len__") and hasattr(nested, "__getitem__")):
        return [nested]
    return flatten(map(fully_flatten, nested))


def get_shape(x: Any) -> tuple[int, ...]:
    """The shape of nested lists."""
    if isinstance(x, str) or not hasattr(x, "__len__") or getattr(x, "shape", None) == ():
        return ()
    inner = [get_shape(item) for item in x]
    if not all_same(inner):
        raise ValueError(f"inhomogeneous shape from {x}")
    return (len(inner), *(inner[0] if inner else ()))


def partition(itr: Iterable[T], fxn: Callable[[T], object]) -> tuple[list[T], list[T]]:
    """The items for which `fxn` is true, and the rest."""
    chosen: list[T] = []
    rest: list[T] = []
    for item in itr:
        (chosen if fxn(item) else rest).append(item)
    return chosen, rest


def merge_dicts(ds: Iterable[dict[Any, T]]) -> dict[Any, T]:
    merged: dict[Any, T] = {}
    for key, value in flatten(each.items() for each in ds):
        if merged.setdefault(key, value) != value:
            raise RuntimeError(f"{key!r} has the different values {merged[key]!r} and {value!r}")
    return merged


def unwrap(x: T | None) -> T:
    assert x is not None
    return x


def get_single_element(x: Sequence[T]) -> T:
    assert len(x) == 1, f"expected one element, but there are {len(x)}"
    return x[0]


def get_child(obj: Any, key: str) -> Any:
    """What a state dict's name, such as "layers.0.bias", stands for."""
    for part in key.split("."):
        if part.isdigit():
            obj = obj[int(part)]
        else:
            obj = obj[part] if isinstance(obj, dict) else getattr(obj, part)
    return obj


# Numbers.


def ceildiv(num: Any, amt: Any) -> Any:
    return -(-num // amt)


def round_up(num: Any, amt: Any) -> Any:
    return ceildiv(num, amt) * amt


def round_down(num: Any, amt: Any) -> Any:
    return num // amt * amt


def next_power2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(x - 1, 0).bit_length()


def cdiv(x: int, y: int) -> int:
    """The quotient rounded towards zero; 0 if `y` is."""
    if y == 0:
        return 0
    return x // y if (x < 0) == (y < 0) else ceildiv(x, y)


def cmod(x: int, y: int) -> int:
    return x - cdiv(x, y) * y


def getbits(value: int, start: int, end: int) -> int:
    """Bits `start` to `end` inclusive."""
    return (value >> start) % (2 << (end - start))


def polyN(x: Any, p: Iterable[float]) -> Any:
    """The polynomial with coefficients `p`, highest first."""
    total: Any = 0.0
    for coefficient in p:
        total = total * x + coefficient
    return total


def strides_for_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, with 0 for an axis of size 1."""
    return tuple(0 if size == 1 else prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


# Text.

COLORS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")


def colored(st: str, color: str | None, background: bool = False) -> str:
    """`st` in a terminal colour; a name in capitals is the bright one."""
    if color is None or NO_COLOR.value not in ("", "0", 0):
        return st
    code = (90 if color.isupper() else 30) + (10 if background else 0) + COLORS.index(color.lower())
    return f"\033[{code}m{st}\033[0m"


def colorize_float(x: float) -> str:
    return colored(f"{x:7.2f}x", "green" if x < 0.75 else "red" if x > 1.15 else "yellow")


def ansistrip(s: str) -> str:
    return re.sub(r"\033\[[0-9;]*[mK]", "", s)


def ansilen(s: str) -> int:
    return len(ansistrip(s))


def time_to_str(t: float, w: int = 8) -> str:
    scale, unit = (1, "s ") if t > 10 else (1e3, "ms") if t > 0.01 else (1e6, "us")
    return f"{t * scale:{w}.2f}{unit}"


def size_to_str(s: int) -> str:
    for shift, unit in ((30, "GB"), (20, "MB"), (10, "KB")):
        if s >> shift:
            return f"{s / (1 << shift):.2f} {unit}"
    return f"{s} B"


def pluralize(st: str, cnt: int) -> str:
    return f"{cnt} {st}{'' if cnt == 1 else 's'}"


def to_function_name(s: str) -> str:
    """`s` with each character that an identifier cannot hold in hexadecimal."""
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"{ord(found[0]):02X}", ansistrip(s))


# Files and memory.


def temp(x: str, append_user: bool = False) -> str:
    """The path of `x` in the folder for temporary files."""
    import getpass
    import tempfile

    return os.path.join(tempfile.gettempdir(), f"{x}.{getpass.getuser()}" if append_user else x)


def fromimport(mod: str, frm: str) -> Any:
    return getattr(importlib.import_module(mod), frm)


def flat_mv(mv: memoryview) -> memoryview:
    """The bytes of `mv`, in one axis."""
    return mv.cast("B") if mv.nbytes else mv


def to_mv(ptr: int, sz: int) -> memoryview:
    """The `sz` bytes at the address `ptr`."""
    import ctypes

    return memoryview((ctypes.c_ubyte * sz).from_address(ptr)).cast("B")


def mv_address(mv: Any) -> int:
    import ctypes

    return ctypes.addressof(ctypes.c_char.from_buffer(mv))


# Timing.


class Timing(contextlib.ContextDecorator):
    """Prints how long a block took. `et` is that time in nanoseconds, which `on_exit` turns into more text."""

    def __init__(self, prefix: str = "", on_exit: Callable[[int], str] | None = None, enabled: object = True) -> None:
        self.prefix, self.on_exit, self.enabled = prefix, on_exit, enabled

    def __enter__(self) -> None:
        self.st = time.perf_counter_ns()

    def __exit__(self, *exception: object) -> None:
        self.et = time.perf_counter_ns() - self.st
        if self.enabled:
            print(f"{self.prefix}{self.et / 1e6:6.2f} ms{self.on_exit(self.et) if self.on_exit else ''}")


class Profiling(contextlib.ContextDecorator):
    """Runs a block under cProfile, prints the top share `frac` of the functions, and saves the profile to `fn`."""

    def __init__(
        self, enabled: object = True, sort: str = "cumtime", frac: float = 0.2, fn: str | None = None, ts: float = 1
    ) -> None:
        self.enabled, self.sort, self.frac, self.fn, self.time_scale = enabled, sort, frac, fn, ts

    def __enter__(self) -> None:
        import cProfile

        self._profile = cProfile.Profile(lambda: time.perf_counter() / self.time_scale)
        if self.enabled:
            self._profile.enable()

    def __exit__(self, *exception: object) -> None:
        import pstats

        if self.enabled:
            self._profile.disable()
            if self.fn:
                self._profile.dump_stats(self.fn)
            pstats.Stats(self._profile).strip_dirs().sort_stats(self.sort).print_stats(self.frac)


def save_profile(path: str | os.PathLike[str] | None = None) -> None:
    """Writes the trace of what PROFILE=1 has recorded, prints its table, and starts afresh."""
    _core.profile_save(path)


def profile_marker(name: str, color: str = "gray") -> None:
    """Prints `name` among the kernels that DEBUG=2 lists."""
    if DEBUG >= 2:
        print(f"-- {name}", file=sys.stderr)
