"""Sharing memory with NumPy and PyTorch."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tinsmith import Tensor, dtypes
from tinsmith.dtype import _to_torch_dtype

VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[::-1], lambda x: x[1, 2], lambda x: x[:0]]


@pytest.mark.parametrize("view", VIEWS)
def test_views_cross_both_ways(view):
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(Tensor.from_dlpack(np.asarray(view(array))).numpy(), view(array))
    np.testing.assert_array_equal(torch.from_dlpack(view(Tensor(array))).cpu().numpy(), view(array))


@pytest.mark.parametrize("dtype", dtypes.all)
def test_every_dtype_crosses(dtype):
    theirs = torch.from_dlpack(Tensor([0, 1], dtype=dtype))
    assert theirs.dtype is _to_torch_dtype(dtype)
    assert Tensor.from_dlpack(theirs).tolist() == [0, 1]


def test_memory_is_shared():
    array = np.zeros(4, np.float32)
    tensor = Tensor.from_dlpack(array)
    tensor.assign(tensor + 1).realize()
    assert array.tolist() == [1] * 4
    assert np.shares_memory(np.from_dlpack(tensor), array)
    assert not np.shares_memory(np.from_dlpack(tensor, copy=True), array)


def test_read_only_memory_is_not_written():
    array = np.zeros(4, np.float32)
    array.flags.writeable = False
    tensor = Tensor.from_dlpack(array)
    assert not np.from_dlpack(tensor).flags.writeable
    assert tensor.assign(2).tolist() == [2] * 4 and not array.any()


def test_misaligned_memory():
    array = np.ndarray(3, np.int32, np.arange(13, dtype=np.uint8), offset=1)
    assert Tensor.from_dlpack(array).tolist() == array.tolist()


def test_each_side_keeps_the_memory_alive_and_then_lets_go():
    array = np.arange(4.0)
    source = weakref.ref(array)
    shared = np.from_dlpack(Tensor.from_dlpack(array))
    del array
    gc.collect()
    assert source() is not None and shared.tolist() == [0, 1, 2, 3]
    del shared
    Tensor(0)
    assert source() is None


def test_older_capsule_is_consumed_once():
    capsule = Tensor([1, 2]).__dlpack__()
    assert Tensor.from_dlpack(capsule).tolist() == [1, 2]
    with pytest.raises(TypeError, match="unused"):
        Tensor.from_dlpack(capsule)


def test_a_dtype_that_is_missing_is_an_error():
    with pytest.raises(TypeError, match="no dtype"):
        Tensor.from_dlpack(torch.zeros(2, 2, dtype=torch.half).view(torch.complex32))


@pytest.mark.parametrize("view", [lambda x: x.flip(0), lambda x: x.T.reshape(-1)])
def test_copy_false_never_copies(view):
    x = Tensor.ones(2, 3, device="CPU")
    assert np.shares_memory(np.from_dlpack(x.T, copy=False), np.from_dlpack(x))
    with pytest.raises(BufferError, match="copy is False"):
        view(x).__dlpack__(max_version=(1, 1), copy=False)


@pytest.mark.parametrize("device, stream", [((1, 0), None), ((2, 0), 1)])
def test_a_producer_on_cuda_is_asked_to_order_its_work_before_ours(device, stream):
    class Producer:
        def __dlpack_device__(self):
            return device

        def __dlpack__(self, stream=None):
            self.stream = stream
            return np.ones(1).__dlpack__()

    producer = Producer()
    assert Tensor.from_dlpack(producer).item() == 1 and producer.stream == stream


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
def test_an_import_waits_for_pytorchs_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.zeros(1000, device="cuda")
        for count in range(1, 5):  # only the first waits for a compile
            torch.cuda._sleep(200_000_000)
            theirs += 1
            assert Tensor.from_dlpack(theirs).min().item() == count
