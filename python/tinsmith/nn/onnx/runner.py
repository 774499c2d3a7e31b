"""Hands Python's paths, arrays and dictionaries to tinsmith/models/onnx.h."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ... import _core
from ...context import NO_GRAD
from ...dtype import DType, dtypes
from ...tensor import Tensor
from ..state import Renamed, load_state_dict

if TYPE_CHECKING:
    import onnx

if not hasattr(_core, "onnx_load"):
    raise ImportError("this build of Tinsmith has no models library, which ONNX needs: see docs/building.md")

# The types that ml_dtypes adds to NumPy.
NARROW_FLOATS = {
    "bfloat16": dtypes.bfloat16,
    "float8_e4m3fn": dtypes.fp8e4m3,
    "float8_e4m3fnuz": dtypes.fp8e4m3fnuz,
    "float8_e5m2": dtypes.fp8e5m2,
    "float8_e5m2fnuz": dtypes.fp8e5m2fnuz,
}


class Port(NamedTuple):
    """An input or an output, with None for what the model does not declare. A dynamic axis is its name, or None."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None


def load(source: str | os.PathLike[str] | bytes) -> Any:
    try:
        return _core.onnx_parse(source, len(source)) if isinstance(source, bytes) else _core.onnx_load(source)
    except NotImplementedError:
        if not importlib.util.find_spec("onnx"):
            raise
        from .functions import with_standard_functions

        if not (expanded := with_standard_functions(source)):
            raise
    folder = None if isinstance(source, bytes) else os.path.dirname(os.path.abspath(source))
    return _core.onnx_parse(expanded, len(expanded), folder)


class Weights(dict[str, Tensor]):
    """A model's own tensors. Setting an entry gives that tensor the values."""

    def __setitem__(self, name: str, values: Tensor) -> None:
        self.update({name: values})

    def update(self, *args: Any, **kwargs: Tensor) -> None:
        given = {name: values for name, values in dict(*args, **kwargs).items() if values is not self[name]}
        load_state_dict(self, given, strict=False)

    def __ior__(self, other: Any) -> Weights:  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class OnnxRunner(Renamed):
    """A model that is called with a dictionary of inputs and gives a dictionary of tensors.

    `model_path` is a path, the bytes of a file (also as a Tensor) or an `onnx.ModelProto`. Loading fails with
    NotImplementedError, and names them all, if there are operators that cannot run.
    """

    def __init__(self, model_path: str | os.PathLike[str] | bytes | Tensor | onnx.ModelProto) -> None:
        if isinstance(model_path, Tensor):
            model_path = model_path.numpy().tobytes()
        elif not isinstance(model_path, str | os.PathLike | bytes):
            model_path = model_path.SerializeToString()
        self.model = load(model_path)
        self.device: str | None = None
        self._weights: Weights | None = None
        self._restored: dict[str, Tensor] = {}  # constants from a checkpoint, which later ones must have too
        inputs = [self.port(i, False) for i in range(_core.onnx_input_count(self.model))]
        self.graph_inputs = {port.name: port for port in inputs}
        self.graph_outputs = tuple(self.port(i, True).name for i in range(_core.onnx_output_count(self.model)))

    def port(self, position: int, is_output: bool) -> Port:
        return Port(*_core.onnx_port(self.model, position, is_output))

    @property
    def weights(self) -> dict[str, Tensor]:
        """The model's own tensors, to train or to assign to. Once they have been asked for, every call is lazy."""
        if self._weights is None:
            names = [_core.onnx_weight_name(self.model, i) for i in range(_core.onnx_weight_count(self.model))]
            self._weights = Weights({name: _core.onnx_weight(self.model, name) for name in names})
        return self._weights

    @weights.setter
    def weights(self, values: Mapping[str, Tensor]) -> None:
        self.weights.update(values)

    def _state_children(self) -> list[tuple[str, Any]]:
        """What `get_state_dict` finds: the weights, restored constants, and attributes that the program has added."""
        added = (item for item in vars(self).items() if item[0] not in ("_weights", "_restored"))
        return [("weights", self.weights), ("graph.constants", self._restored), *added]

    def _stored_names(self, prefix: str, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """A checkpoint may have the initializers of over 64 elements, weights or not, as `graph.constants`."""
        start = f"{prefix}graph.constants."
        stored = dict.fromkeys(key.removeprefix(start) for key in state_dict if key.startswith(start))
        for name in (name for name in stored if name not in self.weights):
            with contextlib.suppress(ValueError):  # a name that the model lacks is ignored, as any other is
                self._restored[name] = _core.onnx_initializer(self.model, name).is_param_(False)
        names = {start + name: tensor if name in stored else None for name, tensor in self._restored.items()}
        if any(f"{prefix}weights.{name}" in state_dict for name in self.weights):
            return names
        for name, weight in self.weights.items():
            if name in stored:
                names[start + name] = weight
            if name in stored or weight.numel() <= 64:
                names[f"{prefix}weights.{name}"] = None
        return names

    def metadata(self, key: str) -> str | None:
        return _core.onnx_metadata(self.model, key)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, with its weights as they are now, as an ONNX file."""
        _core.onnx_save(self.model, path)

    def to(self, device: str | None) -> OnnxRunner:
        """Puts the weights, and all later work, on `device`."""
        _core.onnx_move_to(self.model, device)
        self.device = device
        return self

    def __call__(self, inputs: Mapping[str, Any], debug: int = 0) -> dict[str, Tensor]:
        """Inputs are tensors, arrays or lists. A dynamic axis takes any size, a symbolic one too.

        The outputs are lazy if a gradient could be asked of them. Otherwise this is `run`.
        """
        if debug:
            raise NotImplementedError("ONNX: debug= is not supported; Context(DEBUG=2) prints each kernel")
        tensors = [x for x in inputs.values() if isinstance(x, Tensor)]
        has_targets = self._weights is not None or any(x.is_floating_point() for x in tensors)
        is_symbolic = not all(isinstance(size, int) for x in tensors for size in x.shape)
        is_lazy = is_symbolic or (has_targets and not NO_GRAD)
        return self.through(_core.onnx_apply if is_lazy else _core.onnx_run, inputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Computes the outputs now. Sizes that come again replay a recorded plan."""
        return self.through(_core.onnx_run, inputs)

    def through(self, function: Callable[..., Sequence[Tensor]], inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        names = [name for name in inputs if name in self.graph_inputs or _core.onnx_find_input(self.model, name) >= 0]
        if len(names) < len(inputs) and self.has_more_inputs_than(len(names)):
            unknown = ", ".join(str(name) for name in inputs if name not in names)
            missing = [name for name in self.graph_inputs if name not in inputs]
            if not missing:  # which is the more useful error
                raise _core.BadValueError(f"ONNX: the model has no input {unknown}, and would use a stored default")
        outputs = function(self.model, names, [self.as_tensor(name, inputs[name]) for name in names])
        return dict(zip(self.graph_outputs, outputs))

    def has_more_inputs_than(self, count: int) -> bool:
        """Those with a stored default included."""
        try:
            self.port(count, False)
        except IndexError:
            return False
        return True

    def as_tensor(self, name: str, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if not hasattr(value, "dtype"):
            dtype, plain = self.port(_core.onnx_find_input(self.model, name), False).dtype, Tensor(value, self.device)
            is_checked = dtype is None or (dtypes.is_int(dtype) and plain.numel() != 0)  # as it is converted
            return plain if is_checked else Tensor(value, self.device, dtype)
        if value.dtype.isbuiltin != 1 and value.dtype.name in NARROW_FLOATS:
            return Tensor(value.tobytes(), self.device, NARROW_FLOATS[value.dtype.name]).reshape(value.shape)
        return Tensor(value if value.shape else value.__array__(), self.device)
