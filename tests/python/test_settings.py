"""Settings: whose they are, which are refused, and what their defaults promise."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tinsmith import Context, Device, Tensor, TinyJit, dtypes, helpers
from tinsmith.helpers import ContextVar

SCALE = ContextVar("TEST_SETTINGS_SCALE", 1)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def seen():
    dropped = (Tensor.ones(1000).dropout(0.5) == 0).any().item()
    return dropped, Tensor([1.0]).device, Tensor([1.0]).dtype, SCALE.value


def test_a_context_belongs_to_its_thread():
    before = seen()
    with Context(TRAINING=1, DEV="CPU:1", DEFAULT_FLOAT="half", TEST_SETTINGS_SCALE=2):
        assert seen() == (True, "CPU:1", dtypes.half, 2)
        assert on_another_thread(seen) == before
    assert seen() == before


def test_training_belongs_to_its_thread():
    def train():
        Tensor.training = True
        with Tensor.train(False):
            assert not Tensor.training
        return Tensor.training

    assert on_another_thread(train) and not Tensor.training


def test_an_assignment_changes_the_block_that_has_the_setting_or_else_the_process():
    with Context(DEV="CPU:1"):
        Device.DEFAULT, SCALE.value = "CPU:2", 3
        assert Device.DEFAULT == "CPU:2" != on_another_thread(lambda: Device.DEFAULT)
    try:
        assert Device.DEFAULT != "CPU:2" and on_another_thread(lambda: SCALE.value) == 3
    finally:
        SCALE.value = 1


def test_blocks_may_end_in_any_order():
    def held(value):
        with Context(BEAM=value):
            yield

    first, second = held(1), held(2)
    next(first), next(second)
    first.close()
    assert helpers.BEAM == 2
    second.close()
    assert helpers.BEAM == 0


def test_a_jit_does_not_record_another_threads_settings():
    predict = TinyJit(lambda x: x.dropout(0.5) * SCALE.value)

    def serve():
        return [predict(Tensor.ones(100).contiguous()).tolist() for _ in range(3)][-1]

    with Context(TRAINING=1, TEST_SETTINGS_SCALE=2):
        assert set(serve()) == {0, 4}
        assert set(on_another_thread(serve)) == {1}


@pytest.mark.parametrize(
    ("key", "value"),
    [("DEBUG", "yes"), ("TRAINING", 0.5), ("JIT", None), ("INTERPRET", 2), ("DEFAULT_FLOAT", "int8"), ("DEV", 1)],
)
def test_a_bad_value_names_its_setting(key, value):
    with pytest.raises(ValueError, match=key), Context(NOOPT=1, **{key: value}):
        pass
    assert not helpers.NOOPT


@pytest.mark.parametrize(("key", "value"), [("WINO", "on"), ("DEFAULT_INT", "big"), ("VALIDATE_WITH_CPU", "1")])
def test_a_bad_variable_names_its_setting(key, value):
    command = [sys.executable, "-c", "from tinsmith import Tensor; Tensor([1]).tolist()"]
    done = subprocess.run(command, env=os.environ | {key: value}, capture_output=True, text=True)
    assert done.returncode and key in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "usual"),
    [("cuda:0", "CUDA"), ("PCI+NV:1", "CUDA:1"), ("CPU:LLVM", "CPU"), ("npy", "CPU"), ("disk:/a/B", "DISK:/a/B")],
)
def test_a_devices_name_has_one_spelling(name, usual):
    assert Device.canonicalize(name) == usual
    if usual == "CPU":
        assert Tensor([1], name).device == "CPU"


def test_hints_are_accepted_and_promises_are_refused():
    with Context(TC=0, FUSE_OPTIM=1, VALIDATE_WITH_CPU=0):
        assert helpers.TC == 0
    with pytest.raises(NotImplementedError, match="DISALLOW_BROADCAST"), Context(DISALLOW_BROADCAST=1):
        pass
    with pytest.raises(NotImplementedError, match="do_update_stats"):
        Tensor([1]).realize(do_update_stats=False)


def test_check_oob_keeps_its_promise():
    with pytest.raises(IndexError), Context(CHECK_OOB=1):
        Tensor([5, 6])[Tensor([9])].item()


def test_a_convolution_mixes_neighbours_only_when_asked():
    rng = np.random.default_rng(0)
    x, w = np.zeros((4, 64, 56, 56), "f"), rng.standard_normal((64, 64, 3, 3), "f")
    x[0, 0, 21, 21] = 1e20  # a "no data" value, on a blank background

    def results_reached():
        return np.count_nonzero(Tensor(x, "CPU").conv2d(Tensor(w, "CPU"), padding=1).numpy().any(1))

    assert results_reached() == 9
    with Context(WINO=1):
        assert results_reached() > 9


def test_bias_gradients_on_a_blank_background():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x = torch.zeros(16, 32, 28, 28)
    x[:, :, 5:18, 7:16] = torch.rand(16, 32, 13, 9)
    w, bias = torch.randn(64, 32, 3, 3) / 17, torch.zeros(64, requires_grad=True)
    torch.conv2d(x.double(), w.double(), bias.double(), padding=1).relu().sum().backward()
    ours = Tensor(np.zeros(64, "f"))
    (got,) = Tensor(x.numpy()).conv2d(Tensor(w.numpy()), ours, padding=1).relu().sum().gradient(ours)
    np.testing.assert_allclose(got.numpy(), bias.grad, atol=2)
