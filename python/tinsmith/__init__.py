"""Tinsmith: lazy tensors, gradients and fused kernels, with tinygrad's API."""

from __future__ import annotations

from . import _core, nn, reexports
from .context import Context, getenv
from .control import cond, scan, while_loop
from .custom import CustomKernel
from .device import Device, GlobalCounters
from .download import fetch
from .dtype import dtypes
from .engine.jit import TinyJit
from .function import Function, function
from .nn.amp import GradScaler, autocast
from .tensor import Tensor
from .transforms import grad, jvp, value_and_grad, vmap
from .uop.ops import UOp, Variable

__all__ = [
    "Context",
    "CustomKernel",
    "Device",
    "Function",
    "GlobalCounters",
    "GradScaler",
    "Tensor",
    "TinyJit",
    "UOp",
    "Variable",
    "autocast",
    "cond",
    "dtypes",
    "fetch",
    "function",
    "getenv",
    "grad",
    "jvp",
    "nn",
    "scan",
    "value_and_grad",
    "vmap",
    "while_loop",
]
__version__ = _core.version
reexports.install()
