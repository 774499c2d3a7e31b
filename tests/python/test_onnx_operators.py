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
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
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
