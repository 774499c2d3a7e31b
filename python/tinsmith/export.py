"""Writes a function of tensors, or with `python -m tinsmith.export` an ONNX model, as standalone C."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

from . import _core
from .context import Context
from .engine.arguments import StandIns, map_leaves, result_form
from .engine.guards import Variant
from .engine.reach import Experience, Walk
from .tensor import Tensor
from .uop import Variable


def export(
    function: Callable[..., Any],
    *examples: Any,
    folder: str | os.PathLike[str] = ".",
    name: str = "model",
    cpu: str | None = None,
    threads: int = 0,
) -> None:
    """Writes `function` as NAME.c, NAME.h and NAME.weights. The tensors in what it returns are the outputs, in order.

    The examples give the shapes and dtypes; bound variables among them or in their shapes become parameters. The
    function runs two or three times, and the tensors that it reaches by closure are saved as they are after that.
    `cpu` is "avx512", "avx2", "neon" or "portable"; it and `threads` default to this machine's.
    """

    inputs: list[Any] = []

    def add_input(example: Any) -> None:
        if not isinstance(example, _core.Handle):
            raise TypeError(f"export: an example must be a tensor or a bound variable, not {type(example).__name__}")
        inputs.append(example)

    runs = itertools.count()

    def run(*given: Tensor) -> list[Tensor]:
        walk, stand_ins = Walk([function], {}, Experience()), StandIns(iter(given))
        outputs: list[Tensor] = []
        result_form(function(*stand_ins.make(0, examples)), outputs, (type(None),))
        rebound = Variant(walk).rebound_state(walk.values)
        if next(runs) and rebound:
            raise _core.StateError(
                f"export: the function carries state by rebinding {rebound[0]}; update it with assign"
            )
        return outputs

    map_leaves(examples, add_input)
    os.makedirs(folder, exist_ok=True)
    _core.export(run, inputs, folder, name, cpu, threads)


def axis_size(text: str) -> tuple[str, Any]:
    name, _, sizes = text.rpartition("=")
    least, _, most = sizes.partition(":")
    if not name or int(least) < 1:
        raise ValueError(text)
    return name, Variable(name, int(least), int(most)).bind(int(most)) if most else int(least)


def export_onnx(path: str, axes: dict[str, Any], **options: Any) -> None:
    """`axes` gives each dynamic axis a size, which may be a bound variable."""
    from .nn.onnx import OnnxRunner

    runner, examples, dynamic = OnnxRunner(path), [], set()
    unnamed = (None, "?", "None", "-1")  # what converters write for an axis that need not equal any other
    for name, dtype, declared in runner.graph_inputs.values():
        sizes = [f"{name}.{i}" if size in unnamed else size for i, size in enumerate(declared or ())]
        dynamic |= {size for size in sizes if isinstance(size, str)}
        shape = [axes.get(size, 1) if isinstance(size, str) else size for size in sizes]
        examples.append(Tensor.zeros(shape, dtype=dtype))
    if unknown := axes.keys() - dynamic:
        raise ValueError(f"the model has no dynamic axis {min(unknown)}; it has {sorted(dynamic)}")
    for name in sorted(dynamic - axes.keys()):
        print(f"The axis {name} is fixed at 1. For other sizes, pass --axis {name}=LEAST:MOST.")

    export(lambda *inputs: runner(dict(zip(runner.graph_inputs, inputs))), *examples, **options)
    print(f"Inputs: {', '.join(runner.graph_inputs)}. Outputs: {', '.join(runner.graph_outputs)}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m tinsmith.export", description="Writes an ONNX model as standalone C.")
    parser.add_argument("path", metavar="MODEL.onnx")
    parser.add_argument("--folder", default=".", help="where the three files go")
    parser.add_argument("--name", default="model", help="of the files and the C function")
    parser.add_argument("--cpu", help="avx512, avx2, neon or portable; by default this machine's")
    parser.add_argument("--threads", type=int, default=0, help="by default as many as this machine has")
    parser.add_argument("--axis", type=axis_size, action="append", default=[], metavar="NAME=SIZE|LEAST:MOST")
    options = vars(parser.parse_args())
    try:
        with Context(DEV="CPU"):
            export_onnx(options.pop("path"), dict(options.pop("axis")), **options)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        sys.exit(f"tinsmith.export: {error}")


if __name__ == "__main__":
    main()
