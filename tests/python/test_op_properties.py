"""What a table of values cannot show: accuracy, writes, factorizations, symbolic sizes and refusals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from op_checks import integers, noise

from tinsmith import Context, Tensor, Variable, dtypes


@pytest.fixture(params=["interpreted", "compiled"])
def engine(request):
    with Context(INTERPRET=int(request.param == "interpreted")):
        yield


def test_float32_math_is_within_four_ulp(engine):
    every_scale = np.random.default_rng(0).integers(0, 2**32, 40_000, np.uint32).view(np.float32)
    near_one = 1 + noise(5000) * np.logspace(-7, 0, 5000, dtype=np.float32)
    x = np.concatenate([every_scale[np.isfinite(every_scale)], noise(20_000), noise(20_000) * 46, near_one, -near_one])
    references = {name: getattr(np, name) for name in ["tan", "sinh", "cosh", "log10", "reciprocal"]}
    references |= {"a" + name: getattr(np, "arc" + name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]}
    references |= {"rsqrt": lambda v: 1 / np.sqrt(v), "softplus": lambda v: np.logaddexp(v, 0)}
    results = {name: getattr(Tensor(x), name)() for name in references}
    Tensor.realize(*results.values())
    worst = {}
    with np.errstate(all="ignore"):
        for name, reference in references.items():
            exact, got = reference(x.astype(np.float64)), results[name].numpy()
            rounded = exact.astype(np.float32)
            finite = np.isfinite(rounded)
            assert_array_equal(got[~finite], rounded[~finite], err_msg=name)
            worst[name] = np.max(np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite])))
    assert {name: error for name, error in worst.items() if error > 4} == {}


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, *dtypes.fp8s], ids=str)
def test_narrow_floats_give_the_float32_result_rounded(engine, dtype):
    def results(x, y):
        unary = [getattr(x, name)() for name in ["exp", "tanh", "sigmoid", "gelu", "softplus", "round", "relu", "sign"]]
        binary = [x + y, x * y, x / (y.abs().maximum(1)), x.maximum(y), x.lerp(y, 0.25), (x < y).where(x, y)]
        along = [x.softmax(1), x.cumsum(1), x.cummax(1)[0], x.sort(1)[0], x.pad((1, -1), value=0.5)]
        reduced = [x.sum(1), x.mean(1), x.var(1), x.max(1), x.logsumexp(1), (x @ y.T).flatten()]
        return Tensor.stack(unary + binary + along), Tensor.cat(*reduced)

    x, y = (Tensor(noise((3, 7), seed)).cast(dtype).realize() for seed in (0, 1))
    for got, exact in zip(results(x, y), results(x.float(), y.float()), strict=True):
        assert got.dtype == dtype
        assert_allclose(got.numpy(), exact.cast(dtype).numpy(), rtol=2.0 ** -dtypes.finfo(dtype)[1], atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("size, k", [(300, 2), (5001, 11)])
def test_the_top_of_a_long_row_is_the_start_of_its_sort(size, k, dtype):
    values = (noise((size, 4)) * [0, 1, 50, 50]).round().astype(dtype)
    values[:, 0] = -np.inf if dtype == "float32" else np.iinfo(dtype).min
    values[[7, size - 1], 3] = np.nan if dtype == "float32" else 1000
    for top, whole in zip(Tensor(values).topk(k, 0), Tensor(values).sort(0, descending=True), strict=True):
        assert top.dtype == whole.dtype
        assert_array_equal(top.numpy(), whole.numpy()[:k])


ROWS, MASK = np.array([2, 0, -1]), integers((4, 5), 0, 2).astype(bool)
KEYS = [1, (-1, 2), np.s_[1:3], np.s_[::-2, 1::2], np.s_[..., None, ::3], np.s_[3:1], ROWS, np.s_[:, ROWS]]
KEYS += [np.s_[ROWS, :, ROWS], np.s_[1:, ROWS[:, None], ROWS], np.s_[::2, ROWS, ::-1], MASK, np.s_[MASK[:, 0], 1]]


def test_writes_through_every_kind_of_subscript(engine):
    written = []
    for key in KEYS:
        ours = tuple(Tensor(k) if isinstance(k, np.ndarray) else k for k in (key if isinstance(key, tuple) else [key]))
        for value in (7.5, noise(np.zeros((4, 5, 6))[key].shape, 1), noise(np.zeros((4, 5, 6))[key].shape[-1:], 2)):
            expected = noise((4, 5, 6))
            x = Tensor(expected)
            x[ours] = value if isinstance(value, float) else Tensor(value)
            expected[key] = value
            written.append((key, x, expected))
    Tensor.realize(*[x for _, x, _ in written])
    for key, x, expected in written:
        assert_array_equal(x.numpy(), expected, err_msg=str(key))


@pytest.mark.parametrize(
    "copy",
    [
        "x.cat()",
        "x.stack()[0]",
        "x.pad((0, 0))",
        "x.pad((0, 0), 'reflect')",
        "x.roll(0, 0)",
        "x.repeat(1)",
        "x.repeat_interleave(1)",
        "x ** 1",
        "x.interpolate((3,))",
        "Tensor.einsum('i', x)",
        "x.logcumsumexp()",
        "x.sum(())",
        "x.max_pool2d((1,))",
        "x.clamp(0)",
    ],
)
def test_a_copy_that_changes_nothing_is_still_a_copy(copy):
    x = Tensor([1.0, 2.0, 3.0])
    eval(copy).assign(0).realize()
    assert x.tolist() == [1, 2, 3]


def test_repeated_values_with_no_device_can_be_written():
    x = Tensor.arange(2).repeat(2)
    y = x.const_like(5)
    x[0] = y[0] = 9
    assert (x.tolist(), y.tolist()) == ([9, 1, 0, 1], [9, 5, 5, 5])


@pytest.mark.parametrize("length", [4, Variable("n", 1, 6).bind(4)], ids=["constant", "symbolic"])
def test_the_gradient_of_strided_windows_reads_nothing_past_a_slice(length):
    draw = np.random.default_rng(0).standard_normal
    x, weights, seed = Tensor(draw((10, 6, 2)))[:, :length], Tensor(draw((10, 9, 1, 2, 3))), draw((10, 9, 3))
    y = (x.pad((None, (1, 1), None)).unfold(1, 3, 2).unsqueeze(1) * weights).sum((3, 4))
    gradients = []
    for past_the_end in (0, np.nan):
        seed[:, :, 2] = past_the_end
        gradients.append(y.gradient(x, gradient=Tensor(seed)[:, :, : y.shape[2]])[0][:, :4].numpy())
    np.testing.assert_array_equal(*gradients)


def test_symbolic_positions_count_from_the_end():
    x = Tensor([0, 1, 2, 3, 4])
    assert x[: Variable("n", 1, 5).bind(4)][-2:].tolist() == [2, 3]
    assert [x[Variable("i", -5, 4).bind(i)].item() for i in (-5, -1, 0, 4)] == [0, 4, 0, 4]


def test_views_write_through():
    x = Tensor.zeros(3, 3, dtype="int32")
    x.diagonal().assign(1)
    x.chunk(3, 1)[2].T[0, ::2] += 5
    x.rearrange("a b -> (b a)")[1] = 7
    assert x.tolist() == [[1, 0, 5], [7, 1, 0], [0, 0, 6]]


MATRICES = [noise(shape) for shape in [(1, 1), (4, 4), (2, 5, 3), (3, 7), (12, 12), (0, 3), (0, 2, 2)]]
MATRICES += [
    np.zeros((3, 2), "f"),
    np.ones((4, 4), "f"),
    np.eye(3, dtype="f"),
    noise((3, 3)) * 1e30,
    noise((3, 3)) * 1e-30,
]


def assert_orthonormal_columns(q):
    assert_allclose(q.mT @ q, np.broadcast_to(np.eye(q.shape[-1]), (q.mT @ q).shape), atol=1e-5)


@pytest.mark.parametrize("a", MATRICES, ids=lambda a: str(a.shape))
def test_qr_and_svd(a):
    tolerance, k = 1e-5 * np.abs(a).max(initial=0), min(a.shape[-2:])
    factors = [*Tensor(a).qr(), *Tensor(a).svd()]
    Tensor.realize(*factors)
    q, r, u, s, vt = (t.numpy() for t in factors)
    assert_allclose(q @ r, a, atol=tolerance)
    assert_array_equal(r, np.triu(r))
    assert_allclose(s, np.linalg.svd(a, compute_uv=False), atol=tolerance)
    assert_allclose(u[..., :k] * s[..., None, :] @ vt[..., :k, :], a, atol=tolerance)
    for orthogonal in (q, u, vt):
        assert_orthonormal_columns(orthogonal)
    assert [t.shape for t in Tensor(a).svd(False)] == [t.shape for t in np.linalg.svd(a, full_matrices=False)]


def test_gradients_of_factorizations():
    a = noise((4, 3))
    x = Tensor(a)
    u, _, vt = np.linalg.svd(a, full_matrices=False)
    assert_allclose(x.svd()[1].sum().gradient(x)[0].numpy(), u @ vt, atol=1e-4)
    volume = x.qr()[1].diagonal().abs().log().sum()
    assert_allclose(volume.gradient(x)[0].numpy(), np.linalg.pinv(a).T, atol=1e-4)


def test_newton_schulz_finds_the_nearest_orthogonal_matrix():
    for a in (noise((3, 5)), noise((2, 6, 2))):
        u, _, vt = np.linalg.svd(a, full_matrices=False)
        assert_allclose(Tensor(a).newton_schulz(15, (2, -1.5, 0.5)).numpy(), u @ vt, atol=1e-4)


@pytest.mark.parametrize(
    "expression",
    [
        "x.mean(0), x.var(0), x.std(), x.logsumexp(0), x.argmax(0), x.softmax(0), x.log_softmax(0), x.layernorm(0)",
        "x.T @ x, x @ x.T, Tensor.einsum('ij,ik->jk', x, x), x.normalize(dim=0), x.cumsum(0), x.logcumsumexp(0)",
        "x.cat(x), x.stack(x, dim=1), x.pad((0, 0, 1, 2), value=3), x.tril(), x.roll(1, 0), x.repeat(2, 1)",
        "x[-1], x[1:], x[:-1], x[::-1], x[:2], x[Tensor([0, -1])], x[:, 1::2], x.flatten(), Tensor.arange(x.shape[0])",
        "x.scaled_dot_product_attention(x, x, is_causal=True), x[:1].scaled_dot_product_attention(x, x)",
        "x.cross_entropy(x.argmin(1)), x.T[None].conv2d(Tensor.ones(2, 4, 2)), x.T.max_pool2d((2,), 1), x.sort(0)[0]",
    ],
)
def test_a_symbolic_size_gives_what_its_value_gives(expression):
    def summary(result):
        weight = Tensor(1.0)
        for size in result.shape:
            weight = weight.unsqueeze(-1) * 1.5 + Tensor.arange(size)
        return (result * weight).sum().item()

    data = Tensor(noise((9, 4)))
    for length in (3, 9):
        symbolic, plain = (
            eval(expression, {"x": data[:n], "Tensor": Tensor}) for n in (Variable("n", 2, 9).bind(length), length)
        )
        assert_allclose([summary(t) for t in symbolic], [summary(t) for t in plain], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("error", "expressions"),
    [
        (
            IndexError,
            [
                "x[2]",
                "x[0, -4]",
                "x[0, 0, 0]",
                "x[..., ...]",
                "x[x]",
                "x[i[:3] > 0]",
                "x[i[:2], i]",
                "x.softmax(2)",
                "x.unsqueeze(3)",
                "x.squeeze(-3)",
                "x.transpose(0, 2)",
                "x.roll(1, 5)",
                "x.cat(x, dim=2)",
                "x.stack(x, dim=3)",
                "x[0].tril()",
                "x.sort(2)",
                "x.cummax(2)",
                "x[0].qr()",
                "Tensor.einsum('ijk', x)",
                "Tensor.einsum('ij->ik', x)",
                "Tensor.einsum('ij->ii', x)",
            ],
        ),
        (
            ValueError,
            [
                "x[::0]",
                "x @ x",
                "x.cat(x.T)",
                "x.stack(x.T)",
                "x.split([1, 2])",
                "x.split(0)",
                "x.chunk(0)",
                "x.diag()",
                "x.diagonal(0, 1, -1)",
                "x.unfold(1, 4, 1)",
                "x.unfold(1, 2, 0)",
                "x.roll((1, 1), 0)",
                "x.repeat(2)",
                "x.repeat(-1, 1)",
                "x.pad((1,))",
                "x.pad_to(1, 3)",
                "x.pad((3, 0), 'reflect')",
                "x.pad((4, 0), 'circular')",
                "x.pad((-2, -2))",
                "x[None].flatten(2, 0)",
                "x.topk(4)",
                "x.clamp()",
                "i ** -1",
                "i.one_hot(-1)",
                "x.scatter(0, i, x)",
                "Tensor.eye(-1)",
                "Tensor.linspace(0, 1, -1)",
                "Tensor.arange(0, 3, 0)",
                "Tensor.einsum('ij,jk', x)",
                "Tensor.einsum('ij', x, x)",
                "Tensor.einsum('ij,jk', x, x)",
                "Tensor.einsum('ii', x)",
                "Tensor.einsum('i$', x)",
                "x.rearrange('a b')",
                "x.rearrange('a b -> a')",
                "x.rearrange('a a -> a a')",
                "x.rearrange('a (b c) -> a b c')",
                "x.rearrange('a (b c) -> a b c', b=2)",
                "x.rearrange('a b -> b a', c=1)",
                "x.rearrange('a (b -> a b')",
                "x.conv2d(x)",
                "x[None].conv2d(x[None], groups=2)",
                "x[None].conv2d(x[None], stride=0)",
                "x[None].conv2d(x[None], padding=(1, 1, 1))",
                "x[None].conv2d(x[None], dilation=2)",
                "x.max_pool2d(3)",
                "x[0].avg_pool2d()",
                "x.interpolate((0,))",
                "x.interpolate((2,), 'nearest', True)",
                "x.cross_entropy(i)",
                "x.cross_entropy(x, label_smoothing=2)",
                "x.nll_loss(i[:2], x)",
                "x.scaled_dot_product_attention(x.T, x)",
                "x.scaled_dot_product_attention(x, x, None, 2.0)",
                "x.dropout(2)",
                "x.multinomial(4)",
                "Tensor.rand(-1)",
                "Tensor.rand(2, dtype='int32')",
                "Tensor.randint(2, low=3, high=3)",
            ],
        ),
        (NotImplementedError, ["x.pad((1, 1), 'mirror')"]),
        (OverflowError, ["Tensor.arange(129, dtype='int8')", "Tensor.arange(-1, 2, dtype='uint8')"]),
        (
            TypeError,
            [
                "x.one_hot(3)",
                "x.bitwise_not()",
                "x.embedding(x)",
                "x.masked_select(x)",
                "x.masked_fill(x, 0)",
                "x.cross_entropy(x[:, 0])",
                "x.scatter(0, i[None], i[None])",
                "x.__setitem__(0, i)",
                "Tensor.randint(2, dtype='float32')",
            ],
        ),
    ],
)
def test_bad_arguments_are_refused(error, expressions):
    names = {"x": Tensor(noise((2, 3))), "i": Tensor([0, 1, 1]), "Tensor": Tensor}
    for expression in expressions:
        with pytest.raises(error):
            eval(expression, names)
            pytest.fail(f"{expression} was accepted")


@pytest.mark.parametrize(
    ("name", "count", "formula"),
    [
        ("elu", 1, lambda x, a: (x > 0).where(x, a * (x.exp() - 1))),
        ("celu", 1, lambda x, a: (x > 0).where(x, a * ((x / a).exp() - 1))),
        ("selu", 2, lambda x, a, b: b * (x > 0).where(x, a * (x.exp() - 1))),
        ("softplus", 1, lambda x, a: (1 + (a * x).exp()).log() / a),
        ("hardsigmoid", 2, lambda x, a, b: (a * x + b).clip(0, 1)),
    ],
)
def test_activations_take_tensors_as_parameters(engine, name, count, formula):
    x, activation = Tensor([[-2.0], [-0.25], [0.5], [3.0]]), getattr(Tensor, name)
    parameters = [Tensor([0.3, 1.5]), Tensor([0.4, 0.7])][:count]
    ours, expected = activation(x, *parameters), formula(x, *parameters)
    gradients = [y.sum().gradient(x, *parameters) for y in (ours, expected)]
    for a, b in (ours, expected), *zip(*gradients):
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-6)

    assert activation(x.half(), *parameters).dtype == dtypes.float32
    assert (activation(x.half(), 2).dtype, activation(x.int(), 2).dtype) == (dtypes.half, dtypes.float32)
    numbers = (3, 0.1)[:count]
    assert_allclose(activation(x.double(), *numbers).numpy(), formula(x.double(), *numbers).numpy(), rtol=1e-12)


def test_a_hard_sigmoid_may_be_flat(engine):
    x = Tensor([-1.0, 2.0])
    assert x.hardsigmoid(0, 0.25).tolist() == x.hardsigmoid(Tensor([0.0]), 0.25).tolist() == [0.25, 0.25]


@pytest.mark.parametrize(("default", "expected"), [("int64", dtypes.int64), ("int8", dtypes.int32)])
def test_positions_follow_a_wider_default_integer(engine, default, expected):
    def positions(x):
        tops = [x.topk(k, largest=largest)[1] for k, largest in ((1, True), (2, True), (2, False))]
        pooled = x.reshape(1, 2, 150).max_pool2d(return_indices=True)[1]
        return [x.argsort(), x.sort()[1], *tops, (x > 0).nonzero(), pooled]

    x = Tensor(noise(300))
    usual = [found.tolist() for found in positions(x)]
    with Context(DEFAULT_INT=default):
        assert [(found.dtype, found.tolist()) for found in positions(x)] == [(expected, values) for values in usual]
