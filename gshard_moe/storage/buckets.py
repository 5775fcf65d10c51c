"""Paths in Google Cloud Storage and S3, and what their failures mean to a user."""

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

GCS, S3 = "gs://", "s3://"

_CLIENTS = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.", "requests.", "botocore.")
_DENIED = re.compile(r"^Forbidden: |, 401$|^Unable to locate credentials")  # as clients word them

# Orbax and JAX reach buckets through `epath`, which would take TensorFlow's client if it is there.
os.environ["EPATH_USE_TF"] = "0"
# The experimental class would ask over gRPC what kind each bucket is. Only zonal ones need that.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
# A client would keep listings for ever, and miss what other processes and TensorStore write.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
fsspec.config.conf.setdefault("s3", {})["use_listings_cache"] = False
# A batch is read with a request for each row, and the default is 10 connections.
fsspec.config.conf["s3"].setdefault("config_kwargs", {"max_pool_connections": 100})


class BucketPath(gpath.PosixGPath):
    """A file that is opened is fetched in parts, which may be of two versions. These are not."""

    def read_bytes(self) -> bytes:
        return client(self).cat_file(str(self))

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        client(self).pipe_file(str(self), data)
        return len(data)


def is_in_bucket(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).startswith((GCS, S3))


def bucket_path(name: str) -> BucketPath:
    """Refuses a bucket that does not exist, in which every file would merely seem missing."""
    _require_bucket(split_bucket(name)[0])
    return BucketPath(name)


def split_bucket(name: str) -> tuple[str, str]:
    """Splits `gs://a/b/c` into `gs://a` and `b/c`."""
    scheme, _, rest = name.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


def size_and_version(path: BucketPath) -> tuple[int, str] | None:
    """The version changes with every write. None if no such file can be seen."""
    try:
        info = client(path).info(str(path))
    except OSError as error:
        # To a reader who may not list it, a bucket says "forbidden" of a missing file.
        if isinstance(error, FileNotFoundError) or _is_denial(error):
            return None
        raise
    version = info.get("generation") or info.get("ETag")
    return (info["size"], version) if version else None


def upload(local: Path, target: epath.Path) -> None:
    """A file, or all that a folder holds."""
    for path in sorted(local.rglob("*")) if local.is_dir() else [local]:
        if path.is_file():
            client(target).put_file(str(path), str(target / path.relative_to(local)))


@contextlib.contextmanager
def explaining_buckets() -> Iterator[None]:
    """Explains a bucket's errors. Where retrying can help, the client has done so for 30 s."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if sys.modules.keys().isdisjoint(["gcsfs", "s3fs"]):  # other code shares their libraries
            raise
        reason = " ".join(str(error).split()).removesuffix(".")
        is_of_client = type(error).__module__.startswith(_CLIENTS) or _is_from_s3(error)
        if (is_of_client or type(error) is OSError) and _is_denial(error):
            raise UserError(
                f"The bucket denies access: {reason}. Check its name and your credentials. "
                "On Google Cloud, writing needs the role Storage Object User."
            ) from None
        if is_of_client:
            raise RunError(
                f"The bucket does not answer: {reason}. Finished checkpoints are whole. Check the "
                "network, and run the same command."
            ) from None
        raise


def client(name: str | os.PathLike[str]) -> Any:
    if not os.fspath(name).startswith(S3):
        return fsspec.filesystem("gcs")
    try:
        return fsspec.filesystem("s3")
    except ImportError:
        raise UserError(f"{name} needs s3fs. Install it: pip install '.[s3]'") from None


def _is_from_s3(error: BaseException) -> bool:
    """s3fs turns the errors of its library into those of the system."""
    return isinstance(error, OSError) and type(error.__cause__).__module__.startswith("botocore.")


def _is_denial(error: BaseException) -> bool:
    reason = " ".join(str(error).split()).removesuffix(".")
    return isinstance(error, PermissionError) or bool(_DENIED.search(reason))


@functools.cache
def _require_bucket(bucket: str) -> None:
    missing = UserError(f"There is no bucket {bucket}. Check the name, or create it.")
    name = bucket.partition("://")[2]
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]+[a-z0-9]", name):
        raise missing
    with explaining_buckets():
        try:
            if bucket.startswith(S3):
                client(bucket).call_s3("list_objects_v2", Bucket=name, MaxKeys=1)
            else:
                client(bucket).call("GET", "b/{}/o", name, maxResults=1)
        except FileNotFoundError:
            raise missing from None
        except OSError as error:
            if not _is_denial(error):  # its files may be open to us all the same
                raise
