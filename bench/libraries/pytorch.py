"""PyTorch, eager ("torch"), through torch.compile ("compile"), and both on Tinsmith ("tiny", "backend")."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.nn import functional

from libraries import LEARNING_RATE, Array, Step


class Adapter:
    def __init__(self, name: str, device: str) -> None:
        self.backend: Any = "inductor" if name == "compile" else None
        self.device = "cuda" if device == "CUDA" else "cpu"
        if name == "backend":
            self.backend = import_module("tinsmith.aten.compiler").backend
        if name == "tiny":
            import_module("tinsmith.torch")
            import_module("tinsmith").Device.DEFAULT, self.device = device, "tiny"
        torch.optim.Adam([torch.zeros(1)])  # PyTorch imports much of itself for its first optimizer

    def array(self, values: Any, dtype: str) -> Array:
        x = torch.from_numpy(values)
        return x.to(self.device, getattr(torch, dtype) if x.is_floating_point() else torch.int64, copy=True)

    def numpy(self, x: Array) -> Any:
        return x.detach().float().cpu().numpy()

    def wait(self, x: Array) -> None:
        if self.device != "cpu":
            torch.get_device_module(self.device).synchronize()

    def step(self, mode: str, function: Callable[..., Array], parameters: dict, inputs: dict) -> Step:
        arguments = list(inputs.values())
        if self.backend:
            function = torch.compile(function, backend=self.backend)
        if not parameters:
            return lambda: function(self, *arguments)

        leaves = [x.requires_grad_() for x in parameters.values()]
        if mode == "gradient":
            return lambda: torch.autograd.grad(function(self, parameters, *arguments), leaves)[0]
        optimizer = torch.optim.Adam(leaves, LEARNING_RATE)

        def train() -> Array:
            optimizer.zero_grad()
            loss = function(self, parameters, *arguments)
            loss.backward()
            optimizer.step()
            return loss

        return train

    def relu(self, x: Array) -> Array:
        return x.relu()

    def gelu(self, x: Array) -> Array:
        return functional.gelu(x, approximate="tanh")

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def rfft(self, x: Array) -> Array:
        return torch.view_as_real(torch.fft.rfft(x))

    def solve(self, a: Array, b: Array) -> Array:
        return torch.linalg.solve(a, b)

    def cholesky(self, a: Array) -> Array:
        return torch.linalg.cholesky(a)

    def permute(self, x: Array, *order: int) -> Array:
        return x.permute(order)

    def chunk(self, x: Array, count: int) -> Sequence[Array]:
        return x.chunk(count, -1)

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return functional.linear(x, weight, bias)

    def layer_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        return functional.layer_norm(x, weight.shape, weight, bias)

    def batch_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    def conv(self, x: Array, weight: Array, bias: Array, stride: int, padding: int, groups: int) -> Array:
        return functional.conv2d(x, weight, bias, stride, padding, groups=groups)

    def max_pool(self, x: Array, size: int, stride: int, padding: int) -> Array:
        return functional.max_pool2d(x, size, stride, padding)

    def causal_attention(self, q: Array, k: Array, v: Array) -> Array:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def embedding(self, table: Array, ids: Array) -> Array:
        return functional.embedding(ids, table)

    def cross_entropy(self, scores: Array, labels: Array) -> Array:
        return functional.cross_entropy(scores, labels)
