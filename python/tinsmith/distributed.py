"""Training across processes, on MPI. Start a program with `mpirun -n 2 python train.py`, and call `init` first."""

from __future__ import annotations

from . import _core
from ._core import all_gather, all_reduce, broadcast, copy_from_first_rank, reduce_scatter, world_size
from ._core import distributed_init as init
from ._core import world_rank as rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from .tensor import Tensor

__all__ = [
    "all_gather",
    "all_reduce",
    "average_gradients",
    "broadcast",
    "copy_from_first_rank",
    "init",
    "rank",
    "reduce_scatter",
    "world_size",
]


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replaces the gradient of each parameter that has one by its mean over the ranks, in a single exchange."""
    pairs = [(tensor, gradient) for tensor in parameters if (gradient := tensor.grad) is not None]
    for (tensor, _), mean in zip(pairs, _core.all_reduce_many([gradient for _, gradient in pairs], "mean")):
        tensor.grad = mean
