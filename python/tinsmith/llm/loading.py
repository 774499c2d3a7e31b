"""Reading a tokenizer's settings."""

import json
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def require(settings: dict[str, Any], **allowed: tuple[Any, ...]) -> None:
    for name, values in allowed.items():
        if settings.get(name, values[0]) not in values:
            raise ValueError(f"{name} is {settings[name]}, and only these are supported: {', '.join(map(str, values))}")
