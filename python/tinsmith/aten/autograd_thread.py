"""PyTorch runs a device's backward pass on a thread of its own. That work gets its caller's settings."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..context import Context, exported, this_thread


def with_callers_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which in a backward pass runs in the Context that `backward` was called in."""

    @functools.wraps(function)
    def in_context(*args: Any, **kwargs: Any) -> Any:
        if torch._C._is_key_in_tls("context"):  # the caller's contextvars, which PyTorch carries to its threads
            caller, values = torch._C._get_obj_in_tls("context").get(exported, (None, None))
            if values and caller != threading.get_ident():
                with Context(**values | this_thread.values):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)

    return in_context
