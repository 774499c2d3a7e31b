"""One pass of an executable as a function of PyTorch's tensors. This is all the work that a call does on the host."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ... import _core
from ..storage import dense_strides
from .constants import Constants, picker
from .traced import Layout, aten, base_of, covers, has_strides, is_dense, is_static, is_tensor, traced_order, value_of
from .translate import Translation

VECTOR_BYTES = 16  # CUDA kernels need their tensors at multiples of this
address_of = torch._C.TensorBase.data_ptr
form_of = operator.attrgetter("shape", "dtype", "device")
# All that says how a tensor's values lie in memory. A gradient may be conjugated lazily, or be zeros with no memory.
PROBES = (*operator.attrgetter("stride", "is_neg", "is_conj", "_is_zerotensor")(torch._C.TensorBase), form_of)


class Operand(NamedTuple):
    """A tensor that a pass is given."""

    node: Node | None
    slot: int  # of the executable
    layout: Layout
    may_differ: bool = False  # from that layout, or be on another device
    is_weight: bool = False  # a frozen parameter or buffer, in a graph for inference


class Outputs:
    """Where the outputs of a pass come from.

    Kernels compute `results`. An output that shares memory with another, or with one of the `given` tensors, must do so
    for PyTorch too, so PyTorch runs the `views` that lead to it.
    """

    def __init__(self, nodes: Sequence[Any], given: Collection[Node]) -> None:
        bases = {node: base_of(node, given) for node in nodes if isinstance(node, Node) and is_tensor(node)}
        sharers = collections.Counter(bases.values())
        results, views = set(), set()
        for node, base in bases.items():
            if base not in given:
                base = node if sharers[base] == 1 and covers(node, base) else base
                results.add(base)
            while node is not base:
                views.add(node)
                node = node.args[0]
        # In the graph's order, which has the schedule keep few values alive at a time.
        self.nodes, self.results, self.views = nodes, sorted(results), sorted(views)


class Pass:
    """A call fills a pool of values: the operands, the results, the views, and the outputs that are no tensors."""

    def __init__(
        self,
        translation: Translation,
        backward: bool,
        operands: Sequence[Operand],
        outputs: Outputs,
        device: torch.device,
    ) -> None:
        if translation.general and backward in translation.passes:
            vars(self).update(vars(translation.passes[backward]))
        else:
            self.arrange(translation, backward, operands, outputs)
        if translation.general:
            translation.passes.setdefault(backward, self)
        self.executable, self.numbers, self.backward = translation.executable, translation.numbers, backward
        self.workspace_bytes = _core.executable_workspace_bytes(self.executable, backward)
        self.operands, self.device = operands, device
        layouts = (operands[i].layout for i in self.unsure)
        self.expected = [
            (each.strides, each.negated, False, False, (each.shape, each.dtype, device)) for each in layouts
        ]
        self.makers = [result_maker(node, translation.shape(node), device) for node in outputs.results]
        self.views = [(i, view_maker(node, translation)) for i, node in zip(self.view_sources, outputs.views)]
        self.others = list(translation.resolve(self.other_nodes))

    def arrange(self, translation: Translation, backward: bool, operands: Sequence[Operand], outputs: Outputs) -> None:
        """Finds where each value goes, which is the same at all sizes of a general translation."""
        executable, general = translation.executable, translation.general or translation
        self.used = [i for i, each in enumerate(operands) if _core.executable_uses(executable, backward, each.slot)]
        self.unsure = [i for i in self.used if operands[i].may_differ]
        self.pick_unsure = picker(self.unsure)
        self.written = {i for i in self.used if operands[i].node in translation.writes}
        weights = (i for i in self.used if operands[i].is_weight and not operands[i].may_differ)
        candidates = {i: operands[i].slot for i in weights if i not in self.written}
        if candidates and not general.constants:
            general.constants = Constants(general.executable, candidates)
        self.constants = general.constants if candidates else None

        slots = [each.slot for each in operands] + [translation.slots[backward, node] for node in outputs.results]
        others = [i for i in range(len(slots)) if i not in candidates]
        self.pick_others = picker(others)
        self.merge = picker(sorted(range(len(slots)), key=[*others, *candidates].__getitem__))
        position = {slot: i for i, slot in enumerate(slots)}
        saved, workspace = len(slots), len(slots) + 1
        self.pick_addresses = picker([*(position.get(i, saved) for i in range(translation.n_slots)), saved, workspace])

        pool = [*(each.node for each in operands), *outputs.results, *outputs.views]
        position = {node: i for i, node in enumerate(pool) if node}
        self.view_sources = [position[node.args[0]] for node in outputs.views]
        self.other_nodes = [node for node in outputs.nodes if node not in position]
        rest = iter(range(len(pool), len(pool) + len(self.other_nodes)))
        self.pick_outputs = picker([position[node] if node in position else next(rest) for node in outputs.nodes])

    def __call__(self, tensors: Sequence[torch.Tensor], saved: torch.Tensor | None = None) -> list[Any]:
        """Gives the pool. What is allocated here and not kept is freed in the order of the stream."""
        pool = [*tensors, *[make() for make in self.makers]]
        if self.constants:
            executable = self.constants(tensors)
            if self.numbers:
                executable = _core.executable_at(executable, self.numbers)
            addresses = list(self.merge([*map(address_of, self.pick_others(pool)), *self.constants.addresses(tensors)]))
        else:
            executable, addresses = self.executable, list(map(address_of, pool))
        is_cuda = self.device.type == "cuda"
        misfits = self.misfits_among(tensors) if self.unsure else []
        if is_cuda and math.gcd(VECTOR_BYTES, *addresses) != VECTOR_BYTES:
            misfits += [i for i in self.used if addresses[i] % VECTOR_BYTES and i not in misfits]
        copies = {i: copy_as(tensors[i], self.operands[i].layout, self.device) for i in misfits}
        for i, copy in copies.items():
            addresses[i] = address_of(copy)

        addresses.append(0 if saved is None else address_of(saved))
        if is_cuda:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
            addresses.append(address_of(workspace))
            stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        else:
            addresses.append(0)
            stream = 0
        _core.executable_run(executable, self.backward, self.pick_addresses(addresses), stream)

        for i in self.written.intersection(copies):
            tensors[i].copy_(-copies[i] if self.operands[i].layout.negated else copies[i])
        for source, make_view in self.views:
            pool.append(make_view(pool[source]))
        return pool + self.others

    def misfits_among(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Python code runs only for those that are not exactly as expected."""
        unsure = self.pick_unsure(tensors)
        found = zip(*(map(probe, unsure) for probe in PROBES))
        suspects = itertools.compress(self.unsure, map(operator.ne, found, self.expected))
        return [i for i in suspects if not self.fits(tensors[i], self.operands[i].layout)]

    def fits(self, tensor: torch.Tensor, layout: Layout) -> bool:
        strides, *others = (probe(tensor) for probe in PROBES)
        is_alike = others == [layout.negated, False, False, (layout.shape, layout.dtype, self.device)]
        return is_alike and has_strides(layout.shape, strides, layout.strides)


def copy_as(tensor: torch.Tensor, layout: Layout, device: torch.device) -> torch.Tensor:
    if tensor.shape != layout.shape:
        raise RuntimeError(f"a compiled graph needs a tensor of shape {tuple(layout.shape)}, not {tuple(tensor.shape)}")
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
    once = tuple(slice(None if stride else 1) for stride in layout.strides)
    # The driver takes its own copy of ordinary host memory before it returns.
    is_safe_to_leave = device.type == "cuda" and not tensor.is_pinned()
    copy[once].copy_((-tensor if layout.negated else tensor)[once], non_blocking=is_safe_to_leave)
    return copy


def dense_layout(node: Node, shape: tuple[int, ...]) -> Layout:
    """The layout that PyTorch would give a new tensor for `node`."""
    is_known = is_static(node) and is_dense(node)
    strides = value_of(node).stride() if is_known else dense_strides(shape, traced_order(node))
    return Layout(shape, strides, False, value_of(node).dtype)


def result_maker(node: Node, shape: tuple[int, ...], device: torch.device) -> Callable[[], torch.Tensor]:
    strides = dense_layout(node, shape).strides
    return functools.partial(torch.empty_strided, shape, strides, dtype=value_of(node).dtype, device=device)


def view_maker(node: Node, translation: Translation) -> Callable[[Any], Any]:
    op = node.target
    if op is aten.copy_.default:
        return lambda target: target
    args, kwargs = translation.resolve((node.args[1:], node.kwargs))
    return lambda source: op(source, *args, **kwargs)
