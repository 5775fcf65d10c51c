"""Local copies of URLs, objects in buckets, and members of zip files."""

import hashlib
import http.client
import logging
import os
import re
import shutil
import ssl
import string
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from etils import epath

from gshard_moe.cache import cached, entry_path
from gshard_moe.data.files import archives
from gshard_moe.data.files.lines import file_stamp
from gshard_moe.errors import UserError

log = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 4)

_NETWORK_ERRORS = (
    ssl.SSLError,
    urllib.error.URLError,
    http.client.HTTPException,
    ConnectionError,
    TimeoutError,
)


def is_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def is_downloaded(url: str, checksums: Mapping[str, str]) -> bool:
    url, _ = split_archive(url)
    return is_url(url) and entry_path("downloads", [url, checksums.get(_file_name(url))]).is_dir()


def _file_name(url: str) -> str:
    return Path(urllib.parse.urlsplit(url).path).name or "file"


def split_archive(path: str) -> tuple[str, str | None]:
    """`a.zip/b` is the file `b` in `a.zip`."""
    match = re.fullmatch(r"(.*?[^/]/[^/]*\.zip|/?[^/]*\.zip)/(.*)", path, re.IGNORECASE)
    return (match[1], match[2]) if match and not os.path.isdir(match[1]) else (path, None)


def local_copy(path: str, checksums: Mapping[str, str]) -> Path | None:
    """The file at a path or URL, or None if there is none. `checksums` go by file name."""
    path, member = split_archive(path)
    if path.startswith("gs://"):
        found = _from_bucket(epath.Path(path))
    elif is_url(path):
        found = _from_url(path, checksums)
    else:
        found = Path(path) if Path(path).is_file() else None
    return _from_archive(found, member) if found and member else found


def _from_archive(archive: Path, member: str) -> Path | None:
    def unpack(folder: Path) -> None:
        with (folder / name).open("wb") as file:
            file.writelines(archives.read_chunks(archive, member))

    if member not in archives.members(archive):
        return None
    name = Path(member).name
    return cached("unpacked", [file_stamp(archive), member], unpack) / name


def _from_bucket(path: epath.Path) -> Path | None:
    if not path.exists():
        return None
    stat = path.stat()
    key = [str(path), stat.length, stat.mtime]
    return cached("downloads", key, lambda entry: path.copy(entry / path.name)) / path.name


def _from_url(url: str, checksums: Mapping[str, str]) -> Path | None:
    name = _file_name(url)
    expected, waits = checksums.get(name), list(RETRY_SECONDS)
    while True:
        try:
            return (
                cached("downloads", [url, expected], lambda e: _fetch(url, e / name, expected))
                / name
            )
        except _NETWORK_ERRORS as error:
            status, reason = getattr(error, "code", 500), getattr(error, "reason", error)
            if status == 404:
                return None
            if not waits or (status < 500 and status not in (408, 429)):
                raise UserError(
                    f"Could not download {url}: {reason}. "
                    "Try again, or point the config at a local copy with --set."
                ) from None
            log.info("Could not download %s: %s. Trying again.", url, reason)
            time.sleep(waits.pop(0))


def _fetch(url: str, target: Path, expected: str | None) -> None:
    quoted = urllib.parse.quote(url, safe=string.punctuation)  # spaces and accents
    with urllib.request.urlopen(quoted, timeout=60) as response, target.open("wb") as file:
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
