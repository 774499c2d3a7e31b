"""Complex tensors."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from op_checks import case, check, noise

from tinsmith import Tensor, TinyJit, dtypes, function, vmap

Z = (noise((3, 4)) + 1j * noise((3, 4), 1)).astype(np.complex64)

FORMULAS = [
    "a + b",
    "a - 2j",
    "a * b",
    "a * z",
    "a / b",
    "2 / a",
    "a / z",
    "-a",
    "a.conj()",
    "a ** b",
    "a ** 2",
    "2 ** a",
]
FORMULAS += [f"a.{name}()" for name in "exp expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh".split()]
FORMULAS += ["a.sigmoid()", "a.abs() * b", "a.angle() * b", "a @ b.T", "a.sum(0)", "a.mean()"]
FORMULAS += [
    "a.cumsum(1)",
    "a.flip(0)[1:, ::2] * a[0, 0]",
    "a[[2, 0, 2]]",
    "T.stack([a, z], 1)",
    "a.tril().repeat(2, 1)",
]
FORMULAS += [
    "T.einsum('ij,ij->j', a, b)",
    "a.masked_fill(z > 0, 1j)",
    "a.unfold(1, 2, 1)",
    "a.contiguous().reshape(-1)",
]


def test_values_and_derivatives():
    def spelled(formula, as_real, join):
        return f"(lambda a, b, z, T: {as_real}({formula}))({join}(x, y), {join}(z, w), z, T)"

    ours, theirs = (
        ("Tensor.as_real", "Tensor.complex"),
        ("(lambda v: torch.stack([v.real, v.imag], -1))", "torch.complex"),
    )
    cases = [case(f"{spelled(f, *ours)} ~ {spelled(f, *theirs)}", *[(3, 4)] * 4, tolerance=1e-4) for f in FORMULAS]
    check(cases, compiled=False)


def test_creation_and_reading():
    assert Tensor([1, 2j]).tolist() == [1, 2j] and Tensor([1, 2j]).dtype is dtypes.complex64
    assert Tensor(0.1j, dtype="complex128").item() == 0.1j and Tensor(1j).dtype is dtypes.complex64
    assert Tensor.full((2,), 1 + 2j).tolist() == [1 + 2j] * 2
    assert (Tensor.zeros(2, dtype="complex64") + Tensor.eye(2, dtype="complex64")).tolist() == [[1, 0], [0, 1]]
    assert Tensor([0, 1j]).bool().tolist() == [False, True]
    assert_array_equal(Tensor(Z).bitcast("float32").numpy(), Z.view(np.float32))
    assert_array_equal(pickle.loads(pickle.dumps(Tensor(Z))).cast("complex128").numpy(), Z)


def test_a_number_takes_the_precision_of_its_tensor():
    assert (Tensor([1.0]) * 1j).dtype is (Tensor([1]) * 1j).dtype is dtypes.complex64
    assert (Tensor([1.0], dtype="float64") * 0.1j).item() == 0.1j


def test_extreme_magnitudes():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j, -4, 0], np.complex64)
    assert_allclose(Tensor(z).abs().numpy(), abs(z), rtol=1e-6)
    assert_allclose(Tensor(z).sqrt().numpy(), np.sqrt(z), rtol=1e-6)
    assert_allclose((Tensor(z[:3]) / Tensor(z[:3])).numpy(), 1, atol=1e-6)


def test_dlpack_shares_memory():
    theirs = torch.tensor(Z)
    ours = Tensor.from_dlpack(theirs.T)
    ours[0].assign(ours[0] * 1j).realize()
    assert_array_equal(theirs[:, 0], Z[:, 0] * 1j)
    assert_array_equal(np.from_dlpack(Tensor(Z, device="CPU").conj()), Z.conj())


def test_writes():
    z, expected = Tensor(Z).realize(), Z.copy()
    for each in (z, expected):
        each[1:, ::2] = each[:2, 1::2] * 1j
        each[0] = 2
        each[[0, 2], [1, 3]] = 3j
        each *= each
    assert_allclose(z.numpy(), expected, rtol=1e-6)


def test_a_complex_leaf_gets_the_conjugate_gradient():
    z = Tensor(Z, requires_grad=True)
    ((z * z.conj()).real.sum() + z[0].imag.sum()).backward()
    assert_allclose(z.grad.numpy(), 2 * Z + [[1j], [0], [0]], rtol=1e-6)


@pytest.mark.parametrize(
    "wrap", [TinyJit, vmap, function(precompile=True), lambda f: lambda z: f(z.shard(("CPU:0", "CPU:1"), 1))]
)
def test_transforms(wrap):
    turn = wrap(lambda z: z * z.sum(-1, keepdim=True) + 1j)
    for z in (Z, 2 * Z, 3 * Z):
        assert_allclose(turn(Tensor(z)).numpy(), z * z.sum(-1, keepdims=True) + 1j, rtol=1e-5)


@pytest.mark.parametrize(
    "op", ["max", "argmax", "prod", "sort", "var", "relu", "floor", "ceil", "softmax", "gelu", "float", "sign", "erfc"]
)
def test_other_ops_refuse(op):
    with pytest.raises(TypeError, match="complex64"):
        getattr(Tensor(Z), op)()


def test_products_with_a_real_matrix():
    x = noise((4, 3), 2)
    assert_allclose((Tensor(x) @ Tensor(Z) @ Tensor(x)).numpy(), x @ Z @ x, rtol=1e-5)


def test_normal_numbers_have_two_parts():
    Tensor.manual_seed(0)
    assert_allclose(np.cov(Tensor.randn(4000, dtype="complex64").as_real().numpy().T), np.eye(2) / 2, atol=0.05)
    with pytest.raises(TypeError, match="complex64"):
        Tensor.uniform(2, dtype="complex64")
