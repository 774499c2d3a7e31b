"""What each rank runs for test_distributed.py. The arguments are a folder, and the names of the functions."""

import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

from tinsmith import Context, CustomKernel, GlobalCounters, Tensor, TinyJit, distributed, dtypes, function, nn

distributed.init()
RANK, SIZE = distributed.rank(), distributed.world_size()
RANKS, CHECKPOINT = distributed.ranks(), Path(sys.argv[1], "model.safetensors")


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


def refused(compute, message, kind=RuntimeError):
    try:
        compute()
    except kind as error:
        assert message in str(error), error
    else:
        raise SystemExit("no error")


def disagreement():
    refused(distributed.all_reduce(Tensor.ones(2 + RANK)).realize, "disagree")
    for pair in (("float64", "float32"), ("float16", "float32"), ("int8", "int64")):
        for op in (distributed.all_reduce, distributed.reduce_scatter, distributed.all_gather, distributed.broadcast):
            refused(op(Tensor.ones(2, dtype=pair[RANK])).realize, "disagree")
    for op in (distributed.all_gather, distributed.reduce_scatter):
        refused(op(Tensor.ones(2, 4).transpose(0, RANK), RANK).realize, "disagree")
        op(Tensor.ones(2, 4), (1, -1)[RANK]).realize()
    refused(distributed.all_reduce(Tensor.ones(2), ("sum", "mean")[RANK]).realize, "disagree")
    refused(distributed.broadcast(Tensor.ones(2), RANK).realize, "disagree")
    pair = [distributed.all_reduce(Tensor([1.0])), distributed.all_reduce(Tensor([2.0]))]
    refused(pair[RANK].realize, "disagree")
    split = Tensor(values(0)).shard(RANKS, 0).realize()
    refused(split.numpy if RANK else split.sum().item, "lies on all ranks")
    assert distributed.all_reduce(Tensor([1.0])).item() == SIZE


def early_exit():
    if RANK == 0:
        refused(distributed.all_reduce(Tensor([1.0])).realize, "another rank has exited")


def shares():
    x = Tensor(values(0))
    np.testing.assert_array_equal(distributed.own_share(x, 1).numpy(), np.split(values(0), SIZE, 1)[RANK])
    Tensor.manual_seed(5)
    alone = Tensor.rand(6).tolist()
    distributed.seed_each_rank(5)
    draws = distributed.all_gather(Tensor.rand(1, 6)).tolist()
    assert draws[0] == alone and len(set(map(tuple, draws))) == SIZE
    distributed.seed_each_rank(5)
    assert Tensor.rand(6, device=RANKS).shard(RANKS, 0).tolist() == alone
    if SIZE > 1:
        refused(lambda: distributed.own_share(Tensor.ones(7)), "evenly", ValueError)


def sharding():
    from test_random_sharding import compare

    compare(range(60), SIZE)
    own = values(RANK)
    for whole in (Tensor(own).shard(RANKS), Tensor(own, RANKS), Tensor(own).to(RANKS).shard(RANKS, 1)):
        np.testing.assert_array_equal(whole.numpy(), values(0))
    parts = np.concatenate([np.split(values(rank), SIZE, 1)[rank] for rank in range(SIZE)], 1)
    np.testing.assert_array_equal(Tensor(own).shard(RANKS, 1).numpy(), parts)
    np.testing.assert_array_equal(Tensor(own).shard(RANKS, 1).shard(("CPU:1", "CPU:2"), 0).numpy(), parts)
    assert Tensor.arange(SIZE + 1).clone()[1:].shard(RANKS, 0).sum().item() == sum(range(SIZE + 1))
    assert np.isnan(Tensor([1, 2, 3, 4, 5, np.nan]).shard(RANKS, 0).max().item())
    flags = Tensor([False] * 5 + [True]).shard(RANKS, 0)
    assert (flags.any().item(), flags.all().item(), flags.sum().item(), flags.half().sum().item()) == (
        True,
        False,
        1,
        1,
    )
    assert Tensor.ones(6, 0).shard(RANKS, 0).sum(0).tolist() == []
    assert distributed.all_reduce(Tensor.ones(0)).tolist() == []

    before = GlobalCounters.mem_used
    large = Tensor.ones(600, 1024).shard(RANKS, 0).realize()
    assert GlobalCounters.mem_used - before == large.nbytes() // SIZE


class Training:
    """A small model, whose gradients fill several buckets."""

    def __init__(self, style, normalize=False):
        Tensor.manual_seed(0) if style == "alone" else distributed.seed_each_rank(0)
        self.layers = [nn.Linear(6, 24), nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 5)]
        self.norm = nn.BatchNorm(24) if normalize else lambda x: x
        self.style, parameters = style, nn.state.get_parameters([self.layers, self.norm])
        for tensor in parameters if style in ("copied weights", "split weights") else ():
            tensor.shard_(RANKS)
        if style == "split weights":
            distributed.split_across_ranks(parameters)
        self.optimizer = nn.optim.LAMB(parameters, 0.01, weight_decay=0.1)
        if style in ("averaged", "split state"):
            distributed.copy_from_first_rank(parameters)
        if style == "split state":
            distributed.split_state(self.optimizer)

    def step(self, x, y):
        on_ranks, averages = self.style.endswith("weights"), self.style in ("averaged", "split state")
        x, y = (t.shard(RANKS, 0) if on_ranks else distributed.own_share(t) if averages else t for t in (x, y))
        hidden = function(checkpoint=self.style == "split weights")(lambda layer, x: layer(x).tanh())
        x = self.norm(self.layers[0](x).tanh())
        for layer in self.layers[1:-1]:
            x = hidden(layer, x)
        self.optimizer.zero_grad()
        loss = (self.layers[-1](x) - y).square().mean().backward()
        if averages:
            distributed.average_gradients(self.optimizer.params)
            loss = distributed.all_reduce(loss, "mean")
        return loss.realize(*self.optimizer.schedule_step())

    @Context(TRAINING=1, BUCKET_KB=2)
    def run(self, steps):
        step = TinyJit(self.step)
        return [step(Tensor(values(i, (12, 6))), Tensor(values(i, (12, 5), 1))).item() for i in steps]


def training():
    for normalize, styles in ((False, ("averaged", "split state")), (True, ("copied weights", "split weights"))):
        alone = Training("alone", normalize).run(range(4))
        for style in styles:
            np.testing.assert_allclose(Training(style, normalize).run(range(4)), alone, rtol=1e-4, err_msg=style)
    moments = Training("split state").optimizer.m
    assert [t.uop.axis for t in moments[-2:]] == ([1, None] if SIZE > 1 else [None, None])


def steps_of(compute, *arguments):
    """What DEBUG=2 prints."""
    with tempfile.TemporaryFile("w+") as log, Context(DEBUG=2):
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            compute(*arguments)
        finally:
            os.dup2(stderr, 2)
        log.seek(0)
        return log.read()


def overlap():
    for style in ("averaged", "copied weights"):
        model = Training(style)
        model.run([0])
        names = re.findall(r"\b(all_reduce|wait|contraction)", steps_of(model.run, [1]))
        assert 2 < names.count("all_reduce") < len(model.optimizer.params), names
        assert "contraction" in names[names.index("all_reduce") : names.index("wait")], names


def failure_during_an_exchange():
    def fail(out):
        raise KeyError("the callback failed")

    total = distributed.all_reduce(Tensor.ones(1 << 18))
    refused(lambda: total.realize(CustomKernel("fail", host=fail)(Tensor.empty(1))), "callback failed", KeyError)
    assert total.sum().item() == SIZE << 18


def killed_after_a_checkpoint():
    model = Training("split state")
    model.run(range(2))
    distributed.save_checkpoint(model.optimizer, CHECKPOINT)
    model.run([2])
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    distributed.save_checkpoint(model.optimizer, CHECKPOINT)


def resuming():
    alone = Training("alone").run(range(5))
    for style in ("split state", "split weights"):
        model = Training(style)
        distributed.load_checkpoint(model.optimizer, CHECKPOINT)
        np.testing.assert_allclose(model.run(range(2, 5)), alone[2:], rtol=1e-4)

    state = {"lr": Tensor([7.0]), "params": [Tensor.ones(3)]}
    refused(lambda: distributed.load_checkpoint(state, CHECKPOINT), "of shape (24, 6)", ValueError)
    assert state["lr"].item() == 7
    refused(lambda: distributed.load_checkpoint(state, CHECKPOINT.with_name("absent")), "absent", OSError)
    refused(lambda: distributed.save_checkpoint(model.optimizer, CHECKPOINT / "inside"), "cannot write", OSError)


for name in sys.argv[2:]:
    globals()[name]()
print("done", flush=True)
