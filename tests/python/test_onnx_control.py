"""ONNX models with loops, branches, sequences and shapes that depend on values, run until they replay."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinsmith import Tensor, TinyJit
from tinsmith.nn.onnx import OnnxRunner

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

CONSTANTS = """<float zero = {0}, float limit = {40}, int64 start = {0}, int64 one = {1}, int64 three = {3},
    int64[1] front = {0}, bool yes = {1}>"""
TRIP = "body (int64 i, bool go, float[] s) => (bool again, float[] next"
GRAPHS = {
    "branch": """total = ReduceSum<keepdims = 0>(x)  c = Greater(total, zero)
        y = If(c) <then_branch = a () => (float[] t) { t = Exp(x) },
                   else_branch = b () => (float[] e) { e = Neg(x) }>""",
    "counted": f"""last, y = Loop(three, yes, x) <body = {TRIP}, float[] row) {{
        again = Identity(go)  picked = Gather(x, i)  next = Add(s, picked)  row = Mul(s, s) }}>""",
    "while": f"""y = Loop("", yes, x) <body = {TRIP}) {{
        next = Add(s, s)  size = ReduceL1<keepdims = 0>(next)  again = Less(size, limit) }}>""",
    "scan": """last, y = Scan(zero, x) <num_scan_inputs = 1, scan_input_directions = [1],
        body = body (float s, float row) => (float next, float kept) { next = Add(s, row)  kept = Sin(next) }>""",
    "while that collects": f"""last, y = Loop("", yes, x) <body = {TRIP}, float[] row) {{
        next = Add(s, s)  size = ReduceL1<keepdims = 0>(next)  again = Less(size, limit)  row = Neg(s) }}>""",
    "carry that grows": f"""y = Loop(three, yes, x) <body = {TRIP}) {{
        again = Identity(go)  next = Concat<axis = 0>(s, x) }}>""",
    "long loop with a carry that grows": f"""trips = Constant<value_int = 19>()
        last, y = Loop(trips, yes, x) <body = {TRIP}, float[] row) {{
        again = Identity(go)  more = Sin(x)  next = Concat<axis = 0>(s, more)  row = ReduceSum(s) }}>""",
    "range": """best = ArgMax<keepdims = 0>(x)  numbers = Range(start, best, one)  y = Cast<to = 1>(numbers)""",
    "branches of two shapes": """first = Gather(x, start)  c = Greater(first, zero)  y = If(c) <
        then_branch = a () => (float[] t) { t = Concat<axis = 0>(x, x) },
        else_branch = b () => (float[] e) { e = Neg(x) }>""",
    "sizes from values": """parts = SplitToSequence(x)  best = ArgMax<keepdims = 0>(x)  part = SequenceAt(parts, best)
        end = Add(best, one)  numbers = Range(start, end, one)  floats = Cast<to = 1>(numbers)
        keep = Greater(x, zero)  kept = Compress(x, keep)  more = SequenceInsert(parts, kept)
        all = ConcatFromSequence<axis = 0>(more)  y = Concat<axis = 0>(all, part, floats)""",
}
IN_ONE_PLAN = ["branch", "counted", "while", "scan", "range"]


@pytest.mark.parametrize("name", GRAPHS)
def test_every_run_agrees_with_onnx_runtime(name):
    header = '<ir_version: 8, opset_import: ["" : 17]> g (float[4] x) => (float[] y)'
    data = onnx.parser.parse_model(f"{header} {CONSTANTS} {{ {GRAPHS[name]} }}").SerializeToString()
    runner, session = OnnxRunner(data), onnxruntime.InferenceSession(data)
    recorded = TinyJit(lambda x: runner({"x": x})["y"])
    for step in range(8):
        x = np.float32([1, 2, -0.5, 3] if step % 2 else [-9, -1, -4, -2]) * np.float32(1 + step / 100)
        (expected,) = session.run(None, {"x": x})
        assert_allclose(runner({"x": x})["y"].numpy(), expected, rtol=1e-5, strict=True)
        if name in IN_ONE_PLAN:
            assert_allclose(recorded(Tensor(x)).numpy(), expected, rtol=1e-5, strict=True)
    assert recorded.replays == (6 if name in IN_ONE_PLAN else 0)
