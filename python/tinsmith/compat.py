"""Importing this serves Tinsmith under tinygrad's module names, in this process only.

It is a pytest plugin too: `pytest -p tinsmith.compat`.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# The modules whose names differ by more than the first part.
RENAMED = {
    "tinygrad.ops": "tinsmith.uop.ops",
    "tinygrad.shape": "tinsmith.uop",
    "tinygrad.shape.symbolic": "tinsmith.uop.ops",
    "tinygrad.jit": "tinsmith.engine.jit",
    "tinygrad.nn.torch": "tinsmith.torch",
    "extra.torch_backend.backend": "tinsmith.torch",
    "extra.torch_backend.backend2": "tinsmith.torch_subclass",
}
# Packages that only lead to one of those. A program's own package of such a name comes first.
EMPTY_PACKAGES = ("extra", "extra.torch_backend")


class AliasImporter:
    """Finds a tinygrad module, and loads it as the very same object as Tinsmith's."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in RENAMED and name.partition(".")[0] != "tinygrad":
            return None
        own_name = RENAMED.get(name, name.replace("tinygrad", "tinsmith", 1))
        if importlib.util.find_spec(own_name) is None:
            # Returning None would let the path finder load a second copy, or a part of an installed tinygrad.
            raise ModuleNotFoundError(
                f"No module named {name!r}: Tinsmith does not have this part of tinygrad", name=name
            )
        return ModuleSpec(name, self, origin=own_name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.origin)


class EmptyPackageFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, None, is_package=True) if name in EMPTY_PACKAGES else None


def install() -> None:
    if "tinygrad" in sys.modules:
        raise ImportError("tinygrad itself is imported already; import tinsmith.compat before it")
    sys.meta_path.insert(0, AliasImporter())
    sys.meta_path.append(EmptyPackageFinder())
    # Importing a submodule binds its name in the package, which would hide an export of that name, such as `function`.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tinsmith":
            sys.modules[name.replace("tinsmith", "tinygrad", 1)] = module


install()
