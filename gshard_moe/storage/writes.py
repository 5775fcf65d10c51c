"""Writing files and folders so that a reader, or a crash, never meets half of one.

A bucket has neither append nor atomic rename, but it publishes an object only when it is whole.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from etils import epath

from gshard_moe.errors import RunError, UserError
from gshard_moe.storage import paths
from gshard_moe.storage.buckets import explaining_buckets, upload
from gshard_moe.storage.paths import PathName, as_path

_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large")


def write_file(path: epath.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if paths.is_remote(path):
        path.write_bytes(content)
        return
    with replacing(Path(path)) as file:
        file.write(content)


def write_json(path: epath.Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=2).encode() + b"\n")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A local file that takes the place of `path` once the block has ended well."""
    draft = hidden_beside(path, "partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def copy_tree(source: epath.Path, target: epath.Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_dir():
            copy_tree(path, target / path.name)
        else:
            path.copy(target / path.name, overwrite=True)


def new_folder(name: PathName) -> contextlib.AbstractContextManager[Path]:
    """A local folder that gets this name, or is uploaded to it, once the block has ended well."""
    path = as_path(name)
    return _uploaded(path) if paths.is_remote(path) else _renamed(Path(path).resolve())


@contextlib.contextmanager
def new_shared_folder(name: PathName, entries: Iterable[str]) -> Iterator[epath.Path]:
    """Like `new_folder`, but other machines may write too: a bucket gets its `entries` directly."""
    path = as_path(name)
    if not paths.is_remote(path):
        with _renamed(Path(path).resolve()) as draft:
            yield as_path(draft)
        return
    with _reserved(path) as declare:
        declare(entries)
        yield path


@contextlib.contextmanager
def _uploaded(path: epath.Path) -> Iterator[Path]:
    with _reserved(path) as declare, tempfile.TemporaryDirectory() as draft:
        yield Path(draft)
        declare(os.listdir(draft))
        upload(Path(draft), path)


@contextlib.contextmanager
def _reserved(path: epath.Path) -> Iterator[Callable[[Iterable[str]], None]]:
    """Marks a folder in a bucket as unfinished. Declare each entry before writing it."""
    mark = path / ".unfinished"  # lists our files, so that the same command may be repeated
    owner = uuid.uuid4().hex

    def declare(entries: Iterable[str]) -> None:
        if not mark.exists() or mark.read_text() != owner:
            raise _busy(path)
        mark.write_text("\n".join([owner, *entries]))

    if mark.exists():
        ours = {mark.name, *mark.read_text().splitlines()[1:]}
        if all(entry.name in ours for entry in path.iterdir()):
            path.rmtree()
    if path.exists():
        raise _taken(path)
    mark.write_text(owner)
    yield declare
    mark.unlink(missing_ok=True)


@contextlib.contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    """A folder that exists stays the same one, as it may be a mount or the working directory."""
    is_in_place = path.exists()
    draft = path / ".partial" if is_in_place else hidden_beside(path, "partial")

    def require_empty() -> None:
        if path.exists() and (not path.is_dir() or set(path.iterdir()) - {draft}):
            raise _taken(path)

    require_empty()
    draft.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(draft, os.O_RDONLY)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        lock_draft(descriptor, path)
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        for left in draft.iterdir():  # by a process that was killed
            shutil.rmtree(left) if left.is_dir() else left.unlink()
        yield draft
        require_empty()  # another kind of writer may have come meanwhile
        if is_in_place:
            for entry in list(draft.iterdir()):
                entry.rename(path / entry.name)
        else:
            draft.rename(path)


def lock_draft(descriptor: int, path: PathName) -> None:
    """Refuses a second writer of `path`, for as long as its draft is open."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _busy(path) from None
    except OSError:  # some cluster file systems have no locks
        pass


def hidden_beside(path: Path, suffix: str) -> Path:
    """A name that belongs to `path`, and is short however long that one is."""
    return path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.{suffix}")


@contextlib.contextmanager
def reporting_write_errors(folder: PathName) -> Iterator[None]:
    """Explains a failing bucket, and a full disk, which TensorStore reports as a ValueError."""
    try:
        with explaining_buckets():
            yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if not (reason := _NO_ROOM.search(f"{error} {error.__cause__}")):
            raise
        raise RunError(
            f"The disk is full ({reason[0]}) while writing to {folder} or to the cache. Finished "
            "checkpoints are whole. Free some space, and run the same command."
        ) from None


def _taken(path: PathName) -> UserError:
    return UserError(f"{path} exists already. Choose a new or empty folder.")


def _busy(path: PathName) -> UserError:
    return UserError(f"Another process is writing {path}. Wait for it, or choose another path.")
