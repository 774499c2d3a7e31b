"""The foreach ops. Each is the op of the same name on each tensor of its lists, and the scheduler fuses those."""

from __future__ import annotations

from typing import Any

import torch

from .table import FORMULAS, Function, written_arguments

aten = torch.ops.aten

# The ops whose form for one tensor has another name or other arguments.
SINGLE_FORMS: dict[str, Function] = {
    "addcdiv": lambda x, a, b, value=1: scaled_step(aten.addcdiv, x, a, b, value),
    "addcmul": lambda x, a, b, value=1: scaled_step(aten.addcmul, x, a, b, value),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": aten.linalg_vector_norm,
    "powsum": lambda x, p=2, dtype=None: x.to(dtype).abs().pow(p).sum(),
    "zero": aten.zeros_like,
}


def scaled_step(step: Any, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any) -> torch.Tensor:
    return step(x, a * value, b) if isinstance(value, torch.Tensor) else step(x, a, b, value=value)


def for_each(overload: Any, single: Function) -> Function:
    names = [argument.name for argument in overload._schema.arguments]

    def formula(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        # The argument called "scalars" has one for each tensor, even where it is a tensor itself.
        operands = [list(value) if name == "scalars" else value for name, value in zip(names, args)]
        rows = zip(*(value for value in operands if isinstance(value, list | tuple)), strict=True)
        return [
            single(*[next(row) if isinstance(value, list | tuple) else value for value in operands], **kwargs)
            for row in map(iter, rows)
        ]

    return formula


for qualified_name in torch._C._dispatch_get_all_op_names():
    if qualified_name.startswith("aten::_foreach_"):
        name, _, overload_name = qualified_name.removeprefix("aten::_foreach_").partition(".")
        overload = getattr(getattr(aten, f"_foreach_{name}"), overload_name or "default")
        if not written_arguments(overload) and (name in SINGLE_FORMS or hasattr(aten, name)):
            FORMULAS[overload] = for_each(overload, SINGLE_FORMS.get(name) or getattr(aten, name))
