"""Gradient clipping, between `backward` and an optimizer's `step`."""

from __future__ import annotations

from .. import _core
from ..tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any


def with_gradients(parameters: Tensor | Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Those that have a gradient, once each, and their gradients."""
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    found = {id(x): (x, grad) for x in listed if x.is_param and (grad := x.grad) is not None}.values()
    return [x for x, _ in found], [grad for _, grad in found]


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor, norm_type: Any = 2.0) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    if not isinstance(max_norm, Tensor) and not max_norm >= 0:
        raise _core.BadValueError(f"clip_grad_norm_: max_norm must be at least 0, not {max_norm}")
    tensors, gradients = with_gradients(parameters)
    *clipped, norm = _core.clip_norm(gradients, max_norm, float(norm_type))
    for tensor, gradient in zip(tensors, clipped):
        tensor.grad = gradient
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor) -> None:
    """Keeps each element of the gradients between -`clip_value` and `clip_value`."""
    if not isinstance(clip_value, Tensor) and not clip_value >= 0:
        raise _core.BadValueError(f"clip_grad_value_: clip_value must be at least 0, not {clip_value}")
    for tensor, gradient in zip(*with_gradients(parameters)):
        tensor.grad = gradient.clamp(-clip_value, clip_value).cast(gradient.dtype)
