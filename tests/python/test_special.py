"""Special functions, against PyTorch's in float64."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tinsmith import Tensor

WIDE = np.concatenate([np.linspace(-9.05, 9, 83), [0, 1, 2, 1e-20, 1e-3, 19.5, 25, 70, 1e12, np.inf, np.nan]])
UNIT = np.concatenate([np.linspace(0, 1, 41), [1e-30, 1e-7, 1 - 1e-6, 1.5]])
FUNCTIONS = {name: WIDE for name in "erfc erfcx log_ndtr gammaln digamma i0e i1e".split()}
FUNCTIONS |= {"i0": WIDE[:-3], "i1": WIDE[:-3], "ndtri": UNIT, "erfinv": np.concatenate([UNIT, -UNIT])}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 5e-6), (np.float64, 2e-14)])
def test_values_and_gradients(name, dtype, tolerance):
    points = FUNCTIONS[name].astype(dtype)
    x, reference = Tensor(points), torch.tensor(points, dtype=torch.float64, requires_grad=True)
    got, expected = getattr(x, name.replace("gammaln", "lgamma"))(), getattr(torch.special, name)(reference)
    floor = tolerance if "gamma" in name else 1e-37
    assert_allclose(got.numpy(), expected.detach().numpy().astype(dtype), rtol=tolerance, atol=floor)
    slope = torch.autograd.grad(expected.sum(), reference)[0].numpy()
    usual = (abs(slope) < 1e30) & (abs(points) < 30) & ((points == 0) | (abs(points) > 1e-10))
    assert_allclose(
        got.sum().gradient(x)[0].numpy()[usual], slope[usual], rtol=max(30 * tolerance, 1e-8), atol=10 * tolerance
    )


def test_functions_of_two_arguments():
    s, q = np.meshgrid([1.0, 1.5, 2, 3, 8, 40], [-2.25, -1, 0.1, 1, 7.5, 1e4])
    assert_allclose(Tensor(s).zeta(Tensor(q)).numpy(), torch.special.zeta(torch.tensor(s), torch.tensor(q)), rtol=1e-12)
    assert_allclose(Tensor(q[2:]).polygamma(2).numpy(), torch.tensor(q[2:]).polygamma(2), rtol=1e-12)
    assert_allclose(
        Tensor([3e30, 3e-30, np.nan]).hypot([4e30, 4e-30, np.inf]).numpy(), [5e30, 5e-30, np.inf], rtol=1e-6
    )
    x, n = np.meshgrid([-3, -1, -0.3, 0, 0.999, 1, 2], np.arange(7.0))
    for kind in "tuvw":
        expected = getattr(torch.special, f"chebyshev_polynomial_{kind}")(torch.tensor(x), torch.tensor(n))
        assert_allclose(Tensor(x).chebyshev(Tensor(n), kind).numpy(), expected, rtol=1e-12, atol=1e-12)
