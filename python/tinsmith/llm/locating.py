"""Finds a model's files, on this machine or on Hugging Face."""

import os
import re
from pathlib import Path

SMALL_FILES = ["config.json", "generation_config.json", "*token*.json", "chat_template.jinja"]


def locate(model: str | os.PathLike[str], weights: bool = True) -> Path:
    """The file or folder called `model`, or else the folder of the Hugging Face model of that name, downloaded."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if not isinstance(model, str) or path.suffix == ".gguf" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise FileNotFoundError(f"there is no file or folder {model}")
    from huggingface_hub import snapshot_download  # an optional extra

    return Path(snapshot_download(model, allow_patterns=SMALL_FILES + ["model*.safetensors*"] * weights))
