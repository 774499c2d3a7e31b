"""The torch.compile backend against eager PyTorch. test_pytorch.py runs this; DEVICE=cuda moves it to a GPU."""

import os

import bad_data
import models
import pytest
import torch

from tinsmith import GlobalCounters
from tinsmith.aten.compiler import backend

torch.set_default_device(os.environ.get("DEVICE"))
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_no_device_is_registered():
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"


def test_results_have_eager_strides_and_outlive_later_calls():
    def function(x):
        return (x.T * 2).relu(), x[1:, ::2], (x + 1)[0], x.clone(), torch.ones(2), x.sum().long()

    compiled, inputs = torch.compile(function, backend=backend), [torch.randn(3, 4) for _ in range(5)]
    for x, results in zip(inputs, [compiled(x) for x in inputs]):
        torch.testing.assert_close(results, function(x), check_stride=True)
        assert results[3].data_ptr() != x.data_ptr()


def test_a_replay_copies_nothing():
    compiled, x = torch.compile(lambda x: (x * x + 1).relu(), backend=backend), torch.randn(8, 8)
    for _ in range(3):
        GlobalCounters.reset()
        compiled(x)
    assert (GlobalCounters.kernel_count, GlobalCounters.schedule_count) == (1, 0)


def test_writes_to_inputs_and_strided_views():
    def function(x):
        x[0] += 1
        return (x * 2).as_strided((2, 2), (1, 2), 1) + 0

    x = torch.randn(3, 4).T
    twin = x.clone()
    torch.testing.assert_close((torch.compile(function, backend=backend)(x), x), (function(twin), twin))


def test_a_write_through_a_view_of_another_dtype():
    def function(x):
        before = x.view(torch.int32).clone()
        x.view(torch.int32)[0] += 1 << 23
        return before, x.view(torch.int32) + 1

    x = torch.randn(3, 4)
    twin = x.clone()
    torch.testing.assert_close((torch.compile(function, backend=backend)(x), x), (function(twin), twin))


RESIZES = [
    dict(scale_factor=2),
    dict(scale_factor=(1.7, 0.6), mode="nearest-exact"),
    dict(size=(9, 4), mode="bilinear", align_corners=True),
    dict(scale_factor=1.3, mode="bicubic", recompute_scale_factor=True),
    dict(size=3, mode="area"),
    *(dict(scale_factor=(1.15, 0.7), mode=mode) for mode in ("nearest-exact", "bilinear", "bicubic")),  # 5 stays 5
]


@pytest.mark.parametrize("dynamic", [False, True])
def test_resizes_and_their_gradients(dynamic):
    def function(x):
        return [torch.nn.functional.interpolate(x, **options) for options in RESIZES]

    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    for shape in (2, 16, 5, 7), (2, 16, 8, 6):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
        # PyTorch's CUDA kernels differ from those of its CPU on an axis that keeps its size.
        found, expected = compiled(x), [each.to(x.device) for each in function(x.cpu())]
        torch.testing.assert_close(found, expected, check_stride=True)
        seeds = list(map(torch.randn_like, expected))
        torch.testing.assert_close(*(torch.autograd.grad(each, x, seeds) for each in (found, expected)))


def test_overlapping_windows_and_their_gradients():
    def function(x):
        y = (x * 2).transpose(0, 1)
        columns = torch.nn.functional.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1))
        image = torch.nn.functional.fold(columns.sin(), (6, 8), (3, 2), (1, 2), (1, 0), (2, 1))
        views = (
            y.as_strided((3, 5, 1, 4, 8), stride=(8, 16, 7, 8, 1)),
            y.as_strided((4, 3), (3, 2)),
            y.as_strided((2, 2), (0, 1)),
        )
        before = [view * 3 for view in views]
        y[0, 0] += 1
        return columns, image, *before, views[0].sin()

    x = torch.randn(2, 3, 6, 8, requires_grad=True)
    found, expected = torch.compile(function, backend=backend)(x), function(x)
    torch.testing.assert_close(found, expected)
    seeds = list(map(torch.randn_like, expected))
    torch.testing.assert_close(*(torch.autograd.grad(each, x, seeds) for each in (found, expected)))


def test_overlapping_windows_of_an_input_that_moves_in_its_storage():
    def function(x):
        return x.as_strided((5, 4), (2, 1), 10) * 2, x[2:].as_strided((5, 4), (2, 1)) * 2

    compiled = torch.compile(function, backend=backend)
    for start in 4, 7:
        x = torch.arange(60.0)[start : start + 30].requires_grad_()
        torch.testing.assert_close(compiled(x), function(x))


def test_dynamic_shapes_forward_and_backward():
    def function(x):
        return (
            x.reshape(x.shape[0] * 2, -1).softmax(0) * torch.arange(x.shape[1] // 2, device=x.device)
        ).square().sum() / x.shape[0]

    compiled = torch.compile(function, backend=backend, dynamic=True)
    for rows in (3, 5, 5, 5, 3, 7):
        x = torch.randn(rows, 4, requires_grad=True)
        torch.testing.assert_close(*[(f(x), torch.autograd.grad(f(x), x)) for f in (compiled, function)])


def test_a_float_argument_that_varies():
    def function(x, rate):
        return x * rate / x.shape[0] ** 0.5

    compiled = torch.compile(function, backend=backend)
    for size, rate in [(3, 0.5), (4, 0.25), *((5, 0.1 * step) for step in range(5))]:
        x = torch.randn(size)
        torch.testing.assert_close(compiled(x, rate), function(x, rate))


def test_a_write_to_inputs_that_overlap():
    def function(x, y):
        x.add_(1)
        return y * 2

    compiled = torch.compile(function, backend=backend)
    for x in [torch.randn(4, 3) for _ in range(4)]:
        twin = x.clone()
        torch.testing.assert_close((compiled(x[1:], x[:-1]), x), (function(twin[1:], twin[:-1]), twin))


def test_transformer_inference():
    model, inputs = models.encoder()
    got = torch.compile(models.encode, backend=backend)(model, *inputs)
    torch.testing.assert_close(got, models.encode(model, *inputs), rtol=1e-4, atol=1e-4)


def test_sizes_and_values_that_depend_on_data():
    def function(x):
        return x[x > 0].sum() + x.nonzero().T.float().mean(1) * x.argmax().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        for x in torch.randn(4, 3, 5).relu():
            torch.testing.assert_close(compiled(x), function(x))


def test_random_ops_draw_anew_and_follow_the_seed():
    compiled = torch.compile(lambda x: torch.nn.functional.dropout(x) + torch.rand_like(x), backend=backend)

    def draws():
        torch.manual_seed(3)
        return [tuple(compiled(torch.ones(8)).tolist()) for _ in range(4)]

    assert draws() == draws() and len(set(draws())) == 4


@pytest.mark.parametrize("name", ["resnet", "gpt2"])
def test_training_gives_pytorchs_losses(name):
    expected = models.losses(*models.make(name))
    model, batch, make_optimizer = models.make(name)
    got = models.losses(torch.compile(model, backend=backend), batch, make_optimizer)
    assert got == pytest.approx(expected, rel=2e-3) and got[-1] < got[0]


@pytest.mark.parametrize("name", ["embedding", "cross_entropy", "remainder", "multinomial", "normal"])
def test_bad_data_raises(name):
    function, good, bad, message = bad_data.CASES[name]
    compiled, good, bad = torch.compile(function, backend=backend), torch.tensor(good), torch.tensor(bad)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            compiled(bad)
        torch.testing.assert_close(compiled(good), function(good))
