"""The CPU's vector math against float64, over floats of every size. MATH_STEP=1 tries all 2^32 of them."""

import math
import os

import numpy as np
import pytest

from tinsmith import Context, Tensor

STEP = int(os.environ.get("MATH_STEP", 8191))
CHUNK = 1 << 22
SPECIAL = [0, np.inf, np.nan, 1, 0.5, 2.5, 1e-45, 1.1754944e-38, 3.4028235e38, 88.72283, 88.7229, 103.9, 128, 149, 1e5]


def erf(x):
    y = np.sign(x)
    y[np.abs(x) < 6] = [math.erf(each) for each in x[np.abs(x) < 6]]
    return y


ROUNDED = {name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh")}
EXACT = {name: getattr(np, name) for name in ("sqrt", "floor", "trunc", "round")}
FUNCTIONS = ROUNDED | EXACT | {"erf": erf}


def arguments():
    near_zeros = (np.arange(1, 70000) * (np.pi / 2)).astype(np.float32)
    chosen = np.concatenate([np.array(SPECIAL, np.float32), near_zeros, np.linspace(0, 4, 99999, dtype=np.float32)])
    yield np.concatenate([chosen, -chosen])
    for start in range(0, 1 << 32, CHUNK * STEP):
        yield np.arange(start, min(start + CHUNK * STEP, 1 << 32), STEP).astype(np.uint32).view(np.float32)


def worst_ulps(result, exact):
    nearest = exact.astype(np.float32)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(nearest))
    assert (np.signbit(result) == np.signbit(nearest))[exact == 0].all()
    differs = (result != nearest) & ~np.isnan(nearest)
    ulp = np.spacing(np.minimum(np.abs(nearest[differs]), np.float32(3e38)))
    return np.max(np.abs(result[differs] - exact[differs]) / ulp, initial=0)


@pytest.mark.parametrize("bits", [0, 256, 128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp(name, bits):
    with Context(INTERPRET=0, CPU_VECTOR_BITS=bits), np.errstate(all="ignore"):
        results = ((getattr(Tensor(x), name)().numpy(), FUNCTIONS[name](x.astype(np.float64))) for x in arguments())
        worst = max(worst_ulps(*pair) for pair in results)
    print(f"{name}: {worst:.2f} ulp")
    assert worst <= (0 if name in EXACT else 4)


def pairs():
    special = np.array([*SPECIAL, 2, 3, 0.99999994, 1.0000001, 2**24 - 1], np.float32)
    special = np.concatenate([special, -special])
    yield np.repeat(special, len(special)), np.tile(special, len(special))
    generator = np.random.default_rng(0)
    x, y = generator.integers(1 << 32, size=(2, 1 << 16), dtype=np.uint32).view(np.float32)
    yield x, y
    yield x, x * generator.uniform(-3, 3, x.size).astype(np.float32)
    for base in (np.abs(x), generator.uniform(0.5, 2, x.size).astype(np.float32)):  # powers of every size
        yield base, (generator.uniform(-150, 128, x.size) / np.log2(base)).astype(np.float32)
    yield generator.uniform(-4, 4, x.size).astype(np.float32), generator.integers(-40, 40, x.size).astype(np.float32)


@pytest.mark.parametrize("bits", [0, 256, 128])
@pytest.mark.parametrize("name, exact", [("pow", np.power), ("atan2", np.arctan2)])
def test_functions_of_two_are_within_four_ulp(name, exact, bits):
    with Context(INTERPRET=0, CPU_VECTOR_BITS=bits), np.errstate(all="ignore"):
        for x, y in pairs():
            x, y = (np.where(np.isnan(each), np.float32("nan"), each) for each in (x, y))  # quiet ones
            assert worst_ulps(getattr(Tensor(x), name)(Tensor(y)).numpy(), exact(x.astype(np.float64), y)) <= 4
