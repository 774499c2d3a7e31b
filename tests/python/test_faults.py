"""Bad data raises, on each kind of device, and leaves everything else as it was."""

import math
import threading

import numpy as np
import pytest

from tinsmith import Context, Device, Tensor, TinyJit, Variable, function, nn
from tinsmith.transforms import vmap


@pytest.fixture(params=["CPU", "CHERRY", "CL", "CUDA"])
def device(request):
    try:
        Device[request.param]
    except RuntimeError:
        pytest.skip(f"needs {request.param}")
    return request.param


def table(device=None):
    return Tensor(np.arange(15, dtype="f").reshape(5, 3), device=device).realize()


def write(x, i):
    x[i] = 1.0
    return x


USES = {
    "gather": lambda x, i: x.gather(0, i.reshape(-1, 1)),
    "getitem": lambda x, i: x[i],
    "setitem": write,
    "embedding": lambda x, i: x.embedding(i),
    "one_hot": lambda x, i: i.one_hot(5),
    "scatter": lambda x, i: x.scatter(0, i.reshape(-1, 1), 1.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i.reshape(-1, 1), x, "sum"),
    "cross_entropy": lambda x, i: x.T.cross_entropy(i),
    "sparse_categorical_crossentropy": lambda x, i: x.T.sparse_categorical_crossentropy(i),
    "nll_loss": lambda x, i: x.T.nll_loss(i, x[:, 0]),
}


@pytest.mark.parametrize("op", USES)
@pytest.mark.parametrize("bad", [5, -6, 1 << 32, -(1 << 62)])
def test_the_error_names_the_op_the_value_and_the_bound(op, bad):
    with pytest.raises(IndexError, match=f"{op}: index {bad} is out of bounds for an axis of size 5"):
        USES[op](table(), Tensor([0, bad, 4], dtype="int64")).tolist()


def test_positions_that_are_allowed():
    x = table()
    assert x[Tensor([-5, -1]), Tensor([-3, 2])].tolist() == [0, 14]
    assert x.T.cross_entropy(Tensor([-100, 4, -100])).item() == pytest.approx(
        x.T[1:2].cross_entropy(Tensor([4])).item()
    )
    assert x.T.nll_loss(Tensor([7, 1, 7]), x[:, 1], ignore_index=7).item() == -4
    assert x[Tensor([], dtype="int32")].shape == (0, 3)
    with pytest.raises(IndexError, match="index 3 .* size 3"):
        x[Tensor([0]), Tensor([3])].tolist()  # inside the two axes together


def test_zeros_on_request():
    x, i = table(), Tensor([1, 5, -1])
    assert x.embedding(i, out_of_range="ignore")[:, 0].tolist() == [3, 0, 0]
    assert x[:, 0].gather(0, i, out_of_range="ignore").tolist() == [3, 0, 0]
    assert i.one_hot(2, out_of_range="ignore").tolist() == [[0, 1], [0, 0], [0, 0]]
    assert x[:, 0].scatter(0, i, -1.0, out_of_range="ignore").tolist() == [0, -1, 6, 9, 12]
    assert x[:, 0].scatter(0, i, 1.0, "add", out_of_range="ignore").tolist() == [0, 4, 6, 9, 12]
    assert nn.Embedding(5, 2, out_of_range="ignore")(i)[1:].tolist() == [[0, 0], [0, 0]]


def test_every_position_is_checked_whatever_is_read():
    ids = np.zeros(5000, "int32")
    ids[4321] = 9
    with Context(INTERPRET=0), pytest.raises(IndexError, match="index 9"):
        (table()[Tensor(ids)][0] * 2).tolist()


@pytest.mark.parametrize("weights", [[1, -1], [1, math.nan], [1, math.inf], [0, 0]])
@pytest.mark.parametrize("count", [1, 2])
def test_weights_that_are_no_distribution(weights, count):
    with pytest.raises(ValueError, match="multinomial"):
        Tensor([[0.5, 0.5], weights]).multinomial(count).tolist()


def test_a_faulted_result_stays_an_error_and_the_others_stay_good(device):
    x = table(device)
    before, bad, beside = x[Tensor([1], device=device)].realize(), x[Tensor([7], device=device)], x + 1
    derived = bad * 2
    with pytest.raises(IndexError):
        bad.realize(beside)
        derived.realize()
        Device[device].synchronize()
    for use in (bad.tolist, derived.tolist, (bad + 1).tolist, bad.to("CPU").tolist, bad.numpy):
        with pytest.raises(IndexError, match="index 7"):
            use()
    assert (before.tolist(), beside[0].tolist()) == ([[3, 4, 5]], [1, 2, 3])
    del derived
    assert bad.assign(x[:1]).tolist() == [[0, 1, 2]]


def test_a_write_with_a_bad_position_is_left_out(device):
    x, count = table(device), Tensor([0], device=device).realize()
    x[Tensor([0, 5], device=device)] = -1.0
    count += 1
    with pytest.raises(IndexError):
        x.realize(count).tolist()
    assert (x.tolist(), count.item()) == (table().tolist(), 1)


def test_a_bad_batch_costs_a_jitted_model_nothing(device):
    def train(batches):
        w, errors = table(device) / 8, 0
        optimizer = nn.optim.Adam([w], lr=0.1)

        @TinyJit
        @Context(TRAINING=1)
        def step(ids, labels):
            optimizer.zero_grad()
            loss = w.embedding(ids).cross_entropy(labels).backward()
            return loss.realize(*optimizer.schedule_step())

        for batch in batches:
            try:
                step(*(Tensor(each, device=device) for each in batch)).item()
            except IndexError:
                errors += 1
        return w.tolist(), errors

    good, bad_id, bad_label = ([0, 1], [2, 0]), ([5, 1], [2, 0]), ([0, 1], [3, 0])
    assert train([bad_id, good, good, good, bad_label, bad_id, good]) == (train([good] * 4)[0], 3)


def test_a_fault_outlasts_many_runs_without_a_wait(device):
    x = table(device)
    look_up = TinyJit(lambda i: x[i])
    results = []
    with pytest.raises(IndexError, match="index 8"):
        for i in range(70):
            results.append(look_up(Tensor([8 if i == 3 else 1], device=device)))
        Device[device].synchronize()
    assert all(result.tolist() == [[3, 4, 5]] for i, result in enumerate(results) if i != 3)


def test_a_fault_is_raised_to_its_own_thread(device):
    x, launched, read, outcome = table(device), threading.Event(), threading.Event(), []

    def cause():
        try:
            x[Tensor([9], device=device)].realize()
            launched.set()
            read.wait(30)
            Device[device].synchronize()
        except IndexError:
            outcome.append("raised")
        launched.set()

    thread = threading.Thread(target=cause)
    thread.start()
    launched.wait(30)
    try:
        assert x[Tensor([1], device=device)].tolist() == [[3, 4, 5]]
    finally:
        read.set()
        thread.join()
    assert outcome == ["raised"]


def gradient(x, i):
    return x[i].sum().gradient(x)[0]


def precompiled(x, i):
    return function(lambda x, i: x[i] + 1, precompile=True)(x, i)


def nested(x, i):
    return (
        function(lambda x, i: precompiled(x, i) * x[i // 2], checkpoint=True, precompile=True)(x, i)
        .sum()
        .gradient(x)[0]
    )


def mapped(x, i):
    return vmap(lambda one: x[one])(i)


def sharded(x, i):
    devices = ("CPU:1", "CPU:2")
    return precompiled(x.shard(devices), i.shard(devices, 0)) + x.shard(devices)[i.shard(devices, 0) // 2]


@pytest.mark.parametrize("transformed", [gradient, precompiled, nested, mapped, sharded])
def test_transforms_keep_the_check(transformed):
    assert np.isfinite(transformed(table("CPU"), Tensor([1, 4], device="CPU")).numpy()).all()
    with pytest.raises(IndexError, match="index 6"):
        transformed(table("CPU"), Tensor([1, 6], device="CPU")).tolist()


def test_a_symbolic_bound():
    x, i = table(), Tensor([3]).realize()
    look_up = TinyJit(lambda n: x[:n][i])
    assert [look_up(Variable("n", 1, 5).bind(n))[0, 0].item() for n in (4, 5, 4)] == [9, 9, 9]
    with pytest.raises(IndexError, match="index 3 .* size 2"):
        look_up(Variable("n", 1, 5).bind(2)).tolist()


@pytest.mark.parametrize("ends", [[3, 2], [-1, 5], [2, 6]])
def test_groups_that_fall_or_overrun_raise(ends):
    with pytest.raises(ValueError, match="grouped_matmul"):
        table().grouped_matmul(Tensor.ones(2, 3, 4), Tensor(ends)).tolist()


def test_a_histogram_cannot_span_an_infinity():
    with pytest.raises(ValueError, match="histc"):
        Tensor([1.0, math.inf]).histc().tolist()
