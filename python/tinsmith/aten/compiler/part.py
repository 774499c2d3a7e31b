"""Nodes that the table covers, as executables.

The first sizes get an executable of their own, and so do those that keep coming. For others the nodes are translated
once, with variables for the symbols that have changed. If an op cannot take those, each size is translated, and the
library finds the kernels that they can share.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ... import _core
from ...context import Context, setting
from ...uop.ops import UOp
from .constants import picker
from .passes import Operand, Outputs, Pass
from .sizes import Sizes, Symbols, evaluate, layout_at, variables_for
from .traced import Layout, aten, device_name, is_static, is_tensor, layout_of, tensors_of, traced_layout, value_of
from .translate import Refusal, Translation, is_draw

DYNAMIC = setting("DYNAMIC")
MAX_VARIANTS = 32
FREQUENT, RARE = 64, 8  # sizes get their own kernels after so many calls, unless they have only one call in so many
# What a graph computes does not depend on how the program has set up Tinsmith's own tensors.
TABLE_SETTINGS = {"DEFAULT_FLOAT": "float32", "DEFAULT_INT": "int32", "NO_GRAD": False}
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


def ops_allowed_tf32() -> tuple[Any, ...]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    convolutions = CONVOLUTIONS if cudnn.enabled and cudnn.conv.fp32_precision == "tf32" else ()
    return convolutions + (PRODUCTS if matmul.fp32_precision == "tf32" else ())


def could_use_tf32(node: Node) -> bool:
    is_float32 = any(each.dtype is torch.float32 and each.is_cuda for each in tensors_of(node))
    return is_float32 and node.target in CONVOLUTIONS + PRODUCTS


class Variant:
    """A part at one set of sizes."""

    def __init__(self, forward: Pass) -> None:
        self.forward = forward
        self.is_special = False  # whether its kernels are known to be for these sizes alone
        self.calls = self.first_call = 0
        self.successor: Variant | None = None


class Part:
    """A function from the values of `inputs` to those of `outputs`.

    PyTorch's guards hold the `guarded` inputs to the sizes and strides that they were traced with, as far as those are
    not symbolic. Only the other inputs are looked at in each call.
    """

    def __init__(
        self,
        device: torch.device,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Any],
        guarded: Collection[Node],
    ) -> None:
        self.device, self.nodes, self.inputs, self.guarded = device, nodes, inputs, guarded
        self.outputs = Outputs(outputs, set(inputs))
        needed = ((i, node) for i, node in enumerate(inputs) if node.users or isinstance(value_of(node), torch.SymInt))
        self.watched = [i for i, node in needed if not (node in guarded and is_static(node))]
        self.pick_tensors = picker([i for i, node in enumerate(inputs) if is_tensor(node)])
        self.draws = any(map(is_draw, nodes))
        self.products = list(filter(could_use_tf32, nodes))
        self.sizes = Sizes([inputs[i] for i in self.watched])
        self.calls = 0
        self.variants = functools.lru_cache(MAX_VARIANTS)(self.new_variant)
        self.generals = functools.lru_cache(MAX_VARIANTS)(self.new_general)

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        forward = self.variant_for([layout_of(args[i]) for i in self.watched]).forward
        return forward.pick_outputs(forward(self.tensors_among(args)))

    def variant_for(self, watched: Sequence[Any]) -> Any:
        key = ops_allowed_tf32() if self.products else (), *watched
        variant = self.variants(*key)
        if not _core.executable_is_current(variant.forward.executable):
            self.variants.cache_clear()
            self.generals.cache_clear()
            self.calls = 0
            variant = self.variants(*key)
        self.calls += 1
        if variant.is_special or variant.successor:
            return variant.successor or variant
        variant.calls += 1
        if variant.calls >= FREQUENT and variant.calls * RARE > self.calls - variant.first_call:
            variant.successor = self.new_variant(*key, is_special=True)
        return variant.successor or variant

    def tensors_among(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        """With a key for the random numbers, from PyTorch's generator for the device."""
        if not self.draws:
            return self.pick_tensors(args)
        return *self.pick_tensors(args), torch.empty((), dtype=torch.int64, device=self.device).random_()

    @functools.cached_property
    def traced_layouts(self) -> list[Any]:
        return list(map(traced_layout, self.inputs))

    @functools.cached_property
    def trusted(self) -> set[Node]:
        """The tensors that are always as traced, and on this device."""
        tensors = filter(is_tensor, self.inputs)
        return {node for node in tensors if node in self.guarded and value_of(node).device == self.device}

    def new_variant(self, allowed_tf32: tuple[Any, ...], *watched: Any, is_special: bool = False) -> Variant:
        is_special = is_special or not DYNAMIC.value
        layouts = list(self.traced_layouts)
        for i, layout in zip(self.watched, watched):
            layouts[i] = layout
        symbols = self.sizes.read(watched)
        translation = None if is_special else self.general_at(allowed_tf32, symbols, watched)
        if translation is None:
            is_special = is_special or self.calls == 0
            with Context(DYNAMIC=not is_special):
                translation = self.translate(allowed_tf32, layouts, {})

        operands = []
        for i, (node, layout) in enumerate(zip(self.inputs, layouts)):
            if isinstance(layout, Layout):
                may_differ = node not in self.trusted
                is_weight = "is_weight" in node.meta and not (translation.numbers and i in self.watched)
                operands.append(Operand(node, translation.input_slots[node], layout, may_differ, is_weight))
        if self.draws:
            operands.append(Operand(None, translation.input_slots[None], Layout((), (), False, torch.int64)))
        variant = self.passes(translation, operands)
        variant.is_special, variant.first_call = is_special, self.calls
        return variant

    def general_at(self, allowed_tf32: tuple[Any, ...], symbols: Symbols, watched: Sequence[Any]) -> Translation | None:
        """None unless a translation with variables serves these sizes."""
        classes = self.sizes.classes(symbols)
        traced = map(value_of, self.sizes.inputs)
        others = (None if isinstance(x, torch.Tensor | torch.SymInt) else now for x, now in zip(traced, watched))
        with contextlib.suppress(KeyError, ValueError):
            if classes != symbols and self.sizes.explain(symbols, watched):
                general = self.generals(allowed_tf32, tuple(classes.items()), *others)
                return general and general.at(symbols)
        return None

    def new_general(self, allowed_tf32: tuple[Any, ...], classes: Any, *others: Any) -> Translation | None:
        symbols, layouts = variables_for(classes), list(self.traced_layouts)
        for i, other in zip(self.watched, others):
            value = value_of(node := self.inputs[i])
            if isinstance(value, torch.Tensor):
                layouts[i] = layout_at(node, symbols)
            else:
                layouts[i] = evaluate(value, symbols) if isinstance(value, torch.SymInt) else other
        with contextlib.suppress(Refusal, KeyError, NotImplementedError, TypeError, ValueError), Context(DYNAMIC=0):
            return self.translate(allowed_tf32, layouts, symbols)
        return None

    def translate(self, allowed_tf32: tuple[Any, ...], layouts: Sequence[Any], symbols: Symbols) -> Translation:
        translation = Translation(device_name(self.device), symbols)
        with Context(DEV=translation.device, **TABLE_SETTINGS), unset_fake_temporarily():
            for node, layout in zip(self.inputs, layouts):
                if isinstance(layout, Layout):
                    translation.add_input(node, layout)
                else:
                    translation.values[node] = layout
            if self.draws:
                translation.add_key()
            self.compile(translation, [node for node in self.products if node.target in allowed_tf32])
        numbers = (x for x in self.outputs.nodes if isinstance(x, Node) and isinstance(value_of(x), torch.SymFloat))
        if any(isinstance(translation.values[node], UOp) for node in numbers):
            raise NotImplementedError("a float that follows from a variable cannot leave its part")
        return translation

    def compile(self, translation: Translation, rounded: list[Node]) -> None:
        translation.add(self.nodes)
        translation.compile(self.outputs.results, [], rounded)

    def passes(self, translation: Translation, operands: list[Operand]) -> Variant:
        return Variant(Pass(translation, False, operands, self.outputs, self.device))
