"""The names that tinygrad's modules import for themselves, and that programs import from them in turn."""

from __future__ import annotations

import functools
import sys

from .habits import missing_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Where such a name is looked for: in our own modules, and then among these of the standard library.
OWN_HOMES = ("dtype", "helpers", "uop.ops", "device", "tensor", "nn.state")
STANDARD_NAMES = {
    "typing": "Any BinaryIO Callable ClassVar Final Generator Generic Iterable Iterator Literal ParamSpec Sequence "
    "Type TypeGuard TypeVar cast get_args overload",
    "dataclasses": "dataclass field fields replace",
    "collections": "OrderedDict defaultdict",
    "enum": "Enum IntEnum auto",
}
STANDARD_MODULES = "contextlib ctypes functools hashlib inspect itertools json math os pathlib pickle struct sys time"
REEXPORTING = ("dtype", "uop.ops", "device", "tensor", "nn", "nn.state", "nn.optim", "engine.jit", "function")


def _find(name: str) -> Any:
    from importlib import import_module

    for home in OWN_HOMES:
        if name in (names := vars(import_module(f"{__package__}.{home}"))):
            return names[name]
    for home, listed in STANDARD_NAMES.items():
        if name in listed.split():
            return getattr(import_module(home), name)
    if name in STANDARD_MODULES.split():
        return import_module(name)
    from .context import setting

    return setting(name)


def _reexported(module: str, own: Callable[[str], Any] | None, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    try:
        if own:
            return own(name)
    except AttributeError:
        pass
    try:
        return _find(name)
    except KeyError:
        raise missing_name(module, name) from None


def _missing(module: str, name: str) -> Any:
    raise missing_name(module, name)


def serve(module: str) -> None:
    """Gives `module` a `__getattr__` for those names, after the one that it has."""
    names = vars(sys.modules[module])
    names["__getattr__"] = functools.partial(_reexported, module, names.get("__getattr__"))


def install() -> None:
    """Serves the modules that the package has imported. `helpers`, which it has not, asks for itself."""
    vars(sys.modules[__package__])["__getattr__"] = functools.partial(_missing, __package__)
    for name in REEXPORTING:
        serve(f"{__package__}.{name}")
