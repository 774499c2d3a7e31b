"""What a workload needs of a library. Each adapter spells it as that library's own users would.

Arrays bring their own `+`, `*`, `@`, `T`, `shape`, `reshape`, `sum` and `mean`.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol

Array = Any
Step = Callable[[], Array]
LEARNING_RATE = 1e-3

# For each name: the package that it needs, and its adapter.
LIBRARIES = {
    "tinsmith": ("tinsmith", "lazy"),
    "generated": ("tinsmith", "lazy"),
    "torch": ("torch", "pytorch"),
    "compile": ("torch", "pytorch"),
    "backend": ("torch", "pytorch"),
    "tiny": ("torch", "pytorch"),
    "jax": ("jax", "xla"),
    "tinygrad": ("tinygrad", "lazy"),
}


class Library(Protocol):
    def array(self, values: Any, dtype: str) -> Array:
        """A copy of a NumPy array on the device. Floats become `dtype`."""

    def numpy(self, x: Array) -> Any:
        """The values of `x` in float32."""

    def wait(self, x: Array) -> None:
        """Returns once the device has computed `x`."""

    def step(self, mode: str, function: Callable[..., Array], parameters: dict, inputs: dict) -> Step:
        """One step of a Case in `mode`. It gives the result, the only parameter's gradient, or the loss."""

    def relu(self, x: Array) -> Array: ...
    def gelu(self, x: Array) -> Array: ...
    def softmax(self, x: Array) -> Array: ...
    def rfft(self, x: Array) -> Array: ...
    def solve(self, a: Array, b: Array) -> Array: ...
    def cholesky(self, a: Array) -> Array: ...
    def permute(self, x: Array, *order: int) -> Array: ...
    def chunk(self, x: Array, count: int) -> Sequence[Array]: ...
    def linear(self, x: Array, weight: Array, bias: Array) -> Array: ...
    def layer_norm(self, x: Array, weight: Array, bias: Array) -> Array: ...
    def batch_norm(self, x: Array, weight: Array, bias: Array) -> Array: ...
    def conv(self, x: Array, weight: Array, bias: Array, stride: int, padding: int, groups: int) -> Array: ...
    def max_pool(self, x: Array, size: int, stride: int, padding: int) -> Array: ...
    def causal_attention(self, q: Array, k: Array, v: Array) -> Array: ...
    def embedding(self, table: Array, ids: Array) -> Array: ...
    def cross_entropy(self, scores: Array, labels: Array) -> Array: ...


def open_library(name: str, device: str) -> Library:
    return import_module(f"libraries.{LIBRARIES[name][1]}").Adapter(name, device)
