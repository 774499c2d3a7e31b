"""Random tensors: their streams and their distributions. Needs only NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Context, GlobalCounters, Tensor, TinyJit, dtypes

N = 40_000


@pytest.fixture(autouse=True)
def seeded():
    Tensor.manual_seed(1337)


def test_the_stream_is_the_one_that_tinygrad_gives():
    assert Tensor.rand(4).tolist() == [0.892863392829895, 0.4005793333053589, 0.7638740539550781, 0.30793440341949463]
    key, counter = Tensor([1, 2], dtype="uint32"), Tensor([0, 0], dtype="uint32")
    assert Tensor.random_bits(key, counter, 3).tolist() == [2804340251, 2492954182, 2733399006]


def test_a_seed_gives_the_same_draws_on_every_device_and_in_any_order_of_reading():
    def draws(device, order):
        Tensor.manual_seed(5)
        drawn = [Tensor.rand(7, device=device), Tensor.randint(3, 3, device=device), Tensor.randperm(9, device=device)]
        return {i: drawn[i].tolist() for i in order}

    with Context(INTERPRET=0):
        assert draws(None, [0, 1, 2]) == draws("INTERP", [2, 0, 1])


def test_repeated_draws_reuse_one_plan():
    for _ in range(4):
        Tensor.rand(5).realize()
    before = GlobalCounters.schedule_count
    for _ in range(20):
        Tensor.rand(5).realize()
    assert GlobalCounters.schedule_count == before


def test_two_devices_do_not_repeat_each_other():
    assert Tensor.rand(4, device="CPU").tolist() != Tensor.rand(4, device="CPU:1").tolist()


def test_jit_replays_continue_the_stream():
    expected = [Tensor.rand(3).tolist() for _ in range(6)]
    draw = TinyJit(lambda: Tensor.rand(3))
    for _ in range(2):
        Tensor.manual_seed(1337)
        assert [draw().tolist() for _ in range(5)] + [Tensor.rand(3).tolist()] == expected


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64])
def test_rand_fills_the_unit_interval(dtype):
    drawn = Tensor.rand(N + 1, dtype=dtype)
    values = drawn.numpy().astype(np.float64)
    assert drawn.dtype == dtype and values.min() >= 0 and values.max() < 1
    assert_allclose(np.histogram(values, 8, (0, 1))[0], N / 8, rtol=0.06)


@pytest.mark.parametrize(
    ("name", "options", "mean", "deviation", "kurtosis"),
    [
        ("randn", {}, 0, 1, 3),
        ("normal", {"mean": 5, "std": 2}, 5, 2, 3),
        ("uniform", {"low": -1, "high": 5}, 2, 3**0.5, 1.8),
        ("scaled_uniform", {}, 0, (3 * N) ** -0.5, 1.8),
        ("glorot_uniform", {}, 0, (2 / 500) ** 0.5, 1.8),
        ("kaiming_uniform", {"a": 1}, 0, 0.05, 1.8),
        ("kaiming_normal", {"a": 1}, 0, 0.05, 3),
        ("randint", {"low": -500, "high": 501}, 0, 289, 1.8),
        ("randint", {"low": -(2**62), "high": 2**62, "dtype": "int64"}, 0, 2**62 / 3**0.5, 1.8),
    ],
)
def test_moments(name, options, mean, deviation, kurtosis):
    standard = (getattr(Tensor, name)(100, 20, 20, **options).numpy().astype(np.float64) - mean) / deviation
    assert_allclose([standard.mean(), standard.std(), np.mean(standard**4) / kurtosis], [0, 1, 1], atol=0.04)


def test_integers_cover_their_range_and_no_more():
    assert_array_equal(np.unique(Tensor.randint(999, low=-3, high=2).numpy()), [-3, -2, -1, 0, 1])
    order = Tensor.randperm(999).tolist()
    assert order != sorted(order) == list(range(999))


def test_multinomial_follows_the_weights():
    weights = Tensor([0.0, 1.0, 0.0, 3.0, 4.0, 0.0])
    shares = [0, 0.125, 0, 0.375, 0.5, 0]
    assert_allclose(np.bincount(weights.multinomial(N, True).numpy(), minlength=6) / N, shares, rtol=0.05)
    distinct = weights.expand(N, 6).multinomial(3).numpy()
    assert_array_equal(np.sort(distinct), np.broadcast_to([1, 3, 4], (N, 3)))
    assert_allclose(np.bincount(distinct[:, 0], minlength=6) / N, shares, rtol=0.05)


def test_dropout_acts_only_in_training_and_its_gradient_uses_the_same_mask():
    x = Tensor.ones(N)
    assert x.dropout(0.25) is x
    with Context(TRAINING=1):
        dropped, nothing = x.dropout(0.25), x.dropout(1)
    (gradient,) = dropped.sum().gradient(x)
    assert_array_equal(gradient.numpy(), dropped.numpy())
    assert_allclose(np.unique(dropped.numpy()), [0, 4 / 3])
    assert_allclose(dropped.numpy().mean(), 1, atol=0.01)
    assert not nothing.numpy().any()


def test_attention_drops_weights_in_training():
    query, value = Tensor.zeros(200, 4), Tensor.eye(200)
    with Context(TRAINING=1):
        weights = query.scaled_dot_product_attention(query, value, dropout_p=0.5).numpy()
    assert_allclose(np.unique(weights), [0, 0.01])
    assert_allclose(weights.sum(), 200, rtol=0.03)


def test_random_bits_are_an_operand_of_a_convolution():
    """Their expression shares so many parts that walking it as a tree never ends."""
    keys, weights = (
        Tensor([2], dtype="uint64").expand(1, 1, 12),
        Tensor.arange(24).cast("uint64").reshape(12, 1, 2).clone(),
    )
    expected = keys.threefry(keys).realize().conv2d(weights, padding=1, dilation=2).tolist()
    assert keys.threefry(keys).conv2d(weights, padding=1, dilation=2).tolist() == expected


def test_uniform_integers_give_zero_no_more_than_its_share():
    counts = np.bincount(Tensor.uniform(N, low=-2, high=2, dtype="int32").numpy() + 2)
    assert_allclose(counts / N, [0.25] * 4, atol=0.01)


def test_the_seed_can_be_read_and_a_mean_can_be_a_tensor():
    assert Tensor._seed == 1337
    assert_allclose(Tensor.normal(N, 2, mean=Tensor([1.0, 5.0])).numpy().mean(0), [1, 5], atol=0.03)


def test_other_draws_agree_with_tinygrad_too():
    def seeded(draw):
        Tensor.manual_seed(1337)
        return draw()

    assert seeded(lambda: Tensor.randint(4096, high=60000)).sum().item() == 123135344
    with Context(DEFAULT_FLOAT="half"):
        assert seeded(lambda: Tensor.uniform(3)).tolist() == [0.4033203125, 0.568359375, 0.3818359375]
    _, second = seeded(lambda: (Tensor.rand(1, device="CPU"), Tensor.rand(2, device="CPU:1")))
    assert second.tolist() == [0.34356677532196045, 0.6420718431472778]
    keys = seeded(lambda: Tensor.rand(N)).numpy()
    assert_array_equal(seeded(lambda: Tensor.randperm(N)).numpy(), keys.argsort(kind="stable"))
    with Context(TRAINING=1):
        seeded(lambda: Tensor.ones(3).dropout(1))
    assert_array_equal(Tensor.rand(N).numpy(), keys)


@pytest.mark.parametrize("draw", [Tensor.rand_like, Tensor.randn_like])
def test_a_draw_like_a_sharded_tensor_is_split_like_it(draw):
    drawn = draw(Tensor.ones(2, 4).shard(("CPU", "CPU:1"), 1))
    Tensor.manual_seed(1337)
    assert drawn.uop.axis == 1
    assert_allclose(drawn.numpy(), draw(Tensor.ones(2, 4, device="CPU")).numpy(), rtol=1e-5)
