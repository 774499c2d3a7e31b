"""Writes a function of tensors or a PyTorch module as standalone C, or as a compiled model.

`python -m tinsmith.export` writes an ONNX model as C.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import _core
from .context import Context
from .engine.arguments import StandIns, result_form
from .engine.guards import Variant
from .engine.reach import Experience, Walk
from .nn.state import get_state_dict
from .tensor import Tensor


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What is in the lists, tuples and dicts of `value`. With no name on its path, a leaf has the name ""."""
    if isinstance(value, dict) or hasattr(value, "_fields"):
        for key, item in value.items() if isinstance(value, dict) else zip(value._fields, value):
            yield from named_leaves(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from named_leaves(item, name and f"{name}.{position}")
    else:
        yield name, value


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


class FlatFunction:
    """A function of nested arguments and results, as one from a list of tensors to another."""

    def __init__(self, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        self.function, self.examples = function, tuple(examples)
        self.input_names = [name for name, _ in self.leaves_of(examples)]
        self.output_names: list[str] = []
        self.runs = itertools.count()

    def leaves_of(self, examples: Sequence[Any]) -> list[tuple[str, Any]]:
        names = itertools.chain(parameter_names(self.function), itertools.repeat(""))
        leaves = [leaf for example, name in zip(examples, names) for leaf in named_leaves(example, name)]
        for _, leaf in leaves:
            if not isinstance(leaf, _core.Handle):
                raise TypeError(f"export: an example must be a tensor or a bound variable, not {type(leaf).__name__}")
        return leaves

    def inputs_of(self, examples: Sequence[Any]) -> list[Any]:
        return [leaf for _, leaf in self.leaves_of(examples)]

    def __call__(self, *given: Tensor) -> list[Tensor]:
        walk, stand_ins = Walk([self.function], {}, Experience()), StandIns(iter(given))
        call = functools.partial(self.function, *stand_ins.make(0, self.examples))
        is_first = not next(self.runs)  # it may set things up
        result, source = (call(), None) if is_first else walk.sources.watch(call)
        outputs: list[Tensor] = []
        result_form(result, outputs, (type(None),))
        self.output_names[:] = [name for name, leaf in named_leaves(result, "") if leaf is not None]
        if source:
            raise _core.StateError(
                f"export: the function reads {source}, which exported code cannot; pass the value in"
            )
        if not is_first and (carried := Variant(walk).carried_state(walk.values)):
            raise _core.StateError(
                f"export: the function carries state by rebinding {carried[0]}, or by changing it in Python; "
                "keep it in a Tensor, and update it with assign"
            )
        return outputs


def flatten(
    function: Any, examples: Sequence[Any], dynamic_shapes: Any, kwargs: Any
) -> tuple[Any, list[Any], dict[str, Tensor]]:
    """The function as the library calls it, its examples, and its weights by name."""
    torch = sys.modules.get("torch")
    if torch and isinstance(function, torch.nn.Module | torch.export.ExportedProgram):
        from .aten.exported import ExportedModule

        module = ExportedModule(function, tuple(examples), kwargs, dynamic_shapes)
        return module, module.examples, module.weights
    if dynamic_shapes is not None or kwargs is not None:
        raise TypeError(
            "export: dynamic_shapes and kwargs are for PyTorch's modules; give a function symbolic examples"
        )
    flat = FlatFunction(function, examples)
    owner = getattr(function, "__self__", function)
    return flat, flat.inputs_of(examples), {} if inspect.isfunction(owner) else get_state_dict(owner)


def export(
    function: Any,
    *examples: Any,
    folder: str | os.PathLike[str] = ".",
    name: str = "model",
    cpu: str | None = None,
    threads: int = 0,
    dynamic_shapes: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes `function` as NAME.c, NAME.h and NAME.weights. The tensors in what it returns are the outputs, in order.

    The examples give the shapes and dtypes; bound variables among them or in their shapes become parameters. The
    function runs two or three times. The tensors that it updates then get their earlier values back, and are saved so.
    The code picks its instruction set as it runs, unless `cpu` is "avx512", "avx2", "neon" or "portable".

    A PyTorch module takes PyTorch's tensors, and `dynamic_shapes` and `kwargs` as `torch.export.export` does.
    """
    flat, inputs, weights = flatten(function, examples, dynamic_shapes, kwargs)
    os.makedirs(folder, exist_ok=True)
    names = flat.input_names, flat.output_names
    _core.export(flat, inputs, folder, name, cpu, threads, *names, list(weights.values()), list(weights))


def compile_model(
    function: Any,
    *examples: Any,
    path: str | os.PathLike[str],
    cpu: str | None = None,
    threads: int = 0,
    variants: Sequence[Sequence[Any]] = (),
    metadata: Mapping[str, str] | None = None,
    dynamic_shapes: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Compiles what `export` takes into one file, for `CompiledModel` and for C's `tin_compiled_load`.

    Each of `variants` is further examples, of other sizes. A run takes the first that it fits, `examples` first.
    """
    flat, inputs, _ = flatten(function, examples, dynamic_shapes, kwargs)
    if variants and not isinstance(flat, FlatFunction):
        raise TypeError("compile_model: a PyTorch module takes dynamic_shapes, not variants")
    inputs = inputs + [x for variant in variants for x in flat.inputs_of(variant)]
    pairs = [text for pair in (metadata or {}).items() for text in pair]
    _core.compile(flat, inputs, 1 + len(variants), path, cpu, threads, flat.input_names, flat.output_names, pairs)


class CompiledModel:
    """A compiled file, which holds machine code and is to be trusted as a library is."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.model = model = _core.compiled_load(path)
        self.inputs = [_core.compiled_port_name(model, i, False) for i in range(_core.compiled_input_count(model))]
        self.outputs = [_core.compiled_port_name(model, i, True) for i in range(_core.compiled_output_count(model))]
        self.instruction_set = _core.compiled_chosen_set(model)

    def metadata(self, key: str) -> str | None:
        return _core.compiled_metadata(self.model, key)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Inputs are tensors, arrays, lists or numbers."""
        with Context(DEFAULT_FLOAT="float64"):  # Python's floats are rounded once, to the input's dtype
            tensors = [x if isinstance(x, Tensor) else Tensor(x, "CPU") for x in inputs.values()]
        return dict(zip(self.outputs, _core.compiled_call(self.model, list(inputs), tensors)))


def export_onnx(path: str, folder: str, name: str, cpu: str | None, threads: int, axis: list[str]) -> None:
    from .nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    os.makedirs(folder, exist_ok=True)
    _core.onnx_export(runner.model, folder, name, axis, cpu, threads)
    shapes = enumerate(port.shape or () for port in runner.graph_inputs.values())
    dynamic = {_core.onnx_axis_name(runner.model, i, j) for i, shape in shapes for j in range(len(shape))}
    for fixed in sorted(
        each for each in dynamic - {text.rpartition("=")[0] for text in axis} if each and "+" not in each
    ):
        print(f"The axis {fixed} is fixed at 1. For other sizes, pass --axis {fixed}=LEAST:MOST.")
    print(f"Inputs: {', '.join(runner.graph_inputs)}. Outputs: {', '.join(runner.graph_outputs)}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m tinsmith.export", description="Writes an ONNX model as standalone C.")
    parser.add_argument("path", metavar="MODEL.onnx")
    parser.add_argument("--folder", default=".", help="where the three files go")
    parser.add_argument("--name", default="model", help="of the files and the C function")
    parser.add_argument("--cpu", help="avx512, avx2, neon or portable; by default all, chosen at run time")
    parser.add_argument("--threads", type=int, default=0, help="by default as many as this machine has")
    parser.add_argument("--axis", action="append", default=[], metavar="NAME=SIZE|LEAST:MOST")
    options = vars(parser.parse_args())
    try:
        with Context(DEV="CPU"):
            export_onnx(**options)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        sys.exit(f"tinsmith.export: {error}")


if __name__ == "__main__":
    main()
