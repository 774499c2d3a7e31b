"""Reads PyTorch's checkpoints, in the zip format and the older one, with no PyTorch and without running their code.

A checkpoint is a pickle, which may name any function to call. Here a name leads only to the few rebuilders below, or to
an inert placeholder. Tensors are views of storages, whose bytes lie outside the pickle.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

from .. import _core
from ..dtype import DType, dtypes
from ..tensor import Tensor

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {
    "BoolStorage": dtypes.bool,
    "ByteStorage": dtypes.uint8,
    "CharStorage": dtypes.int8,
    "ShortStorage": dtypes.int16,
    "IntStorage": dtypes.int32,
    "LongStorage": dtypes.int64,
    "HalfStorage": dtypes.float16,
    "BFloat16Storage": dtypes.bfloat16,
    "FloatStorage": dtypes.float32,
    "DoubleStorage": dtypes.float64,
    "UntypedStorage": dtypes.uint8,
}
# Newer types have no storage class: the tensor names its dtype.
TENSOR_TYPES = {
    "uint16": dtypes.uint16,
    "uint32": dtypes.uint32,
    "uint64": dtypes.uint64,
    "float8_e4m3fn": dtypes.fp8e4m3,
    "float8_e5m2": dtypes.fp8e5m2,
    "float8_e4m3fnuz": dtypes.fp8e4m3fnuz,
    "float8_e5m2fnuz": dtypes.fp8e5m2fnuz,
}


class Placeholder:
    """Stands for an object whose class or function the checkpoint names. It only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", []).append((key, value))

    def append(self, value: Any) -> None:
        self[None] = value


def rebuild_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    if rest and isinstance(rest[-1], dict) and rest[-1].get("neg"):
        storage = -storage
    return _core.as_strided(storage, shape, strides, offset)


def rebuild_typed_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return rebuild_tensor(storage.bitcast(TENSOR_TYPES[rest[2]]), offset, shape, strides)


REBUILDERS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor": rebuild_tensor,
    "_rebuild_tensor_v2": rebuild_tensor,
    "_rebuild_tensor_v3": rebuild_typed_tensor,
    "_rebuild_parameter": lambda tensor, *rest: tensor,
    "_rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "_rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
}


class Reader(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], read_storage: Callable[[str], bytes] | None = None) -> None:
        """Without `read_storage`, the storages are left empty for the caller to fill."""
        super().__init__(stream, encoding="utf-8")
        self.read_storage = read_storage
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever this returns, so nothing that outlives the load is handed out.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] == "torch":
            if name in STORAGE_TYPES or name in TENSOR_TYPES:
                return name
            if name in REBUILDERS:
                return lambda *arguments: REBUILDERS[name](*arguments)
            if name.endswith("Storage") or name.startswith("_rebuild"):
                raise ValueError(f"{module}.{name} is not supported")
        if name == "Size" and module == "torch":
            return tuple
        return type(name, (Placeholder,), {"__module__": module})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the older format names a class this way
            return identity[1]
        _, type_name, key, _, count = identity[:5]
        dtype = STORAGE_TYPES[type_name]
        if key not in self.storages:
            self.storages[key] = (
                values_of(self.read_storage(key), dtype, count)
                if self.read_storage
                else Tensor.empty(count, dtype=dtype)
            )
        return self.storages[key]


def values_of(data: bytes, dtype: DType, count: int) -> Tensor:
    if len(data) != count * dtype.itemsize:
        raise ValueError(f"a storage has {len(data)} bytes, where {count * dtype.itemsize} are due")
    return Tensor(data, dtype=dtypes.uint8).bool() if dtype == dtypes.bool else Tensor(data, dtype=dtype)


def read_zip(stream: IO[bytes]) -> Any:
    with zipfile.ZipFile(stream) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
            raise ValueError("big-endian checkpoints are not supported")
        pickled = io.BytesIO(archive.read(f"{folder}/data.pkl"))
        return Reader(pickled, lambda key: archive.read(f"{folder}/data/{key}")).load()


def read_legacy(stream: IO[bytes]) -> Any:
    """Five pickles (a magic number, a version, the host, the contents, the storages' keys), and then the storages."""
    if Reader(stream).load() != LEGACY_MAGIC:
        raise ValueError("it is not a PyTorch checkpoint")
    Reader(stream).load()
    if not Reader(stream).load()["little_endian"]:
        raise ValueError("big-endian checkpoints are not supported")
    reader = Reader(stream)
    contents = reader.load()
    for key in Reader(stream).load():
        storage = reader.storages.pop(key)
        count = int.from_bytes(stream.read(8), "little")
        storage.assign(values_of(stream.read(storage.nbytes()), storage.dtype, count)).realize()
    if reader.storages:
        raise ValueError("a storage has no data")
    return contents


def read_checkpoint(stream: IO[bytes]) -> Any:
    """What torch.save wrote to `stream`, with Tensors for its tensors."""
    start = stream.read(32)
    stream.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("torch_load: this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if not start.startswith((b"PK", b"\x80")):
        raise ValueError("torch_load: this is not a PyTorch checkpoint")
    try:
        return read_zip(stream) if start.startswith(b"PK") else read_legacy(stream)
    except Exception as error:  # a damaged pickle may raise anything
        raise ValueError(f"torch_load: cannot read the checkpoint: {error}") from error
