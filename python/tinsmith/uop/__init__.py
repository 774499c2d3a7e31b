"""Read-only handles on the graph."""

from .ops import Ops, UOp, Variable

__all__ = ["Ops", "UOp", "Variable"]
