"""Writes a function of tensors as standalone C."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from . import _core
from .tensor import Tensor


def export(
    function: Callable[..., Any],
    *examples: Any,
    folder: str | os.PathLike[str] = ".",
    name: str = "model",
    cpu: str | None = None,
    threads: int = 0,
) -> None:
    """Writes `function`, which returns a tensor or a sequence of them, as NAME.c, NAME.h and NAME.weights.

    The examples give the shapes and dtypes; bound variables among them or in their shapes become parameters. The
    function runs two or three times, and the tensors that it reaches by closure are saved as they are after that.
    `cpu` is "avx512", "avx2", "neon" or "portable"; it and `threads` default to this machine's.
    """

    def run(*arguments: Tensor) -> list[Tensor]:
        results = function(*arguments)
        return [results] if isinstance(results, Tensor) else list(results)

    os.makedirs(folder, exist_ok=True)
    _core.export(run, examples, folder, name, cpu, threads)
