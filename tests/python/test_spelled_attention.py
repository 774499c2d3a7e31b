"""Attention that is written as products and a softmax runs as the fused call, and gives what its ops would."""

import re

import numpy as np
import pytest

from tinsmith import Context, Tensor, TinyJit, dtypes, function, grad, vmap

QUERIES, KEYS, WIDTH = 195, 210, 12
LOWEST = float(np.finfo(np.float32).min)


def draw(*shape, seed=0):
    return Tensor(np.random.default_rng(seed + sum(shape)).standard_normal(shape, dtype=np.float32)).realize()


def operands(batch=(2, 3), key_batch=None):
    key_batch = key_batch or batch
    return draw(*batch, QUERIES, WIDTH), draw(*key_batch, KEYS, WIDTH), draw(*key_batch, KEYS, 20)


def products(q, k):
    return q @ k.transpose(-1, -2)


def causal():
    return Tensor.ones(QUERIES, KEYS, dtype=dtypes.bool).tril()


def hides_a_query():
    return (draw(2, 1, QUERIES, KEYS) > 0) & (Tensor.arange(QUERIES) != 5).unsqueeze(1)


def through_merged_heads(q, k, v):
    scores = products(q.flatten(0, 1), k.flatten(0, 1)).unflatten(0, (2, 3)) / 3 + draw(2, 1, 1, KEYS)
    return scores.softmax(-1).flatten(0, 1) @ v.flatten(0, 1)


def own_softmax(q, k, v):
    scores = products(q, k)
    powers = (scores - scores.max(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True)) @ v


def with_einsum(q, k, v):
    return Tensor.einsum("bhqk,bhkd->bhqd", Tensor.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


def plain(q, k, v):
    return (products(q, k) * 0.3).softmax(-1) @ v


FUSED = {
    "plain": plain,
    "factor first": lambda q, k, v: (0.3 * products(q, k)).softmax(-1) @ v,
    "computed factor": lambda q, k, v: (products(q, k) / v.abs().max()).softmax(-1) @ v,
    "causal": lambda q, k, v: (products(q, k) / 3).masked_fill(~causal(), -np.inf).softmax(-1) @ v,
    "visible where true": lambda q, k, v: causal().where(products(q, k), -1e9).softmax(-1) @ v,
    "added mask": lambda q, k, v: (causal().where(0, -np.inf) + products(q, k)).softmax(-1) @ v,
    "computed mask": lambda q, k, v: (products(q, k) + k.sum(-1).unsqueeze(-2)).softmax(-1) @ v,
    "fully masked and filled": lambda q, k, v: hides_a_query().where(products(q, k), LOWEST).softmax(-1) @ v,
    "key as value": lambda q, k, v: products(q, k).softmax(-1) @ k + v.sum(),
    "mild fill": lambda q, k, v: causal().where(products(q, k), -2).softmax(-1) @ v,
    "factor for each key": lambda q, k, v: (products(q, k) * draw(KEYS)).softmax(-1) @ v,
    "scores as the divisor": lambda q, k, v: (1 / products(q.abs(), k.abs())).softmax(-1) @ v,
    "cap and two masks": lambda q, k, v: (
        causal().where((products(q, k) / 5).tanh() * 5 + draw(3, 1, KEYS), -np.inf).softmax(-1) @ v
    ),
    "merged heads": through_merged_heads,
    "own softmax": own_softmax,
    "einsum": with_einsum,
    "in a function": lambda q, k, v: function(plain)(q, k, v),
}

LOOK_ALIKES = {
    "softmax over queries": lambda q, k, v: products(q, k).softmax(-2) @ v,
    "softmax over both": lambda q, k, v: products(q, k).softmax((-2, -1)) @ v,
    "rounded scores": lambda q, k, v: products(q.round(), k.round()).half().float().softmax(-1) @ v,
    "reshaped rows": lambda q, k, v: products(k, q).reshape(2, 3, QUERIES, KEYS).softmax(-1) @ v,
    "sum of other powers": lambda q, k, v: (products(q, k).exp() / products(q, k * 2).exp().sum(-1, keepdim=True)) @ v,
}


def with_gradients(attend, inputs):
    out = attend(*inputs)
    return [out, *(out * draw(*out.shape)).sum().gradient(*inputs)]


def run(build, capfd):
    """Gives how often the forward and the backward call ran, once the values are known to be those without fusion."""
    with Context(NOOPT=1):
        expected = [x.float().numpy() for x in build()]
    capfd.readouterr()
    results = build()
    with Context(DEBUG=2):
        Tensor.realize(*results)
    log = capfd.readouterr().err
    for result, values in zip(results, expected, strict=True):
        tolerance = {dtypes.float32: 1e-4, dtypes.float16: 3e-3, dtypes.bfloat16: 2e-2}[result.dtype]
        np.testing.assert_allclose(result.float().numpy(), values, atol=tolerance * np.abs(np.nan_to_num(values)).max())
    return tuple(len(re.findall(rf"\b{name}\b", log)) for name in ("scored_attention", "scored_attention_backward"))


@pytest.mark.parametrize("name", FUSED)
def test_each_spelling_is_one_call_forward_and_one_backward(name, capfd):
    assert run(lambda: with_gradients(FUSED[name], operands()), capfd) == (1, 1)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_keep_their_own_ops(name, capfd):
    assert run(lambda: with_gradients(LOOK_ALIKES[name], operands()), capfd) == (0, 0)


@pytest.mark.parametrize(("batch", "key_batch"), [((), ()), ((3,), ()), ((2, 2, 3), (2, 2, 1)), ((1, 3), (2, 1))])
def test_batches_broadcast(batch, key_batch, capfd):
    assert run(lambda: with_gradients(FUSED["causal"], operands(batch, key_batch)), capfd) == (1, 1)


MASKINGS = {
    "where": lambda scores, visible, hidden: visible.where(scores, hidden),
    "added": lambda scores, visible, hidden: scores + visible.where(0, hidden),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("hidden", [-1e4, -1e6, -1e8, -1e9, LOWEST, -np.inf])
def test_any_mask_value_may_hide_a_whole_row(masking, hidden, capfd):
    def attend(q, k, v):
        return MASKINGS[masking](products(q, k) / 2, hides_a_query(), hidden).softmax(-1) @ v

    # Products of whole numbers are exact, so that both ways round them alike beside the mask.
    inputs = [(x * 3).round().realize() for x in operands()]
    forward, backward = run(lambda: with_gradients(attend, inputs), capfd)
    assert forward >= 1 and backward == 1


@pytest.mark.parametrize(
    ("dtype", "hidden"), [(dtypes.bfloat16, -1e4), (dtypes.float16, -1e4), (dtypes.float16, -65504)]
)
def test_a_narrow_mask_swallows_what_it_would_in_the_separate_ops(dtype, hidden, capfd):
    mask = hides_a_query().where(0, hidden).cast(dtype).realize()
    inputs = [x.round().cast(dtype).realize() for x in operands()]
    assert run(lambda: with_gradients(lambda q, k, v: (products(q, k) + mask).softmax(-1) @ v, inputs), capfd) == (1, 1)


def test_narrow_floats_with_a_wide_softmax(capfd):
    def attend(q, k, v):
        return (products(q, k) / 3).float().softmax(-1).cast(v.dtype) @ v

    assert run(lambda: with_gradients(attend, [x.cast(dtypes.bfloat16) for x in operands()]), capfd) == (1, 1)


def test_weights_that_are_wanted_too_are_computed_once(capfd):
    q, k, v = operands()

    def build():
        weights = products(q, k).softmax(-1)
        return [weights @ v, weights]

    assert run(build, capfd) == (0, 0)


def test_scores_that_are_still_held_get_their_gradient(capfd):
    def build():
        q, k, v = operands()
        scores = products(q, k)
        (scores.softmax(-1) @ v).square().sum().backward()
        return [scores.grad, q.grad]

    assert run(build, capfd) == (0, 0)


def test_stacked_layers_run_each_call_once(capfd):
    def layers(q, k, v):
        for _ in range(3):
            q = FUSED["causal"](q, k, k)
        return q + v.sum()

    assert run(lambda: with_gradients(layers, operands()), capfd) == (3, 3)


def test_transforms_see_through_the_call(capfd):
    def loss(q, k, v):
        return plain(q, k, v).square().sum()

    q, k, v = operands()
    assert run(lambda: [vmap(grad(loss))(q, k, v)], capfd) == (1, 0)
    assert run(lambda: [grad(lambda q: grad(loss)(q, k, v).square().sum())(q)], capfd) == (1, 2)


def test_a_replay_follows_its_factor_and_mask(capfd):
    q, k, v = operands()

    def attend(factor, visible):
        return visible.where(products(q, k) * factor, -1e9).softmax(-1) @ v

    replayed = TinyJit(attend)
    for step in range(4):
        arguments = Tensor([0.1 * step]).realize(), (draw(QUERIES, KEYS, seed=step) > 0).realize()
        with Context(NOOPT=1):
            expected = attend(*arguments).numpy()
        np.testing.assert_allclose(replayed(*arguments).numpy(), expected, atol=1e-5)
    assert replayed.replays == 2
    assert run(lambda: [attend(*arguments)], capfd) == (1, 0)
