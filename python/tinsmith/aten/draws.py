"""Random ops. They draw from a key that comes from PyTorch's CPU generator, so seeding it, saving its state and
passing `generator=` all work. The numbers are Tinsmith's own, and differ from those that the CPU would give.

A function here takes a `Draws` before the op's arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _core
from ..dtype import DType, dtypes
from ..tensor import Tensor
from .table import TABLE, Function, check, default_float, op

DRAWING: set[Function] = set()


def new_key(device: str | None, generator: torch.Generator | None = None) -> Tensor:
    with torch._C._DisableTorchDispatch():
        bits = torch.empty(1, dtype=torch.int64, device="cpu").random_(generator=generator).item()
    return _core.from_nested([bits], dtypes.uint64, device)


class Draws:
    """The random numbers of one key, handed out in turn."""

    def __init__(self, key: Tensor) -> None:
        self.key = key.reshape(())
        self.used = 0

    def take(self, count: int) -> int:
        """Where the next `count` numbers start."""
        self.used += count
        return self.used - count

    def bits(self, shape: Sequence[int]) -> Tensor:
        return self.key.keyed_bits(shape, self.take(math.prod(shape)))

    def uniform(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self.key.keyed_rand(shape, dtype, self.take(math.prod(shape)))

    def normal(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self.key.keyed_randn(shape, dtype, self.take(2 * math.prod(shape)))

    def integers(self, shape: Sequence[int], low: int, high: int, dtype: DType) -> Tensor:
        check(low < high, f"random integers need low < high, but got {low} and {high}")
        return self.key.keyed_randint(shape, low, min(high - 1, dtypes.int64.max), dtype, self.take(math.prod(shape)))


def draw(*names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        DRAWING.add(function)
        return op(*names)(function)

    return enter


draw("rand", "rand.generator")(lambda draws, shape, dtype=None: draws.uniform(shape, dtype or default_float()))
draw("randn", "randn.generator")(lambda draws, shape, dtype=None: draws.normal(shape, dtype or default_float()))
draw("rand_like", "rand_like.generator")(lambda draws, x, dtype=None: draws.uniform(x.shape, dtype or x.dtype))
draw("randn_like", "randn_like.generator")(lambda draws, x, dtype=None: draws.normal(x.shape, dtype or x.dtype))
draw("exponential", "exponential_")(
    lambda draws, x, rate=1.0: draws.key.keyed_exponential(x.shape, rate, x.dtype, draws.take(x.numel()))
)
draw("randint", "randint.generator")(lambda draws, high, shape, dtype=None: randint(draws, 0, high, shape, dtype))
draw("randint_like", "randint_like.generator")(
    lambda draws, x, high, dtype=None: randint(draws, 0, high, x.shape, dtype or x.dtype)
)
draw("randint_like.low_dtype", "randint_like.low_generator_dtype")(
    lambda draws, x, low, high, dtype=None: randint(draws, low, high, x.shape, dtype or x.dtype)
)
draw("random.to", "random_.to")(lambda draws, x, high: random(draws, x, 0, high))


@draw("uniform", "uniform_")
def uniform(draws: Draws, x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    check(low <= high, f"uniform: the lower bound must not pass the upper (got {low} and {high})")
    return draws.uniform(x.shape, x.dtype) * (high - low) + low


def normal(draws: Draws, shape: Sequence[int], mean: Any, std: Any, dtype: DType, requires_grad: bool) -> Tensor:
    """What PyTorch decomposes `torch.normal` into."""
    message = "normal: a standard deviation must be at least 0"
    if isinstance(std, Tensor):
        std = _core.require(std, std >= 0, std, message)
    else:
        check(std >= 0, f"{message} (got {std})")
    return (draws.normal(shape, dtype) * std + mean).cast(dtype)


DRAWING.add(normal)
TABLE[torch.ops.prims.normal.default] = normal
draw("normal_functional", "normal_")(
    lambda draws, x, mean=0.0, std=1.0: normal(draws, x.shape, mean, std, x.dtype, False)
)


@draw("normal.Tensor_Tensor", "normal.float_Tensor")
def normal_by_deviations(draws: Draws, mean: Any, std: Tensor) -> Tensor:
    """PyTorch's decomposition does not check deviations that are a tensor."""
    dtype = mean.dtype if isinstance(mean, Tensor) else std.dtype
    return normal(draws, (std + mean).shape, mean, std, dtype, False)


@draw("randint.low", "randint.low_generator")
def randint(draws: Draws, low: int, high: int, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
    return draws.integers(shape, low, high, dtype or dtypes.int64)


@draw("random", "random_", "random.from", "random_.from")
def random(draws: Draws, x: Tensor, low: int = 0, high: int | None = None) -> Tensor:
    if high is None:
        high = 1 + (2 << dtypes.finfo(x.dtype)[1] if x.is_floating_point() else x.dtype.max)
    return draws.integers(x.shape, low, high, x.dtype)


@draw("randperm", "randperm.generator")
def randperm(draws: Draws, n: int, dtype: DType | None = None) -> Tensor:
    return draws.bits((n,)).argsort().cast(dtype or dtypes.int64)


@draw("bernoulli.p", "bernoulli.Tensor", "bernoulli_.float", "bernoulli_.Tensor")
def bernoulli(draws: Draws, x: Tensor, p: Any = 0.5) -> Tensor:
    message = "bernoulli: a probability must be between 0 and 1"
    if isinstance(p, Tensor):
        p = _core.require(p, (p >= 0) & (p <= 1), p, message)
    else:
        check(0 <= p <= 1, f"{message} (got {p})")
    return (draws.uniform(x.shape, dtypes.float32) < p).cast(x.dtype)


draw("bernoulli.default")(lambda draws, p: bernoulli(draws, p, p))


@draw("native_dropout")
def dropout(draws: Draws, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    kept = draws.uniform(x.shape, dtypes.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


@draw("multinomial")
def multinomial(draws: Draws, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    start = draws.take(weights.numel() + math.prod(weights.shape[:-1]) * count)
    return draws.key.keyed_multinomial(weights, count, replacement, start).long()
