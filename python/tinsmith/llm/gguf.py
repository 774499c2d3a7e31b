"""GGUF files, as tinygrad's programs read them."""

import json
import os
from typing import Any

from .. import Tensor, _core
from ..nn.state import load_archive, names_in


def _on_default_device(archive: _core.Object, name: str) -> Tensor:
    stored, kind = _core.archive_get_stored(archive, name).to(None), _core.archive_type(archive, name)
    # Values that depend on a pending copy are stored once they are used again, so blocks do not wait to be copied.
    return _core.dequantize(stored.realize(), kind) if kind[0] == "Q" else stored


def gguf_load(
    tensor: "Tensor | str | os.PathLike[str]", mmap: bool = False
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of a GGUF file, given as a path or as a tensor of its bytes.

    The tensors are on the default device. The blocks of quantized ones go there at once, and come as lazy float32
    values, which take memory only once they are realized. A split model is read whole, from the path of any part.
    With `mmap`, tensors on the CPU stay in the file, which must then not be overwritten while they live.
    """
    archive = load_archive(tensor, mmap)
    metadata = json.loads(_core.archive_metadata(archive))
    return metadata, {name: _on_default_device(archive, name) for name in names_in(archive)}
