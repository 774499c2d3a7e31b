"""Fused attention gives the values and gradients of its formula, on each device that fuses it."""

import re

import numpy as np
import pytest

import tinsmith
from tinsmith import Context, Tensor, dtypes, jvp, vmap

LOWEST = float(np.finfo(np.float32).min)


# OpenCL is slow to compile, so it takes only the case that has every feature.
@pytest.fixture(params=["CPU", "CUDA"])
def device(request):
    try:
        tinsmith.Device[request.param]
    except RuntimeError as error:
        pytest.skip(str(error))
    return request.param


def draw(*shape, seed=0):
    """Halves, whose products are exact, so that a large mask rounds them as it does here."""
    return np.random.default_rng(seed + sum(shape)).integers(-3, 4, shape).astype(np.float32) / 2


def by_formula(q, k, v, d_out, bias, factor=1.0):
    """The result, and the gradients of q, k, v and the scores."""
    sharing = q.shape[1] // k.shape[1]
    k, v = (np.repeat(x, sharing, 1).astype(np.float64) for x in (k, v))
    scores = ((q @ k.swapaxes(2, 3) / 4).astype(np.float32) + bias).astype(np.float64)
    powers = np.exp(scores - np.nan_to_num(scores.max(3, keepdims=True), neginf=0))
    weights = powers / np.maximum(powers.sum(3, keepdims=True), 1)
    out = weights * factor @ v
    d_scores = weights * (d_out @ v.swapaxes(2, 3) * factor - (d_out * out).sum(3, keepdims=True))
    d_k, d_v = d_scores.swapaxes(2, 3) @ q / 4, (weights * factor).swapaxes(2, 3) @ d_out
    d_k, d_v = (x.reshape(len(x), -1, sharing, *x.shape[2:]).sum(2) for x in (d_k, d_v))
    return out, d_scores @ k / 4, d_k, d_v, d_scores


def operands(batch=2, heads=4, groups=2, queries=70, keys=150, width=16):
    shapes = [(heads, queries), (groups, keys), (groups, keys), (heads, queries)]
    return [draw(batch, *shape, width, seed=seed) for seed, shape in enumerate(shapes)]


def fused(arrays, device, capfd, mask=None, learns=False, **options):
    """The result and the gradients, which must have come from the fused kernels."""
    q, k, v, d_out = (Tensor(x, device=device).realize() for x in arrays)
    mask = None if mask is None else Tensor(mask, device=device).realize()
    out = q.scaled_dot_product_attention(k, v, mask, enable_gqa=True, scale=0.25, **options)
    results = [out, *out.gradient(q, k, v, *[mask] * learns, gradient=d_out)]
    capfd.readouterr()
    with Context(DEBUG=2):
        Tensor.realize(*results)
    calls = re.findall(r"\bscored_attention\w*", capfd.readouterr().err)
    assert len(calls) == len(set(calls)) == 2 + learns
    return [x.numpy() for x in results]


def check(results, expected):
    for got, wanted in zip(results, expected):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max())


def test_any_mask_value_may_hide_a_whole_row(device, capfd):
    arrays, visible = operands(), draw(2, 1, 70, 150) > 0
    visible[:, :, 5] = visible[1, :, :, 64:] = visible[0, :, 64:] = False
    for hidden in (-1e4, -1e6, -1e8, -1e9, LOWEST, -np.inf):
        mask = np.where(visible, 0, hidden).astype(np.float32)
        check(fused(arrays, device, capfd, mask), by_formula(*arrays, mask))


def test_a_mask_and_causal_together(device, capfd):
    arrays, visible = operands(queries=200, keys=200), np.arange(200) >= np.array([70, 0]).reshape(2, 1, 1, 1)
    bias = np.where(np.tri(200, dtype=bool) & visible, 0, -np.inf).astype(np.float32)
    check(fused(arrays, device, capfd, visible, is_causal=True), by_formula(*arrays, bias))


@pytest.mark.parametrize("shape", [(1, 4, 70, 150), (6, 1, 1, 150)])
def test_a_learned_bias_gets_its_gradient(shape, device, capfd):
    arrays, bias = operands(batch=6), draw(*shape)
    *expected, d_scores = by_formula(*arrays, bias)
    d_bias = d_scores.sum(tuple(axis for axis in range(4) if shape[axis] == 1), keepdims=True)
    check(fused(arrays, device, capfd, bias, learns=True), [*expected, d_bias])


def dropout_factors(batch, heads, queries, keys, p, device=None):
    Tensor.manual_seed(1)
    q, k = (Tensor.zeros(batch, heads, length, 1, device=device) for length in (queries, keys))
    with Context(TRAINING=1):
        return q.scaled_dot_product_attention(k, Tensor.eye(keys).to(q.device), dropout_p=p).numpy() * keys


def test_the_gradient_drops_the_weights_that_the_result_did(device, capfd):
    arrays, factors = operands(), dropout_factors(2, 4, 70, 150, 0.25, device)
    with Context(INTERPRET=1):
        np.testing.assert_allclose(dropout_factors(2, 4, 70, 150, 0.25, "CPU"), factors, rtol=1e-5)
    Tensor.manual_seed(1)
    with Context(TRAINING=1):
        check(fused(arrays, device, capfd, dropout_p=0.25), by_formula(*arrays, np.float32(0), factors))


@pytest.mark.parametrize("device", ["CPU", "CL", "CUDA"], indirect=True)
def test_every_feature_at_once(device, capfd):
    arrays, factors, bias = operands(queries=140), dropout_factors(2, 4, 140, 150, 0.25), draw(1, 1, 140, 150)
    bias[..., :64], bias[..., 100, :] = -np.inf, -1e9
    *expected, d_scores = by_formula(*arrays, np.where(np.tri(140, 150, dtype=bool), bias, -np.inf), factors)
    Tensor.manual_seed(1)
    with Context(TRAINING=1):
        results = fused(arrays, device, capfd, bias, learns=True, dropout_p=0.25, is_causal=True)
    check(results, [*expected, d_scores.sum((0, 1), keepdims=True)])


def test_dropped_weights_are_independent():
    kept = dropout_factors(2, 4, 256, 256, 0.3) > 0
    assert abs(kept.mean() - 0.7) < 0.003
    spectrum = np.abs(np.fft.fftn(kept - kept.mean())) ** 2
    correlations = np.fft.ifftn(spectrum).real.ravel()  # at every shift along the batch, heads, queries and keys
    assert np.abs(correlations[1:] / correlations[0]).max() < 6 / kept.size**0.5


def test_heads_that_lie_side_by_side_are_not_copied(capfd):
    q, k, v, d_out = (Tensor(draw(2, 40, 3, 16, seed=seed)).realize() for seed in range(4))
    out = Tensor.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    results = [x.clone() for x in (out, *out.gradient(q, k, v, gradient=d_out))]
    with Context(DEBUG=2):
        Tensor.realize(*results)
    assert "map_" not in capfd.readouterr().err
    expected = by_formula(*(x.numpy().swapaxes(1, 2) for x in (q, k, v, d_out)), np.float32(0))
    check([x.numpy().swapaxes(1, 2) for x in results], expected)


def test_transforms_and_shards_agree_with_the_separate_ops():
    q, k, v, direction = (Tensor(draw(2, 140, 2, 4, seed=seed)).realize() for seed in range(4))
    bias, visible = Tensor(draw(2, 140, 140)).realize(), Tensor(np.tri(140, dtype=bool)).realize()

    def named(q, bias):
        heads = (x.to(q.device).transpose(1, 2) for x in (q, k, v))
        return Tensor.scaled_dot_product_attention(*heads, bias, is_causal=True)

    def separate(q, bias):
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 2 + bias
        return visible.where(scores, -np.inf).softmax(-1) @ v.transpose(1, 2)

    def results(attend):
        slopes = attend(q, bias).square().sum().gradient(q, bias)
        curvatures = sum(x.square().sum() for x in slopes).gradient(q, bias)
        tangent = jvp(lambda q: attend(q, bias), (q,), (direction,))[1]
        return [x.numpy() for x in (*curvatures, tangent, vmap(lambda q: attend(q, bias))(q.stack(direction)))]

    check(results(named), results(separate))
    split, copied = q.shard(("CPU:0", "CPU:1"), 0), bias.shard(("CPU:0", "CPU:1"))
    gradients = named(split, copied).square().sum().gradient(split, copied)
    check([x.numpy() for x in gradients], [x.numpy() for x in separate(q, bias).square().sum().gradient(q, bias)])


def test_a_narrow_mask_is_read_as_it_is(capfd):
    q, k, v, _ = (Tensor(x).cast(dtypes.bfloat16).realize() for x in operands(keys=100))
    mask = Tensor(draw(70, 100)).cast(dtypes.bfloat16).realize()
    with Context(DEBUG=2):
        out = q.scaled_dot_product_attention(k, v, mask, enable_gqa=True).realize()
    assert "map_" not in capfd.readouterr().err
    expected = by_formula(*operands(keys=100), draw(70, 100))[0]
    np.testing.assert_allclose(out.float().numpy(), expected, atol=2e-2)
