"""torch.compile with sizes that change. test_pytorch.py runs this; DEVICE=cuda moves it to a GPU."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tinsmith import Context, GlobalCounters
from tinsmith.aten.compiler import backend, part

torch.set_default_device(os.environ.get("DEVICE"))
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def costs_of(compiled, function, calls):
    """Checks each call, and gives the kernels compiled and the graphs scheduled in all of them."""
    GlobalCounters.reset()
    before = GlobalCounters.compile_count
    for args in calls:
        with Context(INTERPRET=0):
            torch.testing.assert_close(compiled(*args), function(*args), atol=1e-4, rtol=1e-4)
    return GlobalCounters.compile_count - before, GlobalCounters.schedule_count


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_new_length_compiles_nothing(dynamic):
    w = torch.randn(96, 96)

    def function(x):
        return (x @ w).softmax(-1), x[1:].T, x.shape[0] * 2

    compiled, calls = (
        torch.compile(function, backend=backend, dynamic=dynamic),
        [[torch.randn(n, 96)] for n in range(100, 124)],
    )
    assert costs_of(compiled, function, calls[:3])[0] < 12
    assert costs_of(compiled, function, calls[3:]) == (0, 0)
    costs_of(compiled, function, [[torch.randn(n, 96)] for n in (2, 1, 0, 1025)])


def test_the_other_way_of_a_branch_on_a_size_is_general_at_once():
    def function(x):
        y = (x @ x.T).relu().sum(1)
        return y if x.shape[0] < 20 else y[None]

    compiled = torch.compile(function, backend=backend, dynamic=True)
    costs_of(compiled, function, [[torch.randn(n, 40)] for n in (10, 11, 25)])
    assert costs_of(compiled, function, [[torch.randn(n, 40)] for n in (27, 13, 30)]) == (0, 0)


@torch.library.custom_op("size_cases::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x[: len(x) // 2].clone()


halve.register_fake(lambda x: x.new_empty(x.shape[0] // 2))


def test_a_part_after_an_op_of_pytorchs_knows_its_symbols():
    def function(x):
        return halve(x.sin()).cos()

    compiled = torch.compile(function, backend=backend, dynamic=True)
    costs_of(compiled, function, [[torch.randn(n)] for n in (10, 12)])
    assert costs_of(compiled, function, [[torch.randn(n)] for n in (15, 40)]) == (0, 0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 32), nn.Parameter(torch.randn(64, 32))
        self.project, self.norm = nn.Linear(32, 96), nn.LayerNorm(32)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions[:length]
        q, k, v = self.project(x).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, 32)
        return self.norm(x + seen).mean(1)


def test_weights_stay_constants_and_changes_to_them_show():
    model = Encoder().requires_grad_(False)
    compiled = torch.compile(model, backend=backend, dynamic=True, options={"freezing": True})
    ids = torch.randint(50, (9, 64))
    calls = [[ids[: 2 + n % 7, :n].contiguous()] for n in range(10, 65, 3)]
    costs_of(compiled, model, calls[:6])
    assert costs_of(compiled, model, calls[6:]) == (0, 0)
    model.project.weight.mul_(2)
    costs_of(compiled, model, calls)


def with_gradients(model, run):
    def step(x):
        out = run(x)
        return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))

    return step


def test_training_an_encoder_on_slices_of_a_batch():
    model, ids = Encoder(), torch.randint(50, (3, 64))
    steps = [with_gradients(model, run) for run in (torch.compile(model, backend=backend, dynamic=True), model)]
    costs_of(*steps, [[ids[:, :n]] for n in (9, 12, 17)])
    assert costs_of(*steps, [[ids[:, :n]] for n in (2, 33, 63)])[0] == 0


def test_training_on_images_of_many_sizes():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1))
    steps = [with_gradients(model, run) for run in (torch.compile(model, backend=backend, dynamic=True), model)]
    costs_of(*steps, [[torch.randn(2, 3, *size)] for size in ((20, 24), (25, 19), (30, 31))])
    assert costs_of(*steps, [[torch.randn(2, 3, *size)] for size in ((9, 40), (37, 11))])[0] == 0


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_and_pools_are_traced_once_for_all_sizes(memory_format):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.MaxPool2d(3, 2), nn.Conv2d(8, 4, 3)).requires_grad_(False)
    compiled = torch.compile(model, backend=backend, dynamic=True)
    images = [torch.randn(1, 8, *size).to(memory_format=memory_format) for size in ((20, 24), (71, 90), (13, 15))]
    with torch._dynamo.config.patch(error_on_recompile=True):
        costs_of(compiled, model, [[x] for x in images])
        assert all(compiled(x).stride() == model(x).stride() for x in images)
    for shape in (1, 7, 20, 24), (1, 8, 5, 24):
        with pytest.raises(RuntimeError, match=r"channels|[Kk]ernel size|too small"):
            compiled(torch.randn(shape).to(memory_format=memory_format))


def test_backward_passes_of_several_sizes_may_wait_together():
    def function(x):
        return (x.sin() * x.shape[0]).cumsum(0).square().sum()

    compiled = torch.compile(function, backend=backend, dynamic=True)
    inputs = [torch.randn(n, 4, requires_grad=True) for n in (5, 6, 30, 7)]
    gradients = [torch.autograd.grad(sum(map(f, inputs)), inputs) for f in (compiled, function)]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n : n + 2] * n,
        lambda x, n: x * x.shape[0] ** 0.5 + (x.shape[0] == n),
        lambda x, n: x[: x.shape[0] // 4].sum(0) + x[-n:].sum(),
        lambda x, n: F.interpolate(x[None], scale_factor=1.5) + n % 3,
        lambda x, n: F.interpolate(x[None, None], (n + 3, 9), mode="bilinear") / x.shape[0] ** 0.5 + n / len(x),
        lambda x, n: torch.cat([x, x.flip(0)]).roll(n, 0).tril(n - 4),
        lambda x, n: x[x[:, 0] > 0].exp() * n,
    ],
)
def test_integers_and_ops_that_need_a_number(function):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, backend=backend, dynamic=True)
        for rows, n in [(12, 3), (13, 4), (9, 5), (8, 2), (7, 7), (20, 6)]:
            x = torch.randn(rows, 6)
            torch.testing.assert_close(compiled(x, n), function(x, n))


def test_a_size_that_keeps_coming_gets_kernels_of_its_own():
    compiled = torch.compile(torch.sin, backend=backend, dynamic=True)
    costs_of(compiled, torch.sin, [[torch.randn(n)] for n in (10, 11, 12)])
    assert costs_of(compiled, torch.sin, [[torch.randn(13)]] * (part.FREQUENT - 1))[1] == 0
    assert costs_of(compiled, torch.sin, [[torch.randn(13)]] * part.FREQUENT)[1] == 1
