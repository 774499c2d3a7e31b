"""What lazy tensors keep of the past: for gradients after a read, under the JIT, and in loops that must stay flat."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tinsmith import Context, Tensor, TinyJit, _core, nn


def test_a_dropout_that_was_read_has_the_same_mask_backward():
    Tensor.rand(1).realize()
    x = Tensor.ones(50).realize()
    with Context(TRAINING=1):
        y = x.dropout(0.5).dropout(0.5)
    values = y.numpy()
    Tensor.rand(1).realize()
    y.sum().backward()
    assert_array_equal(x.grad.numpy(), values)


def test_a_write_that_was_read_can_be_differentiated():
    x, w = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    x *= w
    assert x.tolist() == [3, 8]
    x.sum().backward()
    assert w.grad.tolist() == [1, 2]


def test_a_lazy_tensor_is_differentiated_at_the_values_it_read():
    x, w = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    y = x * w
    w.assign(0.0).realize()
    y.sum().backward()
    assert x.grad.tolist() == [3, 4]


def test_an_integer_tensor_is_not_truncated_unnoticed():
    counts = Tensor([1, 2])
    with pytest.raises(TypeError, match="dtype mismatch"):
        counts += 1.5
    assert counts.assign(3.0).tolist() == [3, 3]


def test_a_long_chain_of_reads_is_cut_and_says_so():
    start = Tensor.zeros(1 << 20).realize()
    x, before = start, _core.counters()["memory_used"]
    for step in range(70):
        x = x + 1
        assert x.numpy()[0] == step + 1
    assert _core.counters()["memory_used"] - before < 40 * start.nbytes()
    with pytest.raises(RuntimeError, match="too large to keep"):
        x.sum().gradient(start)
    assert x.sum().gradient(x)[0].numpy()[0] == 1
    x.realize().sum().backward()


@pytest.mark.parametrize("reads_first", [False, True])
def test_training_is_flat_though_every_loss_is_kept(reads_first):
    layer, norm, losses = nn.Linear(64, 64), nn.BatchNorm(64), []
    optimizer = nn.optim.Adam(nn.state.get_parameters([layer, norm]))
    with Context(TRAINING=1):
        for step in range(25):
            optimizer.zero_grad()
            loss = norm(layer(Tensor(np.ones((256, 64), np.float32))).dropout()).square().mean()
            if reads_first:
                loss.item()
            loss.backward()
            optimizer.step()
            losses.append(loss)
            if step == 4:
                before = _core.counters()
    after = _core.counters()
    assert after["memory_used"] - before["memory_used"] < layer.weight.nbytes()
    assert after["schedules"] == before["schedules"]
    assert norm.num_batches_tracked.uop.is_realized and np.isfinite(losses[0].item())


def test_a_gradient_that_was_dropped_says_how_to_keep_it():
    def update_one_by_one(requires_grad):
        a, b = Tensor([1.0, 2.0], requires_grad=True), Tensor([3.0, 4.0], requires_grad=requires_grad)
        (a * b).sum().backward()
        return [each.assign(each - each.grad).tolist() for each in (a, b)]

    with pytest.raises(RuntimeError, match="Set requires_grad"):
        update_one_by_one(None)
    assert update_one_by_one(True) == [[-2, -2], [2, 2]]


@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit])
def test_weights_can_be_updated_one_by_one_with_nothing_switched_on(wrap):
    values = [np.full(256, value) for value in (1.0, 2.0)]
    a, b, batch = *map(Tensor, values), Tensor(np.ones(256))

    @wrap
    def step():
        a.grad = b.grad = None
        (a * b * batch).sum().backward()
        for weight in (a, b):
            weight.assign(weight - 0.125 * weight.grad).realize()
        return a + b

    counters = []
    for _ in range(12):
        values = [values[0] - 0.125 * values[1], values[1] - 0.125 * values[0]]
        assert_array_equal(step().numpy(), sum(values))
        counters.append(_core.counters())
    assert all(counters[-1][name] <= counters[5][name] for name in ("memory_used", "schedules"))


def test_two_optimizers_step_one_after_the_other():
    a, b = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    optimizers = [nn.optim.SGD([each], lr=1.0) for each in (a, b)]
    (a * b).sum().backward()
    with Context(TRAINING=1):
        for optimizer in optimizers:
            optimizer.step()
    assert (a.tolist(), b.tolist()) == ([-2, -2], [2, 2])


def test_weights_that_were_never_realized_are_drawn_at_most_twice():
    weight, x = Tensor.randn(8, 8), Tensor.ones(8).realize()
    results = [(x @ weight).tolist() for _ in range(3)]
    assert weight.uop.is_realized
    np.testing.assert_allclose(results[0], results[2], rtol=1e-5)


def test_gradients_stop_at_the_arguments_of_a_jit():
    outside, inside = Tensor([1.0, 1.0]), Tensor([1.0, 1.0])

    @TinyJit
    def step(x):
        inside.grad = None
        return (x * inside).sum().backward()

    for k in range(5):
        step(outside * Tensor([k, 1.0]))
        assert inside.grad.tolist() == [k, 1]
    assert step.replays == 3
    with pytest.raises(RuntimeError, match="input of a jitted function"):
        outside.grad.tolist()


def test_a_replay_leaves_earlier_draws_lazy_and_unchanged():
    def draws(wrap):
        Tensor.manual_seed(5)
        step, lazy = wrap(lambda: Tensor.rand(2)), []
        for _ in range(5):
            step()
            lazy.append(Tensor.rand(2))
        assert not lazy[3].uop.is_realized
        return [each.tolist() for each in lazy]

    assert draws(TinyJit) == draws(lambda f: f)


def test_threads_that_draw_under_the_jit_never_repeat_a_number():
    weight = Tensor.ones(64, 64).realize()

    def draw(_):
        step = TinyJit(lambda: Tensor.rand(4) + (weight @ weight).sum() * 0)
        return [tuple(step().tolist()) for _ in range(40)]

    with ThreadPoolExecutor(4) as pool:
        draws = [each for run in pool.map(draw, range(4)) for each in run]
    assert len(set(draws)) == len(draws)


def test_a_jit_that_never_replays_stays_right_and_warns_once(capfd):
    scale, x = TinyJit(lambda x, factor: x * factor), Tensor([1.0, 2.0])
    with Context(INTERPRET=1):
        assert all(scale(x, factor).tolist() == [factor, 2 * factor] for factor in range(120))
    assert capfd.readouterr().err.count("never replays") == 1


def test_each_of_many_writes_finds_its_own_reader():
    stored = [Tensor([float(i)]).realize() for i in range(200)]
    lazy = [(each + 1) * 2 for each in stored]
    for each in stored:
        each.assign(-1.0).realize()
    assert [each.item() for each in lazy] == list(range(2, 402, 2))


def test_a_tensor_is_trained_by_hand_beside_an_optimizer():
    a, b = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    optimizer = nn.optim.SGD([a], lr=1.0)
    b.grad = None
    (a * b).sum().backward()
    with Context(TRAINING=1):
        optimizer.step()
    assert (a.tolist(), b.assign(b - b.grad).tolist()) == ([-2, -2], [2, 2])


@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit])
@pytest.mark.parametrize("devices", ["CPU", ("CPU", "CPU:1")])
def test_gradients_add_up_in_the_tensors_that_were_set_aside_for_them(wrap, devices):
    w, b = Tensor([1.0, 2.0], devices), Tensor([3.0], devices)
    own, flat = w.zeros_like().realize(), Tensor.zeros(3, device=devices)
    w.grad, b.grad = own, flat[1:2]
    add_batch = wrap(lambda x: Tensor.realize((w * x + b).sum().backward(), own, flat))
    for _ in range(2):
        for i in range(4):
            add_batch(Tensor([1.0, i], devices))
        assert (own.tolist(), flat.tolist(), w.grad is own) == ([4, 6], [0, 8, 0], True)
        Tensor.realize(own.assign(0), flat.assign(0))


@pytest.mark.parametrize("start", [lambda: Tensor([1.0]).expand(2), lambda: Tensor([1.0, 1.0], dtype="half")])
def test_a_gradient_that_cannot_hold_the_sum_is_replaced(start):
    w = Tensor([1.0, 2.0])
    w.grad = before = start()
    (w * w).sum().backward()
    assert (before.tolist(), w.grad.tolist()) == ([1, 1], [3, 5])
