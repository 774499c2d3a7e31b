"""Sources: what may answer differently each time it is read, such as a random generator, a clock or an iterator.

No guard can tell what a source would say next. So a recorded run is watched, and not replayed if it reads one.
"""

from __future__ import annotations

import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .opaque import is_opaque_module

CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
# Built-in functions, by name. These count whoever calls them,
DRAWS = {"random", "getrandbits", "urandom"}
# and these only if the program does: a logger may read the clock, and an import reads files.
READS = {*CLOCKS, *(f"{clock}_ns" for clock in CLOCKS), "localtime", "now", "today"}
READS |= {"input", "read", "readline", "readlines", "readinto", "next", "get", "globals", "eval"}
QUEUES = {"queue", "multiprocessing.queues"}
TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial"}


class Generator(NamedTuple):
    """Random numbers from an extension, whose calls a profiler does not see. A draw shows in its state."""

    place: str
    state: Callable[[], bytes]


def generator_of(value: Any, place: str) -> Generator | None:
    module = str(type(value).__module__)
    if module.startswith("numpy.random") and hasattr(value, "random"):
        return Generator(place, lambda: pickle.dumps(value))
    if module.startswith("torch") and type(value).__name__ == "Generator":
        return Generator(place, lambda: bytes(value.get_state().tolist()))
    return None


def global_generator(module: str, name: str) -> Generator | None:
    """The generator that this attribute of a module draws from."""
    if f"{module}.{name}.".startswith("numpy.random."):
        import numpy as np

        return Generator("numpy.random", lambda: pickle.dumps(np.random.get_state(legacy=False)))
    if module == "torch" and name.removesuffix("_like") in TORCH_DRAWS:
        return generator_of(sys.modules[module].default_generator, f"torch.{name}")
    return None


def is_fixed_seed(frame: types.FrameType) -> bool:
    return frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is not None


class Sources:
    """Those that a function can reach."""

    def __init__(self) -> None:
        self.generators: dict[str, Generator] = {}
        self.has_iterator = False

    def add(self, generator: Generator | None) -> None:
        if generator:
            self.generators[generator.place] = generator

    def add_object(self, value: Any, place: str) -> None:
        self.has_iterator |= isinstance(value, Iterator)
        self.add(generator_of(value, place))

    def is_read_by(self, function: Any, frame: types.FrameType) -> bool:
        """For a built-in `function` with one of the names above, and the frame that calls it."""
        if function.__name__ == "get":
            return function.__qualname__ == "SimpleQueue.get"
        if function is next and not self.has_iterator:
            return False
        return function.__name__ in DRAWS or not is_opaque_module(frame.f_globals.get("__name__", ""))

    def watch(self, run: Callable[[], Any]) -> tuple[Any, str | None]:
        """Returns what `run` does, and the name of a source that it read."""
        read: list[str] = []
        seeded: dict[int, Any] = {}  # by this run, so they give the same numbers in the next

        def on_event(frame: types.FrameType, event: str, function: Any) -> None:
            if event == "c_call":
                if function.__name__ == "seed" and is_fixed_seed(frame):
                    seeded[id(function.__self__)] = function.__self__
                elif (
                    function.__name__ in names
                    and id(function.__self__) not in seeded
                    and self.is_read_by(function, frame)
                ):
                    read.append(f"{function.__qualname__}()")
            elif event == "call" and frame.f_code.co_name == "get" and frame.f_globals.get("__name__") in QUEUES:
                read.append("a queue")

        names, states = DRAWS | READS, [generator.state() for generator in self.generators.values()]
        if sys.getprofile():  # a thread has only one, and a profiler in C could not be put back
            result = run()
        else:
            sys.setprofile(on_event)
            try:
                result = run()
            finally:
                sys.setprofile(None)
        read += [each.place for each, before in zip(self.generators.values(), states) if each.state() != before]
        return result, read[0] if read else None
