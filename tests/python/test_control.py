"""scan, while_loop and cond against the same program with Python's own loops and branches."""

import numpy as np
import pytest

from tinsmith import (
    Context,
    Function,
    GlobalCounters,
    Tensor,
    TinyJit,
    Variable,
    cond,
    dtypes,
    function,
    grad,
    jvp,
    nn,
    scan,
    vmap,
    while_loop,
)


def draw(*shape, seed=0, **options):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
    return Tensor(values, **options)


def close(found, expected, tolerance=2e-5):
    if isinstance(found, tuple | list):
        for a, b in zip(found, expected, strict=True):
            close(a, b, tolerance)
        return
    expected = expected.numpy() if isinstance(expected, Tensor) else np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.numpy(), expected, rtol=tolerance, atol=tolerance)


def unrolled(body, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[t] = body(carry, xs[t])
    return carry, Tensor.stack(ys)


def branched(predicate, if_true, if_false, *operands):
    return (if_true if predicate.item() else if_false)(*operands)


def network(loop, h, xs, w, b, **options):
    def step(carry, x):
        hidden, total = carry
        hidden = (hidden @ w + x + b).tanh()
        return (hidden, total + hidden.square().sum()), hidden.softmax()

    (hidden, total), ys = loop(step, (h, h.sum()), xs, **options)
    return hidden.sin().sum() + total * 0.1 + (ys * xs).sum()


def operands(batch=3, width=20, steps=5):
    return draw(batch, width), draw(steps, batch, width), draw(width, width) * 0.3, draw(width)


@pytest.mark.parametrize(("reverse", "batch", "interpret"), [(False, 3, 0), (True, 3, 1), (False, 1, 1)])
def test_scan_and_its_gradients(reverse, batch, interpret):
    inputs = operands(batch)
    with Context(INTERPRET=interpret):
        found, expected = (network(loop, *inputs, reverse=reverse) for loop in (scan, unrolled))
        gradients = found.gradient(*inputs)
        Tensor.realize(found, *gradients)
    close([found, *gradients], [expected, *expected.gradient(*inputs)])


def test_gradient_after_the_value_was_read():
    inputs = operands()
    loss = network(scan, *inputs)
    close(loss, expected := network(unrolled, *inputs))
    close(loss.gradient(*inputs), expected.gradient(*inputs))


def test_higher_derivatives():
    h, xs, w, b = operands(width=12, steps=3)

    def derivatives(loop):
        def loss(w, xs):
            return network(loop, h, xs, w, b)

        second = grad(lambda w: grad(loss)(w, xs).square().sum())(w)
        return second, jvp(loss, (w, xs), (w.cos(), xs.sin()))[1]

    close(derivatives(scan), derivatives(unrolled), 2e-4)


@pytest.mark.parametrize("steps", [0, 1])
def test_few_trips(steps):
    h, xs, w = draw(4), draw(steps, 4), draw(4)
    last, ys = scan(lambda h, x: (h * w + x, h), h, xs)
    close(last, h * w + xs[0] if steps else h)
    close(ys, h.expand(steps, 4))
    close(last.sum().gradient(w)[0], h * steps)


def test_carries_that_swap_stay_or_start_alike():
    one = Tensor.ones(3, dtype=dtypes.int32)
    state = {"a": one, "b": one, "step": 2, "none": None}
    last, ys = scan(lambda s, _: ({**s, "b": s["a"] + s["b"], "a": s["b"]}, s["a"][0] * s["step"]), state, length=7)
    assert (last["a"].tolist(), last["b"].tolist(), last["step"].item()) == ([21] * 3, [34] * 3, 2)
    assert ys.tolist() == [2, 2, 4, 6, 10, 16, 26] and one.tolist() == [1] * 3


def test_a_body_may_write_to_its_arguments():
    def step(h, x):
        x[0] = 7
        h[1:] += x[:2]
        return h.flip(0), x

    h, xs = Tensor([1.0, 2, 3]), draw(4, 3)
    before = xs.numpy()
    found = scan(step, h, xs)
    close(found, unrolled(lambda h, x: step(h.clone(), x.clone()), h, xs))
    close([h, xs], [[1, 2, 3], before])


@pytest.mark.parametrize("taken", [True, False])
def test_gradients_for_views_and_patterns_that_a_body_reads(taken):
    big, xs = draw(2, 4, 4), draw(3, 4)
    targets = big[1].T, big[0, 0].detach(), big[0, 1, :1].expand(4), Tensor.arange(4) * 0.5, big

    def run(loop, branch):
        def step(h, x):
            return (h @ targets[0] + targets[1] * x + targets[2] * targets[3]).tanh(), h

        h = loop(step, xs[0], xs)[0]
        return branch(Tensor([taken]), lambda: step(h, h)[0], lambda: h).sum().gradient(*targets)

    close(run(scan, cond), run(unrolled, branched))


def test_an_unused_carry_gives_no_nan():
    xs = Tensor([0.0, 4.0])
    (total, _), _ = scan(lambda c, x: ((c[0] + x, c[1] + x.sqrt()), None), (0.0, 0.0), xs)
    assert total.gradient(xs)[0].tolist() == [1, 1]


def test_nested_loops_and_branches():
    xs, w = draw(3, 4, 5), draw(5, 5)

    def run(loop, branch):
        def outer(h, rows):
            def inner(c, x):
                c = branch(x.sum() > 0, lambda: (c @ w).tanh() + h, lambda: c * x)
                return c, c.sum()

            return loop(inner, h, rows)

        h, ys = loop(outer, w[0], xs)
        loss = h.sum() + ys.square().sum()
        return loss, *loss.gradient(xs, w)

    close(run(scan, cond), run(unrolled, branched), 1e-4)


def test_layers_inside_a_body():
    kernel, xs = draw(4, 4, 3, 3) * 0.2, draw(3, 2, 4, 6, 6)

    @function(precompile=True)
    def attend(q):
        return q.scaled_dot_product_attention(q, q)

    def run(loop):
        h, ys = loop(lambda h, x: (attend(x.conv2d(kernel, padding=1) + h), h.max_pool2d()), xs[0], xs)
        return h, ys, *(h.sum() + ys.sum()).gradient(kernel, xs)

    close(run(scan), run(unrolled), 2e-4)


def test_a_rule_that_saves_tensors():
    class Cube(Function):
        def forward(self, x):
            self.save_for_backward(x * x)
            return x * x * x

        def backward(self, gradient):
            return gradient * self.saved_tensors[0] * 5

    h, xs = draw(4) * 0.5, draw(3, 4) * 0.5
    found, expected = (loop(lambda h, x: (Cube.apply(h + x), h), h, xs)[0].sum() for loop in (scan, unrolled))
    close(found.gradient(h, xs), expected.gradient(h, xs))


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.float64, dtypes.complex64])
def test_dtypes(dtype):
    h, xs, w = (each.cast(dtype) for each in (draw(2, 12), draw(4, 2, 12), draw(12, 12) * 0.2))
    found, expected = (loop(lambda h, x: (h @ w + x * 0.1, h), h, xs)[1].abs().sum() for loop in (scan, unrolled))
    close([found, *found.gradient(w)], [expected, *expected.gradient(w)], 3e-2 if dtype == dtypes.float16 else 1e-5)


def test_each_trip_draws_and_writes_as_plain_code_does():
    def run(loop):
        Tensor.manual_seed(3)
        norm, calls, xs = nn.BatchNorm(4), Tensor.zeros(()), draw(5, 6, 4)

        def step(h, x):
            calls.assign(calls + 1).realize()
            return h + norm(x).dropout(0.5) * x, Tensor.rand(2)

        with Context(TRAINING=1):
            h, ys = loop(step, Tensor.zeros(6, 4), xs)
        return h, ys, *h.square().sum().gradient(xs), norm.running_mean, calls, Tensor.rand(3)

    close(run(scan), run(unrolled), 1e-4)


COUNTERS = {
    "number": lambda: Tensor(1.0),
    "integer": lambda: Tensor(1),
    "pattern": lambda: Tensor.arange(3),
    "broadcast": lambda: Tensor(1.0).expand(3),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_body_may_write_to_a_tensor_that_has_no_device(name):
    def run(loop):
        count = COUNTERS[name]()

        def inner(h, x):
            h += count.sum() * x
            count.assign(count + 1)
            return h, None

        def outer(h, xs):
            return loop(inner, h * count.sum(), xs)[0], h

        return *loop(outer, Tensor([0.5]), draw(2, 3)), count

    close(run(scan), run(lambda step, h, xs: unrolled(lambda h, x: (step(h.clone(), x)[0], h), h, xs)))

    def climb(h):
        count.assign(count + 1)
        return h + 1

    count, first = COUNTERS[name](), COUNTERS[name]().numpy()
    cond(Tensor([False]), lambda: climb(0), lambda: 0)
    close([count], [first])
    count = COUNTERS[name]()
    while_loop(lambda h: h < 4, climb, Tensor([0]))
    close([count], [first + 4])


ONCE_ONLY = {
    "read, then write": lambda state: (state.sum().item(), state.assign(state + 1)),
    "write, then read": lambda state: state.assign(state + 1).tolist(),
    "size": lambda state: (state[state > 0], state.assign(state + 1)),
    "draw": lambda state: Tensor.rand(()).item(),
    "replace": lambda state: state.replace(state + 1),
}


@pytest.mark.parametrize("name", ONCE_ONLY)
def test_a_body_cannot_do_once_what_changes_with_each_trip(name):
    state = Tensor([1.0, -1.0]).realize()
    with pytest.raises(RuntimeError, match="body of a loop"):
        scan(lambda h, _: (ONCE_ONLY[name](state), (h, None))[1], 0.0, length=3)
    assert state.tolist() == [1, -1]


def test_reads_in_a_body_that_no_write_bears_on():
    state, other = Tensor([1.0]).realize(), Tensor([5.0]).realize()
    doubled = state * 2

    def step(h, _):
        h = h + other.item() + doubled.item()
        state.assign(state + 1)
        return h, None

    assert (scan(step, 0.0, length=3)[0].item(), state.item()) == (21, 4)
    cond(other > 0, lambda: state.assign(state + state.item()), lambda: state)
    with pytest.raises(RuntimeError, match="body of a loop"):
        cond(other < 0, lambda: state.assign(state + 1).item(), lambda: 0.0)
    assert state.item() == 8


def test_a_body_that_draws_runs_once():
    Tensor.manual_seed(0)
    runs = []
    scan(lambda h, _: runs.append(h) or (h + Tensor.rand(()), None), 0.0, length=3)
    assert len(runs) == 1


def test_detached_state_takes_no_history_from_one_replay_to_the_next():
    w, average = draw(4).realize(), Tensor.zeros(4).contiguous().realize()

    def step(h, x):
        average[1:] = (average * 0.5 + h * w).detach()[1:]
        return h * w + x - average.detach(), None

    train = TinyJit(lambda xs: scan(step, xs[0], xs)[0].sum().gradient(w)[0])
    assert np.isfinite([train(draw(3, 4, seed=seed)).numpy() for seed in range(4)]).all() and train.replays == 2


def test_a_failed_body_changes_nothing():
    state = Tensor([1.0]).realize()

    def step(h, _):
        state.assign(state + h)
        return h, h.item()

    with pytest.raises(RuntimeError, match="no values"):
        scan(step, state, length=2)
    assert state.tolist() == [1]


def test_the_first_bad_index_of_any_trip_is_raised():
    table = draw(4)
    close(scan(lambda c, i: (c, table[i]), None, Tensor([3, 0]))[1], table.numpy()[[3, 0]])
    with pytest.raises(IndexError, match="17"):
        scan(lambda c, i: (c, table[i]), None, Tensor([1, 17, 99, 2]))[1].numpy()
    close(cond(table[0] > 99, lambda: table[Tensor(17)], lambda: table[1]), table[1])


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_runs_one_branch(sign):
    def run(branch):
        x, w, state = Tensor([1.0, 2.0]) * sign, draw(2, 2), Tensor([0, 0])

        def count(position):
            state[position] += 1

        def positive(x):
            count(0)
            return x.sqrt() @ w, 1

        def negative(x):
            count(1)
            return (-x).log(), 2

        y, tag = branch(x.sum() > 0, positive, negative, x)
        return y, Tensor(0) + tag, state, *y.square().sum().gradient(x, w)

    close(run(cond), run(branched))


def test_a_known_predicate_traces_one_branch():
    assert cond(False, lambda: 1 / 0, lambda: Tensor([2])).tolist() == [2]


def collatz(n):
    return (n % 2 == 0).where(n // 2, 3 * n + 1)


@pytest.mark.parametrize(("start", "limit", "trips"), [(6, None, 8), (6, 100, 8), (6, 3, 3), (1, None, 0), (1, 5, 0)])
def test_while_loop(start, limit, trips):
    path = [6, 3, 10, 5, 16, 8, 4, 2, 1] if start == 6 else [1]
    assert while_loop(lambda n: n != 1, collatz, Tensor(start), limit).item() == path[trips]
    last, seen = while_loop(lambda n: n != 1, lambda n: (collatz(n), n), Tensor(start), limit, collect=True)
    assert (last.item(), seen.tolist()) == (path[trips], path[:trips])


@pytest.mark.parametrize("limit", [None, 20])
def test_gradient_of_a_while_loop(limit):
    x, rate = Tensor([1.0, 0.5]), Tensor(2.0)
    last, seen = while_loop(lambda y: y.sum() < 10, lambda y: (y * rate, y), x, limit, collect=True)
    expected = (x * (1 + rate + rate**2 + rate**3)).sum()
    close((last.sum() + seen.sum()).gradient(x, rate), expected.gradient(x, rate))


def test_vmap():
    h, xs, w, b = operands()

    def step(h, xs):
        return grad(lambda w: network(scan, h[None], xs[:, None], w, b))(w)

    close(vmap(step, (0, 1))(h, xs), Tensor.stack([step(h[i], xs[:, i]) for i in range(3)]))

    def trips(n):
        return while_loop(lambda c: c[0] != 1, lambda c: (collatz(c[0]), c[1] + 1), (n, 0))[1]

    assert vmap(trips)(Tensor([6, 1, 7])).tolist() == [8, 0, 16]
    x = Tensor([-2.0, 3.0])
    chosen = vmap(lambda x: cond(x > 0, lambda: x * x, lambda: x * 5))(x)
    assert (chosen.tolist(), chosen.sum().gradient(x)[0].tolist()) == ([-10, 9], [5, 6])


def test_under_vmap_a_test_still_guards_its_body():
    x, w, table = Tensor([-1.0, 4, 0]), Tensor([3.0]), Tensor([1.0, 2, 3])
    roots = vmap(lambda x: cond(x > 0, lambda: x.sqrt() * w[0], lambda: x * 2))(x)
    close([roots, *roots.sum().gradient(x, w)], [[-2, 6, 0], [2, 0.75, 2], [2]])
    assert vmap(lambda i: cond(i < 3, lambda: table[i], lambda: -table[0]))(Tensor([7, 1])).tolist() == [-1, 2]

    def rest(first, row):
        return while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + row[c[0]]), (first, 0.0))[1]

    assert vmap(rest)(Tensor([0, 2, 5]), Tensor.stack(table, table * 10, table)).tolist() == [6, 30, 0]


def test_the_jit_replays_them():
    traces = []

    @TinyJit
    def steps(n):
        traces.append(None)
        count = while_loop(lambda c: c[0] != 1, lambda c: (collatz(c[0]), c[1] + 1), (n, 0))[1]
        return cond(count > 7, lambda: scan(lambda c, _: (c + count, None), 0, length=3)[0], lambda: -count)

    assert [steps(Tensor(n, device="CPU")).item() for n in (6, 7, 1, 4, 27)] == [24, 48, 0, -2, 333]
    assert len(traces) == 2


def test_symbolic_lengths_and_shapes():
    xs = draw(8, 6)
    for steps, width in [(5, 2), (8, 6), (1, 3)]:
        part = xs[: Variable("steps", 1, 8).bind(steps), : Variable("width", 1, 6).bind(width)]
        found = scan(lambda h, x: ((h * x).sin() + x.sum(), h), part[0], part, reverse=True)[1].sum()
        part = xs[:steps, :width]
        expected = unrolled(lambda h, x: ((h * x).sin() + x.sum(), h), part[0], part, reverse=True)[1].sum()
        close([found, *found.gradient(xs)], [expected, *expected.gradient(xs)])


def test_a_new_length_compiles_no_body():
    h, w = draw(3, 24).realize(), draw(24, 24).realize()

    def compiles(steps):
        before = GlobalCounters.compile_count
        with Context(INTERPRET=0):
            scan(lambda h, x: ((h @ w + x).tanh(), h), h, draw(steps, 3, 24))[1].realize()
        return GlobalCounters.compile_count - before

    assert compiles(4) > 0 and compiles(300) == 0


def test_lengths_come_to_share_the_kernels_around_a_loop_too():
    h, w, u = draw(3, 12).realize(), draw(12, 12).realize(), draw(5, 12).realize()

    def gradients(loop, xs):
        ys = loop(lambda h, x: ((h @ w * 0.3 + x).tanh(), h), h, xs @ u, reverse=True)[1]
        return ys.square().sum().gradient(w, u)

    for steps in (4, 5, 7, 9, 2, 12):
        xs, before = draw(steps, 3, 5), GlobalCounters.compile_count
        with Context(INTERPRET=0):
            Tensor.realize(*(found := gradients(scan, xs)))
        assert GlobalCounters.compile_count == before or steps in (4, 5, 7)
        with Context(INTERPRET=1):
            close(found, gradients(unrolled, xs), 1e-4)


def test_sharded_tensors():
    h, xs, w, b = operands(batch=4)
    devices = ("CPU:0", "CPU:1")
    sharded = h.shard(devices, 0), xs.shard(devices, 1), w.shard(devices), b.shard(devices)
    found, expected = network(scan, *sharded), network(unrolled, h, xs, w, b)
    close([found, *found.gradient(*sharded)], [expected, *expected.gradient(h, xs, w, b)])
    close(*(while_loop(lambda x: x.abs().sum() > 1, lambda x: x / 2, x) for x in (sharded[0], h)))


@pytest.mark.parametrize(
    ("run", "kind", "message"),
    [
        (lambda x: scan(lambda h, _: (h[:1], None), x, length=2), ValueError, r"carry 0 is .* \(2,\), and then"),
        (lambda x: scan(lambda h, _: (h + 0.5, None), 0, length=2), TypeError, "carry 0 is int"),
        (lambda x: scan(lambda h, _: ((h, h), None), x, length=2), TypeError, "changes its form"),
        (lambda x: scan(lambda h, _: h, x, length=2), TypeError, "must return a pair"),
        (lambda x: scan(lambda h, _: (h, None), x, (x, x[:1])), ValueError, "different lengths"),
        (lambda x: scan(lambda h, _: (h, None), x), ValueError, "neither a sequence nor a length"),
        (lambda x: scan(lambda h, _: (h, None), x, length=-1), ValueError, "scan"),
        (lambda x: while_loop(lambda h: h > 0, lambda h: h, x), ValueError, "one element"),
        (lambda x: scan(lambda h, _: (h[h > 0], None), x, length=1), RuntimeError, "cannot depend on the arguments"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x[0]), ValueError, "result 0"),
        (lambda x: cond(x[0] > 9, lambda: x[0].cast("uint8"), lambda: 300), ValueError, "uint8, which cannot hold 300"),
        (lambda x: scan(lambda h, _: (-1, None), x[0].cast("uint8"), length=2), ValueError, "cannot hold -1"),
        (lambda x: while_loop(lambda h: h < 9, lambda h: 128, x[0].cast("int8")), ValueError, "cannot hold 128"),
        (lambda x: scan(lambda h, _: (h, Tensor.manual_seed(5)), x, length=2), RuntimeError, "seed before it"),
    ],
)
def test_mistakes(run, kind, message):
    with pytest.raises(kind, match=message):
        run(Tensor([1.0, 2.0]))


def test_integers_take_a_narrow_dtype_only_if_they_fit():
    def last(xs):
        return scan(lambda _, x: ((x > 0).where(300, 255), None), Tensor(1, dtype="uint8"), Tensor(xs))[0].item()

    assert cond(Tensor([0]), lambda: Tensor([1], dtype="uint8")[0], lambda: 255).item() == last([0, 0]) == 255
    with pytest.raises((ValueError, TypeError), match="uint8"):
        last([0, 1])


@pytest.mark.parametrize(
    ("run", "times"),
    [
        (lambda body: cond(Tensor([0]), body, lambda: None), 0),
        (lambda body: cond(Tensor([1]), body, lambda: None), 1),
        (lambda body: scan(lambda *_: (None, body()), None, length=3), 3),
    ],
)
def test_backward_in_a_body_adds_to_a_grad_but_sets_none(run, times):
    w = Tensor([1.0, 2.0], requires_grad=True).realize()

    def body():
        w.square().sum().backward()

    with pytest.raises(RuntimeError, match="would happen once"):
        run(body)
    assert w.grad is None
    w.grad = Tensor([0.0, 0.0]).realize()
    run(body)
    assert w.grad.tolist() == [2 * times, 4 * times]


def test_a_training_step_as_a_body():
    def train(loop):
        w, offset = Tensor([1.0, 2.0]).realize(), Tensor([0.5, 0.25]).realize()
        optimizer = nn.optim.SGD([w], lr=0.1)

        def step(carry, x):
            optimizer.zero_grad()
            (w * x + offset).square().sum().backward()
            optimizer.step()
            return carry, x

        with Context(TRAINING=1):
            loop(step, offset, Tensor([[1.0, 2.0], [0.5, 1.0], [2.0, 0.5]]))
        return w

    close([train(scan)], [train(unrolled)])


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_steps_is_refused(length):
    with pytest.raises(ValueError, match="a length must be between"):
        nn.GRU(2, 1)(draw(3, 1, 2), lengths=Tensor([length]))[0].tolist()


LOOPS = {
    "scan": lambda step, n: scan(lambda _, x: (step(x), None), None, Tensor.arange(n) + 1.0),
    "symbolic": lambda step, n: scan(lambda x, _: (step(x) or x + 1, None), 1.0, length=Variable("n", 0, 5).bind(n)),
    "while": lambda step, n: while_loop(lambda x: x <= Tensor([n]), lambda x: step(x) or x + 1, 1.0),
    "nested": lambda step, n: scan(lambda *_: (None, LOOPS["scan"](step, n)[0]), None, length=1),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize(("has_grad", "ends_cleared"), [(False, False), (True, False), (True, True)])
def test_a_loop_leaves_the_grad_that_its_trips_would(loop, trips, has_grad, ends_cleared):
    def train(loop):
        w, offset = Tensor([1.0, 2.0], requires_grad=True), Tensor([0.5, -1.0])
        optimizer = nn.optim.SGD([w], lr=0.01)
        if has_grad:
            (w * 7).sum().backward()

        def step(x):
            optimizer.zero_grad()
            (w * x + offset).square().sum().backward()
            optimizer.step()
            if ends_cleared:
                optimizer.zero_grad()

        with Context(TRAINING=1):
            loop(step, trips)
        return w, Tensor.zeros(2) if w.grad is None else w.grad

    close(train(LOOPS[loop]), train(lambda step, n: [step(x + 1.0) for x in range(n)]))


def test_a_grad_that_no_trip_clears_adds_up():
    w, other, xs = Tensor([1.0, 2.0]), Tensor([3.0, 4.0]), Tensor([1.0, 10.0, 100.0])

    def step(_, x):
        w.grad = None
        (w * other * x).sum().backward()
        return None, None

    scan(step, None, xs[:0])
    assert w.grad is None and other.grad is None
    scan(step, None, xs)
    assert (w.grad.tolist(), other.grad.tolist()) == ([300, 400], [111, 222])


def test_a_body_cannot_use_a_grad_before_it_clears_it():
    w = Tensor([1.0, 2.0], requires_grad=True)
    (w * 7).sum().backward()

    def step(total, x):
        total, w.grad = total + w.grad.sum(), None
        (w * x).sum().backward()
        return total, None

    with pytest.raises(RuntimeError, match="start the body with zero_grad"):
        scan(step, 0.0, Tensor([1.0, 2.0]))
    assert w.grad.tolist() == [7, 7]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("is_tested", [False, True])
def test_loops_of_training_steps_between_plain_ones(jit, is_tested):
    first, second, xs = draw(4, 5), draw(5, 1), draw(3, 6, 4)

    def train(is_unrolled):
        weights = [Tensor(each.numpy()) for each in (first, second)]
        optimizer = nn.optim.Adam(weights, lr=0.01)

        def step(x):
            optimizer.zero_grad()
            ((x @ weights[0]).tanh() @ weights[1]).square().mean().backward()
            optimizer.step()

        def epoch(xs):
            if is_unrolled:
                [step(x) for x in xs]
            elif is_tested:
                while_loop(lambda i: i < 3, lambda i: step(xs[i]) or i + 1, 0)
            else:
                scan(lambda _, x: (step(x), None), None, xs)
            return weights[0].grad.sum()

        run, totals = TinyJit(epoch) if jit and not is_unrolled else epoch, []
        with Context(TRAINING=1):
            for i in range(6):
                totals.append(run((xs + i).realize()).realize())
                if i == 3:
                    step(xs[0])
        return *totals, *weights, *(w.grad for w in weights)

    close(train(False), train(True), 1e-4)
