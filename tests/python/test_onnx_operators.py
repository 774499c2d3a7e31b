"""Small ONNX graphs, held against ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Context

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
from onnx import helper, numpy_helper  # noqa: E402

from tinsmith.nn.onnx import OnnxRunner  # noqa: E402

RANDOM = np.random.default_rng()


@pytest.fixture(autouse=True)
def same_draws_and_no_compiling():
    RANDOM.bit_generator.state = np.random.PCG64(0).state
    with Context(JIT=0):
        yield


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def check_graph(nodes, opset, feeds, constants=None, outputs=("y",), axes=None, tolerance=1e-4):
    """Compares with ONNX Runtime, and returns the first output."""
    code = helper.np_dtype_to_tensor_dtype
    inputs = [helper.make_tensor_value_info(k, code(v.dtype), (axes or {}).get(k, v.shape)) for k, v in feeds.items()]
    stored = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    graph = helper.make_graph(nodes, "case", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), stored)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)], ir_version=10
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    wanted = session.run(None, feeds)
    for output, value in zip(model.graph.output, wanted):
        output.type.tensor_type.elem_type = code(value.dtype)
    found = [value.numpy() for value in OnnxRunner(model)(feeds).values()]
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            assert_array_equal(ours, theirs)
    return found[0]


def check_node(op, opset, x, *operands, tolerance=1e-4, **attributes):
    """One node. Its later operands are constants, and None leaves one out."""
    names = ["" if value is None else f"c{i}" for i, value in enumerate(operands)]
    node = helper.make_node(op, ["x", *names], ["y"], **attributes)
    return check_graph([node], opset, {"x": x}, {k: v for k, v in zip(names, operands) if k}, tolerance=tolerance)


def ramp(length):
    return np.arange(length, dtype=np.float32).reshape(1, 1, 1, length)


def test_resize_by_a_decimal_scale_has_the_full_size():
    assert check_node("Resize", 13, ramp(640), None, f32(1, 1, 1, 0.65), mode="nearest").shape[-1] == 416


def test_nearest_resize_landing_exactly_on_a_pixel_takes_that_pixel():
    rule = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert_array_equal(
        check_node("Resize", 13, ramp(10), None, f32(1, 1, 1, 0.8), **rule).ravel(), np.arange(8) * 5 // 4
    )


def test_opset_10_nearest_resize_rounds_up_when_it_shrinks():
    assert check_node("Resize", 10, ramp(8), f32(1, 1, 1, 0.75)).ravel().tolist() == [0, 2, 3, 4, 6, 7]


def test_integer_arithmetic_keeps_its_low_bits():
    assert check_node("ReduceMean", 13, i64(1_700_000_001, 1_700_000_005)).item() == 1_700_000_003


def test_half_op_whose_result_fits_does_not_overflow_inside():
    assert check_node("ReduceL2", 13, np.array([300, 400], np.float16), tolerance=2e-3).item() == 500


def test_prelu_before_opset_16():
    check_node("PRelu", 11, noise(1, 3, 2, 2), noise(3, 1, 1))


def test_recurrent_node_that_names_its_activations():
    defaults = {"activations": ["Sigmoid", "Tanh", "Tanh"], "input_forget": 0}
    check_node("LSTM", 14, noise(3, 2, 2), noise(1, 12, 2), noise(1, 12, 3), hidden_size=3, **defaults)


def test_nodes_listed_out_of_order():
    check_graph([helper.make_node("Neg", ["h"], ["y"]), helper.make_node("Relu", ["x"], ["h"])], 13, {"x": noise(4)})


def test_axes_of_one_name_may_differ_in_size():
    feeds, axes = {"a": noise(2, 3), "b": noise(2, 5)}, dict.fromkeys("ab", ("batch", "length"))
    check_graph([helper.make_node("Concat", ["a", "b"], ["y"], axis=1)], 13, feeds, axes=axes)


def check_doubling_loop(trips, start):
    value, kinds = helper.make_tensor_value_info, onnx.TensorProto
    nodes = [helper.make_node("Add", ["s", "s"], ["t"])]
    nodes += [helper.make_node("Identity", [old], [new]) for old, new in (("t", "kept"), ("go", "again"))]
    given = [value("i", kinds.INT64, []), value("go", kinds.BOOL, []), value("s", kinds.FLOAT, [3])]
    made = [value("again", kinds.BOOL, []), value("t", kinds.FLOAT, [3]), value("kept", kinds.FLOAT, [3])]
    loop = helper.make_node("Loop", ["n", "c", "x"], ["last", "y"], body=helper.make_graph(nodes, "body", given, made))
    return check_graph([loop], 13, {"x": noise(3), "n": np.array(trips), "c": np.array(start)}, outputs=("y", "last"))


def test_loop_that_never_runs_collects_nothing():
    assert check_doubling_loop(0, True).shape == (0, 3)


def check_quantized_convolution(weight_scale, weight_zero, **attributes):
    x, weight = (RANDOM.integers(100, 156, shape, np.uint8) for shape in ((1, 2, 5, 5), (2, 2, 3, 3)))
    scale, zero = np.float32(0.25), np.uint8(128)
    check_node(
        "QLinearConv", 13, x, scale, zero, weight, weight_scale, weight_zero, np.float32(1.7), zero, **attributes
    )


def test_quantized_convolution():
    check_quantized_convolution(np.float32(0.125), np.uint8(128))


def check_contrib(op, inputs, n_outputs=1, n_fed=1, tolerance=1e-4, **attributes):
    """One node of ONNX Runtime's own. The first `n_fed` inputs are fed, and None leaves one out."""
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    outputs = [f"y{i}" for i in range(n_outputs)]
    feeds, constants = (
        {k: np.asarray(v) for k, v in list(zip(names, inputs))[part] if k}
        for part in (slice(n_fed), slice(n_fed, None))
    )
    node = helper.make_node(op, names, outputs, domain="com.microsoft", **attributes)
    check_graph([node], 21, feeds, constants, outputs, tolerance=tolerance)


def codes(*shape, dtype=np.uint8):
    """Seven bits, since ONNX Runtime's sums of products saturate on some processors."""
    return RANDOM.integers(0, 128, shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32)


SCALE, ZERO = np.float32(0.0371), np.uint8(61)


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("LSTM", {"direction": "bidirectional", "clip": 0.7, "input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
        ("GRU", {"direction": "reverse", "linear_before_reset": 1}),
        ("GRU", {"direction": "bidirectional", "clip": 0.5}),
        ("RNN", {"activations": ["Relu"]}),
    ],
)
def test_recurrent_attributes(op, attributes):
    ways, width = 1 + (attributes.get("direction") == "bidirectional"), 3 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    constants = {"w": noise(ways, width, 2), "r": noise(ways, width, 3), "b": noise(ways, 2 * width), "n": i32(4, 2)}
    node = helper.make_node(op, ["x", *constants, "h"], ["y", "last"], hidden_size=3, **attributes)
    check_graph([node], 14, {"x": noise(4, 2, 2), "h": noise(ways, 2, 3)}, constants, ("y", "last"))


@pytest.mark.parametrize(
    "transformation", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"]
)
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_resize(transformation, rounding):
    rule = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    check_node("Resize", 12, noise(1, 1, 5, 8), f32(), f32(1, 1, 2, 0.5), **rule)
    check_node("Resize", 12, noise(1, 1, 3, 6), f32(), f32(), i64(1, 1, 9, 12), **rule)


@pytest.mark.parametrize("mode, ratio", [("avg", 0), ("avg", 2), ("max", 0)])
def test_roi_align_of_regions_that_overhang(mode, ratio):
    regions = f32([-4, -3, 9, 7], [2, 1, 30, 12], [3, 3, 3.2, 3.1])
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    check_node("RoiAlign", 16, noise(2, 2, 6, 7), regions, i64(1, 0, 1), mode=mode, sampling_ratio=ratio, **sizes)


def test_quantized_convolution_with_a_scale_for_each_channel():
    check_quantized_convolution(f32(0.125, 0.03), np.uint8([128, 128]), pads=[1, 1, 1, 1], strides=[2, 1])


def test_fused_products_and_activations():
    check_contrib("FusedMatMul", [noise(3, 2, 4), noise(2, 5, 4)], alpha=0.5, transBatchA=1, transB=1)
    check_contrib("FusedGemm", [noise(3, 4), noise(4, 2), noise(2)], activation="LeakyRelu", activation_alpha=0.2)
    check_contrib(
        "FusedConv",
        [noise(1, 2, 4, 4), noise(3, 2, 3, 3), noise(3), noise(1, 3, 2, 2)],
        activation="Clip",
        activation_params=[-1.0, 2.0],
    )
    for op in ("BiasGelu", "FastGelu"):
        check_contrib(op, [noise(2, 3), noise(3)])
    check_contrib("QuickGelu", [noise(2, 3)])
    check_contrib("SkipSimplifiedLayerNormalization", [noise(1, 3, 4), noise(1, 3, 4), noise(4), noise(4)])
    tables = [noise(9, 4), noise(5, 4), noise(2, 4), noise(4), noise(4)]
    check_contrib("EmbedLayerNormalization", [i32([1, 8, 2]), i32([0, 1, 1]), *tables, i32([1, 1, 0])], 2)


@pytest.mark.parametrize("mask", [None, i32(5, 3), i32(5, 4, 0, 1), i32([1, 1, 1, 1, 1], [0, 1, 1, 1, 0])])
def test_fused_attention(mask):
    check_contrib(
        "Attention",
        [noise(2, 3, 8), noise(8, 24), noise(24), mask, noise(2, 2, 2, 2, 4)],
        2,
        num_heads=2,
        unidirectional=1,
    )
    if mask is None or len(mask) == 2:
        parts, past = [noise(2, 3, 8) for _ in "qkv"], [noise(2, 2, 2, 4) for _ in "kv"]
        check_contrib("MultiHeadAttention", [*parts, noise(24), mask, noise(1, 2, 3, 5), *past], 3, num_heads=2)


@pytest.mark.parametrize("n_past, length", [(0, 4), (3, 1), (3, 2)])
@pytest.mark.parametrize(
    "attributes", [{}, {"local_window_size": 2, "softcap": 3.0}, {"do_rotary": 1}, {"smooth_softmax": 1}]
)
def test_group_query_attention(n_past, length, attributes):
    parts, past = [noise(1, length, 16 * n) for n in (4, 2, 2)], [noise(1, 2, n_past, 16) for _ in "kv"]
    angles = [noise(8, 8) for _ in "cs"] if "do_rotary" in attributes else []
    inputs = [*parts, *past, i32(n_past + length - 1), np.int32(n_past + length), *angles]
    check_contrib("GroupQueryAttention", inputs, 3, 6, num_heads=4, kv_num_heads=2, **attributes)


def test_rotary_embedding():
    check_contrib("RotaryEmbedding", [noise(2, 3, 8), i64(2), noise(6, 2), noise(6, 2)], interleaved=1)
    check_contrib(
        "RotaryEmbedding",
        [noise(1, 2, 3, 8), i64([4, 0, 1]), noise(6, 2), noise(6, 2)],
        rotary_embedding_dim=4,
        num_heads=2,
    )


def test_the_qlinear_family():
    def operand(*shape):
        return [codes(*shape), SCALE, ZERO]

    result = [np.float32(0.0533), np.uint8(100)]
    for op in ("QLinearAdd", "QLinearMul"):
        check_contrib(op, [*operand(2, 3), *operand(3), *result])
    for op in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"):
        check_contrib(op, [*operand(1, 2, 3, 3), *result])
    check_contrib("QLinearAveragePool", [*operand(1, 4, 4, 2), *result], kernel_shape=[2, 2], channels_last=1)
    check_contrib("QLinearSoftmax", [*operand(2, 5), np.float32(1 / 256), np.uint8(0)], axis=-1, opset=13)
    check_contrib("QLinearConcat", [*result, *operand(2, 3), *operand(1, 3)], axis=0)
    check_contrib("QLinearWhere", [noise(4) > 0, *operand(4), *operand(4), *result])
    check_contrib("QGemm", [*operand(2, 4), *operand(3, 4), i32(5, -70, 900), *result], transB=1)


def test_dynamic_quantization():
    weight = [codes(8, 3, dtype=np.int8), f32(0.01, 0.02, 0.03), np.int8([0, 1, 2])]
    check_contrib("DynamicQuantizeMatMul", [noise(2, 4, 8), *weight, noise(3)])
    check_contrib("MatMulIntegerToFloat", [codes(4, 8), weight[0], SCALE, weight[1], ZERO, weight[2]])
    weights, scales = [codes(1, 4, 12), codes(1, 3, 12)], [f32(0.01), np.uint8([64])] * 2
    check_contrib(
        "DynamicQuantizeLSTM", [noise(3, 1, 4), *weights, noise(1, 24), *[None] * 4, *scales], 3, hidden_size=3
    )


@pytest.mark.parametrize(
    "bits, k, zeros", [(4, 64, None), (4, 80, "packed"), (8, 64, "packed"), (4, 64, "float"), (2, 64, None)]
)
def test_weights_in_blocks_of_a_few_bits(bits, k, zeros):
    blocks = -(-k // 32)
    zero = {"packed": codes(5, -(-blocks * bits // 8)), "float": noise(5, blocks) + 8}.get(zeros)
    inputs = [noise(3, k), codes(5, blocks, 4 * bits) * 2 + 1, noise(5 * blocks) / 16, zero]
    check_contrib("MatMulNBits", inputs, K=k, N=5, bits=bits, block_size=32)


def test_other_4_bit_weights():
    for kind in (0, 1):
        check_contrib(
            "MatMulBnb4", [noise(2, 32), codes(48) * 2 + 1, noise(6)], K=32, N=3, block_size=16, quant_type=kind
        )
    check_contrib("GatherBlockQuantized", [codes(5, 16), i64([4, -1, 0]), noise(5, 2)], block_size=16)


def test_random_operators_have_their_distribution_and_a_seed_repeats_them():
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[4000] x) => (float[] a, float[] b) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 5.0>(x)
        b = RandomUniform<low = -1.0, high = 3.0, shape = [4000]>() }"""
    first, second = (OnnxRunner(onnx.parser.parse_model(text)) for _ in range(2))
    with Context(JIT=1):
        runs = [[y.numpy() for y in runner({"x": np.zeros(4000, "f")}).values()] for runner in [first] * 4 + [second]]
    (a, b), again = runs[0], runs[-1]
    assert_allclose([a.mean(), a.std(), b.min(), b.max()], [3, 2, -1, 3], atol=0.1)
    assert_array_equal(again[0], a)
    assert len({y[0] for run in runs for y in run}) == 9


@pytest.mark.parametrize(
    "length, stride, dilation, pads",
    [(1, 1, 1, [1, 1]), (2, 2, 1, [1, 1]), (3, 1, 4, [4, 4]), (1, 3, 2, [4, 2]), (2, 1, 1, [0, 1])],
)
def test_convolution_of_an_input_shorter_than_its_kernel(length, stride, dilation, pads):
    check_node("Conv", 13, noise(1, 2, length), noise(3, 2, 3), strides=[stride], dilations=[dilation], pads=pads)


def test_max_roi_pool():
    regions = f32([1, -4, -3, 9, 7], [0, 3, 1, 30, 12], [1, 40, 3, 50, 3])
    check_node("MaxRoiPool", 13, noise(2, 2, 6, 7), regions, pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("length", [0, 5])
def test_a_backward_slice_with_no_end(end, length):
    assert len(check_node("Slice", 13, noise(length, 2), i64(-1), i64(end), i64(0), i64(-1))) == length


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_linear_resize_of_integers_cuts_off_fractions(dtype):
    check_node("Resize", 13, RANDOM.integers(-99, 99, (1, 1, 5, 5)).astype(dtype), None, f32(1, 1, 2, 2), mode="linear")


def test_resize_that_changes_no_size_changes_nothing():
    check_node("Resize", 13, noise(1, 1, 4, 4), None, f32(1, 1, 1.1, 1.1), mode="linear")


def test_half_pools_means_and_scaled_products_do_not_overflow_inside():
    x = np.full((1, 1, 2, 2), 300, np.float16)
    check_node("GlobalLpPool", 13, x)
    check_node("LpPool", 18, x, kernel_shape=[2, 2])
    check_node("Mean", 13, x * 200, x * 200)
    check_node("Gemm", 13, x[0, 0], x[0, 0], alpha=0.125, tolerance=1e-3)
    check_node("FusedMatMul", 13, x, x, alpha=0.125, domain="com.microsoft", tolerance=1e-3)


@pytest.mark.parametrize("op, gates", [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_empty_sequence_ends_in_zeros(op, gates):
    stored = {"w": noise(1, 2 * gates, 2), "r": noise(1, 2 * gates, 2), "n": np.int32([0, 2]), "h": noise(1, 2, 2)}
    node = helper.make_node(op, ["x", "w", "r", "", "n", "h"], ["y", "last"], hidden_size=2)
    check_graph([node], 14, {"x": noise(3, 2, 2)}, stored, ("y", "last"))


def test_a_reduction_may_name_an_axis_twice():
    check_node("ReduceSum", 11, noise(2, 3), axes=[1, -1])


def test_bounds_of_one_element_leave_a_clipped_scalar_a_scalar():
    check_node("Clip", 13, np.array(2, np.float32), f32(0), f32(1))


def test_prelu_of_integers_gives_integers():
    check_node("PRelu", 16, i64(2**53 + 1, -3), i64(2, 2))


def test_compress_flattens_its_condition():
    check_node("Compress", 11, noise(2, 3), noise(2, 3) > 0)


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (3, 5), (3, 2), (1, 4)])
def test_causal_attention_to_another_number_of_keys(queries, keys):
    operands = noise(1, queries, 4), noise(1, keys, 4), noise(1, keys, 4)
    check_node("MultiHeadAttention", 17, *operands, num_heads=2, unidirectional=1, domain="com.microsoft")


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["MaxPool", "LpPool"])
def test_same_padding_of_a_dilated_pool(op, auto_pad):
    check_node(op, 19, noise(1, 2, 8, 7), kernel_shape=[3, 2], dilations=[2, 2], strides=[1, 2], auto_pad=auto_pad)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["Conv", "AveragePool"])
def test_same_padding_with_a_stride_above_the_kernel(op, auto_pad):
    for kernel in (1, 2):
        for stride in range(3, 8):
            weights = [noise(2, 1, kernel, kernel)] if op == "Conv" else []
            window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "auto_pad": auto_pad}
            check_node(op, 19, noise(1, 1, 2 * stride, 3 * stride - 1), *weights, **window)


def test_the_mean_of_nothing_is_zero():
    assert_array_equal(check_node("ReduceMean", 13, noise(0, 3), axes=[0]), [[0, 0, 0]])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_the_position_of_an_extreme_passes_over_nan(op, last):
    nan, inf = np.nan, np.inf
    x = f32([1, nan, 3, 3], [nan, 1, 3, 0], [1, 3, 0, nan], [-inf, nan, -inf, nan], [inf, nan, inf, nan])
    check_node(op, 13, x, axis=1, select_last_index=last, keepdims=last)


@pytest.mark.parametrize("opset", [10, 11, 13])
def test_clip_of_infinity(opset):
    x = f32(np.inf, -np.inf, 1)
    check_node("Clip", opset, x)
    check_node("Clip", opset, x, min=0.0) if opset < 11 else check_node("Clip", opset, x, np.float32(0))


def test_log_sum_exp_of_integers():
    check_node(
        "ReduceLogSumExp", 13, i64([1, 1, 1], [5, 4, 4], [-3, -3, -3], [-3, -4, -9], [2**30 + 1, 0, 0]), axes=[1]
    )


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float32])
def test_range_without_a_delta(dtype):
    check_node("Range", 13, np.array(2, dtype), np.array(6, dtype), domain="com.microsoft")


def test_compress_with_a_condition_longer_than_the_axis():
    check_node("Compress", 11, noise(3, 2), np.array([1, 0, 1, 1], bool), axis=0)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize("opset", [18, 19])
def test_a_pool_with_a_kernel_larger_than_its_input(op, ceil_mode, opset):
    check_node(op, opset, noise(1, 2, 2, 6), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=ceil_mode)
