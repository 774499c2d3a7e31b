"""The pending computation as one call."""

from __future__ import annotations

from . import _core
from .uop.ops import UOp


def transform_to_call(sink: UOp) -> UOp:
    """One call for all that `sink` has left to compute, with its buffers and variables as arguments. Runs nothing."""
    return _core.node_as_call(sink)
