"""A gradient has every path, or is an error, whatever was realized, updated or copied; and no_grad stops it."""

import copy
import itertools
import os
import pickle
import random
import threading

import numpy as np
import pytest

from tinsmith import Context, Tensor, TinyJit, _core, function, grad, jvp, nn, vmap

COMPUTE = {
    "realize": lambda h: h.realize(),
    "contiguous": lambda h: h.contiguous().realize(),
    "view": lambda h: h.reshape(1, 1).realize()[0],
    "to": lambda h: h.to("CPU:1").realize().to(h.device),
    "twice": lambda h: (h.realize() + 0).realize(),
    "write": lambda h: Tensor([0.0]).realize().assign(h).realize(),
    "beside a detach": lambda h: (h.detach().realize(), h)[1],
}


def parameter(value=2.0):
    return Tensor([value], requires_grad=True)


def step(optimizer):
    with Context(TRAINING=1):
        optimizer.step()


@pytest.mark.parametrize("compute", COMPUTE.values(), ids=COMPUTE)
def test_realize_keeps_the_path_to_a_parameter(compute):
    w = parameter()
    loss = (compute(w * 3) * w).sum()
    assert loss.gradient(w)[0].item() == 12
    loss.backward()
    assert w.grad.item() == 12


@pytest.mark.parametrize("compute", COMPUTE.values(), ids=COMPUTE)
def test_a_path_to_another_tensor_is_missed_aloud(compute):
    w, v = Tensor([2.0]), Tensor([5.0])
    loss = (compute(w * 3) * w * v).sum()
    with pytest.raises(RuntimeError, match="set requires_grad"):
        loss.gradient(w)
    assert loss.gradient(v)[0].item() == 12
    loss.backward()
    (w * 1).sum().backward()
    with pytest.raises(RuntimeError, match="incomplete"):
        w.grad.item()
    assert v.grad.item() == 12 and w.clone().grad is None and pickle.loads(pickle.dumps(w)).item() == 2
    w.grad = None
    (w * 1).sum().backward()
    assert w.grad.item() == 1


def test_a_detached_view_has_paths_of_its_own():
    base = Tensor([2.0])
    x = base.detach()
    loss = ((x * 3).realize() * base).sum()
    assert loss.gradient(base)[0].item() == 6
    with pytest.raises(RuntimeError, match="incomplete"):
        loss.gradient(x)


def test_a_long_chain_remembers_its_start():
    w, x, kept = Tensor([1.0]), Tensor([0.0]), []
    x = x + w
    for i in range(300):
        x = (x + 1).realize()
        kept += [x] * (i % 3 == 0)
    for target in (w, kept[0], kept[50]):
        with pytest.raises(RuntimeError, match="incomplete"):
            x.sum().gradient(target)


def test_many_tensors_that_are_realized_together_are_told_apart():
    inputs = [Tensor([float(i)]) for i in range(70)]
    outputs = [inputs[i // 2] * 2 for i in range(140)]
    Tensor.realize(*outputs)
    for i in (0, 1, 63, 64, 65, 139):
        with pytest.raises(RuntimeError, match="incomplete"):
            outputs[i].sum().gradient(inputs[i // 2])
        assert outputs[i].sum().gradient(inputs[i // 2 - 1])[0].item() == 0


def test_an_incomplete_gradient_leaves_the_weights_alone():
    w = Tensor([2.0])
    h = (w * 3).realize()
    optimizer = nn.optim.SGD([w], lr=1.0)
    (h * w).sum().backward()
    with pytest.raises(RuntimeError, match="incomplete"):
        step(optimizer)
    assert w.item() == 2


def test_a_gradient_that_cannot_be_computed_leaves_the_weights_alone():
    a, b, x = parameter(), parameter(), Tensor([3.0])
    optimizer, loss = nn.optim.SGD([a, b], lr=1.0), (a + b * x).sum()
    loss.item()
    x.assign(0.0).realize()
    loss.backward()
    for update in (lambda: step(optimizer), lambda: b.assign(b - b.grad)):
        with pytest.raises(RuntimeError, match="old values"):
            update()
    assert (a.item(), b.item()) == (2, 2)


def test_a_gradient_that_the_user_holds_is_never_left_partial():
    w = Tensor([2.0])
    w.grad = own = Tensor([0.0])
    with pytest.raises(RuntimeError, match="incomplete"):
        ((w * 3).realize() * w).sum().backward()
    assert own.item() == 0


def test_an_update_frees_the_graph_aloud():
    w, v = parameter(), parameter(3.0)
    optimizer, h = nn.optim.SGD([w], lr=1.0), w * v
    h.sum().backward()
    step(optimizer)
    v.grad = w.grad = None
    (h + v).sum().backward()
    with pytest.raises(RuntimeError, match="weights were updated"):
        v.grad.item()
    with pytest.raises(RuntimeError, match="before it was written"):
        w.grad.item()
    with pytest.raises(RuntimeError, match="before it was written"):
        h.sum().gradient(w)


@pytest.mark.parametrize("compute", [lambda h: h, Tensor.realize])
@pytest.mark.parametrize(
    "move", [lambda w: w.to_("CPU:1"), lambda w: nn.state.load_state_dict([w], {"0": Tensor([1.0])})]
)
def test_a_tensor_that_was_replaced_gets_no_zeros(compute, move):
    w, other = Tensor([2.0]), Tensor([1.0])
    h = compute(w * 3)
    move(w)
    with pytest.raises(RuntimeError, match="replaced"):
        h.sum().gradient(w)
    assert other.sum().gradient(w)[0].item() == 0 and (w * 3).sum().gradient(w)[0].item() == 3


@pytest.mark.parametrize("carry", [lambda h: h, Tensor.realize, Tensor.detach])
def test_a_state_is_carried_past_an_update(carry):
    w, h = parameter(1.0), Tensor([1.0])
    optimizer, expected, state = nn.optim.SGD([w], lr=0.125), 1.0, 1.0
    for _ in range(4):
        optimizer.zero_grad()
        h = h * w
        h.sum().backward()
        step(optimizer)
        h = carry(h)
        expected, state = expected - 0.125 * state, state * expected
    assert w.item() == pytest.approx(expected)


@pytest.mark.parametrize("requires_grad", [None, True])
def test_weights_that_take_turns_by_hand_are_leaves(requires_grad):
    weights, values = [Tensor([each], requires_grad=requires_grad) for each in (1.0, 2.0)], [1.0, 2.0]
    for turn in [0, 1] * 3:
        weights[0].grad = weights[1].grad = None
        (weights[0] * weights[1]).sum().backward()
        weights[turn].assign(weights[turn] - 0.125 * weights[turn].grad).realize()
        values[turn] -= 0.125 * values[1 - turn]
    assert [each.item() for each in weights] == values


def test_a_realized_parameter_of_an_optimizer_is_a_leaf():
    a = parameter()
    b, c = (a * 2).realize(), a * 3
    nn.optim.SGD([a, b, c])
    (a + b + c.realize()).sum().backward()
    assert [each.grad.item() for each in (a, b, c)] == [1, 1, 1]


@pytest.mark.parametrize("was_trained", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: lambda x: f(x).realize(), TinyJit])
def test_a_head_trains_on_frozen_features(wrap, was_trained):
    backbone, head, data = nn.Linear(4, 4), nn.Linear(4, 1), Tensor(np.ones((8, 4), "f"))
    if was_trained:
        nn.optim.SGD(nn.state.get_parameters(backbone))
    optimizer, extract, losses = nn.optim.SGD(nn.state.get_parameters(head), lr=0.01), wrap(backbone), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = (head(extract((data / 2).realize())) - 3).square().mean().backward()
        step(optimizer)
        losses.append(loss.realize().item())
    assert losses == sorted(losses, reverse=True)
    assert copy.deepcopy(backbone).weight.tolist() == backbone.weight.tolist()


def test_a_deep_copy_is_independent_and_hides_no_path():
    w = parameter()
    twin = copy.deepcopy(w)
    assert (twin * w).sum().gradient(w)[0].item() == 2
    with pytest.raises(RuntimeError, match="deep copy"):
        (copy.deepcopy(w * 3) * w).sum().gradient(w)


def by_attribute(compute):
    earlier, Tensor.no_grad = Tensor.no_grad, True
    try:
        assert Tensor.no_grad
        return compute()
    finally:
        Tensor.no_grad = earlier


def by_block(context):
    def run(compute):
        with context():
            return compute()

    return run


def by_generator(compute):
    @Tensor.no_grad()
    def results():
        yield compute()

    running = results()
    result = next(running)
    assert not Tensor.no_grad
    return result


SPELLINGS = [
    by_attribute,
    by_generator,
    *map(by_block, (Tensor.no_grad, Tensor.test, Tensor.inference_mode, lambda: Context(NO_GRAD=1))),
    lambda compute: Tensor.inference_mode()(compute)(),
    lambda compute: Tensor.no_grad(compute)(),
]


@pytest.mark.parametrize("without_gradient", SPELLINGS)
def test_no_grad_stops_gradients(without_gradient):
    w = parameter(3.0)
    target, view = without_gradient(lambda: (w * 2, w.reshape(1, 1)))
    ((w - target).square() + view).sum().backward()
    assert w.grad.item() == -6 and not Tensor.no_grad


@pytest.mark.parametrize("wrap", [function, lambda f: function(f, checkpoint=True), vmap])
def test_no_grad_holds_inside_a_call(wrap):
    w = Tensor([[3.0]], requires_grad=True)
    wrap(lambda x: x * Tensor.no_grad(lambda: x * 2)())(w).sum().backward()
    assert w.grad.item() == 6


@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit])
def test_a_view_under_no_grad_stops_gradients_whatever_its_base(wrap):
    with Tensor.no_grad():
        w = (Tensor([[1.0]]) * 2).requires_grad_()
        view_of = wrap(lambda: w[0])
        views = [view_of() for _ in range(4)]
    assert (sum(views) * w).sum().gradient(w)[0].item() == 8


def test_no_grad_leaves_nothing_in_the_caches():
    q = Tensor(np.random.default_rng(0).random((1, 1, 3, 7), "f"))
    with Tensor.no_grad():
        q.scaled_dot_product_attention(q, q).realize()
    loss = q.scaled_dot_product_attention(q, q).square().sum()
    by_name = Tensor.no_grad(loss.gradient)(q)[0]
    by_hand = ((q @ q.transpose(-1, -2) / 7**0.5).softmax() @ q).square().sum().gradient(q)[0]
    np.testing.assert_allclose(by_name.numpy(), by_hand.numpy(), rtol=1e-4)


def test_gradients_are_taken_under_no_grad_but_not_of_it():
    w = parameter()
    loss = w.square().sum()
    with Tensor.no_grad():
        loss.backward()
        slope = grad(lambda x: (x * Tensor.no_grad(x.square)() * x).sum())(w)
        assert (w.grad.item(), slope.item(), jvp(Tensor.square, (w,), (Tensor([1.0]),))[1].item()) == (4, 16, 4)
        with Tensor.inference_mode(False):
            assert (w * 3).sum().gradient(w)[0].item() == 3
        with pytest.raises(RuntimeError, match="under no_grad"):
            w.sum().backward()
    assert slope.sum().gradient(w)[0].item() == 0


@pytest.mark.parametrize("compute", [lambda h: h, Tensor.realize])
def test_a_gradient_passes_by_a_write_under_no_grad(compute):
    w, noise = Tensor([1.0, 2.0], requires_grad=True), parameter()
    h = compute(w * 3)
    with Tensor.no_grad():
        h += noise
        h[0] = 1.0
    compute(h).square().sum().backward()
    assert (w.grad.tolist(), noise.grad) == ([6, 48], None)


def test_no_grad_belongs_to_the_thread():
    w, found = parameter(), []
    with Tensor.no_grad():
        thread = threading.Thread(target=lambda: found.append((w * 3).sum().gradient(w)[0].item()))
        thread.start()
        thread.join()
    assert found == [3]


def test_no_grad_is_part_of_a_jits_key():
    w = parameter()
    f = TinyJit(lambda x: x * w)
    for _ in range(4):
        with Tensor.no_grad():
            constant = f(Tensor([3.0]))
        assert (constant * w).sum().gradient(w)[0].item() == 6
        with pytest.raises(RuntimeError, match="result of a jitted function"):
            (f(Tensor([3.0])) * w).sum().gradient(w)
    assert f.replays == 4


def test_each_result_of_a_jit_has_its_own_ancestors():
    a, b, state = parameter(), parameter(), Tensor([0.0]).realize()

    @TinyJit
    def f(x):
        first = x * a
        state.assign(state + x)
        return first, first * b.detach(), (x * b).detach(), x.detach() + 1

    for _ in range(4):
        source = Tensor([1.0])
        x = source * 2
        results = [*f(x), state]
        expected = [{0, 2, 3, 4}, {0, 2, 3, 4}, set(), set(), {2, 3}]
        for i, (result, missed) in enumerate(zip(results, expected, strict=True)):
            for j, target in enumerate([a, b, source, x, results[0]]):
                if j in missed and target is not result:
                    with pytest.raises(RuntimeError, match="incomplete"):
                        result.sum().gradient(target)
                else:
                    assert result.sum().gradient(target)[0].item() == (target is result), (i, j)
    assert f.replays == 2


def test_a_backward_in_a_replay_misses_what_is_behind_its_arguments():
    head = parameter()

    @TinyJit
    def train(x):
        head.grad = None
        return (x * head).sum().backward()

    for _ in range(5):
        w, unused = parameter(), parameter()
        train(w * 3 + unused.detach())
        assert head.grad.item() == 8 and unused.grad is None
        with pytest.raises(RuntimeError, match="input of a jitted function"):
            w.grad.item()
    assert train.replays == 3


@pytest.mark.parametrize("by_backward", [False, True])
def test_a_replay_uses_no_gradient_that_its_arguments_make_incomplete(by_backward):
    w = parameter().realize()

    @TinyJit
    def descend(x):
        w.grad = None
        loss = (x * w).sum()
        w.assign(w - slope(loss))

    def slope(loss):
        if not by_backward:
            return loss.gradient(w)[0]
        loss.backward()
        return w.grad

    for _ in range(4):
        descend(Tensor([1.0]) * 1)
    with pytest.raises(RuntimeError, match="input of a jitted function"):
        descend(w * 1)
    assert (w.item(), descend.replays) == (-2, 2)


def test_a_replay_repeats_a_cut_inside_its_function():
    w = Tensor([2.0])

    @TinyJit
    def f(x):
        w.grad = None
        return ((w * x).realize() * w).sum().backward()

    for _ in range(4):
        f(Tensor([3.0]))
        with pytest.raises(RuntimeError, match="set requires_grad"):
            w.grad.item()
    assert f.replays == 2


def test_a_jit_carries_a_state_from_step_to_step():
    def train(wrap):
        w, h = parameter(1.0), Tensor([1.0])
        optimizer = nn.optim.SGD([w], lr=0.125)

        def advance(h):
            optimizer.zero_grad()
            h = h * w
            h.sum().backward()
            step(optimizer)
            return h

        advance = wrap(advance)
        for _ in range(6):
            h = advance(h)
        return w.item(), getattr(advance, "replays", 1) > 0

    assert train(TinyJit) == train(lambda f: f)


def test_a_write_by_a_jit_hides_no_path_through_the_old_values():
    bump = TinyJit(lambda x: x.assign(x.detach() + 1))
    for _ in range(4):
        w = parameter()
        h = (w * 3).realize()
        loss = (h + w).sum().realize()
        bump(h)
        try:
            assert loss.gradient(w)[0].item() == 4
        except RuntimeError as error:
            assert "incomplete" in str(error)


def random_gradients(seed, calls, disturb):
    """The gradients of a random program in each of several rounds, or None for an error. `disturb` computes things."""
    leaves = [Tensor([1.0 + i, 0.5], requires_grad=[None, True][(seed >> i) % 2]) for i in range(3)]
    ops = [Tensor.add, Tensor.mul, lambda a, b: a.detach() * b, lambda a, b: a.flip(0), lambda a, b: (a * b).tanh()]
    ops += [Tensor.no_grad(Tensor.mul), lambda a, b: (a + 0).__imul__(b), lambda a, b: a.clone().assign(b * 2)]
    ops += [lambda a, b: (a + 0).__iadd__(b)[:1].cat(b[1:]), lambda a, b: (a > b).where(a, b)]
    jitted = [TinyJit(op) for op in ops]
    ways = [Tensor.realize, Tensor.tolist, lambda x: x.detach().realize(), *[lambda x: x] * 4]
    for _ in range(calls):
        program, noise, pool = random.Random(seed), random.Random(~seed), list(leaves)
        for _ in range(8):
            number, operands = program.randrange(len(ops)), program.choices(pool, k=2)
            pool.append((jitted if disturb and noise.random() < 0.2 else ops)[number](*operands))
            if disturb:
                noise.choice(ways)(noise.choice(pool))
        loss = sum(program.sample(pool[3:], 2)).sum()
        targets = leaves + [
            each for each in pool[3:] if each.device and program.random() < 0.3 and is_whole(each, pool)
        ]
        for target in targets:
            target.grad = None
        loss.backward()
        for target in targets:
            for read in (lambda x: loss.gradient(x)[0], lambda x: x.zeros_like() if x.grad is None else x.grad):  # noqa: B023
                try:
                    yield read(target).tolist()
                except RuntimeError:
                    yield None


def is_whole(x, pool):
    """Whether `x` is no view of an earlier tensor. Equal views are one to a gradient, however they were made."""
    return not any(_core.same_storage(x, other) for other in itertools.takewhile(lambda each: each is not x, pool))


def test_random_programs_give_the_right_gradient_or_an_error():
    n_right = n_errors = 0
    with Context(INTERPRET=1):
        for seed in range(int(os.getenv("PROGRAMS", "30"))):
            for got, want in zip(random_gradients(seed, 3, True), random_gradients(seed, 3, False), strict=True):
                assert got is None or got == pytest.approx(want, rel=1e-4, abs=1e-6), seed
                n_right, n_errors = n_right + (got is not None), n_errors + (got is None)
    assert n_right > n_errors > 0


@pytest.mark.parametrize("swaps", [1, 2])
def test_backward_after_the_weights_were_replaced(swaps):
    weight, other = parameter(), parameter()
    (weight * 2).sum().backward()
    loss = (weight * other).sum()
    for _ in range(swaps):
        nn.state.load_state_dict([weight], {"0": Tensor([2.0])})
    loss.backward()
    assert other.grad.item() == 2
    for ask in (lambda: weight.grad, lambda: loss.gradient(weight)):
        with pytest.raises(RuntimeError, match="before the write"):
            ask()
    weight.grad = None
    (weight * 3).sum().backward()
    assert weight.grad.item() == 3
