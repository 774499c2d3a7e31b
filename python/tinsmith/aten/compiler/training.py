"""A forward and a backward graph as the two passes of one executable.

AOTAutograd traces both as one joint graph, and asks for it to be cut in two. If the table covers all of it, the cut is
left to Tinsmith's scheduler, which stores what it would in a training step of its own and in the same layouts. Autograd
then holds one block of saved memory, and the inputs and results that the backward pass reads, whose versions it checks.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import config, partitioners
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import arg_tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from ... import _core
from ...tensor import Tensor
from ..storage import dense_strides
from .coverage import devices_of
from .part import Part, Variant
from .passes import Operand, Outputs, Pass, dense_layout, picker
from .traced import aten, has_strides, is_tensor, layout_of, tensors_of, traced_layout, value_of
from .translate import Refusal, Translation, draw_with_key, is_draw


class TrainingVariant(Variant):
    def __init__(self, executable: Any, forward: Pass, backward: Pass, kept: list[int]) -> None:
        super().__init__(executable, forward)
        self.backward = backward
        self.saved_bytes = _core.executable_saved_bytes(executable)
        self.n_kept, self.pick_kept = len(kept), picker(kept)
        self.nothing = torch.empty(0, device="cpu")


class Ticket(int):
    """Leads a backward pass to the variant that ran its forward pass. Autograd passes it on as it would a size."""

    variant: TrainingVariant


class TrainingPart(Part):
    def __init__(self, device: torch.device, nodes: list[Node], joint: GraphModule, n_outputs: int) -> None:
        placeholders = joint.graph.find_nodes(op="placeholder")
        outputs = arg_tree_leaves(*joint.graph.output_node().args)
        self.tangents = [node for node in placeholders if node.target.startswith("tangents")]
        inputs = [node for node in placeholders if node.target.startswith("primals")]
        super().__init__(device, nodes, inputs, outputs[:n_outputs], set(inputs))
        self.gradients = Outputs(outputs[n_outputs:], set(self.tangents))
        # Autograd always keeps so many tensors. Other sizes may need any, and what is not needed is an empty tensor.
        self.n_kept = sum(map(is_tensor, inputs)) + self.draws + len(self.outputs.results)
        self.is_settled = bool(self.watched)

    def finish(self, translation: Translation, operands: list[Operand], rounded: list[Node]) -> TrainingVariant:
        later = set(self.tangents)
        for node in self.nodes:
            if not later.isdisjoint(node.all_input_nodes):
                later.add(node)
        translation.add([node for node in self.nodes if node not in later])
        tangents = []
        for node in self.tangents:
            layout = dense_layout(node, translation.shape_like(node))
            tangents.append(Operand(node, translation.add_input(node, layout), layout, may_differ=True))
        translation.add([node for node in self.nodes if node in later])

        executable = translation.compile(self.outputs.results, self.gradients.results, rounded)
        if any(_core.executable_uses(executable, False, tangent.slot) for tangent in tangents):
            raise Refusal(self.nodes)  # the forward pass makes all checks, and one needs a gradient
        results = [
            Operand(node, translation.slots[False, node], dense_layout(node, translation.values[node].shape))
            for node in self.outputs.results
        ]
        pool = operands + results
        needed = [i for i, each in enumerate(pool) if _core.executable_uses(executable, True, each.slot)]
        if not self.is_settled:
            self.n_kept, self.is_settled = len(needed), True
        if len(needed) > self.n_kept:
            raise RuntimeError("a compiled graph saves other tensors under these settings; call torch.compiler.reset()")
        kept = [as_kept(pool[i]) for i in needed]
        forward = Pass(executable, False, operands, self.outputs, translation, self.device)
        backward = Pass(executable, True, tangents + kept, self.gradients, translation, self.device)
        return TrainingVariant(executable, forward, backward, needed)

    def forward(self, *args: Any) -> tuple[Any, ...]:
        ticket = Ticket()
        ticket.variant = variant = self.variant_for([layout_of(args[i]) for i in self.watched])
        saved = new_memory(variant.saved_bytes, self.device)
        pool = variant.forward(self.tensors_among(args), saved)
        spare = [variant.nothing] * (self.n_kept - variant.n_kept)
        return *variant.forward.pick_outputs(pool), *variant.pick_kept(pool), *spare, saved, ticket

    def backward(self, ticket: Ticket, *args: Any) -> Sequence[Any]:
        backward, saved = ticket.variant.backward, args[self.n_kept]
        if torch._C._autograd._get_current_graph_task_keep_graph():
            saved = new_memory(len(saved), self.device).copy_(saved)  # the pass overwrites it
        return backward.pick_outputs(backward(args[self.n_kept + 1 :] + args[: ticket.variant.n_kept], saved))


def as_kept(operand: Operand) -> Operand:
    """A hook on saved tensors may give one back in another layout, unless it is contiguous."""
    shape, strides, negated = operand.layout
    is_contiguous = not negated and has_strides(shape, strides, dense_strides(tuple(shape)))
    return Operand(None, operand.slot, operand.layout, operand.may_differ or not is_contiguous)


def new_memory(size: int, device: torch.device) -> torch.Tensor:
    """On the CPU it is from Tinsmith's pool: PyTorch would have the system map and clear its pages in every step."""
    if device.type == "cuda" or size == 0:
        return torch.empty(size, dtype=torch.uint8, device=device)
    return torch.from_dlpack(Tensor.empty(size, dtype="uint8", device="CPU").realize())


def training_part(joint: GraphModule, n_outputs: int, draws: bool) -> TrainingPart | None:
    """None unless one executable can do all of the graph, and nothing asks for a cut of PyTorch's own."""
    devices = devices_of(joint, draws)
    device, *others = set(devices.values()) or [None]
    writes = joint.graph.find_nodes(op="call_function", target=aten.copy_.default)
    if (
        device is None
        or others
        or partitioners.has_recomputable_ops(joint)
        or config.activation_memory_budget < 1
        or torch._dynamo.config.compiled_autograd
        or any("backward" in node.meta.get("partitioner_tag", "") for node in writes)
        or not all(map(is_ordinary_input, joint.graph.find_nodes(op="placeholder")))
    ):
        return None
    part = TrainingPart(device, list(devices), joint, n_outputs)
    try:
        part.variant_for([traced_layout(part.inputs[i]) for i in part.watched])
    except Refusal:
        return None
    return part


def is_ordinary_input(node: Node) -> bool:
    if node.target.startswith("tangents"):
        return is_tensor(node)
    return node.target.startswith("primals") and isinstance(value_of(node), torch.Tensor | torch.SymInt | int)


def module_calling(function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> GraphModule:
    """A graph of one call. AOTAutograd reads the traced values of its `inputs` and `outputs`."""
    graph = Graph()

    def traced(node: Node, value: Any) -> Node:
        node.meta["val"] = value
        return node

    def call(*args: Any) -> Any:
        return function(*args)

    args = [traced(graph.placeholder(f"input_{i}"), value) for i, value in enumerate(inputs)]
    results = graph.call_function(call, tuple(args))
    graph.output(
        tuple(
            None if value is None else traced(graph.call_function(operator.getitem, (results, i)), value)
            for i, value in enumerate(outputs)
        )
    )
    module = GraphModule(torch.nn.Module(), graph)
    module.meta["is_compiled"] = True
    return module


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, draws: bool, **options: Any
) -> tuple[GraphModule, GraphModule]:
    part = training_part(joint, num_fwd_outputs, draws)
    if part is None:
        return partition_in_pytorch(joint, inputs, num_fwd_outputs=num_fwd_outputs, draws=draws, **options)

    def values(nodes: Sequence[Any]) -> list[Any]:
        return list(torch.fx.map_arg(list(nodes), value_of))

    example = next(value_of(node) for node in part.inputs if is_tensor(node))
    kept, ticket = [example.new_empty(0)] * (part.n_kept + 1), ShapeEnv().create_unbacked_symint()
    return (
        module_calling(part.forward, values(part.inputs), [*values(part.outputs.nodes), *kept, ticket]),
        module_calling(part.backward, [ticket, *kept, *values(part.tangents)], values(part.gradients.nodes)),
    )


def partition_in_pytorch(
    joint: GraphModule, inputs: Any, draws: bool, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """The cut of the default backend, which also carries out the model's checkpoints."""
    for node, device in devices_of(joint, draws).items():
        if device and is_draw(node) and partitioners.must_recompute(node):
            give_key(node, tensors_of(node)[0])
    joint.recompile()
    return partitioners.min_cut_rematerialization_partition(joint, inputs, **options)


def give_key(draw: Node, result: torch.Tensor) -> None:
    """Has a random op draw from a key, which is all that its checkpoint saves."""
    with draw.graph.inserting_before(draw):
        key = draw.graph.call_function(aten.randint.default, (1 << 62, []), {"device": result.device})
    key.meta.update(val=result.new_empty((), dtype=torch.int64), recompute=CheckpointPolicy.MUST_SAVE)
    draw.target, draw.args = draw_with_key, (draw.target, key, *draw.args)
