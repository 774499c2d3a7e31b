"""Times the gradient of an LSTM over a long sequence: the first from an empty cache, and a later one.

    python bench/recurrent.py [--shape STEPSxBATCHxINPUTSxWIDTH] [--other PYTHONPATH] [WAY ...]

Each way runs in a process of its own. `--other` also times the way `unrolled` in another copy of Tinsmith.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import processes

WAYS = {
    "layer": "nn.LSTM under TinyJit",
    "scan": "nn.LSTMCell in a scan, under TinyJit",
    "unrolled": "nn.LSTMCell in a Python loop, under TinyJit",
    "device": 'torch.nn.LSTM on the device "tiny"',
    "backend": 'torch.nn.LSTM under torch.compile(backend="tinsmith")',
    "torch": "torch.nn.LSTM",
}
NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
WARM_UP, TIMINGS = 3, 7
Step = Callable[[], np.ndarray]  # it computes every parameter's gradient, and gives the hidden weight's


def in_tinsmith(way: str, x: np.ndarray, parameters: list[np.ndarray]) -> Step:
    import tinsmith
    from tinsmith import Tensor, TinyJit, nn

    width, weights, data = parameters[1].shape[1], [Tensor(each).realize() for each in parameters], Tensor(x).realize()
    model: Any = (nn.LSTM if way == "layer" else nn.LSTMCell)(x.shape[2], width)
    for name, weight in zip(NAMES, weights):
        setattr(model, name + "_l0" * (way == "layer"), weight)

    def trip(state: Any, row: Tensor) -> tuple[Any, Tensor]:
        state = model(row, state)
        return state, state[0]

    def loss(x: Tensor) -> Tensor:
        if way == "layer":
            return model(x)[0].square().sum()
        state = (Tensor.zeros(x.shape[1], width),) * 2
        if way == "scan":
            return tinsmith.scan(trip, state, x)[1].square().sum()
        return sum((state := model(row, state))[0].square().sum() for row in x)  # type: ignore[return-value]

    step = TinyJit(lambda x: loss(x).gradient(*weights))
    return lambda: step(data)[1].numpy()


def in_pytorch(way: str, x: np.ndarray, parameters: list[np.ndarray]) -> Step:
    import torch

    model: Any = torch.nn.LSTM(x.shape[2], parameters[1].shape[1])
    model.load_state_dict({f"{name}_l0": torch.tensor(each) for name, each in zip(NAMES, parameters)})
    data = torch.tensor(x)
    if way == "device":
        import tinsmith.torch  # noqa: F401

        model, data = model.to("tiny"), data.to("tiny")
    if way == "backend":
        from tinsmith.aten.compiler import backend

        model = torch.compile(model, backend=backend)
    return lambda: torch.autograd.grad(model(data)[0].square().sum(), list(model.parameters()))[1].cpu().numpy()


def measure(way: str, shape: str, first_only: bool) -> dict[str, float]:
    steps, batch, inputs, width = map(int, shape.split("x"))
    generator = np.random.default_rng(0)
    sizes = (4 * width, inputs), (4 * width, width), (4 * width,), (4 * width,)
    parameters = [(generator.uniform(-1, 1, size) / width**0.5).astype(np.float32) for size in sizes]
    x = generator.standard_normal((steps, batch, inputs), dtype=np.float32)
    step = (in_tinsmith if way in ("layer", "scan", "unrolled") else in_pytorch)(way, x, parameters)
    seconds, busy = [], [sum(os.times()[:4])]  # the time on all cores, a compiler's included
    for _ in range(1 if first_only else WARM_UP + TIMINGS):
        start = perf_counter()
        gradient = step()
        seconds.append(perf_counter() - start)
        busy.append(sum(os.times()[:4]))
    later = statistics.median(seconds[WARM_UP:] or [float("nan")])
    return {"first": seconds[0], "busy": busy[1] - busy[0], "later": later, "norm": float(np.linalg.norm(gradient))}


def report(label: str, way: str, shape: str, *flags: str, **variables: str) -> None:
    with tempfile.TemporaryDirectory(prefix="tinsmith-bench-") as cache:
        environment = processes.environment("tinsmith", "CPU", Path(cache)) | variables
        command = [sys.executable, __file__, way, "--shape", shape, "--worker", *flags]
        result = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    print(f"{label:56}{result['first']:9.2f}{result['busy']:9.2f}{1e3 * result['later']:11.1f}{result['norm']:15.5g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ways", nargs="*", help=f"from: {' '.join(WAYS)}; all by default, unless there is --other")
    parser.add_argument("--shape", default="1000x16x64x128")
    parser.add_argument("--other", metavar="PYTHONPATH")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--first-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.ways) - set(WAYS):
        parser.error(f"there is no way called {unknown.pop()}")
    if options.worker:
        print(json.dumps(measure(options.ways[0], options.shape, options.first_only)))
        return
    print(f"{'LSTM ' + options.shape:56}{'first, s':>9}{'CPU, s':>9}{'later, ms':>11}{'gradient norm':>15}")
    for way in options.ways or (() if options.other else WAYS):
        report(WAYS[way], way, options.shape)
    if options.other:
        report(f"unrolled, in {options.other}", "unrolled", options.shape, "--first-only", PYTHONPATH=options.other)


if __name__ == "__main__":
    main()
