"""The pending computation as one call."""

from __future__ import annotations

from . import _core
from .uop.ops import UOp, as_node


def transform_to_call(sink: UOp) -> UOp:
    """One call for all that `sink` has left to compute, with its buffers and variables as arguments. Runs nothing."""
    return as_node(_core.node_as_call(sink))
