"""`tinsmith inspect`, `run`, `bench`, `compile` and `export`."""

import os
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_export import OK, Built, signature

onnx = pytest.importorskip("onnx")

LINEAR = """(float[batch, 3] x, int64 scale) => (float[batch, 2] y, int64[?] shape)
    <float[3, 2] w = {1, 2, 3, 4, 5, 6}>
    { p = MatMul(x, w)  s = Cast<to = 1>(scale)  y = Mul(p, s)  shape = Shape(x) }"""
WEIGHT, X = np.arange(1, 7).reshape(3, 2), np.arange(12.0).reshape(4, 3)


def save(path, graph, **renamed):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    for port in model.graph.output:
        port.name = renamed.get(port.name, port.name)
    for node in model.graph.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    onnx.helper.set_model_props(model, {"note": "two\nlines\x1b[0m"})
    onnx.save(model, path)


@pytest.fixture
def tinsmith(built, tmp_path):
    def run(*arguments, status=0, **environment):
        environment = os.environ | {"DEV": "CPU"} | environment
        done = subprocess.run(
            [built("tinsmith"), *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return " ".join((done.stderr if status else done.stdout + done.stderr).split())

    save(tmp_path / "linear.onnx", LINEAR)
    np.save(tmp_path / "x.npy", X)
    return run


def test_a_model_is_inspected_run_and_timed_before_and_after_compiling(tinsmith, tmp_path):
    assert "inputs x float32 (batch, 3) scale int64 () outputs y float32 (batch, 2)" in tinsmith(
        "inspect", "linear.onnx"
    )
    assert "x float32 (batch=1:1024, 3)" in tinsmith("compile", "linear.onnx")
    assert "which runs here" in tinsmith("inspect", "linear.tin")
    for model, compiler in ("linear.onnx", "cc"), ("linear.tin", "no-such-compiler"):
        assert r"note two\u000alines\u001b[0m" in tinsmith("inspect", model)
        tinsmith("run", model, "scale=2", "x.npy", "-o", f"{model} outputs/deep", CC=compiler)
        assert_array_equal(np.load(tmp_path / f"{model} outputs/deep/y.npy"), np.float32(2 * X @ WEIGHT), strict=True)
        assert tinsmith("run", model, "x.npy", "1") == "y float32 (4, 2) 13 16 40 52 67 88 ... shape int64 (2) 4 3"
        timed = tinsmith("bench", model, "--axis", "batch=5", "--runs", "7", CC=compiler)
        assert "x (5, 3)" in timed and "ms of 7 runs" in timed


ARRAYS = [
    np.arange(24, dtype="f2").reshape(2, 3, 4),
    np.asfortranarray(np.arange(24, dtype=">i4").reshape(2, 3, 4)),
    np.arange(6, dtype=">f8").reshape(2, 3).T,
    np.array([True, False]),
    np.array(7, "u1"),
    np.zeros((0, 3), "i8"),
]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_arrays_load_as_numpy_saves_them(tinsmith, tmp_path, version):
    save(tmp_path / "same.onnx", "(double[] x) => (double[] y) { y = Identity(x) }")
    for array in ARRAYS:
        with (tmp_path / "given.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version)
        tinsmith("run", "same.onnx", "given.npy", "-o", ".")
        assert_array_equal(np.load(tmp_path / "y.npy"), array.astype("f8"), strict=True)


def test_mistakes_are_explained(tinsmith, tmp_path):
    np.savez(tmp_path / "both.npz", x=X)
    np.save(tmp_path / "words.npy", ["a"])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    for arguments, status, message in [
        ("run linear.onnx x.npy", 1, "the input scale is missing"),
        ("run linear.onnx x.npy 1.5", 1, "must hold int64"),
        ("run linear.onnx x.npy 1 2", 2, "one input too many"),
        ("run linear.onnx z=x.npy", 1, "no input z"),
        ("run linear.onnx x.npy x=x.npy", 2, "given twice"),
        ("run linear.onnx both.npz 1", 1, "save each array with numpy.save"),
        ("run linear.onnx words.npy 1", 1, "no plain numbers"),
        ("run linear.onnx cut.npy 1", 1, "cut off"),
        ("bench linear.onnx --axis rows=2", 2, "names no axis"),
        ("compile linear.onnx --axis rows=2", 1, "no dynamic axis rows; it has batch"),
        ("compile linear.onnx --axis batch=9:2", 1, 'cannot be "9:2"'),
        ("compile linear.onnx --axis x=2", 1, "cannot be fixed at 2"),
        ("compile linear.onnx --cpu z80", 1, "none of avx512"),
        ("compile linear.onnx -o ./linear.onnx", 2, "is the model itself"),
        ("export linear.onnx --axis batch=1,2", 1, "one size or one range"),
    ]:
        assert message in tinsmith(*arguments.split(), status=status), arguments
    assert not (tmp_path / "linear.tin").exists()


def test_the_names_of_outputs_stay_inside_the_folder(tinsmith, tmp_path):
    save(tmp_path / "odd.onnx", LINEAR, y="../up", shape="_./up")
    tinsmith("run", "odd.onnx", "x.npy", "1", "-o", "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["_._up.1.npy", "_._up.npy"]


def test_axes_may_be_sums_empty_or_have_variants(tinsmith, tmp_path):
    graph = """(float[past] old, float[length] new, float[total] mask, int64 scale) => (float[total] y)
        { both = Concat<axis = 0>(old, new)  s = Cast<to = 1>(scale)  masked = Mul(both, mask)  y = Mul(masked, s) }"""
    save(tmp_path / "step.onnx", graph)
    axes = ["past=0:50", "length=1,2:9", "total=past + length", "scale=3"]
    tinsmith("compile", "step.onnx", "--cpu", "portable", *(f"--axis={axis}" for axis in axes))
    for past, length in (0, 5), (5, 1):
        arrays = {"old": np.arange(past), "new": -np.arange(length), "mask": np.arange(past + length) % 2}
        for name, array in arrays.items():
            np.save(tmp_path / name, array)
        tinsmith("run", "step.tin", "old.npy", "new.npy", "mask.npy", "-o", ".")
        assert_array_equal(np.load(tmp_path / "y.npy"), np.append(arrays["old"], arrays["new"]) * arrays["mask"] * 3)


def test_export_keeps_the_names(tinsmith, tmp_path):
    assert "The axis batch is fixed at 1" in tinsmith("export", "linear.onnx")
    tinsmith("export", "linear.onnx", "--folder", "out", "--axis", "batch=1:8", "--cpu", "portable")
    assert signature(tmp_path / "out") == ["batch", "x", "scale", "y", "shape"]
    y, shape = np.zeros((4, 2), np.float32), np.zeros(2, np.int64)
    assert Built(tmp_path / "out")(4, np.float32(X), np.array(2), y, shape) == OK
    assert_allclose(y, 2 * X @ WEIGHT)
    assert shape.tolist() == [4, 3]


def test_sizes_that_the_model_limits_are_found_and_checked(tinsmith, tmp_path):
    graph = """(float[batch, length] x) => (float[batch, length] y)
        <float[1, 6] positions = {0, 1, 2, 3, 4, 5}, int64[1] zero = {0}, int64[1] one = {1}>
        { length = Shape<start = 1>(x)  used = Slice(positions, zero, length, one)  y = Add(x, used) }"""
    save(tmp_path / "limited.onnx", graph)
    tinsmith("compile", "limited.onnx", "--cpu", "portable")
    for shape in (1, 6), (3, 4):
        np.save(tmp_path / "x.npy", np.ones(shape))
        tinsmith("run", "limited.tin", "x.npy", "-o", ".")
        assert_array_equal(np.load(tmp_path / "y.npy"), np.ones(shape) + np.arange(shape[1]))
    np.save(tmp_path / "x.npy", np.ones((1, 7)))
    assert "would not fit together: x (1, 7)" in tinsmith("run", "limited.tin", "x.npy", status=1)
