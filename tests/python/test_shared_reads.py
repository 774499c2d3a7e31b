"""Ops take the values that shared memory has when they are called."""

import numpy as np
import pytest

from tinsmith import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, function, grad, nn, scan, vmap

SMALL, LARGE = 8, 512  # a square matrix of float32 that is copied, and one that is not


@pytest.fixture(autouse=True)
def on_the_cpu():
    with Context(DEV="CPU"):
        yield


def imported(size):
    array = np.zeros((size, size), np.float32)
    return array, Tensor.from_dlpack(array)


def exported(size):
    x = Tensor.zeros(size, size).contiguous()
    return np.from_dlpack(x), x


def wrapped(size):
    array = np.zeros((size, size), np.float32)
    return array, Tensor.from_blob(array.ctypes.data, array.shape, device="CPU")


def read_only(size):
    array = np.zeros((size, size), np.float32)
    view = array.T
    view.flags.writeable = False
    return array, Tensor.from_dlpack(view)


PROGRAMS = {
    "map": lambda x: x + 1,
    "reduction": lambda x: x.sum(1),
    "lookup": lambda x: x[Tensor([1, 3])],
    "slice": lambda x: x[2:5].T * 2,
    "symbolic slice": lambda x: (x[: Variable("n", 1, 8).bind(3)] * 2).sum(0),
    "several results": lambda x: x[:2].sort()[0],
    "write": lambda x: Tensor.ones(*x.shape).contiguous().add_(x),
    "scan": lambda x: scan(lambda total, row: (total + row, None), x[0] * 0, x)[0],
    "vmap": lambda x: vmap(lambda row: row.square().sum())(x),
    "grad": lambda x: grad(lambda v: v.square().sum())(x),
    "call": lambda x: function(precompile=True)(lambda v: v.max(0))(x),
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("name", PROGRAMS)
def test_lazy_results_outlast_a_refill(name, size):
    (array, x), program, results = imported(size), PROGRAMS[name], []
    for value in (1, 2, 3):
        array[...] = value
        results.append(program(x))
    array[...] = -1
    for value, result in zip((1.0, 2.0, 3.0), results):
        np.testing.assert_array_equal(result.numpy(), program(Tensor.full((size, size), value).realize()).numpy())


@pytest.mark.parametrize("share", [exported, wrapped, read_only])
def test_every_way_to_share(share):
    array, x = share(SMALL)
    total = 0
    for value in (1, 2, 3):
        array[...] = value
        total = total + x.mean()
    assert total.item() == 6


def test_a_write_shows_in_the_array_at_once():
    array, x = imported(SMALL)
    before = x * 1
    x += 2
    x[0] = 5.0
    assert array[:2, 0].tolist() == [5, 2]
    array[...] = 7
    assert (before.max().item(), x.min().item()) == (0, 7)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_gradients_add_up_over_refills(size):
    array, x = imported(size)
    w = Tensor.ones(size, requires_grad=True)
    for value in (1, 2, 4):
        array[...] = value
        (x.square() @ w + x @ w).mean().backward()
    array[...] = 0
    np.testing.assert_allclose(w.grad.numpy(), 21 + 7)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_gradient_that_is_taken_after_the_refills(size):
    array, x = imported(size)
    w, losses = Tensor.ones(size).contiguous().realize(), []
    for value in (1, 2, 4):
        array[...] = value
        losses.append((x @ w).mean() + x.max() * w.sum())
    array[...] = 0
    np.testing.assert_allclose(sum(losses).gradient(w)[0].numpy(), 7 + 7)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_shared_tensors_and_their_views_get_gradients(size):
    array, x = imported(size)
    array[...] = 3
    view = x[0].unsqueeze(0).expand(2, size)
    (view.square().sum() + x.square().sum()).backward()
    array[...] = 0
    assert (view.grad.mean().item(), x.grad[0, 0].item(), x.grad[1, 0].item()) == (6, 18, 6)


@pytest.mark.parametrize("jit", [False, True])
def test_shared_weights_train_as_others_do(jit):
    def train(weights):
        optimizer = nn.optim.Adam(weights, lr=0.001)

        def step(x):
            optimizer.zero_grad()
            loss = ((x @ weights[0]).tanh() @ weights[1]).square().mean().backward()
            optimizer.step()
            return loss

        run = TinyJit(step) if jit else step
        with Context(TRAINING=1):
            return [run(Tensor.ones(2, LARGE).contiguous()).item() for _ in range(4)]

    arrays = list(np.random.default_rng(0).normal(0, 0.05, (2, LARGE, LARGE)).astype(np.float32))
    own = [Tensor(array) for array in arrays]
    np.testing.assert_allclose(train([Tensor.from_dlpack(array) for array in arrays]), train(own), rtol=1e-4)
    np.testing.assert_allclose(arrays[0], own[0].numpy(), atol=1e-4)


def peak_bytes(run):
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    run()
    return GlobalCounters.mem_peak - before


def test_a_large_operand_is_not_copied_and_a_large_result_is_not_stored():
    array, x = imported(2 * LARGE)
    vector = Tensor.ones(2 * LARGE).contiguous().realize()
    assert peak_bytes(lambda: (x[Tensor([3, 1])] + x.sum(0)).relu().realize()) < array.nbytes / 8
    with Context(NO_GRAD=1):
        assert peak_bytes(lambda: (x @ vector).relu().realize()) < array.nbytes / 8
    points = x[:, :8]
    assert peak_bytes(lambda: (points[:, None] - points[None]).abs().max().realize()) < array.nbytes / 8


def test_a_jitted_function_reads_shared_memory_in_place():
    array, x = imported(LARGE)
    total = TinyJit(lambda v: (v * 2 + 1).sum(1))
    for value in (1, 2, 3):
        array[...] = value
        assert peak_bytes(lambda: total(x)) < array.nbytes / 8
        assert total(x)[0].item() == LARGE * (2 * value + 1)


@pytest.mark.parametrize("size", [SMALL, 4 * LARGE])
def test_a_refill_on_cuda_comes_after_the_ops_before_it(size):
    if "CUDA" not in Device.get_available_devices():
        pytest.skip("needs CUDA")
    torch = pytest.importorskip("torch")
    buffer = torch.zeros(size, size, device="cuda")
    x, results = Tensor.from_dlpack(buffer), []
    for value in range(20):
        buffer.fill_(value)
        results.append((x.max(1), (x + 1).min()))
    assert [(a.mean().item(), b.item()) for a, b in results] == [(value, value + 1) for value in range(20)]
