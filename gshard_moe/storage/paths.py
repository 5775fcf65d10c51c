"""The places that a user may name: local paths, and buckets."""

import glob
import os
import re
from collections.abc import Iterator
from typing import Self

from etils import epath
from etils.epath import gpath

from gshard_moe.errors import UserError
from gshard_moe.storage.buckets import bucket_path, explaining_buckets, is_in_bucket

PathName = str | os.PathLike[str]

_LIKE_A_BUCKET = re.compile("/(gs|s3|az|hf)(/|$)")


class LocalPath(gpath.PosixGPath):
    """`epath` takes a folder such as `lr[0.01]` for a pattern, and Orbax then merges nothing."""

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), glob.glob(f"{glob.escape(str(self))}/{pattern}"))


def as_path(name: PathName) -> epath.Path:
    name = os.fspath(name)
    if not is_remote(name):
        name = os.path.abspath(os.path.expanduser(name))
        # To `epath`, and so to Orbax and JAX, /gs/a means gs://a. To the system, //gs/a is /gs/a.
        return LocalPath(f"/{name}" if _LIKE_A_BUCKET.match(name) else name)
    if not is_in_bucket(name):
        raise UserError(
            f"Cannot use {name}. Give a local path, or one that starts with gs:// or s3://."
        )
    if special := re.search(r"[*?#[\]]", name):  # removing such a folder could remove others
        raise UserError(f"Cannot use {name}, as '{special[0]}' has a meaning in a bucket's paths.")
    path = bucket_path(name)
    with explaining_buckets():
        path.exists()  # is refused without the right to look
    return path


def is_remote(path: PathName) -> bool:
    return "://" in os.fspath(path)
