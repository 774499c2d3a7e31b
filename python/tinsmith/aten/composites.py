"""Ops that the device spells out in other PyTorch ops before autograd sees them, so they need no backward op."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .attention import attention_or
from .sequences import layer_composites
from .table import Function

aten = torch.ops.aten


def composites() -> dict[Any, Function]:
    attention = aten.scaled_dot_product_attention.default
    spelled_out = functools.partial(attention._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    return layer_composites() | {
        attention: functools.partial(attention_or, spelled_out),
        # nn.TransformerEncoder asks this before it packs a padded batch in a nested tensor, which the device lacks.
        aten._nested_tensor_from_mask_left_aligned.default: lambda x, mask: False,
    }
