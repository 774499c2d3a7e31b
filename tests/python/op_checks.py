"""Checks tables of op cases against PyTorch: values, gradients and second derivatives."""

from dataclasses import dataclass

import numpy as np
import torch

from tinsmith import Tensor

CASES_PER_PLAN = 40  # a plan's kernels compile together, which is far quicker than one by one


@dataclass
class Case:
    """`ours` and `theirs` are expressions in the inputs x, y, z and w. An input is an array or a float32 shape."""

    ours: str
    theirs: str | None
    inputs: tuple
    order: int = 2  # of the highest derivative to compare
    tolerance: float = 2e-5

    def __str__(self):
        shapes = ", ".join(f"{a.dtype}{list(a.shape)}" for a in self.arrays())
        return f"{self.ours} on {shapes}"

    def arrays(self):
        return [a if isinstance(a, np.ndarray) else noise(a, seed) for seed, a in enumerate(self.inputs)]


def case(expressions, *inputs, **options):
    """A case from "ours", or from "ours ~ theirs" where PyTorch spells it differently."""
    ours, _, theirs = expressions.partition(" ~ ")
    return Case(ours, theirs or None, inputs, **options)


def noise(shape, seed=0, low=-2.0, high=2.0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).uniform(low, high, shape)).astype(dtype)


def integers(shape, low, high, dtype=np.int64, seed=7):
    return np.asarray(np.random.default_rng(seed).integers(low, high, shape)).astype(dtype)


def floats(*values):
    return np.array(values, np.float32)


def evaluate(expression, tensors, library):
    names = {"Tensor": Tensor, "torch": torch, "F": torch.nn.functional, "T": library, "inf": np.inf}
    result = eval(expression, names | dict(zip("xyzw", tensors, strict=False)))
    return list(result) if isinstance(result, tuple | list) else [result]


def derivatives(outputs, targets, order, constant, gradient):
    """The outputs, then the gradients of a random mix of them, then those of a mix of the gradients."""
    levels = [outputs]
    for level in range(order if targets else 0):
        terms = [
            (t.float() * constant(noise(tuple(t.shape), 100 + 10 * level + i))).sum()
            for i, t in enumerate(levels[-1])
            if t.is_floating_point()
        ]
        if not terms:
            break
        levels.append(gradient(sum(terms[1:], terms[0]), targets))
    return levels


def scattered(array):
    """The values of `array` as a view that is offset, stepped, reversed and transposed."""
    spaced = np.zeros([2 * size + 1 for size in array.shape], array.dtype)
    window = (slice(-2, None, -2),) * array.ndim
    spaced[window] = array
    reverse = tuple(reversed(range(array.ndim)))
    return Tensor(spaced.T.copy()).permute(reverse)[window]


def run_ours(case, order, dense=True):
    inputs = [Tensor(a) if dense else scattered(a) for a in case.arrays()]
    targets = [t for t in inputs if t.is_floating_point()]
    outputs = evaluate(case.ours, inputs, Tensor)
    return derivatives(outputs, targets, order, Tensor, lambda y, xs: y.gradient(*xs))


def torch_gradient(y, targets):
    if not y.requires_grad:
        return [torch.zeros_like(t) for t in targets]
    return list(torch.autograd.grad(y, targets, create_graph=True, materialize_grads=True))


def run_reference(case, order):
    inputs = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in case.arrays()]
    targets = [t for t in inputs if t.requires_grad]
    outputs = evaluate(case.theirs or case.ours, inputs, torch)
    levels = derivatives(outputs, targets, order, torch.tensor, torch_gradient)
    return [[t.numpy(force=True) for t in level] for level in levels]


def compare(got, expected, level, tolerance):
    assert got.shape == expected.shape, f"shape {got.shape}, not {expected.shape}"
    if expected.dtype.kind != "f":
        assert {got.dtype.kind, expected.dtype.kind} in ({"b"}, {"i"}, {"u"}, {"i", "u"}), f"dtype {got.dtype}"
        np.testing.assert_array_equal(got, expected)
        return
    assert got.dtype == expected.dtype, f"dtype {got.dtype}, not {expected.dtype}"
    if level > 0:  # where PyTorch's gradient is not finite, any answer will do
        got, expected = got[np.isfinite(expected)], expected[np.isfinite(expected)]
    tolerance *= 3**level
    typical = float(np.median(np.abs(expected[np.isfinite(expected)]))) if np.isfinite(expected).any() else 0
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * min(max(typical, 0.1), 10))


def check(cases, compiled):
    """Runs every case, and reports all that fail. Compiled code gets first derivatives and one layout of each."""
    if compiled:
        runs = [(case, min(case.order, 1), number % 2 == 0) for number, case in enumerate(cases)]
    else:
        runs = [(case, case.order, dense) for case in cases for dense in (True, False)]
    failures = []
    for start in range(0, len(runs), CASES_PER_PLAN):
        batch = [
            (case, order, run_ours(case, order, dense=dense)) for case, order, dense in runs[start:][:CASES_PER_PLAN]
        ]
        Tensor.realize(*[t for _, _, levels in batch for level in levels for t in level])
        for case, order, levels in batch:
            for level, (ours, theirs) in enumerate(zip(levels, run_reference(case, order), strict=True)):
                try:
                    for got, expected in zip(ours, theirs, strict=True):
                        compare(got.numpy(), expected, level, case.tolerance)
                except AssertionError as error:
                    failures.append(f"{case}, derivative {level}: {error}")
                    break
    assert not failures, f"{len(failures)} of {len(runs)} failed\n" + "\n\n".join(failures)
