"""Files that any machine can name and read, on a disk or in a bucket."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import zstandard

from gshard_moe.errors import RunError
from gshard_moe.storage import buckets
from gshard_moe.storage.buckets import explaining_buckets, is_in_bucket
from gshard_moe.storage.cache import json_digest

SCRATCH = "partial"  # a store's folder for what does not outlive a command

_LEVEL = -1  # of compression, which must cost little beside tokenising
_REQUESTS = 256  # at a time


class Blob(NamedTuple):
    """One version of a file."""

    location: str
    size: float  # infinite for a pipe
    version: str

    @classmethod
    def local(cls, path: str | Path) -> Self:
        found = os.stat(path)
        size = found.st_size if stat.S_ISREG(found.st_mode) else math.inf
        return cls(os.path.abspath(path), size, f"{found.st_mtime_ns} {found.st_ctime_ns}")

    @classmethod
    def find(cls, location: str) -> Self | None:
        if not is_in_bucket(location):
            return cls.local(location) if os.path.isfile(location) else None
        with explaining_buckets():
            found = buckets.size_and_version(buckets.bucket_path(location))
        return found and cls(location, *found)

    def open(self, ahead: int) -> IO[bytes]:
        """From a bucket, each request reads at least `ahead` bytes."""
        if not is_in_bucket(self.location):
            return open(self.location, "rb")
        client = buckets.client(self.location)
        return client.open(self.location, block_size=ahead, cache_type="readahead")


@dataclasses.dataclass(frozen=True)
class Store:
    """A folder that many processes write at once. Each file appears whole or not at all."""

    root: str

    @property
    def is_remote(self) -> bool:
        return is_in_bucket(self.root)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def get(self, name: str) -> bytes | None:
        with explaining_buckets(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if self.is_remote:
                return buckets.client(self.root).cat_file(self.path(name))
            return Path(self.path(name)).read_bytes()
        return None

    def put(self, name: str, content: bytes) -> None:
        """It does not wait for the disk, so whatever is read back must have a checksum."""
        if self.is_remote:
            with explaining_buckets():
                return buckets.client(self.root).pipe_file(self.path(name), content)
        path, draft = Path(self.path(name)), Path(self.root, SCRATCH, uuid.uuid4().hex)
        for folder in path.parent, draft.parent:
            folder.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def ranges(
        self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        """Reads them all at once. Of a file that is missing or cut short, it gives too little."""
        paths = list(map(self.path, names))
        if not (self.is_remote and paths):
            return list(map(_local_range, paths, starts, sizes))
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        found = buckets.client(self.root).cat_ranges(paths, starts, ends, batch_size=_REQUESTS)
        with explaining_buckets():
            for result in found:
                if isinstance(result, Exception) and not _is_absent(result):
                    raise result
        return [b"" if isinstance(result, Exception) else result for result in found]

    def remove(self, name: str) -> None:
        """A file, or a folder with all in it."""
        path = self.path(name)
        with explaining_buckets(), contextlib.suppress(FileNotFoundError):
            if self.is_remote:
                buckets.client(path).rm(path, recursive=True)
            elif os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)  # a worker may still be writing there
            else:
                os.unlink(path)

    def put_packed(self, name: str, content: bytes) -> None:
        """With Zstandard, for its checksum as much as for the size."""
        self.put(name, zstandard.ZstdCompressor(_LEVEL, write_checksum=True).compress(content))

    def get_packed(self, name: str) -> bytes | None:
        """None if it is missing or damaged."""
        try:
            return zstandard.decompress(self.get(name) or b"")
        except zstandard.ZstdError:
            return None

    def get_needed(self, name: str) -> bytes:
        """Like `get_packed`, for a file that this command has made or verified."""
        if (content := self.get_packed(name)) is None:
            raise self.lost(name)
        return content

    def lost(self, name: str) -> RunError:
        return RunError(f"{self.path(name)} was damaged or removed in use. Run the same command.")

    def put_json(self, name: str, value: Any) -> None:
        self.put_packed(name, json.dumps(value).encode())

    def get_json(self, name: str) -> Any:
        return json.loads(self.get_packed(name) or "null")

    def remembered(self, folder: str, key: Any, compute: Callable[[], Any]) -> Any:
        """The JSON value of `compute`, which is called only once for each `key`."""
        name = f"{folder}/{short_digest(key)}"
        if (value := self.get_json(name)) is None:
            self.put_json(name, value := json.loads(json.dumps(compute())))
        return value


def short_digest(value: Any) -> str:
    return json_digest(value)[:24]


def _local_range(path: str, start: int, size: int) -> bytes:
    # Opened each time: a large corpus would need too many open files.
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, start)
    return b""


def _is_absent(error: Exception) -> bool:
    is_past_the_end = "not satisfiable" in str(error)  # as both kinds of bucket word it
    return isinstance(error, FileNotFoundError) or is_past_the_end
