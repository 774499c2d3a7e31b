"""Tensor as a Python object: construction, reading, operators, subscripts, copies and errors."""

import copy
import gc
import inspect
import pickle

import numpy as np
import pytest

from tinsmith import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes
from tinsmith.dtype import _from_np_dtype, _to_np_dtype, can_lossless_cast, least_upper_dtype, truncate
from tinsmith.uop.ops import smax, smin


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        (3, dtypes.weakint, 3),
        (2.5, dtypes.weakfloat, 2.5),
        (True, dtypes.bool, True),
        ([], dtypes.float32, []),
        ([[], []], dtypes.float32, [[], []]),
        ([True, False], dtypes.bool, [True, False]),
        ([True, 2], dtypes.int32, [1, 2]),
        (((1, 2), [3, 4.5]), dtypes.float32, [[1, 2], [3, 4.5]]),
        (b"ab", dtypes.uint8, [97, 98]),
        (np.float16(1.5), dtypes.float16, 1.5),
        ([np.int64(1), np.int64(2)], dtypes.int32, [1, 2]),
        ([np.array([1.0]), np.array([2.0])], dtypes.float32, [[1], [2]]),
        (np.arange(6).reshape(2, 3).T[::-1], dtypes.int64, [[2, 5], [1, 4], [0, 3]]),
        (np.array([1, 256], ">i2"), dtypes.int16, [1, 256]),
    ],
)
def test_construction_infers_the_dtype(data, dtype, values):
    tensor = Tensor(data)
    assert (tensor.dtype, tensor.tolist()) == (dtype, values)


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        ([1.7, -2.7], "int32", [1, -2]),
        ([300, -1], "uint8", [44, 255]),
        ([2**64 - 1], "uint64", [2**64 - 1]),
        ([2, 0], "bool", [True, False]),
        ([0.1, 1e10], "half", [0.0999755859375, float("inf")]),
        ([0.1], "bfloat16", [0.10009765625]),
        ([0.1], "fp8e4m3", [0.1015625]),
        (b"\x01\x02", "int16", [513]),
        (np.array([2.5]), "int8", [2]),
    ],
)
def test_construction_converts_to_a_dtype(data, dtype, values):
    assert Tensor(data, dtype=dtype).tolist() == values


@pytest.mark.parametrize(
    ("data", "error"), [([[1], [2, 3]], ValueError), ([1, [2]], ValueError), (["a"], RuntimeError), ({1}, RuntimeError)]
)
def test_bad_data_is_refused(data, error):
    with pytest.raises(error):
        Tensor(data)


def test_a_list_that_holds_itself_is_refused():
    data = []
    data.append(data)
    with pytest.raises(ValueError, match="nested"):
        Tensor(data)


def test_data_is_copied_in_and_out():
    array = np.ones(3, np.float32)
    tensor = Tensor(array)
    array[0] = 5
    tensor.numpy()[1] = 7
    assert tensor.tolist() == [1, 1, 1]


def test_a_disk_tensor_writes_to_its_file(tmp_path):
    path = tmp_path / "bytes"
    Tensor([1, 0, 2, 0, 3, 0], dtype="uint8").to(f"disk:{path}")
    words = Tensor(path, dtype="int16")
    before = words.to("CPU")
    assert (words.device, words[1:].device, (words + 1).tolist()) == (f"DISK:{path}", f"DISK:{path}", [2, 3, 4])

    words[::2] = 7
    Tensor.empty(8, device=f"disk:{path}", dtype="uint8")[5:7].bitcast("int16").assign([0x0908])
    words[::2].assign(0).realize()
    assert path.read_bytes() == bytes([7, 0, 2, 0, 7, 8, 9, 0]) and before.tolist() == [1, 2, 3]
    with pytest.raises(FileNotFoundError):
        Tensor(tmp_path / "missing")


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.all if dtype.fmt])
def test_numpy_round_trip(dtype):
    array = np.array([[0, 1], [1, 0]], _to_np_dtype(dtype))
    assert _from_np_dtype(array.dtype) is dtype
    np.testing.assert_array_equal(np.asarray(Tensor(array)), array, strict=True)
    item = Tensor(array)[0, 1].item()
    assert item == 1 and type(item) is type(array[0, 1].item())


def test_numbers_are_weak_on_either_side():
    x = Tensor([4], dtype="int8")
    assert [(each.dtype, each.item()) for each in (x + 1, 10 - x, np.int64(2) * x)] == [
        (dtypes.int8, v) for v in (5, 6, 8)
    ]
    assert (np.array([1], np.int8) + x).tolist() == [5]
    assert x.sub(10, reverse=True).item() == 6
    assert (Tensor([1.0]) * 2**70).item() == 2.0**70


def test_in_place_operators_write_through_views():
    x = Tensor([1.0, 2.0, 3.0])
    tail = alias = x[1:]
    tail *= 10
    assert tail is alias and x.tolist() == [1, 20, 30]
    tail %= 7
    assert tail.tolist() == [6, 2] and x.tolist() == [1, 20, 30]


def test_other_objects_are_not_operands():
    assert (Tensor([1]) == None) is False  # noqa: E711
    with pytest.raises(TypeError):
        Tensor([1]) + "a"
    with pytest.raises(TypeError):
        bool(Tensor([1]))


@pytest.mark.parametrize(
    "key",
    [np.int64(1), (..., None, -1), slice(-(10**30), 10**30), slice(None, None, -2), [0, -1], ([1], slice(None), [2, 0])]
    + [np.array([True, False]), [True, False], [], (), True],
)
def test_subscripts_read_and_write_as_in_numpy(key):
    array = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    tensor = Tensor(array)
    np.testing.assert_array_equal(tensor[key].numpy(), array[key], strict=True)
    tensor[key] = array[key] = -1
    np.testing.assert_array_equal(tensor.numpy(), array)


@pytest.mark.parametrize(("key", "error"), [(3, IndexError), (1.0, IndexError), (slice(1.0, 2), TypeError)])
def test_bad_subscripts(key, error):
    with pytest.raises(error):
        Tensor([1, 2, 3])[key]


def test_arguments_bind_as_in_python():
    x = Tensor.ones(2, 3)
    assert x.reshape(3, 2).shape == x.reshape((3, 2)).shape == x.reshape(shape=[3, -1]).shape == (3, 2)
    assert x.shrink((None, None)).shape == (2, 3) and x[0].reshape(None).shape == (3,)
    assert Tensor.zeros(shape=(2,)).shape == (2,)
    assert Tensor.stack([x, x]).shape == x.stack(x).shape == (2, 2, 3)
    assert str(inspect.signature(x.sum)) == "(axis=None, keepdim=False, dtype=None)"
    for call in (lambda: x.sum(0, axis=0), lambda: x.sum(axes=0), x.cast, lambda: x.relu(1), lambda: x.sum(0.5)):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(ValueError, match="'none', 'tanh'"):
        x.gelu("other")


def test_an_error_does_not_outlive_its_call():
    with pytest.raises(IndexError, match="axis 5"):
        Tensor.ones(2).sum(5)
    with pytest.raises(IndexError, match="do not broadcast"):
        Tensor.ones(2) + Tensor.ones(3)
    assert Tensor.ones(2).grad is None


def test_grad_accumulates_and_keeps_its_identity():
    x = Tensor([1.0, 2.0])
    (x * x).sum().backward()
    x.sum().backward()
    assert x.grad is x.grad and x.grad.tolist() == [3, 5]
    x.grad = None
    assert x.grad is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), Tensor.clone])
def test_copies_are_separate_and_keep_state(duplicate):
    x = Tensor([[1.0, 2.0]], dtype="bfloat16").is_param_(False)
    x.grad = x * 2
    y = duplicate(x)
    x.assign(0)
    assert (y.tolist(), y.dtype, y.is_param, y.grad.tolist()) == ([[1, 2]], dtypes.bfloat16, False, [[2, 4]])


def test_memory_goes_with_the_last_reference():
    gc.collect()
    before = GlobalCounters.mem_used
    x = Tensor(np.zeros(1 << 16, np.float32)).realize()
    assert GlobalCounters.mem_used >= before + (1 << 18)
    del x
    assert GlobalCounters.mem_used == before


def test_symbolic_shape():
    length = Variable("length", 1, 8).bind(3)
    part = Tensor.ones(8)[:length]
    assert part.shape == (length,) and part.max_shape == (8,) and part.sum().item() == 3
    assert type(Tensor.arange(length)) is Tensor
    assert part.tolist() == [1, 1, 1]


def test_default_dtypes_follow_the_context():
    with Context(DEFAULT_FLOAT="half", DEFAULT_INT=dtypes.int64):
        assert (Tensor([1.0]).dtype, Tensor.ones(1).dtype, Tensor([1]).dtype) == (dtypes.half, dtypes.half, dtypes.long)
    assert dtypes.default_float is dtypes.float32


def test_dtype_facts():
    assert least_upper_dtype(dtypes.uint8, dtypes.int8, dtypes.bool) is dtypes.int16
    assert (dtypes.int8.min, dtypes.uint16.max, dtypes.finfo(dtypes.bfloat16)) == (-128, 65535, (8, 7))
    assert can_lossless_cast(dtypes.int16, dtypes.float32) and not can_lossless_cast(dtypes.int32, dtypes.float32)
    assert truncate[dtypes.uint8](300) == 44
    assert pickle.loads(pickle.dumps(dtypes.half)) is dtypes.float16


def test_positions_past_two_to_the_31_never_wrap():
    count = 2**31 + 10
    numbers = Tensor.arange(count)
    assert Tensor([1, count]).tolist() == [1, count]
    assert numbers[[count - 3, -2]].tolist() == [count - 3, count - 2]
    for op in (numbers.argsort, numbers.float().multinomial, lambda: Tensor.randperm(count)):
        with pytest.raises(NotImplementedError, match="too long for int32"):
            op()


def test_a_tensor_without_a_buffer_is_a_constant_for_any_device():
    ones = Tensor.ones(2, 2, buffer=False)
    assert (ones.device, ones.dtype) == (None, dtypes.weakfloat)
    assert (Tensor([1.0, 2.0], device="CPU:1").half() + ones).tolist() == [[2, 3], [2, 3]]
    assert Tensor([1]).zeros_like(buffer=False).device is None
    ones[0, 0] = 5
    assert ones.tolist() == [[5, 1], [1, 1]]


@pytest.mark.parametrize("interpret", [0, 1])
@pytest.mark.parametrize("realized", [False, True])
def test_a_bitcast_of_the_same_size_is_a_view(interpret, realized):
    expected = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    with Context(INTERPRET=interpret):
        x = Tensor(expected).realize() if realized else Tensor(expected / 2) * 2
        bits = x.bitcast("int32")
        before = bits + 0
        for values, words in ((x, bits), (expected, expected.view(np.int32))):
            words += 1 << 23
            words.T[1:, 0] = 0x40400000
            values[1] *= -1
        assert before.tolist() == np.arange(1, 7, dtype=np.float32).view(np.int32).reshape(2, 3).tolist()
        assert x.tolist() == expected.tolist() == [[2, 3, 3], [-8, -10, -12]]
        assert bits.tolist() == np.from_dlpack(bits.to("CPU")).tolist() == expected.view(np.int32).tolist()


@pytest.mark.parametrize("interpret", [0, 1])
@pytest.mark.parametrize(("real", "word", "nan"), [("float16", "uint16", 0x7C01), ("float32", "uint32", 0x7F800001)])
def test_bits_written_into_floats_stay_as_they_are(interpret, real, word, nan):
    with Context(INTERPRET=interpret):
        bits = Tensor.zeros(3, dtype=real).realize().bitcast(word)
        bits[0] = nan
        bits[2] = 1
        assert bits.realize().tolist() == [nan, 0, 1]


def test_a_bitcast_keeps_its_dtype_when_its_source_gets_a_device():
    counted = Tensor.arange(-1, 2)
    unsigned = counted.bitcast("uint32")
    counted -= 1
    assert (unsigned.dtype, unsigned.tolist()) == (dtypes.uint32, [2**32 - 2, 2**32 - 1, 0])
    assert Tensor(1.0, dtype="float32").expand(2).bitcast("int32").tolist() == [0x3F800000] * 2


def test_floats_in_a_storage_of_integers_are_trained_under_the_jit():
    raw = Tensor(np.float32([1, 2]).view(np.int32))
    weight = raw.bitcast("float32")

    @TinyJit
    def step():
        weight.grad = None
        weight.square().sum().backward()
        weight.assign(weight - weight.grad / 4)
        return weight.bitcast("uint32")

    results = [step().numpy().view(np.float32).tolist() for _ in range(4)]
    assert results == [[0.5**i, 2 * 0.5**i] for i in range(1, 5)]
    assert raw.numpy().view(np.float32).tolist() == results[-1]


def test_no_gradient_passes_through_bits():
    x = Tensor([1.0, 2.0])
    y = x * 3
    y.bitcast("int32")[0] = 0
    assert y.sum().gradient(x)[0].tolist() == [0, 3]
    assert (y.bitcast("int32").bitcast("float32") * x).sum().gradient(x)[0].tolist() == [0, 6]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_write_through_a_bitcast_reaches_every_shard(axis):
    x = Tensor.zeros(4, 2).shard(("CPU:1", "CPU:2"), axis).realize()
    x.bitcast("int32")[1:3] = 0x3F800000
    assert x.tolist() == [[0, 0], [1, 1], [1, 1], [0, 0]]


def test_a_broadcast_bitcast_moves_between_devices():
    bits = Tensor([1.0]).expand(8, 2).bitcast("int32").shard(("CPU:1", "CPU:2"), 0)
    assert (bits + 1).tolist() == [[0x3F800001] * 2] * 8


def test_a_store_node_writes_through_a_bitcast():
    x = Tensor([0.0, 2.0]).realize()
    Tensor(x.uop.after(x.bitcast("int32")[:1].uop.store(Tensor([0x3F800000]).uop))).realize()
    assert x.tolist() == [1, 2]


def test_an_assignment_to_a_bitcast_of_another_size_reaches_its_source():
    raw = Tensor.zeros(6, dtype="uint8").realize()
    raw[2:].bitcast("int32").assign(Tensor([258]))
    assert raw.tolist() == [0, 0, 2, 1, 0, 0]
    other = Tensor.zeros(4, dtype="uint8").realize()
    other.bitcast("int32").bitcast("float32").assign(Tensor([1.0]))
    assert other.tolist() == [0, 0, 128, 63]
    raw.bitcast("int16").replace(Tensor([1, 2, 3], dtype="int16")).assign(7)
    assert raw.tolist() == [0, 0, 2, 1, 0, 0]


def test_writes_through_any_dense_view_reach_the_disk(tmp_path):
    x = Tensor.zeros(4, dtype="uint8").to_(f"disk:{tmp_path / 'x'}")
    x.split(2)[1].unsqueeze(0).assign(7)
    Tensor.ones(2, dtype="uint8", device=f"disk:{tmp_path / 'y'}")
    assert [list((tmp_path / name).read_bytes()) for name in "xy"] == [[0, 0, 7, 7], [1, 1]]


@pytest.mark.parametrize("interpret", [0, 1])
def test_fp8_keeps_finite_values_finite(interpret):
    x = Tensor([1e6, -1e6, float("inf"), -2.0] * 8)
    with Context(INTERPRET=interpret):
        narrow = [x.cast(dtype).contiguous() for dtype in dtypes.fp8s]
        got = Tensor.stack([each[:4].float().cat(each[3::4].repeat(4).max(keepdim=True)) for each in narrow]).numpy()
    tops = [(448, np.nan), (57344, np.inf), (240, np.nan), (57344, np.nan)]
    np.testing.assert_array_equal(got, [[top, -top, infinity, -2, -2] for top, infinity in tops])


def test_pixels_labels_and_windows_in_the_forms_that_programs_use():
    pixels = Tensor([0, 250], dtype="uint8").lerp(Tensor([255, 0], dtype="uint8"), Tensor([0.25, 0.5]))
    assert (pixels.dtype, pixels.tolist()) == (dtypes.uint8, [64, 125])
    logits, labels = Tensor.arange(12.0).reshape(2, 2, 3), Tensor([0, 1, 2, 2])
    losses = [logits.sparse_categorical_crossentropy(each).item() for each in (labels, labels.reshape(2, 2))]
    assert losses[0] == losses[1]
    assert Tensor.arange(5)._pool((2,), 2, 2).tolist() == [[0, 2], [2, 4]]
    assert Tensor.stack([labels, labels], 1).pad((None, (0, 1)), 9)[1].tolist() == [1, 1, 9]


def test_helpers_for_symbolic_integers():
    n = Variable("n", 0, 16, multiple_of=4)
    assert (smax(n, 20), smin([n, 0]), (n - n).ssimplify(), (2 * n).variables()) == (20, 0, 0, [n])
    with pytest.raises(ValueError, match="multiple of 4"):
        n.bind(6)


def test_no_failure_lingers_to_spoil_a_later_call():
    assert Tensor(3.0).sort()[0].item() == 3
    assert Tensor([1.0]).grad is None


def test_rows_come_in_reverse():
    assert [row.tolist() for row in reversed(Tensor([[1, 2], [3, 4]]))] == [[3, 4], [1, 2]]


def test_the_slope_of_leaky_relu_can_be_trained():
    slope = Tensor([0.5, 0.25])
    y = Tensor([[-2.0, -4.0], [3.0, -8.0]]).leaky_relu(slope)
    assert (y.tolist(), y.sum().gradient(slope)[0].tolist()) == ([[-1, -1], [3, -2]], [-2, -12])
