"""Ops that the device spells out in other PyTorch ops before autograd sees them, so they need no backward op."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .attention import attention_or
from .table import Function, decompositions

aten = torch.ops.aten

RESAMPLERS = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
RESAMPLERS += ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]


def plus(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x if bias is None else x + bias


def lstm_cell(from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    """The last result is the workspace of a backward op."""
    gates = plus(from_input, input_bias) + plus(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    reset, update, candidate = zip(plus(from_input, input_bias).chunk(3, 1), plus(from_hidden, hidden_bias).chunk(3, 1))
    new = (candidate[0] + (reset[0] + reset[1]).sigmoid() * candidate[1]).tanh()
    return new.lerp(hidden, (update[0] + update[1]).sigmoid()), hidden.new_empty(0)


def composites() -> dict[Any, Function]:
    attention = aten.scaled_dot_product_attention.default
    spelled_out = functools.partial(attention._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    resamplers = [getattr(aten, name).default for name in RESAMPLERS]
    return {
        attention: functools.partial(attention_or, spelled_out),
        aten._thnn_fused_lstm_cell.default: lstm_cell,
        aten._thnn_fused_gru_cell.default: gru_cell,
        # nn.TransformerEncoder asks this before it packs a padded batch in a nested tensor, which the device lacks.
        aten._nested_tensor_from_mask_left_aligned.default: lambda x, mask: False,
        **{op: decompositions()[op] for op in resamplers if op in decompositions()},
    }
