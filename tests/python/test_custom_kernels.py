"""Custom kernels as loops, as source text and as host functions."""

import os
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from tinsmith import CustomKernel, Device, GlobalCounters, Tensor, TinyJit, UOp, Variable, dtypes, function
from tinsmith.uop.ops import AxisType, KernelInfo

atan2 = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_atan2.py"))["atan2"]


@pytest.fixture(params=["INTERP", "CPU", "CL", "CUDA"])
def device(request):
    try:
        Device[request.param]
    except RuntimeError as error:
        pytest.skip(str(error))
    return request.param


def transposed(seed, device):
    values = np.random.default_rng(seed).standard_normal((4, 6), dtype=np.float32)
    return Tensor(values, device=device).T, values.T


def test_atan2_matches_numpy_and_pytorch(device):
    (y, y_values), (x, x_values) = transposed(0, device), transposed(1, device)
    result = atan2(y, x)
    result.square().mean().backward()
    np.testing.assert_allclose(result.numpy(), np.arctan2(y_values, x_values), atol=1e-6)

    peers = [torch.tensor(values, requires_grad=True) for values in (y_values, x_values)]
    torch.atan2(*peers).square().mean().backward()
    for ours, peer in zip((y, x), peers, strict=True):
        np.testing.assert_allclose(ours.grad.numpy(), peer.grad.numpy(), atol=1e-5)


def test_atan2_replays(device):
    calls = []
    replayed = TinyJit(lambda y, x: calls.append(1) or atan2(y, x))
    for seed in range(5):
        (y, y_values), (x, x_values) = transposed(seed, device), transposed(seed + 10, device)
        np.testing.assert_allclose(replayed(y, x).numpy(), np.arctan2(y_values, x_values), atol=1e-6)
    assert len(calls) == 2


def test_the_c_example(built, device):
    run = subprocess.run([built("custom_atan2")], env={**os.environ, "DEV": device}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    errors = [float(error) for error in re.findall(r"error ([^\s,]+)", run.stdout)]
    assert len(errors) == 10 and max(errors) < 1e-5
    assert f"3 calls were replayed on {device}" in run.stdout


def test_a_compile_error_has_the_compilers_words(device):
    if device == "INTERP":
        pytest.skip("it takes no source")
    broken = CustomKernel("broken", source={device: "void broken(float *x) { never_declared_anywhere = 1; }"})
    with pytest.raises(RuntimeError, match="never_declared_anywhere"):
        broken(Tensor.empty(2, device=device)).realize()
    assert Tensor([1, 2], device=device).sum().item() == 3


def test_a_device_with_no_implementation_is_named():
    with pytest.raises(NotImplementedError, match="no source for INTERP"):
        CustomKernel("k", source={"CPU": ""})(Tensor.empty(2, device="INTERP")).realize()


def test_a_name_stays_text(device):
    name = 'x(){} #error "no" /* \\'
    if device != "INTERP":
        with pytest.raises((RuntimeError, ValueError)):
            CustomKernel(name, source={device: "void x(void) {}"})(Tensor.empty(1, device=device)).realize()
    x = Tensor([1], device=device).custom_kernel(fxn=lambda x: x[0].store(2).sink(arg=KernelInfo(name=name)))[0]
    assert x.item() == 2


def test_an_exception_in_a_host_function_reaches_the_caller(device):
    def host(out):
        raise KeyError("from the kernel")

    with pytest.raises(KeyError, match="from the kernel"):
        CustomKernel("raises", host=host)(Tensor.empty(2, device=device)).realize()


def test_a_host_function_runs_once_for_all_outputs_and_may_use_tensors(device):
    runs = []

    def host(low, high, x):
        runs.append(1)
        low[...], high[...] = Tensor(x).min().item(), x.max()

    outputs = [Tensor.empty((), device=device) for _ in range(2)]
    low, high = CustomKernel("span", outputs=2, host=host)(*outputs, Tensor([3.0, 1, 7], device=device))
    assert ((low + 1).item(), (high + 1).item(), low.item(), len(runs)) == (2, 8, 1, 1)


def test_what_a_host_function_computes_is_no_part_of_a_recording():
    def host(out, x):
        out[...] = (Tensor(x) * 2).numpy()

    kernel = CustomKernel("twice", host=host)
    replayed = TinyJit(lambda x: kernel(Tensor.empty(1), x + 1) + 1)
    assert [replayed(Tensor([float(i)])).item() for i in range(4)] == [3, 5, 7, 9]


def test_a_written_view_changes_its_base(device):
    def host(x, step):
        x += step

    base = Tensor([[1, 2], [3, 4]], device=device)
    before = base + 0
    CustomKernel("add", host=host)(base[:, 1], Variable("step", 0, 99).bind(10))
    assert base.tolist() == [[1, 12], [3, 14]]
    assert before.tolist() == [[1, 2], [3, 4]]


def test_a_written_bitcast_changes_its_source(device):
    def ones(out):
        i = UOp.range(2, 0)
        return out[i].store(0x3F800000).end(i).sink()

    x = Tensor.zeros(2, device=device)
    x.bitcast("int32").custom_kernel(fxn=ones)
    assert x.tolist() == [1, 1]


def test_loops_in_tinygrads_other_spellings():
    def product(c, a, b):
        i, j, k = UOp.range(2, 0), UOp.range(2, 1), UOp.range(3, 2, AxisType.REDUCE)
        c = c[i, j].set(0.0)
        c = c[i, j].set(c.after(k)[i, j] + a[i, k] * b[k, j], end=k)
        return c.end(i, j).sink()

    def both(a, b):
        i = UOp.range(a.size, 0)
        return UOp.sink(UOp.group(a[i].store(a[i] + 1), b[i].store(b[i] * 2)).end(i), arg=KernelInfo(name="both"))

    a = Tensor([[1.0, 2, 3], [4, 5, 6]])
    assert Tensor.ones(2, 2).custom_kernel(a, a.T, fxn=product)[0].tolist() == [[14, 32], [32, 77]]
    assert [t.tolist() for t in Tensor([1, 2]).custom_kernel(Tensor([3, 4]), fxn=both)] == [[2, 3], [6, 8]]
    with pytest.raises(ValueError, match="no part of the kernel"):
        Tensor([1]).custom_kernel(Tensor([1]), fxn=lambda a, b: a[0].store(b[0].set(5)[0]).sink())


def test_a_kernel_without_a_rule_refuses_gradients():
    x = Tensor([1.0])
    with pytest.raises(NotImplementedError, match="no gradient"):
        CustomKernel("k", host=lambda out, x: None)(Tensor.empty(1), x).sum().backward()


def matmul(out, a, b):
    i, j, k = UOp.range(a.shape[0], 0), UOp.range(b.shape[1], 1), UOp.range(a.shape[1], 2)
    add = out[i, j].store(out[i, j] + a[i, k] * b[k, j]).end(k)
    return out[i, j].store(0).group(add).end(i, j).sink(arg=KernelInfo(name="matmul"))


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 1, 1), (2, 0, 2)])
def test_nested_loops(device, shape):
    rows, depth, columns = shape
    a, b = Tensor.randn(depth, rows, device=device).T, Tensor.randn(depth, columns, device=device)
    out = Tensor.empty(rows, columns, device=device).custom_kernel(a, b, fxn=matmul)[0]
    np.testing.assert_allclose(out.numpy(), a.numpy() @ b.numpy(), atol=1e-5)


def test_loops_run_in_order_and_use_composed_ops(device):
    def recur(x):
        i = UOp.range(x.shape[0] - 1, 0)
        return x[i + 1].store((x[i].load() * 0.5 + x[i + 1]).gelu() + i).end(i).sink()

    expected = torch.linspace(-1, 1, 6)
    x = Tensor(expected.tolist(), device=device)
    for i in range(5):
        expected[i + 1] = torch.nn.functional.gelu(expected[i] * 0.5 + expected[i + 1], approximate="tanh") + i
    np.testing.assert_allclose(x.custom_kernel(fxn=recur)[0].numpy(), expected.numpy(), rtol=1e-5)


def test_indices_from_data_cannot_leave_the_buffer(device):
    def histogram(counts, values):
        i = UOp.range(values.numel(), 0)
        count = counts[values.flatten()[i]]
        return count.store(count + 1).end(i).sink()

    counts = Tensor.zeros(3, dtype=dtypes.half, device=device)
    counts.custom_kernel(Tensor([[0, 2, 2], [-1, 3, 2**31 - 1]], device=device), fxn=histogram)
    assert counts.tolist() == [1, 0, 2]


def test_one_kernel_serves_every_count(device):
    def fill(count):
        i = UOp.range(count, 0)
        return Tensor.zeros(5, device=device).custom_kernel(fxn=lambda x: x[i].store(i + count).end(i).sink())[0]

    assert fill(Variable("count", 0, 5).bind(2)).tolist() == [2, 3, 0, 0, 0]
    GlobalCounters.reset()
    assert fill(Variable("count", 0, 5).bind(4)).tolist() == [4, 5, 6, 7, 0]
    assert fill(Variable("count", 0, 5).bind(0)).tolist() == [0] * 5
    assert GlobalCounters.compile_count == 0


@pytest.mark.parametrize("precompile", [False, True])
def test_loops_have_gradients_and_replay_inside_functions(device, precompile):
    def cube(out, x):
        i = UOp.range(x.shape[0], 0)
        return out[i].store(x[i] * x[i] * x[i]).end(i).sink()

    @function(precompile=precompile)
    def cubed(x):
        rule = lambda grad, call: (None, 3 * grad * call.src[2] * call.src[2])
        return Tensor.empty(3, device=device).custom_kernel(x, fxn=cube, grad_fxn=rule)[0]

    @TinyJit
    def value_and_slope(x):
        y = cubed(x)
        return y, y.sum().gradient(x)[0]

    for start in range(4):
        x = np.arange(start, start + 3, dtype=np.float32)
        y, slope = value_and_slope(Tensor(x, device=device))
        assert (y.tolist(), slope.tolist()) == ((x**3).tolist(), (3 * x * x).tolist())


OUTSIDE = Tensor([1.0])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: x[UOp.range(2, 0)].store(1).sink(), "only inside its loop"),
        (lambda x: x[0].store(OUTSIDE[0]), "only the tensors that are its arguments"),
        (lambda x: x[0].store(x.sum()), "single elements"),
        (lambda x: x[0, 0].store(1), "indices do not fit"),
        (lambda x: x[0.5].store(1), "must be one integer"),
        (lambda x: x[0], "must return its stores"),
        (lambda x: x[0].store(1).end(Variable("n", 0, 1)), "not made by UOp.range"),
        (lambda x: x[0].store(1).end(i := UOp.range(2, 0), UOp.range(i + 1, 1)), "cannot depend on a counter"),
    ],
)
def test_bad_loops_are_explained(kernel, message):
    x = Tensor([1.0, 2.0])
    with pytest.raises(Exception, match=message):
        x.custom_kernel(fxn=kernel)
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["", "1st", "f(0); g", "two words"])
def test_source_needs_a_name_that_a_function_can_have(name):
    with pytest.raises(ValueError, match="cannot be a function's"):
        CustomKernel(name, source={"CPU": "void f(float *x) {}"})
