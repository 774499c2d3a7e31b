"""The ONNX runner, against the node tests of the onnx package and on small generated models."""

import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Context, Tensor, TinyJit, Variable

onnx = pytest.importorskip("onnx")
from onnx.reference import ReferenceEvaluator  # noqa: E402

from tinsmith.nn.onnx import OnnxRunner  # noqa: E402

DRAWS = re.compile("test_bernoulli|test_training_dropout(?!_zero)")


def numeric_node_tests():
    from onnx.backend.test.case.node import collect_testcases

    def is_numeric(value):
        return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type != onnx.TensorProto.STRING

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [case for case in cases if all(map(is_numeric, [*case.model.graph.input, *case.model.graph.output]))]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def run_node_test(case):
    runner = OnnxRunner(case.model)
    for inputs, outputs in case.data_sets:
        feeds = {spec.name: as_array(value) for spec, value in zip(case.model.graph.input, inputs)}
        if "small_log_probability_float16" in case.name and "expanded" in case.name:
            # These graphs round a sum to float16, which loses the very digits that the stored outputs have.
            outputs = ReferenceEvaluator(case.model).run(None, feeds)
        with Context(JIT=0):  # which spares compiling each test
            results = runner.run(feeds)
        for result, expected in zip(results.values(), map(as_array, outputs), strict=True):
            got = result.numpy()
            assert got.shape == expected.shape and result.dtype.itemsize == expected.itemsize
            if DRAWS.match(case.name):  # the stored outputs are draws of NumPy's
                continue
            if not result.is_floating_point():
                assert_array_equal(got, expected, strict=True)
                continue
            # The expected values of narrow floats were rounded at every step, and ours are rounded less often.
            rtol = max(case.rtol, {"float16": 2**-8, "bfloat16": 2**-5}.get(expected.dtype.name, 0))
            assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=max(case.atol, 1e-6))


def test_node_tests_pass_but_for_those_that_are_listed_as_refused():
    """The tests, and so the list, are those of the release of ONNX that tools/requirements-test.txt names."""
    refused, wrong = set(), []
    for case in numeric_node_tests():
        try:
            run_node_test(case)
        except NotImplementedError:
            refused.add(case.name)
        except AssertionError as error:
            wrong.append(f"{case.name}: {error}")
    assert not wrong, "\n".join(wrong)
    assert refused == set(Path(__file__).with_name("onnx_refusals.txt").read_text().split())


def model(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "other" : 1]> {text}')


# Splits heads, attends and merges them, with the shape arithmetic that exporters write.
ATTENTION = model("""
    attention (float[1, length, 4] x) => (float[1, length, 4] y) <int64[2] heads = {2, 2}> {
        shape = Shape(x)
        one = Constant<value = int64 {1}>()
        first = Constant<value = int64[1] {0}>()
        length = Gather(shape, one)
        rows = Unsqueeze(length, first)
        batch = Constant<value = int64[1] {1}>()
        split = Concat<axis = 0>(batch, rows, heads)
        parts = Reshape(x, split)
        query = Transpose<perm = [0, 2, 1, 3]>(parts)
        key = Transpose<perm = [0, 2, 3, 1]>(parts)
        scores = MatMul(query, key)
        weights = Softmax(scores)
        mixed = MatMul(weights, query)
        merged = Transpose<perm = [0, 2, 1, 3]>(mixed)
        y = Reshape(merged, shape)
    }""")


def test_one_captured_plan_serves_every_size_of_a_dynamic_axis(tmp_path):
    onnx.save(ATTENTION, tmp_path / "attention.onnx")
    runner = OnnxRunner(tmp_path / "attention.onnx")
    data = np.random.default_rng(0).normal(size=(1, 9, 4)).astype(np.float32)
    stored, replayed = Tensor(data), TinyJit(lambda x: runner({"x": x})["y"].sum(1))
    for length in (2, 9, 5, 3, 7):
        (expected,) = ReferenceEvaluator(ATTENTION).run(None, {"x": data[:, :length]})
        assert_allclose(runner({"x": data[:, :length]})["y"].numpy(), expected, atol=1e-5)
        symbolic = stored[:, : Variable("length", 1, 9).bind(length)]
        assert_allclose(replayed(symbolic).numpy(), expected.sum(1), atol=1e-5)


def test_unsupported_operators_are_all_named_at_load():
    with pytest.raises(NotImplementedError, match="Relu with slope, StringSplit, other.Magic"):
        OnnxRunner(
            model("g (float[2, 2] x) => (float y) { a = other.Magic(x)  b = Relu<slope = 1>(a)  y = StringSplit(b) }")
        )


@pytest.mark.parametrize("damaged", [b"", ATTENTION.SerializeToString()[:90], b"version https://git-lfs.github.com"])
def test_a_damaged_file_is_refused(damaged):
    with pytest.raises(ValueError, match="ONNX"):
        OnnxRunner(damaged)


@pytest.mark.parametrize("inputs", [{}, {"x": np.zeros((1, 3, 5), "f")}, {"x": np.zeros((3, 4), "f")}])
def test_inputs_that_do_not_fit_are_refused(inputs):
    with pytest.raises(ValueError, match="input"):
        OnnxRunner(ATTENTION)(inputs)


CONSTANTS = """<int64[1] zero = {0}, int64[1] two = {2}, int64[1] three = {3}, int64[1] last = {-1},
    int64[1] back = {-3}, int64[1] far = {9223372036854775807}, int64[1] before = {-9223372036854775807},
    int64[2] pairs = {-1, 2}, int64[2] sides = {6, 8}, int64[8] widths = {1, 1, 2, 0, 0, 0, 0, 0},
    float[4] scales = {1, 1, 2, 2}>"""
SHAPE_ARITHMETIC = {
    "pad": "a = Reshape(widths, pairs)  b = Slice(a, last, before, zero, last)  c = Transpose(b)  d = Reshape(c, last)"
    "  y = Pad(x, d)",
    "product": "a = Shape(x)  b = ReduceProd(a)  y = Reshape(x, b)",
    "split": "a = Shape(x)  b, c, d, e = Split(a)  f = Concat<axis = 0>(b, e, last)  y = Reshape(x, f)",
    "remainder": "a = Shape<start = 3>(x)  b = Mod(a, three)  c = Max(b, zero)  y = Slice(x, c, far, last)",
    "first": "y = Slice(x, zero, three, zero)",
    "final": "y = Slice(x, back, far, zero)",
    "scaled": 'y = Resize(x, "", scales)',
    "sized": 'a = Shape<end = 2>(x)  b = Concat<axis = 0>(a, sides)  y = Resize<mode = "linear">(x, "", "", b)',
}


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_what_exporters_write_is_captured_with_a_symbolic_batch(name):
    graph = model(f"g (float[batch, 2, 4, 4] x) => (float[] y) {CONSTANTS} {{ {SHAPE_ARITHMETIC[name]} }}")
    data = np.random.default_rng(0).normal(size=(5, 2, 4, 4)).astype(np.float32)
    runner, stored = OnnxRunner(graph), Tensor(data)
    replayed = TinyJit(lambda x: runner({"x": x})["y"])
    for batch in (4, 2, 5, 1):
        (expected,) = ReferenceEvaluator(graph).run(None, {"x": data[:batch]})
        y = replayed(stored[: Variable("batch", 1, 5).bind(batch)])
        assert tuple(getattr(size, "val", size) for size in y.shape) == expected.shape
        assert_allclose(y.shrink([(0, size) for size in expected.shape]).numpy(), expected, atol=1e-6)
    assert replayed.replays == 2


def test_axes_with_a_placeholder_for_a_name_may_differ():
    graph = model("g (float[a, b] x) => (float[] y) { y = Neg(x) }")
    for dim in graph.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    assert OnnxRunner(graph)({"x": [[1.0, 2.0]]})["y"].tolist() == [[-1, -2]]


def test_an_input_that_nothing_gives_is_named():
    with pytest.raises(ValueError, match="Add: no node gives the input lost"):
        OnnxRunner(model("g (float x) => (float y) { y = Add(x, lost) }"))({"x": 1.0})


def test_the_example_embeds_sentences_as_onnx_runtime_does(built):
    onnxruntime, hub, tokenizers = map(pytest.importorskip, ("onnxruntime", "huggingface_hub", "tokenizers"))
    try:
        paths = [hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")]
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    sentences = ["A cat naps.", "The kitten sleeps all day.", "Interest rates rose."]
    printed = subprocess.check_output([built("embed_sentences"), *paths, *sentences], text=True)

    session, tokenizer = onnxruntime.InferenceSession(paths[0]), tokenizers.Tokenizer.from_file(paths[1])
    padded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([each.ids for each in padded]), np.array([each.attention_mask for each in padded])
    (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    sums = (states * mask[..., None]).sum(1)
    first, *others = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    assert_allclose([float(line.split()[0]) for line in printed.splitlines()], others @ first, atol=1e-3)


def run_node(op, opset, x, *operands, **attributes):
    """One node. Its later operands are constants, and None leaves one out."""
    helper, names = onnx.helper, ["" if value is None else f"c{i}" for i, value in enumerate(operands)]
    stored = [onnx.numpy_helper.from_array(value, name) for name, value in zip(names, operands) if name]
    ends = [[helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)] for name in "xy"]
    graph = helper.make_graph([helper.make_node(op, ["x", *names], ["y"], **attributes)], "one", *ends, stored)
    return OnnxRunner(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))({"x": x})["y"].numpy()


FLOORED = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@pytest.mark.parametrize("length, size", [(14, 18), (7, 9), (10, 8), (26, 22)])
def test_nearest_resize_to_a_size_takes_the_pixels_of_exact_arithmetic(length, size):
    got = run_node("Resize", 13, np.arange(length, dtype="f"), None, None, np.int64([size]), **FLOORED)
    assert_array_equal(got, np.arange(size) * length // size)


@pytest.mark.parametrize("length, percent", [(640, 90), (640, 65), (10, 70), (10, 80), (10, 120)])
def test_resize_by_a_decimal_scale_has_its_full_size_and_lands_on_pixels(length, percent):
    got = run_node("Resize", 13, np.arange(length, dtype="f"), None, np.float32([percent / 100]), **FLOORED)
    assert len(got) == length * percent // 100
    assert_array_equal(got[:10], (np.arange(len(got)) * 100 // percent)[:10])


def test_opset_10_nearest_resize_rounds_up_when_it_shrinks():
    assert run_node("Resize", 10, np.arange(8, dtype="f"), np.float32([0.75])).tolist() == [0, 2, 3, 4, 6, 7]


def test_a_reduction_whose_result_fits_loses_nothing_inside():
    assert run_node("ReduceL2", 13, np.float16([300, 400])).item() == 500
    assert run_node("ReduceL2", 13, np.int32([300_000, 400_000])).item() == 500_000
    assert run_node("ReduceLogSum", 13, np.float16([6e4, 6e4])).item() == np.float16(np.log(12e4))
    assert run_node("ReduceMean", 13, np.int32([1_700_000_001, 1_700_000_005])).item() == 1_700_000_003


def test_squeeze_of_no_axes_squeezes_all():
    assert run_node("Squeeze", 13, np.ones((1, 2, 1), "f"), np.int64([])).shape == (2,)


def test_each_overload_of_a_function_runs_its_own_body():
    header = '<domain: "other", overload: "%s", opset_import: ["" : 17, "other" : 1]>'
    overloaded = model(f"""
        main (float[1] x) => (float[1] y) {{ y = other.f:outer(x) }}
        {header % "negated"} f (a) => (b) {{ b = Neg(a) }}
        {header % "outer"} f (a) => (b) {{ c = other.f:negated(a)  b = other.f:doubled(c) }}
        {header % "doubled"} f (a) => (b) {{ b = Add(a, a) }}
    """)
    assert OnnxRunner(overloaded)({"x": [3.0]})["y"].item() == -6
