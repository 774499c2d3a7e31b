"""Optimizers. They hold the state as tensors, under tinygrad's attribute names; the update rules are in C."""

from __future__ import annotations

from .. import _core, habits
from ..context import TRAINING, getenv
from ..dtype import dtypes, least_upper_dtype, to_dtype
from ..tensor import Tensor
from . import lr_scheduler as lr_scheduler
from .state import Stateful, get_state_dict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from ..tensor import DeviceLike


class ParamGroup:
    """An optimizer's settings, as the items of one of PyTorch's `param_groups`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def _attributes(self, key: str) -> tuple[str, ...]:
        names = {"weight_decay": ("wd",), "betas": ("b1", "b2")}.get(key, (key,))
        if not hasattr(self.optimizer, names[0]):
            raise KeyError(key)
        return names

    def __getitem__(self, key: str) -> Any:
        values = tuple(getattr(self.optimizer, name) for name in self._attributes(key))
        if key == "lr" and not _core.is_tracing():
            return float(values[0])
        return values if key == "betas" else values[0]

    def __setitem__(self, key: str, value: Any) -> None:
        for name, each in zip(self._attributes(key), value if key == "betas" else [value], strict=True):
            setattr(self.optimizer, name, each)

    def __contains__(self, key: str) -> bool:
        return hasattr(self.optimizer, {"weight_decay": "wd", "betas": "b1"}.get(key, key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class Optimizer(Stateful):
    """The base of all optimizers. A subclass gives `_step`, and may change `_apply_update`.

    `lr` is a tensor, and a number that is assigned to it becomes one, so a JIT replays a step with any rate. `fused`
    has no effect: the updates of a step always share kernels.

    `params` may be a list of parameter groups: dicts of "params", any arguments that differ, and perhaps a "name". The
    result is then an OptimizerGroup.
    """

    _jit_inputs = ("lr",)  # a JIT expects these to be rebound
    device: DeviceLike = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        groups = args[0] if args else kwargs.get("params")
        if not (isinstance(groups, list | tuple) and groups and isinstance(groups[0], dict)):
            return super().__new__(cls)
        from inspect import signature  # which is slow to import

        shared = signature(cls.__init__).bind(None, *args, **kwargs)
        optimizers = []
        for group in groups:
            own = {key: value for key, value in group.items() if key != "name"}
            if "betas" in own:
                own["b1"], own["b2"] = own.pop("betas")
            own["params"] = [own["params"]] if isinstance(own["params"], Tensor) else list(own["params"])
            if any(tensor.is_param for tensor in own["params"]):
                optimizers.append(cls(**{**dict(list(shared.arguments.items())[1:]), **own}))
                optimizers[-1].name = group.get("name")
        trained = [id(tensor) for optimizer in optimizers for tensor in optimizer.params]
        if not trained or len(set(trained)) < len(trained):
            raise _core.BadValueError("the groups must have at least one parameter, and none may be in two of them")
        return OptimizerGroup(*optimizers)

    def __init__(self, params: Iterable[Tensor], lr: float, device: DeviceLike = None, fused: object = False) -> None:
        distinct = list({id(tensor): tensor for tensor in params}.values())
        if not all(isinstance(tensor, Tensor) for tensor in distinct):
            raise _core.BadTypeError("an optimizer takes tensors, such as nn.state.get_parameters(model)")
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

    @property
    def groups(self) -> list[Optimizer]:
        """The optimizers in this one that have a rate and settings of their own."""
        return [self]

    @property
    def param_groups(self) -> list[ParamGroup]:
        return [ParamGroup(group) for group in self.groups]

    def state_dict(self) -> dict[str, Tensor]:
        """The rate and the state, under the names that `get_state_dict` gives them. Settings are not among them."""
        of_model = {id(tensor) for tensor in self.params + self.buffers}
        return {name: tensor for name, tensor in get_state_dict(self).items() if id(tensor) not in of_model}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the parameters' gradients, or makes them zeros."""
        for tensor in self.params:
            tensor.grad = None if set_to_none or not _core.has_grad(tensor) else tensor.zeros_like()

    def step(self) -> None:
        """Updates the parameters by their gradients."""
        _core.realize(self.schedule_step())

    def schedule_step(self) -> list[Tensor]:
        """Records a step, and returns the tensors to realize to carry it out."""
        grads = self._gradients()
        return self._update(grads) + self.params + self.buffers + grads

    def schedule_step_if(self, condition: Tensor) -> list[Tensor]:
        """`schedule_step` for a step that changes no tensor unless `condition`, a bool of rank 0, holds."""
        earlier = {name: tensor.detach().clone() for name, tensor in self._trained().items()}
        self.step()
        changed = self._trained()
        _core.assign_if(~condition, list(changed.values()), [earlier.get(name, 0) for name in changed])
        return list(changed.values())

    def _trained(self) -> dict[Any, Tensor]:
        """All that a step may change."""
        state = {name: tensor for name, tensor in self.state_dict().items() if name.rpartition(".")[2] != "lr"}
        return dict([*enumerate(self.params), *state.items()])

    def _gradients(self) -> list[Tensor]:
        if not TRAINING:
            raise RuntimeError("TRAINING must be enabled to use the optimizer: step inside Context(TRAINING=1)")
        grads = [grad for tensor in self.params if (grad := tensor.grad) is not None]
        if len(grads) != len(self.params):
            missing = next(tensor for tensor in self.params if tensor.grad is None)
            raise _core.StateError(
                f"step: a parameter of shape {missing.shape} has no gradient; call backward, or is_param_(False) on it"
            )
        return grads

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

    @property
    def groups(self) -> list[Optimizer]:
        return [group for optimizer in self.optimizers for group in optimizer.groups]

    def state_dict(self) -> dict[str, Tensor]:
        return get_state_dict([optimizer.state_dict() for optimizer in self.optimizers], "optimizers.")

    def __getitem__(self, i: int) -> Optimizer:
        return self.optimizers[i]

    def schedule_step(self) -> list[Tensor]:
        return [tensor for optimizer in self.optimizers for tensor in optimizer.schedule_step()]

    def schedule_step_if(self, condition: Tensor) -> list[Tensor]:
        if type(self) is not OptimizerGroup:
            return super().schedule_step_if(condition)
        return [tensor for optimizer in self.optimizers for tensor in optimizer.schedule_step_if(condition)]


habits.advise(OptimizerGroup, {"lr": "each group has its own, as in optimizer[0].lr"})


def _cloned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cloned(item) for item in value]
    return value.detach().clone() if isinstance(value, Tensor) else value


class LibraryOptimizer(Optimizer):
    """An optimizer whose rule, in the C library, assigns the parameters itself."""

    def _move(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        """Assigns `params` and the state, and returns the state."""
        raise NotImplementedError

    def schedule_step_if(self, condition: Tensor) -> list[Tensor]:
        """The step is tried on lazy clones, so that each tensor is still written once."""
        if type(self) not in (LARS, LAMB):  # a subclass may keep more than tensors
            return super().schedule_step_if(condition)
        grads, trial = self._gradients(), object.__new__(type(self))
        vars(trial).update({name: _cloned(value) for name, value in vars(self).items()})
        trial._move(trial.params, grads)
        changed, tried = self._trained(), trial._trained()
        _core.assign_if(condition, list(changed.values()), [tried[name] for name in changed])
        return [*changed.values(), *self.buffers, *grads]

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
    """AdamW, scaled for each tensor by its norm over its update's unless `adam` is set.

    With `coupled_decay`, the weight decay is added to the gradient, as in PyTorch's Adam.
    """

    coupled_decay = False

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
        *,
        coupled_decay: bool = False,
    ) -> None:
        if isinstance(b1, tuple | list):
            raise _core.BadTypeError("the two decays are separate arguments; write b1=, b2= or betas=")
        super().__init__(params, lr, device, fused)
        self.coupled_decay = coupled_decay
        self.b1, self.b2, self.eps, self.wd, self.adam = b1, b2, eps, weight_decay, adam
        self.b1_t, self.b2_t = self._new_number(1.0), self._new_number(1.0)
        self.m, self.v = self._new_optim_param(), self._new_optim_param()

    def _move(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        if self.coupled_decay and self.wd:
            grads = [grad + self.wd * tensor.detach() for tensor, grad in zip(params, grads)]
        rule = (self.b1, self.b2, self.eps, 0.0 if self.coupled_decay else self.wd, not self.adam)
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
    *,
    betas: tuple[float, float] | None = None,
    weight_decay: float = 0.0,
) -> LAMB:
    """Adam. `betas` is (b1, b2). The weight decay is added to the gradient."""
    b1, b2 = betas or (b1, b2)
    return LAMB(params, lr, b1, b2, eps, weight_decay, True, device, fused, coupled_decay=True)


def AdamW(
    params: Iterable[Tensor],
    lr: float = 0.001,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    device: DeviceLike = None,
    fused: object = False,
    *,
    betas: tuple[float, float] | None = None,
) -> LAMB:
    """Adam with decoupled weight decay. `betas` is (b1, b2)."""
    b1, b2 = betas or (b1, b2)
    return LAMB(params, lr, b1, b2, eps, weight_decay, True, device, fused)
