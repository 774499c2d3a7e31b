"""Settings that start from the environment and can be changed for a block: `with Context(DEBUG=2): ...`."""

from __future__ import annotations

import functools
import os
import sys

from . import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, ClassVar, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def getenv(key: str, default: Any = 0) -> Any:
    """The environment variable `key`, converted to the type of `default`. It is read once."""
    return type(default)(os.environ.get(key, default))


class ContextVar:
    """A named, process-wide setting, which compares and tests as its `value`."""

    _cache: ClassVar[dict[str, ContextVar]] = {}
    changes: ClassVar[int] = 0  # counts every assignment, so that others can tell when to look again

    def __init__(self, key: str, default_value: Any) -> None:
        if key in ContextVar._cache:
            raise RuntimeError(f"attempt to recreate ContextVar {key}")
        ContextVar._cache[key] = self
        self.key = key
        self._value = self._initial = getenv(key, default_value)

    @property
    def value(self) -> Any:
        return self._get()

    @value.setter
    def value(self, value: Any) -> None:
        self._set(value.value if isinstance(value, ContextVar) else value)
        ContextVar.changes += 1

    @property
    def changed(self) -> bool:
        return self.value != self._initial

    def _get(self) -> Any:
        return self._value

    def _set(self, value: Any) -> None:
        self._value = value

    def tolist(self, obj: object = None) -> list[Any]:
        """The comma-separated parts of the value, or the attributes of `obj` that they name."""
        return [part if obj is None else getattr(obj, part) for part in str(self.value).split(",") if part]

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> Any:
        return self.value == other

    def __lt__(self, other: Any) -> Any:
        return self.value < other

    def __le__(self, other: Any) -> Any:
        return self.value <= other

    def __gt__(self, other: Any) -> Any:
        return self.value > other

    def __ge__(self, other: Any) -> Any:
        return self.value >= other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<ContextVar {self.key}={self.value!r}>"


class Option(ContextVar):
    """An integer option that the C library keeps."""

    def __init__(self, key: str) -> None:
        ContextVar._cache[key] = self
        self.key = key

    def _get(self) -> Any:
        return _core.option_get(self.key)

    def _set(self, value: Any) -> None:
        _core.option_set(self.key, int(value))


def source_line() -> bytes:
    """The innermost line on the stack that is outside this package, as "model.py:12"."""
    package, frame = os.path.dirname(__file__) + os.sep, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}".encode(errors="replace")


class ProfileOption(Option):
    """While it is on, each op notes the line that it came from."""

    def _set(self, value: Any) -> None:
        super()._set(value)
        _core.set_locator(source_line if value else None)


# tinygrad's switches for its own internals. Programs may set them, and nothing here reads them.
WITHOUT_EFFECT = {
    **dict.fromkeys(["IMAGE", "FLOAT16", "FUSE_OPTIM", "IGNORE_BEAM_CACHE", "CHECK_OOB", "PARALLEL"], 0),
    **dict.fromkeys(["NOLOCALS", "NO_MEMORY_PLANNER", "USE_ATOMICS", "TC_OPT", "PCONTIG", "VALIDATE_WITH_CPU"], 0),
    **dict.fromkeys(["FUSE_ARANGE", "FUSE_CONV_BW", "IGNORE_OOB", "MAX_KERNEL_BUFFERS", "ALL2ALL"], 0),
    **dict.fromkeys(["TC", "TRACEMETA", "CAPTURING", "TRANSCENDENTAL", "SPLIT_REDUCEOP", "LRU", "RING", "SPEC"], 1),
    **dict.fromkeys(["OPENPILOT_HACKS", "MAX_BUFFER_SIZE", "CAPTURE_PROCESS_REPLAY", "NULL_ALLOW_COPYOUT"], 0),
    **dict.fromkeys(["DEBUG_RANGEIFY", "DISALLOW_BROADCAST", "TRACK_MATCH_STATS"], 0),
    **dict.fromkeys(
        ["CCACHE", "SCACHE", "ALLOW_DEVICE_USAGE", "ALLREDUCE_CAST", "DISABLE_FAST_IDIV", "TUPLE_ORDER"], 1
    ),
    "TC_SELECT": -1,
    "JIT_BATCH_SIZE": 32,
    "EMULATED_DTYPES": "",
}


def setting(key: str) -> ContextVar:
    """The setting called `key`. Raises KeyError if there is none."""
    if key in ContextVar._cache:
        return ContextVar._cache[key]
    return Option(key) if _core.has_option(key) else ContextVar(key, WITHOUT_EFFECT[key])


class Context:
    """Changes settings for a `with` block, or for each call of a decorated function."""

    def __init__(self, **values: Any) -> None:
        self.kwargs = values
        self._saved: list[list[tuple[ContextVar, Any]]] = []

    def __enter__(self) -> None:
        changes = [(setting(key), value) for key, value in self.kwargs.items()]
        self._saved.append([(variable, variable.value) for variable, _ in changes])
        try:
            for variable, value in changes:
                variable.value = value
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        for variable, value in self._saved.pop():
            variable.value = value

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def in_context(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return in_context  # type: ignore[return-value]


DEBUG = setting("DEBUG")
JIT = setting("JIT")
TRAINING = setting("TRAINING")
PROFILE = ProfileOption("PROFILE")
PROFILE.value = PROFILE.value
NO_COLOR = ContextVar("NO_COLOR", "")
