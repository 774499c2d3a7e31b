"""The optimizers against PyTorch's, and against values from running tinygrad where PyTorch has no such rule."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tinsmith import Context, Tensor, TinyJit, dtypes
from tinsmith.nn import optim

START = np.array([[1, 2, 3], [-1, 0.5, 2]], np.float32)
CURVE = np.array([[0.3, -0.2, 0.1], [0.5, 0.7, -0.4]], np.float32)


@Context(TRAINING=1)
def train(name, options, steps, wrap=lambda step: step, dtype=dtypes.float32):
    w, curve = Tensor(START, dtype=dtype), Tensor(CURVE, dtype=dtype)
    optimizer = getattr(optim, name)([w], lr=0.1, **options)

    @wrap
    def step():
        optimizer.zero_grad()
        (w * w * curve).sum().backward()
        optimizer.step()

    for _ in range(steps):
        step()
    assert w.dtype == dtype
    return w.numpy()


@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["plain", "replayed"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("Adam", {"eps": 0.01}),
        ("AdamW", {"weight_decay": 0.2}),
    ],
)
def test_against_pytorch(name, options, wrap):
    w = torch.tensor(START, requires_grad=True)
    optimizer = getattr(torch.optim, name)([w], lr=0.1, **options)
    for _ in range(6):
        optimizer.zero_grad()
        (w * w * torch.tensor(CURVE)).sum().backward()
        optimizer.step()
    assert_allclose(train(name, options, 6, wrap), w.detach(), atol=2e-5)


DECAY = {"weight_decay": 0.1}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "SGD",
            DECAY | {"momentum": 0.9, "classic": True},
            [0.801900, 2.175800, 2.741700, -0.693100, 0.293750, 2.4158],
        ),
        ("LARS", DECAY | {"tcoef": 0.5}, [0.842090, 2.139123, 2.794710, -0.754622, 0.334582, 2.328141]),
        (
            "LARS",
            DECAY | {"tcoef": 0.5, "classic": False, "pre_wd": False, "nesterov": True},
            [0.771197, 2.256832, 2.725969, -0.640976, 0.258997, 2.567940],
        ),
        ("Muon", {}, [0.930599, 2.111351, 2.970191, -0.924899, 0.501062, 2.098471]),
        ("LAMB", DECAY, [0.626171, 2.273438, 2.556469, -0.626171, 0.147365, 2.273438]),
    ],
)
def test_against_tinygrad(name, options, expected):
    assert_allclose(train(name, options, 2).ravel(), expected, atol=2e-5)


@pytest.mark.parametrize("name", ["SGD", "LARS", "Muon", "Adam", "LAMB"])
def test_half_parameters_follow_float_ones(name):
    assert_allclose(train(name, {}, 3, dtype=dtypes.half), train(name, {}, 3), atol=1e-2)


@pytest.mark.parametrize("name", ["LARS", "Muon", "LAMB"])
@Context(TRAINING=1)
def test_zero_norms_give_no_nan(name):
    still, moving = Tensor.zeros(2, 2), Tensor.zeros(())
    optimizer = getattr(optim, name)([still, moving], lr=0.1)
    ((still * 0).sum() + moving).backward()
    optimizer.step()
    assert still.tolist() == [[0, 0], [0, 0]]
    assert moving.item() < 0


@pytest.mark.parametrize("base", [optim.LAMB, optim.LARS])
@Context(TRAINING=1)
def test_a_subclass_can_change_a_built_in_step(base):
    class Doubling(base):
        def _step(self, params, grads):
            updates, state = super()._step(params, grads)
            return [2 * update for update in updates], state

    class Clipping(base):
        def _apply_update(self, tensor, update):
            return super()._apply_update(tensor, update).clip(0, 1)

    def stepped(kind):
        w = Tensor(START)
        w.grad = Tensor(CURVE)
        kind([w], lr=0.1).step()
        return w.numpy()

    assert_allclose(stepped(Doubling), 2 * stepped(base) - START, atol=1e-6)
    assert_allclose(stepped(Clipping), stepped(base).clip(0, 1), atol=1e-6)
