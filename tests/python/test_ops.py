"""Every op against PyTorch, through the interpreter and through compiled code, on the device that DEV names."""

import itertools

import numpy as np
import pytest
from op_checks import case, check, floats, integers, noise

from tinsmith import Context

NAN, INF = np.nan, np.inf
SPECIAL = floats(0, -0.0, 1, -1, 0.5, -0.5, 2.5, 3, -3, 6, 1e-20, 30, -30, 88, -88, 1e15, -1e15, INF, -INF, NAN)
WITH_NAN = floats([1, NAN, 3, NAN], [INF, 2, INF, -1], [-INF, -INF, -INF, -INF], [0, -INF, 2, 2])
TIES = integers((4, 7), 0, 3).astype(np.float32)
MASK = integers((3, 5), 0, 2).astype(bool)


def unary():
    same = "neg abs sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan"
    same += " sinh cosh tanh asinh acosh atanh erf ceil floor round trunc relu sigmoid"
    same += " isnan isinf isfinite logical_not"
    for op in same.split():
        yield case(f"x.{op}()", np.concatenate([SPECIAL, noise(17)]), order=int(op != "acosh"))
        yield case(f"x.{op}()", noise((3, 5), low=1.1) if op == "acosh" else noise((3, 5), low=0.1, high=0.9))
    for op in ("exp", "sinh", "asin", "sign", "ceil"):
        yield from (case(f"x.{op}()", noise(shape, low=-1, high=1)) for shape in [(), (0, 3)])
    yield case("x.sign()", SPECIAL[:-1])
    yield case("x.isinf(detect_positive=False) ~ x.isneginf()", SPECIAL)
    yield case("x.isinf(detect_negative=False) ~ x.isposinf()", SPECIAL)
    for op in ("sign", "abs", "neg", "square", "ceil", "bitwise_not", "isfinite", "sinh", "reciprocal", "log10"):
        yield case(f"x.{op}()", integers(9, -5, 6, np.int32))
    for op in ("tan", "sinh", "asinh", "atanh", "rsqrt", "log10"):
        yield case(f"x.{op}()", noise(9, low=0.1, high=0.9, dtype=np.float16), order=0, tolerance=1e-3)
        yield case(f"x.{op}()", noise(9, low=0.1, high=0.9, dtype=np.float64), order=0, tolerance=1e-14)


def activations():
    same = "relu6 leaky_relu elu celu selu silu mish logsigmoid hardswish hardtanh softplus softsign"
    spellings = [f"x.{op}() ~ F.{op}(x)" for op in same.split()]
    spellings += [
        "x.gelu() ~ F.gelu(x, approximate='tanh')",
        "x.gelu('none') ~ F.gelu(x)",
        "x.quick_gelu() ~ x * (1.702 * x).sigmoid()",
        "x.swish() ~ F.silu(x)",
        "x.hardsigmoid() ~ (x + 3).clamp(0, 6).where(x.abs() != 3, x.detach() + 3) / 6",
        "x.leaky_relu(-2.0) ~ F.leaky_relu(x, -2.0)",
        "x.elu(0.3) ~ F.elu(x, 0.3)",
        "x.celu(3.0) ~ F.celu(x, 3.0)",
        "x.softplus(3.0) ~ F.softplus(x, 3.0)",
        "x.hardtanh(-0.5, 3) ~ F.hardtanh(x, -0.5, 3)",
    ]
    for spelling in spellings:
        yield case(spelling, SPECIAL[np.isfinite(SPECIAL)], order=1)
        yield case(spelling, noise((3, 7), low=-7, high=7))
        yield case(spelling, floats(NAN), order=0)
    yield case("x.gelu() ~ F.gelu(x, approximate='tanh')", noise(33, dtype=np.float16), order=1, tolerance=1e-3)


def binary():
    special = floats(0, -0.0, 1, -1, 0.5, -2.5, 3, INF, -INF, NAN)
    same = "add sub mul div maximum minimum atan2 copysign logaddexp fmod pow eq ne lt le gt ge isclose"
    for op in same.split():
        yield case(f"x.{op}(y)", *np.meshgrid(special, special), order=0)
        yield case(f"x.{op}(y)", noise((3, 1, 5), low=0.2), (4, 1))
        yield case(f"x.{op}(y)", noise((), low=1), (0, 2))
    for op in ("x // y", "x % y", "x.div(y, rounding_mode='trunc')", "x.div(y, rounding_mode='floor')", "x.fmod(y)"):
        yield case(op, noise(23, low=-9, high=9), (23,), order=0)
        yield case(op, integers(23, -30, 30, np.int32), np.resize(np.int32([3, -4, 7, -1]), 23))
    for op in ["+", "-", "*", "/", "&", "|", "^", "<<", ">>", "**"]:
        yield case(f"x {op} y", integers(19, -9, 9, np.int32), integers(19, 1, 6, np.int32, seed=1))
    for op in ["+", "*", "&", "|", "^", "==", "<"]:
        yield case(f"x {op} y", MASK, MASK[0])
    for power in (0, 1, 2, 3, 4, 7, -1, -2, -3, 0.5, -0.5, 1.7, 2.0):
        yield case(f"x ** {power}", floats(-2, -0.5, 0, 0.25, 1, 3, INF, NAN), order=1)
        yield case(f"{power} ** x", floats(-2, -0.5, 0, 0.25, 1, 3), order=1)
    for power in (0, 1, 2, 5, 40, 0.5):
        yield case(f"x ** {power}", integers(9, -4, 5, np.int32))
    yield case("x ** y", np.arange(-2, 4)[:, None], np.arange(-3, 3))
    yield case("x.logaddexp(y)", floats(0, 100, -100, 1, -INF), floats(-20, 100, -101, 1, 2), order=1)
    yield case("x.maximum(y)", TIES, TIES[0])
    yield case("x.lerp(y, z)", (3, 5), (5,), (3, 1))
    yield case("x.lerp(y, 0.3)", (3, 5), (5,))
    for bounds in ("-1, 1", "None, 0.5", "0, None", "3, 1"):
        yield case(f"x.clamp({bounds})", SPECIAL[:-1] + 0.1)
    # Versions of PyTorch differ on the gradient at a bound. It is whole, as in tinygrad.
    yield case("x.clamp(-1, 1) ~ x.where(x.abs() <= 1, x.detach().sign())", SPECIAL[:-1])
    yield case("x.clip(y, z)", (4, 5), floats(-1, 0, NAN, 1, -INF), floats(1, NAN, 1, 2, 0), order=0)
    yield case("x.clip(0.5, 2)", integers(9, -3, 4, np.int32))
    yield case("x.where(y, z) ~ torch.where(x, y, z)", MASK, (5,), (3, 1))
    yield case("x.masked_fill(y, -inf)", (3, 5), MASK, order=1)
    yield case("x.isclose(y, 0.5, 0.1, True)", *np.meshgrid(special, special))
    yield case("x.allclose(x + 1e-9) ~ torch.tensor(True)", noise(5, low=1))


def reductions():
    ops = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin", "var": "var", "std": "std"}
    for ours, theirs in (ops | {"logsumexp": "logsumexp", "var_mean": "var_mean", "std_mean": "std_mean"}).items():
        for axes, keep in [(1, False), (-1, True), ((0, 2), False), ((0, 1, 2), True)]:
            yield case(f"x.{ours}({axes}, {keep}) ~ torch.{theirs}(x, {axes}, keepdim={keep})", (3, 5, 19))
        yield case(f"x.{ours}(1) ~ torch.{theirs}(x, 1)", WITH_NAN[:1] if "_" in ours else WITH_NAN, order=0)
        yield case(f"x.{ours}(1) ~ torch.{theirs}(x, 1)", (0, 3))
    for op in ("sum", "prod", "mean", "logsumexp"):
        yield from (case(f"x.{op}(0)", shape) for shape in [(), (0, 3), (5, 3)])
    for op in ("argmax", "argmin", "any", "all"):
        for data in (TIES, WITH_NAN, MASK.astype(np.uint8), integers((3, 37), -(2**31), 2**31, np.int32)):
            suffix = ".bool()" if op in ("any", "all") else ""
            yield from (case(f"x.{op}({arguments}){suffix}", data) for arguments in ("", "0", "-1, True"))
    yield case("x.max(1) ~ x.amax(1)", TIES)
    yield case("x.prod(1)", TIES)
    yield case("x.std(1)", floats([2, 2, 2], [1, 2, 4]), order=1)
    yield case("x.var(0, correction=0)", noise((50, 3)) + 1000, order=1, tolerance=1e-3)
    yield case("x.var(0, correction=7)", (5, 2), order=0)
    yield case("x.mean(), x.var(1)", noise((70, 90), low=20, high=60, dtype=np.float16), order=0, tolerance=1e-3)
    yield case("x.mean(1) ~ x.float().mean(1)", integers((3, 4), 0, 255, np.uint8))
    yield case("x.sum(1, dtype='float32') ~ x.sum(1, dtype=torch.float32)", noise((3, 9), dtype=np.float16), order=0)
    for ours in ("softmax", "log_softmax", "softmin"):
        for data, axis in [((3, 37), -1), ((5, 3, 4), 1), ((), 0), ((2, 0), 1), (noise((2, 9)) * 300, 1)]:
            yield case(f"x.{ours}({axis}) ~ F.{ours}(x, {axis})", data)
        yield case(f"x.{ours}(1) ~ F.{ours}(x, 1)", WITH_NAN, order=0)
        yield case(f"x.{ours}(1) ~ F.{ours}(x, 1)", noise((3, 50), dtype=np.float16), order=0, tolerance=1e-3)


def scans():
    for op in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"):
        for data, axis in [((37,), 0), ((3, 5, 4), 1), ((), 0), ((2, 0), 1), (TIES, -1)]:
            yield case(f"x.{op}({axis})", data, order=1 if data is TIES else 2)
        yield case(f"x.{op}(1)", WITH_NAN, order=0)
    yield case("x.logcumsumexp(0)", floats(-200, -201, 0, 100, 300), order=1)
    yield case("x.cumsum(0)", integers(300, 0, 127, np.int8))
    yield case("x.cumsum(0)", MASK)
    for k, data in [(1, TIES), (4, TIES), (4, WITH_NAN), (3, MASK), (12, noise((2, 30)))]:
        yield case(f"x.topk({k}) ~ [t[:, :{k}] for t in x.sort(descending=True, stable=True)]", data)
    for descending in (False, True):
        for data, axis in [((37,), 0), ((3, 5, 4), 1), (TIES, -1), (WITH_NAN, 1), ((0, 2), 0), ((), 0)]:
            yield case(f"x.sort({axis}, {descending}) ~ x.sort(dim={axis}, descending={descending}, stable=True)", data)
        yield case(f"x.topk(3, 1, {descending})", (4, 9, 2))
        yield case(f"x.argsort(0, {descending}) ~ x.argsort(dim=0, descending={descending}, stable=True)", TIES)


def creation():
    for arguments in ("5", "2, 11, 3", "5, -4, -2", "3, 3", "0.5, 3", "0, 1, 0.1", "2**31 - 2, 2**31 + 2"):
        yield case(f"T.arange({arguments})")
    for arguments in ("0, 1, 5", "-3, 7.5, 100", "2, 5, 1", "0, 1, 0", "4, -4, 2"):
        yield case(f"T.linspace({arguments})")
    yield case("T.linspace(0, 10, 4, dtype='int32') ~ T.linspace(0, 10, 4, dtype=torch.int32)")
    yield case("T.eye(3), T.eye(2, 5), T.eye(0), T.zeros(2, 3), T.ones(()), T.full((2,), 7), T.full((1, 2), 0.5)")
    yield case("T.zeros_like(x), T.ones_like(x), T.full_like(x, 3)", integers((2, 3), 0, 5))
    yield case("x.one_hot(6) ~ F.one_hot(x, 6)", integers((2, 3), 0, 6))


def movement():
    same = [
        "x.reshape(6, -1), x.permute(2, 0, 1), x.transpose(0, -1), x.flip((0, 2)), x[:, :1].expand(2, 2, 5, -1)",
        "x.flatten(), x.flatten(1), x.flatten(0, 1), x.unflatten(2, (2, -1)), x.unsqueeze(-1), x.unsqueeze(1)",
        "x[:1, :, :1].squeeze(), x[:1].squeeze(0), x.squeeze(1)",
        "x.unfold(2, 2, 1), x.unfold(1, 2, 2), x.unfold(0, 2, 5), x.unfold(2, 0, 2)",
        "x.roll(1, 2), x.roll((-1, 7), (1, 2)), x.roll(5), x.roll(0, 0), x.roll((1, 1), (2, 2))",
        "x.repeat(2, 1, 3), x.repeat(2, 1, 1, 2), x.repeat(1, 0, 1)",
        "x.repeat_interleave(2), x.repeat_interleave(3, 1), x.repeat_interleave(0, -1)",
        "(*x.split(3, 2), *x.split([1, 0, 2], 1), *x.chunk(3, -1), *x.chunk(5))",
        "x.diagonal(), x.diagonal(1, 1, 2), x.diagonal(-1, 2, 0), x.diagonal(9, 1, 2), x[0, 0].diag()",
        "x.tril(), x.triu(), x.tril(-1), x.triu(2), x.tril(50), x.triu(50)",
        "x.shrink(((0, 1), None, (1, 3))), x.shrink_to(1, None, 2) ~ x[:1, :, 1:3], x[:1, :, :2]",
        "x.pad_to(3, None, 6) ~ F.pad(x, (0, 2, 0, 0, 0, 1))",
        "x.pad(((1, 0), None, (0, 2))) ~ F.pad(x, (0, 2, 0, 0, 1, 0))",
        "x.rearrange('a b (c d) -> (d a) c 1 b', d=2) ~ x.reshape(2, 3, 2, 2).permute(3, 0, 2, 1).reshape(4, 2, 1, 3)",
        "x.rearrange('a ... -> (...) a'), x.rearrange('... c -> c ...') ~ x.flatten(1).T, x.permute(2, 0, 1)",
    ]
    yield from (case(spelling, (2, 3, 4)) for spelling in same)
    yield case("x.flatten(), x.squeeze(), x.unsqueeze(0), x.repeat(3), x.roll(1), x.repeat_interleave(2)", ())
    yield case("(x.flatten(), x.roll(1, 0), x.tril(), x.diagonal(), *x.chunk(2), *x.split(2))", (0, 3))
    yield case("x.tril(), x.triu(1), x[0].diag()", WITH_NAN, order=1)
    for mode in ("constant", "reflect", "replicate", "circular"):
        for widths in [(1, 2), (3, 0, 2, 1), (-1, 2, 1, -2), (0, 0)]:
            yield case(f"x.pad({widths}, '{mode}') ~ F.pad(x, {widths}, '{mode}')", (2, 4, 5))
    yield case("x.pad((1, -1, 2, 0), value=-inf) ~ F.pad(x, (1, -1, 2, 0), value=-inf)", (3, 4), order=1)
    yield case("x.pad((1, 2), value=3) ~ F.pad(x, (1, 2), value=3)", integers((2, 0), 0, 1))
    for axis in (0, 1, -1):
        yield case(f"x.cat(y, x, dim={axis}) ~ torch.cat([x, y, x], {axis})", (2, 3, 4), (2, 3, 4))
        yield case(f"x.stack(y, dim={axis}) ~ torch.stack([x, y], {axis})", (3, 5), (3, 5))
    yield case("x.cat(y, z) ~ torch.cat([x, y, z])", (0, 4), WITH_NAN, integers((1, 4), 0, 9, np.int32), order=1)
    yield case("1 / x.cat(x) ~ 1 / torch.cat([x, x])", floats(0, -0.0), order=0)
    yield case("T.stack([x * i for i in range(70)])", (3,))
    for order in ("ij", "xy"):
        yield case(f"T.meshgrid(x, y, z, indexing='{order}')", (2,), (3,), ())


def indexing():
    keys = ["1", "-1, 2", "1:", ":, ::2", "..., 1::3", "None, 0, ..., None", "5:1", ":100, -100:2", "0, 0, 0", "..."]
    keys += [
        "y",
        ":, y",
        "..., y",
        "y, y",
        "y, :, z",
        ":, y, z",
        "0, :, z",
        "y, None, y",
        "y[0, 0]",
        "[0, 2], 1:, [[1], [4]]",
    ]
    for key in keys:
        yield case(f"x[{key}]", (3, 4, 5), integers((2, 3), -3, 3), integers(3, -5, 5, np.int32))
    yield case("x[::-1], x[:, 3:0:-2], x[..., -2::-3] ~ x.flip(0), x[:, [3, 1]], x[..., [3, 0]]", (3, 4, 5))
    yield case("x[y], x[y[:, 0]], x[:, y[0]], x[y[0, 0]], x[y & False], x[y, 1]", (3, 5, 2), MASK)
    yield case("x[y]", (3, 4), integers((0, 2), 0, 1))
    yield case("x[y]", WITH_NAN, integers(5, 0, 4), order=1)
    yield case("x.embedding(y) ~ F.embedding(y, x)", (7, 5), integers((3, 4), 0, 7))
    yield case("x.masked_select(y), x.masked_select(y[0])", (3, 5), MASK)
    yield case("x.nonzero(), x[0].nonzero(), x[0, 0].nonzero(), (x * 0).nonzero()", TIES)
    yield case("x.nonzero(30, -1), x.nonzero(2) ~ x.nonzero_static(size=30), x.nonzero_static(size=2)", TIES)
    for axis in (0, 1, -1):
        index = integers((3, 2, 4), 0, 3)
        yield case(f"x.gather({axis}, y)", (3, 4, 5), index)
        yield case(f"x.scatter({axis}, y, z)", (4, 4, 5), noise((3, 3, 3)).argsort(axis), (3, 3, 3))
        yield case(f"x.scatter({axis}, y, z)", (3, 4, 5), index, (4, 4, 4), order=0)
        yield case(f"x.scatter({axis}, y, 1.5), x.scatter({axis}, y, 3, reduce='add')", (3, 4, 5), index, order=0)
    for reduce in "sum", "amax":  # one write in each row of a broadcast number
        spelling = f"z.expand(3, 4, 5).scatter_reduce(1, x, y, '{reduce}')"
        yield case(spelling, integers((3, 1, 5), 0, 4), (3, 1, 5), ())
    yield case("x.scatter(0, y, 3, reduce='multiply')", (4,), integers(6, 0, 4), order=0)
    for reduce in ("sum", "prod", "mean", "amax", "amin"):
        for include in (True, False):
            spelling = f"x.scatter_reduce(1, y, z, '{reduce}', include_self={include})"
            yield case(spelling, (3, 5), integers((3, 6), 0, 4), (3, 6), order=1)
            yield case(spelling, (5, 3), integers((4, 4), 0, 2), WITH_NAN, order=0)


def products():
    shapes = [((5,), (5,)), ((3, 5), (5,)), ((5,), (2, 5, 3)), ((17, 33), (33, 19)), ((2, 1, 3, 5), (4, 5, 2))]
    for pair in [*shapes, ((3, 0), (0, 2)), ((0, 3), (3, 2)), ((1, 1), (1, 1)), ((2, 7, 65), (65, 70))]:
        yield case("x @ y", *pair)
    yield case("x @ y", WITH_NAN, (4, 3), order=0)
    yield case("x @ y", integers((3, 4), -9, 9, np.int32), integers((4, 5), -9, 9, np.int32))
    halves = noise((9, 300), dtype=np.float16), noise((300, 5), dtype=np.float16)
    yield case("x @ y ~ (x.float() @ y.float()).half()", *halves, order=1, tolerance=1e-3)
    yield case("x.dot(y, dtype='float32') ~ x.float() @ y.float()", *halves, order=0)
    yield case("x.linear(y, z) ~ x @ y + z", (2, 3, 5), (5, 4), (4,))
    yield case("x.linear(y, z) ~ x * y + z", (3, 5), (5,), (5,))
    formulas = {
        "ij->ji": [(3, 4)],
        "ij->": [(3, 4)],
        "ba": [(3, 4)],
        "ii": [(4, 4)],
        "iji->ij": [(3, 2, 3)],
        "iii->i": [(3, 3, 3)],
        "": [()],
        "i,j": [(3,), (4,)],
        "ij,jk": [(3, 4), (4, 5)],
        "ij,jk->ki": [(3, 1), (4, 5)],
        "aB, Bc -> c": [(3, 4), (4, 5)],
        ",i->i": [(), (3,)],
        "...ij,...jk->...ik": [(2, 1, 3, 4), (5, 4, 2)],
        "i...,i...": [(3, 2), (3, 4, 2)],
        "...i->i": [(2, 3, 4)],
        "bn,anm,bm->ba": [(2, 5), (3, 5, 4), (2, 4)],
        "ab,bc,cd,da": [(2, 3), (3, 4), (4, 5), (5, 2)],
    }
    for formula, operands in formulas.items():
        yield case(f"T.einsum('{formula}', {', '.join('xyzw'[: len(operands)])})", *operands)


def convolutions():
    options = ["", "stride=2", "padding=1", "dilation=2, padding=(2, 1)", "stride=(3, 1), padding=(0, 2)"]
    for option in options:
        yield case(f"x.conv2d(y, z, {option}) ~ F.conv2d(x, y, z, {option})", (2, 3, 9, 8), (5, 3, 3, 2), (5,))
        spelling = f"x.conv_transpose2d(y, z, {option}) ~ F.conv_transpose2d(x, y, z, {option})"
        yield case(spelling, (2, 3, 4, 5), (3, 4, 3, 2), (4,))
    for groups, weight in [(2, (4, 3, 3, 3)), (6, (6, 1, 3, 3)), (6, (12, 1, 2, 2)), (1, (17, 6, 1, 1))]:
        option = f"groups={groups}, padding=1"
        yield case(f"x.conv2d(y, {option}) ~ F.conv2d(x, y, {option})", (2, 6, 5, 7), weight)
    for rank, option in [(1, "stride=2, padding=3, groups=2"), (3, "stride=(1, 2, 1), padding=(1, 0, 1), groups=2")]:
        size, kernel = (2, 4, *[5] * rank), (4, 2, *[3] * rank)
        yield case(f"x.conv2d(y, {option}) ~ F.conv{rank}d(x, y, {option})", size, kernel)
        yield case(f"x.conv_transpose2d(y, {option}) ~ F.conv_transpose{rank}d(x, y, {option})", size, kernel)
    option = "stride=(2, 3), padding=1, output_padding=(1, 2)"
    yield case(f"x.conv_transpose2d(y, {option}) ~ F.conv_transpose2d(x, y, {option})", (1, 2, 3, 4), (2, 3, 3, 3))
    yield case("x.conv2d(y, padding=(2, 0, -1, 1)) ~ F.conv2d(F.pad(x, (2, 0, -1, 1)), y)", (1, 2, 6, 5), (3, 2, 3, 3))
    yield case("x.conv2d(y) ~ F.conv2d(x, y)", (0, 2, 4, 4), (3, 2, 3, 3))
    yield case("x.conv2d(y) ~ F.conv2d(x, y)", WITH_NAN[None, None], (2, 1, 1, 2), order=0)
    halves = noise((2, 16, 6, 6), dtype=np.float16), noise((4, 16, 3, 3), dtype=np.float16)
    yield case("x.conv2d(y) ~ F.conv2d(x.float(), y.float()).half()", *halves, order=1, tolerance=1e-3)


def pools():
    options = ["2", "(3, 2), 1", "3, 2, padding=1", "3, 3, padding=1, ceil_mode=True", "(2, 4), ceil_mode=True", "5, 4"]
    options += ["(1000, 4), ceil_mode=True", "12, 9, padding=1, ceil_mode=True"]
    for option in options:
        yield case(f"x.max_pool2d({option}) ~ F.max_pool2d(x, {option})", (2, 3, 7, 9))
        indices = f"{option}, return_indices=True"
        yield case(f"x.max_pool2d({indices}) ~ F.max_pool2d(x, {indices})", integers((1, 2, 7, 9), 0, 3).astype("f"))
        for padding in (True, False):
            counted = f"{option}, count_include_pad={padding}"
            yield case(f"x.avg_pool2d({counted}) ~ F.avg_pool2d(x, {counted})", (2, 3, 7, 9))
    yield case("x.max_pool2d(2, 1, dilation=(2, 3)) ~ F.max_pool2d(x, 2, 1, dilation=(2, 3))", (1, 2, 6, 7))
    yield case("x.max_pool2d(2, padding=1) ~ F.max_pool2d(x, 2, padding=1)", WITH_NAN[None], order=0)
    yield case("x.max_pool2d(2, padding=1) ~ F.max_pool2d(x, 2, padding=1)", integers((1, 4, 4), -9, 0, np.int32))
    yield case("x.max_pool2d((3,)), x.avg_pool2d((2,), 1) ~ F.max_pool1d(x, 3), F.avg_pool1d(x, 2, 1)", (2, 3, 10))
    yield case(
        "x.max_pool2d((2, 2, 2)), x.avg_pool2d((2, 1, 3)) ~ F.max_pool3d(x, 2), F.avg_pool3d(x, (2, 1, 3))",
        (2, 4, 5, 6),
    )
    yield case("x.max_pool2d(), x.avg_pool2d() ~ F.max_pool2d(x, 2), F.avg_pool2d(x, 2)", (0, 2, 4, 4))
    for size in ("", ", output_size=(7, 6)"):
        ours = f"T.max_unpool2d(*x.max_pool2d(2, return_indices=True), 2{size})"
        yield case(f"{ours} ~ F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2{size})", (2, 2, 6, 6))
    for size, linear in [((11,), "linear"), ((3, 14), "bilinear"), ((1, 5), "bilinear"), ((4, 9, 2), "trilinear")]:
        shape = (2, 2, *(5, 7, 3)[: len(size)])
        for align in (False, True):
            yield case(
                f"x.interpolate({size}, 'linear', {align}) ~ F.interpolate(x, {size}, None, '{linear}', {align})", shape
            )
        for mode in ("nearest", "nearest-exact"):
            yield case(f"x.interpolate({size}, '{mode}') ~ F.interpolate(x, {size}, mode='{mode}')", shape)


def samplers():
    for shape, grid in (((2, 3, 4, 5), (2, 3, 6, 2)), ((1, 2, 3, 1, 4), (1, 2, 3, 2, 3))):
        modes = {"nearest": "nearest", "linear": "bilinear"} | ({"cubic": "bicubic"} if len(shape) == 4 else {})
        for mode, border, align in itertools.product(modes, ("zeros", "border", "reflection"), (False, True)):
            ours, theirs = (f"'{name}', '{border}', {align}" for name in (mode, modes[mode]))
            yield case(f"x.grid_sample(y, {ours}) ~ F.grid_sample(x, y, {theirs})", shape, grid, order=1)
    on_elements = floats(-1, -0.5, 0, 1, 0.5, 0, 1, -1, 5, 1e30).reshape(1, 1, 5, 2)
    for options in ("padding_mode='zeros', align_corners=True", "padding_mode='border', align_corners=True"):
        yield case(f"x.grid_sample(y, {options}) ~ F.grid_sample(x, y, {options})", (1, 2, 5, 5), on_elements, order=1)


def groups():
    for ends in ([3, 3, 20, 23], [0, 0, 0, 23], [5, 11, 17, 21], [1, 1, 2, 2, 2]):
        spans, rows, n = list(enumerate(zip([0, *ends], ends))), 23 if ends[-1] > 2 else 2, len(ends)
        by_rows = ", ".join([*(f"x[{a}:{b}] @ y[{g}]" for g, (a, b) in spans), f"torch.zeros({rows - ends[-1]}, 3)"])
        yield case(f"x.grouped_matmul(y, z) ~ torch.cat([{by_rows}])", (rows, 5), (n, 5, 3), np.array(ends))
        yield case(
            f"y.transpose(1, 2).grouped_matmul(x.T, z).T ~ torch.cat([{by_rows}])", (rows, 5), (n, 5, 3), np.array(ends)
        )
        by_terms = ", ".join(f"x[:, {a}:{b}] @ y[{a}:{b}]" for _, (a, b) in spans)
        yield case(f"x.grouped_matmul(y, z) ~ torch.stack([{by_terms}])", (5, rows), (rows, 3), np.array(ends))
    long_groups = "torch.cat([x[:129] @ y[0], x[129:600] @ y[1], torch.zeros(11, 3)])"
    yield case(f"x.grouped_matmul(y, z) ~ {long_groups}", (611, 5), (2, 5, 3), np.array([129, 600]))
    yield case("x.grouped_matmul(y, z) ~ x @ y[0]", (0, 5), (2, 5, 3), np.array([0, 0]))
    yield case("x.grouped_matmul(y, z) ~ torch.stack([x @ y] * 2)", (5, 0), (0, 3), np.array([0, 0]))
    for arguments in ("", "7", "4, -1, 1.5", "3, 0, 2"):
        for values in ((6, 9), TIES, floats(2, 2), (0,)):
            yield case(f"x.histc({arguments})", values, order=0)
    yield case("x.histc(3, -1, 3)", WITH_NAN, order=0)
    yield case("x.histc(7, 0, 6) ~ x.bincount(minlength=7)", integers(50, 0, 7))


def norms():
    for p in (0.5, 1, 2, 3, "inf"):
        yield case(f"x.vector_norm({p}, 1) ~ torch.linalg.vector_norm(x, {p}, 1)", (2, 5, 3))
    yield case("x.vector_norm(1.5) ~ torch.linalg.vector_norm(x, 1.5, -1)", floats([0, 0], [0, 2]), order=1)
    yield case("x.layernorm() ~ F.layer_norm(x, (37,))", (3, 37))
    yield case("x.layernorm((1, 2), 0.1) ~ F.layer_norm(x, (4, 5), eps=0.1)", (3, 4, 5))
    yield case("x.layernorm() ~ F.layer_norm(x, (4,))", WITH_NAN, order=0)
    yield case(
        "x.layernorm() ~ F.layer_norm(x, (64,))", noise((2, 64), dtype=np.float16) * 300, order=0, tolerance=1e-3
    )
    spelling = "x.batchnorm(y, z, w, w.exp()) ~ ((x.mT - w) * w.exp() * y + z).mT"
    yield case(spelling, (2, 3, 5), (3,), (3,), (3,))
    yield case("x.batchnorm(None, None, y, z, (0, 2)) ~ (x - y[:, None]) * z[:, None]", (2, 3, 5), (2, 5), (2, 5))
    for p in (2, 1, 3, 0.5, 0, -1, "inf"):
        yield case(f"x.normalize({p}) ~ F.normalize(x, {p})", (3, 5, 2), order=1)
    for p in (2, 3):
        yield case(f"x.normalize({p}) ~ F.normalize(x, {p})", floats([0, 0], [0, 3]), order=1)


def attention():
    def spelling(options=""):
        return f"x.scaled_dot_product_attention(y, z, {options}) ~ F.scaled_dot_product_attention(x, y, z, {options})"

    # PyTorch has a second derivative only where the values' size differs from the keys'.
    for options in ("", "is_causal=True", "scale=0.3"):
        yield case(spelling(options), (2, 3, 7, 8), (2, 3, 9, 8), (2, 3, 9, 5))
        yield case(spelling(options), (1, 2, 70, 16), (1, 2, 70, 16), (1, 2, 70, 16), order=1)
    yield case(spelling("is_causal=True"), (9, 4), (5, 4), (5, 3))
    yield case(spelling(), (2, 1, 3, 4, 5), (3, 1, 6, 5), (3, 6, 2))
    yield case(spelling("enable_gqa=True, is_causal=True"), (2, 6, 5, 4), (2, 2, 5, 4), (2, 2, 5, 3))
    yield case(spelling("w, enable_gqa=True"), (2, 4, 5, 4), (2, 2, 6, 4), (2, 2, 6, 3), (4, 5, 6))
    yield case(spelling("enable_gqa=True"), (1, 6, 3, 4), (1, 2, 5, 4), (1, 3, 5, 2))
    yield case(spelling(), (0, 2, 3, 4), (0, 2, 3, 4), (0, 2, 3, 5))
    masked_rows = MASK & np.array([[True], [False], [True]])
    for mask in (MASK, masked_rows, np.where(masked_rows, 0, -INF).astype("f"), (3, 5), (2, 1, 1, 5), (2, 2, 3, 5)):
        yield case(spelling("w"), (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 6), mask)
    halves = [noise((1, 2, 33, 16), seed, dtype=np.float16) for seed in range(3)]
    yield case(spelling("is_causal=True"), *halves, order=1, tolerance=4e-3)


def losses():
    labels, chances = integers(6, 0, 5), noise((6, 5), 3, 0.01, 0.99)
    for reduction in ("mean", "sum", "none"):
        how = f"reduction='{reduction}'"
        for options in (how, f"{how}, label_smoothing=0.2"):
            spelling = f"x.cross_entropy(y, {options}) ~ F.cross_entropy(x, y, {options})"
            for operands in [((6, 5), labels), ((6, 5), chances), ((2, 5, 3), labels.reshape(2, 3))]:
                yield case(spelling, *operands)
            ignoring = f"{options}, ignore_index={labels[0]}"
            yield case(
                f"x.sparse_categorical_crossentropy(y, {ignoring}) ~ F.cross_entropy(x, y, {ignoring})", (6, 5), labels
            )
        for options in (how, f"z.detach(), {how}", f"z.detach(), ignore_index={labels[0]}, {how}"):
            yield case(
                f"x.nll_loss(y, {options}) ~ F.nll_loss(x, y, {options})", (2, 5, 3), labels.reshape(2, 3), chances[0]
            )
        yield case(
            f"x.binary_crossentropy(y, {how}) ~ F.binary_cross_entropy(x, y, {how})",
            chances,
            chances[::-1].copy(),
            order=1,
        )
        options = f"{how}, pos_weight=z.detach()"
        spelling = f"x.binary_crossentropy_logits(y, {options}) ~ F.binary_cross_entropy_with_logits(x, y, {options})"
        yield case(spelling, noise((6, 5)) * 30, chances, chances[0], order=1)
    spelling = "x.cross_entropy(y) ~ F.cross_entropy(x, y)"
    yield case(spelling, (5,), np.array(3))
    yield case(spelling, (0, 5), labels[:0])
    yield case(spelling, floats([-INF, 0, 1], [500, -500, 0], [1, 2, 3]), np.array([1, 1, -100]), order=1)
    yield case(spelling, noise((6, 5), dtype=np.float16), labels, order=1, tolerance=1e-3)
    yield case(
        "x.sparse_categorical_crossentropy(y) ~ F.cross_entropy(x.mT, y, ignore_index=-1)",
        (1, 3, 4),
        np.array([[2, -1, 0]]),
    )
    yield case(
        "x.binary_crossentropy(y) ~ F.binary_cross_entropy(x, y)", floats(0, 0, 1, 1), floats(0, 1, 0, 1), order=0
    )


TABLES = [unary, activations, binary, reductions, scans, creation, movement, indexing]
TABLES += [products, convolutions, pools, samplers, groups, norms, attention, losses]


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch remarks on variances of too few elements
@pytest.mark.parametrize("engine", ["interpreted", "compiled"])
@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.__name__)
def test_against_pytorch(table, engine):
    with Context(INTERPRET=int(engine == "interpreted")):
        check(list(table()), compiled=engine == "compiled")
