"""Pickles and copies of tensors, symbolic integers and JITs, and values cached on disk."""

import copy
import importlib.util
import math
import os
import pickle
import subprocess
import sys

import pytest

from tinsmith import Context, Tensor, TinyJit, Variable, helpers
from tinsmith.uop.ops import smin, sym_infer


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_sharded_tensor_stays_split(duplicate):
    x = duplicate(Tensor([[1, 2], [3, 4]]).shard(("CPU", "CPU:1"), 1))
    assert (x.device, x.uop.axis, x.tolist()) == (("CPU", "CPU:1"), 1, [[1, 2], [3, 4]])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_symbolic_size_stays_symbolic(duplicate):
    x = duplicate(Tensor([1, 2, 3, 4, 5])[: Variable("n", 1, 4).bind(2) + 1])
    assert (x.max_shape, x.sum().item()) == ((5,), 6)


def test_symbolic_integers_are_pickled_evaluated_and_written():
    n = Variable("n", 2, 8, multiple_of=2)
    size = pickled(smin(n * 3 // 4, 5))
    assert [sym_infer(size, {"n": value}) for value in (2, 4, 8)] == [1, 3, 5]
    assert pickled(n + 1).render() == "(n+1)"
    assert pickled(n.bind(4)).val == 4
    with pytest.raises(ValueError, match="multiple"):
        pickled(n.bind(4)).unbind()[0].bind(3)
    with pytest.raises(TypeError, match="not a symbolic integer"):
        pickle.dumps(Tensor([1.0]).uop)


def test_a_shallow_copy_shares_storage():
    x = Tensor([1.0, 2.0]).is_param_(False).realize()
    y = copy.copy(x)
    y += 1
    assert (y is x, y.is_param, x.tolist()) == (False, False, [2, 3])


def test_a_pickled_jit_keeps_the_values_that_its_closure_had():
    weight = Tensor([1.0, 2.0])

    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    step = TinyJit(lambda x, n=2: power(x, n) * weight + math.floor(1.5))
    loaded = pickled(step)
    weight.assign(0)
    assert [loaded(Tensor([2.0, 3.0])).tolist() for _ in range(3)] == [[5, 19]] * 3


def test_a_decorated_function_of_a_script_runs_in_another_process():
    script = """
import pickle, sys
from tinsmith import Tensor, TinyJit
weight = Tensor([1.0, 2.0])
@TinyJit
def add(x): return x.add(weight)
sys.stdout.buffer.write(pickle.dumps(add))
"""
    add = pickle.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert add(Tensor([3.0, 4.0])).tolist() == [4, 6]


def test_values_are_cached_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls = []

    @helpers.diskcache
    def twice(x):
        calls.append(x)
        return [x, x]

    assert ([twice(1), twice(2), twice(1)], calls) == ([[1, 1], [2, 2], [1, 1]], [1, 2])
    helpers.diskcache_put("table", {"a": 1, "b": 2}, "kept")
    assert helpers.diskcache_get("table", {"b": 2, "a": 1}) == "kept"
    with Context(CACHELEVEL=0):
        assert helpers.diskcache_get("table", {"a": 1, "b": 2}) is None
    with monkeypatch.context() as as_another_user:
        as_another_user.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert helpers.diskcache_get("table", {"a": 1, "b": 2}) is None
    helpers.diskcache_clear()
    assert helpers.diskcache_get("table", {"a": 1, "b": 2}) is None


def test_a_cache_that_is_turned_off_is_not_opened(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))  # no path below it can be opened
    with Context(CACHELEVEL=0):
        assert helpers.diskcache(abs)(-3) == 3


def test_the_bytecode_of_another_python_is_refused():
    stored = pickle.dumps(TinyJit(lambda x: x + 1)).replace(importlib.util.MAGIC_NUMBER, b"old!")
    with pytest.raises(ValueError, match="Python version"):
        pickle.loads(stored)
