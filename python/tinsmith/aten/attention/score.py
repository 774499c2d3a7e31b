"""The score of attention as a list of steps, each a leaf or a pointwise ATen op on earlier ones.

The leaves are the scaled "product" of a query and a key, the positions "query" and "key", and each "term": a tensor
that broadcasts to the scores. The last step is the score. An op carries the list as JSON, and it can be evaluated on
PyTorch's tensors or on Tinsmith's.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ... import _core
from ...dtype import dtypes
from ...tensor import Tensor
from ..table import TABLE, from_torch_dtype, to_type, working_type

aten = torch.ops.aten

MAX_TERMS, MAX_STEPS = 7, 48  # of the core's 8 terms, one is kept for dropout's seeds
LEAVES = {"product": 0, "query": 1, "key": 2, "term": 4}  # their numbers in src/ir/attention.h


@dataclass(frozen=True)
class Value:
    step: int
    dtype: torch.dtype


def encode(argument: Any) -> Any:
    if isinstance(argument, Value):
        return {"step": argument.step}
    return {"dtype": str(argument).removeprefix("torch.")} if isinstance(argument, torch.dtype) else argument


class Score:
    """Steps in the making. `terms` holds whatever stands for each term."""

    def __init__(self, text: str = "[]", terms: Sequence[Any] = ()) -> None:
        self.steps: list[Any] = json.loads(text)
        self.terms = list(terms)

    def __str__(self) -> str:
        return json.dumps(self.steps, separators=(",", ":"))

    @property
    def fits(self) -> bool:
        return len(self.terms) <= MAX_TERMS and len(self.steps) <= MAX_STEPS

    @property
    def last(self) -> Value:
        return Value(len(self.steps) - 1, getattr(torch, self.steps[-1][1]["dtype"]))

    def add(self, name: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Value:
        """`name` is a leaf, or an overload such as "add.Tensor". Its result is converted to `dtype`."""
        self.steps.append([name, *tree_map(encode, [dtype, list(args), kwargs])])
        return self.last

    def product(self, operand_dtype: torch.dtype) -> Value:
        return self.add("product", torch.promote_types(operand_dtype, torch.float32))

    def term(self, source: Any, dtype: torch.dtype) -> Value:
        self.terms.append(source)
        return self.add("term", dtype, len(self.terms) - 1)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return self.add("cast", dtype, x)

    def hide(self, x: Value, visible: Value) -> Value:
        return self.add("where.self", x.dtype, visible, x, self.add("number", x.dtype, -torch.inf))


@functools.lru_cache(maxsize=256)
def steps_of(text: str) -> list[Any]:
    return json.loads(text)


def evaluate(text: str, apply: Callable[..., Any]) -> Any:
    """Calls `apply(name, dtype, args, kwargs)` for each step."""
    values: list[Any] = []

    def decode(argument: Any) -> Any:
        if not isinstance(argument, dict):
            return argument
        return values[argument["step"]] if "step" in argument else getattr(torch, argument["dtype"])

    for name, dtype, args, kwargs in steps_of(text):
        values.append(apply(name, decode(dtype), list(map(decode, args)), {k: decode(x) for k, x in kwargs.items()}))
    return values[-1]


def overload_named(name: str) -> Any:
    packet, overload = name.split(".")
    return getattr(getattr(aten, packet), overload)


def on_torch(text: str, products: torch.Tensor, terms: Sequence[torch.Tensor]) -> torch.Tensor:
    def apply(name: str, dtype: torch.dtype, args: list[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        if name in ("query", "key"):
            positions = torch.arange(products.shape[-2 if name == "query" else -1], dtype=dtype, device=products.device)
            return positions[:, None] if name == "query" else positions
        if name == "number":
            return products.new_full((), args[0], dtype=dtype)
        if name in ("product", "term"):
            return products if name == "product" else terms[args[0]]
        return (args[0] if name == "cast" else overload_named(name)(*args, **kwargs)).to(dtype)

    return evaluate(text, apply)


def on_leaves(text: str, query: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """The score as the core takes it: an expression of placeholders."""

    def apply(name: str, dtype: torch.dtype, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        if name == "term":
            result = _core.param(LEAVES[name] + args[0], (1,), terms[args[0]].dtype)
        elif name in LEAVES:
            result = _core.param(LEAVES[name], (1,), working_type(query.dtype) if name == "product" else dtypes.int32)
        else:
            result = args[0] if name in ("cast", "number") else TABLE[overload_named(name)](*args, **kwargs)
        return to_type(result, from_torch_dtype(dtype))

    return evaluate(text, apply)
