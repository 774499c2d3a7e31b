"""PyTorch's ATen ops on Tinsmith: one table, behind the device "tiny", the tensor subclass and torch.compile.

Importing this package registers nothing with PyTorch.
"""

from . import (
    attention,
    draws,
    indexing,
    linalg,
    lists,
    network,
    optimizers,
    pointwise,
    recurrent,
    reductions,
    sequences,
    shapes,
    signals,
    special,
    transformer,
)
from .table import TABLE

__all__ = [
    "TABLE",
    "attention",
    "draws",
    "indexing",
    "linalg",
    "lists",
    "network",
    "optimizers",
    "pointwise",
    "recurrent",
    "reductions",
    "sequences",
    "shapes",
    "signals",
    "special",
    "transformer",
]
