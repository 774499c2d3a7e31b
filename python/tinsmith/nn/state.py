"""A model's tensors by name, and files of them. Where a function takes a file, that is a path or a tensor of bytes."""

from __future__ import annotations

import functools
import io
import os
import types

from .. import _core, conversion
from ..dtype import dtypes
from ..tensor import Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping
    from typing import Any, TypeVar

    File = Tensor | str | os.PathLike[str]
    Result = TypeVar("Result")

safe_dtypes = {
    "BOOL": dtypes.bool,
    **{f"I{dtype.bitsize}": dtype for dtype in dtypes.sints},
    **{f"U{dtype.bitsize}": dtype for dtype in dtypes.uints},
    **{f"F{dtype.bitsize}": dtype for dtype in (dtypes.float16, dtypes.float32, dtypes.float64)},
    "BF16": dtypes.bfloat16,
    "F8_E4M3": dtypes.fp8e4m3,
    "F8_E5M2": dtypes.fp8e5m2,
}
inverse_safe_dtypes = {dtype: name for name, dtype in safe_dtypes.items()}


def _children(obj: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return zip(obj._fields, obj)
    if isinstance(obj, list | tuple):
        return enumerate(obj)
    if isinstance(obj, dict):
        return [*obj.items(), *getattr(obj, "__dict__", {}).items()]
    if hasattr(type(obj), "_state_children"):
        return obj._state_children()
    return () if isinstance(obj, type | types.ModuleType) else getattr(obj, "__dict__", {}).items()


def _walk(obj: Any, prefix: str, tensor_type: type, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, tensor_type):
        yield prefix.strip("."), obj
    elif id(obj) not in ancestors:
        for name, child in _children(obj):
            yield from _walk(child, f"{prefix}{name}.", tensor_type, (*ancestors, id(obj)))


def get_state_dict(obj: Any, prefix: str = "", tensor_type: type = Tensor) -> dict[str, Tensor]:
    """Every tensor reached from `obj` through attributes, lists, tuples and dicts, under names like "layers.0.bias"."""
    return dict(_walk(obj, prefix, tensor_type, ()))


def get_parameters(obj: Any) -> list[Tensor]:
    """Every tensor reached from `obj`."""
    return list(get_state_dict(obj).values())


class MismatchError(KeyError, ValueError, RuntimeError):
    """A state dict lacks some of a model's tensors, or has them in other shapes."""

    __str__ = ValueError.__str__  # a KeyError would quote the message


class Renamed:
    """An object whose tensors a checkpoint may hold under other names than `get_state_dict` gives."""

    def _stored_names(self, prefix: str, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """Such tensors by their names there, and None for each of the usual names that it is not to have."""
        raise NotImplementedError


def _targets(model: Any, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    targets = get_state_dict(model)
    renamed: dict[str, Tensor | None] = {}
    if targets.keys() != state_dict.keys():
        for place, owner in _walk(model, "", Renamed, ()):
            renamed |= owner._stored_names(f"{place}." if place else "", state_dict)
    if not renamed:
        return targets
    from .migration import as_stored

    return as_stored(targets, renamed, state_dict)


def _check_fit(targets: dict[str, Tensor], state_dict: Mapping[str, Tensor]) -> None:
    problems = []
    if missing := [name for name in targets if name not in state_dict]:
        problems.append(f"Missing from the state dict: {', '.join(missing)}.")
        if unused := [str(name) for name in state_dict if name not in targets]:
            problems.append(f"In the state dict, but not in the model: {', '.join(unused)}.")
    for name, target in targets.items():
        found = state_dict[name].shape if name in state_dict else target.shape
        if found != target.shape and {found, target.shape} != {(), (1,)}:
            problems.append(
                f"Shape mismatch in layer `{name}`: Expected shape {target.shape}, but found {found} in state dict."
            )
    if problems:
        raise MismatchError("\n".join(problems))


def _fit(value: Tensor, target: Tensor) -> Tensor:
    return value if value.shape == target.shape else value.reshape(target.shape)


def load_state_dict(
    model: Any,
    state_dict: dict[str, Tensor],
    strict: bool = True,
    verbose: bool = False,
    consume: bool = False,
    realize: bool = True,
) -> list[Tensor]:
    """Gives the model's tensors the values and dtypes in `state_dict`, and returns those tensors.

    One error, which is a KeyError and a ValueError, names every tensor of the wrong shape and, with `strict`, every
    missing one. The model is then as it was. `consume` removes what was loaded from `state_dict`. `verbose` shows a
    progress bar.
    """
    from ..progress import tqdm  # which is slow to import

    targets = {name: tensor for name, tensor in _targets(model, state_dict).items() if strict or name in state_dict}
    _check_fit(targets, state_dict)
    values = {name: _fit(state_dict[name], tensor) for name, tensor in targets.items()}
    for name, tensor in tqdm(targets.items(), disable=not verbose):
        value = values.pop(name).detach()
        is_split = _core.shard_axis(tensor) >= 0
        tensor.replace(_core.shard_like(value, tensor).clone() if is_split else value.clone(tensor.device))
        if realize:
            tensor.realize()
        if consume:
            del state_dict[name]
    return list(targets.values())


class Stateful:
    """What training resumes from besides the model: an optimizer, a scheduler or a loss scaler."""

    def state_dict(self) -> dict[str, Tensor]:
        """Its own tensors by name, as `safe_save` takes them. They are not copies."""
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        """Takes on the values of an earlier `state_dict`. Other names in it are ignored."""
        load_state_dict(self.state_dict(), state_dict)


def _on_disk(file: File) -> Tensor:
    from ..disk import whole_file

    return file if isinstance(file, Tensor) else whole_file(file, dtypes.uint8)


def accept_filename(func: Callable[[Tensor], Result]) -> Callable[[File], Result]:
    """Lets a function of a tensor of bytes take a path too, whose file is read whole."""
    return functools.wraps(func)(lambda file: func(file if isinstance(file, Tensor) else _on_disk(file).to("CPU")))


def load_archive(file: File, mmap: bool = False) -> _core.Object:
    path: Any = file
    if isinstance(file, Tensor) and not (path := hasattr(file, "whole_path") and file.whole_path()):
        return _core.archive_parse(file.bitcast(dtypes.uint8))
    os.stat(path)  # for Python's own FileNotFoundError
    return _core.archive_map(path) if mmap else _core.archive_load(path)


def names_in(archive: _core.Object) -> list[str]:
    return [_core.archive_name(archive, position) for position in range(_core.archive_count(archive))]


class UnsupportedTensor(Tensor):
    """Stands for a file's tensor of a type that has no dtype, so that the rest can be loaded. Any use is an error."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _load(self) -> None:
        raise NotImplementedError(self._reason)

    def __repr__(self) -> str:
        return f"<{self._reason}>"


def _get(archive: _core.Object, name: str) -> Tensor:
    try:
        return _core.archive_get(archive, name)
    except NotImplementedError as error:
        return UnsupportedTensor(str(error))


def safe_load(fn: File, mmap: bool = False) -> dict[str, Tensor]:
    """The tensors of a safetensors file, on the CPU.

    With `mmap` they stay in the file, and are read as they are used. It must then not be overwritten while they live.
    """
    archive = load_archive(fn, mmap)
    return {name: _get(archive, name) for name in names_in(archive)}


def safe_load_metadata(t: File) -> tuple[Tensor, int, dict[str, Any]]:
    """The bytes of a safetensors file, where its data starts, and its header."""
    import json

    t = _on_disk(t)
    start = 8 + int.from_bytes(t[:8].data(), "little")
    if start > len(t):
        raise ValueError(f"the safetensors header ends at byte {start}, but the file has {len(t)}")
    return t, start, json.loads(bytes(t[8:start].data()))


def safe_save(tensors: dict[str, Tensor], fn: str | os.PathLike[str], metadata: dict[str, Any] | None = None) -> None:
    """Writes a safetensors file, atomically. The format's metadata is text, so other values are stored as JSON."""
    import json

    pairs = ((key, value if isinstance(value, str) else json.dumps(value)) for key, value in (metadata or {}).items())
    _core.safetensors_save(fn, list(tensors), list(tensors.values()), [text for pair in pairs for text in pair])


class TensorIO(io.RawIOBase):
    """A read-only file over a vector of uint8."""

    def __init__(self, t: Tensor) -> None:
        if t.ndim != 1 or t.dtype is not dtypes.uint8:
            raise ValueError(f"TensorIO takes a vector of uint8, but got shape {t.shape} of {t.dtype}")
        self._tensor, self._position = t, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = conversion.to_bytes(self._tensor[self._position : self._position + len(buffer)])
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, len(self._tensor))[whence]
        self._position = min(max(origin + offset, 0), len(self._tensor))
        return self._position

    def write(self, data: Any) -> int:
        raise io.UnsupportedOperation("TensorIO is read-only")


@accept_filename
def tar_extract(t: Tensor) -> dict[str, Tensor]:
    """The files of an uncompressed tar archive, as views of its bytes."""
    import tarfile

    with tarfile.open(fileobj=TensorIO(t), mode="r:") as archive:
        return {file.name: t[file.offset_data : file.offset_data + file.size] for file in archive if file.isreg()}


@accept_filename
def zip_extract(t: Tensor) -> dict[str, Tensor]:
    """The files of a zip archive, as tensors of bytes."""
    import zipfile

    with zipfile.ZipFile(TensorIO(t)) as archive:
        return {file.filename: Tensor(archive.read(file), "CPU") for file in archive.infolist() if not file.is_dir()}


def torch_load(t: File) -> Any:
    """What `torch.save` wrote, with Tensors for its tensors. No code that the file names is run: other objects come as
    inert placeholders."""
    from .torch_file import read_checkpoint

    with io.BufferedReader(TensorIO(t)) if isinstance(t, Tensor) else open(t, "rb") as stream:
        return read_checkpoint(stream)
