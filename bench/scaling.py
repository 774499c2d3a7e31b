"""A simulation of a training step on more cores than this machine has.

Kernels are planned for the given number of threads, and one thread runs and times their tasks (DEBUG=5). The times are
then replayed as the pool would deal and steal them. Each phase ends in a barrier, and no kernel is quicker than its
bytes allow at the stated memory bandwidth. Efficiency is the measured time of the step planned for one thread, over
the simulated time multiplied by the threads. Contention for a shared cache, lower clocks and the host's time between
kernels are left out, and small kernels run one after another.

Usage: python bench/scaling.py [--models resnet50 bert] [--threads 16 64] [--bandwidth 200] [--worst 10]
"""

import argparse
import collections
import heapq
import math
import os
import re
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

from scaling_models import MODELS
from tinsmith import Context

BARRIER_US = 1.0  # for each level of a binary tree of the threads
STEAL_US = 0.2


@dataclass
class Kernel:
    name: str = ""
    bytes: float = 0  # of its buffers, and of shared scratch that is written and read back
    phases: list[tuple[int, list[float]]] = field(default_factory=list)  # its threads, and each task's microseconds

    @property
    def work(self) -> float:
        return sum(sum(tasks) for _, tasks in self.phases)


def record(step: Callable[[], object]) -> list[Kernel]:
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with Context(DEBUG=5):
                step()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        kernels = [Kernel()]
        for line in log:
            if line.startswith("scratch "):
                kernels[-1].bytes += 2 * int(line.split()[1])
            elif line.startswith("phase "):
                _, threads, *tasks = line.split()
                kernels[-1].phases.append((int(threads), list(map(float, tasks))))
            elif found := re.match(r"CPU +([\d.]+) us .* ([\d.]+) GB/s +(.*)", line):
                kernels[-1].name = found[3]
                kernels[-1].bytes += float(found[1]) * float(found[2]) * 1e3
                kernels.append(Kernel())
    return kernels[:-1]


def replay(tasks: list[float], threads: int) -> float:
    """The microseconds until the last thread is done. A thief pays what a thread's first task cost beyond the rest,
    which is mostly packing."""
    left = [[len(tasks) * i // threads, len(tasks) * (i + 1) // threads] for i in range(threads)]
    start_up = max(statistics.median(tasks[first] for first, _ in left) - statistics.median(tasks), 0)
    clocks, end = [(0.0, thread) for thread in range(threads)], 0.0
    while clocks:
        now, thread = heapq.heappop(clocks)
        end = max(end, now)
        stretch = next((each for each in left[thread:] + left[:thread] if each[0] < each[1]), None)
        if stretch is None:
            continue
        count = (stretch[1] - stretch[0] + 3) // 4
        if stretch is left[thread]:
            now += sum(tasks[stretch[0] : stretch[0] + count])
            stretch[0] += count
        else:
            now += sum(tasks[stretch[1] - count : stretch[1]]) + STEAL_US + start_up
            stretch[1] -= count
        heapq.heappush(clocks, (now, thread))
    return end + BARRIER_US * math.log2(threads)


def simulate(kernel: Kernel, bandwidth: float) -> float:
    return max(sum(replay(tasks, threads) for threads, tasks in kernel.phases), kernel.bytes / bandwidth / 1e3)


def measure(model: str, options: argparse.Namespace) -> dict[int, list[Kernel]]:
    """For each count of threads, each kernel's quickest run. The counts take turns, so that all meet the same noise."""
    runs = collections.defaultdict(list)
    with Context(DEV="CPU", INTERPRET=0):
        step = MODELS[model](options.batch, options.depth)
        step()
        for threads in [1, *options.threads] * options.repeats:
            with Context(NUM_CPU_THREADS=threads):
                runs[threads].append(record(step))
    return {
        threads: [min(same, key=lambda each: each.work) for same in zip(*steps, strict=True)]
        for threads, steps in runs.items()
    }


def show_worst(alone: list[Kernel], kernels: list[Kernel], threads: int, options: argparse.Namespace) -> None:
    ideal: dict[str, float] = collections.defaultdict(float)
    for kernel in alone:
        ideal[kernel.name] += kernel.work / threads
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[kernel.name].append(kernel)
    times = {name: sum(simulate(each, options.bandwidth) for each in group) for name, group in groups.items()}
    print(f"    {'ms':>7} {'ideal':>7} {'work':>7} {'memory':>7}  runs, tasks of each phase, kernel")
    for name in sorted(times, key=lambda name: ideal[name] - times[name])[: options.worst]:
        group = groups[name]
        work = sum(each.work for each in group) / threads
        memory = sum(each.bytes for each in group) / options.bandwidth / 1e3
        columns = " ".join(f"{value / 1e3:7.2f}" for value in (times[name], ideal[name], work, memory))
        print(f"    {columns}  {len(group)}, {[len(tasks) for _, tasks in group[0].phases]}, {name[:80]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--bandwidth", type=float, default=200, help="GB/s, of all the threads together")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--depth", type=int, default=12, help="the most layers of BERT, or blocks in a stage of ResNet")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worst", type=int, default=0, help="list so many kernels that lose the most time")
    options = parser.parse_args()
    print(
        f"Simulated training steps at a batch of {options.batch}, with {options.bandwidth:g} GB/s of memory bandwidth"
    )
    for model in options.models:
        measured = measure(model, options)
        alone = measured[1]
        serial = sum(kernel.work for kernel in alone)
        print(f"{model}: {serial / 1e3:.0f} ms measured on one thread", flush=True)
        for threads in options.threads:
            kernels = measured[threads]
            time, halved = (sum(simulate(each, options.bandwidth / cut) for each in kernels) for cut in (1, 2))
            print(
                f"  {threads} threads: {time / 1e3:.1f} ms, {serial / time / threads:.0%} efficient"
                f" ({serial / halved / threads:.0%} at half the bandwidth)",
                flush=True,
            )
            if options.worst:
                show_worst(alone, kernels, threads, options)


if __name__ == "__main__":
    main()
