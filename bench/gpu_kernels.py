"""Times generated bfloat16 products beside cuBLASLt, and attention beside cuDNN, both by way of PyTorch."""

import argparse
import fcntl
import multiprocessing
import os
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinsmith import Context, Tensor, TinyJit

Work = tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]  # theirs, ours, and the inputs
REPEATS = 6

PRODUCTS = [  # M, K, N, and which operands are transposed
    (4096, 4096, 4096, "nn"),
    (8192, 8192, 8192, "nt"),
    (1023, 1023, 1023, "nn"),
    (3001, 1544, 2312, "nn"),
    (12001, 3080, 4616, "nn"),
    (8192, 768, 3072, "nt"),
    (8192, 768, 768, "nn"),
    (768, 8192, 3072, "tn"),
    (2304, 8192, 768, "tn"),
    (8192, 512, 1408, "nt"),
    (4096, 768, 50257, "nt"),
    (128, 4096, 4096, "nt"),
]
LAYERS = [(3001, 1544, 2312), (8192, 768, 3072), (12001, 3080, 4616)]
ATTENTION = [  # batch, heads, heads of keys, queries, keys, width, and whether it is causal
    (16, 12, 12, 512, 512, 64, True),
    (32, 12, 12, 197, 197, 64, False),
    (8, 8, 8, 4096, 77, 64, False),
    (4, 16, 16, 4096, 4096, 64, False),
    (4, 16, 16, 4096, 4096, 128, False),
    (4, 32, 8, 2048, 2048, 128, True),
    (4, 8, 8, 2048, 2048, 256, True),
]
DECODING = [(1, 32, 8, 1, 8192, 128, False), (16, 32, 8, 1, 2048, 128, False)]


def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * (30 if dtype == torch.int8 else 1)).to(dtype)


def product(m: int, k: int, n: int, layout: str) -> Work:
    def multiply(a: Any, b: Any) -> Any:
        return (a.T if layout[0] == "t" else a) @ (b.T if layout[1] == "t" else b)

    return (
        multiply,
        multiply,
        [draw(*(k, m) if layout[0] == "t" else (m, k)), draw(*(n, k) if layout[1] == "t" else (k, n))],
    )


def grouped(count: int, m: int, k: int, n: int) -> Work:
    """Each block of rows has an expert of its own. PyTorch is given them in order, so it gathers nothing."""
    inputs = [draw(count, m, k), draw(count, n, k), torch.arange(count, device="cuda")]
    return lambda x, w, _: x @ w.mT, lambda x, w, i: x @ w.embedding(i, "ignore").transpose(1, 2), inputs


def integers(size: int) -> Work:
    inputs = [draw(size, size, dtype=torch.int8) for _ in range(2)]
    return lambda a, b: torch._int_mm(a, b.T), lambda a, b: a.matmul(b.T, dtype="int32"), inputs


def linear_gelu(m: int, k: int, n: int) -> Work:
    def theirs(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return functional.gelu(functional.linear(x, w, b), approximate="tanh")

    return theirs, lambda x, w, b: x.linear(w.T, b).gelu(), [draw(m, k), draw(n, k) / k**0.5, draw(n)]


def attention(
    batch: int, heads: int, key_heads: int, queries: int, keys: int, width: int, causal: bool, trains: bool = False
) -> Work:
    options = {"is_causal": causal, "enable_gqa": heads != key_heads}

    def theirs(*inputs: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.detach().requires_grad_(trains) for x in inputs[:3])
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            y = functional.scaled_dot_product_attention(q, k, v, **options)
        return torch.autograd.grad(y, (q, k, v), inputs[3])[0] if trains else y

    def ours(q: Tensor, k: Tensor, v: Tensor, d_y: Tensor) -> Tensor:
        y = q.scaled_dot_product_attention(k, v, **options)
        return y.gradient(q, k, v, gradient=d_y)[0] if trains else y

    query, key = (batch, heads, queries, width), (batch, key_heads, keys, width)
    return theirs, ours, [draw(*shape) for shape in (query, key, key, query)]


CASES: dict[str, Callable[[], Work]] = {
    **{f"product {sizes}": partial(product, *sizes) for sizes in PRODUCTS},
    "grouped (32, 256, 2048, 1536)": partial(grouped, 32, 256, 2048, 1536),
    "int8 4096": partial(integers, 4096),
    **{f"linear_gelu {sizes}": partial(linear_gelu, *sizes) for sizes in LAYERS},
    **{f"attention {sizes}": partial(attention, *sizes) for sizes in ATTENTION + DECODING},
    **{f"attention with gradients {sizes}": partial(attention, *sizes, True) for sizes in ATTENTION},
}


def prepare(name: str) -> tuple[list[Callable[[], Any]], float]:
    """Both ways as CUDA graphs of REPEATS calls, one after another, and how far their results differ."""
    theirs, ours, inputs = CASES[name]()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        wanted = theirs(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(REPEATS):
            theirs(*inputs)

    @TinyJit
    def repeat(result: Tensor, *given: Tensor) -> Tensor:
        for _ in range(REPEATS):
            if name.startswith("attention"):  # it cannot write in place, so each result is the next one's query
                given = ours(*given).detach(), *given[1:]
            else:
                result.assign(ours(*given)).realize()
        return (given[0] if name.startswith("attention") else result).realize()

    tensors = [Tensor.from_dlpack(x) for x in inputs]
    result = ours(*tensors).contiguous().realize()
    found, wanted = (x.flatten()[::7].float() for x in (torch.from_dlpack(result), wanted))
    difference = ((found - wanted).norm() / wanted.norm()).item()
    for _ in range(5):
        repeat(result, *tensors)
    return [graph.replay, lambda: repeat(result, *tensors)], difference


def microseconds(run: Callable[[], Any]) -> float:
    run()
    torch.cuda.synchronize()
    start, count = perf_counter(), 0
    while count == 0 or perf_counter() - start < 0.004:
        for _ in range(4):
            run()
        torch.cuda.synchronize()
        count += 4 * REPEATS
    return (perf_counter() - start) / count * 1e6


def measure(lock_file: Path, names: list[str]) -> dict[str, tuple[float, ...]]:
    """Processes compile side by side, and time one by one."""
    with lock_file.open("a") as lock, Context(CUBLAS=0, DYNAMIC=0):
        fcntl.flock(lock, fcntl.LOCK_SH)
        prepared = {name: prepare(name) for name in names}
        torch.cuda.synchronize()
        fcntl.flock(lock, fcntl.LOCK_EX)
        results = {}
        for name, (runs, difference) in prepared.items():
            rounds = [[microseconds(run) for run in runs] for _ in range(3)]
            results[name] = (*map(statistics.median, zip(*rounds)), difference)
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--together", type=int, default=4, help="processes")
    parser.add_argument("--lock", type=Path, default=Path(tempfile.gettempdir()) / "tinsmith-gpu.lock")
    options = parser.parse_args()
    os.environ["DEV"] = "CUDA"
    names = [name for name in CASES if re.search(options.only, name)]
    with multiprocessing.get_context("spawn").Pool(options.together) as pool:
        shards = pool.map(
            partial(measure, options.lock), [names[i :: options.together] for i in range(options.together)], 1
        )
    results = {name: result for shard in shards for name, result in shard.items()}
    print(f"{'microseconds on ' + torch.cuda.get_device_name():64}  PyTorch Tinsmith  speed")
    for name in names:
        theirs, ours, difference = results[name]
        print(f"{name:64} {theirs:8.1f} {ours:8.1f} {theirs / ours:6.2f}", "" if difference < 0.02 else "WRONG")


if __name__ == "__main__":
    main()
