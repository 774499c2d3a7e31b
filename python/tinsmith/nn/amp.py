"""Mixed precision: weights stay in float32, and products run in a narrower type."""

from __future__ import annotations

from .. import _core
from ..context import Context
from ..dtype import DType, dtypes
from ..tensor import Tensor
from .state import Stateful
from .utils import with_gradients

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..dtype import DTypeLike
    from .optim import Optimizer


def autocast(device_type: Any = None, dtype: DTypeLike | None = None, enabled: bool = True) -> Context:
    """`Context(AUTOCAST=dtype)`, on every device. The dtype may come first.

    As in PyTorch, it is float16 by default if the device "cuda" is named, and otherwise bfloat16.
    """
    if isinstance(device_type, DType) or isinstance(getattr(dtypes, str(device_type), None), DType):
        device_type, dtype = None, device_type
    default = dtypes.float16 if str(device_type).upper().startswith("CUDA") else dtypes.bfloat16
    return Context(AUTOCAST=(dtype or default) if enabled else None)


class GradScaler(Stateful):
    """Scales the loss up so that small gradients survive float16, and skips the steps in which they overflow.

    A step is `scaler.scale(loss).backward()`, `scaler.step(optimizer)` and `scaler.update()`. It reads no value, so it
    can be jitted. `device` is where the scale is kept.
    """

    def __init__(
        self,
        device: str | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not init_scale > 0:
            raise _core.BadValueError(f"GradScaler: init_scale must be positive, not {init_scale}")
        self.enabled, self.rule = enabled, (growth_factor, backoff_factor, growth_interval)
        device = device if enabled else None
        self.loss_scale = Tensor.full((), init_scale if enabled else 1, dtypes.float32, device).is_param_(False)
        self.streak = Tensor.full((), 0, dtypes.int32, device).is_param_(False)
        self.all_finite = Tensor.full((), True, dtypes.bool, device).is_param_(False)  # since the last update
        self.loss_scale.realize(self.streak, self.all_finite)
        self._unscaled: dict[int, Tensor] = {}  # by optimizer, until its step: whether its gradients are finite

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        return loss * self.loss_scale.detach().to(loss.device) if self.enabled else loss

    def get_scale(self) -> float:
        return self.loss_scale.item()

    def unscale_(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size ahead of `step`, as clipping needs."""
        if not self.enabled:
            return
        if id(optimizer) in self._unscaled:
            raise _core.StateError("unscale_: these gradients are unscaled already; call the scaler's step first")
        tensors, gradients = with_gradients(optimizer.params)
        *unscaled, finite = _core.unscale(gradients, self.loss_scale)
        for tensor, gradient in zip(tensors, unscaled):
            tensor.grad = gradient
        self._unscaled[id(optimizer)] = finite
        self.all_finite.assign(self.all_finite & finite.to(self.all_finite.device))

    def step(self, optimizer: Optimizer) -> None:
        """The optimizer's step, which changes neither the parameters nor its state unless all gradients are finite."""
        if not self.enabled:
            return optimizer.step()
        if id(optimizer) not in self._unscaled:
            self.unscale_(optimizer)
        finite = self._unscaled.pop(id(optimizer))
        _core.realize([*optimizer.schedule_step_if(finite), self.all_finite])

    def update(self) -> None:
        """Lowers the scale if a step was skipped, and raises it after `growth_interval` that were not."""
        if self.enabled:
            self._unscaled.clear()
            _core.update_loss_scale(self.loss_scale, self.streak, self.all_finite, *self.rule)
            self.loss_scale.realize(self.streak, self.all_finite.assign(True))

    def state_dict(self) -> dict[str, Tensor]:
        return {"loss_scale": self.loss_scale, "streak": self.streak}
