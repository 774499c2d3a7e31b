"""Solutions, factorizations and determinants, against PyTorch and against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from op_checks import case, check, noise

from tinsmith import Device, Tensor, TinyJit, vmap


def invertible(*shape, dtype=np.float32):
    """Well conditioned, but in need of pivoting."""
    n = shape[-1]
    return (noise(shape, 3) + 3 * n**0.5 * np.roll(np.eye(n), 1, 0)).astype(dtype)


def positive(*shape, dtype=np.float32):
    x = noise(shape, 4, dtype=np.float64)
    return (x @ x.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])).astype(dtype)


CASES = [
    case("x.solve(y) ~ torch.linalg.solve(x, y)", invertible(2, 4, 4), (4, 3)),
    case("x.solve(y) ~ torch.linalg.solve(x, y)", invertible(17, 3, 3), (3,)),
    case("x.solve(y) ~ torch.linalg.solve(x, y)", invertible(1, 1), (2, 1, 2)),
    case("x.inv() ~ x.inverse()", invertible(2, 3, 3)),
    case("x.det()", invertible(2, 4, 4)),
    case("x.det()", np.array([[1, 2], [2, 4]], np.float32), order=1),
    case("x.slogdet()", (3, 3, 3), tolerance=1e-4),
    case("x.lu_factor()[0] ~ torch.linalg.lu_factor(x)[0]", invertible(2, 4, 4)),
    case("x.lu_factor()[0] ~ torch.linalg.lu_factor(x)[0]", (4, 2)),
    case("x.lu_factor()[1] + 1 ~ torch.linalg.lu_factor(x)[1]", (16, 3, 5)),
    case("x.lu_factor()[1] + 1 ~ torch.linalg.lu_factor(x)[1]", (15, 12)),
    case("x.cholesky() ~ torch.linalg.cholesky(x)", positive(16, 4, 4)),
    case("x.cholesky(upper=True) ~ torch.linalg.cholesky(x, upper=True)", positive(3, 3)),
    case("x.solve_triangular(y) ~ torch.linalg.solve_triangular(x, y, upper=False)", positive(4, 4), (2, 4, 2)),
    case(
        "x.solve_triangular(y, True, True) ~ torch.linalg.solve_triangular(x, y, upper=True, unitriangular=True)",
        (3, 3),
        (3, 2),
    ),
    case("x.eigh()[0] ~ torch.linalg.eigh(x)[0]", (2, 5, 5), tolerance=1e-4),
    case("x.eigh(True)[1].square() ~ torch.linalg.eigh(x, 'U')[1].square()", (4, 4), tolerance=1e-4),
    case("x.matrix_exp()", (2, 3, 3), tolerance=1e-4),
]


def test_values_and_derivatives():
    check(CASES, compiled=False)


@pytest.mark.parametrize("shape", [(20, 6, 6), (2, 13, 13), (0, 3, 3), (2, 0, 0), (0, 0)])
def test_definitions_hold_in_float64(shape):
    a, p, identity = invertible(*shape, dtype=np.float64), positive(*shape, dtype=np.float64), np.eye(shape[-1])
    assert_allclose(a @ Tensor(a).inv().numpy(), np.broadcast_to(identity, shape), atol=1e-12)
    assert_allclose(Tensor(a).det().numpy(), np.linalg.det(a), rtol=1e-12)
    assert_allclose(Tensor(p).cholesky().numpy(), np.linalg.cholesky(p), atol=1e-12)
    assert_allclose(Tensor(p).eigh()[0].numpy(), np.linalg.eigvalsh(p), atol=1e-12)


@pytest.mark.parametrize(
    "spectrum", [np.repeat([1.0, 2.0, -1.0], 8), np.logspace(-12, 0, 24), np.eye(24)[0] * 1e30, np.zeros(24)]
)
def test_eigh_takes_hard_spectra(spectrum):
    basis = np.linalg.qr(noise((24, 24), dtype=np.float64))[0]
    a, size = (basis * spectrum) @ basis.T, abs(spectrum).max()
    values, vectors = (each.numpy() for each in Tensor(a.astype(np.float32)).eigh())
    assert_allclose(values, np.sort(spectrum), atol=3e-6 * size)
    assert_allclose(a @ vectors, vectors * values, atol=3e-6 * size)
    assert_allclose(vectors.T @ vectors, np.eye(24), atol=3e-6)


@pytest.mark.parametrize(
    "compute, cause",
    [
        (lambda: Tensor([[1.0, 2], [2, 4]]).solve([1.0, 1]), "singular"),
        (lambda: Tensor.arange(1.0, 10).reshape(3, 3).inv(), "singular"),
        (lambda: Tensor([[1.0, 0], [2, 0]]).solve_triangular([1.0, 1]), "singular"),
        (lambda: Tensor([[1.0, 2], [2, 1]]).cholesky(), "not positive definite"),
        (lambda: Tensor([[1.0, 2], [np.nan, 1]]).eigh()[0], "not finite"),
        (lambda: Tensor.ones(2, 3).det(), "not square"),
        (lambda: Tensor.eye(2).solve(Tensor.ones(3)), "do not fit"),
        (lambda: Tensor([[1j]]).inv(), "complex64"),
    ],
)
def test_bad_input_is_an_error(compute, cause):
    with pytest.raises(RuntimeError, match=cause):
        compute().tolist()


def test_a_badly_scaled_matrix_is_not_singular():
    a = np.array([[1e-20, 2e-20], [3e10, 1e10]], np.float32)
    assert_allclose(Tensor(a).solve(a @ np.float32([1, 2])).numpy(), [1, 2], rtol=1e-5)


def test_without_the_check_other_matrices_are_unharmed():
    inverses = Tensor([[[0.0, 0], [0, 0]], [[2, 0], [0, 4]]]).inv(check=False).numpy()
    assert not np.isfinite(inverses[0]).any() and inverses[1].tolist() == [[0.5, 0], [0, 0.25]]


def test_under_the_jit_and_vmap():
    both = TinyJit(vmap(lambda a: a.inv() @ a.cholesky() * a.eigh()[0]))
    for shift in range(3):
        p = positive(2, 3, 3) + shift
        expected = np.linalg.inv(p) @ np.linalg.cholesky(p) * np.linalg.eigvalsh(p)[:, None]
        assert_allclose(both(Tensor(p)).numpy(), expected, atol=2e-5)


@pytest.mark.parametrize("device", ["CPU", "CUDA"])
def test_on_each_device(device):
    if device != "CPU" and device not in Device.get_available_devices():
        pytest.skip(f"there is no {device}")
    p, signal = positive(16, 12, 12), noise((8, 100))
    a, x = Tensor(p, device), Tensor(signal, device)
    results = [a.inv(), a.cholesky(), a[0].eigh()[0], x.rfft(), x[0].fft().exp().sum()]
    expected = [np.linalg.inv(p), np.linalg.cholesky(p), np.linalg.eigvalsh(p[0]), np.fft.rfft(signal)]
    Tensor.realize(*results)
    for got, wanted in zip(results, [*expected, np.exp(np.fft.fft(signal[0])).sum()], strict=True):
        assert_allclose(got.numpy(), wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_svd_of_badly_conditioned_matrices(dtype):
    n, random = 32, np.random.default_rng(0)
    left, right = np.linalg.qr(random.normal(size=(2, n, n)))[0]
    matrices = [left * np.logspace(0, -digits, n) @ right for digits in (3, 6, 14)]
    matrices += [left * np.logspace(0, -digits, n)[:, None] for digits in (5, 12)]
    matrices += [left * np.repeat([1, 1e-3], n // 2) @ right, np.triu(np.ones((n, n))), np.vander(np.linspace(0, 1, n))]
    matrices = np.stack([each / np.linalg.norm(each, 2) for each in matrices]).astype(dtype)
    u, s, vt = (x.numpy() for x in Tensor(matrices).svd())
    tolerance = 200 * np.finfo(dtype).eps
    assert_allclose(s, np.linalg.svd(matrices, compute_uv=False), atol=tolerance)
    assert_allclose(u * s[:, None] @ vt, matrices, atol=tolerance)


def test_equal_singular_values_have_a_gradient():
    orthogonal = np.linalg.qr(noise((5, 5), 1))[0]
    x = Tensor(orthogonal)
    assert_allclose(x.svd()[1].sum().gradient(x)[0].numpy(), orthogonal, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3), (2, 5, 3), (2, 4)])
@pytest.mark.parametrize("full", [False, True])
def test_derivatives_of_singular_vectors(shape, full):
    def loss(x):
        """It depends neither on their signs, nor on the basis for those past the values."""
        u, s, vt = x.svd(full)
        terms = [s.square().square(), (u[..., : s.shape[-1]] @ vt[..., : s.shape[-1], :]).exp()]
        for basis in (u, vt.transpose(-1, -2)):
            for part in (basis[..., :1], basis[..., s.shape[-1] :]):
                terms.append((part @ part.transpose(-1, -2)).exp())
        return sum(term.sum() for term in terms)

    def first(x):
        return (loss(x).gradient(x)[0] * Tensor(way)).sum()

    a, way, step = noise(shape, 2, dtype=np.float64), noise(shape, 5, dtype=np.float64), 1e-6
    for function in (loss, first):
        x = Tensor(a)
        slope = (function(Tensor(a + step * way)) - function(Tensor(a - step * way))).item() / (2 * step)
        assert_allclose((function(x).gradient(x)[0].numpy() * way).sum(), slope, rtol=1e-5)
