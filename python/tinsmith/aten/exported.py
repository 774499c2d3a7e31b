"""A PyTorch module as a function of Tinsmith's tensors, by way of `torch.export`."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_unflatten

from ..context import Context
from ..dtype import dtypes
from ..tensor import Tensor
from ..uop import Variable
from .compiler.control import is_body
from .compiler.formulas import formulas
from .compiler.part import TABLE_SETTINGS
from .compiler.sizes import evaluate_all
from .compiler.traced import is_tensor, value_of
from .compiler.translate import Refusal, Translation, is_draw
from .draws import Draws
from .sequences import layer_composites
from .table import TABLE, has_kernel


def decompose(program: ExportedProgram) -> ExportedProgram:
    """The program in functional ops, and in those of the table as far as formulas allow."""
    usual = torch.export.default_decompositions().materialize()
    composites = {op: usual[op] for op in usual if has_kernel(op, "CompositeImplicitAutograd") and op not in TABLE}
    return program.run_decompositions(composites | formulas() | layer_composites())


def own_copy(tensor: torch.Tensor) -> Tensor:
    return Tensor.from_dlpack(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()).clone("CPU").realize()


def name_of(path: Any) -> str:
    """Of a result, from the keys on the way to it. Positions alone make no name."""
    keys = [getattr(entry, "key", getattr(entry, "name", getattr(entry, "idx", ""))) for entry in path]
    return ".".join(map(str, keys)) if any(isinstance(key, str) for key in keys) else ""


def declared_name(sizes: Any, symbol: sympy.Symbol) -> str | None:
    """That of its `Dim`. One that only appears in a multiple, as in `32 * rows`, has a source of its own."""
    names = sizes.source_name_to_debug_name
    sources = sizes.var_to_sources.get(symbol, ())
    return next(filter(None, (x.name if isinstance(x, ConstantSource) else names.get(x.name) for x in sources)), None)


def is_guarded(sizes: Any, symbol: sympy.Symbol) -> bool:
    """Whether the trace took a branch on a size, other than on its being 0 or 1."""
    guards = [guard.expr for guard in sizes.guards if symbol in guard.expr.free_symbols]
    return any(not (isinstance(guard, sympy.Ne) and guard.rhs in (0, 1)) for guard in guards)


class LenientTranslation(Translation):
    def check_shape(self, node: Node) -> None:
        """A size may be another expression than PyTorch's, since an export requires those that meet to be equal."""


class ExportedModule:
    """Is called with the tensors among a module's arguments, and gives those among its results."""

    def __init__(self, module: Any, args: tuple[Any, ...], kwargs: Any, dynamic_shapes: Any) -> None:
        if not isinstance(module, ExportedProgram):
            with torch.no_grad():
                module = torch.export.export(module, args, kwargs and dict(kwargs), dynamic_shapes=dynamic_shapes)
        given = tree_leaves((args, kwargs or {}) if args or kwargs else module.example_inputs)
        self.variables: dict[sympy.Symbol, Any] = {}
        self.weights: dict[str, Tensor] = {}
        self.examples: list[Tensor] = []
        self.input_names: list[str] = []
        inputs = [
            node
            for node in module.graph.find_nodes(op="placeholder")
            if node.name in module.graph_signature.user_inputs
        ]
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        for node, tensor in zip(filter(is_tensor, inputs), tensors, strict=True):
            self.add_variables(module, node, tensor)
        for node, tensor in zip(filter(is_tensor, inputs), tensors, strict=True):
            self.input_names.append(node.name)
            self.examples.append(own_copy(tensor).shrink_to(evaluate_all(value_of(node).shape, self.variables)))

        with torch.no_grad():
            self.program = decompose(module)
        self.stored = self.copy_weights()
        results = self.results_of(OutputKind.USER_OUTPUT)
        paths = tree_flatten_with_path(tree_unflatten(list(range(len(results))), self.program.call_spec.out_spec))[0]
        self.outputs = [node for _, node in results if isinstance(node, Node) and is_tensor(node)]
        self.output_names = [name_of(path) for path, i in paths if results[i][1] in self.outputs]

    def add_variables(self, program: ExportedProgram, node: Node, example: torch.Tensor) -> None:
        for axis, size in enumerate(value_of(node).shape):
            for symbol in size.node.expr.free_symbols - self.variables.keys() if isinstance(size, torch.SymInt) else ():
                sizes = size.node.shape_env
                declared = declared_name(sizes, symbol)
                name = declared or f"{node.name}.{axis}"
                if not declared and is_guarded(sizes, symbol):  # which PyTorch checks only for an axis with a name
                    raise ValueError(f"export: the module branches on the axis {name}; give it as Dim(name, max=N)")
                bounds = program.range_constraints[size.node.expr]  # that of a multiple's root starts at 2
                if not isinstance(bounds.upper, sympy.Integer):
                    raise ValueError(f"export: the axis {name} has no upper bound; give it as Dim(..., max=N)")
                least, most, value = (
                    int(sympy.ceiling(sympy.solve(size.node.expr - each, symbol)[0]))
                    for each in (max(int(bounds.lower), 1), bounds.upper, example.shape[axis])
                )
                self.variables[symbol] = Variable(name, least, most).bind(value)

    def copy_weights(self) -> dict[str, Tensor]:
        """By placeholder. Tied weights stay one tensor."""
        state, copies, stored = {**self.program.state_dict, **self.program.constants}, {}, {}
        for spec in self.program.graph_signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                continue
            tensor = state.get(spec.target or "")
            if not isinstance(tensor, torch.Tensor):
                raise NotImplementedError(
                    f"export: the module uses {spec.target or spec.kind.name}, which is no tensor"
                )
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if key not in copies:
                copies[key] = self.weights[str(spec.target)] = own_copy(tensor)
            stored[spec.arg.name] = copies[key]
        return stored

    def results_of(self, *kinds: OutputKind) -> list[tuple[Any, Any]]:
        """The outputs of the graph that are of these kinds, each with the name of what it updates."""
        pairs = zip(self.program.graph_signature.output_specs, self.program.graph.output_node().args[0])
        return [(spec.target, node) for spec, node in pairs if spec.kind in kinds]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        graph, translation, given = self.program.graph, LenientTranslation("CPU", self.variables), iter(inputs)
        targets = {}
        for node, spec in zip(graph.find_nodes(op="placeholder"), self.program.graph_signature.input_specs):
            if isinstance(value_of(node), torch.SymInt):
                raise NotImplementedError(f"export: the argument {node.name} is a dynamic integer; pass it as a tensor")
            value = (
                self.stored[node.name]
                if node.name in self.stored
                else next(given)
                if is_tensor(node)
                else value_of(node)
            )
            translation.values[node] = targets[spec.target or node.name] = value
        nodes = [node for node in graph.nodes if node.op in ("call_function", "get_attr") and not is_body(node)]
        with Context(DEV="CPU", **TABLE_SETTINGS):
            if any(map(is_draw, nodes)):
                translation.draws = Draws(Tensor.randint((), high=2**62, dtype=dtypes.int64).bitcast(dtypes.uint64))
            try:
                translation.add(nodes)
                outputs = [translation.typed(node).clone("CPU") for node in self.outputs]
                translation.attach_assertions(outputs, len(outputs))
            except Refusal as refusal:
                raise NotImplementedError(f"export: {refusal}: {refusal.__cause__!r}") from refusal.__cause__
            updates = self.results_of(
                OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION
            )
            for target, values in [(target, translation.typed(node).clone("CPU")) for target, node in updates]:
                targets[target].assign(values)
        return outputs
