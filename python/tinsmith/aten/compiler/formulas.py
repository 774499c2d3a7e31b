"""PyTorch's decompositions of the ops that the table lacks, which tracing puts in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..table import TABLE, decompositions, has_kernel
from .traced import aten, is_plain
from .translate import QUESTIONS, STRIDED


def are_plain(values: Any) -> bool:
    return all(is_plain(value) for value in tree_leaves(values) if isinstance(value, torch.Tensor))


class Trial(TorchDispatchMode):
    """Finds out whether code keeps to ops that Tinsmith can compile, and writes to no tensor."""

    succeeds = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_kernel(op, "CompositeImplicitAutograd"):  # such as reshape, which tracing takes apart too
            with self:
                return op.decompose(*args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        is_known = (
            op in TABLE or op in formulas() or op in STRIDED or op in QUESTIONS or op is torch.ops.prim.device.default
        )
        self.succeeds &= is_known and not op._schema.is_mutable and are_plain(result)
        return result


def where_it_helps(formula: Callable[..., Any]) -> Callable[..., Any]:
    """An op that would not come apart into covered ones had better run in PyTorch whole."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        if not are_plain((args, kwargs)):
            return NotImplemented
        with disable_proxy_modes_tracing(), Trial() as trial:
            formula(*args, **kwargs)
        return formula(*args, **kwargs) if trial.succeeds else NotImplemented

    return decompose


def where_plain(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: formula(*args, **kwargs) if are_plain((args, kwargs)) else NotImplemented


def roll(x: torch.Tensor, shifts: list[int], dims: Any = ()) -> Any:
    """The CPU's roll keeps channels last, and a traced one does not."""
    memory_format = torch._prims_common.suggest_memory_format(x)
    if not dims or not x.is_cpu or memory_format is torch.contiguous_format:
        return NotImplemented
    return x.contiguous().roll(shifts, dims).contiguous(memory_format=memory_format)


@functools.cache
def formulas() -> dict[Any, Callable[..., Any]]:
    """All but those for the ops that tracing handles itself. The core set and composites are known to be functional."""
    core = torch._decomp._core_aten_decompositions_post_autograd()
    return {aten.roll.default: roll} | {
        op: (where_plain if op in core or has_kernel(op, "CompositeImplicitAutograd") else where_it_helps)(formula)
        for op, formula in decompositions().items()
        if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable and not (op.is_view or op in STRIDED)
    }
