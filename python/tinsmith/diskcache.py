"""Python values that a program keeps on disk from one run to the next."""

from __future__ import annotations

import functools
import os

from .context import setting
from .download import cache_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path
    from typing import Any


def place_of(table: str, key: Any) -> Path:
    import hashlib

    name = repr((table, sorted(key.items()) if isinstance(key, dict) else key))
    return cache_folder() / "values" / hashlib.sha256(name.encode()).hexdigest()


def diskcache_get(table: str, key: Any) -> Any:
    """What was put under `key`, which is text, a number or a dict of those; or None."""
    import pickle

    if not setting("CACHELEVEL"):
        return None
    try:
        with place_of(table, key).open("rb") as file:
            is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()  # loading a pickle runs code
            return pickle.load(file) if is_ours else None
    except FileNotFoundError:
        return None


def diskcache_put(table: str, key: Any, val: Any, prepickled: bool = False) -> Any:
    """Keeps `val`, unless CACHELEVEL is 0, and returns it."""
    import pickle
    import tempfile

    if setting("CACHELEVEL"):
        path, data = place_of(table, key), val if prepickled else pickle.dumps(val)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(data)
        os.replace(file.name, path)
    return val


def diskcache(func: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the results of `func` on disk, by its name and its arguments."""
    import pickle

    @functools.wraps(func)
    def cached(*args: Any, **kwargs: Any) -> Any:
        table, key = f"{func.__module__}.{func.__qualname__}", pickle.dumps((args, kwargs)).hex()
        known = diskcache_get(table, key)
        return diskcache_put(table, key, func(*args, **kwargs)) if known is None else known

    return cached


def diskcache_clear() -> None:
    """Deletes these values and the compiled kernels that are cached on disk. Downloads stay."""
    for path in (*cache_folder().glob("[0-9a-f]" * 32), *cache_folder().glob("values/*")):
        path.unlink(missing_ok=True)
