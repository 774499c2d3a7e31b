"""Exported C, built by the compiler alone in a folder of its own, against the same function run by the library."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tinsmith import Context, Tensor, Variable, cond, function, nn, scan, while_loop
from tinsmith.export import export

OK, BAD_MEMORY, BAD_WEIGHTS, BAD_SIZE, BAD_INDEX, BAD_VALUE = range(6)


def aligned(size):
    block = np.zeros(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size]


class Built:
    def __init__(self, folder, flags=("-O1",)):
        compiler = os.environ.get("CC", "cc").split()
        subprocess.run(
            [*compiler, *flags, "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm"], cwd=folder, check=True
        )
        self.function = ctypes.CDLL(str(folder / "model.so")).model_run
        saved = np.fromfile(folder / "model.weights", np.uint8)
        self.weights = aligned(saved.size)
        self.weights[:] = saved
        header = (folder / "model.h").read_text()
        self.workspace = aligned(int(header.split("model_workspace_bytes ((size_t)")[1].split(")")[0]))

    def __call__(self, *arguments):
        every = (self.weights, self.weights.size, self.workspace, *arguments)
        return self.function(
            *[ctypes.c_int64(x) if isinstance(x, int) else ctypes.c_void_p(x.ctypes.data) for x in every]
        )


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, dtype=np.float32)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with Context(DEV="CPU"):
        yield


@pytest.mark.parametrize(("cpu", "flags"), [(None, ("-O2", "-march=native", "-fopenmp")), ("portable", ("-O1",))])
def test_a_network_with_two_results(tmp_path, cpu, flags):
    conv, linear = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(16, 5)

    def network(x):
        tokens = conv(x).relu().max_pool2d().flatten(2).transpose(1, 2).unsqueeze(1)
        scores = linear(tokens.scaled_dot_product_attention(tokens, tokens).mean((1, 2))).softmax()
        return scores, scores.argmax(1)

    export(network, Tensor.zeros(2, 3, 12, 12), folder=tmp_path, cpu=cpu, threads=2)
    x, scores, best = normal(2, 3, 12, 12), np.zeros((2, 5), np.float32), np.zeros(2, np.int32)
    assert Built(tmp_path, flags)(x, scores, best) == OK
    wanted = network(Tensor(x))
    np.testing.assert_allclose(scores, wanted[0].numpy(), rtol=1e-5)
    np.testing.assert_array_equal(best, wanted[1].numpy())
    assert "malloc" not in (tmp_path / "model.c").read_text()


@pytest.mark.parametrize("cpu", [None, "avx512", "neon"])
def test_weights_are_stored_as_they_are(tmp_path, cpu):
    w, v = Tensor(normal(256, 192) / 16).realize(), Tensor(normal(192, 100)).realize()

    def network(x):
        return (x @ w).relu() @ v.softmax()

    export(network, Tensor.zeros(24, 256), folder=tmp_path, cpu=cpu, threads=3)
    x, y = normal(24, 256), np.zeros((24, 100), np.float32)
    built = Built(tmp_path)
    assert built(x, y) == OK
    np.testing.assert_allclose(y, network(Tensor(x)).numpy(), atol=1e-5)
    assert all(each.numpy().tobytes() in built.weights.tobytes() for each in (w, v))
    assert built.weights.size == 64 + w.nbytes() + v.nbytes()


def test_loops_and_branches(tmp_path):
    w = Tensor(normal(12, 12) / 4)

    def network(xs):
        def step(h, x):
            return cond(x.sum() > 0, lambda: (h @ w + x).tanh(), lambda: h * x), h

        h, ys = scan(step, xs[0], xs, reverse=True)
        return ys + while_loop(lambda y: y.abs().sum() > 0.01, lambda y: y / 2, h)

    export(network, Tensor.zeros(9, 12), folder=tmp_path)
    x, y = normal(9, 12), np.zeros((9, 12), np.float32)
    assert Built(tmp_path)(x, y) == OK
    np.testing.assert_allclose(y, network(Tensor(x)).numpy(), rtol=1e-4, atol=1e-6)


def test_a_size_that_depends_on_values(tmp_path):
    export(lambda x: ((rows := x[x[:, 0] > 0]) * 2, rows.sum()), Tensor(normal(9, 4)), folder=tmp_path)
    model = Built(tmp_path)
    for x in (-normal(9, 4), np.zeros((9, 4), np.float32), np.ones((9, 4), np.float32)):
        rows, total, shape = np.zeros((9, 4), np.float32), np.zeros((), np.float32), np.zeros(2, np.int64)
        assert model(x, rows, total, shape) == OK
        assert shape.tolist() == [(x[:, 0] > 0).sum(), 4]
        np.testing.assert_allclose(rows[: shape[0]], x[x[:, 0] > 0] * 2)
        np.testing.assert_allclose(total, x[x[:, 0] > 0].sum(), rtol=1e-5)


def test_a_precompiled_function_reads_rows_where_they_lie(tmp_path):
    weights, scale = Tensor(normal(3, 64)), function(lambda x, w: x * w, precompile=True)
    export(lambda x: scale(x[1], weights[2]), Tensor.zeros(2, 64), folder=tmp_path)
    x, y = normal(2, 64), np.zeros(64, np.float32)
    assert Built(tmp_path)(x, y) == OK
    np.testing.assert_array_equal(y, x[1] * normal(3, 64)[2])


def test_symbolic_sizes_are_checked_parameters(tmp_path):
    weight = Tensor(normal(6, 4))
    length = Variable("rows */ oops", 1, 9).bind(3)
    export(lambda x: ((x @ weight).tanh(), x.mean(0)), Tensor(normal(9, 6))[:length], folder=tmp_path)
    model, x = Built(tmp_path), normal(9, 6)
    for rows in (1, 4, 9):
        y, mean = np.zeros((9, 4), np.float32), np.zeros(6, np.float32)
        assert model(rows, x, y, mean) == OK
        np.testing.assert_allclose(y[:rows], np.tanh(x[:rows] @ weight.numpy()), atol=1e-5)
        np.testing.assert_allclose(mean, x[:rows].mean(0), atol=1e-6)
    assert model(10, x, y, mean) == model(0, x, y, mean) == BAD_SIZE


def test_bad_data_is_a_status(tmp_path):
    table = Tensor(normal(5, 3))
    export(lambda ids, n: (table[ids], n.sum()), Tensor([0, 0]), Tensor([0, 0]), folder=tmp_path)
    model, rows, total = Built(tmp_path), np.zeros((2, 3), np.float32), np.zeros((), np.int32)
    assert model(np.int32([1, 5]), np.int32([1, 2]), rows, total) == BAD_INDEX
    assert model(np.int32([1, 4]), np.int32([1, 2**31 - 1]), rows, total) == BAD_VALUE
    assert model(np.int32([1, -1]), np.int32([1, 2]), rows, total) == OK
    np.testing.assert_array_equal(rows, normal(5, 3)[[1, -1]])


def test_a_training_step_goes_on_from_the_saved_state(tmp_path):
    layer = nn.Linear(7, 3)
    optimizer = nn.optim.Adam([layer.weight, layer.bias], lr=0.05)

    @Context(TRAINING=1)
    def step(x):
        optimizer.zero_grad()
        loss = layer(x).dropout(0.2).square().mean().backward()
        optimizer.step()
        return loss

    x, loss = normal(8, 7), np.zeros((), np.float32)
    before = layer.weight.tolist()
    export(step, Tensor(x), folder=tmp_path)
    assert layer.weight.tolist() == before and not optimizer.m[0].numpy().any()
    model = Built(tmp_path)
    for _ in range(4):
        assert model(x, loss) == OK
        np.testing.assert_allclose(loss, step(Tensor(x)).item(), rtol=1e-4)


def test_other_weights_are_refused(tmp_path):
    weight, x, y = Tensor(normal(4)), normal(4), np.zeros(4, np.float32)
    export(lambda x: x + weight, Tensor(x), folder=tmp_path / "other")
    export(lambda x: x * weight, Tensor(x), folder=tmp_path)
    model = Built(tmp_path)
    assert model(x, y) == OK
    model.weights[:] = np.fromfile(tmp_path / "other" / "model.weights", np.uint8)
    assert model(x, y) == BAD_WEIGHTS
    model.weights = model.weights[1:]
    assert model(x, y) == BAD_MEMORY


@pytest.mark.parametrize("options", [{"name": "my model"}, {"name": "../up"}, {"cpu": "z80"}, {"threads": -1}])
def test_bad_options_write_nothing(tmp_path, options):
    with pytest.raises(ValueError, match="export"):
        export(lambda x: x + 1, Tensor.zeros(3), folder=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_an_onnx_file_in_one_command(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[batch, 3] x) => (float[batch, 3] y) { y = Softmax(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "a model.onnx")
    command = [sys.executable, "-m", "tinsmith.export", tmp_path / "a model.onnx", "--folder", tmp_path / "out"]
    refused = subprocess.run([*command, "--axis", "rows=2"], capture_output=True, text=True)
    assert refused.returncode == 1 and "no dynamic axis rows" in refused.stderr

    subprocess.run([*command, "--axis", "batch=1:5"], check=True)
    x, y = normal(4, 3), np.zeros((4, 3), np.float32)
    assert Built(tmp_path / "out")(4, x, y) == OK
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_results_that_are_constant_empty_or_arguments(tmp_path):
    weight = Tensor(normal(3, 4))

    def function(inputs, unused):
        x = inputs["x"]
        halves = x.half() @ x.cast("bfloat16").half().T
        return {"x": x, "rest": [x, x.T, x[:0], x > 0, weight[1:], Tensor.ones(2), Tensor.arange(3), halves]}

    x = normal(4, 3)
    export(function, {"x": Tensor.zeros(4, 3)}, Tensor.zeros(2), folder=tmp_path)
    results = function({"x": Tensor(x)}, None)
    wanted = [result.numpy() for result in (results["x"], *results["rest"])]
    outputs = [np.full_like(result, 7) for result in wanted]
    assert Built(tmp_path)(x, normal(2), *outputs) == OK
    for output, result in zip(outputs, wanted):
        np.testing.assert_allclose(output, result, rtol=1e-3)


def test_state_is_written_through_a_bitcast(tmp_path):
    state = Tensor([1.0, 3.0]).realize()

    def function(exponents):
        state.bitcast("int32").assign(state.bitcast("int32") + (exponents << 23))
        return state.bitcast("uint32")

    export(function, Tensor.zeros(2).bitcast("int32"), folder=tmp_path)
    built, bits = Built(tmp_path), np.zeros(2, np.uint32)
    for expected in [2, 12], [4, 48]:
        assert built(np.int32([1, 2]), bits) == OK
        assert bits.view(np.float32).tolist() == expected


def test_a_cache_is_written_at_a_symbolic_position(tmp_path):
    cache = Tensor.zeros(8, 4).contiguous()

    def step(row, position):
        cache[position : position + 1].assign(row)
        return cache[: position + 1].sum(0)

    export(step, Tensor.zeros(1, 4), Variable("position", 0, 7).bind(2), folder=tmp_path)
    model, rows, total = Built(tmp_path), normal(8, 4), np.zeros(4, np.float32)
    for position in range(8):
        assert model(position, rows[position], total) == OK
        np.testing.assert_allclose(total, rows[: position + 1].sum(0), atol=1e-5)


def test_an_example_that_is_no_tensor_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not ndarray"):
        export(lambda x: Tensor(x) + 1, normal(3), folder=tmp_path)


@pytest.mark.parametrize("compiler", ["gcc", "clang", "clang-19"])
def test_wide_vectors_build_for_a_narrow_cpu_with_no_warning(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    export(lambda x: (x @ x).softmax(), Tensor.zeros(20, 20), folder=tmp_path, cpu="avx512")
    subprocess.run([compiler, "-Wall", "-Wextra", "-Werror", "-c", "model.c"], cwd=tmp_path, check=True)


def test_fast_math_is_refused(tmp_path):
    export(lambda x: x.exp(), Tensor.zeros(20), folder=tmp_path)
    done = subprocess.run(["cc", "-Ofast", "-fsyntax-only", "model.c"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0 and "without -ffast-math" in done.stderr


def test_exporting_again_leaves_mapped_weights_alone(tmp_path):
    weight = Tensor(normal(4))
    export(lambda x: x * weight, Tensor.zeros(4), folder=tmp_path)
    mapped = np.memmap(tmp_path / "model.weights", np.uint8, "r")
    before = bytes(mapped)
    export(lambda x: x + weight, Tensor.zeros(4), folder=tmp_path)
    assert bytes(mapped) == before != (tmp_path / "model.weights").read_bytes()


def signature(folder):
    """The names of the parameters after the workspace."""
    return re.findall(
        r"(\w+)(?:\[\d+\])?[,)]", (folder / "model.h").read_text().split("void *workspace,")[1].split(";")[0]
    )


def test_parameters_have_the_functions_names(tmp_path):
    class Network:
        def __init__(self):
            self.layers = [nn.Linear(3, 2)]

        def __call__(self, weights, state, NULL):
            y = self.layers[0](weights + state["int"] + state["a b"][0] + NULL)
            return {"/head/Add:0": y, "2nd": y + 1, "*/": y + 2, "weights": y + 3, "größe": None}

    x, network = Tensor.zeros(Variable("class", 1, 4).bind(2), 3), Network()
    export(network, x, {"int": x, "a b": [x]}, x, folder=tmp_path, cpu="portable")
    inputs = ["class_", "weights_", "state_int", "state_a_b_0", "NULL_"]
    assert signature(tmp_path) == [*inputs, "head_Add_0", "output2nd", "output", "weights_2_"]
    subprocess.run(["c++", "-fsyntax-only", "-xc++", "-include", "cstdio", "model.h"], cwd=tmp_path, check=True)

    header = (tmp_path / "model.h").read_text()
    assert "head_Add_0: out, float32[class_][2]" in header
    offset = int(re.search(r"(\d+)  layers.0.weight: float32\[2\]\[3\]", header)[1])
    stored = np.fromfile(tmp_path / "model.weights", np.float32, 6, offset=offset)
    np.testing.assert_array_equal(stored, network.layers[0].weight.numpy().ravel())


MAIN = r"""
#include <stdio.h>
#include "model.h"

static _Alignas(64) char weights[model_weights_bytes], workspace[model_workspace_bytes];
static float x[3 * 20 * 16], y[3 * 20 * 24];

int main(void) {
  if (!fread(weights, sizeof weights, 1, stdin) || !fread(x, sizeof *x, 2 * 7 * 16, stdin)) return 9;
  int status = model_run(weights, sizeof weights, workspace, 2, 7, x, y);
  printf("%s", model_instruction_set());
  for (int i = 0; i < 2 * 7 * 24; i++) printf(" %g", y[i]);
  return status;
}
"""
RUN_WASM = """
import sys, wasmtime
store, wasi = wasmtime.Store(), wasmtime.WasiConfig()
wasi.inherit_stdin(), wasi.inherit_stdout(), store.set_wasi(wasi)
linker = wasmtime.Linker(store.engine)
linker.define_wasi()
linker.instantiate(store, wasmtime.Module.from_file(store.engine, sys.argv[1])).exports(store)["_start"](store)
"""


@pytest.fixture(scope="module")
def portable_program(tmp_path_factory):
    """The folder of a program with two dynamic axes, what it reads, and what it should print."""
    folder, x = tmp_path_factory.mktemp("program"), normal(2, 7, 16)
    with Context(DEV="CPU"):
        weight = Tensor(normal(16, 24))

        def network(x):
            return (x @ weight).gelu().softmax(1)

        export(
            network, Tensor.zeros(Variable("batch", 1, 3).bind(1), Variable("length", 1, 20).bind(4), 16), folder=folder
        )
        wanted = network(Tensor(x)).numpy().ravel()
    (folder / "main.c").write_text(MAIN)
    (folder / "input").write_bytes((folder / "model.weights").read_bytes() + x.tobytes())
    return folder, wanted


def build(folder, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    warnings = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run([*compiler, *warnings, "-O1", "main.c", "model.c", "-lm", "-o", "program"], cwd=folder, check=True)


def run_program(folder, wanted, *runner):
    """Gives the instruction set that ran."""
    with (folder / "input").open() as given:
        name, *values = subprocess.check_output([*runner, "./program"], stdin=given, cwd=folder, text=True).split()
    np.testing.assert_allclose(np.float32(values), wanted, atol=1e-5)
    return name


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu for x86-64")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_one_program_picks_the_instruction_set_of_each_processor(portable_program, compiler):
    build(portable_program[0], [compiler])
    flags = Path("/proc/cpuinfo").read_text()
    assert run_program(*portable_program) == (
        "avx512" if "avx512vl" in flags else "avx2" if "avx2" in flags else "portable"
    )
    assert run_program(*portable_program, "qemu-x86_64", "-cpu", "Nehalem") == "portable"
    assert run_program(*portable_program, "qemu-x86_64", "-cpu", "max,-avx512f") == "avx2"


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu for arm64")
def test_it_runs_on_arm64(portable_program):
    build(portable_program[0], ["aarch64-linux-gnu-gcc", "-static"])
    assert run_program(*portable_program, "qemu-aarch64") == "neon"


@pytest.mark.skipif(not Path("/usr/lib/wasm32-wasi").exists(), reason="needs wasi-libc")
def test_it_runs_as_webassembly(portable_program):
    pytest.importorskip("wasmtime")
    build(portable_program[0], ["clang", "--target=wasm32-wasi", "--sysroot=/usr", "-msimd128"])
    assert run_program(*portable_program, sys.executable, "-c", RUN_WASM) == "portable"
