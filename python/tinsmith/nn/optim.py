"""Optimizers. They hold the state as tensors, under tinygrad's attribute names; the update rules are in C."""

from __future__ import annotations

from .. import _core
from ..context import TRAINING, getenv
from ..dtype import dtypes, least_upper_dtype, to_dtype
from ..tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from ..tensor import DeviceLike


class Optimizer:
    """The base of all optimizers. A subclass gives `_step`, and may change `_apply_update`.

    `lr` is a tensor, and a number that is assigned to it becomes one, so a JIT replays a step with any rate. `fused`
    has no effect: the updates of a step always share kernels.
    """

    _jit_inputs = ("lr",)  # a JIT expects these to be rebound
    device: DeviceLike = None

    def __init__(self, params: Iterable[Tensor], lr: float, device: DeviceLike = None, fused: object = False) -> None:
        distinct = list({id(tensor): tensor for tensor in params}.values())
        self.params = [tensor for tensor in distinct if tensor.is_param]
        self.buffers = [tensor for tensor in distinct if not tensor.is_param]
        if not self.params:
            raise _core.BadValueError("optimizer must have at least one param")
        for tensor in self.params:
            _core.mark_optimized(tensor)
            if tensor.requires_grad is None:
                _core.set_requires_grad(tensor, True)  # its gradient must outlast another optimizer's step
        _core.realize(distinct)  # only what is in memory has old values to keep if a step meets a fault
        self.device = device or self.params[0].device
        self.param_dtype = to_dtype(getenv("OPTIM_DTYPE", "float32"))
        self.fused = fused
        self.lr: Any = lr

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._as_rate(value) if name == "lr" else value)

    def _as_rate(self, rate: Any) -> Any:
        if isinstance(rate, Tensor) or callable(rate):  # a subclass may keep a schedule
            return rate
        if not rate >= 0:
            raise ValueError(f"Invalid learning rate: {rate}")
        return self._new_number(float(rate))

    def _new_number(self, value: float) -> Tensor:
        dtype = least_upper_dtype(dtypes.default_float, dtypes.float32)
        return Tensor([value], self.device, dtype).is_param_(False)

    def _new_optim_param(self) -> list[Tensor]:
        """Zeros like each parameter, which keep the precision of a float64 one."""
        wanted = (dtypes.float64 if tensor.dtype is dtypes.float64 else self.param_dtype for tensor in self.params)
        state = [tensor.zeros_like(dtype) for tensor, dtype in zip(self.params, wanted)]
        _core.realize(state)  # lazy zeros would give the first step kernels of its own
        return state

    def zero_grad(self) -> None:
        """Forgets the parameters' gradients."""
        for tensor in self.params:
            tensor.grad = None

    def step(self) -> None:
        """Updates the parameters by their gradients."""
        _core.realize(self.schedule_step())

    def schedule_step(self) -> list[Tensor]:
        """Records a step, and returns the tensors to realize to carry it out."""
        if not TRAINING:
            raise RuntimeError("TRAINING must be enabled to use the optimizer: step inside Context(TRAINING=1)")
        grads = [grad for tensor in self.params if (grad := tensor.grad) is not None]
        if len(grads) != len(self.params):
            missing = next(tensor for tensor in self.params if tensor.grad is None)
            raise _core.StateError(f"step: {missing} has no gradient; call backward, or set is_param_(False) on it")
        return self._update(grads) + self.params + self.buffers + grads

    def _update(self, grads: list[Tensor]) -> list[Tensor]:
        """Assigns the parameters and the state, and returns the state."""
        updates, state = self._step(self.params, grads)
        for tensor, update in zip(self.params, updates):
            tensor.assign(self._apply_update(tensor, update))
        return state

    def _step(self, params: list[Tensor], grads: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """What to subtract from each parameter, and the state that was assigned."""
        raise NotImplementedError

    def _apply_update(self, tensor: Tensor, update: Tensor) -> Tensor:
        return (tensor.detach() - update).cast(tensor.dtype)


class OptimizerGroup(Optimizer):
    """Several optimizers that step as one."""

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = optimizers
        self.params = [tensor for optimizer in optimizers for tensor in optimizer.params]
        self.buffers = [tensor for optimizer in optimizers for tensor in optimizer.buffers]

    def _as_rate(self, rate: Any) -> Any:
        for optimizer in self.optimizers:
            optimizer.lr = rate
        return rate

    def __getitem__(self, i: int) -> Optimizer:
        return self.optimizers[i]

    def schedule_step(self) -> list[Tensor]:
        return [tensor for optimizer in self.optimizers for tensor in optimizer.schedule_step()]


class LibraryOptimizer(Optimizer):
    """An optimizer whose rule, in the C library, assigns the parameters itself."""

    def _move(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        """Assigns `params` and the state, and returns the state."""
        raise NotImplementedError

    def _update(self, grads: list[Tensor]) -> list[Tensor]:
        extended = (
            type(self)._step is not LibraryOptimizer._step or type(self)._apply_update is not Optimizer._apply_update
        )
        return super()._update(grads) if extended else self._move(self.params, grads)

    def _step(self, params: list[Tensor], grads: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        wide = [tensor.detach().cast(least_upper_dtype(tensor.dtype, dtypes.float32)) for tensor in params]
        moved = [tensor.clone() for tensor in wide]
        state = self._move(moved, grads)
        return [before - after for before, after in zip(wide, moved)], state


class LARS(LibraryOptimizer):
    """Descent with momentum, scaled for each tensor by its norm over its gradient's. SGD and Muon are cases of it."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        ns_steps: int = 0,
        ns_coefficients: Sequence[float] | None = None,
        nesterov: bool = False,
        classic: bool = True,
        pre_wd: bool = True,
        tcoef: float = 0.001,
        device: DeviceLike = None,
        fused: object = False,
    ) -> None:
        if momentum < 0:
            raise ValueError(f"Invalid momentum value: {momentum}")
        super().__init__(params, lr, device, fused)
        self.momentum, self.wd, self.ns_steps, self.ns_coefficients = momentum, weight_decay, ns_steps, ns_coefficients
        self.nesterov, self.classic, self.pre_wd, self.tcoef = nesterov, classic, pre_wd, tcoef
        self.b = self._new_optim_param() if momentum else []

    def _move(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        rule = (self.momentum, self.wd, self.nesterov, self.classic, self.pre_wd, self.tcoef)
        _core.momentum_update(params, grads, self.b, self.lr, *rule, self.ns_steps, self.ns_coefficients or ())
        return self.b


class LAMB(LibraryOptimizer):
    """AdamW, scaled for each tensor by its norm over its update's unless `adam` is set."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        device: DeviceLike = None,
        fused: object = False,
    ) -> None:
        super().__init__(params, lr, device, fused)
        self.b1, self.b2, self.eps, self.wd, self.adam = b1, b2, eps, weight_decay, adam
        self.b1_t, self.b2_t = self._new_number(1.0), self._new_number(1.0)
        self.m, self.v = self._new_optim_param(), self._new_optim_param()

    def _move(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        rule = (self.b1, self.b2, self.eps, self.wd, not self.adam)
        _core.adam_update(params, grads, self.m, self.v, self.lr, self.b1_t, self.b2_t, *rule)
        return [self.b1_t, self.b2_t, *self.m, *self.v]


def SGD(
    params: Iterable[Tensor],
    lr: float = 0.001,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    classic: bool = False,
    device: DeviceLike = None,
    fused: object = False,
) -> LARS:
    """Gradient descent. `classic` applies the rate before the momentum, where PyTorch applies it after."""
    return LARS(params, lr, momentum, weight_decay, 0, None, nesterov, classic, True, 0.0, device, fused)


def Muon(
    params: Iterable[Tensor],
    lr: float = 0.001,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    ns_steps: int = 5,
    ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
    nesterov: bool = True,
    device: DeviceLike = None,
    fused: object = False,
) -> LARS:
    """Descent along the momentum, orthogonalised by Newton-Schulz steps."""
    return LARS(
        params, lr, momentum, weight_decay, ns_steps, ns_coefficients, nesterov, False, False, 0.0, device, fused
    )


def Adam(
    params: Iterable[Tensor],
    lr: float = 0.001,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    device: DeviceLike = None,
    fused: object = False,
) -> LAMB:
    """Adam."""
    return LAMB(params, lr, b1, b2, eps, 0.0, True, device, fused)


def AdamW(
    params: Iterable[Tensor],
    lr: float = 0.001,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    device: DeviceLike = None,
    fused: object = False,
) -> LAMB:
    """Adam with decoupled weight decay."""
    return LAMB(params, lr, b1, b2, eps, weight_decay, True, device, fused)
