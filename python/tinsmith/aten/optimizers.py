"""The steps of optimizers with `fused=True`, on the library's two update rules, and the ops behind GradScaler."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .. import _core
from ..tensor import Tensor
from .table import Function, op, to_type, widened, working_type


def fused(step: Function, n_results: int) -> Function:
    """The op on lists for `step(weight, gradient, *state, lr, ...)`, which writes to the weight and its state.

    A list that the settings do not need is empty, and its entries are None. An op returns its first `n_results` lists.
    """

    def steps(
        *lists: Sequence[Tensor],
        lr: Any,
        maximize: bool,
        grad_scale: Any = None,
        found_inf: Any = None,
        **settings: Any,
    ) -> Any:
        results: list[list[Tensor]] = [[] for _ in lists]
        for i, weight in enumerate(lists[0]):
            old = [each[i] if each else None for each in lists]
            new: list[Any] = [None if x is None else widened(x).clone(weight.device) for x in old]
            if grad_scale is not None:
                new[1] = new[1] / grad_scale.reshape(())
            rate = to_type(lr, working_type(weight.dtype)).reshape(())
            step(new[0], -new[1] if maximize else new[1], *new[2:], lr=rate, **settings)
            for result, before, after in zip(results, old, new):
                if before is not None:
                    after = after if found_inf is None else found_inf.reshape(()).where(before, after)
                    result.append(to_type(after, before.dtype))
        return tuple(results[:n_results])

    return steps


def decayed(gradient: Tensor, weight: Tensor, weight_decay: float) -> Tensor:
    return gradient + weight_decay * weight if weight_decay else gradient


def sgd(
    weight: Tensor,
    gradient: Tensor,
    velocity: Tensor | None,
    lr: Tensor,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> None:
    gradient = decayed(gradient, weight, weight_decay)
    if velocity is not None and is_first_step:
        velocity.assign(velocity.const_like(0))
    elif velocity is not None:
        gradient = gradient * (1 - dampening)
    velocities = [] if velocity is None else [velocity]
    _core.momentum_update([weight], [gradient], velocities, lr, momentum, 0, nesterov, False, False, 0, 0, ())


def adam_rule(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    lr: Tensor,
    powers: Sequence[Tensor],
    *settings: float,
) -> None:
    """`powers` are those of the two decays before this step."""
    first, second = (power.clone(weight.device) for power in powers)
    beta1, beta2, eps, weight_decay = settings
    _core.adam_update([weight], [gradient], [mean], [square], lr, first, second, beta1, beta2, eps, weight_decay, False)


def adam(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    peak: Any,
    count: Tensor,
    lr: Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    decoupled: bool,
) -> None:
    if not decoupled:
        gradient, weight_decay = decayed(gradient, weight, weight_decay), 0
    count = count.cast(weight.dtype)
    powers = beta1 ** (count - 1), beta2 ** (count - 1)
    adam_rule(
        weight.clone() if amsgrad else weight, gradient, mean, square, lr, powers, beta1, beta2, eps, weight_decay
    )
    if amsgrad:
        # With decays of 1, the rule steps by the averages as they are.
        peak.assign(peak.maximum(square))
        adam_rule(
            weight, gradient, mean.clone(), peak.clone(), lr, (beta1**count, beta2**count), 1, 1, eps, weight_decay
        )


def adagrad(
    weight: Tensor,
    gradient: Tensor,
    total: Tensor,
    count: Tensor,
    lr: Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
) -> None:
    """Adam's step for averages that are the gradient and the total of its squares, with no correction."""
    gradient, zero = decayed(gradient, weight, weight_decay), count.const_like(0)
    total.assign(total + gradient.square())
    adam_rule(
        weight, gradient, gradient.clone(), total.clone(), lr / (1 + (count - 1) * lr_decay), (zero, zero), 1, 1, eps, 0
    )


op("_fused_sgd", "_fused_sgd.tensor_lr")(fused(sgd, 3))
op("_fused_adam", "_fused_adam.tensor_lr")(fused(functools.partial(adam, decoupled=False), 5))
op("_fused_adamw", "_fused_adamw.tensor_lr")(fused(functools.partial(adam, decoupled=True), 5))
op("_fused_adagrad")(fused(adagrad, 4))
op("_fused_adagrad.tensor_lr")(fused(adagrad, 3))


@op("_amp_foreach_non_finite_check_and_unscale")
def unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> tuple[list[Tensor], Tensor]:
    for gradient in gradients:
        found_inf = gradient.isfinite().all().where(found_inf, 1)
    return [to_type(widened(x) * inverse_scale.reshape(()), x.dtype) for x in gradients], found_inf


@op("_amp_update_scale")
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> tuple[Tensor, Tensor]:
    """`streak` counts the steps since the scale last changed."""
    overflowed, is_due = found_inf.reshape(()) != 0, streak + 1 == interval
    grown = (is_due.reshape(()) & (scale * growth).isfinite()).where(scale * growth, scale)
    return overflowed.where(scale * backoff, grown), (overflowed | is_due).where(0, streak + 1)
