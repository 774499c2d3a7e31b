"""Learning-rate schedules, under PyTorch's names. They count in tensors, so `step` works inside a JIT or outside."""

from __future__ import annotations

import itertools

from .. import _core
from ..dtype import dtypes
from ..tensor import Tensor
from .state import Stateful, get_state_dict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

    from .optim import Optimizer

_serials = itertools.count()


def _kept(value: Tensor) -> Tensor:
    return value.detach().clone().is_param_(False).realize()


def _number(value: float, dtype: Any, optimizer: Optimizer) -> Tensor:
    return _kept(Tensor.full((), value, dtype, optimizer.groups[0].lr.device))


def _for_each_group(value: Any, optimizer: Optimizer) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * len(optimizer.groups)
    if len(values) != len(optimizer.groups):
        raise _core.BadValueError(f"there are {len(values)} values for {len(optimizer.groups)} parameter groups")
    return values


class Scheduler(Stateful):
    """What sets the rates of an optimizer's groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        for group in optimizer.groups:
            group.lr = _kept(group.lr)  # it may be shared with another group

    def get_last_lr(self) -> list[float]:
        """The rate of each group."""
        return [group.lr.item() for group in self.optimizer.groups]

    def state_dict(self) -> dict[str, Tensor]:
        own = get_state_dict({name: value for name, value in vars(self).items() if name not in NOT_STATE})
        return own | get_state_dict([group.lr for group in self.optimizer.groups], "lr.")


NOT_STATE = ("optimizer", "schedulers", "lr_lambdas")


class LRScheduler(Scheduler):
    """A rate that is a formula of the step. A subclass gives `rate`, and calls this `__init__` last."""

    # Whether a change of the rate from outside, as by another scheduler, scales the rest of the schedule.
    follows_changes = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.serial = next(_serials)
        self.last_epoch = _number(0, dtypes.int32, optimizer)
        self.base_lrs = [_kept(group.lr) for group in optimizer.groups]
        self.last_lrs = [_kept(group.lr) for group in optimizer.groups]
        self._set_rates()

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        """The rate after `step` steps for the group of that number, whose own was `base`."""
        raise NotImplementedError

    def step(self) -> None:
        """Moves on to the next rate."""
        self.last_epoch.assign(self.last_epoch + 1)
        self._set_rates()

    def _set_rates(self) -> None:
        rates = [group.lr for group in self.optimizer.groups]
        for group, (lr, base, last) in enumerate(zip(rates, self.base_lrs, self.last_lrs, strict=True)):
            if self.follows_changes:
                base.assign((lr == last).where(base, (last == 0).where(lr, base * (lr / last))))
            lr.assign(last.assign(self.rate(self.last_epoch.to(base.device), base, group).cast(base.dtype)))
        _core.realize([self.last_epoch, *rates, *self.base_lrs, *self.last_lrs])


class LambdaLR(LRScheduler):
    """The base rate times `lr_lambda(step)`. The step is an int, or inside a JIT a Tensor."""

    follows_changes = False

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Any], Any] | Sequence[Callable[[Any], Any]]) -> None:
        self.lr_lambdas = _for_each_group(lr_lambda, optimizer)
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        if not _core.is_tracing():
            return base * Tensor([float(self.lr_lambdas[group](step.item()))], base.device, base.dtype).reshape(())
        try:
            return base * self.lr_lambdas[group](step)
        except (TypeError, _core.StateError) as error:
            message = "LambdaLR: inside a JIT the step is a Tensor; use tensor ops on it, or call step() outside"
            raise _core.StateError(message) from error


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        return _core.step_schedule(step, base, self.gamma, self.step_size)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` in every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = tuple(milestones), gamma
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        return _core.milestone_schedule(step, base, self.gamma, self.milestones)


class ConstantLR(LRScheduler):
    """The base rate times `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        return (step < self.total_iters).where(base * self.factor, base)


class LinearLR(LRScheduler):
    """The base rate times a factor that goes in a straight line: a warm-up, or a decay."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        return _core.linear_schedule(step, base * self.start_factor, base * self.end_factor, self.total_iters)


class CosineAnnealingLR(LRScheduler):
    """Falls to `eta_min` along a cosine in `T_max` steps. As in PyTorch, it then rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        from_peak = self.T_max - (step % (2 * self.T_max) - self.T_max).abs()
        return _core.cosine_schedule(from_peak, base, self.eta_min, self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Falls along a cosine in `T_0` steps, and starts over, each time for `T_mult` times as many."""

    follows_changes = False

    def __init__(self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0) -> None:
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        return _core.restart_schedule(step, base, self.eta_min, self.T_0, self.T_mult)


class OneCycleLR(LRScheduler):
    """Rises from `max_lr` / `div_factor` to `max_lr`, and falls to the first rate / `final_div_factor`.

    The momentum stays as it is, as with PyTorch's `cycle_momentum=False`.
    """

    follows_changes = False

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int = 0,
        steps_per_epoch: int = 0,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        *,
        cycle_momentum: bool = False,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        if cycle_momentum:
            raise NotImplementedError("OneCycleLR: the momentum cannot cycle; pass cycle_momentum=False")
        total = total_steps or epochs * steps_per_epoch
        if total < 1 or not 0 <= pct_start <= 1 or anneal_strategy not in ("cos", "linear"):
            raise _core.BadValueError(
                "OneCycleLR: give total_steps, or epochs and steps_per_epoch; a pct_start from 0 to 1; "
                "and an anneal_strategy of 'cos' or 'linear'"
            )
        self.rise, self.fall, self.anneal_strategy = pct_start * total - 1, (1 - pct_start) * total, anneal_strategy
        self.div_factor, self.final_div_factor = div_factor, final_div_factor
        for group, peak in zip(optimizer.groups, _for_each_group(max_lr, optimizer)):
            group.lr = peak
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        move = _core.cosine_schedule if self.anneal_strategy == "cos" else _core.linear_schedule
        first = base / self.div_factor
        rising = move(step, first, base, self.rise) if self.rise > 0 else base
        falling = move(step - self.rise, base, first / self.final_div_factor, self.fall) if self.fall > 0 else base
        return (step <= self.rise).where(rising, falling)


class SequentialLR(LRScheduler):
    """Each of `schedulers` in turn, from its own step 0, changing over at the `milestones`."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise _core.BadValueError(f"SequentialLR: {len(schedulers)} schedulers need one milestone fewer")
        if any(not isinstance(each, LRScheduler) or each.optimizer is not optimizer for each in schedulers):
            raise _core.BadValueError("SequentialLR: each scheduler must be a formula of the step, for this optimizer")
        self.schedulers, self.milestones = tuple(schedulers), tuple(milestones)
        oldest = min(schedulers, key=lambda each: each.serial)  # the others saw the rates that it had set
        for group, base in zip(optimizer.groups, oldest.base_lrs):
            group.lr = base
        super().__init__(optimizer)

    def rate(self, step: Tensor, base: Tensor, group: int) -> Tensor:
        rate = self.schedulers[0].rate(step, base, group)
        for scheduler, start in zip(self.schedulers[1:], self.milestones):
            rate = (step < start).where(rate, scheduler.rate((step - start).maximum(0), base, group))
        return rate


class ReduceLROnPlateau(Scheduler):
    """Multiplies the rate by `factor` when a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs") or not 0 <= factor < 1:
            raise _core.BadValueError(
                "ReduceLROnPlateau: mode is 'min' or 'max', threshold_mode 'rel' or 'abs', and factor below 1"
            )
        super().__init__(optimizer)
        self.sign = 1 if mode == "min" else -1
        self.factor, self.patience, self.cooldown = factor, patience, cooldown
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = _for_each_group(min_lr, optimizer)
        self.best = _number(self.sign * float("inf"), dtypes.float32, optimizer)
        self.num_bad_epochs, self.cooldown_counter = (_number(0, dtypes.int32, optimizer) for _ in range(2))

    def step(self, metrics: float | Tensor) -> None:
        """Takes the latest value of the metric."""
        metric = metrics.detach() if isinstance(metrics, Tensor) else Tensor([float(metrics)], dtype=dtypes.float32)
        metric = metric.float().reshape(()).to(self.best.device)
        margin = self.sign * self.threshold
        goal = self.best * (1 - margin) if self.threshold_mode == "rel" else self.best - margin
        improved = metric * self.sign < goal * self.sign
        bad = (improved | (self.cooldown_counter > 0)).where(0, self.num_bad_epochs + 1)
        stalled = bad > self.patience
        rates = [group.lr for group in self.optimizer.groups]
        for lr, least in zip(rates, self.min_lrs):
            lr.assign((stalled.to(lr.device) & (lr > least)).where((lr * self.factor).maximum(least), lr))
        self.best.assign(improved.where(metric, self.best))
        self.num_bad_epochs.assign(stalled.where(0, bad))
        self.cooldown_counter.assign(stalled.where(self.cooldown, (self.cooldown_counter - 1).maximum(0)))
        _core.realize([self.best, self.num_bad_epochs, self.cooldown_counter, *rates])
