"""JAX. The environment variable JAX_PLATFORMS picks its device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from libraries import LEARNING_RATE, Array, Step


def adam_step(loss_of: Callable[..., Array], state: tuple, *data: Array) -> tuple[tuple, Array]:
    parameters, means, squares, count = state
    loss, gradients = jax.value_and_grad(loss_of)(parameters, *data)
    count += 1
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)

    def descend(w: Array, m: Array, v: Array) -> Array:
        direction = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
        return (w - LEARNING_RATE * direction).astype(w.dtype)

    return (jax.tree.map(descend, parameters, means, squares), means, squares, count), loss


def normalize(x: Array, axes: tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


class Adapter:
    def __init__(self, name: str, device: str) -> None:
        self.cuda = device == "CUDA"

    def array(self, values: Any, dtype: str) -> Array:
        return jnp.array(values, dtype if values.dtype == np.float32 else None).block_until_ready()

    def numpy(self, x: Array) -> Any:
        return np.asarray(x).astype(np.float32)

    def wait(self, x: Array) -> None:
        x.block_until_ready()

    def step(self, mode: str, function: Callable[..., Array], parameters: dict, inputs: dict) -> Step:
        function, arguments = partial(function, self), list(inputs.values())
        if mode == "plain":
            return partial(function, *arguments)
        if mode == "forward":
            return partial(jax.jit(function), *arguments)
        if mode == "gradient":
            return partial(jax.jit(lambda *all: jax.tree.leaves(jax.grad(function)(*all))[0]), parameters, *arguments)

        update = jax.jit(partial(adam_step, function), donate_argnums=0)
        means, squares = (jax.tree.map(jnp.zeros_like, parameters) for _ in range(2))
        state = (parameters, means, squares, jnp.zeros((), "float32"))

        def train() -> Array:
            nonlocal state
            state, loss = update(state, *arguments)
            return loss

        return train

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def gelu(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=True)

    def softmax(self, x: Array) -> Array:
        return jax.nn.softmax(x)

    def rfft(self, x: Array) -> Array:
        return jnp.fft.rfft(x)[..., None].view(x.dtype)

    def solve(self, a: Array, b: Array) -> Array:
        return jnp.linalg.solve(a, b)

    def cholesky(self, a: Array) -> Array:
        return jnp.linalg.cholesky(a)

    def permute(self, x: Array, *order: int) -> Array:
        return x.transpose(order)

    def chunk(self, x: Array, count: int) -> Sequence[Array]:
        return jnp.split(x, count, -1)

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return x @ weight.T + bias

    def layer_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        return normalize(x, (-1,)) * weight + bias

    def batch_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        return normalize(x, (0, 2, 3)) * weight[:, None, None] + bias[:, None, None]

    def conv(self, x: Array, weight: Array, bias: Array, stride: int, padding: int, groups: int) -> Array:
        y = lax.conv_general_dilated(x, weight, (stride, stride), [(padding, padding)] * 2, feature_group_count=groups)
        return y if bias is None else y + bias[:, None, None]

    def max_pool(self, x: Array, size: int, stride: int, padding: int) -> Array:
        paddings = [(0, 0)] * 2 + [(padding, padding)] * 2
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, size, size), (1, 1, stride, stride), paddings)

    def causal_attention(self, q: Array, k: Array, v: Array) -> Array:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        implementation = "cudnn" if self.cuda else None
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation).swapaxes(1, 2)

    def embedding(self, table: Array, ids: Array) -> Array:
        return table[ids]

    def cross_entropy(self, scores: Array, labels: Array) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(scores), labels[:, None], 1).mean()
