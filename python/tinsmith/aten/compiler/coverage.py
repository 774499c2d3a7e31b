"""Which nodes of a graph Tinsmith computes, and on which device."""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..linalg import FACTORIZATIONS
from ..table import TABLE, takes_complex
from .control import is_body, loop_of
from .traced import SYMBOLIC, as_traced, aten, is_plain, is_tensor, is_view, tensors_of, value_of
from .translate import ASSERTIONS, STRIDED, draw_with_key, is_arithmetic, is_draw

MAX_FACTORED_SIZE = 32  # beyond it, LAPACK and cuSOLVER are much the quicker


def varying_numbers(graph: Graph) -> set[Node]:
    """The symbolic numbers that do not follow from sizes, such as a step counter. A number becomes part of a kernel, so
    each value of these would take a compile."""
    numbers = [node for node in graph.nodes if isinstance(value_of(node), SYMBOLIC)]
    if not numbers:
        return set()
    sizes = free_symbols([size for node in graph.nodes for tensor in tensors_of(node) for size in tensor.shape])
    return {node for node in numbers if not all(symbol in sizes for symbol in free_symbols(value_of(node)))}


def can_repeat(body: GraphModule, device: torch.device) -> bool:
    """Whether a loop or branch inside a plan can run this graph."""
    barred = (aten.copy_.default, draw_with_key, *STRIDED, *ASSERTIONS)
    devices = devices_of(body, draws=False)
    return all(own == device and node.target not in barred for node, own in devices.items() if not is_arithmetic(node))


def is_known_loop(node: Node) -> bool:
    devices = {x.device for each in (node, *node.all_input_nodes) for x in tensors_of(each)}
    bodies = [value_of(each) for each in node.all_input_nodes if is_body(each)]
    return len(devices) == 1 and all(can_repeat(body, *devices) for body in bodies)


def is_known(node: Node, draws: bool) -> bool:
    if node.op == "get_attr":
        return is_tensor(node)
    if node.target is aten.copy_.default:
        return node.args[0].op == "placeholder"
    if node.kwargs.get("generator") or node.kwargs.get("pin_memory") or node.meta.get("unbacked_bindings"):
        return False
    if loop_of(node):
        return is_known_loop(node)
    op = node.target
    if op in FACTORIZATIONS and any(max(as_traced(x.shape[-2:])) > MAX_FACTORED_SIZE for x in tensors_of(node.args[0])):
        return False
    if any(x.is_complex() for each in (node, *node.all_input_nodes) for x in tensors_of(each)):
        return op in TABLE and takes_complex(op)
    return op in (*STRIDED, draw_with_key) or (
        op in TABLE and not op._schema.is_mutable and (draws or not is_draw(node))
    )


def has_plain_operands(node: Node, varying: set[Node]) -> bool:
    operands = node.all_input_nodes
    return varying.isdisjoint(operands) and all(is_plain(x) for each in (node, *operands) for x in tensors_of(each))


def own_device(node: Node) -> torch.device | None:
    """The device of the result, unless an operand is neither there nor on the CPU."""
    operands = [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]
    tensors = operands + tensors_of(node)
    device = tensors[-1].device if tensors else None
    return device if all(tensor.device == device or tensor.is_cpu for tensor in operands) else None


def devices_of(module: GraphModule, draws: bool) -> dict[Node, torch.device | None]:
    """The nodes that have a value to compute, in an order for doing so, each with its device or None for PyTorch."""
    nodes = [node for node in module.graph.nodes if node.op in ("call_function", "get_attr") and not is_body(node)]
    varying = varying_numbers(module.graph)
    devices: dict[Node, torch.device | None] = {}
    for node in nodes:
        if node.target is operator.getitem:
            continue
        if not has_plain_operands(node, varying):
            devices[node] = None
        elif not is_arithmetic(node):
            devices[node] = own_device(node) if is_known(node, draws) else None
    for node, device in reversed(devices.items()):
        # What only a GPU reads is computed there, even if PyTorch would use the CPU.
        readers = {devices.get(user) for user in node.users}
        if device and device.type == "cpu" and len(readers) == 1:
            devices[node] = readers.pop() or device

    if len(set(devices.values())) > 1:
        # A part must not read memory under one name while it writes it under another.
        for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
            if any(is_view(user) for user in node.args[0].users if user is not node):
                devices[node] = None

    # The pieces of a tuple stay with the op that makes it, and arithmetic on sizes goes with the next op.
    ordered: dict[Node, torch.device | None] = {}
    waiting: list[Node] = []
    device = None
    for node in nodes:
        if node in devices:
            device = devices[node]
            ordered.update(dict.fromkeys([*waiting, *with_pieces(node)], device))
            waiting.clear()
        elif node not in ordered:
            waiting.append(node)
    return ordered | dict.fromkeys(waiting, device)


def with_pieces(node: Node) -> list[Node]:
    pieces = (user for user in node.users if user.target is operator.getitem)
    return [node, *(each for piece in pieces for each in with_pieces(piece))]
