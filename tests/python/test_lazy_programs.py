"""Random programs of ops, views, writes and realizes give what NumPy gives when it runs each line at once.

The model of a tensor is a flat storage and the positions in it that the tensor shows. Values are small integers, so
every comparison is exact. PROGRAMS=10000 runs more seeds.
"""

import functools
import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Context, Tensor, TinyJit, UOp, function

PROGRAMS = int(os.environ.get("PROGRAMS", 100))
MODULUS = 17


@pytest.fixture(autouse=True)
def compile_only_a_few(seed):
    with Context(INTERPRET=int(seed > 0)):
        yield


class Model:
    def __init__(self, values=None, storage=None, positions=None):
        self.storage = np.array(values, np.float32).ravel() if storage is None else storage
        self.positions = np.arange(self.storage.size).reshape(np.shape(values)) if positions is None else positions

    @property
    def values(self):
        return self.storage[self.positions]

    def view(self, move):
        return Model(storage=self.storage, positions=move(self.positions))

    def write(self, values):
        self.storage[self.positions] = values


class Program:
    """Applies each random step to tensors and to their models."""

    def __init__(self, seed, pairs=(), may_read=True, wrap=function):
        self.wrap = wrap
        self.random = random.Random(seed)
        self.pairs = list(pairs)
        self.steps = (
            [self.op] * 5 + [self.view] * 4 + [self.write] * 5 + [self.create, self.call, self.realize, self.drop]
        )
        self.steps += [self.read] * 2 if may_read else []

    def run(self, count):
        for _ in range(count):
            (self.random.choice(self.steps) if self.pairs else self.create)()
        return self

    def check(self):
        for tensor, model in self.random.sample(self.pairs, len(self.pairs)):
            assert_array_equal(tensor.numpy(), model.values)

    def pick(self):
        return self.random.choice(self.pairs)

    def numbers(self, shape):
        return np.float32([self.random.randrange(MODULUS) for _ in range(np.prod(shape))]).reshape(shape)

    def operand(self, shape):
        """Something of `shape`, made from a live tensor, and its values."""
        tensor, model = self.pick()
        size = int(np.prod(shape))
        if model.positions.size >= size:
            start = self.random.randint(0, model.positions.size - size)
            part = slice(start, start + size)
            return tensor.flatten()[part].reshape(shape), model.values.ravel()[part].reshape(shape)
        return (tensor.sum() % MODULUS).expand(shape), np.full(shape, model.values.sum() % MODULUS)

    def create(self):
        shape = self.random.choice([(4, 6), (6, 4), (2, 12), (3, 3)])
        numbers = self.numbers(shape)
        make, values = self.random.choice(
            [
                (lambda: Tensor(numbers), numbers),
                (lambda: Tensor.full(shape, 3.0), np.full(shape, 3)),
                (lambda: Tensor.arange(numbers.size).float().reshape(shape), np.arange(numbers.size).reshape(shape)),
            ]
        )
        self.pairs.append((make(), Model(values)))

    def op(self):
        tensor, model = self.pick()
        other, values = self.operand(tensor.shape)
        number = self.random.randrange(1, 5)
        result, expected = self.random.choice(
            [
                lambda: ((tensor * other + number) % MODULUS, (model.values * values + number) % MODULUS),
                lambda: (tensor.maximum(other), np.maximum(model.values, values)),
                lambda: (tensor.clone(), model.values),
                lambda: (tensor.cumsum(1) % MODULUS, model.values.cumsum(1) % MODULUS),
                lambda: (tensor.max(0, keepdim=True), model.values.max(0, keepdims=True)),
                lambda: ((tensor + 1).contiguous(), model.values + 1),
                lambda: (tensor @ other.T % MODULUS, model.values @ values.T % MODULUS),
            ]
        )()
        if expected.size <= 64:
            self.pairs.append((result, Model(expected)))

    def random_view(self, tensor, model):
        rows = slice(*sorted(self.random.sample(range(tensor.shape[0] + 1), 2)))
        columns = slice(self.random.randrange(tensor.shape[1]), None, self.random.choice([1, 2, -1]))
        move = self.random.choice(
            [lambda x: x.T, lambda x: x[rows], lambda x: x[:, columns], lambda x: x[::-1], lambda x: x.reshape(1, -1)]
        )
        return move(tensor), model.view(move)

    def view(self):
        tensor, model = self.random_view(*self.pick())
        self.pairs.append((tensor.detach() if self.random.random() < 0.1 else tensor, model))

    def write(self):
        tensor, model = self.pick()
        if self.random.random() < 0.5:
            tensor, model = self.random_view(tensor, model)
        other, values = self.operand(tensor.shape)
        kind = self.random.randrange(5)
        if kind == 0:
            tensor.assign(other)
        elif kind == 1:
            tensor += 1
            values = model.values + 1
        elif kind == 2:
            tensor.assign((tensor.flip(1) + other) % MODULUS)
            values = (model.values[:, ::-1] + values) % MODULUS
        elif kind == 3:
            row = self.random.randrange(tensor.shape[0])
            start = UOp.variable("row", 0, tensor.shape[0]).bind(row)
            tensor[start : start + 1] = other[:1]
            model, values = model.view(lambda x: x[row : row + 1]), values[:1]
        else:
            tensor[:, 0] = 5.0
            model, values = model.view(lambda x: x[:, 0]), 5
        model.write(values)

    def call(self):
        """Runs a few steps inside a function, which gets some tensors as arguments and the others by closure."""
        inner = Program(self.random.random(), self.pairs, may_read=False, wrap=self.wrap)
        inner.steps = [inner.op, inner.view, inner.write, inner.write, inner.op, inner.call][
            : self.random.randint(3, 6)
        ]

        @self.wrap(precompile=self.random.random() < 0.5, allow_implicit=True)
        def body(*_):
            return inner.run(3).pairs[-1][0] * 1

        result = body(*[self.pick()[0] for _ in range(2)])
        self.pairs.append((result, Model(inner.pairs[-1][1].values)))
        if self.random.random() < 0.2:
            self.pairs.append(inner.pairs[-1])

    def realize(self):
        Tensor.realize(*[self.pick()[0] for _ in range(self.random.randint(1, 3))])

    def read(self):
        tensor, model = self.pick()
        assert_array_equal(tensor.numpy(), model.values)

    def drop(self):
        if len(self.pairs) > 1:
            self.pairs.pop(self.random.randrange(len(self.pairs)))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_lazy_equals_eager(seed):
    Program(seed).run(30).check()


@pytest.mark.parametrize("seed", range(PROGRAMS // 5))
def test_calls_change_no_gradient(seed):
    def gradient(wrap):
        start = Tensor(np.arange(24, dtype=np.float32).reshape(4, 6) % 7)
        program = Program(seed, [(start * 1, Model(start.numpy()))], may_read=False, wrap=wrap)
        program.steps = [program.op, program.view, program.write, program.call]
        total = sum((tensor * weight).sum() for weight, (tensor, _) in enumerate(program.run(12).pairs, 1))
        return total.gradient(start)[0].numpy()

    wrapped = gradient(functools.partial(function, checkpoint=seed % 2 == 1))
    assert_allclose(wrapped, gradient(lambda **options: lambda body: body), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("seed", range(PROGRAMS // 5))
def test_replay_equals_eager(seed):
    """The same steps run on one set of tensors under the JIT and on another without, with more steps between calls."""
    worlds = [Program(seed).run(8) for _ in range(2)]
    closures = [[tensor for tensor, _ in world.pairs] for world in worlds]
    kept = [[], []]

    def steps(tensors, argument):
        # Only the other world is the reference here, so the models are mere shapes.
        pairs = [(tensor, Model(np.zeros(tensor.shape))) for tensor in [*tensors, argument]]
        return [tensor for tensor, _ in Program(seed, pairs, may_read=False).run(8).pairs[-2:]]

    jitted = TinyJit(lambda argument: steps(closures[0], argument))
    for turn in range(6):
        for side, run in enumerate([jitted, lambda argument: steps(closures[1], argument)]):
            argument = Tensor(worlds[side].numbers((4, 6)))
            kept[side] += [worlds[side].pick()[0] + turn, argument, *run(argument)]
            if closures[side][0].device:
                closures[side][0][0] = float(turn)
    for ours, theirs in zip(kept[0] + closures[0], kept[1] + closures[1], strict=True):
        assert_array_equal(ours.numpy(), theirs.numpy())
    assert jitted.replays > 0


def shuffled(x, seed):
    """Forty transposes and reshapes. The formula for an address would double with each."""
    choices = random.Random(seed)
    for _ in range(40):
        shape = choices.choice([(6, 10), (4, 15), (3, 4, 5), (2, 3, 2, 5), (5, 2, 6)])
        x, order = x.reshape(shape), choices.sample(range(len(shape)), len(shape))
        x = (x.permute(order) if isinstance(x, Tensor) else x.transpose(order))[::-1]
    return x


@pytest.mark.parametrize("seed", range(4))
def test_many_shuffles_are_read_written_and_differentiated(seed):
    array = np.arange(60, dtype=np.float32)
    tensor, places = Tensor(array).realize(), shuffled(np.arange(60), seed)
    assert_array_equal(shuffled(tensor, seed).numpy(), places)

    source = Tensor(-array[: places[1:].size].reshape(places[1:].shape))
    shuffled(tensor, seed)[1:] = source
    array[places[1:]] = source.numpy()
    assert_array_equal((tensor * Tensor.arange(60)).sum().gradient(source)[0].numpy(), places[1:])
    assert_array_equal(tensor.numpy(), array)
