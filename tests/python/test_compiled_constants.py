"""A compiled model keeps its work on frozen weights, and sees each way in which PyTorch lets them change."""

import copy
import ctypes
import gc
import io

import numpy as np
import pytest
import torch

from tinsmith import GlobalCounters
from tinsmith.aten.compiler import backend

KERNELS_LEFT = 2  # the products
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(200, 256))
        self.register_buffer("scale", torch.randn(200, 256))

    def forward(self, x):
        return x @ self.weight.T + x @ self.scale.tanh().T


def runner(**options):
    """Runs any Model through one compiled graph, checks it, and gives the count of kernels."""
    compiled = torch.compile(lambda model, x: model(x), backend=backend, options=options)

    def run(model, calls=1):
        x = torch.randn(40, 256, device=model.weight.device)
        with torch.no_grad():
            for _ in range(calls):
                before = GlobalCounters.kernel_count
                got = compiled(model, x)
            count = GlobalCounters.kernel_count - before
            expected = x @ model.weight.clone().T + x @ model.scale.clone().tanh().T
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
        return count

    return run


@pytest.fixture(scope="module")
def run():
    torch._dynamo.reset()
    return runner(freezing=True)


def settle(run, model):
    """A model at the addresses of one that kept changing has to wait a while."""
    assert any(run(model, 4) == KERNELS_LEFT for _ in range(300))


def poke(array):
    array[77, 33] += 50


def raw(tensor):
    return np.ctypeslib.as_array(ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float)), tensor.shape)


def step(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.Adam([tensor], 1, fused=True).step()


WRITES = {
    "in place": poke,
    "data": lambda t: poke(t.data),
    "new data": lambda t: setattr(t, "data", t.data + 1),
    "set_": lambda t: t.set_(t + 1),
    "out": lambda t: torch.neg(t.clone(), out=t.data),
    "numpy": lambda t: poke(t.detach().numpy()),
    "dlpack": lambda t: poke(np.from_dlpack(t.detach())),
    "storage": lambda t: t.untyped_storage().copy_((t + 1).untyped_storage()),
    "address": lambda t: poke(raw(t)),
    "shared": lambda t: poke(t.share_memory_().data),
    "optimizer": step,
    "swap": lambda t: torch.utils.swap_tensors(t, type(t)(t.detach() + 1)),
    "compiled": lambda t: torch.compile(lambda t: t.add_(1), backend=backend)(t.data),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_seen(run, name):
    for which in ("weight", "scale"):
        settle(run, model := Model())
        with torch.no_grad():
            WRITES[name](getattr(model, which))
        run(model)
        run(model, 6)


def from_numpy(tensor):
    array = tensor.detach().numpy().copy()
    tensor.data = torch.from_numpy(array)
    return array


WAYS_IN = {
    "numpy": lambda t: t.detach().numpy(),
    "dlpack": lambda t: np.from_dlpack(t.detach() if t.requires_grad else t),
    "from_numpy": from_numpy,
    "shared": lambda t: raw(t.share_memory_()),
    "data": lambda t: t.data,
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_a_way_in_that_was_made_before_the_first_call_is_seen(run, name):
    model = Model()
    for way in [WAYS_IN[name](tensor) for tensor in (model.weight, model.scale)]:
        run(model, 20)
        poke(way)
        run(model)


def test_by_default_a_write_through_a_bare_address_is_seen():
    run, model = runner(), Model()
    for array in (raw(model.weight), raw(model.scale)):
        run(model, 20)
        poke(array)
        run(model)


def test_a_write_through_a_bare_address_is_seen_once_it_is_counted(run):
    model = Model()
    scale = raw(model.scale)
    settle(run, model)
    poke(scale)
    torch.autograd.graph.increment_version(model.scale)
    run(model)


def test_work_is_kept_again_after_a_change_and_freed_with_the_model(run):
    gc.collect()
    start, model = GlobalCounters.mem_used, Model()
    settle(run, model)
    assert GlobalCounters.mem_used > start
    model.load_state_dict(Model().state_dict())
    assert run(model) > KERNELS_LEFT
    settle(run, model)
    del model
    gc.collect()
    assert GlobalCounters.mem_used == start


def test_a_watched_model_copies_saves_and_trains_in_its_own_memory(run):
    model, file = Model(), io.BytesIO()
    address = model.weight.data_ptr()
    settle(run, model)
    run(twin := copy.deepcopy(model), 3)
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert torch.equal(torch.load(file)["weight"], twin.weight)
    model(torch.randn(2, 256)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    run(model)
    assert model.weight.data_ptr() == address


def test_inference_tensors_have_no_counter_and_are_seen_to_change(run):
    with torch.inference_mode():
        model = Model()
        settle(run, model)
        poke(model.weight)
        run(model)


@needs_cuda
def test_casts_under_autocast_are_kept_on_a_gpu_and_graphs_see_new_weights(run):
    model = torch.nn.Linear(256, 256).cuda()
    compiled, x = torch.compile(model, backend=backend, options={"freezing": True}), torch.randn(64, 256, device="cuda")

    def check():
        before = GlobalCounters.kernel_count
        torch.testing.assert_close(compiled(x), expected(), rtol=0.05, atol=0.05)
        return GlobalCounters.kernel_count - before

    def expected():
        return torch.nn.functional.linear(x, model.weight.clone(), model.bias.clone())

    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        counts = [check() for _ in range(4)]
        assert counts[-1] < counts[0]
        with torch.cuda.graph(forward := torch.cuda.CUDAGraph()):
            captured = compiled(x)
        with torch.cuda.graph(update := torch.cuda.CUDAGraph()):
            model.weight.mul_(-1)
        for _ in range(3):
            for _ in range(20):
                check()
            update.replay()
            check()
            forward.replay()
            torch.testing.assert_close(captured, expected(), rtol=0.05, atol=0.05)
