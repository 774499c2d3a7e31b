"""Nodes that the table covers, as an executable for each set of sizes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ... import _core
from ...context import Context
from .constants import picker
from .passes import Operand, Outputs, Pass
from .traced import Layout, aten, device_name, is_static, is_tensor, layout_of, tensors_of, traced_layout, value_of
from .translate import Translation, is_draw

MAX_VARIANTS = 32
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

    def __init__(self, executable: Any, forward: Pass) -> None:
        self.executable, self.forward = executable, forward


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
        self.watched = [i for i, node in enumerate(inputs) if node.users and not (node in guarded and is_static(node))]
        self.pick_tensors = picker([i for i, node in enumerate(inputs) if is_tensor(node)])
        self.draws = any(map(is_draw, nodes))
        self.products = list(filter(could_use_tf32, nodes))
        self.variants = functools.lru_cache(MAX_VARIANTS)(self.compile)

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        forward = self.variant_for([layout_of(args[i]) for i in self.watched]).forward
        return forward.pick_outputs(forward(self.tensors_among(args)))

    def variant_for(self, watched: Sequence[Any]) -> Any:
        key = ops_allowed_tf32() if self.products else (), *watched
        variant = self.variants(*key)
        if _core.executable_is_current(variant.executable):
            return variant
        self.variants.cache_clear()
        return self.variants(*key)

    def tensors_among(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        """With a key for the random numbers, from PyTorch's generator for the device."""
        if not self.draws:
            return self.pick_tensors(args)
        return *self.pick_tensors(args), torch.empty((), dtype=torch.int64, device=self.device).random_()

    def compile(self, allowed_tf32: tuple[Any, ...], *watched: Any) -> Variant:
        translation = Translation(device_name(self.device))
        layouts = dict(zip(self.watched, watched))
        operands = []
        with Context(DEV=translation.device, **TABLE_SETTINGS), unset_fake_temporarily():
            for i, node in enumerate(self.inputs):
                layout = layouts[i] if i in layouts else traced_layout(node)
                if isinstance(layout, Layout):
                    may_differ = node not in self.guarded or value_of(node).device != self.device
                    slot = translation.add_input(node, layout)
                    operands.append(Operand(node, slot, layout, may_differ, "is_weight" in node.meta))
                else:
                    translation.values[node] = layout
            if self.draws:
                operands.append(Operand(None, translation.add_key(), Layout((), (), False, torch.int64)))
            rounded = [node for node in self.products if node.target in allowed_tf32]
            return self.finish(translation, operands, rounded)

    def finish(self, translation: Translation, operands: list[Operand], rounded: list[Node]) -> Variant:
        translation.add(self.nodes)
        executable = translation.compile(self.outputs.results, [], rounded)
        return Variant(executable, Pass(executable, False, operands, self.outputs, translation, self.device))
