"""The programs of training.py under torch.compile or, with a ROUTE, on the device or the subclass."""

import os

import pytest
import torch
import training
from torch.utils._python_dispatch import _disable_current_modes as natively
from torch.utils._pytree import tree_map_only

from tinsmith.aten.compiler import backend
from tinsmith.aten.fallback import fallback_counts


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend=backend)


def as_it_is(function):
    return function


if "ROUTE" in os.environ:
    from eager_cases import DEVICE, plain

    wrap = as_it_is
else:
    DEVICE, plain, wrap = os.environ.get("DEVICE", "cpu"), torch.Tensor.cpu, compiled


@pytest.mark.parametrize("name", training.PROGRAMS)
def test_gives_pytorchs_results_with_no_fallback(name):
    before = fallback_counts.copy()
    got = tree_map_only(torch.Tensor, plain, training.PROGRAMS[name](DEVICE, wrap))
    with natively():
        expected = training.PROGRAMS[name]("cpu", as_it_is)
        torch.testing.assert_close(got, expected, rtol=2e-2 if name == "experts" else 1e-4, atol=1e-5)
    assert fallback_counts == before


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_assertion_on_a_tensor_raises_its_message(requires_grad):
    def root(x):
        torch._assert_async((x >= 0).all(), "no negative numbers")
        return x.sqrt()

    before, root = fallback_counts.copy(), wrap(root)
    x = torch.tensor([4.0, 9.0], device=DEVICE, requires_grad=requires_grad)
    assert root(x).tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="no negative numbers"):
        root((-x).detach().requires_grad_(requires_grad)).tolist()
        root(x)  # on a GPU, the next call raises
    assert fallback_counts == before
