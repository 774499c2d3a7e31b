"""The device "tiny" or, with ROUTE=subclass, the tensor subclass, against PyTorch's CPU. test_pytorch.py runs this."""

import copy
import io
import os

import bad_data
import models
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes as natively
from torch.utils._pytree import tree_map_only

from tinsmith import Context, GlobalCounters
from tinsmith.aten.eager import upload

IS_DEVICE = os.environ.get("ROUTE", "device") == "device"
if IS_DEVICE:
    import tinsmith.torch as route
else:
    import tinsmith.torch_subclass as route
DEVICE = "tiny" if IS_DEVICE else "cpu"
device_only = pytest.mark.skipif(not IS_DEVICE, reason="the subclass is no device")


def ours(x):
    return x.to("tiny") if IS_DEVICE else route.eager.new(upload(x))


def plain(x):
    return x.plain() if hasattr(x, "plain") else x.detach().cpu()


def agrees(function, *shapes):
    with natively():
        torch.manual_seed(0)
        inputs = [torch.randn(shape) for shape in shapes]
        expected = function(*[x.clone() for x in inputs])
    got = tree_map_only(torch.Tensor, plain, function(*map(ours, inputs)))
    with natively():
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:3, 1::2],
        lambda x: x[2],
        lambda x: x[3, 4],
        lambda x: x.diagonal(1),
        lambda x: x.view(2, 2, 6).permute(2, 0, 1)[1:],
        lambda x: x.as_strided((2, 2), (7, 2), 5),
        lambda x: x.data.detach()[:, :0],
    ],
)
def test_a_write_shows_through_every_alias(view):
    def program(x):
        part, before = view(x), x * 1
        part.mul_(2).add_(1)
        seen = part.clone()
        x.sub_(3)
        return x, part, before, seen, part.stride(), part.storage_offset()

    agrees(program, (4, 6))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: ((x.T + 1).stride(), x.T.clone().stride(), x.T.exp().T.view(-1)),
        lambda x: (x.unfold(1, 3, 1) * 1, x[0].expand(3, 6) * 1),
        lambda x: (x.view(torch.int16)[1].bitwise_and_(255), x),
        lambda x: (x.view(torch.int32)[1].bitwise_and_(-65536), x),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: x[:1].resize_(2, 3),
        lambda x: torch.inference_mode()(lambda: x.T.reshape(-1) + x.T.contiguous().to(torch.float64).flatten())(),
        lambda x: (torch.tensor([x[0, 0], x.sum()]), torch.tensor([x.argmax(), x.argmin()])),
        lambda x: x.resize_(30)[:24],
        lambda x: (x[0].expand(2, 6).fill_(1) * 1, x),
        lambda x: (x.to(torch.uint8) + x.to(torch.int8), x.long().sum(), x.half() * x[0, 0].double(), x.int() / 2),
        lambda x: (x[x > 0], x.index_put_((torch.tensor([1, 1]),), x[0].clone(), accumulate=True)),
        lambda x: (x.sort(stable=True).indices, x.masked_select(x[0] > 0), x // 0.3, "[[1, 1" in str(x.ge(0).int())),
    ],
)
def test_programs(program):
    agrees(lambda x: program(x.abs() * x.sign().relu()), (4, 6))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: nn.functional.conv2d(x, x.contiguous()[:, :, :2, :2]),
        lambda x: nn.functional.max_pool2d(nn.functional.pad(x, (1, 1, 1, 1), "reflect"), 2),
        lambda x: nn.functional.pixel_shuffle(torch.cat([x, x], 1), 2),
        lambda x: nn.functional.hardswish(x.mT) // 0.3,
        lambda x: x[0, :, :1].permute(2, 1, 0) + x[0, 0].T.unsqueeze(2),
        lambda x: x[torch.tensor([1, 0])].sort().values,
        lambda x: x.masked_fill(x > 0, 1),
    ],
)
def test_results_have_the_cpus_layout_so_that_writes_reach_the_same_tensors(program):
    def write_through_flatten(x):
        result = program(x.contiguous(memory_format=torch.channels_last))
        result.flatten().add_(1)
        return result, result.stride()

    agrees(write_through_flatten, (2, 4, 3, 5))


@pytest.mark.skipif(IS_DEVICE, reason="only CPU tensors share memory with NumPy")
@pytest.mark.parametrize("share", [lambda x: x.numpy(), np.asarray, np.from_dlpack])
def test_an_array_shares_its_tensors_memory(share):
    def program(x):
        array, before = share(x.T[1:]), x * 2
        array[0, 1] = 7
        between = x * 2
        x[1].add_(1)
        seen = array.tolist()
        del array
        share(x)[0, 0] = 5
        return before, between, seen, x.apply_(abs) * 2

    agrees(program, (2, 3))
    assert not route.eager.loans


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_skips_steps_that_overflow(fused):
    def program(x):
        weight, scales = nn.Parameter(x), []
        optimizer = torch.optim.Adam([weight], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(x.device.type, growth_interval=2)
        for factor in (1, 1e38, 2, 3):
            optimizer.zero_grad()
            scaler.scale(weight.sin().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weight.detach(), scales

    agrees(program, (4,))


@device_only
def test_forward_derivatives():
    def function(x):
        return nn.functional.layer_norm(torch.cat([x * 2 + 1, torch.ones_like(x)]) @ x.T, (3,)).softmax(0)

    agrees(lambda x, direction: torch.func.jvp(function, (x,), (direction,)), (3, 4), (3, 4))


def test_ops_fuse_until_a_value_is_read():
    x = torch.ones(64, device=DEVICE) + 1
    plain(x)
    GlobalCounters.reset()
    y = (x * x + x).relu().sin()
    assert GlobalCounters.kernel_count == 0
    plain(y)
    assert GlobalCounters.kernel_count == 1


def test_a_loop_that_never_reads_stays_flat(monkeypatch):
    monkeypatch.setattr("tinsmith.aten.storage.MAX_PENDING_OPS", 64)
    with natively():
        step = torch.ones(1024)
    total, used = ours(step), []
    for _ in range(600):
        total += ours(step)
        used.append(GlobalCounters.mem_used)
    assert max(used[300:]) <= max(used[:300]) and total[0].item() == 601


def test_in_place_ops_check_as_on_the_cpu():
    x = torch.ones(2, device=DEVICE)
    for bad in (lambda: x.long().add_(0.5), lambda: x.add_(x.expand(2, 2)), lambda: x.expand(2, 2).add_(1)):
        with pytest.raises(RuntimeError):
            bad()


def test_an_uncovered_op_is_named_and_can_fall_back():
    x = torch.eye(2, device=DEVICE) * 4
    with pytest.raises(NotImplementedError, match="geqrf"):
        torch.geqrf(x)
    with Context(TINSMITH_CPU_FALLBACK=1):
        assert torch.geqrf(x).a.tolist() == [[4, 0], [0, 4]]
    assert sum(route.fallback_counts.values()) == 1


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch 2.11 carries no context to its threads")
def test_a_backward_pass_has_its_callers_settings():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: torch.geqrf(torch.diag(gradient * 2)).a.diagonal())
    with Context(TINSMITH_CPU_FALLBACK=1):
        y.sum().backward()
    assert x.grad.tolist() == [4, 4]


def test_complex_views_and_writes():
    def edit(pairs, angles):
        z = torch.view_as_complex(pairs)
        z.mul_(torch.polar(angles.abs(), angles)).imag[0] = 2
        z.conj()[1:].add_(1j)
        return pairs, torch.fft.ifft(z.conj() * 0.5j).real, (z @ z).abs()

    agrees(edit, (3, 2), (3,))


def test_a_bad_matrix_raises_pytorchs_error():
    for function in (torch.linalg.inv, torch.linalg.cholesky, lambda a: torch.linalg.solve(a, a)):
        with pytest.raises(torch.linalg.LinAlgError):
            function(torch.ones(2, 2, device=DEVICE))


def test_seeding():
    def draw(seed):
        torch.manual_seed(seed)
        return plain(nn.functional.dropout(torch.randn(20000, device=DEVICE), 0.25)).numpy()

    values = draw(1)
    assert abs(values - draw(1)).max() < 1e-5 and abs(values - draw(2)).max() > 1
    assert abs((values == 0).mean() - 0.25) < 0.02 and abs(values[values != 0].std() * 0.75 - 1) < 0.03


def test_modules_keep_ties_and_can_be_copied_and_saved():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = weight = model[0].weight
    model.to(DEVICE)
    assert model[2].weight is model[0].weight is weight and weight.device.type == DEVICE

    twin, file = copy.deepcopy(model), io.BytesIO()
    torch.save(model.state_dict(), file)
    with torch.no_grad():
        weight.zero_()
    file.seek(0)
    model.load_state_dict(torch.load(file))
    assert weight.tolist() == twin[2].weight.tolist() != [[0] * 3] * 3


@device_only
def test_devices_do_not_mix():
    x = torch.ones(2, device="tiny")
    assert (x * torch.tensor(3)).to("cpu", non_blocking=True).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="tiny:1"):
        torch.ones(2, device="tiny:1")


@device_only
def test_autocast():
    x = torch.ones(2, 2, device="tiny")
    with torch.autocast("tiny", torch.bfloat16):
        assert ((x @ x).dtype, (x @ x).softmax(0).dtype, (x + x).dtype) == (
            torch.bfloat16,
            torch.float32,
            torch.float32,
        )


def test_a_failing_hook_does_not_end_the_process():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises((ZeroDivisionError, SystemError)):
        x.sum().backward()


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": True}, {"enable_gqa": True}])
def test_attention_and_its_gradients(options):
    def program(query, key, value, mask):
        leaves = [x.requires_grad_() for x in (query, key, value)]
        masked = {"attn_mask": mask > -1} if "attn_mask" in options else {}
        result = nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in leaves), **options | masked)
        return result.transpose(1, 2).view(2, 5, -1), torch.autograd.grad(result.square().sum(), leaves)

    heads = 2 if "enable_gqa" in options else 4
    agrees(program, (2, 5, 4, 8), (2, 6, heads, 8), (2, 6, heads, 8), (5, 6))


@device_only
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 4),
        lambda: nn.GRU(8, 4),
        lambda: nn.LSTM(8, 4, bias=False),
        lambda: nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.RNN(8, 4, 2, nonlinearity="relu"),
        lambda: nn.Sequential(nn.Unflatten(0, (1, 2)), nn.Upsample((7, 3), mode="bicubic"), nn.AdaptiveAvgPool2d(2)),
        lambda: nn.Upsample(scale_factor=1.7, mode="nearest-exact"),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
        lambda: nn.Sequential(nn.Upsample(scale_factor=1.5, mode="linear"), nn.LogSigmoid(), nn.GroupNorm(1, 5)),
        lambda: nn.Sequential(nn.ConvTranspose1d(5, 2, 3, 2), nn.AdaptiveMaxPool1d(4), nn.BatchNorm1d(2).eval()),
    ],
)
def test_modules_and_their_gradients(make):
    def run(module, x):
        y = module(x.requires_grad_())
        y = y[0] if isinstance(y, tuple) else y
        return [each.cpu() for each in (y, *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()]))]

    torch.manual_seed(0)
    module, x = make(), torch.randn(2, 5, 8)
    torch.testing.assert_close(run(copy.deepcopy(module).to("tiny"), ours(x)), run(module, x), rtol=1e-3, atol=1e-4)


@device_only
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_and_second_derivatives(kind):
    def run(module, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.requires_grad_(), [2, 4, 1], enforce_sorted=False)
        y, last = module(packed)
        loss = y.data.sin().sum() + last[-1].square().sum()
        first = torch.autograd.grad(loss, [x, *module.parameters()], retain_graph=True)
        second = torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), x)
        return [each.cpu() for each in (y.data, *first, *second)]

    torch.manual_seed(0)
    module, x = kind(8, 4, bidirectional=True), torch.randn(4, 3, 8)
    torch.testing.assert_close(run(copy.deepcopy(module).to("tiny"), ours(x)), run(module, x), rtol=1e-3, atol=1e-4)


@device_only
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_gradient(mode):
    def program(table):
        ids, offsets = (torch.tensor(each, device=table.device) for each in ([1, 2, 2, 0, 3], [0, 3, 3]))
        bags = nn.functional.embedding_bag(ids, table.requires_grad_(), offsets, mode=mode, padding_idx=0)
        return bags, torch.autograd.grad(bags.sin().sum(), table)

    agrees(program, (4, 3))


@pytest.mark.parametrize("shape", [(3, 5), (), (0,)])
def test_unique_and_bincount(shape):
    def program(x):
        whole = (x * 2).abs().long()
        found = [f(whole, return_inverse=True, return_counts=True) for f in (torch.unique, torch.unique_consecutive)]
        return found, whole.flatten().bincount(minlength=2), whole.flatten().bincount(x.flatten()).float()

    agrees(program, shape)


def test_nothing_has_no_maximum():
    x = torch.ones(0, 3, device=DEVICE)
    assert x.amax(1).shape == x.argmin(1).shape == (0,)
    for bad in (x.max, x.argmin, lambda: x.amin(0), lambda: x.max(0)):
        with pytest.raises((RuntimeError, IndexError)):
            bad()


@device_only
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_transformer_inference(options):
    model, inputs = models.encoder(**options)
    expected = models.encode(model, *inputs)
    got = models.encode(model.to("tiny"), *map(ours, inputs))
    torch.testing.assert_close(got, expected, check_device=False, rtol=1e-4, atol=1e-4)


def test_printing():
    assert "[1., 2.]" in str(torch.arange(1.0, 3, device=DEVICE))


def test_max_pool_backward():
    x = torch.arange(9.0, device=DEVICE).reshape(1, 1, 3, 3).requires_grad_()
    nn.functional.max_pool2d(x, 2, 1).sum().backward()
    assert x.grad.flatten().tolist() == [0, 0, 0, 0, 1, 1, 0, 1, 1]


@pytest.mark.parametrize("name", ["resnet", "gpt2"])
def test_training_gives_pytorchs_losses(name):
    with natively():
        expected = models.losses(*models.make(name))
        model, batch, make_optimizer = models.make(name)
    for tensor in [*model.parameters(), *model.buffers()]:
        moved = ours(tensor.detach())
        torch.utils.swap_tensors(tensor, nn.Parameter(moved) if tensor.requires_grad else moved)
    got = models.losses(model, list(map(ours, batch)), make_optimizer)
    assert got == pytest.approx(expected, rel=2e-3) and got[-1] < got[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n * 0x9E3779B97F4A7C15 ^ 0xBF58476D1CE4E5B9,
        lambda n: (n.int() << 28).sum(dtype=torch.int32),
        lambda n: n.cumsum(0, dtype=torch.int8) + (n * 20).cumprod(0, dtype=torch.int8),
    ],
)
def test_hashes_wrap_as_on_the_cpu(function):
    with natively():
        keys = torch.tensor([5, 6, 127])
        expected = function(keys)
    got = plain(function(ours(keys)))
    with natively():
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", bad_data.CASES)
def test_bad_data_raises(name):
    function, good, bad, message = bad_data.CASES[name]
    with natively():
        good, bad = torch.tensor(good), torch.tensor(bad)
        expected = function(good)
    with pytest.raises(RuntimeError, match=message):
        plain(function(ours(bad)))
    got = plain(function(ours(good)))
    with natively():
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("fill", "message"), [(lambda x: x.normal_(0, -1), "at least 0"), (lambda x: x.uniform_(2, 1), "lower bound")]
)
def test_a_distribution_with_bad_parameters_is_refused(fill, message):
    with natively():
        zeros = torch.zeros(3)
    with pytest.raises(RuntimeError, match=message):
        fill(ours(zeros))


def with_gradient(loss_of):
    def both(x, *others):
        loss = loss_of(x.requires_grad_(), *others)
        return loss.detach(), torch.autograd.grad(loss.sum(), x)[0]

    return both


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("loss", [nn.MSELoss, nn.HuberLoss, nn.SmoothL1Loss])
def test_distance_losses(loss, reduction):
    agrees(with_gradient(loss(reduction=reduction)), (3, 4), (3, 4))


@device_only
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_loss(zero_infinity):
    def loss(x):
        targets = torch.tensor([[1, 2, 2], [3, 1, 0], [1, 1, 1]], device=x.device)
        return nn.functional.ctc_loss(x, targets, [6, 4, 6 - 3 * zero_infinity], [3, 2, 3], zero_infinity=zero_infinity)

    agrees(with_gradient(loss), (6, 3, 4))
