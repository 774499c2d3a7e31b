"""Measures one case on one library, in a process that holds no other. run.py starts it.

Usage: worker.py REQUEST RESULT_FILE, where both are JSON.
"""

import fcntl
import json
import os
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from libraries import Array, Step, open_library
from workloads import WORKLOADS

SAMPLED_VALUES = 4096
LEAST_TIMINGS = 3
BATCH_SECONDS = 0.004  # quicker steps are timed several at once, so that the clock and the wait do not count


def memory(field: str) -> int:
    """Bytes of this process in memory: VmRSS now, VmHWM at the most."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_batch(step: Step, wait: Callable[[Array], None], count: int) -> float:
    start = perf_counter()
    for _ in range(count - 1):
        step()
    wait(step())
    return (perf_counter() - start) / count


def median_seconds(step: Step, wait: Callable[[Array], None], budget: float, count: int = 1) -> float:
    while time_batch(step, wait, count) * count < BATCH_SECONDS:
        count *= 2
    timings: list[float] = []
    while len(timings) < LEAST_TIMINGS or sum(timings) * count < budget:
        timings.append(time_batch(step, wait, count))
    return statistics.median(timings)


def sample(values: np.ndarray) -> list[float]:
    positions = np.random.default_rng(0).integers(values.size, size=min(values.size, SAMPLED_VALUES))
    return values.reshape(-1)[positions].tolist()


def measure(request: dict[str, Any]) -> dict[str, Any]:
    # Workers that run together share this lock to warm up. Each then holds it alone, until its process ends.
    lock = os.open(request.get("lock", "lock"), os.O_CREAT | os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_SH)

    case = WORKLOADS[request["workload"]].make(*request["arguments"])
    library = open_library(request["library"], request["device"])
    generator = np.random.default_rng(0)
    drawn = [{name: each.draw(generator) for name, each in group.items()} for group in (case.parameters, case.inputs)]

    memory_before = memory("VmRSS")
    parameters, inputs = ({name: library.array(x, request["dtype"]) for name, x in group.items()} for group in drawn)
    start = perf_counter()
    step = library.step(case.mode, case.function, parameters, inputs)
    losses = []
    for _ in range(3):
        if case.mode == "train":
            losses.append(library.numpy(step()).item())
        else:
            library.wait(step())
    result: dict[str, Any] = {"first_steps": perf_counter() - start}

    fcntl.flock(lock, fcntl.LOCK_EX)
    if request["seconds"]:
        result["seconds"] = median_seconds(step, library.wait, request["seconds"])
    if steps := request.get("steps"):
        time_batch(step, library.wait, steps // 10)
        settled = memory("VmRSS")
        time_batch(step, library.wait, steps)
        result["growth"] = memory("VmRSS") - settled
    result["peak"] = memory("VmHWM") - memory_before
    result["answer"] = losses or sample(library.numpy(step()))
    return result


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(sys.argv[1]))))
