"""Keeps tracing from guarding on sizes that make no difference to this backend. A guard that fails costs a new trace,
which takes seconds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import _meta_registrations
from torch._dynamo.symbolic_convert import tls


def is_tracing_for_tinsmith() -> bool:
    compiler = getattr(getattr(getattr(tls, "current_tx", None), "output", None), "compiler_fn", None)
    while inner := getattr(compiler, "_torchdynamo_orig_backend", None) or getattr(compiler, "compiler_fn", None):
        compiler = inner
    return getattr(compiler, "__module__", None) == __package__


def first_values(sizes: Any) -> list[Any]:
    """Those that they have in the call that is being traced, or None where that depends on data."""
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def without_thresholds(select: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch picks a library for each convolution by its sizes, and traces that choice to learn the result's memory
    format. Here the choice at the first sizes holds for all. The device "meta" has no libraries, but checks shapes."""

    @functools.wraps(select)
    def select_once(input: Any, weight: Any, *args: Any, **options: Any) -> Any:
        layouts = [(x, first_values(x.shape), first_values(x.stride())) for x in (input, weight)]
        is_symbolic = any(isinstance(size, torch.SymInt) for size in (*input.shape, *weight.shape))
        if args or not is_symbolic or any(None in a + b for _, a, b in layouts) or not is_tracing_for_tinsmith():
            return select(input, weight, *args, **options)
        select(*(x.new_empty(x.shape, device="meta") for x in (input, weight)), **options)
        options |= dict.fromkeys(options.keys() & {"bias", "bias_sizes"})
        return select(*(x.new_empty_strided(shape, strides) for x, shape, strides in layouts), **options)

    return select_once


def avoid_needless_guards() -> None:
    torch._C._select_conv_backend = without_thresholds(torch._C._select_conv_backend)
    # Some releases round a pool's size down in a way that asks whether the stride divides it.
    _meta_registrations.div_rtn = operator.floordiv
