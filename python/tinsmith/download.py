"""Downloads, cached on disk."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path
    from typing import Any

PUBLIC_HEADERS = ("user-agent", "range", "accept", "accept-encoding", "accept-language")


def cache_folder() -> Path:
    from pathlib import Path

    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tinsmith"


def fetch(
    url: str,
    name: str | os.PathLike[str] | None = None,
    subdir: str | None = None,
    gunzip: bool = False,
    allow_caching: bool = True,
    headers: dict[str, str] | None = None,
    sha256: str | None = None,
) -> Path:
    """Downloads `url`, unless that was done before, and returns the file's path. A local path is returned as it is.

    `name` is the file's name in the cache, or a path of its own. `sha256` is checked against the file as stored.
    Credentials in `headers` do not follow a redirect to another origin.
    """
    import hashlib
    from pathlib import Path

    if url.startswith(("/", ".")):
        return Path(url)
    if name is not None and (isinstance(name, os.PathLike) or "/" in name):
        path = Path(name)
    else:
        name = name or hashlib.sha256(url.encode()).hexdigest()[:32]
        path = cache_folder() / "downloads" / (subdir or "") / (name + (".gunzip" if gunzip else ""))
    if not (allow_caching and path.is_file() and (sha256 is None or _digest(path) == sha256)):
        _download(url, path, gunzip, headers or {}, sha256)
    return path


def _digest(path: Path) -> str:
    import hashlib

    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _open(url: str, headers: dict[str, str]) -> Any:
    """Any header may hold a credential, so a redirect to another origin keeps only those that are known not to."""
    import urllib.parse
    import urllib.request

    def origin(url: str) -> tuple[str, str | None, int | None]:
        parts = urllib.parse.urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, request: Any, *reply: Any) -> Any:
            onward: Any = super().redirect_request(request, *reply)
            old, new = origin(request.full_url), origin(onward.full_url)
            if old != new and (old, new) != (("http", old[1], 80), ("https", old[1], 443)):
                onward.headers = {name: text for name, text in onward.headers.items() if name.lower() in PUBLIC_HEADERS}
            return onward

    request = urllib.request.Request(url, headers={"User-Agent": "tinsmith", **headers})
    return urllib.request.build_opener(Redirects).open(request, timeout=30)


def _download(url: str, path: Path, gunzip: bool, headers: dict[str, str], sha256: str | None) -> None:
    """`path` appears only when it is whole."""
    import gzip
    import tempfile

    from .progress import tqdm

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, _open(url, headers) as reply:
        partial = path.parent / folder / "partial"
        expected = 0 if gunzip else int(reply.headers.get("Content-Length", 0))
        source = gzip.GzipFile(fileobj=reply) if gunzip else reply
        with partial.open("wb") as file, tqdm(desc=url, total=expected, unit="B", unit_scale=True, disable=None) as bar:
            while block := source.read(1 << 16):
                bar.update(file.write(block))
        if partial.stat().st_size < expected:
            raise RuntimeError(f"fetch: {url} ended after {partial.stat().st_size} of {expected} bytes")
        if sha256 is not None and _digest(partial) != sha256:
            raise RuntimeError(f"fetch: {url} has SHA-256 {_digest(partial)}, and not {sha256}")
        partial.replace(path)
