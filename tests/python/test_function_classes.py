"""Functions written over UOps, as tinygrad's function.py has them, match the built-in ops in value and gradient.

That file is not part of this project: TINYGRAD_FUNCTION_PY names a copy, and its test needs `-p tinsmith.compat`.
"""

import functools
import operator
import os
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinsmith import Function, Tensor, dtypes
from tinsmith.uop.ops import Ops, UOp

PATH = os.environ.get("TINYGRAD_FUNCTION_PY")

X, Y = np.float32([[0.5, 2, 2], [1.5, 0.25, 3]]), np.float32([[1, 2, -1], [0, 4, 3]])
A, B = np.int32([[5, -7, 3], [1, 2, 9]]), np.int32([[2, 2, -4], [3, 7, 9]])
WIDTHS, BOUNDS = ((1, 0), (0, 2)), ((1, 2), (0, 2))

# The operands, the other arguments of `apply`, and the built-in op.
CASES = {
    "Contiguous": ([X], {}, Tensor.contiguous),
    "ContiguousBackward": ([X], {}, Tensor.contiguous_backward),
    "Cast": ([X], {"dtype": dtypes.half}, Tensor.half),
    "Reciprocal": ([X], {}, Tensor.reciprocal),
    "Sin": ([X], {}, Tensor.sin),
    "Relu": ([Y], {}, Tensor.relu),
    "Log": ([X], {}, Tensor.log),
    "Exp": ([X], {}, Tensor.exp),
    "Sqrt": ([X], {}, Tensor.sqrt),
    "Sign": ([Y], {}, Tensor.sign),
    "Less": ([X, Y], {}, operator.lt),
    "Neq": ([X, Y], {}, operator.ne),
    "Xor": ([A, B], {}, operator.xor),
    "BitwiseAnd": ([A, B], {}, operator.and_),
    "BitwiseOr": ([A, B], {}, operator.or_),
    "Threefry": ([A.astype(np.uint64), B.astype(np.uint64)], {}, Tensor.threefry),
    "Add": ([X, Y], {}, operator.add),
    "Mul": ([X, Y], {}, operator.mul),
    "IDiv": ([A, B], {}, operator.floordiv),
    "Mod": ([A, B], {}, operator.mod),
    "Where": ([A > B, X, Y], {}, Tensor.where),
    "Sum": ([X], {"axis": (1,)}, lambda x: x.sum(1, keepdim=True)),
    "Prod": ([Y], {"axis": (1,)}, lambda x: x.prod(1, keepdim=True)),
    "Max": ([X], {"axis": (1,)}, lambda x: x.max(1, keepdim=True)),
    "Expand": ([X[:1]], {"shape": (4, 3)}, lambda x: x.expand(4, 3)),
    "Reshape": ([X], {"shape": (6,)}, Tensor.flatten),
    "Permute": ([X], {"order": (1, 0)}, Tensor.transpose),
    "Pad": ([X], {"arg": WIDTHS}, lambda x: x.pad(WIDTHS)),
    "Shrink": ([X], {"arg": BOUNDS}, lambda x: x.shrink(BOUNDS)),
    "Flip": ([X], {"axis": (1,)}, lambda x: x.flip(1)),
}


def value_and_gradients(op, arrays):
    operands = [Tensor(array) for array in arrays]
    result = op(*operands)
    floats = [each for each in operands if each.is_floating_point()]
    gradients = (result * result).sum().gradient(*floats) if result.is_floating_point() else []
    return [each.numpy() for each in [result, *gradients]]


class MirroredEnergy(Function):
    """The sums of the squares of the positive elements of each row, last row first."""

    def forward(self, x: UOp):
        self.kept, self.dtype = x.ne(x.abs()).where(x.const_like(0), x), x.dtype
        return (self.kept * self.kept).r(Ops.ADD, (1,)).stride((-1, 1)).pad(((0, 0), (1, 0))).cast(dtypes.double)

    def backward(self, gradient: UOp):
        rows = gradient.cast(self.dtype).shrink(((0, 2), (1, 2))).stride((-1, 1))
        return rows.expand(self.kept.shape) * self.kept * 2 if self.needs_input_grad[0] else None


def test_a_class_over_uops_matches_its_formula():
    expected = value_and_gradients(lambda x: x.relu().square().sum(1, True).flip(0).pad((1, 0)).double(), [Y])
    for ours, theirs in zip(value_and_gradients(MirroredEnergy.apply, [Y]), expected, strict=True):
        assert_allclose(ours, theirs, strict=True)


@pytest.mark.skipif(not PATH, reason="TINYGRAD_FUNCTION_PY is not set")
def test_each_class_matches_the_built_in_op():
    defined = runpy.run_path(PATH)
    classes = {name: each for name, each in defined.items() if Function in getattr(each, "__bases__", ())}
    assert classes.keys() == CASES.keys()
    for name, (arrays, arguments, built_in) in CASES.items():
        got = value_and_gradients(functools.partial(classes[name].apply, **arguments), arrays)
        for ours, expected in zip(got, value_and_gradients(built_in, arrays), strict=True):
            assert ours.dtype == expected.dtype, name
            assert_allclose(ours, expected, rtol=1e-5, atol=1e-6, err_msg=name)
