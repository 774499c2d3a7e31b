"""Work on weights that have not changed is done once, and never shows a stale value."""

import gc
import threading

import numpy as np
import pytest

from tinsmith import Context, GlobalCounters, Tensor, TinyJit, Variable, _core, dtypes, nn, scan

rng = np.random.default_rng(0)


def draw(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def given(*shape):
    return Tensor(draw(*shape)).realize()


def memory():
    gc.collect()
    return GlobalCounters.mem_used


def kernels_of(function):
    before = GlobalCounters.kernel_count
    function()
    return GlobalCounters.kernel_count - before


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


on_cpu = pytest.mark.skipif(Tensor([1.0]).device != "CPU", reason="only the CPU packs operands")
PRODUCTS = {
    "linear": ((40, 256), (200, 256), lambda x, w: x @ w.T),
    "deep and ragged": ((20, 1500), (1500, 70), lambda x, w: (x @ w).relu()),
    "batched": ((3, 24, 200), (3, 200, 130), lambda x, w: x @ w),
    "convolution": ((1, 80, 7, 7), (72, 80, 3, 3), lambda x, w: x.conv2d(w, padding=1)),
    "part of a weight": ((40, 256), (300, 256), lambda x, w: x @ (2 * w[50:250]).T),
    "bfloat16": ((40, 256), (200, 256), lambda x, w: (x.bfloat16() @ w.bfloat16().T).float()),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_gives_the_same_bits_and_its_weight_reads_back(name):
    x_shape, w_shape, product = PRODUCTS[name]
    x, values = draw(*x_shape), draw(*w_shape)
    w = Tensor(values).realize()
    with Context(INTERPRET=0):
        results = [product(Tensor(x), w).numpy() for _ in range(3)]
    assert all(np.array_equal(each, results[0]) for each in results)
    assert np.array_equal(w.numpy(), values)


@pytest.mark.parametrize("size", [int, Variable("n", 1, 64).bind], ids=["plain", "variable"])
def test_a_copy_of_a_changing_part_of_a_weight_is_not_kept(size):
    values = draw(64)
    w = Tensor(values, device="CPU").realize()
    for n in (3, 4, 5, 6, 7, 30):
        with Context(INTERPRET=0):
            close((w[: size(n)].to("CPU:1") * Tensor([2.0], device="CPU:1")).numpy(), 2 * values[:n])


@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit])
def test_what_depends_on_weights_alone_runs_once(wrap):
    w = given(200, 256)
    layer = wrap(lambda x: (x @ (w / w.square().sum(1, keepdim=True).sqrt()).T).realize())
    counts = [kernels_of(lambda: layer(given(40, 256))) for _ in range(4)]
    assert counts[0] > 1 and counts[-1] == 1


def test_an_argument_is_no_constant():
    x, w = given(40, 256), given(256, 200)
    layer = TinyJit(lambda x: (x.softmax().contiguous() @ w).realize())
    assert [kernels_of(lambda: layer(x)) for _ in range(5)][-1] == 2


def by_a_jit(w, values):
    write = TinyJit(lambda values: w.assign(values).realize())
    for each in (values * 0, values * 2, values):
        write(Tensor(each))


def by_rows(w, values):
    w[:7] = Tensor(values[:7])
    w[7:] = Tensor(values[7:])


def through_dlpack(w, values):
    np.from_dlpack(w)[:] = values


WRITES = [
    lambda w, values: w.assign(Tensor(values)),
    lambda w, values: w.replace(Tensor(values)),
    lambda w, values: w.assign(w * 0 + Tensor(values)).realize(),
    lambda w, values: nn.state.load_state_dict({"w": w}, {"w": Tensor(values)}, verbose=False),
    by_a_jit,
    by_rows,
    pytest.param(through_dlpack, marks=on_cpu),
]


@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit])
@pytest.mark.parametrize("write", WRITES)
def test_every_write_is_seen(write, wrap):
    w, v = given(200, 256), given(200, 256)
    layer = wrap(lambda x: (x @ w.T + x @ v.tanh().T).realize())
    x = draw(40, 256)
    for _ in range(2):
        for _ in range(8):
            layer(Tensor(x))
        a, b = draw(200, 256), draw(200, 256)
        write(w, a)
        write(v, b)
        close(layer(Tensor(x)).numpy(), x @ a.T + x @ np.tanh(b).T)


@on_cpu
@pytest.mark.parametrize("is_ours", [False, True])
def test_shared_memory_is_never_trusted(is_ours):
    w = given(200, 256) if is_ours else Tensor.from_dlpack(array := draw(200, 256))
    array = np.from_dlpack(w) if is_ours else array
    x = draw(40, 256)
    for i in range(5):
        array[100 + i, 77] += 1
        close((Tensor(x) @ w.T).numpy(), x @ array.T)


@on_cpu
def test_a_model_holds_its_weights_once_for_any_batch_and_frees_them():
    start = memory()
    weights = [given(256, 256) for _ in range(8)]

    def run(rows):
        x = given(rows, 256)
        for w in weights:
            x = (x @ w).tanh()
        x.realize()

    held = memory()
    with Context(NO_GRAD=1, CONSTANTS_MB=1):
        assert [kernels_of(lambda: run(24)) for _ in range(3)] == [8, 16, 8]  # the second run packs
        for rows in (24, 36, 36, 24):
            run(rows)
            assert memory() == held
    weights.clear()
    assert memory() == start


def test_copies_stay_under_the_cap_and_go_with_their_weights():
    start = memory()
    weights = [given(256, 256) for _ in range(8)]
    held, x = memory(), draw(48, 256)
    expected = sum(x @ np.tanh(w.numpy()).T for w in weights)
    with Context(NO_GRAD=1, CONSTANTS_MB=1):
        for _ in range(4):
            close(sum(Tensor(x) @ w.tanh().T for w in weights).numpy(), expected)
    assert held < memory() <= held + (1 << 20)
    weights.clear()
    assert memory() <= start  # the cap may also drop what earlier tests have left


@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit])
def test_training_keeps_nothing_even_while_it_accumulates_gradients(wrap):
    w = Tensor(draw(200, 256), requires_grad=True).realize()
    optimizer = nn.optim.SGD([w], 0.01)
    w.grad = w.zeros_like().contiguous().realize()

    @wrap
    def accumulate(x):
        (x @ w.tanh().T).square().mean().backward()
        w.grad.realize()

    counts = set()
    with Tensor.train():
        for _ in range(3):
            counts |= {kernels_of(lambda: accumulate(given(40, 256))) for _ in range(4)}
            optimizer.step()
    assert len(counts) == 1


def test_symbolic_rows_share_one_packed_weight():
    values, x = draw(200, 256), draw(64, 256)
    w = Tensor(values).realize()
    layer = TinyJit(lambda x, n: (x[:n] @ w.T).sum(0).realize())
    for n in (5, 64, 33, 1, 17):
        close(layer(Tensor(x), Variable("n", 1, 64).bind(n)).numpy(), (x[:n] @ values.T).sum(0))


def test_a_loop_keeps_the_work_on_its_weights_but_starts_its_carry_anew():
    w, start, x = draw(256, 256) / 16, draw(32, 256), draw(3, 32, 256)
    weight, first = Tensor(w).realize(), Tensor(start).realize()
    for row in x:
        start = np.tanh(start @ np.sin(w).T + row)
    for _ in range(3):
        last, _ = scan(lambda h, row: ((h @ weight.sin().T + row).tanh(), row), first * 1, Tensor(x))
        close(last.numpy(), start)


def test_threads_read_a_weight_while_others_multiply_by_it():
    values, x = draw(200, 256), draw(40, 256)
    w, wrong = Tensor(values).realize(), []

    def work(reads):
        for i in range(100):
            if not np.allclose((Tensor(x) @ w.T).numpy(), x @ values.T, atol=1e-3):
                wrong.append(i)
            if reads and i % 40 == 5 and not np.array_equal(w.numpy(), values):
                wrong.append(i)

    threads = [threading.Thread(target=work, args=(i == 0,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@on_cpu
def test_an_executable_refuses_constants_that_do_not_fit():
    x, w = (_core.param(i, (8, 8), dtypes.float32, "CPU") for i in range(2))
    executable = _core.executable("CPU", [x, w], [x @ w], 0, [])
    for slot, constant, error in [
        (2, Tensor.from_dlpack(draw(8, 8)), IndexError),
        (1, Tensor.from_dlpack(draw(8, 7)), ValueError),
        (1, given(8, 8), ValueError),
    ]:
        with pytest.raises(error, match="executable_bind"):
            _core.executable_bind(executable, [slot], [constant])
