"""UOp, a read-only handle on a node of the graph. Symbolic integers are UOps."""

from __future__ import annotations

from .. import _core


class UOp(_core.Handle):
    """A value in the graph, with the ops of a Tensor."""

    @staticmethod
    def variable(name: str, min_val: int, max_val: int) -> UOp:
        """A symbolic integer with inclusive bounds."""
        return _core.variable(name, min_val, max_val)

    def bind(self, val: int) -> UOp:
        """This variable with a value."""
        return _core.bind(self, val)

    @property
    def vmin(self) -> int:
        return _core.dim_lo(self)

    @property
    def vmax(self) -> int:
        return _core.dim_hi(self)


Variable = UOp.variable
