"""Which code the JIT reads. The rest is opaque: it is taken to depend on its arguments alone."""

from __future__ import annotations

import functools
import os
import sys
import types
from typing import Any

from ..tensor import Tensor

# The parts of this package whose objects hold a model's state.
OWN_READ = ("tinsmith.nn", "tinsmith.llm")
# Opaque classes that keep nothing but items and attributes.
TRANSPARENT = {"builtins": "object tuple list dict set frozenset", "collections": "deque OrderedDict defaultdict"}
TRANSPARENT |= {"types": "SimpleNamespace", "argparse": "Namespace _AttributeHolder", "typing": "Generic", "abc": "ABC"}


@functools.cache
def builds_on_tinsmith(package: str) -> bool:
    ours = {id(Tensor), id(sys.modules["tinsmith"]), id(sys.modules["tinsmith.nn"])}
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    return any(not ours.isdisjoint(map(id, list(fields_of(module).values()))) for module in modules)


@functools.cache
def is_opaque_module(name: str) -> bool:
    """The standard library, and installed packages that do not import this one."""
    package = name.partition(".")[0]
    if package == "tinsmith":
        return name.startswith("tinsmith.nn.onnx") or not (name == package or name.startswith(OWN_READ))
    file = fields_of(sys.modules.get(name)).get("__file__")
    if not file:
        return package in sys.stdlib_module_names
    if "site-packages" in file or "dist-packages" in file:
        return not builds_on_tinsmith(package)
    return file.startswith(os.path.dirname(os.__file__) + os.sep)


def is_opaque_function(function: types.FunctionType) -> bool:
    return is_opaque_module(function.__globals__.get("__name__", ""))  # a decorator may have changed `__module__`


def is_opaque_class(kind: type) -> bool:
    own = vars(kind)
    if "__dataclass_fields__" in own:
        return False
    is_native = isinstance(own.get("__new__"), types.BuiltinFunctionType)
    return is_native or is_opaque_module(str(kind.__module__))


def is_transparent_class(kind: type) -> bool:
    """Whether an instance has no state but its items and attributes, and no code that is opaque."""
    opaque = filter(is_opaque_class, kind.__mro__)
    return kind is not object and all(base.__name__ in TRANSPARENT.get(base.__module__, "").split() for base in opaque)


def fields_of(value: Any) -> dict[str, Any]:
    fields = getattr(value, "__dict__", None)
    return fields if isinstance(fields, dict) else {}
