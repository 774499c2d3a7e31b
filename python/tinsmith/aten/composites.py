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


def composites() -> dict[Any, Function]:
    attention = aten.scaled_dot_product_attention.default
    spelled_out = functools.partial(attention._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    resamplers = [getattr(aten, name).default for name in RESAMPLERS]
    return {
        attention: functools.partial(attention_or, spelled_out),
        # nn.TransformerEncoder asks this before it packs a padded batch in a nested tensor, which the device lacks.
        aten._nested_tensor_from_mask_left_aligned.default: lambda x, mask: False,
        **{op: decompositions()[op] for op in resamplers if op in decompositions()},
    }
