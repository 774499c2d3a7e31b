"""The GPU schedules against the interpreter, on OpenCL and CUDA where they are present.

The CUDA code is also compiled for each family of GPUs, under a driver that runs nothing.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from gpu_cases import CASES, SCHEDULES

from tinsmith import Context, CustomKernel, Device, Tensor, TinyJit, Variable, cond, scan, while_loop

ROOT = Path(__file__).resolve().parents[2]
CC = os.environ.get("CC", "cc")
CUDA_HEADERS = Path("/usr/local/cuda/include")


@pytest.fixture(params=["CL", "CUDA"])
def gpu(request):
    try:
        return Device[request.param].device
    except RuntimeError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", CASES)
def test_schedule_matches_the_interpreter(gpu, name, capfd):
    case = CASES[name]
    if case.tensor_cores and gpu != "CUDA":
        pytest.skip("only CUDA has tensor cores")
    tolerance = {"bfloat16": 1e-2, "float16": 2e-3}.get(case.dtype, 3e-3 if case.tf32 else 1e-5)
    expected = case.run("INTERP", "float64" if case.dtype == "float64" else "float32")
    with Context(DEBUG=4):
        results = case.run(gpu)
    sources = capfd.readouterr().err
    if name in SCHEDULES and (gpu == "CL" or "siblings" in name):  # on CUDA, cuBLASLt takes some others
        assert f"/* {SCHEDULES[name]}" in sources
    for got, again, wanted in zip(results, case.run(gpu), expected, strict=True):
        np.testing.assert_array_equal(got, again)
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)
        assert np.abs(got - wanted).max() <= 3 * tolerance * np.abs(wanted).max()


@pytest.mark.parametrize(
    "name", ["nn_bfloat16", "tn_tf32", "convolutions_bfloat16", "product_of_int8", "attention_wide"]
)
def test_schedules_of_older_gpus_match_those_of_this_one(gpu, name, capfd):
    if gpu != "CUDA":
        pytest.skip("only CUDA has tensor cores")
    with Context(CUDA_CAPABILITY=80, CUBLAS=0, DEBUG=4):
        older = CASES[name].run(gpu)
    assert " with mma" in capfd.readouterr().err
    for got, wanted in zip(older, CASES[name].run(gpu), strict=True):
        assert np.linalg.norm(got - wanted) <= 5e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", ["many_tiles_bfloat16", "wide_sums_bfloat16", "tn_bfloat16", "symbolic_bfloat16"])
def test_tilings_agree(gpu, name):
    if gpu != "CUDA":
        pytest.skip("only CUDA has tensor cores")
    expected = CASES[name].run(gpu)
    for rank in (2, 5, 11, 23, 47, 95):
        with Context(GPU_TILING=rank, CUBLAS=0):
            for got, wanted in zip(CASES[name].run(gpu), expected, strict=True):
                assert np.abs(got - wanted).max() <= 1e-2 * np.abs(wanted).max()


@pytest.mark.parametrize("m, k, n", [(1001, 4104, 1208), (2100, 2056, 2568), (40, 1544, 2312)])
def test_products_add_each_term_once(gpu, m, k, n):
    """Tiles overlap at the edges or have tails, and two products run side by side. Small integers sum exactly."""
    if gpu != "CUDA":
        pytest.skip("only CUDA has tensor cores")
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-2, 3, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    x, y, z = (Tensor(each, device=gpu).cast("bfloat16").realize() for each in (a, b, b.T.copy()))

    def accumulate(totals):
        products = (x.matmul(other, dtype="float32") for other in (y, z.T))
        Tensor.realize(*(total.assign(total + each) for total, each in zip(totals, products, strict=True)))

    for rank in (0, 2, 3, 5, 9):
        totals, step = [Tensor.zeros(m, n, device=gpu).contiguous().realize() for _ in range(2)], TinyJit(accumulate)
        with Context(GPU_TILING=rank, CUBLAS=0):
            for _ in range(6):
                step(totals)
        for total in totals:
            np.testing.assert_array_equal(total.numpy(), 6 * (a @ b))


@pytest.mark.parametrize("name", ["gated", "gated_float32", "gated_bytes"])
def test_a_gate_and_what_it_gates_are_one_kernel(gpu, name, capfd):
    with Context(DEBUG=2):
        CASES[name].run(gpu)
    assert len(re.findall(r"GB/s +reduce_", capfd.readouterr().err)) == 1


def test_replay_follows_new_buffers_and_sizes(gpu):
    generator = np.random.default_rng(0)
    weight = generator.standard_normal((256, 512), dtype=np.float32) / 16
    on_device = Tensor(weight, device=gpu).realize()
    step = TinyJit(lambda x, rows: ((x @ on_device)[:rows].softmax() * 2).sum(0).realize())
    held = []  # so that no two calls share an address
    for rows in (512, 3, 100, 511, 1, 64, 300, 2, 17, 400, 90, 5, 200, 31, 77, 450):
        x = generator.standard_normal((512, 256), dtype=np.float32)
        held.append(Tensor(x, device=gpu).realize())
        held.append(step(held[-1], Variable("rows", 1, 512).bind(rows)))
        scores = np.exp(x[:rows].astype(np.float64) @ weight)
        np.testing.assert_allclose(held[-1].numpy(), 2 * (scores / scores.sum(1, keepdims=True)).sum(0), rtol=1e-4)


def test_loops_and_branches(gpu):
    generator = np.random.default_rng(0)
    weight = generator.standard_normal((40, 40), dtype=np.float32) / 8

    def run(w, xs):
        def step(h, x):
            return cond(x.sum() > 0, lambda: (h @ w + x).tanh(), lambda: h * x), h

        h, ys = scan(step, xs[0], xs, reverse=True)
        h, ys = scan(lambda h, y: ((h @ w + y).tanh(), h), h, ys)
        loss = h.sum() + ys.square().sum()
        return while_loop(lambda y: y.abs().sum() > 1, lambda y: y / 2, h), *loss.gradient(w, xs)

    replayed = TinyJit(run)
    for _ in range(6):
        xs = generator.standard_normal((7, 3, 40), dtype=np.float32)
        found = replayed(Tensor(weight, device=gpu), Tensor(xs, device=gpu))
        for a, b in zip(found, run(Tensor(weight, device="INTERP"), Tensor(xs, device="INTERP")), strict=True):
            np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-3, atol=1e-4)


def test_source_with_other_parameters_than_its_arguments_is_an_error(gpu):
    sources = {
        "CL": "__kernel void pair(__global float *x, __global float *y) { *x = *y; }",
        "CUDA": 'extern "C" __global__ void pair(float *x, float *y) { *x = *y; }',
    }
    with pytest.raises(RuntimeError, match="has 2 parameters, but is given 1 tensors"):
        CustomKernel("pair", source=sources)(Tensor.empty(2, device=gpu)).realize()


def test_running_out_of_memory_is_an_error(gpu):
    with pytest.raises(MemoryError):
        Tensor.ones(1 << 38, device=gpu).contiguous().realize()
    assert (Tensor([1, 2], device=gpu) + 1).tolist() == [2, 3]


def test_missing_device_is_an_error(gpu):
    with pytest.raises(RuntimeError, match=f"there is no {gpu}:99"):
        Device[f"{gpu}:99"]


@pytest.mark.parametrize("library, header", [("CUDA", CUDA_HEADERS / "cublasLt.h"), ("OPENCL", "/usr/include/CL/cl.h")])
def test_declarations_match_the_vendors_headers(library, header):
    if not Path(header).exists():
        pytest.skip(f"{header} is not installed")
    includes = [f"-I{folder}" for folder in (ROOT / "include", ROOT / "src", CUDA_HEADERS)]
    subprocess.run(
        [CC, "-fsyntax-only", f"-DCHECK_{library}", *includes, ROOT / "tests/gpu/declarations.c"], check=True
    )


SAMPLE = ["map_halves", "layernorm", "nt_bfloat16", "tn_tf32", "attention_ragged"]
HOPPER_SAMPLE = SAMPLE + "transpose sum_columns scan_in_parts sort_merged embedding product_odd thin_phases".split()
HOPPER_SAMPLE += ["attention_widest", "attention_lopsided", "attention_learned", "attention_paged"]
HOPPER_SAMPLE += ["attention_wide", "attention_decoding", "quantized_skewed", "product_of_int8"]
HOPPER_SAMPLE += ["tails_bfloat16", "siblings_unequal_bfloat16", "siblings_unequal_quantized", "gated", "bundles_of_4"]


# Those without wgmma share their schedules, but differ in shared memory and in overlapping launches.
MMA_SAMPLE = ["nt_bfloat16", "attention_ragged"]
FAMILIES = [
    (75, "fma", SAMPLE),
    (86, "mma", SAMPLE + ["product_of_int8", "quantized_vector", "bundles_not_finite"]),
    (90, "wgmma", HOPPER_SAMPLE),
]
FAMILIES += [(architecture, "mma", MMA_SAMPLE) for architecture in (80, 89, 100, 120)]


@pytest.mark.parametrize("architecture, instruction, names", FAMILIES)
def test_cuda_compiles(tmp_path, architecture, instruction, names):
    source, driver = ROOT / "tests/gpu/idle_driver.c", tmp_path / "libcuda.so.1"
    subprocess.run([CC, "-shared", "-fPIC", f"-DARCHITECTURE={architecture}", source, "-o", driver], check=True)
    from_pip = [str(each.parent) for each in Path(sysconfig.get_path("platlib")).glob("nvidia/*/lib/libnvrtc.so*")]
    folders = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH"), *from_pip]))
    variables = os.environ | {"LD_LIBRARY_PATH": folders, "DEV": "CUDA", "CUBLAS": "0", "DEBUG": "4"}
    script = Path(__file__).with_name("gpu_cases.py")
    done = subprocess.run([sys.executable, script, *names], env=variables, capture_output=True, text=True)
    assert done.stdout.split() == names, done.stderr[-4000:]
    notes = [f"GEMM with {instruction}", f"attention with {instruction}", *filter(None, map(SCHEDULES.get, names))]
    assert [note for note in notes if f" {note}" not in done.stderr] == []


def test_memory_is_shared_with_pytorch_on_cuda():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    with torch.cuda.stream(torch.cuda.Stream()):
        flat = torch.randn(1 + 512 * 512, device="cuda")
        for offset in (0, 1):  # the second view is not aligned for vector accesses
            theirs = flat[offset : offset + 512 * 512].view(512, 512)
            torch.cuda._sleep(50_000_000)  # the import must wait for the write that follows this
            theirs.mul_(0.5)
            ours = Tensor.from_dlpack(theirs)
            result = torch.from_dlpack((ours @ ours).softmax() + ours)
            torch.testing.assert_close(result, (theirs @ theirs).softmax(-1) + theirs, rtol=1e-3, atol=1e-4)
