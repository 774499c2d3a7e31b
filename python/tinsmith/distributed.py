"""Training across processes, on MPI. Start a program with `mpirun -n 2 python train.py`, and call `init` first."""

from __future__ import annotations

from . import _core
from ._core import (
    all_gather,
    all_reduce,
    broadcast,
    copy_from_first_rank,
    own_share,
    ranks,
    reduce_scatter,
    seed_each_rank,
    split_across_ranks,
    world_size,
)
from ._core import distributed_init as init
from ._core import world_rank as rank
from .nn.state import get_parameters, get_state_dict

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable

    from .nn.optim import Optimizer
    from .tensor import Tensor

__all__ = [
    "all_gather",
    "all_reduce",
    "average_gradients",
    "broadcast",
    "copy_from_first_rank",
    "init",
    "load_checkpoint",
    "own_share",
    "rank",
    "ranks",
    "reduce_scatter",
    "save_checkpoint",
    "seed_each_rank",
    "split_across_ranks",
    "split_state",
    "world_size",
]


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replaces the gradient of each parameter that has one by its mean over the ranks.

    The gradients go in buckets while the backward pass goes on, so list `parameters` in the order of their use.
    """
    pairs = [(tensor, gradient) for tensor in parameters if (gradient := tensor.grad) is not None]
    for (tensor, _), mean in zip(pairs, _core.all_reduce_many([gradient for _, gradient in pairs], "mean")):
        tensor.grad = mean


def split_state(optimizer: Optimizer) -> None:
    """Has each rank keep and update only its share of the optimizer's state, such as Adam's moments."""
    weights = {id(tensor) for tensor in (*optimizer.params, *optimizer.buffers)}
    split_across_ranks([tensor for tensor in get_parameters(optimizer) if id(tensor) not in weights])


def _distinct_tensors(state: object) -> tuple[list[str], list[Tensor]]:
    """A tensor that is reached twice, as through a model and its optimizer, has the first of its names."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in get_state_dict(state).items():
        first.setdefault(id(tensor), (name, tensor))
    return [name for name, _ in first.values()], [tensor for _, tensor in first.values()]


def save_checkpoint(state: object, path: str | os.PathLike[str]) -> None:
    """Writes every tensor reached from `state` to a safetensors file, atomically. All ranks call it; rank 0 writes."""
    _core.checkpoint_save(path, *_distinct_tensors(state))


def load_checkpoint(state: object, path: str | os.PathLike[str]) -> None:
    """Assigns to the tensors of `state` what any number of ranks saved. All ranks call it; rank 0 reads."""
    _core.checkpoint_load(path, *_distinct_tensors(state))
