"""A first run on a GPU launches its kernels as they are built. Here the last one is a custom kernel that cannot be."""

import numpy as np
import pytest
from test_gpu import gpu  # noqa: F401

from tinsmith import CustomKernel, Tensor, _core, dtypes

BROKEN = CustomKernel("broken", source={"CL": "no program", "CUDA": "no program"})


def test_a_compile_that_fails_after_launches_loses_nothing(gpu):  # noqa: F811
    count, large = Tensor([1.0], device=gpu).realize(), Tensor.ones(1 << 19, device=gpu).contiguous().realize()
    count += 1
    large += (large * count).sum()
    with pytest.raises(RuntimeError, match="could not compile broken"):
        Tensor.realize(count, large, BROKEN(large[:4] + 1, global_size=(1,)))
    assert count.item() == 2 and np.all(large.numpy() == 1 + (1 << 20))


def test_bad_data_that_undone_launches_met_is_forgotten(gpu):  # noqa: F811
    table, positions = Tensor([5.0, 6.0], device=gpu).realize(), Tensor([2], device=gpu).realize()
    for _ in range(70):  # more than there are fault records
        with pytest.raises(RuntimeError, match="could not compile broken"):
            BROKEN(table[positions].contiguous() + 1, global_size=(1,)).realize()
    assert table[positions - 1].tolist() == [6]


def test_the_same_holds_on_pytorchs_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    count = _core.param(0, (5,), dtypes.float32, "CUDA")
    count += 1
    executable = _core.executable("CUDA", [count], [BROKEN(count.exp(), global_size=(1,))], 0, [])
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        theirs, result, workspace = (torch.zeros(size, device="cuda") for size in (5, 5, 4096))
        torch.cuda._sleep(50_000_000)  # the old values are those after this write
        theirs += 7
        addresses = [theirs.data_ptr(), result.data_ptr(), 0, workspace.data_ptr()]
        with pytest.raises(RuntimeError, match="could not compile broken"):
            _core.executable_run(executable, False, addresses, stream.cuda_stream)
        assert theirs.tolist() == [7] * 5
