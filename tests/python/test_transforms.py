"""grad, jvp and vmap, against loops and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinsmith import Function, Tensor, TinyJit, _core, function, grad, jvp, value_and_grad, vmap


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def written(x):
    y = Tensor.zeros(5, 6, dtype=x.dtype)
    y[1:3, ::2] = x[:2, :3] * 2
    return y


# Each takes a (4, 6) tensor. Together they use every primitive that vmap rewrites in its own way.
FORMULAS = {
    "elementwise": lambda x: (x.sin() * x.sum() + x[0]).sigmoid(),
    "movement": lambda x: x.T.flip(0).pad(((1, 0), (0, 2)))[2:].reshape(-1),
    "reduce": lambda x: x.max(0) + x.prod(1, keepdim=True) + x.softmax(),
    "matmul": lambda x: x @ x.T,
    "conv": lambda x: x.reshape(1, 2, 3, 4).conv2d(x[:2, :4].reshape(1, 2, 2, 2), padding=1),
    "attention": lambda x: x[None, None].scaled_dot_product_attention(x[None, None], x[None, None], is_causal=True),
    "scan and sort": lambda x: x.cumsum(1) + x.sort(0)[0] + x.cumprod(0),
    "scatter": lambda x: x.scatter(1, x.argsort(1)[:, :2], x[:, 2:4]),
    "strided": lambda x: _core.as_strided(x, (3, 3), (5, 2), 1),
    "write": written,
    "call": function(precompile=True)(lambda x: x.tanh() * x),
    "constant": lambda x: Tensor.ones(2, dtype=x.dtype),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_vmap_equals_a_loop(name):
    formula, batch = FORMULAS[name], numbers(4, 3, 6)
    expected = np.stack([formula(Tensor(batch[:, i])).numpy() for i in range(3)])
    assert_allclose(vmap(formula, in_axes=1)(Tensor(batch)).numpy(), expected, atol=1e-9)


@pytest.mark.parametrize("name", FORMULAS)
def test_per_sample_gradients_equal_a_loop(name):
    slope, batch = grad(lambda x: FORMULAS[name](x).square().sum()), numbers(3, 4, 6)
    expected = np.stack([slope(Tensor(example)).numpy() for example in batch])
    assert_allclose(vmap(slope)(Tensor(batch)).numpy(), expected, atol=1e-9)


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_jvp_equals_a_finite_difference(name, second_order):
    formula = grad(lambda x: FORMULAS[name](x).square().sum()) if second_order else FORMULAS[name]
    x, direction, step = numbers(4, 6), numbers(4, 6, seed=1), 1e-6
    value, change = jvp(formula, (Tensor(x),), (Tensor(direction),))
    ahead, behind = (formula(Tensor(x + sign * step * direction)).numpy() for sign in (1, -1))
    assert_allclose(value.numpy(), formula(Tensor(x)).numpy())
    assert_allclose(change.numpy(), (ahead - behind) / (2 * step), rtol=1e-5, atol=1e-5)


def test_containers_shared_arguments_and_the_jit():
    def loss(weights, x):
        return (x @ weights["w"] + weights["b"]).square().sum()

    per_sample = TinyJit(vmap(value_and_grad(loss), in_axes=(None, 0)))
    for seed in range(4):
        w, b, x = numbers(3, 2, seed=seed), numbers(2), numbers(5, 3, seed=seed)
        values, gradients = per_sample({"w": Tensor(w), "b": Tensor(b)}, Tensor(x))
        assert_allclose(values.numpy(), np.square(x @ w + b).sum(1))
        assert_allclose(gradients["w"].numpy(), x[:, :, None] * 2 * (x @ w + b)[:, None])
    assert per_sample.replays == 2


def test_vmap_nests_and_moves_its_axis():
    a, b = numbers(3), numbers(4)
    outer = vmap(lambda x: vmap(lambda y: x * y)(Tensor(b)), out_axes=-1)(Tensor(a))
    assert_allclose(outer.numpy(), np.outer(b, a))


def test_grad_counts_only_the_use_as_an_argument():
    x = Tensor([2.0, 3.0])
    assert grad(lambda y: (x * y).sum())(x).tolist() == [2, 3]


def test_misuse_is_refused():
    total = Tensor.zeros(2)
    with pytest.raises(ValueError, match="different sizes"):
        vmap(Tensor.add)(Tensor.ones(2), Tensor.ones(3))
    with pytest.raises(ValueError, match="float scalar"):
        grad(Tensor.exp)(Tensor.ones(2))
    with pytest.raises(ValueError, match="tangent has shape"):
        jvp(Tensor.exp, (Tensor.ones(2),), (Tensor.ones(3),))
    with pytest.raises(NotImplementedError, match="outside tensor"):
        vmap(total.assign)(Tensor.ones(3, 2))


class Skewed(Function):
    """Its gradients are not those of its forward graph, so a result shows which was used."""

    def forward(self, x, scale):
        self.save_for_backward(x, x.exp() * scale)
        return (x * scale).round(), x + 1

    def backward(self, first, second):
        x, inner = self.saved_tensors
        return first * inner + 3 * second, first * x


@pytest.mark.parametrize("wrap", [lambda f: f, function, function(checkpoint=True)])
def test_a_gradient_rule_survives_vmap(wrap):
    @wrap
    def one(x, scale):
        first, second = Skewed.apply(x.sin(), scale)
        return first * second

    def looped(xs, scale):
        return Tensor.stack(*[Tensor.stack(*[one(x, scale) for x in row]) for row in xs])

    def derivatives(mapped):
        def loss(xs, scale):
            return mapped(xs, scale).square().sum()

        xs, scale = Tensor(numbers(2, 3, 4)), Tensor(numbers(4, seed=1) * 5)
        second_order = grad(lambda xs: grad(loss)(xs, scale).square().sum())(xs)
        return [mapped(xs, scale), *grad(loss, argnums=(0, 1))(xs, scale), second_order]

    nested = vmap(vmap(one, in_axes=(0, None)), in_axes=(0, None))
    for ours, expected in zip(derivatives(nested), derivatives(looped), strict=True):
        assert_allclose(ours.numpy(), expected.numpy(), atol=1e-9)


def test_a_transform_sees_through_realize_and_the_jit():
    square, x = TinyJit(lambda x: x * x), Tensor([1.0, 2.0])
    for _ in range(3):
        square(x)
    assert grad(lambda x: (square(x).realize() * x).sum())(x).tolist() == [3, 12]
    assert jvp(square, (x,), (x,))[1].tolist() == [2, 8]
    assert vmap(square)(x.reshape(1, 2)).tolist() == [[1, 4]]
    assert square(x).tolist() == [1, 4] and square.replays == 2
