"""Paths in Google Cloud Storage, and what its failures mean to a user."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from etils import epath
from etils.epath import gpath

from gshard_moe.errors import RunError, UserError

PREFIX = "gs://"

_CLIENTS = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.", "requests.")
_DENIED = re.compile(r"^Forbidden: |, 401$")  # as gcsfs words them

# Orbax and JAX reach buckets through `epath`, which would take TensorFlow's client if it is there.
os.environ["EPATH_USE_TF"] = "0"
# The experimental class would ask over gRPC what kind each bucket is. Only zonal ones need that.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
# A client would keep listings for ever, and miss what other processes and TensorStore write.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


class BucketPath(gpath.PosixGPath):
    """A file that is opened is fetched in parts, which may be of two versions. These are not."""

    def read_bytes(self) -> bytes:
        return _client().cat_file(str(self))

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        _client().pipe_file(str(self), data)
        return len(data)


def is_in_bucket(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).startswith(PREFIX)


def bucket_path(name: str) -> BucketPath:
    """Refuses a bucket that does not exist, in which every file would merely seem missing."""
    _require_bucket(name.removeprefix(PREFIX).partition("/")[0])
    return BucketPath(name)


def version(path: BucketPath) -> str | None:
    """Changes with every write. None if no such file can be seen."""
    try:
        return _client().info(str(path)).get("generation")
    except OSError as error:
        # To a reader who may not list it, a bucket says "forbidden" of a missing file.
        if isinstance(error, FileNotFoundError) or _DENIED.search(str(error)):
            return None
        raise


def upload(local: Path, target: epath.Path) -> None:
    """A file, or all that a folder holds."""
    for path in sorted(local.rglob("*")) if local.is_dir() else [local]:
        if path.is_file():
            _client().put_file(str(path), str(target / path.relative_to(local)))


@contextlib.contextmanager
def explaining_buckets() -> Iterator[None]:
    """Explains a bucket's errors. Where retrying can help, the client has done so for 30 s."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if "gcsfs" not in sys.modules:  # no bucket was used, and other code shares its libraries
            raise
        reason = " ".join(str(error).split()).removesuffix(".")
        is_of_client = type(error).__module__.startswith(_CLIENTS)
        if (is_of_client or type(error) is OSError) and _DENIED.search(reason):
            raise UserError(
                f"The bucket denies access: {reason}. Check its name and your credentials. "
                "A workdir needs the role Storage Object User."
            ) from None
        if is_of_client:
            raise RunError(
                f"The bucket does not answer: {reason}. Finished checkpoints are whole. Check the "
                "network, and run the same command."
            ) from None
        raise


@functools.cache
def _require_bucket(bucket: str) -> None:
    missing = UserError(f"There is no bucket {PREFIX}{bucket}. Check the name, or create it.")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]+[a-z0-9]", bucket):
        raise missing
    with explaining_buckets():
        try:
            _client().call("GET", "b/{}/o", bucket, maxResults=1)
        except FileNotFoundError:
            raise missing from None
        except OSError as error:
            if not _DENIED.search(str(error)):  # its files may be open to us all the same
                raise


def _client() -> Any:
    return fsspec.filesystem("gcs")
