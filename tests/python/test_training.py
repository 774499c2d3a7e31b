"""Schedules, clipping, parameter groups, checkpoints, mixed precision, losses and batches, against PyTorch."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tinsmith import Context, GlobalCounters, GradScaler, Tensor, TinyJit, _core, autocast, dtypes, nn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def close(ours, theirs, rtol=2e-5, atol=2e-6):
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=rtol, atol=atol)


@pytest.fixture(autouse=True)
def training():
    with Context(TRAINING=1):
        yield


SCHEDULES = {
    "step": lambda s, o: [s.StepLR(o, 3, 0.5)],
    "milestones": lambda s, o: [s.MultiStepLR(o, [2, 5, 5], 0.3)],
    "constant": lambda s, o: [s.ConstantLR(o, 0.25, 4)],
    "linear": lambda s, o: [s.LinearLR(o, 0.1, 0.9, 6)],
    "cosine": lambda s, o: [s.CosineAnnealingLR(o, 8, 1e-3)],
    "restarts": lambda s, o: [s.CosineAnnealingWarmRestarts(o, 3)],
    "growing restarts": lambda s, o: [s.CosineAnnealingWarmRestarts(o, 2, 2, 1e-3)],
    "one cycle": lambda s, o: [s.OneCycleLR(o, [0.5, 0.2], 15, cycle_momentum=False)],
    "lambda": lambda s, o: [s.LambdaLR(o, lambda step: 1 / (1 + step))],
    "two at once": lambda s, o: [s.ExponentialLR(o, 0.9), s.LinearLR(o, 0.1, 1, 4)],
    "warm-up": lambda s, o: [s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 4), s.CosineAnnealingLR(o, 10)], [4])],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(name, inside):
    ours, theirs = [Tensor([1.0]), Tensor([2.0])], [torch.tensor([x], requires_grad=True) for x in (1.0, 2.0)]
    optimizer = nn.optim.SGD([{"params": ours[:1]}, {"params": ours[1:], "lr": 0.02}], 0.1)
    peer = torch.optim.SGD([{"params": theirs[:1]}, {"params": theirs[1:], "lr": 0.02}], 0.1)
    schedulers = SCHEDULES[name](nn.optim.lr_scheduler, optimizer)
    peers = SCHEDULES[name](torch.optim.lr_scheduler, peer)

    @TinyJit
    def step():
        optimizer.zero_grad()
        (ours[0] * ours[1]).sum().backward()
        optimizer.step()
        for scheduler in schedulers if inside else ():
            scheduler.step()

    for _ in range(14):
        assert schedulers[-1].get_last_lr() == pytest.approx(peers[-1].get_last_lr(), rel=1e-5, abs=1e-9)
        step()
        peer.zero_grad()
        (theirs[0] * theirs[1]).backward()
        for each in [peer, *peers, *([] if inside else schedulers)]:
            each.step()
    assert step.replays == 12
    close(Tensor.cat(ours), torch.cat(theirs))


def test_a_lambda_with_branches_runs_outside_the_jit():
    scheduler = nn.lr_scheduler.LambdaLR(nn.optim.SGD([Tensor([1.0])], 1.0), lambda step: min(1, step / 4))
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25]
    with pytest.raises(RuntimeError, match="outside"):
        TinyJit(scheduler.step)()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau(mode):
    options = {"mode": mode, "factor": 0.5, "patience": 1, "cooldown": 1, "min_lr": 0.2}
    ours = nn.lr_scheduler.ReduceLROnPlateau(nn.optim.SGD([Tensor([1.0])], 1.0), **options)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([torch.ones(1)], 1.0), **options)
    step = TinyJit(ours.step)
    for metric in [3.0, 2, 2, 2, 2, 2, 1, 4, 4, 4, 4, 4, 4, 4]:
        step(Tensor([float(metric)]))
        theirs.step(metric)
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())
    assert step.replays == 12


@pytest.mark.parametrize(
    "clip",
    [
        lambda utils, p: utils.clip_grad_norm_(p, 0.5),
        lambda utils, p: utils.clip_grad_norm_(p, 1e3),
        lambda utils, p: utils.clip_grad_norm_(p, 0.5, 1),
        lambda utils, p: utils.clip_grad_norm_(p, 0.5, math.inf),
        lambda utils, p: utils.clip_grad_value_(p, 0.3),
    ],
)
def test_clipping_with_groups(clip):
    def groups(w, b):
        return [{"params": [w], "weight_decay": 0.1}, {"params": b, "lr": 0.03, "betas": (0.5, 0.9)}]

    def train(x, w, b, optimizer, utils):
        optimizer.zero_grad()
        (x @ w + b).square().sum().backward()
        norm = clip(utils, [w, b])
        optimizer.step()
        return norm

    ours = [Tensor(normal(3, 2)), Tensor(normal(2))]
    theirs = [torch.tensor(x.numpy(), requires_grad=True) for x in ours]
    optimizer, peer = nn.optim.Adam(groups(*ours), 0.1), torch.optim.Adam(groups(*theirs), 0.1)
    step = TinyJit(lambda x: train(x, *ours, optimizer, nn.utils))
    for i in range(6):
        norm = step(Tensor(normal(4, 3, seed=i)))
        wanted = train(torch.tensor(normal(4, 3, seed=i)), *theirs, peer, torch.nn.utils)
        if wanted is not None:
            close(norm, wanted)
        for group in optimizer.param_groups + peer.param_groups:
            group["lr"] *= 0.9
    assert step.replays == 4
    for pair in zip(ours, theirs):
        close(*pair)


def test_a_parameter_is_in_one_group():
    w = Tensor([1.0])
    with pytest.raises(ValueError, match="two"):
        nn.optim.SGD([{"params": [w]}, {"params": [w]}])


class Run:
    def __init__(self):
        Tensor.manual_seed(0)
        self.model = nn.Linear(3, 2)
        self.optimizer = nn.optim.AdamW([{"params": [self.model.weight]}, {"params": [self.model.bias]}], 0.1)
        self.scheduler = nn.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.scaler = GradScaler(init_scale=4, growth_interval=2)
        self.step = TinyJit(self.train)

    def train(self, x):
        self.optimizer.zero_grad()
        with autocast(dtypes.half):
            loss = self.model(x).mse_loss(x[:, :2])
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.optimizer.params, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        return loss


def test_training_resumes_from_files(tmp_path):
    whole, resumed, parts = Run(), Run(), ("optimizer", "scheduler", "scaler")
    for i in range(3):
        whole.step(Tensor(normal(4, 3, seed=i)))
        resumed.step(Tensor(normal(4, 3, seed=9)) * i)
    resumed.step(Tensor(normal(4, 3)))
    nn.state.load_state_dict(resumed.model, nn.state.get_state_dict(whole.model))
    for part in parts:
        nn.state.safe_save(getattr(whole, part).state_dict(), tmp_path / part)
        getattr(resumed, part).load_state_dict(nn.state.safe_load(tmp_path / part))
    for i in range(4):
        assert whole.step(Tensor(normal(4, 3, seed=i))).item() == resumed.step(Tensor(normal(4, 3, seed=i))).item()
    assert (whole.step.replays, resumed.step.replays) == (5, 6)
    assert whole.scaler.get_scale() == resumed.scaler.get_scale() == 32
    assert copy.deepcopy(whole.optimizer).state_dict().keys() == whole.optimizer.state_dict().keys()


def test_an_optimizers_state_dict_is_its_part_of_get_state_dict():
    optimizer = nn.optim.Adam([Tensor([1.0])])
    assert set(optimizer.state_dict()) == set(nn.state.get_state_dict(optimizer)) - {"params.0"}
    assert set(optimizer.state_dict()) == {"lr", "b1_t", "b2_t", "m.0", "v.0"}


def test_load_state_dict_names_every_problem():
    model = {"a": nn.Linear(2, 3), "b": nn.Linear(2, 3)}
    with pytest.raises(KeyError) as caught:
        nn.state.load_state_dict(model, {"a.weight": Tensor.ones(2), "b.weight": Tensor.ones(5), "c": Tensor.ones(1)})
    assert isinstance(caught.value, ValueError)
    assert all(part in str(caught.value) for part in ("a.bias, b.bias", "`a.weight`", "`b.weight`", "(5,)", ": c."))


def subclass_of_sgd(optim, parameters):
    if optim is torch.optim:
        return optim.SGD(parameters, 0.1, momentum=0.9)
    return type("Mine", (optim.LARS,), {})(parameters, 0.1, weight_decay=0, classic=False, tcoef=0)


@pytest.mark.parametrize(
    "make", [lambda o, p: o.Adam(p, 0.1), lambda o, p: o.SGD(p, 0.1, momentum=0.9), subclass_of_sgd]
)
def test_the_scaler_skips_steps_that_overflow(make):
    def train(x, w, optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale((x * w).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    w, theirs = Tensor([1.0, 2.0]), torch.tensor([1.0, 2.0], requires_grad=True)
    ours = w, make(nn.optim, [w]), GradScaler(growth_interval=2)
    peer = theirs, make(torch.optim, [theirs]), torch.amp.GradScaler("cpu", growth_interval=2)
    step = TinyJit(lambda x: train(x, *ours))
    for value in (math.inf, 1.0, 0.5, 1e18, 2.0, math.nan, 1.0, 1.0):
        step(Tensor([value, 1.0]))
        train(torch.tensor([value, 1.0]), *peer)
        close(w, theirs)
        assert ours[2].get_scale() == peer[2].get_scale()
    assert step.replays == 6


@pytest.mark.parametrize("dtype", [dtypes.half, dtypes.bfloat16])
def test_autocast(dtype):
    x, layer, image = Tensor(normal(4, 4)), nn.Linear(4, 4), Tensor(normal(1, 1, 4, 4))

    def precise():
        algebra = [*x.svd(), x.newton_schulz(2, (1.5, -0.5)), x.solve(x.T), x.rfft().abs()]
        return [*algebra, x.inv().sum().gradient(x)[0]]

    exact = precise()
    with autocast(dtype=dtype):
        y = layer(x)
        narrow = [y, x @ x, Tensor.einsum("ij,jk", x, x), nn.Conv2d(1, 1, 3)(image), nn.ConvTranspose2d(1, 1, 3)(image)]
        narrow += [image.scaled_dot_product_attention(image, image), y.gelu()]
        wide = [y.softmax(), y.sum(), y.layernorm(), y.mse_loss(y), y.cross_entropy(Tensor([0] * 4)), x + 1]
        assert (x.double() @ x.double()).dtype is dtypes.double and (x.int() @ x.int()).dtype is dtypes.int
        same = precise()
        with autocast(enabled=False):
            wide.append(x @ x)
    assert {each.dtype for each in narrow} == {dtype} and {each.dtype for each in [*wide, x @ x]} == {dtypes.float}
    assert [each.tolist() for each in exact] == [each.tolist() for each in same]
    gradient = y.float().sum().gradient(layer.weight)[0]
    assert gradient.dtype is dtypes.float
    np.testing.assert_allclose(gradient.numpy(), np.tile(x.numpy().sum(0), (4, 1)), atol=0.03)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mse_loss", {}),
        ("l1_loss", {}),
        ("huber_loss", {"delta": 0.7}),
        ("smooth_l1_loss", {"beta": 0.7}),
        ("smooth_l1_loss", {"beta": 0.0}),
        ("kl_div", {}),
        ("kl_div", {"log_target": True}),
    ],
)
def test_losses(name, options, reduction):
    arrays = normal(3, 4), np.abs(normal(3, 4, seed=1))
    ours, theirs = [Tensor(x) for x in arrays], [torch.tensor(x, requires_grad=True) for x in arrays]
    loss = getattr(Tensor, name)(*ours, reduction=reduction, **options)
    wanted = getattr(F, name)(*theirs, reduction=reduction, **options)
    close(loss, wanted)
    for pair in zip(loss.sum().gradient(*ours), torch.autograd.grad(wanted.sum(), theirs)):
        close(*pair)


def test_kl_div_of_a_target_with_zeros():
    x = Tensor([[-math.inf, -0.5], [-1.0, -2.0]])
    loss = x.kl_div(Tensor([[0.0, 1.0], [1.0, 0.0]]), "batchmean")
    assert loss.item() == 0.75 and loss.gradient(x)[0].tolist() == [[0, -0.5], [-0.5, 0]]


@pytest.mark.parametrize(("reduction", "flat", "blank"), [("mean", False, 0), ("sum", True, 0), ("none", False, 4)])
def test_ctc_loss(reduction, flat, blank):
    rows, frames = [[1, 1, 2, 3], [], [3, 2], [2, 2, 2]], [35, 5, 2, 4]  # the last has no alignment
    targets = [label for row in rows for label in row] if flat else [row + [-1] * (4 - len(row)) for row in rows]
    arguments = frames, [len(row) for row in rows], blank, reduction, True
    x, theirs = Tensor(normal(35, 4, 5)), torch.tensor(normal(35, 4, 5), requires_grad=True)
    loss = x.log_softmax().ctc_loss(targets, *arguments)
    wanted = F.ctc_loss(theirs.log_softmax(-1), torch.tensor(targets), *arguments)
    GlobalCounters.reset()
    close(loss.sum().gradient(x)[0], torch.autograd.grad(wanted.sum(), theirs)[0], atol=2e-5)
    assert GlobalCounters.kernel_count < 6 * 35
    close(loss, wanted)


def test_the_frames_of_ctc_loss_share_their_kernels():
    x, before = Tensor(normal(128, 1, 3)), _core.counters()["compiles"]
    with Context(DEV="CPU", INTERPRET=0):
        x.to("CPU").ctc_loss([[1, 2]], [128], [2]).realize()
    assert _core.counters()["compiles"] - before < 48


def test_ctc_loss_at_its_edges():
    x = Tensor.full((2, 3), -math.log(3))
    assert x.ctc_loss([1, 1], 2, 2).item() == x.ctc_loss([1, 2, 1], 2, 3).item() == math.inf
    assert x.ctc_loss([1], 2, 1).item() == pytest.approx(math.log(3))
    for arguments in (([1], 3, 1), ([1], 2, 2), ([3], 2, 1), ([1], [2, 2], 1)):
        with pytest.raises((ValueError, IndexError)):
            x.ctc_loss(*arguments).item()
    with pytest.raises(ValueError, match="add up"):
        Tensor.zeros(4, 2, 3).ctc_loss([1, 2, 1], [4, 4], [2, 2]).item()


def test_batches():
    def epoch(batches):
        return [step(x, y).tolist() for x, y in batches]

    x, y = Tensor.arange(20).reshape(10, 1, 2).float().clone(), np.arange(10, dtype="i4")
    step = TinyJit(lambda x, y: (x[:, 0, 0] == 2 * y).where(y, -1))
    batches = nn.datasets.Batches(x, y, batch_size=4)
    Tensor.manual_seed(1)
    first, second = epoch(batches), epoch(batches)
    assert len(batches) == 3 and [len(batch) for batch in first] == [4, 4, 2] and first != second
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(10))
    Tensor.manual_seed(1)
    assert epoch(batches) == first and step.replays == 5
    in_order = nn.datasets.Batches(y, batch_size=4, shuffle=False, drop_last=True)
    assert [batch.tolist() for batch in in_order] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match="rows"):
        nn.datasets.Batches(x, y[1:], batch_size=2)
