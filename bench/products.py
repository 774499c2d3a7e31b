"""Narrow products on the CPU: bfloat16 and int8 beside PyTorch, and GGUF weights by their count of rows.

Usage: products.py [--size N] [--seconds S] [--kinds KIND...] [--rows N...]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import gguf
import numpy as np

from tinsmith import Context, Tensor, TinyJit, _core, dtypes

ROUNDS = 3
WEIGHT_SHAPE = (8192, 2048)  # of a layer of Llama 3.2 1B
COLD_BYTES = 200_000_000  # of weights that are read in turn, so that they come from memory
MANY_ROWS = 64  # that take long enough with two weights


def least_seconds(steps: list[Callable[[], object]], seconds: float) -> list[float]:
    """The quickest time of each step. They take turns, so that a change in the machine's load meets them all."""
    least = [float("inf")] * len(steps)
    for step in steps * 3:
        step()
    for number, step in list(enumerate(steps)) * ROUNDS:
        time.sleep(0.03)  # the other library's threads stop spinning
        end = time.perf_counter() + seconds / ROUNDS
        while (start := time.perf_counter()) < end:
            step()
            least[number] = min(least[number], time.perf_counter() - start)
    return least


def compare_cubes(size: int, seconds: float) -> None:
    import torch

    print(f"{size} cubed, Gop/s: Tinsmith, PyTorch, ratio")
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-100, 100, (size, size)).astype(np.float32) for _ in range(2))
    for name in ("float32", "bfloat16", "int8"):
        total = dtypes.int32 if name == "int8" else None
        product = TinyJit(lambda x, y, total=total: x.matmul(y, dtype=total).realize())
        ours = partial(product, *(Tensor(x).cast(getattr(dtypes, name)).realize() for x in (a, b)))
        multiply = torch._int_mm if name == "int8" else torch.mm
        theirs = partial(multiply, *(torch.from_numpy(x).to(getattr(torch, name)) for x in (a, b)))
        np.testing.assert_allclose(ours().float().numpy(), theirs().float().numpy(), rtol=1e-2)
        times = least_seconds([ours, theirs], seconds)
        print(f"  {name:<9}", *(f"{2 * size**3 / each / 1e9:6.0f}" for each in times), f"{times[1] / times[0]:5.2f}")


def time_weights(kind: str, counts: list[int], seconds: float) -> None:
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    outputs, inputs = WEIGHT_SHAPE
    blocks = np.random.default_rng(0).integers(
        0x10, 0x30, (outputs, inputs // length * size), np.uint8
    )  # finite scales
    weights = [Tensor(blocks).realize() for _ in range(COLD_BYTES // blocks.nbytes)]

    def layers(used: list[Tensor], x: Tensor) -> list[Tensor]:
        codes = x.quantize_activations()
        results = [codes @ _core.dequantize(weight, kind).T for weight in used]
        Tensor.realize(*results)
        return results

    for rows in counts:
        used = weights[: 2 if rows >= MANY_ROWS else None]
        step = partial(TinyJit(partial(layers, used)), Tensor.randn(rows, inputs).realize())
        each = least_seconds([step], seconds)[0] / len(used)
        print(f"  {kind:<7}{rows:4} {blocks.nbytes / each / 1e9:6.1f} {2 * rows * outputs * inputs / each / 1e9:6.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="of the cubes; 0 for none")
    parser.add_argument("--seconds", type=float, default=1, help="how long to time each case")
    parser.add_argument("--kinds", nargs="*", default=["Q4_K", "Q6_K", "Q8_0"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 256])
    options = parser.parse_args()
    if options.size:
        compare_cubes(options.size, options.seconds)
    print("GGUF weights times int8 activations: rows, GB/s of weights, Gop/s")
    with Context(DYNAMIC=0):  # each count of rows gets kernels of its own
        for kind in options.kinds:
            time_weights(kind, options.rows, options.seconds)


if __name__ == "__main__":
    main()
