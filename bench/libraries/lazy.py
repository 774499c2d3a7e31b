"""Tinsmith and tinygrad, which share one API. The environment variable DEV picks their device."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from libraries import LEARNING_RATE, LIBRARIES, Array, Step


class Adapter:
    def __init__(self, name: str, device: str) -> None:
        self.package = import_module(LIBRARIES[name][0])
        self.nn = import_module(f"{self.package.__name__}.nn")
        self.device = self.package.Device[device]

    def array(self, values: Any, dtype: str) -> Array:
        x = self.package.Tensor(values)
        return (x.cast(dtype) if x.is_floating_point() else x).contiguous().realize()

    def numpy(self, x: Array) -> Any:
        return x.float().numpy()

    def wait(self, x: Array) -> None:
        self.device.synchronize()

    def step(self, mode: str, function: Callable[..., Array], parameters: dict, inputs: dict) -> Step:
        arguments = list(inputs.values())
        if mode == "plain":
            return lambda: function(self, *arguments).realize()

        def forward(*data: Array) -> Array:
            return function(self, *data).realize()

        def gradient(*data: Array) -> Array:
            return function(self, parameters, *data).gradient(*parameters.values())[0].contiguous().realize()

        def train(*data: Array) -> Array:
            with self.package.Context(TRAINING=1):
                optimizer.zero_grad()
                loss = function(self, parameters, *data)
                loss.backward()
                return loss.realize(*optimizer.schedule_step())

        optimizer: Any = self.nn.optim.Adam(list(parameters.values()), LEARNING_RATE) if mode == "train" else None
        replayed = self.package.TinyJit({"forward": forward, "gradient": gradient, "train": train}[mode])
        return lambda: replayed(*arguments)

    def relu(self, x: Array) -> Array:
        return x.relu()

    def gelu(self, x: Array) -> Array:
        return x.gelu()

    def softmax(self, x: Array) -> Array:
        return x.softmax()

    def rfft(self, x: Array) -> Array:
        return x.rfft().as_real()

    def solve(self, a: Array, b: Array) -> Array:
        return a.solve(b)

    def cholesky(self, a: Array) -> Array:
        return a.cholesky()

    def permute(self, x: Array, *order: int) -> Array:
        return x.permute(order)

    def chunk(self, x: Array, count: int) -> Sequence[Array]:
        return x.chunk(count, -1)

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return x.linear(weight.T, bias)

    def layer_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        return x.layernorm() * weight + bias

    def batch_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        layer = self.nn.BatchNorm(x.shape[1], track_running_stats=False)
        layer.weight, layer.bias = weight, bias
        return layer(x)

    def conv(self, x: Array, weight: Array, bias: Array, stride: int, padding: int, groups: int) -> Array:
        return x.conv2d(weight, bias, groups=groups, stride=stride, padding=padding)

    def max_pool(self, x: Array, size: int, stride: int, padding: int) -> Array:
        return x.max_pool2d((size, size), stride, padding=padding)

    def causal_attention(self, q: Array, k: Array, v: Array) -> Array:
        return q.scaled_dot_product_attention(k, v, is_causal=True)

    def embedding(self, table: Array, ids: Array) -> Array:
        return table[ids]

    def cross_entropy(self, scores: Array, labels: Array) -> Array:
        return scores.sparse_categorical_crossentropy(labels)
