"""Settings that start from the environment, and that a thread can change for a block: `with Context(DEBUG=2): ...`."""

from __future__ import annotations

import contextvars
import functools
import itertools
import os
import sys
import threading
import types

from . import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any, ClassVar, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

UNSET: Any = object()  # a thread has no value of its own


class ThreadSettings(threading.local):
    def __init__(self) -> None:
        self.lasting: dict[str, Any] = {}  # set outside any block
        self.blocks: list[tuple[Context, dict[str, Any]]] = []  # that are open, the innermost last
        self.values: dict[str, Any] = {}  # what those come to; replaced, never changed


this_thread = ThreadSettings()
# A thread's number and its `values`, for libraries that hand a copy of the caller's `contextvars` to their own threads.
exported: contextvars.ContextVar[tuple[int, dict[str, Any]]] = contextvars.ContextVar("tinsmith settings")


def update_thread() -> None:
    """Puts the thread's blocks into effect. They may end in any order, as those of generators do."""
    before, values = this_thread.values, dict(this_thread.lasting)
    for _, block in this_thread.blocks:
        values.update(block)
    this_thread.values = values
    exported.set((threading.get_ident(), values))
    for key in before.keys() | values.keys():
        if before.get(key, UNSET) is not values.get(key, UNSET):
            ContextVar._cache[key]._set_for_thread(values.get(key, UNSET))


@functools.cache
def getenv(key: str, default: Any = 0) -> Any:
    """The environment variable `key`, converted to the type of `default`. It is read once."""
    text = os.environ.get(key)
    if text is None or not (text or isinstance(default, str)):
        return default
    try:
        return type(default)(text)
    except ValueError:
        raise _core.BadValueError(f"the environment: {key} must be {type(default).__name__}, not {text!r}") from None


class ContextVar:
    """A named setting, which compares and tests as its `value`.

    Assigning to `value` changes the innermost `Context` of this thread that sets it, or with none, the whole process.
    """

    _cache: ClassVar[dict[str, ContextVar]] = {}
    changes: ClassVar[int] = 0  # of the settings that the library does not keep, so that others know when to look again
    belongs_to_thread = False  # even outside a Context

    def __init__(self, key: str, default_value: Any) -> None:
        if key in ContextVar._cache:
            raise RuntimeError(f"attempt to recreate ContextVar {key}")
        self.key = key
        self._value = self._initial = self._parse(getenv(key, default_value))
        ContextVar._cache[key] = self

    @property
    def value(self) -> Any:
        return self._get()

    @value.setter
    def value(self, value: Any) -> None:
        value = self._parse(plain(value))
        blocks = [block for _, block in this_thread.blocks if self.key in block]
        if not blocks and not self.belongs_to_thread:
            self._set(value)
            return
        self._set_for_thread(value)  # which may refuse it
        (blocks[-1] if blocks else this_thread.lasting)[self.key] = value
        update_thread()

    @property
    def changed(self) -> bool:
        return self.value != self._initial

    def _parse(self, value: Any) -> Any:
        return value

    def _get(self) -> Any:
        return this_thread.values.get(self.key, self._value)

    def _set(self, value: Any) -> None:
        self._value = value
        ContextVar.changes += 1

    def _set_for_thread(self, value: Any) -> None:
        ContextVar.changes += 1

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


def plain(value: Any) -> Any:
    return value.value if isinstance(value, ContextVar) else value


def to_integer(key: str, value: Any) -> int:
    try:
        number = int(value)
        if (isinstance(value, str) or number == value) and abs(number) < 1 << 63:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise _core.BadValueError(f"{key} must be an integer, not {value!r}")


class Switch(ContextVar):
    """An integer setting that the package keeps."""

    def _parse(self, value: Any) -> int:
        return to_integer(self.key, value)


class Option(Switch):
    """An integer setting that the C library keeps."""

    def __init__(self, key: str, belongs_to_thread: bool = False) -> None:
        ContextVar._cache[key] = self
        self.key, self.belongs_to_thread = key, belongs_to_thread

    def _get(self) -> Any:
        return _core.option_get(self.key)

    def _set(self, value: int) -> None:
        _core.option_set(self.key, value)

    def _set_for_thread(self, value: int) -> None:
        if value is UNSET:
            _core.option_unset_for_thread(self.key)
        else:
            _core.option_set_for_thread(self.key, value)


def source_line() -> bytes:
    """The innermost line on the stack that is outside this package, as "model.py:12"."""
    package, frame = os.path.dirname(__file__) + os.sep, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}".encode(errors="replace")


class ProfileOption(Option):
    """While it is on, each op notes the line that it came from."""

    users: ClassVar[set[int | None]] = set()  # the threads that it is on for, and None for the process

    def _set(self, value: int) -> None:
        super()._set(value)
        self._note(None, value)

    def _set_for_thread(self, value: int) -> None:
        super()._set_for_thread(value)
        self._note(threading.get_ident(), value is not UNSET and value)

    def _note(self, user: int | None, is_on: int) -> None:
        (self.users.add if is_on else self.users.discard)(user)
        _core.set_locator(source_line if self.users else None)


# tinygrad's switches that tune its speed, or that let it skip a check or some precision. Any value is right here.
HINTS = {
    **dict.fromkeys(["IMAGE", "FLOAT16", "OPENPILOT_HACKS", "FUSE_OPTIM", "FUSE_ARANGE", "FUSE_CONV_BW"], 0),
    **dict.fromkeys(["NOLOCALS", "NO_MEMORY_PLANNER", "USE_ATOMICS", "TC_OPT", "PCONTIG", "MAX_KERNEL_BUFFERS"], 0),
    **dict.fromkeys(["IGNORE_BEAM_CACHE", "PARALLEL", "ALL2ALL", "NULL_ALLOW_COPYOUT", "IGNORE_OOB"], 0),
    **dict.fromkeys(["TC", "TRACEMETA", "TRANSCENDENTAL", "SPLIT_REDUCEOP", "LRU", "RING", "CHECK_OOB"], 1),
    **dict.fromkeys(["CCACHE", "SCACHE", "ALLREDUCE_CAST", "DISABLE_FAST_IDIV", "TUPLE_ORDER"], 1),
    "TC_SELECT": -1,
    "JIT_BATCH_SIZE": 32,
}

# Those that promise a check or a behaviour that Tinsmith lacks: the values that ask for none, and what to do instead.
PROMISES = {
    "VALIDATE_WITH_CPU": ((0,), "compare with a run under DEV=INTERP"),
    "SPEC": ((1, 0), "VERIFY=1 checks each graph"),
    "DISALLOW_BROADCAST": ((0,), "operands always broadcast"),
    "ALLOW_DEVICE_USAGE": ((1,), "a device opens whenever it is needed"),
    "MAX_BUFFER_SIZE": ((0,), "only memory limits a buffer"),
    "CAPTURING": ((1,), "a JIT records all that its function does"),
    "CAPTURE_PROCESS_REPLAY": ((0,), "DEBUG=4 prints each kernel"),
    "DEBUG_RANGEIFY": ((0,), "VIZ=1 draws each schedule"),
    "TRACK_MATCH_STATS": ((0,), "VIZ=1 draws each schedule"),
}


class Promise(Switch):
    def _parse(self, value: Any) -> int:
        number, (accepted, remedy) = super()._parse(value), PROMISES[self.key]
        if number not in accepted:
            raise NotImplementedError(f"Tinsmith does not have {self.key}={number}: {remedy}")
        return number


def setting(key: str) -> ContextVar:
    """The setting called `key`. Raises KeyError if there is none."""
    return ContextVar._cache[key] if key in ContextVar._cache else Switch(key, HINTS[key])


class Context:
    """Changes settings for this thread, during a `with` block or each call of a decorated function."""

    def __init__(self, **values: Any) -> None:
        self.kwargs = values

    def __enter__(self) -> None:
        block = {key: setting(key)._parse(plain(value)) for key, value in self.kwargs.items()}
        this_thread.blocks.append((self, block))
        try:
            update_thread()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        blocks = this_thread.blocks
        for i in reversed(range(len(blocks))):
            if blocks[i][0] is self:
                del blocks[i]
                break
        update_thread()

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def in_context(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = function(*args, **kwargs)
            return self._resuming(result) if isinstance(result, types.GeneratorType) else result

        return in_context  # type: ignore[return-value]

    def _resuming(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A generator's body runs after the call. The settings hold while it does, and not between its items."""
        resume: Callable[[Any], Any] = generator.send
        sent = None
        while True:
            try:
                with self:
                    item = resume(sent)
            except StopIteration as end:
                return end.value
            try:
                resume, sent = generator.send, (yield item)
            except BaseException as error:
                resume, sent = generator.throw, error


for name in itertools.takewhile(bool, map(_core.option_name, itertools.count())):
    Option(name)
for name, (accepted, _) in PROMISES.items():
    Promise(name, accepted[0])

DEBUG = setting("DEBUG")
JIT = setting("JIT")
TRAINING = Option("TRAINING", belongs_to_thread=True)
NO_GRAD = Option("NO_GRAD", belongs_to_thread=True)
PROFILE = ProfileOption("PROFILE")
PROFILE.value = PROFILE.value
NO_COLOR = ContextVar("NO_COLOR", "")
EMULATED_DTYPES = ContextVar("EMULATED_DTYPES", "")  # a hint too
