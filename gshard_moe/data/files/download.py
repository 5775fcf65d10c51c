"""Finding the file at a path or URL. What a URL names is downloaded into the cache."""

import contextlib
import contextvars
import logging
import os
import re
import ssl
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gshard_moe.data.files import archives
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.stand_ins import refuse_stand_in
from gshard_moe.errors import RunError, UserError
from gshard_moe.storage import buckets
from gshard_moe.storage.cache import cached, entry_path
from gshard_moe.storage.objects import Blob

log = logging.getLogger(__name__)

RETRIES = 3

_IN_ARCHIVE = re.compile(f"{archives.ARCHIVE_SUFFIX}/", re.IGNORECASE)
_WORTH_RETRYING = (408, 429)  # and the server's own errors
_MISSING = (403, 404)  # a bucket answers 403 to a client that may not list it
_CACHED_ONLY = contextvars.ContextVar("cached_only", default=False)


class _Refused(Exception):
    """An HTTP status that another try would not change. Pooch retries its own kinds of error."""


def is_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def is_downloaded(url: str, checksums: Mapping[str, str]) -> bool:
    url, _ = split_archive(url)
    return is_url(url) and entry_path("downloads", [url, checksums.get(_file_name(url))]).is_dir()


@contextlib.contextmanager
def cached_only() -> Iterator[None]:
    """Within the block nothing is downloaded: a URL that is not cached counts as missing."""
    token = _CACHED_ONLY.set(True)
    try:
        yield
    finally:
        _CACHED_ONLY.reset(token)


def _file_name(url: str) -> str:
    return Path(urllib.parse.urlsplit(url).path).name or "file"


def split_archive(path: str) -> tuple[str, str | None]:
    """Splits `a.zip/b` into the archive `a.zip` and its member `b`."""
    # `.zip` is also a top-level domain.
    start = match.end() if (match := re.match(r"\w+://[^/]*", path)) else 0
    for found in _IN_ARCHIVE.finditer(path, start):
        if not os.path.isdir(archive := path[: found.end() - 1]):
            return archive, path[found.end() :].removeprefix("./")
    return path, None


def find_file(name: str, checksums: Mapping[str, str]) -> File | None:
    """The file at a path or URL, or None if there is none. `checksums` go by file name."""
    path, member = split_archive(name)
    blob = None
    if not is_url(path):
        blob = Blob.find(path)
    elif not _CACHED_ONLY.get() or is_downloaded(path, checksums):
        copy = _from_url(path, checksums)
        blob = Blob.local(copy) if copy else None
    if not blob or (member and not archives.has_member(blob, member)):
        return None
    return File(name, blob, member or None)


def missing(name: str) -> str:
    """How to name a file that was not found. A server may only have refused to show it."""
    return f"{name} (or no right to read it)" if "://" in name else name


def from_bucket(name: str) -> Path | None:
    """A local copy of the object's current version, or None if there is no such object."""
    path = buckets.bucket_path(name)
    if not (blob := Blob.find(name)):
        return None
    with buckets.explaining_buckets():
        entry = cached("downloads", blob, lambda new: path.copy(new / path.name))
    return entry / path.name


def _from_url(url: str, checksums: Mapping[str, str]) -> Path | None:
    name = _file_name(url)
    expected = checksums.get(name)
    try:
        entry = cached("downloads", [url, expected], lambda new: _fetch(url, new, name, expected))
    except _Refused as refusal:
        status, reason = refusal.args
        if status in _MISSING:
            return None
        raise UserError(_failure(url, reason)) from None
    return entry / name


def _fetch(url: str, folder: Path, name: str, expected: str | None) -> None:
    import pooch  # these take a while to load
    import requests

    def announce(response: requests.Response, **_: Any) -> None:
        if response.status_code == 200:
            log.info("Downloading %s", url)

    trusted = ssl.get_default_verify_paths()  # the system's authorities, such as a company's own
    over_http = pooch.HTTPDownloader(
        timeout=60,
        headers={"Accept-Encoding": "identity"},  # the bytes that the checksum is of
        verify=os.environ.get("REQUESTS_CA_BUNDLE") or trusted.cafile or trusted.capath or True,
        hooks={"response": announce},
    )

    def download(*arguments: Any) -> None:
        try:
            over_http(*arguments)
        except requests.HTTPError as error:
            response: Any = error.response
            if response.status_code < 500 and response.status_code not in _WORTH_RETRYING:
                raise _Refused(response.status_code, response.reason) from None
            raise

    pooch.get_logger().setLevel(logging.WARNING)
    files = pooch.Pooch(folder, "", {name: expected}, {name: url}, retry_if_failed=RETRIES)
    try:
        files.fetch(name, downloader=download)
    except requests.RequestException as error:
        is_wrong = isinstance(error, ValueError | requests.exceptions.SSLError)
        raise (UserError if is_wrong else RunError)(_failure(url, error)) from None
    except ValueError as error:
        reason = str(error).partition(". Deleted")[0]
        raise UserError(
            f"{url}: {reason}. If the file was meant to change, correct data.checksums."
        ) from None
    with (folder / name).open("rb") as file:  # checked here, so that no error page is cached
        refuse_stand_in(url, file.read(8192))


def _failure(url: str, reason: object) -> str:
    return (
        f"Could not download {url}: {reason}. "
        "Try again, or point the config at a local copy with --set."
    )
