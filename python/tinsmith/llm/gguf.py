"""GGUF files, as tinygrad's programs read them."""

import json
import os
from contextlib import suppress
from typing import Any

from .. import Tensor, _core, dtypes
from ..nn.state import load_archive, names_in


def _on_default_device(archive: _core.Object, name: str) -> Tensor:
    stored, kind = _core.archive_get_stored(archive, name).to(None), _core.archive_type(archive, name)
    # Values that depend on a pending copy are stored once they are used again, so blocks do not wait to be copied.
    return _core.dequantize(stored.realize(), kind) if stored.dtype == dtypes.uint8 and kind != "U8" else stored


def _exact(archive: _core.Object, key: str, value: Any, index: int = 0) -> Any:
    """Puts back the numbers that JSON cannot hold."""
    if isinstance(value, list):
        return [each if isinstance(each, str) else _exact(archive, key, each, i) for i, each in enumerate(value)]
    if value is None:
        return _core.archive_float(archive, key, index)
    if isinstance(value, float) and value >= 2**63:
        with suppress(TypeError):  # it is a float in the file too
            return _core.archive_uint(archive, key, index)
    return value


def gguf_load(
    tensor: "Tensor | str | os.PathLike[str]", mmap: bool = False
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of a GGUF file, given as a path or as a tensor of its bytes.

    The tensors are on the default device. The blocks of quantized ones go there at once, and come as lazy float32
    values, which take memory only once they are realized. A split model is read whole, from the path of any part.
    With `mmap`, tensors on the CPU stay in the file, which must then not be overwritten while they live.
    """
    archive = load_archive(tensor, mmap)
    metadata = {key: _exact(archive, key, x) for key, x in json.loads(_core.archive_metadata(archive)).items()}
    return metadata, {name: _on_default_device(archive, name) for name in names_in(archive)}
