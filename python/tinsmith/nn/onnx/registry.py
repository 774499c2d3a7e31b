"""The table of operators.

An operator is a function named as in ONNX. A node's inputs fill its parameters in order, converted as their annotations
say, and its attributes come by name, so an attribute that became an input in a later opset needs no second spelling.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from .values import Value, to_host, to_tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Operator:
    """`function` may also ask for `opset`, `n_outputs`, `device` and `scope` by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters = inspect.signature(function).parameters
        self.attribute_names = set(self.parameters)
        self.kinds = [str(parameter.annotation).removesuffix(" | None") for parameter in self.parameters.values()]
        self.variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in self.parameters.values())

    def __call__(self, inputs: list[Value | None], attributes: dict[str, Any], **context: Any) -> Any:
        names = list(self.parameters)
        named = {name: value for name, value in context.items() if name in self.parameters} | attributes
        if self.variadic:
            return self.function(*[convert(value, self.kinds[0], context["device"]) for value in inputs], **named)
        for position, value in enumerate(inputs):
            if value is not None:
                named[names[position]] = convert(value, self.kinds[position], context["device"])
        return self.function(**named)


def convert(value: Any, kind: str, device: str | None) -> Any:
    if kind == "Value" or value is None:
        return value
    if kind == "Tensor":
        return to_tensor(value, device)
    numbers = to_host(value).reshape(-1).tolist()
    return numbers if kind in ("Ints", "Floats") else numbers[0]


OPERATORS: dict[str, Operator] = {}


def operator(function: Function) -> Function:
    OPERATORS[function.__name__] = Operator(function)
    return function


def choose(attribute: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise NotImplementedError(f"{attribute} = {value!r} is not supported")
    return choices[value]
