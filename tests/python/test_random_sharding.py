"""Random programs give the same values and gradients however their tensors are split."""

import random

import numpy as np
import pytest

from tinsmith import Tensor, function


class Program:
    """A chain of random steps. The seed fixes it, whether or not it is sharded."""

    def __init__(self, seed, sharded, ranks=0):
        self.random, self.numbers, self.sharded = random.Random(seed), np.random.default_rng(seed), sharded
        self.n_parts = ranks or self.random.choice([2, 3])
        self.devices = "INTERP@RANKS" if ranks else [f"INTERP:{i}" for i in range(self.n_parts)]
        self.leaves, self.results = [], []

    def place(self, x):
        even_axes = [axis for axis, size in enumerate(x.shape) if size % self.n_parts == 0]
        axis = self.random.choice([None, *even_axes])
        return (x.shard(self.devices, axis) if self.sharded else x).clone()

    def leaf(self, shape):
        x = self.place(Tensor(self.numbers.standard_normal(shape).astype(np.float32), device="INTERP"))
        self.leaves.append(x.realize() if self.random.random() < 0.7 else x)
        return x

    def indices(self, x, axis):
        shape = (*x.shape[:axis], self.random.choice([2, 6]), *x.shape[axis + 1 :])
        return self.place(Tensor(self.numbers.integers(0, x.shape[axis], shape, np.int32), device="INTERP"))

    def part(self, x, axis):
        start = self.random.randrange(x.shape[axis])
        return x[(slice(None),) * axis + (slice(start, None, self.random.choice([1, 2])),)]

    def reshape(self, x):
        rows = self.random.choice([size for size in range(1, x.numel() + 1) if x.numel() % size == 0])
        return x.reshape(rows, -1)

    def scatter(self, x, axis):
        indices = self.indices(x, axis)
        return x.scatter_reduce(axis, indices, self.leaf(indices.shape), "sum")

    def write(self, x, axis):
        x = x.clone()
        self.results.append(x + 1)
        view = self.part(x, axis)
        view.assign(view * self.leaf(view.shape))
        return x

    def step(self, x):
        axis, choose = self.random.randrange(x.ndim), self.random.choice
        steps = [
            lambda: x * self.leaf([choose([size, size, 1]) for size in x.shape]),
            lambda: x @ self.leaf((x.shape[-1], 6)),
            lambda: choose([x.sum, x.max])(axis, keepdim=True),
            lambda: choose([x.flip, x.cumsum])(axis),
            lambda: x.transpose(0, axis),
            lambda: x.pad([(choose([0, 2]), choose([0, 1])) if i == axis else (0, 0) for i in range(x.ndim)]),
            lambda: x.expand(choose([2, 6]), *x.shape),
            lambda: x.unfold(axis, self.random.randint(1, x.shape[axis]), 2),
            lambda: x.gather(axis, self.indices(x, axis)),
            lambda: function(precompile=choose([False, True]))(lambda t: t.square().mean(axis, keepdim=True) + t)(x),
            lambda: self.part(x, axis),
            lambda: self.reshape(x),
            lambda: self.scatter(x, axis),
            lambda: self.write(x, axis),
            lambda: self.place(x),
        ]
        return choose(steps)()

    def run(self):
        x = self.leaf([self.random.choice([1, 2, 3, 4, 6, 12]) for _ in range(self.random.randint(1, 3))])
        for _ in range(self.random.randint(1, 6)):
            x = self.step(x)
        return [t.numpy() for t in (*self.results, x, *x.square().sum().gradient(*self.leaves))]


def compare(seeds, ranks=0):
    for seed in seeds:
        for actual, expected in zip(Program(seed, True, ranks).run(), Program(seed, False, ranks).run()):
            tolerance = 1e-4 * (1 + np.abs(expected).max())
            np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=f"seed {seed}")


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_sharding_changes_no_value(first_seed):
    compare(range(first_seed, first_seed + 100))
