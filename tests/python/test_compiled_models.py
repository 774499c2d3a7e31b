"""Compiled models, against the same function run by the library."""

import concurrent.futures
import os
import platform
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinsmith import Context, Tensor, Variable, cond, nn, scan
from tinsmith.export import CompiledModel, compile_model

ROOT = Path(__file__).parents[2]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, dtype=np.float32)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with Context(DEV="CPU"):
        yield


def compiled(folder, function, *examples, **options):
    compile_model(function, *examples, path=folder / "model.tin", cpu="portable", **options)
    return CompiledModel(folder / "model.tin")


TABLE, WEIGHT = normal(50, 96), normal(200, 96) / 10


def encode(ids):
    hidden = (TABLE[ids] @ WEIGHT.T).clip(0)
    return hidden, hidden.mean(1) * np.exp(WEIGHT).sum(1)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The file of `encode`, whose weight is both packed and reduced at load."""
    path = tmp_path_factory.mktemp("encoder") / "model.tin"
    with Context(DEV="CPU"):
        table, weight = Tensor(TABLE), Tensor(WEIGHT)

        def function(ids):
            hidden = (table[ids] @ weight.T).relu()
            return {"hidden": hidden, "pooled": hidden.mean(1) * weight.exp().sum(1)}

        batch, length = Variable("batch", 1, 300).bind(2), Variable("length", 1, 4000).bind(5)
        example = Tensor.zeros(batch, length, dtype="int64")
        compile_model(function, example, path=path, metadata={"author": "tests"})
    return path


@pytest.mark.parametrize("bits", [0, 256, 128])
def test_each_instruction_set_runs_any_size_with_no_compiler(encoder, monkeypatch, bits):
    monkeypatch.setenv("CC", "no-such-compiler")
    with Context(CPU_VECTOR_BITS=bits):
        model = CompiledModel(encoder)
    assert (model.inputs, model.outputs, model.metadata("author")) == (["ids"], ["hidden", "pooled"], "tests")
    assert bits != 128 or model.instruction_set in ("portable", "neon")
    for shape, threads in [((1, 1), 0), ((3, 77), 5), ((2, 9), 1), ((1, 4000), 0)]:
        ids = np.random.default_rng(0).integers(50, size=shape)
        with Context(NUM_CPU_THREADS=threads):
            outputs = model({"ids": ids})
        for output, wanted in zip(outputs.values(), encode(ids)):
            assert_allclose(output.numpy(), wanted, rtol=1e-3, atol=1e-4)


def test_threads_share_a_model(encoder):
    model = CompiledModel(encoder)
    batches = [np.full((2, 10 + i), i) for i in range(24)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for ids, outputs in zip(batches, pool.map(lambda ids: model({"ids": ids}), batches)):
            assert_allclose(outputs["hidden"].numpy(), encode(ids)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"ids": [[1, 50]]}, IndexError, "index 50 is out of bounds for an axis of size 50"),
        ({"ids": np.zeros((1, 4001), int)}, ValueError, "compiled for length from 1 to 4000"),
        ({"ids": [1, 2]}, ValueError, "must have 2 axes, not 1"),
        ({"ids": [[1.5]]}, TypeError, "must hold int64, not float64"),
        ({"tokens": [[1]]}, ValueError, "no input tokens"),
        ({}, ValueError, "ids is missing"),
    ],
)
def test_bad_inputs_are_refused_and_do_no_harm(encoder, inputs, error, message):
    model = CompiledModel(encoder)
    with pytest.raises(error, match=message):
        model(inputs)
    assert_allclose(model({"ids": [[7]]})["hidden"].numpy(), encode(np.array([[7]]))[0], atol=1e-4)


def test_damage_anywhere_is_refused(encoder, tmp_path):
    whole, path = encoder.read_bytes(), tmp_path / "damaged.tin"
    for place in [*range(0, 400, 3), *range(400, len(whole), len(whole) // 60), len(whole) - 1]:
        for contents in whole[:place], whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]:
            path.write_bytes(contents)
            with pytest.raises(
                (ValueError, NotImplementedError), match=r"damaged\.tin: .*(damaged|cut off|not a compiled|format)"
            ):
                CompiledModel(path)


def test_a_newer_format_is_named(encoder, tmp_path):
    (tmp_path / "newer.tin").write_bytes(b"TINMODEL" + struct.pack("<Q", 2) + encoder.read_bytes()[16:])
    with pytest.raises(NotImplementedError, match="format 2, and Tinsmith .* reads up to 1"):
        CompiledModel(tmp_path / "newer.tin")


def test_the_file_is_laid_out_as_documented(encoder):
    def fletcher(data):
        sums = [0] * 4
        for (word,) in struct.iter_unpack("<I", data + bytes(-len(data) % 4)):
            for i in range(4):
                word = sums[i] = (sums[i] + word) % 2**64
        return sums

    whole = encoder.read_bytes()
    magic, version, count, *checksum = struct.unpack_from("<8sQQ4Q", whole)
    table, at, sections = whole[56 : 56 + 40 * count], 56 + 40 * count, []
    assert (magic, version, checksum) == (b"TINMODEL", 1, fletcher(table))
    for size, *checksum in struct.iter_unpack("<5Q", table):
        sections.append(whole[at : (at := at + size)])
        assert checksum == fletcher(sections[-1])
    assert at == len(whole) and sections[0].startswith(struct.pack("<qq4s", 0, 1, b"ids"))
    assert sections[1].startswith(b"\x7fELF") and set(sections[-2:]) == {TABLE.tobytes(), WEIGHT.tobytes()}


def test_it_runs_beside_nothing_but_the_c_library(encoder, built, tmp_path):
    library = built("libtinsmith-runtime.so").parent
    build = ["cc", ROOT / "examples/run_compiled.c", f"-I{ROOT}/include", f"-L{library}", "-ltinsmith-runtime"]
    subprocess.run([*build, "-o", tmp_path / "program"], check=True)
    listing = subprocess.check_output(
        ["ldd", tmp_path / "program"], text=True, env=os.environ | {"LD_LIBRARY_PATH": str(library)}
    )
    needed = [Path(path) for path in re.findall(r"(/\S+) \(", listing)]
    assert {re.split(r"\.so|-linux", path.name)[0] for path in needed} == {"libtinsmith-runtime", "libc", "libm", "ld"}

    for path in needed:
        shutil.copy(path, tmp_path)
    shutil.copy(encoder, tmp_path)
    loader = next(path.name for path in needed if path.name.startswith("ld"))
    command = [f"./{loader}", "--library-path", ".", "./program", "model.tin"]
    may_chroot = (
        os.geteuid() == 0 and shutil.which("chroot") and subprocess.run(["chroot", "/", "true"]).returncode == 0
    )
    printed = subprocess.check_output(["chroot", ".", *command] if may_chroot else command, cwd=tmp_path, text=True)
    assert_allclose(
        [float(x) for x in printed.split()[1::2]], [x.flat[0] for x in encode(np.ones((1, 1), int))], atol=1e-3
    )


def test_the_first_variant_that_fits_runs(tmp_path):
    n = Variable("n", 0, 9).bind(3)
    plain, symbolic = (Tensor.zeros(4), Tensor.zeros(5)), (Tensor.zeros(n), Tensor.zeros(n + 1))
    model = compiled(tmp_path, lambda x, y: x + y[1:] + isinstance(x.shape[0], int), *plain, variants=[symbolic])
    for size in 0, 3, 4, 9:
        x, y = normal(size), normal(size + 1)
        assert_allclose(model({"y": y, "x": x})["output0"].numpy(), x + y[1:] + (size == 4), rtol=1e-6)
    with pytest.raises(ValueError, match=r"not compiled for these sizes together: x \(3\), y \(3\)"):
        model({"x": normal(3), "y": normal(3)})


def test_loops_branches_and_sizes_that_depend_on_values(tmp_path):
    w = Tensor(normal(12, 12) / 4)

    def function(xs):
        def step(h, x):
            return cond(x.sum() > 0, lambda: (h @ w.T.tanh() + x).tanh(), lambda: h * x), h

        _, ys = scan(step, xs[0], xs)
        return ys[ys[:, 0] > 0] * 2, xs[:0], Tensor.arange(3)

    model = compiled(tmp_path, function, Tensor(normal(9, 12)))
    for x in normal(9, 12), -normal(9, 12), np.zeros((9, 12), np.float32):
        for output, wanted in zip(model({"xs": x}).values(), function(Tensor(x)), strict=True):
            assert_allclose(output.numpy(), wanted.numpy(), atol=1e-5, strict=True)


def test_state_lasts_from_run_to_run(tmp_path):
    cache = Tensor.zeros(8, 4).contiguous()

    def step(row, position):
        cache[position : position + 1].assign(row)
        return cache[: position + 1].sum(0)

    model, rows = compiled(tmp_path, step, Tensor.zeros(1, 4), Variable("position", 0, 7).bind(2)), normal(8, 4)
    for i in range(8):
        assert_allclose(
            model({"row": rows[i : i + 1], "position": i})["output0"].numpy(), rows[: i + 1].sum(0), atol=1e-5
        )
    with pytest.raises(ValueError, match="not compiled for"):
        model({"row": rows[:1], "position": 8})


def test_a_failure_leaves_the_old_file(tmp_path):
    (tmp_path / "model.tin").write_text("old")
    with pytest.raises(NotImplementedError, match="writes an argument"):
        compiled(tmp_path, lambda x: x.assign(x + 1), Tensor.zeros(3))
    with pytest.raises(ValueError, match="avx2 and neon need a file each"):
        compile_model(lambda x: x + 1, Tensor.zeros(3), path=tmp_path / "model.tin", cpu="neon,avx2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("aarch64-linux-gnu-gcc"), reason="cross-compiles"
)
def test_a_model_for_another_architecture_is_made_and_refused(tmp_path):
    layer = nn.Linear(4, 3)
    Tensor.realize(layer.weight, layer.bias)
    compile_model(layer, Tensor.zeros(2, 4), path=tmp_path / "model.tin", cpu="neon")
    with pytest.raises(NotImplementedError, match="its code is for arm64"):
        CompiledModel(tmp_path / "model.tin")


def test_sizes_that_must_be_equal_are_checked_in_each_run(tmp_path):
    def function(x):
        doubled = x[: x.shape[0] // 2].unsqueeze(1).expand(-1, 2).flatten()
        return (
            x + doubled,
            Tensor.stack(x, doubled),
            x.reshape(-1, 2),
            x @ doubled,
            x[: (x.shape[0] + 15) // 16, None].cat(x[None, :2], dim=1),
        )

    model = compiled(tmp_path, function, Tensor.zeros(Variable("n", 1, 20).bind(4)))
    for x in normal(2), normal(14):
        for output, wanted in zip(model({"x": x}).values(), function(Tensor(x)), strict=True):
            assert_allclose(output.numpy(), wanted.numpy(), rtol=1e-5, strict=True)
    with pytest.raises(ValueError, match=r"would not fit together: x \(7\)"):
        model({"x": normal(7)})


def test_the_examples_leave_no_trace_in_state(tmp_path):
    total, count, previous = Tensor([10.0]), Tensor(0), Tensor([[1.0, 2.0]]).realize()[0]
    weight, table, is_set_up = Tensor([2.0], requires_grad=True), Tensor([0.0]), []

    def step(x):
        if not is_set_up:
            is_set_up.append(table.assign(100.0))
        (weight * x).sum().backward()
        previous.replace(previous * 2)
        return total.assign(total + x) + table, count.assign(count + 1), previous, weight.grad

    model = compiled(tmp_path, step, Tensor([5.0]))
    assert [x.tolist() for x in (total, count, previous, weight.grad)] == [[10], 0, [1, 2], [0]]
    assert [x.tolist() for x in model({"x": [1.0]}).values()] == [[111], 1, [2, 4], [1]]
    assert [x.tolist() for x in model({"x": [1.0]}).values()] == [[112], 2, [4, 8], [2]]


def test_an_integer_input_that_does_not_fit_is_refused(tmp_path):
    model = compiled(tmp_path, lambda x: x * 1, Tensor([0], dtype="uint8"))
    assert model({"x": [255]})["output0"].tolist() == [255]
    for value in (256, -1):
        with pytest.raises(ValueError, match=f"does not fit in uint8.*{value}"):
            model({"x": [value]})


def test_state_that_the_function_creates_starts_afresh(tmp_path):
    state = {}

    def step(x):
        if not state:
            state["total"] = Tensor.zeros(1).contiguous().realize()
            state["total"] += 10
        return state["total"].add_(x).add_(x) * 1

    model = compiled(tmp_path, step, Tensor([5.0]))
    assert [model({"x": [value]})["output0"].item() for value in (1.0, 2.0)] == [12, 16]


def test_state_that_a_file_cannot_carry_is_refused(tmp_path):
    cache, state, position = Tensor.zeros(8).contiguous(), {}, 0

    def counts_in_python(x):
        nonlocal position
        cache[position : position + 1].assign(x)
        position += 1
        return cache * 1

    def starts_from_the_example(x):
        return state["mean"].assign((state["mean"] + x) / 2) if state else state.setdefault("mean", x * 1)

    for function, cause in [
        (counts_in_python, "rebinding position"),
        (lambda x: x + float(np.random.rand()), "numpy.random"),
        (starts_from_the_example, "only its later calls update"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            compiled(tmp_path, function, Tensor([5.0]))
    assert not cache.numpy().any()
