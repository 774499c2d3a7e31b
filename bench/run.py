"""Times Tinsmith beside its peers, and compares their answers. docs/benchmarks.md has the method."""

import argparse
import fnmatch
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import onnx_files
import processes
import report
import zoo
from libraries import LIBRARIES
from report import GENERATED, OURS, OWN, ROUTES, Row, Table
from workloads import SIZES, WORKLOADS
from zoo_models import FURTHER_MODELS, MODELS

PEERS = [name for name in LIBRARIES if name not in OWN]
H100_LIMITS = {"bfloat16": (800e12, 3.0e12), "float32": (400e12, 3.0e12)}  # float32 products use TF32
MEMORY_STEPS = 1000


class Session:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.device: str = options.device
        self.libraries = [OURS, *([GENERATED] if self.device == "CUDA" else []), *options.peers]
        self.cpu_limits = processes.measure_cpu_limits(scratch) if options.limits and self.device == "CPU" else None
        if self.cpu_limits:
            print(f"limits: {self.cpu_limits[0] / 1e9:.0f} GFLOP/s, {self.cpu_limits[1] / 1e9:.1f} GB/s")

    def empty_cache(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def request(self, library: str, name: str, arguments: Any, **more: Any) -> dict[str, Any]:
        dtype = self.options.dtype or WORKLOADS[name].dtype(self.device)
        return dict(library=library, device=self.device, workload=name, arguments=arguments, dtype=dtype, **more)

    def new_row(self, name: str, arguments: Any) -> Row:
        dtype = self.request(OURS, name, arguments)["dtype"]
        case = WORKLOADS[name].make(*arguments)
        row = Row(f"{name} {'x'.join(map(str, arguments))}")
        # Adam's first steps follow the signs of the gradients, which magnifies rounding.
        row.tolerance = 3e-2 if dtype != "float32" or self.device == "CUDA" else 1e-2 if case.mode == "train" else 1e-4
        limits = H100_LIMITS.get(dtype) if self.device == "CUDA" else self.cpu_limits
        if limits and case.mode != "plain":
            moved = case.elements_moved() * (4 if dtype == "float32" else 2)
            row.limit_seconds = max(case.flops / limits[0], moved / limits[1])
        return row

    def measure(self, row: Row, libraries: list[str], run: Callable[[str, Path], dict[str, Any]]) -> None:
        """Runs each library from an empty cache. Further rounds, for the contenders, keep each one's quickest time."""
        caches = {library: self.empty_cache() for library in libraries}
        row.results = {library: run(library, cache) for library, cache in caches.items()}
        for _ in range(self.options.rounds - 1):
            bar = 2 * (row.best_peer() or math.inf)
            for library, earlier in row.values("seconds").items():
                if library in OWN or earlier <= bar:
                    again = run(library, caches[library]).get("seconds", math.inf)
                    row.results[library]["seconds"] = min(earlier, again)

    def time_steps(self, row: Row, libraries: list[str], name: str, arguments: Any) -> None:
        def run(library: str, cache: Path) -> dict[str, Any]:
            return processes.run_worker(self.request(library, name, arguments, seconds=self.options.seconds), cache)

        self.measure(row, libraries, run)

    def time_in_turn(self, cases: list[tuple[str, Any]]) -> Iterator[Row]:
        for name, arguments in cases:
            row = self.new_row(name, arguments)
            self.time_steps(row, self.libraries, name, arguments)
            yield row

    def time_together(self, cases: list[tuple[str, Any]]) -> Iterator[Row]:
        """The workers of several cases warm up side by side. A lock then lets one run at a time."""
        more = {"seconds": self.options.seconds, "lock": str(self.scratch / "lock")}

        def start(library: str, name: str, arguments: Any) -> Any:
            return pool.submit(processes.run_worker, self.request(library, name, arguments, **more), self.empty_cache())

        for first in range(0, len(cases), self.options.together):
            group = cases[first : first + self.options.together]
            with ThreadPoolExecutor(len(group) * len(self.libraries)) as pool:
                started = [{library: start(library, *case) for library in self.libraries} for case in group]
            for case, workers in zip(group, started):
                row = self.new_row(*case)
                row.results = {library: worker.result() for library, worker in workers.items()}
                yield row

    def steps(self, names: list[str]) -> Iterator[Row]:
        def shapes(name: str) -> list[Any]:
            return self.options.shape or [WORKLOADS[name].arguments(size, self.device) for size in self.options.sizes]

        cases = [(name, arguments) for name in names for arguments in shapes(name) if arguments]
        table = Table("milliseconds per step", self.libraries, "seconds")
        for row in self.time_together(cases) if self.options.together else self.time_in_turn(cases):
            table.add(row)
            yield row

    def first_result(self) -> Iterator[Row]:
        table = Table("milliseconds, from an empty cache", self.libraries, "seconds")
        row = Row("start Python, import, first result")
        for library in set(self.libraries) & set(processes.FIRST_RESULT):
            runs = [processes.time_first_result(library, self.device, self.empty_cache()) for _ in range(3)]
            row.results[library] = sorted(runs, key=lambda run: run.get("seconds", 0))[1]
        table.add(row)
        yield row

    def first_steps(self) -> Iterator[Row]:
        table = Table("milliseconds for the first three steps", self.libraries, "first_steps")
        for name in ("convnet", "transformer"):
            arguments = WORKLOADS[name].arguments("base", self.device)
            caches = {library: self.empty_cache() for library in self.libraries}
            for state in ("empty", "warm"):
                row = self.new_row(name, arguments)
                row.label = f"{name}, {state} cache"
                for library, cache in caches.items():
                    row.results[library] = processes.run_worker(
                        self.request(library, name, arguments, seconds=0), cache
                    )
                table.add(row)
                yield row

    def pytorch_routes(self) -> Iterator[Row]:
        libraries = [*ROUTES, *(peer for peer in self.options.peers if peer in ("torch", "compile"))]
        rows = []
        for name in ("resnet18", "transformer") if find_spec("torch") else ():
            arguments = WORKLOADS[name].arguments(self.options.sizes[0], self.device)
            rows.append(self.new_row(name, arguments))
            self.time_steps(rows[-1], libraries, name, arguments)
        for title, key in (("PyTorch programs: ms per step", "seconds"), ("ms for the first three", "first_steps")):
            table = Table(title, libraries, key)
            for row in rows:
                table.add(row)
        yield from rows

    def zoo(self) -> Iterator[Row]:
        ways = [way for way in ("torch", "compile") if way in self.options.peers]
        if not find_spec("transformers") or "torch" not in ways:
            print("\nthe zoo is left out: it needs transformers, and PyTorch among the peers")
            return
        ways += ["graphs"] * (self.options.graphs and self.device == "CUDA")
        yield from zoo.measure(self.options, [*ways, "backend"], self.scratch)

    def memory_growth(self) -> Iterator[Row]:
        table = Table(f"MB gained over {MEMORY_STEPS} steps", [OURS], "growth", report.megabytes)
        request = self.request(OURS, "convnet", (8,), seconds=0, steps=MEMORY_STEPS)
        for label, jit in (("convnet 8, replayed", "1"), ("convnet 8, no JIT", "0")):
            row = Row(label, {OURS: processes.run_worker(request, self.empty_cache(), JIT=jit)})
            table.add(row)
            yield row

    def scaling(self) -> Iterator[Row]:
        def schedule(depth: int, library: str, cache: Path) -> dict[str, Any]:
            request = self.request(library, "transformer", (2, 32, 64, 2, 128, depth), seconds=0)
            return processes.time_scheduling(request, cache)

        table = Table("milliseconds to schedule a training step", [OURS], "seconds")
        for depth in (4, 40, 400):
            row = Row(f"transformer, {depth} layers")
            self.measure(row, [OURS], partial(schedule, depth))
            table.add(row)
            yield row
        table = Table("peak MB of a training step", [OURS], "peak", report.megabytes)
        for length in (2048, 4096, 8192, 16384):
            request = self.request(OURS, "transformer", (1, length, 128, 2, 128, 1), seconds=0)
            row = Row(f"transformer, {length} tokens", {OURS: processes.run_worker(request, self.empty_cache())})
            table.add(row)
            yield row

    def data_parallel(self) -> Iterator[Row]:
        if not shutil.which("mpirun") or self.device != "CPU":
            print("\nthe ranks are left out: they need mpirun, and run on the CPU")
            return
        libraries = [name for name in self.libraries if name in (OURS, "torch")]
        table = Table("milliseconds per step, one thread a rank", libraries, "seconds")
        arguments = WORKLOADS["convnet"].arguments("base", self.device)

        def run(ranks: int, library: str, cache: Path) -> dict[str, Any]:
            request = self.request(library, "convnet", arguments, ranks=ranks)
            return processes.run_worker(request, cache, "ranks_worker.py", NUM_CPU_THREADS="1", OMP_NUM_THREADS="1")

        for ranks in (1, 2):
            row = Row(f"convnet {arguments[0]}, ranks: {ranks}", tolerance=1e-2)
            self.measure(row, libraries, partial(run, ranks))
            table.add(row)
            yield row

    def language_model(self) -> Iterator[Row]:
        def run(library: str, **request: Any) -> dict[str, Any]:
            request |= {"library": library, "device": self.device}
            return processes.run_worker(request, self.empty_cache(), "language_worker.py")

        peers = ["transformers", "llama.cpp"] if self.options.peers else []
        if peers and not find_spec("llama_cpp"):
            print(f"\n{peers.pop()} is left out: pip install llama-cpp-python")
        rows, path = [], str(self.scratch / "model.gguf")

        def add(label: str, peer: str | None, **request: Any) -> None:
            results = {library: run(library, **request) for library in [OURS, peer] if library in [OURS, *peers]}
            # Rounding activations to int8 can change a greedy token, so only the float model's are compared.
            rows.append(
                Row(
                    f"{label}, {request['prompt']} tokens", results, tolerance=0 if peer == "transformers" else math.inf
                )
            )

        converted = run("convert", path=path)
        if "error" in converted:
            print(f"\nSmolLM2 is left out, as it could not be fetched: {converted['error']}")
        else:
            add("SmolLM2-135M", "transformers", path=converted["folder"], prompt=128)
            add("SmolLM2-135M, Q8_0", "llama.cpp", path=path, prompt=128)
        if self.device == "CUDA":
            for size, kind in ("1B", "BF16"), ("8B", "BF16"), ("8B", "Q4_K"):
                add(f"{size}, {kind}", None, shapes=(size, kind), prompt=2048)
                add(f"{size}, {kind}", None, shapes=(size, kind), prompt=128)
                add(f"{size}, {kind}, 16 sessions", None, shapes=(size, kind), prompt=128, sessions=16)
        else:
            for kind in "Q4_K_M", "Q8_0":
                run("draw", path=path, shapes=("1B", kind))
                add(f"1B, {kind}", "llama.cpp", path=path, prompt=256)
                add(f"1B, {kind}", "llama.cpp", path=path, prompt=4096, runs=1)
        for title, key, show in [
            ("milliseconds for the prompt", "prompt", report.milliseconds),
            ("milliseconds for a step of decoding after it", "token", report.milliseconds),
            ("peak MB, over the imported library's", "peak", report.megabytes),
        ]:
            table = Table(title, [OURS, *peers], key, show)
            for row in rows:
                table.add(row)
        yield from rows

    def onnx_models(self) -> Iterator[Row]:
        def run(model: str, path: str, library: str, cache: Path) -> dict[str, Any]:
            request = dict(library=library, device=self.device, model=model, path=path, seconds=self.options.seconds)
            return processes.run_worker(request, cache, "onnx_worker.py")

        libraries = [OURS, "ONNX Runtime", "OpenVINO"] if self.options.peers and self.device == "CPU" else [OURS]
        table, rows = Table("milliseconds per run", libraries, "seconds"), []
        for model, published in onnx_files.TIMED.items():
            fetched = run(model, str(self.scratch), "fetch", self.empty_cache())
            if "error" in fetched:
                print(f"{model} is left out, as it could not be fetched: {fetched['error']}")
                continue
            rows.append(Row(model, tolerance=published.tolerance))
            self.measure(rows[-1], libraries, partial(run, model, fetched["path"]))
            table.add(rows[-1])
        for peer in libraries[1:]:
            times = [row.values("seconds") for row in rows]
            if ratios := [each[peer] / each[OURS] for each in times if {peer, OURS} <= each.keys()]:
                print(
                    f"beside {peer}: a geometric mean of {geometric_mean(ratios):.2f}x, and at least {min(ratios):.2f}x"
                )
        for title, key, show in [
            ("milliseconds at a size not seen before", "unseen", report.milliseconds),
            ("peak MB, over the imported library's", "peak", report.megabytes),
        ]:
            table = Table(title, libraries, key, show)
            for row in rows:
                table.add(row)
        yield from rows


SUITES = {
    "import": Session.first_result,
    "startup": Session.first_steps,
    "zoo": Session.zoo,
    "pytorch": Session.pytorch_routes,
    "memory": Session.memory_growth,
    "scaling": Session.scaling,
    "ranks": Session.data_parallel,
    "llm": Session.language_model,
    "onnx": Session.onnx_models,
}


def parse_options() -> argparse.Namespace:
    def list_of(choices: list[str]) -> Any:
        def parse(text: str) -> list[str]:
            chosen = {"all": choices, "none": []}.get(text, text.split(","))
            if not set(chosen) <= set(choices):
                raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}, all or none")
            return chosen

        return parse

    def shape(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split("x")))

    known = [*WORKLOADS, *SUITES]
    installed = [name for name in PEERS if find_spec(LIBRARIES[name][0])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help=f"names or patterns, from: {' '.join(known)}")
    parser.add_argument("--peers", type=list_of(PEERS), default=installed, help=f"some of {','.join(PEERS)}, or none")
    parser.add_argument(
        "--sizes", type=list_of(list(SIZES)), default=["base"], help=f"some of {','.join(SIZES)}, or all"
    )
    parser.add_argument("--shape", type=shape, action="append", help="sizes of your own, such as 64x4096x512")
    parser.add_argument("--models", type=list_of([*MODELS, *FURTHER_MODELS]), default=list(MODELS), help="of the zoo")
    parser.add_argument("--modes", type=list_of(zoo.MODES), default=zoo.MODES, help="of the zoo: train, infer")
    parser.add_argument("--graphs", action="store_true", help="in the zoo on CUDA, time the reduce-overhead mode too")
    parser.add_argument("--device", type=str.upper, default="CPU", help="with CUDA, sizes and dtypes suit an H100")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--avx2", action="store_true", help="hold Tinsmith, PyTorch and JAX to AVX2")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each case on each library")
    pace = parser.add_mutually_exclusive_group()
    pace.add_argument("--rounds", type=int, default=1, help="keep the quickest of so many runs, on a noisy machine")
    pace.add_argument("--together", type=int, default=0, help="warm up so many cases at once, given many cores")
    parser.add_argument("--no-limits", dest="limits", action="store_false", help="skip measuring the CPU's limits")
    parser.add_argument("--json", metavar="FILE", help="write the measurements there")
    parser.add_argument("--chart", metavar="FILE", help="draw the speeds there, as SVG or PNG")
    options = parser.parse_args()
    for pattern in options.names:
        if not fnmatch.filter(known, pattern):
            parser.error(f"nothing is called {pattern}; there are: {' '.join(known)}")
    options.names = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in options.names)]
    return options


def gather(rows: Iterator[Row]) -> list[Row]:
    gathered = []
    for row in rows:
        report.print_faults(row)
        gathered.append(row)
    return gathered


def main() -> int:
    options = parse_options()
    if options.avx2:
        os.environ.update(processes.AVX2_ONLY)
        options.limits = False
    workloads = [name for name in options.names if name in WORKLOADS]
    with tempfile.TemporaryDirectory(prefix="tinsmith-bench-") as scratch:
        session = Session(options, Path(scratch))
        timed = gather(session.steps(workloads)) if workloads else []
        report.print_mean(timed, 50e-6 if session.device == "CUDA" else 1e-3)
        others = [row for name in options.names if name in SUITES for row in gather(SUITES[name](session))]

    tables = []
    if not options.together:
        tables.append(("milliseconds for three steps, empty cache", "first_steps", report.milliseconds))
    if session.device == "CPU":
        tables.append(("peak MB, over the imported library's", "peak", report.megabytes))
    for title, key, show in tables if timed else ():
        table = Table(title, session.libraries, key, show)
        for row in timed:
            table.add(row)

    failed = any(row.faults().keys() & set(OWN) for row in timed + others)
    if options.json:
        for row in timed + others:
            for result in row.results.values():
                result.pop("answer", None)
        Path(options.json).write_text(json.dumps([asdict(row) for row in timed + others], indent=1))
    if options.chart:
        report.draw_chart(timed, options.chart)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
