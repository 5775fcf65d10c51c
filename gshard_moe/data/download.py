"""Fetching URLs and objects in buckets into the cache."""

import hashlib
import http.client
import logging
import shutil
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from etils import epath

from gshard_moe.data.cache import cached
from gshard_moe.errors import UserError

log = logging.getLogger(__name__)


def is_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def local_copy(path: str, checksums: Mapping[str, str]) -> Path | None:
    """The file at a path or URL, or None if there is none. `checksums` go by file name."""
    if path.startswith("gs://"):
        return _from_bucket(epath.Path(path))
    if not is_url(path):
        return Path(path) if Path(path).is_file() else None
    name = Path(urllib.parse.urlsplit(path).path).name or "file"
    expected = checksums.get(name)
    try:
        return (
            cached("downloads", [path, expected], lambda e: _fetch(path, e / name, expected)) / name
        )
    except (
        urllib.error.URLError,
        http.client.HTTPException,
        ConnectionError,
        TimeoutError,
    ) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:
            return None
        raise UserError(
            f"Could not download {path}: {getattr(error, 'reason', error)}. "
            "Try again, or point the config at a local copy with --set."
        ) from None


def _from_bucket(path: epath.Path) -> Path | None:
    if not path.exists():
        return None
    stat = path.stat()
    key = [str(path), stat.length, stat.mtime]
    return cached("downloads", key, lambda entry: path.copy(entry / path.name)) / path.name


def _fetch(url: str, target: Path, expected: str | None) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, target.open("wb") as file:
        log.info("Downloading %s", url)
        shutil.copyfileobj(response, file)
        if response.length:
            raise http.client.IncompleteRead(b"", response.length)
    with target.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if expected and found != expected.lower():
        raise UserError(
            f"{url} has SHA-256 {found}, but data.checksums expects {expected}. "
            "If the file was meant to change, correct the checksum."
        )
