"""A forward and a backward graph as the two passes of one executable.

AOTAutograd traces both as one joint graph, and asks for it to be cut in two. If the table covers all of it, the cut is
left to Tinsmith's scheduler, which stores what it would in a training step of its own and in the same layouts. Autograd
then holds one block of saved memory, and the inputs and results that the backward pass reads, whose versions it checks.
"""

from __future__ import annotations

import operator
import weakref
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
from .constants import picker
from .coverage import devices_of
from .part import Part, Variant
from .passes import Operand, Outputs, Pass, address_of, copy_as, dense_layout, form_of
from .traced import aten, is_tensor, layout_of, tensors_of, traced_layout, value_of
from .translate import Refusal, Translation, draw_with_key, is_draw

SAVED_ALIGNMENT = {"cpu": 64, "cuda": 256}


class TrainingVariant(Variant):
    def __init__(self, forward: Pass, backward: Pass, kept: list[int], copied: list[int]) -> None:
        super().__init__(forward)
        self.backward = backward
        self.saved_bytes = _core.executable_saved_bytes(forward.executable)
        self.n_kept, self.pick_kept = len(kept), picker(kept)
        self.copied = copied  # the inputs of which the backward pass gets a copy
        self.nothing = torch.empty(0, device="cpu")


class Receipt:
    """What a forward pass leaves for its backward pass, beside the tensors that autograd holds."""

    def __init__(self, variant: TrainingVariant, overflow: Sequence[torch.Tensor]) -> None:
        """Under other settings than its first, a graph may keep more tensors than autograd has places for."""
        self.variant = variant
        self.overflow = tuple(each.detach() for each in overflow)
        self.versions = [each._version for each in self.overflow]

    def check_versions(self) -> None:
        if [each._version for each in self.overflow] != self.versions:
            raise RuntimeError("a tensor that the backward pass needs has been modified by an inplace operation")


class Ticket(int):
    """Keeps a receipt alive. Autograd passes it on as it would a size, and compiled autograd only its number."""

    receipt: Receipt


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
        self.receipts: weakref.WeakValueDictionary[int, Receipt] = weakref.WeakValueDictionary()

    def compile(self, translation: Translation, rounded: list[Node]) -> None:
        later = set(self.tangents)
        for node in self.nodes:
            if not later.isdisjoint(node.all_input_nodes):
                later.add(node)
        translation.add([node for node in self.nodes if node not in later])
        for node in self.tangents:
            translation.add_input(node, dense_layout(node, translation.shape(node)))
        translation.add([node for node in self.nodes if node in later])

        translation.compile(self.outputs.results, self.gradients.results, rounded)
        if any(_core.executable_uses(translation.executable, False, translation.input_slots[x]) for x in self.tangents):
            raise Refusal(self.nodes)  # the forward pass makes all checks, and one needs a gradient

    def passes(self, translation: Translation, operands: list[Operand]) -> TrainingVariant:
        tangents = [
            Operand(node, translation.input_slots[node], dense_layout(node, translation.shape(node)), may_differ=True)
            for node in self.tangents
        ]
        results = [
            Operand(node, translation.slots[False, node], dense_layout(node, translation.shape(node)))
            for node in self.outputs.results
        ]
        pool = operands + results
        needed = [i for i, each in enumerate(pool) if _core.executable_uses(translation.executable, True, each.slot)]
        if not self.is_settled:
            self.n_kept, self.is_settled = len(needed), True
        # A hook on saved tensors, or an assignment to `data`, may change how one lies in memory.
        kept = [Operand(None, pool[i].slot, pool[i].layout, may_differ=True) for i in needed]
        copied = [i for i in needed if i < len(operands) and protective_clones(pool[i].node)]
        forward = Pass(translation, False, operands, self.outputs, self.device)
        backward = Pass(translation, True, tangents + kept, self.gradients, self.device)
        return TrainingVariant(forward, backward, needed, copied)

    def forward(self, *args: Any) -> tuple[Any, ...]:
        variant = self.variant_for([layout_of(args[i]) for i in self.watched])
        saved = new_memory(variant.saved_bytes, self.device)
        pool = variant.forward(self.tensors_among(args), saved)
        outputs = variant.forward.pick_outputs(pool)
        for i in variant.copied:
            pool[i] = copy_as(pool[i], variant.forward.operands[i].layout, self.device)
        kept, spare = variant.pick_kept(pool), [variant.nothing] * (self.n_kept - variant.n_kept)
        receipt = Receipt(variant, kept[self.n_kept :])
        ticket = Ticket(id(receipt))
        ticket.receipt = self.receipts[id(receipt)] = receipt
        return *outputs, *kept[: self.n_kept], *spare, saved, ticket

    def backward(self, ticket: int, *args: Any) -> Sequence[Any]:
        receipt = self.receipts[ticket]
        receipt.check_versions()
        variant, saved, tangents = receipt.variant, args[self.n_kept], args[self.n_kept + 1 :]
        kept = args[: min(self.n_kept, variant.n_kept)] + receipt.overflow
        # The pass overwrites it.
        if torch._C._autograd._get_current_graph_task_keep_graph() or not self.is_saved_memory(saved, variant):
            saved = new_memory(variant.saved_bytes, self.device).copy_(saved)
        return variant.backward.pick_outputs(variant.backward(tangents + kept, saved))

    def is_saved_memory(self, saved: torch.Tensor, variant: TrainingVariant) -> bool:
        """Whether the block that a hook on saved tensors gave back can serve as it is."""
        is_aligned = saved.is_contiguous() and address_of(saved) % SAVED_ALIGNMENT[self.device.type] == 0
        return is_aligned and form_of(saved) == ((variant.saved_bytes,), torch.uint8, self.device)


def protective_clones(node: Node | None) -> list[Node]:
    """The plain clones of an input. AOTAutograd makes one if it will write to the input after the forward pass."""
    users = node.users if node else ()
    return [user for user in users if user.target is aten.clone.default and not user.kwargs]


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

    @torch.compiler.disable  # compiled autograd would trace it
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
    for node in joint.graph.find_nodes(op="placeholder"):
        for clone in protective_clones(node) if node.target.startswith("primals") else ():
            clone.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    joint.recompile()
    return partitioners.min_cut_rematerialization_partition(joint, inputs, **options)


def give_key(draw: Node, result: torch.Tensor) -> None:
    """Has a random op draw from a key, which is all that its checkpoint saves."""
    with draw.graph.inserting_before(draw):
        key = draw.graph.call_function(aten.randint.default, (1 << 62, []), {"device": result.device})
    key.meta.update(val=result.new_empty((), dtype=torch.int64), recompute=CheckpointPolicy.MUST_SAVE)
    draw.target, draw.args = draw_with_key, (draw.target, key, *draw.args)
