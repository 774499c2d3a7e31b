"""GGUF files, as tinygrad's programs read them."""

import json
import os
from typing import Any

from .. import Tensor, _core
from ..nn.state import load_archive
from .loading import read_weights


def gguf_load(tensor: "Tensor | str | os.PathLike[str]") -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of a GGUF file, given as a path or as a tensor of its bytes.

    The tensors are on the default device. Quantized ones come as lazy float32 values of their blocks, and take more
    memory than those only once they are realized.
    """
    archive = load_archive(tensor)
    tensors = {name: w.values() if w.quantization else w.stored for name, w in read_weights(archive).items()}
    return json.loads(_core.archive_metadata(archive)), tensors
