"""Measures the weights of the GPU's cost models, and prints them as the table of src/codegen/gpu/costs.c.

It times products and convolutions with good and bad tilings, and fits the weights to the differences in time.
Run it on an idle Hopper GPU with the built package; any other NVIDIA GPU gives the row for `mma`. It needs SciPy.
"""

import argparse
import ctypes
import fcntl
import json
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

import numpy as np
from scipy.optimize import nnls

from tinsmith import Context, Tensor, TinyJit

Sample = dict[str, Any]
MODELS = ["TN_PERSISTENT_COSTS", "TN_WGMMA_COSTS", "TN_MMA_COSTS"]
RANKS = [1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 19, 24, 34, 48, 70]  # of tilings, by the present model
REPEATS = 6

# M, K, N, which operands are transposed, and the epilogue.
PRODUCTS = """
    4096,4096,4096,nn,  3001,1544,2312,nn,  3001,1544,2312,nt,gelu  8192,768,3072,nt,bias  8192,768,3072,nn,gelu
    8192,3072,768,nt,add  8192,768,768,nn,  768,8192,3072,tn,  4096,768,768,nt,bias  1024,1024,1024,nn,
    2048,4096,6144,nt,  100352,96,384,nt,gelu  25088,768,192,nt,add  6272,384,1536,nn,gelu  384,6272,384,tn,
    512,8192,1408,tn,  8192,512,1408,nt,  751,392,584,nn,  128,4096,4096,nt,  1568,3072,768,nt,bias
    96,100352,384,tn,  100352,64,256,nt,  6272,1024,256,nt,  512,2048,8192,nt,  12001,3080,4616,nt,gelu
    5000,1000,3000,nn,  6001,2056,1800,nt,bias  2304,8192,768,tn,  768,8192,768,tn,  6304,3072,768,nn,
    1280,4096,1280,tn,  2100,5120,2560,nt,  40,4096,6144,nt,  1300,1280,5120,nt,gelu  3072,6304,768,tn,
    300,11008,4096,nt,add  2500,2048,2048,nn,  1024,16384,1024,tn,
""".split()
# Batch, side, input and output channels.
CONVOLUTIONS = [
    (32, 56, 64, 64),
    (32, 28, 128, 128),
    (32, 14, 256, 256),
    (16, 7, 512, 512),
    (8, 64, 96, 192),
    (32, 7, 512, 512),
    (16, 14, 256, 256),
    (2, 64, 320, 320),
]


def draw(*shape: int) -> Tensor:
    return (
        Tensor(np.resize(np.random.default_rng(0).standard_normal(99991, np.float32), shape)).cast("bfloat16").realize()
    )


def product(text: str) -> tuple[Callable[..., Tensor], list[Tensor]]:
    *sizes, layout, epilogue = text.split(",")
    m, k, n = map(int, sizes)

    def multiply(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        y = (a.T if layout[0] == "t" else a) @ (b.T if layout[1] == "t" else b)
        return (y + c).gelu() if epilogue == "gelu" else y + c if epilogue else y

    shapes = (k, m) if layout[0] == "t" else (m, k), (n, k) if layout[1] == "t" else (k, n)
    return multiply, [*(draw(*shape) for shape in shapes), draw(m, n) if epilogue == "add" else draw(n)]


def convolution(sizes: tuple[int, ...], of_weights: bool) -> tuple[Callable[..., Tensor], list[Tensor]]:
    batch, side, inputs, outputs = sizes

    def convolve(x: Tensor, weight: Tensor, d_y: Tensor) -> Tensor:
        y = x.permute(0, 3, 1, 2).conv2d(weight.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)
        return y.gradient(weight, gradient=d_y)[0] if of_weights else y

    return convolve, [draw(batch, side, side, inputs), draw(outputs, 3, 3, inputs), draw(batch, side, side, outputs)]


# Each problem with the compute capability to schedule it for; 0 is the GPU's own.
PROBLEMS = [(text, 0, partial(product, text)) for text in PRODUCTS]
PROBLEMS += [(text, 80, partial(product, text)) for text in PRODUCTS[::2]]
PROBLEMS += [(f"{sizes} {w}", 0, partial(convolution, sizes, w)) for sizes in CONVOLUTIONS for w in (False, True)]


def with_sources(run: Callable[[], Tensor]) -> tuple[Tensor, str]:
    """The result, and the source of the kernels that were compiled for it."""
    with tempfile.TemporaryFile("w+") as log:
        usual = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with Context(DEBUG=4):
                result = run().contiguous().realize()
        finally:
            os.dup2(usual, 2)
        log.seek(0)
        return result, log.read()


def prepare(make: Callable[[], Any], options: dict[str, int]) -> tuple[Callable[[], None], Sample]:
    function, inputs = make()
    with Context(**options):
        result, sources = with_sources(lambda: function(*inputs))

    @TinyJit
    def repeat(*given: Tensor) -> None:
        for _ in range(REPEATS):  # each waits for the last, since they write the same memory
            result.assign(function(*given)).realize()

    def run() -> None:
        with Context(**options):
            repeat(*inputs)

    for _ in range(5):
        run()
    model, terms = re.findall(r"costs of model (\d):(.*) \*/", sources)[0]
    counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", terms)}
    size = float(np.abs(result.flatten()[::97].float().numpy()).mean())
    return run, {"model": int(model), "terms": counts, "tiling": re.findall(r"GEMM (.*) \*/", sources)[0], "size": size}


def nanoseconds(run: Callable[[], None], ballast: Tensor) -> float:
    """By the device's clock. Work on `ballast` goes first, so that the device never waits for the host."""
    cuda, context, elapsed = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_float()
    start, end, timings = ctypes.c_void_p(), ctypes.c_void_p(), []
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    for event in start, end:
        cuda.cuEventCreate(ctypes.byref(event), 0)
    for _ in range(3):
        ballast.assign(ballast + 1).realize()
        cuda.cuEventRecord(start, None)
        run()
        cuda.cuEventRecord(end, None)
        if error := cuda.cuEventSynchronize(end) or cuda.cuEventElapsedTime(ctypes.byref(elapsed), start, end):
            raise RuntimeError(f"CUDA error {error}")
        timings.append(elapsed.value * 1e6 / REPEATS)
        sleep(elapsed.value / 2000)  # without a rest, the power limit lowers the clock
    return min(timings)


def measure(lock_file: Path, rank: int) -> list[Sample]:
    """Processes compile side by side, and time one by one."""
    with lock_file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        options = {"CUBLAS": 0, "DYNAMIC": 0, "GPU_TILING": rank}
        runs = [prepare(make, options | {"CUDA_CAPABILITY": capability}) for _, capability, make in PROBLEMS]
        ballast = Tensor.zeros(1 << 28).contiguous().realize()
        fcntl.flock(lock, fcntl.LOCK_EX)
        return [
            about | {"problem": problem[0], "time": nanoseconds(run, ballast)}
            for problem, (run, about) in zip(PROBLEMS, runs)
        ]


def fit(samples: list[Sample]) -> str:
    """Each problem has a constant of its own, for what no tiling changes. Errors count relative to the time."""
    slowest_first = sorted(samples, key=lambda each: -each["time"])
    samples = list({(each["problem"], each["tiling"]): each for each in slowest_first}.values())
    names, problems = list(samples[0]["terms"]), np.array([each["problem"] for each in samples])
    terms = np.array([list(each["terms"].values()) for each in samples], np.float64)
    times = np.array([each["time"] for each in samples])
    members = problems[:, None] == np.unique(problems)
    best = np.where(members, times[:, None], np.inf).min(0)
    emphasis = (members @ best / times) ** 2  # slow tilings need only be known to be slow
    columns = np.hstack([terms, members]) / times[:, None]
    scale = np.abs(columns).max(0).clip(1e-30)
    weights = (nnls(columns / scale * emphasis[:, None], emphasis, maxiter=10_000)[0] / scale)[: len(names)]
    chosen = np.where(members, (terms @ weights)[:, None], np.inf).argmin(0)
    losses = times[chosen] / best - 1
    fields = ", ".join(f".{name} = {weight:.3g}" for name, weight in zip(names, weights) if weight > 0)
    return f"{{{fields}}}, /* its choices lose {losses.mean():.1%} on average, {losses.max():.0%} at most */"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=Path, help="a JSON file of measurements: read if it exists, else written")
    parser.add_argument("--lock", type=Path, default=Path(tempfile.gettempdir()) / "tinsmith-gpu.lock")
    options = parser.parse_args()
    if options.samples and options.samples.exists():
        samples = json.loads(options.samples.read_text())
    else:
        os.environ["DEV"] = "CUDA"
        with multiprocessing.get_context("spawn").Pool(min(len(RANKS), os.cpu_count() or 1)) as pool:
            samples = [each for own in pool.map(partial(measure, options.lock), RANKS, 1) for each in own]
        if options.samples:
            options.samples.write_text(json.dumps(samples))
    sizes = {each["problem"]: each["size"] for each in samples}
    if wrong := [each for each in samples if not abs(each["size"] - sizes[each["problem"]]) <= 2e-3 * each["size"]]:
        raise SystemExit(f"tilings disagree on a result: {[(each['problem'], each['tiling']) for each in wrong]}")
    for number, model in enumerate(MODELS):
        if own := [each for each in samples if each["model"] == number]:
            print(f"[{model}] = {fit(own)}")


if __name__ == "__main__":
    main()
