"""The places that a user may name: local paths, and buckets."""

import os

from etils import epath

from gshard_moe.errors import UserError

PathName = str | os.PathLike[str]


def as_path(name: PathName) -> epath.Path:
    name = os.fspath(name)
    if "://" not in name:
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if not name.startswith("gs://"):
        raise UserError(f"Cannot use {name}. Give a local path, or one that starts with gs://.")
    try:
        (path := epath.Path(name)).exists()
    except Exception as error:  # storage clients raise their own kinds
        raise UserError(f"Cannot reach {name}: {error}. Check the name and credentials.") from None
    return path
