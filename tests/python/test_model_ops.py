"""The ops that the front ends share, from medians to recurrent steps, against PyTorch's values and derivatives."""

import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from op_checks import case, check, floats, integers, noise

from tinsmith import Context, Tensor, TinyJit, Variable, _core

NAN = float("nan")
WITH_NAN = floats(3, NAN, 1, 2, 5, 4, 0, 7, NAN, NAN, NAN, NAN).reshape(3, 4)
ROWS, BINS = np.sort(noise((3, 7))), integers(30, 0, 6)
IDS, OFFSETS = np.array([1, 4, 2, 2, 0, 3, 4]), np.array([0, 2, 2, 6])


def bag(options, *weights, offsets=OFFSETS):
    ours = f"x.embedding_bag(y, z, {options})"
    return case(f"{ours} ~ F.embedding_bag(y, x, z, {options})", (5, 3), IDS, offsets, *weights, order=1)


def resize(size, mode, shape, **options):
    theirs = {"linear": ["linear", "bilinear", "trilinear"][len(size) - 1], "cubic": "bicubic"}.get(mode, mode)
    given = "".join(f", {name}={value}" for name, value in options.items())
    target = f"size={size}" if "scale" not in options else ""
    reference = f"F.interpolate(x, mode='{theirs}', {target}{given.replace('scale', 'scale_factor')})".replace(
        ", , ", ", "
    )
    return case(f"x.interpolate({size}, '{mode}'{given}) ~ {reference}", shape, order=1)


TABLES = {
    "pools": [
        case("x.adaptive_avg_pool(4) ~ F.adaptive_avg_pool1d(x, 4)", (2, 11)),
        case("x.adaptive_avg_pool((2, 1)) ~ F.adaptive_avg_pool2d(x, (2, 1))", (2, 6, 5)),
        case("x.adaptive_avg_pool((3, 7, 2)) ~ F.adaptive_avg_pool3d(x, (3, 7, 2))", (2, 5, 3, 4)),
        case("x.adaptive_max_pool((3, 2)) ~ F.adaptive_max_pool2d(x, (3, 2), True)", (2, 6, 4)),
        case("x.adaptive_max_pool((3, 5)) ~ F.adaptive_max_pool2d(x, (3, 5), True)", noise((2, 8, 3)).round()),
    ],
    "resizing": [
        *[
            resize(size, mode, (1, 2, 7, 5), align_corners=align, antialias=antialias)
            for size in [(3, 8), (10, 2)]
            for mode in ("linear", "cubic")
            for align, antialias in [(False, False), (True, False), (False, True)]
        ],
        *[
            resize((11, 3), mode, (1, 2, 7, 5), scale=(1.7, 0.6))
            for mode in ("nearest", "nearest-exact", "linear", "cubic")
        ],
        *[resize((7, 3), mode, (1, 2, 7, 5), scale=(1.1, 0.6)) for mode in ("nearest-exact", "linear", "cubic")],
        case("x.interpolate(7, 'nearest', scale=1.1) ~ F.interpolate(x, scale_factor=1.1)", (1, 2, 7), order=0),
        case(
            "x.resample_axis(0, y) ~ torch.stack([x[0], x[0].lerp(x[1], 0.25), x[2]])",
            (3, 2),
            floats(-1, 0.25, 2),
            order=0,
        ),
    ],
    "order": [
        case("x.kthvalue(2, 0)", (4, 3)),
        case("x.kthvalue(3, -1, True)", (4, 3)),
        case("x.kthvalue(1)", ()),
        case("x.median()", (3, 4)),
        case("x.median(1), x.argmedian(1) ~ x.median(1)", (3, 4, 2)),
        case("x.median(0, True) ~ x.median(0, True)[0]", integers((5, 2), -9, 9)),
        case("x.median(1), x.argmedian(1) ~ x.median(1)", WITH_NAN, order=0),
        case("x.nanmedian(1), x.nanmedian() ~ x.nanmedian(1)[0], x.nanmedian()", WITH_NAN, order=0),
        case("x.searchsorted(y) ~ torch.searchsorted(x, y)", ROWS, (3, 5)),
        case("x.searchsorted(y) ~ torch.searchsorted(x, y)", ROWS[0], WITH_NAN),
        case("x.searchsorted(y) ~ torch.searchsorted(x, y)", floats(), (2,)),
        case("x.searchsorted(y, True) ~ torch.searchsorted(x, y, right=True)", np.sort(BINS)[:16], BINS - 1),
    ],
    "groups": [
        case("x.bincount()", BINS),
        case("x.bincount(minlength=3)", BINS[:0]),
        case("x.bincount(y, 9) ~ torch.zeros(9).index_add(0, x, y)", BINS, (30,)),
        case("x.unique()", BINS),
        case("x.unique_groups() ~ x.unique(return_inverse=True, return_counts=True)", BINS.reshape(5, 6)),
        case("x.unique_groups() ~ x.unique(return_inverse=True, return_counts=True)", BINS[:0]),
        case("x.unique_groups(True) ~ x.unique_consecutive(True, True)", BINS > 2),
        *[bag(f"mode='{mode}'") for mode in ("sum", "mean", "max")],
        bag("mode='mean', padding_idx=-1"),
        bag("mode='sum', per_sample_weights=w", (7,)),
        bag("include_last_offset=True", offsets=np.array([0, 3, 7])),
    ],
    "steps": [
        case("x.lstm_step(y) ~ torch.lstm_cell(x, (y, y), torch.eye(12), torch.zeros(12, 3))", (2, 12), (2, 3)),
        case("x.gru_step(y @ z.T, y) ~ torch.gru_cell(x, y, torch.eye(9), z)", (2, 9), (2, 3), (9, 3)),
        case(
            "x.rotary(y.cos(), y.sin(), True) ~ "
            "torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * (1j * y).exp()).flatten(-2)",
            (4, 2, 6),
            (4, 1, 3),
        ),
        case(
            "x.rotary(y.cos(), y.sin()) ~ "
            "torch.cat([(c := torch.complex(x[:, :2], x[:, 2:4]) * (1j * y).exp()).real, c.imag, x[:, 4:]], 1)",
            (3, 7),
            (3, 2),
        ),
    ],
}


@pytest.mark.parametrize("topic", TABLES)
def test_values_and_derivatives(topic):
    check(TABLES[topic], compiled=False)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "cubic"])
def test_the_gradient_of_a_resize_is_its_transpose(mode):
    settings = [{}, {"scale": 0.5}, {"scale": 1.7}, {"scale": 3}, {"scale": 1e300}]
    settings += [{"align_corners": True}, {"align_corners": True, "antialias": True}] * ("nearest" not in mode)
    for (length, size), options in itertools.product(
        [(1, 5), (9, 1), (2, 31), (17, 8), (12, 36), (30, 51), (40, 3), (24, 12)], settings
    ):
        with Context(DEV="INTERP"):
            matrix = Tensor.eye(length).interpolate(size, mode, **options)
            x = Tensor.zeros(size, length).contiguous()
            (gradient,) = x.interpolate(size, mode, **options).gradient(x, gradient=Tensor.eye(size))
            np.testing.assert_allclose(
                gradient.numpy(), matrix.numpy().T, atol=1e-6, err_msg=f"{length, size, options}"
            )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_gradient_of_a_long_resize_loses_nothing_to_rounding(mode):
    x = Tensor.zeros(3_000_001).contiguous()
    (gradient,) = x.interpolate(2_100_000, mode, scale=0.7).sum().gradient(x)
    assert gradient.numpy().sum(dtype=np.float64) == pytest.approx(2_100_000, abs=0.1)


def test_an_infinite_gradient_of_a_resize_reaches_only_what_was_read():
    x = Tensor.zeros(8).contiguous()
    (gradient,) = x.interpolate(4, "linear").gradient(x, gradient=Tensor([1, math.inf, 1, 1]))
    assert gradient.tolist() == [0.5, 0.5, math.inf, math.inf, 0.5, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    "compute, cause",
    [
        (lambda: Tensor([1.0]).kthvalue(2), "out of range"),
        (lambda: Tensor.ones(0, 2).median(0), "no elements"),
        (lambda: Tensor.ones(2, 3).searchsorted(Tensor.ones(3, 3)), "differ"),
        (lambda: Tensor([1, -1]).bincount(), "no such bin .got -1"),
        (lambda: Tensor([1, 5]).bincount(size=3).tolist(), "5"),
        (lambda: Tensor.ones(5, 2).embedding_bag(IDS, [0, 3, 2]).tolist(), "offsets must rise"),
        (lambda: Tensor.ones(5, 2).embedding_bag(IDS, [1, 3]).tolist(), "offsets must rise"),
        (lambda: Tensor.ones(4, 2).embedding_bag(IDS, OFFSETS).tolist(), "4"),
        (lambda: Tensor.ones(2, 9).lstm_step(Tensor.ones(2, 3)), "4 parts"),
        (lambda: Tensor.ones(4).rotary(Tensor.ones(3), Tensor.ones(3)), "do not fit"),
        (lambda: Tensor.ones(4).adaptive_avg_pool((2, 2)), "cannot pool"),
        (lambda: Tensor.ones(4).interpolate(2, "nearest", antialias=True), "only the linear and cubic"),
        (lambda: Tensor([0.5, 0.5]).sample_top_p(0), "above 0"),
        (lambda: Tensor([0.5, NAN]).sample_top_p(0.5).tolist(), "finite"),
        (lambda: Tensor([1.0]).keyed_rand(3), "one uint64"),
    ],
)
def test_bad_input_is_an_error(compute, cause):
    with pytest.raises(RuntimeError, match=cause):
        compute()


def test_symbolic_lengths_in_a_replay():
    line = Tensor(ROWS[0]).realize()
    summary = TinyJit(lambda x: (x.median(), x.searchsorted(Tensor([9.0])), (x > 0).int().bincount(size=2)))
    for n in (7, 1, 4, 6):
        middle, place, counts = (each.tolist() for each in summary(line[: Variable("n", 1, 7).bind(n)]))
        assert (middle, place, sum(counts)) == (ROWS[0, (n - 1) // 2], [n], n)


def test_running_statistics_are_pytorchs():
    x, mean, variance = noise((6, 3)), torch.ones(3), torch.full((3,), 2.0)
    ours = _core.nn_running_stats(mean.numpy(), variance.numpy(), *_core.nn_batch_stats(x), 0.3, 6)
    torch.nn.functional.batch_norm(torch.tensor(x), mean, variance, training=True, momentum=0.3)
    assert_allclose([each.numpy() for each in ours], [mean, variance], rtol=1e-5)


def test_top_p_keeps_to_each_rows_nucleus():
    Tensor.manual_seed(0)
    drawn = Tensor([[0.1, 0.5, 0.05, 0.35], [0.9, 0.05, 0.05, 0]]).repeat(2000, 1).sample_top_p(0.8).numpy()
    assert_allclose(np.bincount(drawn[::2, 0]) / 2000, [0, 0.5 / 0.85, 0, 0.35 / 0.85], atol=0.04)
    assert set(drawn[::2, 0]) == {1, 3} and not drawn[1::2].any()


def key(number=7):
    return Tensor([number], dtype="uint64")


@pytest.mark.parametrize(
    "draw, distribution",
    [
        (lambda n: key().keyed_rand(n), torch.distributions.Uniform(0, 1)),
        (lambda n: key().keyed_randn(n), torch.distributions.Normal(0, 1)),
        (lambda n: key().keyed_exponential(n, 3), torch.distributions.Exponential(3)),
        (
            lambda n: key().keyed_randint(n, -(2**63), 2**63 - 1, "int64"),
            torch.distributions.Uniform(-(2.0**63), 2.0**63),
        ),
    ],
)
def test_keyed_draws_have_their_distribution(draw, distribution):
    shares = distribution.cdf(torch.tensor(draw(20_000).numpy()).float().sort()[0])
    assert (shares - torch.linspace(0, 1, 20_000)).abs().max() < 0.015  # Kolmogorov's test, at about 1 in 4,000


def test_keyed_draws_depend_on_the_key_and_the_start_alone():
    line = key().keyed_bits(30).numpy()
    assert_array_equal(key().keyed_bits((2, 3, 4), start=6).numpy().ravel(), line[6:])
    assert len({*line, *key(8).keyed_bits(30).numpy()}) == 60
    assert set(key().keyed_randint(200, -1, 1).tolist()) == {-1, 0, 1}
    assert key().keyed_rand(5000, "bfloat16").max().item() == 1 - 2**-8
    assert sorted(key().keyed_multinomial([1.0, 0, 2, 3], 3).tolist()) == [0, 2, 3]
