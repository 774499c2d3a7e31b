"""Loops that add up or keep their losses hold a bounded number of batches."""

import contextlib
import gc

import numpy as np
import pytest

from tinsmith import Context, GlobalCounters, Tensor, nn

BATCH = np.ones((64, 256), "f")  # a sixteenth of the limit
STEPS = 150


@pytest.fixture(autouse=True)
def small_limit():
    gc.collect()
    with Context(HISTORY_MB=1):
        yield


def add_up(total, loss):
    total[0] += loss


def rebind(total, loss):
    total[0] = total[0] + loss


READS = {"item": Tensor.item, "realize": Tensor.realize, "unread": lambda x: x}
BATCHES = {"uploaded": lambda: Tensor(BATCH), "realized": lambda: (Tensor(BATCH) * 1).realize()}


@pytest.mark.parametrize("keep", [add_up, rebind, list.append])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize(
    "has_optimizer, batch, mode",
    [
        (False, "uploaded", contextlib.nullcontext),
        (True, "uploaded", contextlib.nullcontext),
        (True, "realized", contextlib.nullcontext),
        (True, "uploaded", lambda: Context(TRAINING=1, NO_GRAD=1)),
    ],
)
def test_evaluation_is_flat(keep, read, has_optimizer, batch, mode):
    model, kept, peak = nn.Linear(256, 2), [0], 0
    if has_optimizer:
        nn.optim.SGD(nn.state.get_parameters(model))
    each = model(Tensor(BATCH)).square().mean().item()
    before = GlobalCounters.mem_used
    with mode():
        for _ in range(STEPS):
            keep(kept, model(BATCHES[batch]()).square().mean())
            read(kept[-1])
            peak = max(peak, GlobalCounters.mem_used - before)
    assert peak < 36 * BATCH.nbytes
    assert sum(loss.item() for loss in kept if isinstance(loss, Tensor)) == pytest.approx(STEPS * each, rel=1e-4)


def test_a_batch_that_is_written_into_one_buffer_is_not_kept():
    w, x, total = Tensor(BATCH[0], requires_grad=True), Tensor(BATCH), 0
    before = GlobalCounters.mem_used
    for _ in range(STEPS):
        total += (x.assign(Tensor(BATCH)).realize() * w).mean()
    assert GlobalCounters.mem_used - before < 36 * BATCH.nbytes and total.item() == STEPS


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_graph_that_was_too_large_says_so(read):
    w, total = Tensor(BATCH[0], requires_grad=True), 0
    for _ in range(60):
        read(total := total + (Tensor(BATCH) * w).mean())
    with pytest.raises(RuntimeError, match="HISTORY_MB"):
        total.gradient(w)


def test_training_keeps_what_backward_will_need():
    w = Tensor(BATCH[0], requires_grad=True)
    with Context(TRAINING=1):
        total = sum((Tensor(BATCH) * w).sum() for _ in range(30))
    assert total.gradient(w)[0].tolist() == [30 * 64] * 256


def test_even_training_has_a_limit():
    w, total, before = Tensor(BATCH[0], requires_grad=True), 0, GlobalCounters.mem_used
    with Context(TRAINING=1, INTERPRET=1):
        for _ in range(600):
            total += (Tensor(BATCH) * w).max()
    assert GlobalCounters.mem_used - before < 450 * BATCH.nbytes


def test_data_that_is_held_anyway_counts_for_nothing():
    weights, batches = [Tensor(BATCH).half() for _ in range(40)], [Tensor(BATCH) for _ in range(40)]
    x = Tensor([1.0])
    total = sum((weight * x).mean() for weight in weights)
    for batch in batches:
        (total := total + (batch * x).mean()).item()
    [Tensor(BATCH) for _ in range(10)]
    assert total.gradient(x)[0].item() == 80


def test_weights_that_are_rebound_keep_no_earlier_steps():
    data, weight = Tensor(BATCH).realize(), Tensor([1.0], requires_grad=True)
    before = GlobalCounters.mem_used
    with Context(HISTORY_MB=64):
        for _ in range(20):
            ((data + Tensor(BATCH)) * weight).mean().backward()
            weight = (weight - 0.125 * weight.grad).realize().requires_grad_()
    assert weight.item() == -4
    assert GlobalCounters.mem_used - before < 3 * BATCH.nbytes
