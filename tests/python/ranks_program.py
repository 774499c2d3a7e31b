"""What each rank runs for test_distributed.py. The argument names the function."""

import os
import signal
import sys

import numpy as np

from tinsmith import Tensor, TinyJit, distributed, dtypes

distributed.init()
RANK, SIZE = distributed.rank(), distributed.world_size()


def values(rank, shape=(2, 6), seed=0):
    return np.random.default_rng([rank, seed]).standard_normal(shape).astype(np.float32)


def check(op, reference):
    """`reference` maps all ranks' inputs to one rank's output. It is linear, so its gradient comes from unit inputs."""
    x = Tensor(values(RANK))
    y = op(x)
    inputs = [values(rank) for rank in range(SIZE)]
    (gradient,) = (y * Tensor(values(RANK, y.shape, 1))).sum().gradient(x)
    np.testing.assert_allclose(y.numpy(), reference(inputs, RANK), atol=1e-5)
    expected = []
    for unit in np.eye(12).reshape(12, 2, 6):
        probe = [unit * (rank == RANK) for rank in range(SIZE)]
        expected.append(sum((reference(probe, rank) * values(rank, y.shape, 1)).sum() for rank in range(SIZE)))
    np.testing.assert_allclose(gradient.numpy().ravel(), expected, atol=1e-5)


def collectives():
    check(distributed.all_reduce, lambda xs, rank: sum(xs))
    check(lambda x: distributed.all_reduce(x.T, "mean"), lambda xs, rank: sum(xs).T / SIZE)
    check(lambda x: distributed.all_gather(x, 1), lambda xs, rank: np.concatenate(xs, 1))
    check(lambda x: distributed.reduce_scatter(x, -1), lambda xs, rank: np.split(sum(xs), SIZE, 1)[rank])
    check(lambda x: distributed.broadcast(x, SIZE - 1), lambda xs, rank: xs[-1])
    for dtype in (dtypes.bool, dtypes.uint8, dtypes.int64, dtypes.bfloat16, dtypes.float64):
        assert distributed.all_reduce(Tensor([1, 0]).cast(dtype)).tolist() == [SIZE, 0]
        assert distributed.all_gather(Tensor([1]).cast(dtype)).tolist() == [1] * SIZE

    step = TinyJit(lambda x: distributed.all_reduce(x * 2).realize())
    for i in range(4):
        assert step(Tensor([RANK + i])).item() == sum(2 * (rank + i) for rank in range(SIZE))


def refused(compute, message):
    try:
        compute()
    except RuntimeError as error:
        assert message in str(error), error
    else:
        raise SystemExit("no error")


def disagreement():
    refused(distributed.all_reduce(Tensor.ones(2 + RANK)).realize, "disagree")
    refused(distributed.all_reduce(Tensor.ones(2, dtype="float64" if RANK else "float32")).realize, "disagree")
    pair = [distributed.all_reduce(Tensor([1.0])), distributed.all_reduce(Tensor([2.0]))]
    refused(pair[RANK].realize, "disagree")
    assert distributed.all_reduce(Tensor([1.0])).item() == SIZE


def early_exit():
    if RANK == 0:
        refused(distributed.all_reduce(Tensor([1.0])).realize, "another rank has exited")


def killed():
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    distributed.all_reduce(Tensor([1.0])).realize()


globals()[sys.argv[1]]()
print("done", flush=True)
