"""GGUF files, as tinygrad's programs read them."""

import json
import os
from typing import Any

from .. import Tensor, _core
from ..nn.state import load_archive, tensors_of


def gguf_load(tensor: "Tensor | str | os.PathLike[str]") -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of a GGUF file, given as a path or as a tensor of its bytes.

    Quantized tensors come as lazy float32 values, which take memory only once they are realized.
    """
    archive = load_archive(tensor)
    return json.loads(_core.archive_metadata(archive)), {name: x.to(None) for name, x in tensors_of(archive).items()}
