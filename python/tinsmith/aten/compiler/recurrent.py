"""Has PyTorch's recurrent layers reach the backend whole, as the op of `sequences.py`."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from ..sequences import padded_layers
from .guards import is_tracing_for_tinsmith

FUNCTIONS = {"lstm": torch.lstm, "gru": torch.gru, "tanh": torch.rnn_tanh, "relu": torch.rnn_relu}
CELLS = {function: cell for cell, function in FUNCTIONS.items()}


class WhenTracingForTinsmith(int):
    """Dynamo leaves recurrent modules to eager PyTorch unless its setting `allow_rnn` is true. This value is true only
    for our backend on the CPU: others unroll them, and on a GPU cuDNN is the quicker. Where Dynamo writes
    its settings down, it is 0."""

    def __bool__(self) -> bool:
        return is_tracing_for_tinsmith() and not torch.cuda.is_initialized() and not torch.is_autocast_enabled("cpu")


def allow_recurrent_modules() -> None:
    if torch._dynamo.config.allow_rnn is False:
        torch._dynamo.config.allow_rnn = WhenTracingForTinsmith()


def layers(cell: str, *args: Any) -> Any:
    return padded_layers(cell, FUNCTIONS[cell], *args)


def keep_layers_whole(module: GraphModule) -> None:
    """In a graph of Dynamo's and in those inside it, before AOTAutograd unrolls them."""
    for each in module.modules():
        if not isinstance(each, GraphModule):
            continue
        for node in each.graph.nodes:
            is_layer = node.op == "call_function" and node.target in CELLS and not node.kwargs
            if is_layer and isinstance(node.args[3], bool):  # which is not so for a PackedSequence
                node.target, node.args = layers, (CELLS[node.target], *node.args)
        each.recompile()
