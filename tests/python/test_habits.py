"""Printing, numbers from tensors, and what users of PyTorch and tinygrad type out of habit."""

import math
import pickle

import numpy as np
import pytest

import tinsmith
from tinsmith import Context, Tensor, TinyJit, UOp, Variable, dtypes, grad, nn, vmap
from tinsmith.uop.ops import KernelInfo, Ops

NORMAL = np.random.default_rng(0).normal(size=2400)
ARRAYS = [
    np.float32([[1, 2.5], [-3, 4]]),
    np.float32([0.1, np.nan, -np.inf]),
    np.float32([np.nan]),
    np.float32([1e-5, 1, 3e38]),
    np.float32([1e-4, 2e-4, -0.0]),
    np.float64([1 / 3, 1e100]),
    np.float16([0.1, 65504]),
    np.float16([0.1, 3.14]),
    np.complex64([1 + 2j, 0.5 - 1.25j]),
    np.float32(0.1),
    np.int64(-7),
    np.array([[True, True]]),
    np.zeros((2, 0), "f4"),
    np.arange(-30, 30, dtype="i4"),
    np.arange(2000, dtype="i8").reshape(2, 1000),
    NORMAL[:40].astype("f4").reshape(2, 20),
    NORMAL[:24].reshape(2, 3, 4),
    NORMAL.astype("f4").reshape(10, 8, 30),
    (NORMAL[:12] * 10.0 ** np.arange(-6, 6)).astype("f4"),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype}{array.shape}")
def test_print_is_numpys(array):
    assert str(Tensor(array)) == f"{Tensor(array)}" == str(array)


@Context(DEV="CPU")
def test_repr_has_values_and_dtype():
    assert repr(Tensor([[1.0, 2], [3, 4]]) * 2) == "Tensor([[2., 4.],\n        [6., 8.]], dtype=float32)"
    assert (
        repr(Tensor.arange(1 << 30)[:2000])
        == "Tensor([   0,    1,    2, ..., 1997, 1998, 1999], shape=(2000,), dtype=int32)"
    )
    assert str(Tensor([1.5, 2], dtype="bfloat16")) == "[1.5 2. ]"
    assert str(Tensor([1, 2, 3])[: Variable("n", 1, 3).bind(2)]) == "[1 2]"


def test_repr_never_raises_and_hides_no_fault():
    assert "__init__" in repr(Tensor.__new__(Tensor))
    for unknown in (Tensor([1.0]).as_param(0) + 1, Tensor([1, 2, 3])[: Variable("n", 1, 3)]):
        assert repr(unknown).startswith("<Tensor") and str(unknown).startswith("<Tensor")
    faulty = Tensor([1.0, 2.0])[Tensor([5])]
    assert "out of bounds" in repr(faulty)
    with pytest.raises(IndexError):
        str(faulty)


@Context(DEV="CPU")
def test_printing_changes_no_jit_transform_or_gradient(capsys):
    def loud(x):
        y = (x * x).sum()
        print(y, [x], f"{y:.2f}")
        return y

    step = TinyJit(loud)
    assert [step(Tensor([float(i)])).item() for i in range(4)] == [0, 1, 4, 9] and step.replays == 2
    assert grad(loud)(Tensor([3.0])).tolist() == [6] and vmap(loud)(Tensor([[1.0], [2.0]])).tolist() == [1, 4]
    capsys.readouterr()
    x = Tensor([3.0])
    with Context(JIT=0):
        step(x)
    loud(x).backward()
    assert x.grad.tolist() == [6] and capsys.readouterr().out == "9.0 [Tensor([3.], dtype=float32)] 9.00\n" * 2


def test_one_element_is_a_number():
    x = Tensor([[2.75]])
    assert (float(x), int(x), f"{x:.1f}", f"{Tensor(3):03d}", math.floor(x)) == (2.75, 2, "2.8", "003", 2)
    for convert in (float, int, "{:.1f}".format):
        with pytest.raises((TypeError, ValueError), match="one element"):
            convert(Tensor([1, 2]))


def test_pytorchs_spelling():
    a = Tensor([[1.0, 5.0], [4.0, 2.0]])
    assert Tensor.cat([a, a]).shape == (4, 2)
    assert Tensor.cat((a, a), 1).shape == Tensor.cat([a, a], dim=1).shape == a.cat(a, axis=-1).shape == (2, 4)
    assert a.to(dtypes.half).dtype is a.to("float16").dtype is a.to("cpu", dtype="half").dtype is dtypes.half
    assert a.to(Tensor([1], "INTERP")).device == "INTERP" and a.to(Tensor([1])).dtype is dtypes.int32
    assert a.sum(dim=1, keepdims=True).tolist() == [[6], [6]] and a.argmax(dim=0).tolist() == [1, 0]
    assert a.clamp(min=2, max=4).permute(dims=(1, 0)).flip(dims=[0]).tolist() == [[4, 2], [2, 4]]
    with pytest.raises(TypeError, match="multiple values"):
        a.sum(axis=0, dim=1)
    assert a.topk(1, sorted=True).indices.tolist() == [[1], [0]] and a.sort(dim=0).values.tolist() == [[1, 2], [4, 5]]
    assert TinyJit(Tensor.sort)(a).indices.tolist() == [[0, 1], [1, 0]] and Tensor.zeros(size=(2,)).shape == (2,)
    assert [row.tolist() for row in a.unbind(-1)] == [[1, 4], [5, 2]] and a.dim() == 2
    assert a.clone().mul_(2).sub_(1).clamp_(max=7).tolist() == [[1, 7], [7, 3]]
    assert a.clone().copy_(Tensor([7, 8])).tolist() == [[7, 8]] * 2 and a.clone().zero_().tolist() == [[0, 0]] * 2


def test_max_by_dim_is_the_values_and_pytorchs_pair():
    a = Tensor([[1.0, 5.0], [4.0, 2.0]])
    best = a.max(dim=1)
    values, indices = best
    assert best.tolist() == values.tolist() == best[0].tolist() == best.values.tolist() == [5, 4]
    assert indices.tolist() == best[1].tolist() == best.indices.tolist() == [1, 0]
    assert (best * 2).sum().gradient(a)[0].tolist() == [[0, 2], [2, 0]] and a.max(1)[0].item() == 5
    assert pickle.loads(pickle.dumps(best)).tolist() == [5, 4]


@pytest.mark.parametrize(
    ("habit", "remedy"),
    [
        ("x.t()", "x.T"),
        ("x.max(0).values", "argmax"),
        ("x.data.zero_()", "assign"),
        ("setattr(x, 'data', x)", "assign"),
        ("x.data - 1", "assign"),
        ("x.where(x > 1, 0.0)", "condition.where"),
        ("Tensor.randint(0, 10, (3,))", "low="),
        ("nn.BatchNorm2d(3, 1e-5, 0.1)", "momentum="),
        ("bool(x)", "item"),
        ("x.var(unbiased=False)", "correction"),
        ("x.dropout(x[0])", "item"),
        ("Tensor(x)", "clone"),
        ("Tensor([x[0], x[1]])", "stack"),
        ("Tensor([x[0], x[1]], dtype='float32')", "stack"),
        ("nn.Module", "get_parameters"),
        ("nn.ReLU()", "x.relu"),
        ("nn.Linear(1, 1).parameters()", "get_parameters"),
        ("nn.optim.Adam([nn.Linear(1, 1)])", "get_parameters"),
        ("nn.optim.Adam([x], 0.1, (0.9, 0.99))", "betas="),
        ("tinsmith.randn(2)", "Tensor.randn"),
        ("tinsmith.float32", "dtypes.float32"),
    ],
)
def test_errors_say_what_to_write(habit, remedy):
    with pytest.raises((AttributeError, TypeError, ValueError), match=remedy):
        eval(habit, {"x": Tensor([1.0, 2.0]), "Tensor": Tensor, "nn": nn, "tinsmith": tinsmith})


def test_a_tensor_in_a_file_takes_a_dtype_too(tmp_path):
    stored = Tensor([1.5, 2.0]).to(f"DISK:{tmp_path / 'values'}")
    assert str(stored) == "[1.5 2. ]" and stored.to(dtypes.int32).tolist() == stored.to("CPU", "int32").tolist() == [
        1,
        2,
    ]


def test_advice_is_no_attribute():
    assert not hasattr(Tensor([1]), "values") and "mm" not in dir(Tensor) + dir(Tensor([1]))


def test_names_that_tinygrads_modules_reexport():
    import typing

    from tinsmith.helpers import dataclass, prod
    from tinsmith.nn import make_tuple
    from tinsmith.tensor import TRAINING, all_int, cast, least_upper_dtype

    assert cast is typing.cast and dataclass.__module__ == "dataclasses" and nn.prod is prod and not TRAINING
    assert make_tuple(1, 2) == (1, 1) and all_int([1]) and least_upper_dtype(dtypes.int8, dtypes.half) is dtypes.half
    assert not hasattr(tinsmith.tensor, "no_such_name")


def test_alu():
    a, b = Tensor([-7, 7]), Tensor([2, -2])
    wanted = {"ADD": [-5, 5], "CDIV": [-3, -3], "FLOORDIV": [-4, -4], "CMOD": [-1, 1], "FLOORMOD": [1, -1]}
    wanted |= {"CMPLT": [True, False], "CMPNE": [True, True], "MAX": [2, 7], "AND": [0, 6], "FDIV": [-3.5, -3.5]}
    for name, values in wanted.items():
        assert Tensor(a.uop.alu(Ops[name], b.uop)).tolist() == a.alu(Ops[name], b).tolist() == values
    assert a.alu(Ops.MULACC, b, b).tolist() == [-12, -16] and b.alu(Ops.RECIPROCAL).tolist() == [0.5, -0.5]
    assert a.usum(b, a.ufix(1)).tolist() == [-4, 6] and a.uprod(b).tolist() == [-14, -14]
    with pytest.raises(ValueError, match="elementwise"):
        a.alu(Ops.RESHAPE)


def test_a_custom_kernels_statements_simplify():
    def double(out, x):
        i = UOp.range(2, 0)
        return out[i].store(x[i].alu(Ops.ADD, x[i])).simplify().end(i).sink(arg=KernelInfo("double")).simplify()

    assert Tensor.empty(2).custom_kernel(Tensor([1.0, 2.0]), fxn=double)[0].tolist() == [2, 4]


def test_arguments_that_tinygrad_takes():
    x = Tensor([1.0, 0.0])
    assert x.sum().gradient(x, gradient=Tensor([2.0]))[0].tolist() == [2, 2]
    assert x.nonzero(size=2, fill_value=-1.5).tolist() == [[0], [-1]]
    for bad in (lambda: Tensor.stack([]), lambda: x[2**70]):
        with pytest.raises(IndexError):
            bad()


def test_every_write_to_a_resized_bitcast_reaches_its_source():
    words = Tensor([1, 2])
    raw = words.bitcast(dtypes.uint8)
    raw += 1
    assert words.tolist() == [0x01010102, 0x01010103]
    raw[3] = 0
    assert words.tolist() == [0x00010102, 0x01010103]


@pytest.mark.parametrize(
    "sigmoid",
    [
        lambda x: 1 / (1 + (-x).exp()),
        lambda x: ((x * -math.log2(math.e)).exp2() + 1).reciprocal(),
        lambda x: x.exp() / (1 + x.exp()),
    ],
)
def test_a_spelled_out_sigmoid_has_its_gradient_where_exp_overflows(sigmoid):
    points = np.array([-1e4, -300, -50, -1, 0, 2, 50, 300])
    x = Tensor(points.astype("f4"))
    slope = np.exp(-np.abs(points)) / (1 + np.exp(-np.abs(points))) ** 2
    first = sigmoid(x).sum().gradient(x)[0]
    np.testing.assert_allclose(first.numpy(), slope, rtol=1e-4, atol=1e-37)
    np.testing.assert_allclose(first.sum().gradient(x)[0].numpy(), -slope * np.tanh(points / 2), atol=1e-6)


def test_the_parts_of_a_spelled_out_sigmoid_keep_their_gradients():
    x, a = Tensor([0.0, -300.0]), Tensor(4.0, requires_grad=True)
    assert [g.tolist() for g in (a * x / (1 + (-x).exp())).sum().gradient(x, a)] == [[2, 0], 0]
    power = x.exp()
    assert (1 / (1 + power)).sum().gradient(power)[0].tolist() == [-0.25, -1]


def test_the_gradient_of_acosh_does_not_overflow():
    x = Tensor([1.0, 1e10, 1e20, math.inf])
    np.testing.assert_allclose(x.acosh().sum().gradient(x)[0].numpy(), [math.inf, 1e-10, 1e-20, 0], rtol=1e-6)
