"""TinyJit's handling of Python's arguments and results."""

import collections

import numpy as np
import pytest

from tinsmith import Context, Tensor, TinyJit, UOp, Variable, nn
from tinsmith.engine.jit import JitError
from tinsmith.helpers import ContextVar

Pair = collections.namedtuple("Pair", "low high")


def test_python_runs_twice_and_nested_values_replay():
    runs = []

    @TinyJit
    def spread(pair, *, options):
        runs.append(1)
        return {"both": Pair(pair.low - options["by"], pair.high + options["by"]), "none": None}

    for i in range(5):
        result = spread(Pair(Tensor([i]), Tensor([2 * i])), options={"by": Tensor([i + 1])})
        assert (result["both"].low.item(), result["both"].high.item(), result["none"]) == (-1, 3 * i + 1, None)
    assert (len(runs), spread.cnt, spread.replays) == (2, 5, 3)


def test_keywords_in_any_order():
    subtract = TinyJit(lambda a, b: a - b)
    for i in range(4):
        assert subtract(a=Tensor([i]), b=Tensor([1])).item() == subtract(b=Tensor([1]), a=Tensor([i])).item() == i - 1


def test_python_values_are_part_of_the_key():
    times = TinyJit(lambda x, factor: x * factor)
    for factor in [2, 2, 2, 3, 2.0, True, np.array([5], np.int32), np.array([6], np.int32)] * 3:
        got, expected = times(Tensor([7]), factor), Tensor([7]) * factor
        assert (got.tolist(), got.dtype.fmt or "f") == (expected.tolist(), expected.dtype.fmt or "f")


def test_self_and_settings_are_part_of_the_key():
    shift = ContextVar("TEST_JIT_SHIFT", 0)

    class Model:
        def __init__(self, weight):
            self.weight = Tensor([weight])

        @TinyJit
        def run(self, x):
            return x * self.weight + shift.value

    models = [Model(2), Model(3)]
    for value in [0, 0, 0, 10]:
        with Context(TEST_JIT_SHIFT=value):
            assert [model.run(Tensor([1])).item() for model in models] == [2 + value, 3 + value]


def test_bound_variables_are_arguments():
    head = TinyJit(lambda x, n: x[:n].sum())
    x, length = Tensor([1, 2, 3, 4, 5]), Variable("n", 1, 5)
    assert [head(x, length.bind(n)).item() for n in range(1, 6)] == [1, 3, 6, 10, 15]
    assert head.replays == 3


def test_loading_a_state_dict_is_seen():
    layer = nn.Linear(1, 1, bias=False)
    run = TinyJit(layer)
    for weight in range(5):
        nn.state.load_state_dict(layer, {"weight": Tensor([[float(weight)]])})
        assert run(Tensor([2.0])).item() == 2 * weight


@pytest.mark.parametrize("function", [lambda x: x + x.item(), lambda x: (x, 1)])
def test_what_cannot_replay_is_refused(function):
    jit = TinyJit(function)
    with pytest.raises(JitError):
        for _ in range(2):
            jit(Tensor([1]))


@pytest.mark.parametrize("failing_call", [0, 1])
def test_an_exception_passes_through_and_the_jit_recovers(failing_call):
    calls = iter(range(100))

    @TinyJit
    def double(x):
        if next(calls) == failing_call:
            raise KeyError("mine")
        return x * 2

    with pytest.raises(KeyError, match="mine"):
        for _ in range(2):
            double(Tensor([1]))
    assert [double(Tensor([i])).item() for i in range(4)] == [0, 2, 4, 6]


def test_a_variable_bound_inside_is_not_mistaken_for_the_argument():
    position, x = UOp.variable("position", 0, 7), Tensor.arange(8).clone()

    @TinyJit
    def pair(given):
        own = position.bind(1)
        return x[given : given + 1] * 10 + x[own : own + 1]

    assert [pair(position.bind(i)).item() for i in range(5)] == [1, 11, 21, 31, 41]
    assert pair.replays == 2
