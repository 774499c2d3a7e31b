"""Loops, branches and recurrent layers under torch.compile, against eager PyTorch. test_pytorch.py runs this."""

import os

import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.testing import assert_close

from tinsmith import GlobalCounters
from tinsmith.aten.compiler import backend
from tinsmith.aten.fallback import fallback_counts

torch.set_default_device(os.environ.get("DEVICE"))
on_the_cpu = pytest.mark.skipif("DEVICE" in os.environ, reason="cuDNN runs recurrent layers on a GPU")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    fallback_counts.clear()


def with_gradients(function, inputs, targets):
    results = torch.utils._pytree.tree_leaves(function(*inputs))
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), targets) if targets else ()


def agrees(function, *calls, reference=None, parameters=(), **options):
    compiled = torch.compile(function, backend=backend, **{"fullgraph": True, **options})
    for inputs in calls:
        targets = [x for x in (*inputs, *parameters) if x.requires_grad]
        found, expected = (with_gradients(f, inputs, targets) for f in (compiled, reference or function))
        assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_cond():
    w = torch.randn(6, 6, requires_grad=True)

    def run(branch, x):
        return branch(x.sum() > 0, lambda x: (x.sqrt() @ w).T, lambda x: (-x).log() * w, (x,)) + 1

    def python_cond(predicate, if_true, if_false, operands):
        return (if_true if predicate else if_false)(*operands)

    def contiguous_cond(predicate, if_true, if_false, operands):
        return torch.cond(predicate, lambda x: if_true(x).contiguous(), if_false, operands)

    calls = [[(torch.rand(6, 6) * sign).requires_grad_()] for sign in (1, -1, 1)]
    agrees(lambda x: run(contiguous_cond, x), *calls, reference=lambda x: run(python_cond, x), parameters=[w])
    assert not fallback_counts


def test_while_loop_with_a_branch_inside():
    def step(n, count):
        return torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    count = torch.compile(lambda n: torch.while_loop(lambda n, _: n != 1, step, (n, n * 0))[1], backend=backend)
    assert [count(torch.tensor(n)).item() for n in (6, 1, 27)] == [8, 0, 111]
    assert not fallback_counts


def test_scan_and_map():
    w = torch.randn(5, 5, requires_grad=True)

    def step(h, x):
        h = (h @ w + x).tanh()
        return h, h * 2

    def unrolled(h, xs):
        ys = []
        for x in xs:
            h, y = step(h, x)
            ys.append(y)
        return h, torch.stack(ys), xs @ w

    inputs = [torch.randn(3, 5, requires_grad=True), torch.randn(4, 3, 5, requires_grad=True)]
    agrees(
        lambda h, xs: (*scan(step, h, xs), map_rows(lambda x: x @ w, xs)), inputs, reference=unrolled, parameters=[w]
    )
    assert not fallback_counts


def test_a_body_that_draws_is_left_to_pytorch():
    def walk(x):
        return scan(lambda h, x: (h + x, torch.rand_like(x)), x[0].clone(), x)[1]

    steps = torch.compile(walk, backend=backend)(torch.zeros(3, 4))
    assert steps.unique().numel() == 12 and set(fallback_counts) == {"scan"}


@on_the_cpu
@pytest.mark.parametrize(
    "make",
    [lambda: nn.LSTM(6, 12, 2, batch_first=True, bidirectional=True), lambda: nn.GRU(6, 12, bias=False)],
)
def test_recurrent_layers(make):
    module = make()
    calls = [[torch.randn(steps, steps + 1, 6, requires_grad=True)] for steps in (3, 40)]
    agrees(module, *calls, parameters=list(module.parameters()), dynamic=True)
    assert not fallback_counts


@on_the_cpu
def test_a_layer_runs_forward_once():
    module, x = nn.RNN(6, 12), torch.randn(100, 3, 6)
    compiled = torch.compile(module, backend=backend)
    GlobalCounters.reset()
    loss = compiled(x)[0].sum()
    forward = GlobalCounters.kernel_count
    loss.backward()
    assert forward >= 100 and GlobalCounters.kernel_count - forward < 300


@on_the_cpu
def test_packed_sequences_and_other_backends_are_left_alone():
    module = nn.LSTM(6, 4)

    def run(x):
        y = module(nn.utils.rnn.pack_padded_sequence(x.sin(), [4, 2, 1]))[0]
        return nn.utils.rnn.pad_packed_sequence(y)[0] + 1

    agrees(run, [torch.randn(4, 3, 6)], parameters=list(module.parameters()), fullgraph=False)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: module(x), backend="eager", fullgraph=True)(torch.randn(4, 3, 6))
