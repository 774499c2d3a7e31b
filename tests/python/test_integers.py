"""Integers whose width the library picks are right or an error."""

import numpy as np
import pytest

from tinsmith import Tensor, dtypes

BIG, TOP = 1_700_000_000_000, 2**31 - 1


def check(x, dtype, values):
    assert (x.tolist(), x.dtype) == (values, dtype)


def test_many_narrow_integers_add_up_in_64_bits():
    check(Tensor(np.full((1, 1), 200, "uint8")).expand(4000, 9000).sum(), dtypes.uint64, 7_200_000_000)
    sound = Tensor(np.full(70_000, -32768, "int16"))
    check(sound.sum(), dtypes.int64, -32768 * 70_000)
    check(sound.cumsum(0)[-1], dtypes.int64, -32768 * 70_000)
    check(sound[:1000].sum(), dtypes.int32, -32768 * 1000)


TOTALS = {
    "sum": lambda x: x.sum(),
    "cumsum": lambda x: x.cumsum(0)[-1],
    "prod": lambda x: x.prod(),
    "cumprod": lambda x: x.cumprod(0)[-1],
    "matmul": lambda x: x.dot(x),
    "einsum": lambda x: Tensor.einsum("i,i", x, x),
    "conv": lambda x: x.reshape(1, 1, -1).conv2d(x.reshape(1, 1, -1)).reshape(()),
    "conv_transpose": lambda x: x.reshape(1, -1, 1).conv_transpose2d(x.reshape(-1, 1, 1)).reshape(()),
}


@pytest.mark.parametrize("op", TOTALS)
@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.uint32])
def test_a_total_keeps_its_dtype_or_raises(op, dtype):
    small = {"sum": 9, "cumsum": 9, "prod": 24, "cumprod": 24}.get(op, 29)
    check(TOTALS[op](Tensor([2, 3, 4], dtype=dtype)), dtype, small)
    with pytest.raises(ValueError, match=f"{op}: a result does not fit in {dtype.tin_name}"):
        TOTALS[op](Tensor([TOP, TOP, 7], dtype=dtype)).item()


def test_totals_at_the_edges():
    check(Tensor([TOP, TOP, -TOP]).sum(), dtypes.int32, TOP)
    check(Tensor([2**30] * 9 + [0]).prod(), dtypes.int32, 0)
    check(Tensor([TOP, 1]).sum(dtype="int32"), dtypes.int32, -TOP - 1)  # as asked
    check(Tensor([TOP, TOP]).mean(), dtypes.float32, 2.0**31)
    for wraps in (Tensor([2**16] * 4).prod(), Tensor([16, 16], dtype="uint8").dot(Tensor([8, 8], dtype="uint8"))):
        with pytest.raises(ValueError, match="does not fit"):
            wraps.item()


def test_numbers_past_32_bits_are_int64():
    x = Tensor([1, 2])
    check(Tensor(BIG) + 1, dtypes.int64, BIG + 1)
    check(Tensor(2**30) * 4, dtypes.int64, 2**32)
    check(Tensor.full((1,), BIG), dtypes.int64, [BIG])
    check(Tensor.stack(Tensor(BIG), Tensor(1)), dtypes.int64, [BIG, 1])
    check(x + BIG, dtypes.int64, [BIG + 1, BIG + 2])
    check(x.cast("uint8") * 2**31, dtypes.int64, [2**31, 2**32])
    check(BIG // x, dtypes.int64, [BIG, BIG // 2])
    check((x > 1).where(BIG, 0), dtypes.int64, [0, BIG])
    check(x.clamp(-BIG, BIG), dtypes.int64, [1, 2])
    check(x.pad((0, 1), value=BIG), dtypes.int64, [1, 2, BIG])
    check(x == 2**32 + 1, dtypes.bool, [False, False])
    check(Tensor([2**63, 1]), dtypes.uint64, [2**63, 1])


def test_random_integers_have_room_for_their_bounds():
    check(Tensor.randint(2, low=BIG, high=BIG + 1), dtypes.int64, [BIG, BIG])
    check(Tensor.randint(1, low=2**31 - 1, high=2**31), dtypes.int32, [2**31 - 1])
    check(Tensor(7, dtype="uint64").keyed_randint((1,), -BIG, -BIG), dtypes.int64, [-BIG])


def test_a_number_yields_to_a_type_that_holds_it():
    x = Tensor([1, 2], dtype="uint32")
    check(x ^ 0xFFFFFFFF, dtypes.uint32, [2**32 - 2, 2**32 - 3])
    check(x.cast("uint64") * BIG, dtypes.uint64, [BIG, 2 * BIG])
    check(x * Tensor(2**31).cast("int64"), dtypes.int64, [2**31, 2**32])
    check(Tensor([2.0**-24], dtype="float16") * 2**32, dtypes.float16, [256])
    x[0] = 2**32 - 1
    check(x, dtypes.uint32, [2**32 - 1, 2])


def test_a_divisor_or_a_limit_does_not_wrap():
    pixels = Tensor([200], dtype="uint8")
    assert [each.item() for each in (pixels % 256, pixels // 300, pixels.minimum(300), pixels.maximum(-1))] == [
        200,
        0,
        200,
        200,
    ]


@pytest.mark.parametrize(
    "store",
    [
        lambda x: Tensor([BIG], dtype="int32"),
        lambda x: Tensor(2**31, dtype="int32"),
        lambda x: Tensor([2**64]),
        lambda x: Tensor([2**63, -1]),
        lambda x: Tensor.full((2,), BIG, dtype="int32"),
        lambda x: x.full_like(BIG),
        lambda x: x.const_like(BIG),
        lambda x: x.assign(BIG),
        lambda x: x.__setitem__(0, BIG),
        lambda x: x.scatter(0, Tensor([0]), BIG),
    ],
)
def test_a_number_that_does_not_fit_is_refused(store):
    with pytest.raises(ValueError, match="does not fit"):
        store(Tensor([1, 2]))


@pytest.mark.parametrize(
    "total",
    [
        lambda x: Tensor([0]).scatter_reduce(0, Tensor([0, 0]), x, "sum"),
        lambda x: Tensor([0, 0]).bincount(x),
        lambda x: x.reshape(2, 1).embedding_bag(Tensor([0, 1]), Tensor([0]), mode="sum"),
        lambda x: x.reshape(1, 2).grouped_matmul(Tensor([[[1], [1]]]), Tensor([1])),
        lambda x: x.reshape(1, 2).grouped_matmul(Tensor([[1], [1]]), Tensor([2])),
    ],
)
def test_sums_by_group_fit_or_raise(total):
    check(total(Tensor([TOP - 1, 1])).flatten(), dtypes.int32, [TOP])
    with pytest.raises(ValueError, match="does not fit in int32"):
        total(Tensor([TOP, 1])).tolist()


def test_the_counts_of_a_histogram_fit_or_raise():
    check(Tensor.ones(255, dtype="uint8").histc(1), dtypes.uint8, [255])
    with pytest.raises(ValueError, match="does not fit in uint8"):
        Tensor.ones(256, dtype="uint8").histc(1).tolist()
