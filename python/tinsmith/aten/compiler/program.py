"""A graph as a list of steps: parts that Tinsmith compiles, and between them the ops that PyTorch runs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..autograd_thread import with_callers_settings
from ..fallback import fallback_counts
from .control import is_body
from .coverage import devices_of
from .part import Part
from .sizes import sources_of_sizes
from .traced import is_view, value_of
from .translate import Refusal, is_arithmetic

# The higher-order ops that call their graphs on ordinary tensors.
CONTROL_FLOW = ("cond", "while_loop", "while_loop_stack_output", "scan", "map_impl", "invoke_subgraph")


def computes(node: Node) -> bool:
    is_free = node.op == "get_attr" or node.target is operator.getitem or is_arithmetic(node)
    return not is_free and (not is_view(node) or node.target is torch.ops.aten.copy_.default)


def operands_of(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if not is_body(each)]


class PartStep:
    def __init__(self, device: torch.device, nodes: list[Node], guarded: Collection[Node]) -> None:
        inside = set(nodes)
        self.nodes = nodes
        operands = {operand for node in nodes for operand in operands_of(node)} - inside
        self.inputs = sorted(operands | sources_of_sizes(operands))
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self.part = Part(device, nodes, self.inputs, self.outputs, guarded)

    def __call__(self, values: dict[Node, Any]) -> None:
        values.update(zip(self.outputs, self.part(list(map(values.__getitem__, self.inputs)))))


class PyTorchStep:
    def __init__(self, node: Node) -> None:
        self.node, self.inputs = node, operands_of(node)
        # An op with writes or other effects arrives inside a higher-order op.
        wrapped = (each for each in node.args if isinstance(each, torch._ops.OperatorBase))
        self.name = str(next(wrapped, node.target)) if computes(node) else None

    def __call__(self, values: dict[Node, Any]) -> None:
        node = self.node
        if self.name:
            fallback_counts[self.name] += 1
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: value_of(x) if is_body(x) else values[x])
        values[node] = value_of(node) if node.op == "get_attr" else node.target(*args, **kwargs)


class Program:
    """One graph, as a function of a list of PyTorch's tensors and numbers."""

    def __init__(self, module: GraphModule, draws: bool, is_guarded: bool) -> None:
        self.module = module
        self.inputs = list(module.graph.find_nodes(op="placeholder"))
        self.outputs, self.form = tree_flatten(module.graph.output_node().args[0])
        self.guarded = set(self.inputs if is_guarded else ())
        self.devices = devices_of(module, draws)
        self.steps = self.with_lifetimes(self.split(list(self.devices)))
        for node in self.devices:
            if getattr(node.target, "__name__", None) in CONTROL_FLOW:
                compile_bodies(node, draws)

    def split(self, nodes: list[Node]) -> list[Any]:
        steps: list[Any] = []
        for device, run in itertools.groupby(nodes, self.devices.get):
            members = list(run)
            if device and any(map(computes, members)):
                steps.append(PartStep(device, members, self.guarded))
            else:
                steps += map(PyTorchStep, members)
        return steps

    def with_lifetimes(self, steps: list[Any]) -> list[tuple[Any, list[Node]]]:
        """Each step, with the values that can be freed after it."""
        needed, paired = set(self.outputs), []
        for step in reversed(steps):
            paired.append((step, [node for node in step.inputs if node not in needed and step is not steps[-1]]))
            needed.update(step.inputs)
        return paired[::-1]

    def __call__(self, args: list[Any]) -> list[Any]:
        values = dict(zip(self.inputs, args))
        args.clear()
        steps, position = self.steps, 0
        while position < len(steps):
            step, last_uses = steps[position]
            try:
                step(values)
            except Refusal as refusal:
                steps = self.steps = self.without(refusal.nodes, [step for step, _ in steps], position)
                continue
            for node in last_uses:
                del values[node]
            position += 1
        return list(map(values.get, self.outputs, self.outputs))

    def forward(self, *args: Any) -> Any:
        return tree_unflatten(self(list(args)), self.form)

    def without(self, refused: Collection[Node], steps: list[Any], position: int) -> list[tuple[Any, list[Node]]]:
        """The steps once PyTorch has the `refused` nodes of the part at `position`."""
        nodes = steps[position].nodes
        for node in nodes:
            if node in refused or (node.target is operator.getitem and not self.devices[node.args[0]]):
                self.devices[node] = None
        return self.with_lifetimes(steps[:position] + self.split(nodes) + steps[position + 1 :])


def compile_bodies(node: Node, draws: bool) -> None:
    for body in map(value_of, node.all_input_nodes):
        if isinstance(body, GraphModule):
            body.forward = Program(body, draws, is_guarded=False).forward


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], draws: bool, is_guarded: bool
) -> Callable[[list[Any]], Any]:
    """The compiler that AOTAutograd calls. What `training.partition` made needs none."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata and metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()  # saved tensors stay as they are, so `retain_graph` works in any call
    run = (lambda args: module.forward(*args)) if module.meta.get("is_compiled") else Program(module, draws, is_guarded)
    call: Any = run if is_guarded else with_callers_settings(lambda args: run(args))
    call._boxed_call = True  # AOTAutograd then passes one list, which may be emptied
    return call


def compile_for_inference(
    module: GraphModule, example_inputs: Sequence[Any], draws: bool, freezes: bool
) -> Callable[[list[Any]], Any]:
    """Native code can write to PyTorch's memory unseen, so only weights that the user freezes may be constants."""
    inputs = module.graph.find_nodes(op="placeholder")
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    for position in metadata.static_input_indices if metadata and freezes else ():
        inputs[position].meta["is_weight"] = True
    return compile_graph(module, example_inputs, draws, is_guarded=True)
