"""@function, Function, nodes and symbolic sizes: values, and the counts that show what they save."""

import collections
import dataclasses
import functools
import gc
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Context, Function, Tensor, TinyJit, UOp, _core, dtypes, function, nn
from tinsmith.schedule import transform_to_call
from tinsmith.uop.ops import Ops

MODES = [dict(precompile=a, checkpoint=b) for a, b in itertools.product([False, True], repeat=2)]


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def counter(name):
    return _core.counters()[name]


class Block:
    def __init__(self, width=8):
        self.linear, self.norm = nn.Linear(width, width), nn.BatchNorm(width)

    def __call__(self, x):
        return self.norm(self.linear(x)).relu().dropout(0.25) + x


@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("inner", [MODES[0], MODES[3]])
def test_options_change_nothing(outer, inner):
    """Nested calls with weights, running statistics and random numbers, against the same code called directly."""

    def train(wrap_outer, wrap_inner):
        Tensor.manual_seed(0)
        blocks, x = [Block(), Block()], Tensor(numbers(6, 8))
        step = wrap_inner(Block.__call__)
        with Context(TRAINING=1):
            y = wrap_outer(lambda pair, x: step(pair[1], step(pair[0], x)))(blocks, x)
        y.square().sum().backward()
        seen = [y, x.grad, blocks[0].linear.weight.grad, blocks[1].norm.running_mean, Tensor.rand(2)]
        return [each.numpy() for each in seen]

    for got, expected in zip(train(function(**outer), function(**inner)), train(lambda f: f, lambda f: f)):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_equal_blocks_are_scheduled_once():
    @function(precompile=True)
    def block(x, w):
        return (x @ w).softmax() + x

    def run(depth):
        x, before = Tensor(numbers(3, 5)), counter("schedules")
        for seed in range(depth):
            x = block(x, Tensor(numbers(5, 5, seed=seed)))
        x.realize()
        return counter("schedules") - before

    assert run(48) == 2  # the body, and the list of calls
    assert run(7) == 1


def test_a_block_that_checks_positions_stays_precompiled():
    look_up, x = function(lambda x, i: x[i] * 3, precompile=True), Tensor([1, 2])
    order, before = Tensor([1, 0]), counter("schedules")
    assert look_up(look_up(x, order), order).tolist() == [9, 18]
    assert counter("schedules") - before == 2


def test_checkpoint_lowers_the_peak():
    weight = Tensor(numbers(64, 64) / 8)

    def layers(x, w):
        for _ in range(6):
            x = (x @ w).tanh()
        return x

    def peak_and_gradient(block):
        x = Tensor(numbers(2048, 64))
        for _ in range(8):
            x = block(x, weight)
        (gradient,) = x.sum().gradient(weight)
        _core.device_trim()
        _core.counters_reset()
        before = counter("memory_used")
        values = gradient.numpy()
        return counter("memory_peak") - before, values

    plain, expected = peak_and_gradient(layers)
    saving, got = peak_and_gradient(function(checkpoint=True)(layers))
    assert saving < plain / 2
    assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("precompile", [False, True])
def test_a_cache_is_updated_in_place_at_any_position(precompile):
    cache = Tensor.zeros(1 << 16, 4).realize()

    @function(precompile=precompile, allow_implicit=True)
    def append(row, position):
        cache[position : position + 1] = row
        return cache[: position + 1].sum(0)

    step, position = TinyJit(append), UOp.variable("position", 0, (1 << 16) - 1)
    for i in range(40):
        if i == 3:
            _core.device_trim()
            _core.counters_reset()
            memory = counter("memory_used")
        assert step(Tensor(np.full((1, 4), i, np.float32)), position.bind(i)).tolist() == [i * (i + 1) / 2] * 4
    assert counter("compiles") == counter("schedules") == 0
    assert counter("memory_peak") - memory < cache.nbytes() / 4


@pytest.mark.parametrize("writes", [False, True])
def test_a_precompiled_function_uses_its_part_of_a_cache_where_it_lies(writes):
    caches, position = Tensor.ones(2, 1 << 14, 4).realize(), UOp.variable("position", 0, (1 << 14) - 1).bind(2)
    caches[1].assign(caches[1] * 3).realize()

    @function(precompile=True)
    def total(cache, position):
        if writes:
            cache[position] = 4
        return cache[: position + 1].sum(0)

    _core.device_trim()
    _core.counters_reset()
    memory = counter("memory_used")
    assert total(caches[1], position).tolist() == [9 + writes] * 4
    assert counter("memory_peak") - memory < caches.nbytes() / 4


def test_a_function_finds_tensors_wherever_its_arguments_keep_them():
    @dataclasses.dataclass(slots=True)
    class Scale:
        factor: Tensor

    Pair = collections.namedtuple("Pair", "first second")
    x, y = Tensor([2.0]), Tensor([3.0])
    pair = function(lambda scale, queue: Pair(scale.factor + 1, queue[0] + 1))(Scale(x), collections.deque([y]))
    assert (pair.first.item(), pair.second.item()) == (3, 4)
    assert function(functools.partial(Tensor.mul, x))(y).item() == 6


def test_grad_fxn_follows_the_parameters_however_they_are_passed():
    product = function(lambda a, n, b: a * n * b, grad_fxn=lambda g, call: (g * 2, g * 3))
    x, y, n = Tensor([1.0]), Tensor([1.0]), UOp.variable("n", 1, 8).bind(4)
    assert [g.item() for g in product(b=y, n=n, a=x).sum().gradient(x, y)] == [2, 3]
    assert product(x, n, x).sum().gradient(x)[0].item() == 5


def test_a_function_class_may_be_written_as_in_pytorch():
    class Blend(Function):
        @staticmethod
        def forward(ctx, x, weight, y):
            ctx.weight = weight
            return x * weight + y

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.weight, None, grad * 7

    x, y = Tensor([1.0]), Tensor([1.0])
    for blend in (Blend.apply(x, 2.0, y), Blend.apply(y=y, x=x, weight=2.0)):
        assert [g.item() for g in blend.sum().gradient(x, y)] == [2, 7]


@pytest.mark.parametrize("precompile", [False, True])
def test_a_number_that_changes_stops_compiling(precompile):
    scale, x = function(precompile=precompile)(lambda x, factor: x * factor + 1), Tensor([1.0, 2.0])
    before = counter("schedules")
    for i in range(30):
        assert scale(x, i + 0.5).tolist() == [i + 1.5, 2 * i + 2]
    assert counter("schedules") - before <= 6


def test_one_compiled_kernel_serves_every_length():
    values, length = numbers(512, 4), UOp.variable("length", 1, 512)
    x = Tensor(values)
    with Context(INTERPRET=0):
        for n in range(1, 513):
            assert_allclose(x[: length.bind(n)].mean(0).numpy(), values[:n].mean(0), atol=1e-5)
            if n == 1:
                _core.counters_reset()
    assert counter("compiles") == counter("schedules") == 0


def test_aliased_arguments_see_each_others_writes():
    @function(precompile=True)
    def shift(head, whole):
        head += 10
        return whole * 2

    x = Tensor([1.0, 2.0, 3.0])
    assert shift(x[:2], x).tolist() == [22, 24, 6]
    assert x.tolist() == [11, 12, 3]


def test_a_view_is_written_and_then_its_whole_storage():
    @function
    def overwrite(head, whole):
        head.assign(5.0)
        seen = whole * 2
        whole.assign(0.0)
        return seen

    x = Tensor.ones(3)
    assert overwrite(x[:1], x).tolist() == [10, 2, 2]
    assert x.tolist() == [0, 0, 0]


def test_misuse_of_function_is_refused():
    hidden = Tensor([1.0])
    with pytest.raises(RuntimeError, match="implicit"):
        function(lambda x: x + hidden)(Tensor([1.0]))
    with pytest.raises(RuntimeError, match="must return a Tensor"):
        function(lambda x: [x])(hidden)
    with pytest.raises(ZeroDivisionError):
        function(lambda x: 1 / 0)(hidden)
    with pytest.raises(ValueError, match=r"parameter 0 is float32 of shape \(2"):
        hidden.call(fxn=UOp.param(0, dtypes.float, (2,)) + 1)


def test_grad_fxn_sees_the_arguments_after_the_result_was_read():
    x, y = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    out = function(grad_fxn=lambda grad, call: (grad * call.src[2] * 10, None))(lambda a, b: a * b)(x, y)
    assert out.tolist() == [3, 8]
    out.sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([30, 40], [0, 0])


class Angle(Function):
    def forward(self, a, b):
        self.save_for_backward(a, b)
        return a.detach().atan2(b.detach())

    def backward(self, grad):
        a, b = self.saved_tensors
        return grad * b / (a * a + b * b), grad * -a / (a * a + b * b) if self.needs_input_grad[1] else None


class Halve(Function):
    def forward(self, x: UOp, by: float) -> UOp:
        assert isinstance(x, UOp)
        return x / by


def test_a_function_class_has_its_gradient_under_the_jit():
    @TinyJit
    def step(a, b):
        y = Halve.apply(Angle.apply(a, b), by=2.0)
        return y, *y.sum().gradient(a, b)

    for seed in range(4):
        a, b = numbers(3, 4, seed=seed), numbers(3, 4, seed=seed + 9)
        expected = [np.arctan2(a, b), b / (a * a + b * b), -a / (a * a + b * b)]
        for got, values in zip(step(Tensor(a).T, Tensor(b).T), expected):
            assert_allclose(got.numpy(), values.T / 2, rtol=1e-5)
    assert step.replays == 2


def test_a_function_class_keeps_the_values_it_saw_and_then_lets_go():
    class Square(Function):
        def forward(self, x):
            self.x = x
            return x * x

        def backward(self, grad):
            return grad * 2 * self.x

    before = counter("memory_used")
    x, w = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    scaled = x * w
    y = Square.apply(scaled) + Square.apply(x)
    scaled.assign(0.0)
    (y * y).sum().backward()
    assert w.grad.tolist() == [2 * 10 * 2 * 3 * 1, 2 * 68 * 2 * 8 * 2]
    del x, w, scaled, y
    gc.collect()
    assert counter("memory_used") <= before


def test_nodes_show_the_graph_and_do_not_follow_writes():
    x = Tensor([1.0, 2.0])
    node = (x + x.exp()).uop
    assert [each.op for each in node.toposort()] == [Ops.BUFFER, Ops.EXP, Ops.ADD]
    assert node.src[0] == x.uop and node.src[0] != node.src[1]
    assert x.uop.buffer is x.reshape(2, 1).uop.buffer is not x.clone().uop.buffer
    before = x.uop
    x.assign(0.0).realize()
    assert Tensor(before).tolist() == [1, 2]


def test_the_key_covers_structure_and_not_memory():
    def key(formula):
        return transform_to_call(formula(Tensor([1.0]), Tensor([2.0])).uop.sink()).body.key

    assert key(lambda a, b: a - b * 2) == key(lambda a, b: b - a * 2)
    assert len({key(lambda a, b: a - b * 2), key(lambda a, b: a - a * 2), key(lambda a, b: a - b * 3)}) == 3


def test_a_store_on_a_stale_node_is_refused():
    cache = Tensor.zeros(3)
    after = cache.uop.after(cache[:1].uop.store(1.0))
    cache[2] = 5.0
    with pytest.raises(RuntimeError, match="written since"):
        Tensor(after)


def test_symbolic_integers_compare_by_their_bounds():
    n = UOp.variable("n", 1, 8).bind(3)
    assert n > 0 and not n > 8 and n + 1 == 1 + n and n != 3
    assert (n * 2).val == 6 and n.unbind() == (UOp.variable("n", 1, 8), 3)
    with pytest.raises(ValueError, match="known only"):
        bool(n > 4)
    assert Tensor.ones(8, 2)[:n].shape == (n, 2)


@pytest.mark.parametrize("length", [1, 5, 8])
def test_gradients_cover_only_the_bound_length(length):
    values = numbers(8, 3)
    x = Tensor(values)
    part = x[: UOp.variable("length", 1, 8).bind(length)]
    (gradient,) = (part.square().mean() + part.max()).gradient(x)
    expected = np.zeros_like(values)
    expected[:length] = 2 * values[:length] / (3 * length) + (values[:length] == values[:length].max())
    assert_allclose(gradient.numpy(), expected, rtol=1e-5)
    assert_array_equal(part.flip(0)[:1].numpy(), values[length - 1 : length])


@pytest.mark.parametrize("precompile", [False, True])
def test_a_function_may_step_an_optimizer(precompile):
    def step(optimizer):
        optimizer.zero_grad()
        loss = optimizer.params[0].square().sum().backward()
        optimizer.step()
        return loss

    optimizer = nn.optim.SGD([Tensor([4.0, 8.0])], lr=0.25)
    with Context(TRAINING=1):
        losses = [function(precompile=precompile)(step)(optimizer) for _ in range(3)]
    assert [loss.item() for loss in losses] == [80, 20, 5]


def test_gradient_for_a_view_that_a_function_closes_over():
    rows = Tensor([[1.0, 2.0], [3.0, 4.0]])
    first = rows[0]
    y = function(lambda x: x * first, allow_implicit=True)(rows[1])
    assert [each.tolist() for each in y.sum().gradient(first, rows)] == [[3, 4], [[3, 4], [1, 2]]]


@pytest.mark.parametrize("precompile", [False, True])
def test_gradient_for_a_tensor_with_no_device_that_a_function_closes_over(precompile):
    ramp, weak = Tensor.arange(3).float(), Tensor(2.0) * Tensor(1.5)
    y = function(lambda x: x * ramp * ramp + weak * x, precompile=precompile)(Tensor([1.0, 2.0, 3.0]))
    assert [each.tolist() for each in y.sum().gradient(ramp, weak)] == [[0, 4, 12], 6]
    assert y.tolist() == [3, 8, 21]
    assert function(lambda: ramp * weak, precompile=precompile)().tolist() == [0, 3, 6]
    assert function(lambda x: x * weak, precompile=precompile)(Tensor([1.0]).half()).dtype == dtypes.half
