"""The workloads, each written once against the interface in libraries/__init__.py, and their sizes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np

from libraries import Array, Library

Shape = tuple[int, ...]
SIZES = ("small", "base", "large")


@dataclass(frozen=True)
class Input:
    """Normal values times `scale` plus `shift`, or integers below `classes`."""

    shape: Shape
    scale: float = 1.0
    shift: float = 0.0
    classes: int = 0
    positive_definite: bool = False  # each matrix is made symmetric and positive definite

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        if self.classes:
            return generator.integers(self.classes, size=self.shape, dtype=np.int32)
        values = generator.standard_normal(self.shape, dtype=np.float32)
        values *= self.scale
        values += self.shift
        if self.positive_definite:
            return values @ values.swapaxes(-1, -2) / self.shape[-1] + np.eye(self.shape[-1], dtype=np.float32)
        return values


@dataclass
class Case:
    """`function(library, **inputs)` and what to do with it: run it, take its gradient, or train on it as a loss."""

    function: Callable[..., Array]
    inputs: dict[str, Input]
    flops: int = 0  # in matrix products and convolutions
    written: int = 0  # the elements of the result
    parameters: dict[str, Input] = field(default_factory=dict)
    mode: Literal["forward", "plain", "gradient", "train"] = "forward"

    def elements_moved(self) -> int:
        """The fewest elements that must cross the memory bus."""
        return self.written + sum(prod(each.shape) for each in self.inputs.values())


def weight(*shape: int) -> Input:
    return Input(shape, scale=prod(shape[1:]) ** -0.5)


def bias(size: int, shift: float = 0.0) -> Input:
    return Input((size,), scale=0.1, shift=shift)


def tiny_ops(size: int) -> Case:
    inputs = {name: Input((size,)) for name in "abc"}
    return Case(lambda lib, a, b, c: lib.relu(a * b + c), inputs, mode="plain")


def matmul(m: int, k: int, n: int) -> Case:
    return Case(lambda lib, a, b: a @ b, {"a": Input((m, k)), "b": Input((k, n))}, 2 * m * k * n, m * n)


def matmul_transposed(m: int, k: int, n: int) -> Case:
    return Case(lambda lib, a, b: a.T @ b.T, {"a": Input((k, m)), "b": Input((n, k))}, 2 * m * k * n, m * n)


def linear_gelu(m: int, k: int, n: int) -> Case:
    inputs = {"x": Input((m, k)), "w": weight(n, k), "b": bias(n)}
    return Case(lambda lib, x, w, b: lib.gelu(lib.linear(x, w, b)), inputs, 2 * m * k * n, m * n)


def matvec(rows: int, columns: int) -> Case:
    inputs = {"a": Input((rows, columns)), "x": Input((columns,))}
    return Case(lambda lib, a, x: a @ x, inputs, 2 * rows * columns, rows)


def softmax(rows: int, columns: int) -> Case:
    return Case(lambda lib, x: lib.softmax(x), {"x": Input((rows, columns))}, written=rows * columns)


def rfft(rows: int, length: int) -> Case:
    return Case(lambda lib, x: lib.rfft(x), {"x": Input((rows, length))}, written=rows * (length + 2))


def solve(batch: int, n: int) -> Case:
    inputs = {"a": Input((batch, n, n), positive_definite=True), "b": Input((batch, n, 1))}
    return Case(lambda lib, a, b: lib.solve(a, b), inputs, written=batch * n)


def cholesky(batch: int, n: int) -> Case:
    inputs = {"a": Input((batch, n, n), positive_definite=True)}
    return Case(lambda lib, a: lib.cholesky(a), inputs, written=batch * n * n)


def layernorm(rows: int, columns: int) -> Case:
    inputs = {"x": Input((rows, columns)), "y": Input((rows, columns)), "w": bias(columns, 1), "b": bias(columns)}
    return Case(lambda lib, x, y, w, b: lib.gelu(lib.layer_norm(x + y, w, b)), inputs, written=rows * columns)


def conv(kernel: int, stride: int = 1, depthwise: bool = False) -> Callable[..., Case]:
    def make(batch: int, inputs: int, outputs: int, side: int) -> Case:
        groups = inputs if depthwise else 1
        written = batch * outputs * (-(-side // stride)) ** 2
        return Case(
            lambda lib, x, w: lib.relu(lib.conv(x, w, None, stride, kernel // 2, groups)),
            {"x": Input((batch, inputs, side, side)), "w": weight(outputs, inputs // groups, kernel, kernel)},
            2 * written * inputs // groups * kernel**2,
            written,
        )

    return make


def attention(batch: int, heads: int, length: int, width: int) -> Case:
    shape = (batch, heads, length, width)
    inputs = {name: Input(shape) for name in "qkv"}
    return Case(lambda lib, q, k, v: lib.causal_attention(q, k, v), inputs, 2 * prod(shape) * length, prod(shape))


def embedding(rows: int, width: int, count: int) -> Case:
    return Case(
        lambda lib, p, ids, y: (lib.embedding(p["table"], ids) * y).sum(),
        {"ids": Input((count,), classes=rows), "y": Input((count, width))},
        written=rows * width,
        parameters={"table": Input((rows, width))},
        mode="gradient",
    )


def training(loss: Callable[..., Array], inputs: dict[str, Input], parameters: dict[str, Input], flops: int) -> Case:
    """A step costs three times its forward pass."""
    return Case(loss, inputs, 3 * flops, parameters=parameters, mode="train")


def convnet(batch: int) -> Case:
    layers = [(1, 32, 5, 24), (32, 32, 5, 20), (32, 64, 3, 8), (64, 64, 3, 6)]  # inputs, outputs, kernel, side after
    parameters = {"w": weight(10, 576), "b": bias(10)}
    flops = 2 * 10 * 576
    for i, (inputs, outputs, kernel, side) in enumerate(layers):
        parameters |= {f"w{i}": weight(outputs, inputs, kernel, kernel), f"b{i}": bias(outputs)}
        flops += 2 * inputs * outputs * (kernel * side) ** 2

    def loss(lib: Library, p: dict[str, Array], x: Array, y: Array) -> Array:
        for i in range(len(layers)):
            x = lib.relu(lib.conv(x, p[f"w{i}"], p[f"b{i}"], 1, 0, 1))
            if i % 2:
                x = lib.max_pool(x, 2, 2, 0)
        return lib.cross_entropy(lib.linear(x.reshape(batch, -1), p["w"], p["b"]), y)

    return training(loss, {"x": Input((batch, 1, 28, 28)), "y": Input((batch,), classes=10)}, parameters, batch * flops)


def resnet18(batch: int, side: int) -> Case:
    blocks = [(64, 64), (64, 64), (64, 128), (128, 128), (128, 256), (256, 256), (256, 512), (512, 512)]
    parameters = {"w": weight(1000, 512), "b": bias(1000)}

    def add_conv(name: str, inputs: int, outputs: int, kernel: int, side_after: int) -> int:
        parameters[name] = weight(outputs, inputs, kernel, kernel)
        parameters.update({f"{name}.scale": bias(outputs, 1), f"{name}.shift": bias(outputs)})
        return 2 * inputs * outputs * (kernel * side_after) ** 2

    flops = 2 * 1000 * 512 + add_conv("stem", 3, 64, 7, -(-side // 2))
    for i, (inputs, outputs) in enumerate(blocks):
        side_after = -(-side // (outputs // 16))
        flops += add_conv(f"{i}.a", inputs, outputs, 3, side_after) + add_conv(
            f"{i}.b", outputs, outputs, 3, side_after
        )
        if inputs != outputs:
            flops += add_conv(f"{i}.skip", inputs, outputs, 1, side_after)

    def loss(lib: Library, p: dict[str, Array], x: Array, y: Array) -> Array:
        def layer(x: Array, name: str, stride: int) -> Array:
            x = lib.conv(x, p[name], None, stride, p[name].shape[-1] // 2, 1)
            return lib.batch_norm(x, p[f"{name}.scale"], p[f"{name}.shift"])

        x = lib.max_pool(lib.relu(layer(x, "stem", 2)), 3, 2, 1)
        for i, (inputs, outputs) in enumerate(blocks):
            skip = x if inputs == outputs else layer(x, f"{i}.skip", 2)
            x = lib.relu(layer(lib.relu(layer(x, f"{i}.a", outputs // inputs)), f"{i}.b", 1) + skip)
        return lib.cross_entropy(lib.linear(x.mean((2, 3)), p["w"], p["b"]), y)

    data = {"x": Input((batch, 3, side, side)), "y": Input((batch,), classes=1000)}
    return training(loss, data, parameters, batch * flops)


def transformer(batch: int, length: int, width: int, heads: int, vocabulary: int, depth: int = 4) -> Case:
    parameters = {"tokens": Input((vocabulary, width), 0.02), "positions": Input((length, width), 0.02)}
    parameters |= {"last.w": bias(width, 1), "last.b": bias(width)}
    for i in range(depth):
        for name, outputs, inputs in [("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4)]:
            parameters[f"{i}.{name}.w"] = weight(outputs * width, inputs * width)
            parameters[f"{i}.{name}.b"] = bias(outputs * width)
        for name in ("norm1", "norm2"):
            parameters |= {f"{i}.{name}.w": bias(width, 1), f"{i}.{name}.b": bias(width)}

    def loss(lib: Library, p: dict[str, Array], ids: Array, y: Array) -> Array:
        def apply(op: Callable[..., Array], name: str, x: Array) -> Array:
            return op(x, p[f"{name}.w"], p[f"{name}.b"])

        x = lib.embedding(p["tokens"], ids) + p["positions"]
        for i in range(depth):
            qkv = apply(lib.linear, f"{i}.qkv", apply(lib.layer_norm, f"{i}.norm1", x))
            q, k, v = (lib.permute(part.reshape(batch, length, heads, -1), 0, 2, 1, 3) for part in lib.chunk(qkv, 3))
            mixed = lib.permute(lib.causal_attention(q, k, v), 0, 2, 1, 3).reshape(batch, length, width)
            x = x + apply(lib.linear, f"{i}.out", mixed)
            hidden = lib.gelu(apply(lib.linear, f"{i}.up", apply(lib.layer_norm, f"{i}.norm2", x)))
            x = x + apply(lib.linear, f"{i}.down", hidden)
        scores = apply(lib.layer_norm, "last", x).reshape(-1, width) @ p["tokens"].T
        return lib.cross_entropy(scores, y)

    data = {"ids": Input((batch, length), classes=vocabulary), "y": Input((batch * length,), classes=vocabulary)}
    flops = 2 * batch * length * width * (depth * (12 * width + length) + vocabulary)
    return training(loss, data, parameters, flops)


@dataclass
class Workload:
    """A way to make a case, and its arguments at each of SIZES. A size of None is left out."""

    make: Callable[..., Case]
    cpu: list[Any]
    cuda: list[Any]
    cuda_dtype: str = "bfloat16"

    def arguments(self, size: str, device: str) -> Shape | None:
        return (self.cuda if device == "CUDA" else self.cpu)[SIZES.index(size)]

    def dtype(self, device: str) -> str:
        return self.cuda_dtype if device == "CUDA" else "float32"


CUBES = [(257,) * 3, (1024,) * 3, (2048,) * 3], [(1023,) * 3, (4096,) * 3, (8192,) * 3]
ODD = (
    [(95, 193, 287), (383, 769, 1151), (1531, 1153, 3071)],
    [(751, 392, 584), (3001, 1544, 2312), (12001, 3080, 4616)],
)
ROWS = [(509, 381), (4096, 1024), (8192, 4096)], [(4093, 1001), (32768, 4096), (32768, 16384)]
SIGNALS = [(4096, n) for n in (400, 512, 1000)], [(65536, n) for n in (400, 512, 1000)]
SMALL_MATRICES = [(4096, n) for n in (4, 8, 16)], [(65536, n) for n in (4, 8, 16)]


def images(inputs: int, outputs: int) -> tuple[list[Shape], list[Shape]]:
    """Sizes (batch, inputs, outputs, side) of a convolution, for the CPU and for CUDA."""
    small = (inputs * 3 // 4 - 1, outputs * 3 // 4 - 1, 27)
    cpu = [(3, *small), (8, inputs, outputs, 56), (16, 2 * inputs, 2 * outputs, 56)]
    return cpu, [(32 * batch, *rest) for batch, *rest in cpu]


WORKLOADS = {
    "tiny_ops": Workload(tiny_ops, [None, (16,), None], [None, (16,), None], "float32"),
    "matmul": Workload(matmul, *CUBES),
    "matmul_odd": Workload(matmul, *ODD),
    "matmul_transposed": Workload(matmul_transposed, *CUBES),
    "linear_gelu": Workload(linear_gelu, *ODD),
    "matvec": Workload(
        matvec, [(1531, 1021), (6144, 6144), (12288, 8192)], [(4099, 4093), (16384, 16384), (32768, 16384)]
    ),
    "softmax": Workload(softmax, *ROWS, "float32"),
    "layernorm": Workload(layernorm, *ROWS, "float32"),
    "rfft": Workload(rfft, *SIGNALS, "float32"),
    "solve": Workload(solve, *SMALL_MATRICES, "float32"),
    "cholesky": Workload(cholesky, *SMALL_MATRICES, "float32"),
    "conv3x3": Workload(conv(3), *images(64, 64)),
    "conv1x1": Workload(conv(1), *images(256, 64)),
    "conv_strided": Workload(conv(3, stride=2), *images(64, 128)),
    "conv_depthwise": Workload(conv(3, depthwise=True), *images(128, 128)),
    "attention": Workload(
        attention,
        [(1, 5, 197, 48), (2, 12, 512, 64), (1, 16, 2048, 64)],
        [(3, 12, 577, 64), (8, 16, 2048, 64), (4, 32, 4096, 128)],
    ),
    "embedding": Workload(
        embedding,
        [(1001, 97, 999), (16384, 256, 8192), (50257, 768, 8192)],
        [(8191, 255, 9999), (50257, 768, 65536), (128256, 2048, 65536)],
        "float32",
    ),
    "convnet": Workload(convnet, [(33,), (128,), (512,)], [(127,), (512,), (4096,)], "float32"),
    "resnet18": Workload(resnet18, [(5, 75), (8, 128), (16, 224)], [(17, 113), (64, 224), (256, 224)], "float32"),
    "transformer": Workload(
        transformer,
        [(3, 51, 96, 3, 1001), (4, 128, 256, 4, 2048), (4, 512, 512, 8, 8192)],
        [(3, 255, 384, 6, 4099), (8, 1024, 768, 12, 8192), (8, 2048, 1536, 12, 32768)],
    ),
}
