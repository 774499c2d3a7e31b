"""Read-only handles on the graph."""

from .ops import UOp, Variable

__all__ = ["UOp", "Variable"]
