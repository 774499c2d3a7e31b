"""Kernels that are planned for many threads: long rows in parts, shared panels, and small kernels side by side."""

import numpy as np
import pytest

from tinsmith import Context, Tensor, TinyJit

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def many_threads():
    with Context(DEV="CPU", NUM_CPU_THREADS=12, INTERPRET=0):
        yield


@pytest.fixture
def computed(capfd):
    """Gives a tensor's values, once its source shows that it took the schedule with that note."""

    def computed(tensor, note):
        with Context(DEBUG=4):
            values = tensor.numpy()
        assert note in capfd.readouterr().err
        return values

    return computed


def draw(*shape, dtype=np.float32):
    return (rng.standard_normal(shape) * 100).astype(dtype)


@pytest.mark.parametrize(
    "shape, axis, dtype",
    [((2_000_003,), 0, np.float32), ((3, 700_001), 1, np.int64), ((200_001, 11), 0, np.float64)],
)
def test_a_long_running_sum(computed, shape, axis, dtype):
    x = draw(*shape, dtype=dtype)
    expected = np.cumsum(x, axis, dtype=np.float64).astype(dtype)
    np.testing.assert_allclose(computed(Tensor(x).cumsum(axis), "scan in parts"), expected, rtol=1e-6, atol=1e-6)


def test_a_long_running_maximum_carries_a_nan(computed):
    x = draw(1_000_001) - 1000
    x[900_000] = np.nan
    np.testing.assert_array_equal(computed(Tensor(x).cummax(0)[0], "scan in parts"), np.maximum.accumulate(x))


@pytest.mark.parametrize("shape, dtype", [((100_003,), np.float32), ((2, 50_001), np.int64)])
def test_a_long_sort_is_stable_for_any_keys(computed, shape, dtype):
    x = draw(*shape, dtype=dtype)
    np.testing.assert_array_equal(computed(Tensor(x).argsort(), "sort in buckets"), np.argsort(x, kind="stable"))
    for keys in (x * 0, np.sort(x), np.sort(x)[..., ::-1].copy(), np.sign(x)):
        np.testing.assert_array_equal(Tensor(keys).argsort().numpy(), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("how, function, dtype", [("sum", np.add, np.float32), ("amax", np.maximum, np.int32)])
def test_many_updates_of_a_small_table(computed, how, function, dtype):
    table, values, places = draw(301, dtype=dtype), draw(500_001, dtype=dtype), rng.integers(300, size=500_001)
    got = computed(Tensor(table).scatter_reduce(0, Tensor(places), Tensor(values), how), "a table for each part")
    function.at(table, places, values)
    np.testing.assert_allclose(got, table, rtol=1e-4, atol=0.1)


@pytest.mark.parametrize("rows, width", [(2_200_003, 1), (100_001, 24)])
def test_the_last_write_to_a_large_table_wins(computed, rows, width):
    table, values, places = draw(rows, width), draw(300_001, width), rng.integers(rows, size=300_001)
    index = Tensor(places)[:, None].expand(-1, width)
    got = computed(Tensor(table).scatter(0, index, Tensor(values)), "scatter by owners")
    table[places] = values
    np.testing.assert_array_equal(got, table)


@pytest.mark.parametrize(
    "rows, depth, columns, note",
    [(700, 1500, 150, "shared panels"), (40, 9001, 70, "split-K"), (333, 300, 500, "GEMM")],
)
def test_a_product_for_many_threads(computed, rows, depth, columns, note):
    a, b = draw(rows, depth) / 100, draw(columns, depth) / 100
    np.testing.assert_allclose(computed((Tensor(a) @ Tensor(b).T).relu(), note), np.maximum(a @ b.T, 0), atol=2e-3)


def test_a_convolution_and_its_gradients_agree_with_one_thread():
    x, w = Tensor(draw(5, 70, 9, 11) / 100), Tensor(draw(90, 70, 3, 3) / 100)

    def results():
        y = x.conv2d(w, padding=1)
        return [each.numpy() for each in (y, *y.square().sum().gradient(x, w))]

    with Context(NUM_CPU_THREADS=1):
        expected = results()
    for got, wanted in zip(results(), expected):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


def test_small_kernels_side_by_side_keep_the_order_of_reads_and_writes():
    arrays = [draw(2000 + 16 * i) / 100 for i in range(6)]
    tensors = [Tensor(each).realize() for each in arrays]

    @TinyJit
    def step():
        sums = [each.cumsum(0).tanh().contiguous() for each in tensors]
        for i, each in enumerate(tensors):
            each.assign(each / 2 + sums[i].flip(0) + sums[i - 1][7])
        Tensor.realize(*tensors)

    for _ in range(6):
        step()
        sums = [np.tanh(np.cumsum(each, dtype=np.float64)) for each in arrays]
        arrays = [each / 2 + sums[i][::-1] + sums[i - 1][7] for i, each in enumerate(arrays)]
        for tensor, array in zip(tensors, arrays):
            np.testing.assert_allclose(tensor.numpy(), array, atol=1e-2)
        arrays = [each.numpy() for each in tensors]
