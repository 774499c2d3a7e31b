"""Times single ops beside PyTorch eager, to find cliffs: each distinct op and shape of real models, and random ones."""

import argparse
import collections
import contextlib
import fcntl
import json
import math
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import onnx_files
import sweep_cases
import sweep_onnx
from sweep_cases import Case
from tinsmith import Context
from tinsmith.aten.compiler.formulas import formulas
from tinsmith.aten.compiler.program import Program
from tinsmith.aten.fallback import fallback_counts
from zoo_models import MODELS

Call = Callable[[], Any]
LEAST_SECONDS = {"cpu": 200e-6, "cuda": 20e-6}  # quicker cases stay out of the summary
SETTLING_SECONDS = 0.02  # for the other library's idle threads to stop spinning
MOST_CACHED = 1 << 30  # bytes of a GPU that one shard leaves idle
LOCK = Path(tempfile.gettempdir()) / "tinsmith-sweep.lock"  # shards compile side by side, and time one by one


def both_ways(case: Case) -> tuple[Call, Call]:
    """The op in PyTorch, and as the compile backend would run a graph of it alone."""
    leaves, form = tree_flatten((case.args, case.kwargs))
    tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*given: torch.Tensor) -> list[torch.Tensor]:
        rest = iter(given)
        args, kwargs = tree_unflatten([next(rest) if isinstance(x, torch.Tensor) else x for x in leaves], form)
        return [x for x in tree_leaves(case.op(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    program = Program(make_fx(function, formulas(), "fake")(*tensors), draws=True, is_guarded=True)
    return lambda: case.op(*case.args, **case.kwargs), lambda: program(list(tensors))


def difference(theirs: Any, ours: list[torch.Tensor]) -> float:
    """Of the first result. Later ones may be statistics that each library keeps in its own form."""
    wanted = next(x for x in tree_leaves(theirs) if isinstance(x, torch.Tensor))
    wanted, found = (x.double().nan_to_num(0, 0, 0) for x in (wanted, ours[0]))
    return ((found - wanted).norm() / wanted.norm().clamp(1e-30)).item()


def cpu_timer(call: Call) -> Callable[[], float]:
    def once() -> float:
        start = perf_counter()
        call()
        return perf_counter() - start

    return once


def gpu_timer(call: Call, count: int = 4) -> Callable[[], float]:
    """Calls are captured in a CUDA graph, so that the host's time does not count."""
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.capture_begin()  # torch.cuda.graph would empty the allocator's cache for each case
    try:
        for _ in range(count):
            call()
    finally:
        graph.capture_end()

    def once() -> float:
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / count

    return once


def least_seconds(timer: Callable[[], float], options: argparse.Namespace) -> float:
    if options.device == "cpu":
        sleep(SETTLING_SECONDS)
    timings = [timer(), timer()]
    while sum(timings) < options.seconds and len(timings) < 100:
        timings.append(timer())
    return min(timings)


@contextlib.contextmanager
def device_to_ourselves() -> Iterator[None]:
    with LOCK.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def measure(case: Case, options: argparse.Namespace) -> dict[str, Any]:
    fallback_counts.clear()
    calls = both_ways(case)
    for call in calls:  # either may compile
        call()
    if fallback_counts:
        return {"error": f"PyTorch ran {', '.join(fallback_counts)}"}
    with device_to_ourselves():
        if not (gap := difference(*(call() for call in calls))) < 0.03:
            return {"error": f"the answer differs by {gap:.1e}"}
        timers = dict(zip(("torch", "tinsmith"), map(gpu_timer if options.device == "cuda" else cpu_timer, calls)))
        best = dict.fromkeys(timers, math.inf)
        for _ in range(options.rounds):
            best = {way: min(best[way], least_seconds(timer, options)) for way, timer in timers.items()}
            if max(best.values()) < LEAST_SECONDS[options.device]:
                break
        return best


def cases(options: argparse.Namespace) -> Iterator[Case]:
    narrow = options.device == "cuda" or options.bfloat16
    dtype = torch.bfloat16 if narrow else torch.float32
    sources: list[Call] = [
        lambda name=name: sweep_cases.model_cases(name, options.device, narrow) for name in options.models
    ]
    sources += [
        lambda seed=seed: sweep_cases.random_cases(seed, options.device, dtype) for seed in range(options.random)
    ]
    sources += [lambda name=name: sweep_onnx.file_cases(name, options.device, dtype) for name in options.files]
    seen = set()
    for source in sources[options.shard[0] :: options.shard[1]]:
        for case in source():
            if case.label not in seen and re.search(options.only, case.label):
                seen.add(case.label)
                yield case


def summarize(results: dict[str, dict[str, Any]], least: float) -> None:
    timed = {
        label: each
        for label, each in results.items()
        if each.get("tinsmith", 0) > least or each.get("torch", 0) > least
    }
    ratios = {label: each["torch"] / each["tinsmith"] for label, each in timed.items()}
    by_op = collections.defaultdict(list)
    for label, ratio in ratios.items():
        by_op[label.split()[0]].append(ratio)
    print(f"\n{'PyTorch / Tinsmith':56} cases   mean  lowest  under 0.9  under 0.6")
    for name, own in [*sorted(by_op.items()), *([("all", list(ratios.values()))] if ratios else [])]:
        under = (sum(ratio < bound for ratio in own) for bound in (0.9, 0.6))
        print(
            f"{name:56} {len(own):5} {statistics.geometric_mean(own):6.2f} {min(own):7.2f}", *(f"{n:10}" for n in under)
        )
    errors = sum("error" in each for each in results.values())
    print(f"{len(results) - len(timed) - errors} more took under {least * 1e6:.0f} us, and {errors} were not timed")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=str.lower, choices=LEAST_SECONDS, default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="as on CUDA")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--files", nargs="*", choices=onnx_files.TIMED, default=list(onnx_files.TIMED))
    parser.add_argument("--random", type=int, default=180, help="how many seeds")
    parser.add_argument("--only", default="", help="a regular expression for the labels")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.03, help="how long to time each case each way")
    parser.add_argument("--rounds", type=int, default=1, help="how often to time both ways in turn, keeping the best")
    parser.add_argument(
        "--shard", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="every Nth model and seed"
    )
    parser.add_argument("--json", type=Path, help="write the measurements there")
    parser.add_argument("--summarize", type=Path, nargs="+", help="only sum up such files")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.set_num_threads(options.threads)
    if options.device == "cuda" and not options.summarize:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    results: dict[str, dict[str, Any]] = {}
    for path in options.summarize or ():
        results |= json.loads(path.read_text())
    with Context(NUM_CPU_THREADS=options.threads, INTERPRET=0, DYNAMIC=0):
        for case in () if options.summarize else cases(options):
            try:
                with torch.no_grad():
                    result = results[case.label] = measure(case, options)
            except Exception as error:
                result = results[case.label] = {"error": " ".join(str(error).split())[:200]}
            theirs, ours = (result.get(way, math.nan) for way in ("torch", "tinsmith"))
            print(
                f"{theirs / ours:6.2f}x {theirs * 1e3:8.3f} {ours * 1e3:8.3f} ms  {case.label}", result.get("error", "")
            )
            sys.stdout.flush()
            if options.device == "cuda" and torch.cuda.memory_reserved() > torch.cuda.memory_allocated() + MOST_CACHED:
                torch.cuda.empty_cache()
            if options.json:
                options.json.write_text(json.dumps(results))
    summarize(results, LEAST_SECONDS[options.device])


if __name__ == "__main__":
    main()
