"""Compiled CPU kernels against the interpreter, at sizes that reach each schedule's tails, blocks and threads.

The cost model chooses the schedules here. tests/c/test_cpu_schedules.c forces each in turn.
"""

import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tinsmith import Context, Tensor, Variable, dtypes


def draw(*shape, dtype="float32"):
    values = np.random.default_rng(sum(shape) + len(shape)).standard_normal(shape)
    if "int" in dtype:
        values = (values * 1000).astype(np.int64)
    return Tensor(values).cast(getattr(dtypes, dtype)).contiguous().realize()


def with_gradients(function, *inputs):
    result = function(*inputs)
    return [result, *(result * draw(*result.shape)).sum().gradient(*inputs)]


def conv(image, weight, **options):
    return with_gradients(lambda x, w: x.conv2d(w, **options) + 1, draw(*image), draw(*weight))


def attention(heads, groups, queries, keys, width, value_width, **options):
    inputs = draw(1, heads, queries, width), draw(1, groups, keys, width) * 0.5, draw(1, groups, keys, value_width)
    return with_gradients(lambda q, k, v: q.scaled_dot_product_attention(k, v, enable_gqa=True, **options), *inputs)


def integer_ops(dtype):
    a, b = draw(7, 37, dtype=dtype), draw(37, dtype=dtype)
    mixed = (a * b - a).abs() ^ (a << (b % 11)) ^ (a >> (b % 70)) ^ (a // b) ^ (a % 8) ^ (a // 3) ^ (-a >> 2)
    return [
        (a < b).where(mixed, a.maximum(b)),
        a.cast(dtypes.float32),
        a.min(1),
        (a > 0).any(0),
        a.dot(a.T, dtype=a.dtype),
    ]


def casts(dtype):
    x = Tensor([0, -0.0, 1e-7, 6e-5, 0.3, -2.5, 300.7, 65520, -3e9, 1e30, np.inf, np.nan] * 3, dtype=dtypes.float32)
    narrow = x.cast(getattr(dtypes, dtype)).contiguous()
    return [narrow.cast(dtypes.float32), narrow.reshape(6, 6).T.contiguous().cast(dtypes.float32)]


def update_by_product(rows, depth, columns):
    state, product = draw(rows, columns), draw(depth, rows).T @ draw(depth, columns)
    return [state.assign(state * 2 + (product / depth).exp())]


def symbolic():
    n = Variable("n", 1, 300).bind(141)
    a, b = draw(300, 40)[:n], draw(70, 300)[:, :n]
    return [b @ a, (a @ draw(40, 50)).sum(0), (draw(33, 70) @ b).softmax(1).max(1), b.exp().sum()]


CASES = {
    "maps": lambda: [
        draw(1003).exp() * 2,
        draw(37, 1, 19) + draw(5, 1),
        draw(9, 21).pad((2, 3, 1, 0)).flip(1) + 1,
        draw(300, 301)[::2, ::3] * 2,
        Tensor.arange(1000).reshape(10, 100).T.reshape(-1) + 1,
    ],
    "flips and joins": lambda: [
        *(draw(3, 37, dtype=name).pad((5, 2)).flip(1) + 1 for name in ("float32", "float64", "int8")),
        (draw(3, 37) > 0).contiguous().flip(1) & (draw(37) < 1),
        draw(3, 32).cat(draw(3, 64).exp(), draw(3, 16), dim=1).pad((16, 32, 16, 0), value=2),
    ],
    "short axes": lambda: [
        *(draw(41, 1).expand(41, width) * draw(width) for width in range(2, 8)),
        *(draw(99, width).softmax() for width in (3, 10)),
        *(draw(5, 2 * width + 1).pad((1, 1))[:, ::2] + 1 for width in (3, 7, 12)),
    ],
    "joins in pieces": lambda: [
        *(draw(3, 9, 37).pad((2, 3, 1, 2), mode=mode) * 2 for mode in ("reflect", "replicate", "circular")),
        *(
            draw(5, 21, dtype=name).cat(draw(5, 1, dtype=name), draw(5, 40, dtype=name), dim=1) + 1
            for name in ("float16", "float64", "int8")
        ),
        Tensor.cat(*(draw(2, 3001 + i) for i in range(11)), dim=1),
        Tensor.stack(*(draw(50, 21) + i for i in range(13)), dim=1),
        draw(7, 50).roll(19, 1).exp().pad((3, 0, 1, 0), value=4),
        (draw(7, 50) > 0).contiguous().roll(-3, 1),
    ],
    "transposes": lambda: [draw(67, 131).T + draw(131, 67), draw(3, 35, 50, dtype="float64").permute(0, 2, 1) * 2],
    "sums": lambda: [draw(700001).sum(), draw(5000, 33).sum(0), draw(300, 500).max(0), draw(7, 90, 41).sum((0, 2))],
    "matrix by vector": lambda: [draw(131, 517) @ draw(517), draw(517) @ draw(517, 300)],
    "rows": lambda: (
        with_gradients(lambda x: x.softmax(), draw(67, 10))
        + with_gradients(lambda x: x.layernorm().gelu(), draw(9, 5000))
        + [draw(40, 37).log_softmax(0), (draw(5, 64) * 3.3e12).softmax()]
    ),
    "products": lambda: [
        (draw(67, 129) @ draw(129, 83) + draw(83)).relu(),
        draw(300, 67).T @ draw(50, 300).T,
        draw(3, 20, 33) @ draw(3, 33, 10),
        draw(3, 200) @ draw(150, 200).T,
    ],
    "deep products": lambda: [draw(20, 9001) @ draw(9001, 37), draw(1400, 400).T @ draw(1400, 370)],
    "products that update in place": lambda: update_by_product(37, 50, 83) + update_by_product(301, 70, 515),
    "thin products": lambda: [draw(9, 700) @ draw(700, 2100), draw(9, 700) @ draw(2100, 700).T],
    "products of other types": lambda: [
        draw(70, 1031, dtype="bfloat16").dot(draw(1031, 90, dtype="bfloat16"), dtype=dtypes.float32),
        draw(33, 50, dtype="float64") @ draw(50, 41, dtype="float64"),
        draw(33, 50, dtype="bfloat16").dot(draw(41, 50, dtype="bfloat16").T, dtype=dtypes.float32),
    ],
    "convolution": lambda: conv((3, 5, 14, 13), (21, 5, 3, 3), padding=1),
    "strided convolution": lambda: conv((2, 32, 15, 15), (16, 16, 3, 3), stride=2, padding=1, groups=2),
    "strided convolution of a large image": lambda: [
        draw(1, 72, 99, 83).conv2d(draw(24, 72, 3, 3), stride=2, padding=1)
    ],
    "depthwise convolution": lambda: conv((2, 9, 20, 19), (9, 1, 3, 3), padding=1, groups=9),
    "wide depthwise windows": lambda: (
        with_gradients(
            lambda x, w: x.permute(0, 3, 1, 2).conv2d(w, padding=3, groups=40).permute(0, 2, 3, 1),
            *(draw(1, 11, 13, 40), draw(40, 1, 7, 7)),
        )
        + conv((1, 6, 31, 37), (6, 1, 5, 5), padding=2, groups=6)
    ),
    "strided depthwise convolution": lambda: with_gradients(
        lambda x, w: x.permute(0, 3, 1, 2).conv2d(w, stride=2, groups=40).permute(0, 2, 3, 1),
        *(draw(1, 21, 23, 40), draw(40, 1, 3, 3)),
    ),
    "convolutions in a row": lambda: with_gradients(
        lambda x, u, v: x.conv2d(u).relu().conv2d(v, padding=1).max_pool2d(),
        *(draw(4, 1, 16, 16), draw(32, 1, 5, 5), draw(40, 32, 3, 3)),
    ),
    "pointwise convolution": lambda: [draw(3, 200, 41, 39).conv2d(draw(20, 200, 1, 1))],
    "wide convolution": lambda: (
        conv((2, 40, 301), (64, 40, 3), padding=1) + conv((1, 16, 30, 21), (48, 16, 3, 3), stride=2)
    ),
    "pooling": lambda: with_gradients(lambda x: x.max_pool2d(3, 2, padding=1), draw(2, 3, 37, 70)),
    "winograd": lambda: conv((3, 45, 23, 21), (70, 45, 3, 3), padding=1),
    "winograd on few pixels": lambda: conv((1, 123, 15, 16), (187, 123, 3, 3), padding=1),
    "winograd in a row": lambda: with_gradients(
        lambda x, u, v: x.conv2d(u).tanh().conv2d(v, padding=(1, 2)).tanh().mean(2),
        *(draw(4, 3, 25, 26), draw(32, 3, 3, 3) / 5, draw(40, 32, 5, 5) / 30),
    ),
    "attention": lambda: attention(4, 2, 70, 150, 24, 40) + attention(1, 1, 131, 131, 64, 64, is_causal=True),
    "masked attention": lambda: (
        attention(2, 2, 9, 140, 5, 5, attn_mask=draw(9, 140) > Tensor.arange(140) / 20 - 1.5)
        + attention(2, 1, 40, 30, 16, 16, attn_mask=draw(1, 30))
    ),
    "scans": lambda: [draw(5000).cumsum(0), draw(50, 37).cumsum(0), draw(9, 20, dtype="int16").cummax(0)[0]],
    "scans along vectors": lambda: [
        draw(2, 301).cumsum(1),
        (draw(2, 301, dtype="int8") % 2 * 2 - 1).cumprod(1),
        draw(301, dtype="int64").cummax(0)[0],
        draw(301, dtype="uint16").flip(0).cumsum(0),
    ],
    "sorts": lambda: [
        draw(3, 500).round().argsort(descending=True),
        draw(7, 30, dtype="int8").argsort(),
        draw(300, dtype="float64").log().argsort(),
    ],
    "gathers and scatters": lambda: (
        with_gradients(lambda t: t[draw(90, dtype="int32") % 13], draw(13, 70))
        + with_gradients(lambda t: t.gather(1, draw(13, 40, dtype="int64") % 70), draw(13, 70))
    ),
    "scatters into large tables": lambda: (
        with_gradients(lambda t: t[draw(250, dtype="int32") % 300], draw(300, 70))
        + with_gradients(lambda t: t.gather(0, draw(5, 70, dtype="int64") % 300), draw(300, 70))
    ),
    "symbolic sizes": symbolic,
    "narrow integers": lambda: integer_ops("int8") + integer_ops("uint16"),
    "wide integers": lambda: integer_ops("uint32") + integer_ops("int64"),
    "casts": lambda: [
        y
        for name in ("float16", "bfloat16", "fp8e4m3", "uint8", "int32", "int64", "uint64", "bool")
        for y in casts(name)
    ],
}

# The results of these sum nothing, so each element is as exact as its own size allows.
POINTWISE = {"maps", "flips and joins", "short axes", "joins in pieces", "transposes", "casts"}

# The compiler, the widest vectors and the threads.
MACHINES = {"host": (None, 0, 0), "avx2": (None, 256, 5), "clang": ("clang", 0, 1), "clang-sse2": ("clang", 128, 2)}


def compute(case, **options):
    with Context(DEV="CPU", **options):
        results = case()
        Tensor.realize(*results)
        return [result.numpy() for result in results]


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param], compute(CASES[request.param], INTERPRET=1), request.param


@pytest.mark.parametrize("machine", MACHINES)
def test_compiled_kernels_agree_with_the_interpreter(case, machine, monkeypatch, capfd):
    compiler, bits, threads = MACHINES[machine]
    if compiler:
        monkeypatch.setenv("CC", shutil.which(compiler) or pytest.skip(f"no {compiler}"))
    function, expected, name = case
    winograd = name.startswith("winograd")
    options = {"CPU_VECTOR_BITS": bits, "NUM_CPU_THREADS": threads, "WINO": winograd, "DEBUG": 4 if winograd else 0}
    results = compute(function, INTERPRET=0, **options)
    if winograd and threads:  # with a host's many cores, another schedule may be priced lower
        assert "/* Winograd" in capfd.readouterr().err
    for number, (result, right) in enumerate(zip(results, expected, strict=True)):
        if right.dtype.kind != "f" or not np.isfinite(right).all():
            np.testing.assert_array_equal(result, right, err_msg=f"result {number}")
        else:
            # A sum's error follows the size of its terms. Winograd's method mixes in those of its neighbours.
            terms = 0 if name in POINTWISE else np.abs(right).max() if winograd else np.abs(right).mean()
            np.testing.assert_allclose(result, right, rtol=2e-6, atol=2e-5 * terms, err_msg=f"result {number}")


def test_a_search_gives_the_same_results_and_is_remembered(tmp_path):
    program = """
        import numpy as np
        from tinsmith import Tensor
        a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(130, 150), (150, 170)])
        np.testing.assert_allclose((Tensor(a) @ Tensor(b)).numpy(), a @ b, atol=1e-4)
    """
    variables = os.environ | {
        "BEAM": "1",
        "DEBUG": "1",
        "DEV": "CPU",
        "INTERPRET": "0",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    command = [sys.executable, "-c", textwrap.dedent(program)]
    logs = [subprocess.run(command, env=variables, check=True, capture_output=True, text=True).stderr for _ in range(2)]
    assert [log.count("beam:") for log in logs] == [1, 0]


@pytest.mark.parametrize("before", [lambda x: x, Tensor.tanh], ids=["input", "intermediate"])
def test_narrow_groups_with_channels_last_are_convolved_directly(before, capfd):
    def convolve():
        x, w = before(draw(2, 19, 33 + (before is Tensor.tanh), 32)).permute(0, 3, 1, 2), draw(32, 4, 3, 3)
        return [x.conv2d(w, draw(32), padding=1, groups=8).relu().permute(0, 2, 3, 1).contiguous()]

    (found,), (expected,) = compute(convolve, INTERPRET=0, DEBUG=4, DYNAMIC=0), compute(convolve, INTERPRET=1, NOOPT=1)
    assert "/* direct convolution" in capfd.readouterr().err
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_results_do_not_depend_on_which_thread_takes_a_task():
    first, *others = (compute(CASES["deep products"], INTERPRET=0, NUM_CPU_THREADS=7) for _ in range(5))
    assert all(np.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("shape", [(1 << 24, 1), (1 << 20, 16)])
def test_long_sums_stay_accurate(shape):
    with Context(INTERPRET=0):
        sums = Tensor.full(shape, 0.1).contiguous().realize().sum(0).numpy()
    np.testing.assert_allclose(sums, 0.1 * shape[0], rtol=1e-5)
