"""What a size that was never seen before costs: kernels compiled, speed beside fixed shapes, and memory.

    python bench/sizes.py [minilm resnet18 attention] [--through torch jit variable lazy] [--device cpu|cuda]

A model sees three sizes, and then each further one once, in random order. Fixed shapes are timed at five of the sizes,
each with kernels of its own, and interpolated between those. They take turns with the new sizes, so that a machine
whose speed drifts slows both alike. Weights are random.
"""

import argparse
import functools
import gc
import itertools
import math
import random
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tinsmith import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, dtypes, nn

Run = Callable[[int], Callable[[], Any]]  # from a size to a call with an input of that size
SIZES = {"minilm": range(20, 223), "resnet18": range(150, 309, 3)}
WAYS = ["torch", "jit", "variable", "lazy"]  # the third is the JIT with sizes declared
WIDTH, HEADS, HIDDEN, LAYERS, WORDS = 384, 12, 1536, 6, 30522


class EncoderLayer:
    def __init__(self) -> None:
        self.projections = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norms = [nn.LayerNorm(WIDTH) for _ in range(2)]

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (each(x).reshape(batch, length, HEADS, -1).transpose(1, 2) for each in self.projections[:3])
        heads = q.scaled_dot_product_attention(k, v, attn_mask=mask[:, None, None, :])
        x = self.norms[0](x + self.projections[3](heads.transpose(1, 2).reshape(batch, length, WIDTH)))
        return self.norms[1](x + self.down(self.up(x).gelu()))


class MiniLM:
    def __init__(self) -> None:
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(512, WIDTH)
        self.norm, self.layers = nn.LayerNorm(WIDTH), [EncoderLayer() for _ in range(LAYERS)]

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.words(tokens) + self.positions(Tensor.arange(tokens.shape[1])))
        for layer in self.layers:
            x = layer(x, tokens != 0)
        return x.mean(1)


class Convolution:
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.conv, self.norm = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Block:
    def __init__(self, inputs: int, outputs: int) -> None:
        self.first, self.second = Convolution(inputs, outputs, 3, outputs // inputs), Convolution(outputs, outputs, 3)
        self.shortcut = Convolution(inputs, outputs, 1, 2) if outputs > inputs else None

    def __call__(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + (self.shortcut(x) if self.shortcut else x)).relu()


class ResNet18:
    def __init__(self) -> None:
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem, self.head = Convolution(3, 64, 7, 2), nn.Linear(512, 1000)
        self.blocks = [Block(*pair) for pair in itertools.pairwise(widths)]

    def __call__(self, x: Tensor) -> Tensor:
        return self.head(self.stem(x).relu().max_pool2d(3, 2, padding=1).sequential(self.blocks).mean((2, 3)))


def input_for(name: str, size: int) -> np.ndarray:
    draws = np.random.default_rng(size)
    if name == "minilm":
        return draws.integers(1, WORDS, (1, size))
    return draws.standard_normal((1, 3, size, size * 5 // 4), dtype=np.float32)


def declared(x: Tensor) -> Tensor:
    """With variables for its length, or for its height and width."""
    fixed = x.ndim // 2
    shape = (*x.shape[:fixed], *(Variable(f"size{i}", 16).bind(size) for i, size in enumerate(x.shape[fixed:])))
    return x.flatten()[: math.prod(shape)].reshape(shape).clone()


def through_tinsmith(name: str, way: str) -> tuple[Run, Run]:
    model = MiniLM() if name == "minilm" else ResNet18()
    Tensor.realize(*nn.state.get_parameters(model))
    general, fixed = (model if way == "lazy" else TinyJit(model) for _ in range(2))

    def runs(function: Any, is_dynamic: bool) -> Run:
        def call(x: Tensor) -> Any:
            with Context(DYNAMIC=is_dynamic):
                return function(x).numpy()

        def prepare(size: int) -> Callable[[], Any]:
            x = Tensor(input_for(name, size))
            return functools.partial(call, (declared(x) if is_dynamic and way == "variable" else x).realize())

        return prepare

    return runs(general, True), runs(fixed, False)


def through_torch(name: str, device: str) -> tuple[Run, Run]:
    import torch
    import transformers

    torch.compiler.reset()
    torch.set_grad_enabled(False)
    if name == "minilm":
        sizes = dict(hidden_size=WIDTH, num_attention_heads=HEADS, intermediate_size=HIDDEN, num_hidden_layers=LAYERS)
        model = transformers.BertModel(transformers.BertConfig(**sizes))
    else:
        sizes = dict(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        model = transformers.ResNetModel(transformers.ResNetConfig(**sizes))
    model.eval().to(device)

    def runs(function: Any) -> Run:
        return lambda size: (lambda x: lambda: function(x).cpu())(torch.from_numpy(input_for(name, size)).to(device))

    general = torch.compile(lambda x: model(x).pooler_output, backend="tinsmith", dynamic=True)
    return runs(general), runs(torch.compile(lambda x: model(x).pooler_output, backend="tinsmith", dynamic=False))


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def steady_seconds(call: Callable[[], Any]) -> float:
    return statistics.median([seconds(call) for _ in range(12)][4:])


def megabytes() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 2**20


def measure_model(title: str, all_sizes: range, general: Run, fixed: Run) -> None:
    sizes = random.Random(0).sample(all_sizes, len(all_sizes))
    probes = [all_sizes[i * (len(all_sizes) - 1) // 4] for i in range(5)]
    fixed_calls, fixed_times = [fixed(size) for size in probes], [list[float]() for _ in probes]
    for size in sizes[:3]:
        general(size)()
    for call in fixed_calls:
        steady_seconds(call)
    gc.collect()  # what tracing left, which takes half a second in whichever call it falls
    sizes, compiled, times, memory = sizes[3:], GlobalCounters.compile_count, [], []
    for size, (call, taken) in zip(sizes, itertools.cycle(zip(fixed_calls, fixed_times))):
        times.append(seconds(general(size)))
        memory.append(megabytes())
        call()
        taken.append(seconds(call))
    compiled = GlobalCounters.compile_count - compiled
    mean, median = (np.interp(sizes, probes, list(map(average, fixed_times))) for average in (np.mean, np.median))
    print(
        f"{title}: {len(sizes)} new sizes compile {compiled} kernels, {1e3 * statistics.mean(times):.1f} ms each, "
        f"{sum(mean) / sum(times):.2f}x the speed of fixed shapes (median {np.median(median / times):.2f}x); "
        f"memory {memory[len(sizes) // 4]:.0f} MB after a quarter of them, {memory[-1]:.0f} MB after all"
    )


def attention_seconds(length: Any, is_causal: bool) -> float:
    """Of one pass forward and backward."""
    is_gpu = Device.DEFAULT != "CPU"
    shape, dtype = (8 if is_gpu else 1, 12, length, 64), dtypes.bfloat16 if is_gpu else dtypes.float32
    inputs = [Tensor.randn(*shape, dtype=dtype).realize() for _ in range(4)]

    @TinyJit
    def step(q: Tensor, k: Tensor, v: Tensor, seed: Tensor) -> Any:
        out = q.scaled_dot_product_attention(k, v, is_causal=is_causal)
        return out, *out.gradient(q, k, v, gradient=seed)

    def repeat() -> None:
        for _ in range(repeats):
            step(*inputs)
        Device[Device.DEFAULT].synchronize()

    repeats = 20 if is_gpu else 1
    with Context(DYNAMIC=0):
        return steady_seconds(repeat) / repeats


def measure_attention() -> None:
    for length in (500, 1024, 4000) if Device.DEFAULT != "CPU" else (200, 512):
        for is_causal in (False, True):
            fixed, symbolic = (attention_seconds(n, is_causal) for n in (length, Variable("n").bind(length)))
            title = f"attention, length {length}{', causal' * is_causal}"
            print(f"{title}: {1e3 * fixed:.3f} ms fixed, {1e3 * symbolic:.3f} ms symbolic")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*SIZES, "attention"])
    parser.add_argument("--through", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    with Context(DEV=options.device.upper()):
        for name in options.names:
            if name == "attention":
                measure_attention()
            for way in options.through if name != "attention" else ():
                runs = through_torch(name, options.device) if way == "torch" else through_tinsmith(name, way)
                measure_model(f"{name} through {way}", SIZES[name], *runs)


if __name__ == "__main__":
    main()
