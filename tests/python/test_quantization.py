"""Quantizing, dequantizing, and products of quantized tensors, against NumPy."""

import re

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Context, Device, GlobalCounters, Tensor, Variable, _core, dtypes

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


def gguf_blocks(kind, rows, columns):
    """Random blocks whose scales are finite, and their values."""
    number = gguf.GGMLQuantizationType[kind]
    length, size = gguf.GGML_QUANT_SIZES[number]
    blocks = draw_codes(np.uint8, rows, columns // length, size)
    if kind == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 8 + 120
    else:
        blocks[..., {"Q6_K": [-1], "Q3_K": [-1], "Q2_K": [-3, -1]}.get(kind, [1, 3])] &= 0xAF
    blocks = blocks.reshape(rows, -1)
    return _core.dequantize(Tensor(blocks).realize(), kind), gguf.dequantize(blocks, number)


def compiled(result, capfd, note, bits=0):
    """The values of `result`, from code whose schedule has the `note`."""
    capfd.readouterr()
    with Context(DEV="CPU", INTERPRET=0, DEBUG=4, CPU_VECTOR_BITS=bits):
        values = result.numpy()
    assert Device.DEFAULT != "CPU" or re.search(f"quantized GEMM.*{note}", capfd.readouterr().err)
    return values


def assert_close(values, expected):
    assert_allclose(values, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "kind, rows, bits",
    [
        ("Q4_0", 1, 0),
        ("Q4_1", 2, 256),
        ("Q5_0", 7, 0),
        ("Q8_0", 1, 256),
        ("Q8_0", 23, 128),
        ("IQ4_XS", 1, 0),
        ("MXFP4", 5, 256),
        ("Q2_K", 9, 0),
        ("Q3_K", 1, 0),
        ("Q4_K", 3, 0),
        ("Q5_K", 11, 256),
        ("Q6_K", 1, 0),
    ],
)
def test_gguf_weights_times_codes(kind, rows, bits, capfd):
    weight, values = gguf_blocks(kind, 133, 512)
    x = Tensor.randn(rows, 512).realize().quantize_activations()
    result = compiled(x @ weight.T, capfd, "in place" if rows < 5 else "in panels", bits)
    assert_close(result, x.numpy() @ values.T)


@pytest.mark.parametrize("kind, rows", [("Q4_K", 1), ("IQ4_NL", 5), ("Q6_K", 21)])
def test_gguf_weights_times_floats(kind, rows, capfd):
    weight, values = gguf_blocks(kind, 133, 512)
    x = Tensor.randn(rows, 512).realize()
    assert_close(compiled(x @ weight.T, capfd, "fma"), x.numpy() @ values.T)


@pytest.mark.parametrize("bits", [0, 256])
@pytest.mark.parametrize("rows, depth, is_transposed", [(2, 301, True), (37, 130, False)])
@pytest.mark.parametrize("left, right", [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_products_are_exact(left, right, rows, depth, is_transposed, bits, capfd):
    a, b = draw_codes(left, 2, rows, depth), draw_codes(right, depth, 70)
    a[0, 0], b[:, 0], b[:, 1] = np.iinfo(left).min or 255, np.iinfo(right).max, np.iinfo(right).min  # would saturate
    a_zero, b_zero = draw_codes(left), draw_codes(right, 70)
    weight = Tensor(b.T.copy()).realize().T if is_transposed else Tensor(b).realize()
    x, weight = Tensor(a).dequantize_linear(None, Tensor(a_zero)), weight.dequantize_linear(None, Tensor(b_zero))
    result = compiled(x.matmul(weight, dtype=dtypes.int32), capfd, "", bits)
    assert_array_equal(result, (a.astype(int) - a_zero) @ (b.astype(int) - b_zero))


@pytest.mark.parametrize("channels, groups, stride", [(24, 1, 1), (3, 1, 2), (16, 2, 1)])
def test_a_padded_convolution_with_zero_points(channels, groups, stride, capfd):
    x = Tensor(draw_codes(np.uint8, 2, channels, 13, 11)).dequantize_linear(0.02, Tensor(np.uint8(99)))
    codes, scale = draw_codes(np.int8, 40, channels // groups, 3, 3), draw_scales(40)
    weight = Tensor(codes).dequantize_linear(Tensor(scale), axis=0)
    options = {"padding": 1, "groups": groups, "stride": stride}
    result = compiled(x.conv2d(weight, **options).relu(), capfd, "")
    assert_close(result, Tensor(x.numpy()).conv2d(Tensor(weight.numpy()), **options).relu().numpy())


def test_padding_whose_zero_point_is_no_code():
    x = Tensor(draw_codes(np.int8, 1, 16, 9, 9)).dequantize_linear(zero_point=Tensor(np.array([200], np.uint8)))
    weight = Tensor(draw_codes(np.int8, 32, 16, 3, 3)).dequantize_linear()
    with Context(INTERPRET=0):
        result = x.conv2d(weight, padding=1, dtype=dtypes.int32).numpy()
    assert_array_equal(result, Tensor(x.numpy()).conv2d(Tensor(weight.numpy()), padding=1).numpy())


def test_chosen_experts_and_a_symbolic_count_of_rows(capfd):
    blocks = Tensor(gguf.quantize(rng.standard_normal((4, 256, 256), np.float32), gguf.GGMLQuantizationType.Q8_0))
    chosen, x = Tensor([3, 1]).realize(), Tensor.randn(2, 20, 256).realize()
    rows = x[:, : Variable("rows", 1, 20).bind(7)].quantize_activations()
    result = (rows @ _core.dequantize(blocks.realize()[chosen], "Q8_0").transpose(1, 2)).sum(1)
    weights = _core.dequantize(blocks, "Q8_0").numpy()[[3, 1]]
    assert_close(compiled(result, capfd, ""), (x.quantize_activations().numpy()[:, :7] @ weights.mT).sum(1))


@pytest.mark.parametrize("rows, zero", [(1, None), (80, None), (80, np.array(-3, np.int8))])
def test_weights_that_have_become_constants(rows, zero):
    codes, scale = draw_codes(np.int8, 512, 1100), draw_scales(1100)
    operands = [each if each is None else Tensor(each).realize() for each in (codes, scale, zero)]
    with Context(INTERPRET=0):
        for _ in range(4):
            x = Tensor.randn(rows, 512).realize().quantize_activations(0)
            result = (x @ operands[0].dequantize_linear(*operands[1:])).numpy()
            assert_close(result, x.numpy() @ ((codes.astype(int) - (zero or 0)) * scale))
    assert_array_equal(operands[0].numpy(), codes)


def test_a_product_with_packed_codes_leaves_its_rows_dense(capfd):
    codes, scale = (
        Tensor.ones(512, 128, dtype="uint8").contiguous().realize(),
        Tensor.ones(512, 8).contiguous().realize(),
    )
    weight = codes.unpack_bits(4).dequantize_linear(scale, group=32)
    x = Tensor.ones(16, 256).contiguous().realize()
    with Context(DEBUG=2, DYNAMIC=0):
        (x @ weight.T).softmax().realize()
    assert "contraction_16_512_" in capfd.readouterr().err


def test_sizes_with_large_bounds_take_little_scratch():
    a, b = draw_codes(np.int8, 2, 3, 5, 64), draw_codes(np.int8, 600, 64)
    sizes = [Variable(name, 1, 4096).bind(size) for name, size in zip("ijk", a.shape, strict=False)]
    with Context(INTERPRET=0):
        rows = Tensor(a).realize()[:1, :1, :1].expand(*sizes, 64) ^ Tensor(a[0, 0, 1]).realize()
        result = rows.contiguous().matmul(Tensor(b).realize().T, dtype=dtypes.int32).numpy()
    assert_array_equal(result, np.broadcast_to((a[0, 0, 0] ^ a[0, 0, 1]).astype(int) @ b.T, (2, 3, 5, 600)))
