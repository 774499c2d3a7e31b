"""Reads PyTorch's checkpoints, in the zip format and the two older ones, without PyTorch or running their code.

A checkpoint is a pickle, which may name any function to call. Here a name leads only to the few rebuilders below, or to
an inert placeholder. Tensors are views of storages, whose bytes lie outside the pickle.
"""

import io
import pickle
import struct
import tarfile
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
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
# The struct module's letter for each of NumPy's types of number.
NUMPY_FORMATS = dict(zip("b1 i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split(), "?bBhHiIqQefd"))
# These only hold what they are given, and no attribute can be set on them.
PLAIN_TYPES: dict[tuple[str, str], type] = {
    **{("collections", kind.__name__): kind for kind in (OrderedDict, defaultdict, deque)},
    **{("builtins", kind.__name__): kind for kind in (int, float, complex, list, tuple, dict, set, frozenset)},
    ("builtins", "long"): int,
    ("torch", "Size"): tuple,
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


def rebuild_scalar(dtype: Any, data: bytes) -> Any:
    """A NumPy number as a Python one. `dtype` is a placeholder, made from the type's name and then its byte order."""
    if dtype.arguments[0] not in NUMPY_FORMATS:
        return Placeholder(dtype, data)
    return struct.unpack((">" if dtype.state[1] == ">" else "<") + NUMPY_FORMATS[dtype.arguments[0]], data)[0]


class OldParameter(Tensor):
    """Before PyTorch 0.4 a parameter was made first and given its tensor later. It then is a plain Tensor."""

    def __init__(self, *arguments: Any) -> None:
        if arguments:
            _core.adopt(self, arguments[0])

    def __setstate__(self, state: Any) -> None:
        _core.adopt(self, state[0])
        self.__class__ = Tensor  # type: ignore[assignment]


VALUE_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "Counter"): Counter,
    ("builtins", "bytes"): lambda: b"",
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),  # how pickle's protocol 2 spells bytes
    ("numpy.core.multiarray", "scalar"): rebuild_scalar,
    ("numpy._core.multiarray", "scalar"): rebuild_scalar,
}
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
        """Without `read_storage`, the storages are left empty."""
        super().__init__(stream, encoding="utf-8")
        self.read_storage = read_storage
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever this returns, so nothing that outlives the load is handed out.
        key = ("builtins" if module == "__builtin__" else module, name)
        if key in PLAIN_TYPES:
            return PLAIN_TYPES[key]
        if key in VALUE_BUILDERS:
            return lambda *arguments: VALUE_BUILDERS[key](*arguments)
        if module.partition(".")[0] == "torch":
            if name in STORAGE_TYPES or name in TENSOR_TYPES:
                return name
            if name in REBUILDERS:
                return lambda *arguments: REBUILDERS[name](*arguments)
            if name.endswith("Storage") or name.startswith("_rebuild"):
                raise ValueError(f"{module}.{name} is not supported")
            if name in ("Parameter", "Variable"):
                return type(name, (OldParameter,), {})
        return type(name, (Placeholder,), {"__module__": module})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the older format names a class this way
            return identity[1]
        _, type_name, key, _, count, *view = identity
        dtype = STORAGE_TYPES[type_name]
        if key not in self.storages:
            self.storages[key] = (
                values_of(self.read_storage(key), dtype, count)
                if self.read_storage
                else Tensor.empty(count, dtype=dtype)
            )
        return part_of(self.storages[key], *view[0][1:]) if any(view) else self.storages[key]


def part_of(storage: Tensor, offset: int, count: int) -> Tensor:
    """Before PyTorch 1.0 a storage could be a view of another."""
    return storage.shrink(((offset, offset + count),))


def values_of(data: bytes, dtype: DType, count: int) -> Tensor:
    if len(data) != count * dtype.itemsize:
        raise ValueError(f"a storage has {len(data)} bytes, where {count * dtype.itemsize} are due")
    return Tensor(data, dtype=dtypes.uint8).bool() if dtype == dtypes.bool else Tensor(data, dtype=dtype)


def read_zip(stream: IO[bytes]) -> Any:
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            member.CRC = member.CRC or None  # type: ignore[assignment]  # PyTorch can be told to leave them out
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
    start, survey = stream.tell(), Reader(stream)
    survey.load()  # for the storages' types, without which their data cannot be told apart
    data = {key: read_counted(stream, survey.storages[key].dtype) for key in Reader(stream).load()}
    if data.keys() != survey.storages.keys():
        raise ValueError("a storage has no data")
    stream.seek(start)
    return Reader(stream, data.pop).load()


def read_integers(stream: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", stream.read(8 * count))


def read_counted(stream: IO[bytes], dtype: DType) -> bytes:
    """A number of elements, and their bytes."""
    size = read_integers(stream, 1)[0] * dtype.itemsize
    if len(data := stream.read(size)) != size:
        raise ValueError(f"a storage has {len(data)} bytes, where {size} are due")
    return data


class TarReader(Reader):
    """The oldest format has a file of storages, one of tensors, and a pickle that names those by number."""

    def __init__(self, archive: Any) -> None:
        super().__init__(archive.extractfile("pickle"))
        self.objects: dict[int, Tensor] = {}
        self.read_storages(archive.extractfile("storages"))
        self.read_tensors(archive.extractfile("tensors"))

    def read_storages(self, stream: IO[bytes]) -> None:
        for _ in range(Reader(stream).load()):
            key, _, type_name = Reader(stream).load()
            dtype = STORAGE_TYPES[type_name]
            data = read_counted(stream, dtype)
            self.objects[key] = values_of(data, dtype, len(data) // dtype.itemsize)
        for key, whole, offset, count in Reader(stream).load():
            self.objects[key] = part_of(self.objects[whole], offset, count)

    def read_tensors(self, stream: IO[bytes]) -> None:
        for _ in range(Reader(stream).load()):
            key, storage, _ = Reader(stream).load()
            rank = struct.unpack("<i4x", stream.read(8))[0]
            shape, strides, (offset,) = (read_integers(stream, count) for count in (rank, rank, 1))
            self.objects[key] = rebuild_tensor(self.objects[storage], offset, shape, strides)

    def persistent_load(self, identity: Any) -> Any:
        return identity[0] if isinstance(identity, tuple) else self.objects[int(identity)]  # a tuple names a class


def read_tar(stream: IO[bytes]) -> Any:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        return TarReader(archive).load()


def read_checkpoint(stream: IO[bytes]) -> Any:
    """What torch.save wrote to `stream`, with Tensors for its tensors."""
    start = stream.read(512)
    stream.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("torch_load: this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    formats = [(0, b"PK", read_zip), (0, b"\x80", read_legacy), (257, b"ustar", read_tar)]
    read = next((read for place, mark, read in formats if start.startswith(mark, place)), None)
    if read is None:
        raise ValueError("torch_load: this is not a PyTorch checkpoint")
    try:
        return read(stream)
    except Exception as error:  # a damaged pickle may raise anything
        raise ValueError(f"torch_load: cannot read the checkpoint: {error}") from error
