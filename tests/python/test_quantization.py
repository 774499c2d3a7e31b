"""Quantizing, dequantizing, and products of quantized tensors, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import GlobalCounters, Tensor, dtypes

rng = np.random.default_rng(0)


def draw_codes(dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def draw_scales(*shape):
    return rng.uniform(0.01, 0.1, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize(
    "shape, axis, group, spread",
    [
        ((), -1, 0, lambda s: s),
        ((5,), 0, 0, lambda s: s[:, None]),
        ((5, 3), 1, 4, lambda s: s.repeat(4, 1)),
        ((3, 12), 0, 2, lambda s: s.repeat(2, 0)[:5]),
    ],
)
def test_codes_and_their_values(dtype, shape, axis, group, spread):
    x, scale, zero = rng.normal(0, 4, (5, 12)).astype(np.float32), draw_scales(*shape), draw_codes(dtype, *shape)
    expected = np.clip(np.rint(x / spread(scale)) + spread(zero), np.iinfo(dtype).min, np.iinfo(dtype).max)
    codes = Tensor(x).quantize_linear(Tensor(scale), Tensor(zero), axis, group)
    assert_array_equal(codes.numpy(), expected.astype(dtype), strict=True)
    values = codes.dequantize_linear(Tensor(scale), Tensor(zero), axis, group)
    assert_array_equal(values.numpy(), (expected - spread(zero)) * spread(scale))


def test_ties_and_extremes():
    x = Tensor([0.5, 1.5, -2.5, 1e30, -np.inf, np.nan])
    assert x.quantize_linear(1.0).tolist() == [0, 2, -2, 127, -128, -128]
    assert x.quantize_linear(1.0, dtype=dtypes.int32).tolist() == [0, 2, -2, 2**31 - 1, -(2**31), -(2**31)]


def test_activations_are_rounded_by_groups():
    x = Tensor([[127, 0.4, 0.6, -3.5], [0, 0, 0, 0], [1, np.inf, 2, 3], [1, np.nan, 2, 3], [-254, 1.1, 0.9, 7]])
    expected = [[127, 0, 1, -4], [0] * 4, [np.nan] * 4, [np.nan] * 4, [-254, 2, 0, 8]]
    assert_array_equal(x.quantize_activations(0).numpy(), expected)
    assert_array_equal(x.flatten().quantize_activations(4).numpy(), np.ravel(expected))
    assert_array_equal((x.quantize_activations(2) * 3).sum().gradient(x)[0].numpy(), np.full((5, 4), 3))


def test_fields_of_bytes():
    assert Tensor([0xF1, 0x28], dtype=dtypes.uint8).unpack_bits(4).tolist() == [1, 15, 8, 2]
    assert Tensor([0b00011011], dtype=dtypes.int8).unpack_bits(2).tolist() == [-1, -2, 1, 0]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: x.quantize_linear(Tensor.ones(5), axis=1), ValueError, r"scale of shape \(5,\) does not fit axis 1"),
        (lambda x: x.quantize_linear(Tensor.ones(4, 2), group=2), ValueError, "does not fit"),
        (lambda x: x.quantize_linear(1.0, dtype=dtypes.float32), TypeError, "codes are integers"),
        (lambda x: x.quantize_activations(4), ValueError, "groups of 4 do not divide"),
        (lambda x: x.cast(dtypes.uint8).unpack_bits(3), ValueError, "1, 2 or 4 bits"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(4, 6))


@pytest.mark.parametrize("rows", [1, 9])
def test_a_product_reads_only_codes(rows):
    codes, scale, zero = draw_codes(np.uint8, 256, 256), draw_scales(256, 16), draw_codes(np.uint8, 256, 8)
    x, operands = Tensor.randn(rows, 512).realize(), [Tensor(each).realize() for each in (codes, scale, zero)]
    weight = operands[0].unpack_bits(4).dequantize_linear(operands[1], operands[2].unpack_bits(4), group=32)
    GlobalCounters.reset()
    product = (x.quantize_activations() @ weight.T).numpy()
    assert GlobalCounters.global_mem < 2 * codes.nbytes + 4 * x.nbytes()
    assert_allclose(product, x.quantize_activations().numpy() @ weight.numpy().T, atol=1e-3)
