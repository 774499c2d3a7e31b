"""The torch.compile backend "tinsmith".

AOTAutograd gives graphs of functional ATen ops. Those that the table covers become an executable, which runs on the
memory of PyTorch's own tensors and on its stream.

    formulas.py   PyTorch's decompositions of the ops that the table lacks
    traced.py     what a node of such a graph says of its value
    sizes.py      its symbolic sizes, as numbers and as variables
    guards.py     sparing PyTorch's guards on sizes that make no difference here
    recurrent.py  PyTorch's recurrent layers, kept whole
    resizes.py    `interpolate`, likewise
    windows.py    an `as_strided` that overlaps itself, as sliding windows
    control.py    its loops and branches
    translate.py  nodes as lazy tensors
    coverage.py   which nodes those are
    part.py       a run of them as executables, for one set of sizes or for many
    constants.py  which frozen weights have not changed since the last call
    passes.py     calling an executable
    program.py    a graph as parts, with PyTorch running the other ops between them
    training.py   a forward and a backward graph as the two passes of one part
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..attention import fuse_attention
from .formulas import formulas
from .guards import avoid_needless_guards
from .program import compile_for_inference, compile_graph
from .recurrent import allow_recurrent_modules, keep_layers_whole
from .resizes import keep_resizes_whole
from .sizes import History
from .training import partition, partition_in_pytorch
from .windows import spell_windows

MODES = (None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
allow_recurrent_modules()
avoid_needless_guards()


def backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(backend="tinsmith")` finds.

    Every mode gives the same code. Of the default backend's options, two can change results, and so hold here too.
    """
    if mode not in MODES:
        raise ValueError(f"the mode {mode!r} is none of {', '.join(filter(None, MODES))}")
    options = options or {}
    draws, freezes = not options.get("fallback_random"), bool(options.get("freezing"))
    if draws:
        fuse_attention(module)
    keep_layers_whole(module)
    keep_resizes_whole(module)
    spell_windows(module)
    History.begin_graph()
    # AOTAutograd also partitions the bodies of nested regions, and reads what they save.
    has_regions = any(node.target is torch.ops.higher_order.invoke_subgraph for node in module.graph.nodes)
    compiler = aot_autograd(
        fw_compiler=functools.partial(compile_graph, draws=draws, is_guarded=True),
        inference_compiler=functools.partial(compile_for_inference, draws=draws, freezes=freezes),
        bw_compiler=functools.partial(compile_graph, draws=draws, is_guarded=False),
        partition_fn=functools.partial(partition_in_pytorch if has_regions else partition, draws=draws),
        decompositions=formulas(),
        keep_inference_input_mutations=True,
    )
    with sdpa_kernel(SDPBackend.MATH):
        return compiler(module, example_inputs)
