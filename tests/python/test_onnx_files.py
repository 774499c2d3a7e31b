"""ONNX files: those that are refused, external data, training and saving."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Tensor
from tinsmith.nn.onnx import OnnxRunner
from tinsmith.nn.optim import SGD
from tinsmith.nn.state import get_parameters, load_state_dict

onnx = pytest.importorskip("onnx")
from onnx import helper, numpy_helper  # noqa: E402

FUNCTION = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'


def model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17, "own" : 1]> {text}')


def field(number, payload):
    """A field of a protobuf message that holds bytes, or another message."""
    length, prefix = len(payload), b""
    while length > 127:
        length, prefix = length >> 7, prefix + bytes([length & 127 | 128])
    return bytes([number << 3 | 2]) + prefix + bytes([length]) + payload


def scaling(**weight):
    """y = x * w, where w has these fields."""
    made = model("g (float[] x) => (float[] y) { y = Mul(x, w) }")
    made.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, **weight)
    return made


def nested_graphs(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    return field(7, graph)


def doubling_functions(depth):
    bodies = [f"{FUNCTION} f{i} (a) => (b) {{ c = own.f{i + 1}(a)  b = own.f{i + 1}(c) }}" for i in range(depth)]
    last = f"{FUNCTION} f{depth} (a) => (b) {{ b = Neg(a) }}"
    return model("g (float x) => (float y) { y = own.f0(x) }" + "".join(bodies) + last)


REFUSED = {
    "cycle through": lambda: model("g (float x) => (float y) { a = Add(x, y)  y = Neg(a) }"),
    "given twice": lambda: model("g (float x) => (float y) { y = Neg(x)  y = Abs(x) }"),
    "calls itself": lambda: model(
        f"g (float x) => (float y) {{ y = own.f(x) }} {FUNCTION} f (a) => (b) {{ b = own.f(a) }}"
    ),
    "nested over 32 deep": lambda: nested_graphs(5000),
    "too large": lambda: doubling_functions(30),
    "take over 256 MB": lambda: field(7, field(1, field(4, b"Neg")) * 3_000_000),
    "where its shape takes 4398046511104": lambda: scaling(dims=[1 << 40], float_data=[1]),
    "impossible shape": lambda: scaling(dims=[1 << 40, 1 << 40]),
    "runs past the end": lambda: b"\x3a\xff\xff\xff\xff\xff\x7f",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_hostile_file_is_refused_with_its_cause(cause):
    with pytest.raises(ValueError, match=cause):
        OnnxRunner(REFUSED[cause]())


def test_a_file_that_is_cut_anywhere_in_its_graph_is_refused():
    whole = scaling(dims=[2], float_data=[1, 2])
    del whole.opset_import[:]
    data = whole.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ValueError, match="ONNX"):
            OnnxRunner(data[:length])


def external(folder, location, count=2, **more):
    entries = [{"key": key, "value": str(value)} for key, value in {"location": location, **more}.items()]
    folder.mkdir(exist_ok=True)
    made = scaling(dims=[count], data_location=onnx.TensorProto.EXTERNAL, external_data=entries)
    (folder / "model.onnx").write_bytes(made.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_from_the_models_folder(tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    np.float32([1, 2, 3]).tofile(tmp_path / "parts/w.bin")
    path = external(tmp_path, "parts/w.bin", offset=4, length=8)
    assert OnnxRunner(path)({"x": 10.0})["y"].tolist() == [20, 30]
    monkeypatch.chdir(tmp_path)
    assert OnnxRunner("model.onnx")({"x": 1.0})["y"].tolist() == [2, 3]
    with pytest.raises(ValueError, match="by its path"):
        OnnxRunner(path.read_bytes())
    with pytest.raises(ValueError, match="cut short"):
        OnnxRunner(external(tmp_path, "parts/w.bin", offset=8))


def test_external_data_stays_inside_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    np.float32([1, 2]).tofile(tmp_path / "model.bin")
    (folder / "link").symlink_to(tmp_path / "model.bin")
    (folder / "up").symlink_to(tmp_path)
    for location in ("../model.bin", tmp_path / "model.bin", "link", "up/model.bin", "../absent"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            OnnxRunner(external(folder, location))
    os.mkfifo(folder / "pipe")
    with pytest.raises(ValueError, match="pipe"):
        OnnxRunner(external(folder, "pipe"))


def test_links_into_one_folder_load_as_in_hugging_faces_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(external(blobs, "model.onnx_data"))
    np.float32([1, 2]).tofile(blobs / "0123")
    (snapshot / "model.onnx_data").symlink_to(blobs / "0123")
    assert OnnxRunner(snapshot / "model.onnx")({"x": 3.0})["y"].tolist() == [3, 6]


NETWORK = """g (float[1, 2, 1] x) => (float[] y)
    <float[2] gain = {1, 2}, float[2] shift = {0, 1}, float[2] mean = {0, 0}, float[2] variance = {1, 1},
     float[1] ones = {1}, float[1] factor = {2}, float half = {0.5}> {
    normal = BatchNormalization<epsilon = 0.0>(x, gain, shift, mean, variance)
    scales = Concat<axis = 0>(ones, ones, factor)
    wide = Resize(normal, "", scales)
    y = Mul(wide, half)
}"""


def test_training_changes_the_weights_alone_and_saving_keeps_all_else(tmp_path):
    original = model(NETWORK)
    helper.set_model_props(original, {"author": "a tinsmith"})
    runner, feeds = OnnxRunner(original), {"x": np.float32([[[1], [2]]])}
    for _ in range(4):
        assert runner.run(feeds)["y"].tolist() == [[[0.5, 0.5], [2.5, 2.5]]]
    assert list(runner.weights) == ["gain", "shift"] and runner.metadata("author") == "a tinsmith"

    optimizer = SGD(list(runner.weights.values()), lr=1)
    with Tensor.train():
        runner(feeds)["y"].sum().backward()
        optimizer.step()
    assert runner.run(feeds)["y"].tolist() == [[[-0.5, -0.5], [0, 0]]]

    runner.save(tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    before, after = (
        {t.name: numpy_helper.to_array(t).tolist() for t in m.graph.initializer} for m in (original, saved)
    )
    assert after == before | {"gain": [0, 0], "shift": [-1, 0]}
    del original.graph.initializer[:], saved.graph.initializer[:]
    assert saved == original and os.listdir(tmp_path) == ["tuned.onnx"]


def test_weights_in_the_constant_nodes_of_branches_are_saved(tmp_path):
    branch = "() => (float[] out) {{ w = Constant<value = float[2] {{{}, 2}}>()  out = Mul(x, w) }}".format
    text = (
        f"g (float x, bool c) => (float[] y) {{ y = If(c) <then_branch = a {branch(1)}, else_branch = b {branch(3)}> }}"
    )
    runner = OnnxRunner(model(text))
    assert list(runner.weights) == ["w", "w#1"]
    runner.weights["w#1"].assign(Tensor([5.0, 6.0]))
    runner.save(tmp_path / "saved.onnx")
    saved = OnnxRunner(tmp_path / "saved.onnx")
    assert [saved({"x": 1.0, "c": c})["y"].tolist() for c in (True, False)] == [[1, 2], [5, 6]]


def test_a_gradient_reaches_an_input_however_often_the_model_has_run():
    runner = OnnxRunner(scaling(dims=[2], float_data=[3, 4]))
    for _ in range(4):
        x = Tensor([1.0, 1.0]).realize()
        assert_allclose(runner({"x": x})["y"].sum().gradient(x)[0].numpy(), [3, 4])


def test_an_input_may_replace_its_default_and_an_output_is_not_the_weight_itself():
    made = model("g (float[100] w) => (float[] y) { y = Identity(w) }")
    made.graph.initializer.append(numpy_helper.from_array(np.ones(100, "f"), "w"))
    runner = OnnxRunner(made)
    assert not runner.graph_inputs
    for _ in range(4):
        assert_array_equal(runner({"w": np.full(100, 2, "f")})["y"].numpy(), 2)
        y = runner({})["y"]
        assert_array_equal(y.numpy(), 1)
        y.assign(y + 5).realize()


@pytest.mark.parametrize(
    "given", [np.array([2**32 + 5]), [2**32 + 5], Tensor([2**32 + 5]), np.array([2**31], np.uint32)]
)
def test_an_integer_input_that_does_not_fit_is_refused(given):
    runner = OnnxRunner(model("g (int32[1] x) => (int32[1] y) { y = Identity(x) }").SerializeToString())
    for _ in range(3):
        assert runner({"x": np.array([-7])})["y"].tolist() == [-7]
    with pytest.raises(ValueError, match="does not fit in int32"):
        runner({"x": given})["y"].tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda runner, w: load_state_dict({"net": runner}, {"net.weights.w": w}),
        lambda runner, w: get_parameters(runner)[0].assign(w),
        lambda runner, w: runner.weights.__setitem__("w", w),
        lambda runner, w: runner.weights.update(w=w),
        lambda runner, w: setattr(runner, "weights", {"w": w}),
    ],
)
def test_every_way_to_set_a_weight_reaches_the_model(change):
    text = "g (float[2] x) => (float[2] y) <float[2] w = {1, 1}> { y = Mul(x, w) }"
    runner, inputs = OnnxRunner(model(text).SerializeToString()), {"x": [1.0, 2.0]}
    for _ in range(3):
        runner(inputs)
    change(runner, Tensor([3.0, 4.0]))
    assert runner(inputs)["y"].tolist() == runner.run(inputs)["y"].tolist() == [3, 8]


@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_with_the_weights_as_constants_of_the_graph_loads(strict):
    ones = ", ".join(["1"] * 2000)
    stored = f"<float[2000] w = {{{ones}}}, float[2] b = {{1, 2}}>"
    text = f"g (float[2] x) => (float[2] y) {stored} {{ s = ReduceSum(w) t = Mul(x, b) y = Add(t, s) }}"
    both = {"net": OnnxRunner(model(text).SerializeToString()), "head": Tensor([0.0])}
    with pytest.raises(KeyError, match=r"net\.weights\.w"):
        load_state_dict(both, {"head": Tensor([5.0])})
    checkpoint = {"net.graph.constants.w": Tensor.full((2000,), 2.0), "head": Tensor([5.0])}
    load_state_dict(both, checkpoint, strict=strict, consume=True)
    assert both["net"].run({"x": [1.0, 1.0]})["y"].tolist() == [4001, 4002]
    assert both["head"].item() == 5 and not checkpoint


def test_an_unknown_name_raises_only_where_a_default_would_be_used():
    text = "g (float[2] x, float[2] scale) => (float[2] y) <float[2] scale = {1, 1}> { y = Mul(x, scale) }"
    runner, x = OnnxRunner(model(text).SerializeToString()), [1.0, 2.0]
    with pytest.raises(ValueError, match="no input scael"):
        runner({"x": x, "scael": x})
    assert runner({"x": x, "scale": x, "other": x})["y"].tolist() == [1, 4]
    assert runner({"x": x})["y"].tolist() == x
