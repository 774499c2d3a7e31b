"""Tinsmith: lazy tensors, gradients and fused kernels, with tinygrad's API."""

from __future__ import annotations

import os as _os, sys as _sys  # noqa
_sys.setdlopenflags(_os.RTLD_LAZY)
from . import _core
_sys.setdlopenflags(_os.RTLD_NOW)
from . import nn
from .context import Context, getenv
from .device import Device, GlobalCounters
from .download import fetch
from .dtype import dtypes
from .engine.jit import TinyJit
from .tensor import Tensor
from .uop.ops import UOp, Variable

__all__ = [
    "Context",
    "Device",
    "GlobalCounters",
    "Tensor",
    "TinyJit",
    "UOp",
    "Variable",
    "dtypes",
    "fetch",
    "getenv",
    "nn",
]
__version__ = _core.version
