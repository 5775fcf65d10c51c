"""Writing results window by window, so that the same command can go on after a kill.

Each file grows as a hidden draft. Beside the drafts lies a bookmark, which says how many lines are
done, and has digests of these lines, of the settings and of the drafts. Work is resumed only if
all of them still match. The drafts for a bucket grow in the cache, and are uploaded at the end.
"""

import contextlib
import hashlib
import io
import itertools
import json
import logging
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

from gshard_moe.errors import RunError, UserError
from gshard_moe.storage.buckets import bucket_path, explaining_buckets, is_in_bucket, upload
from gshard_moe.storage.cache import entry_path, json_digest
from gshard_moe.storage.paths import as_path
from gshard_moe.storage.writes import hidden_beside, lock_draft, replacing

log = logging.getLogger(__name__)

Window = list[str]

_READ_BYTES = 1 << 20
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def local_path(name: str) -> Path:
    """Where the result that is to have this `name` is written."""
    if not is_in_bucket(name):
        return Path(name).expanduser()
    folder = entry_path("results", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder / bucket_path(name).name


def require_writable(name: str, flag: str) -> None:
    """Finds now what would fail only when all the work is done."""
    path, local = as_path(name), local_path(name)
    if name.endswith("/") or path.is_dir() or not local.parent.is_dir():
        raise UserError(f"Cannot write {name}; {flag} must be a file in a folder that exists.")
    if local.suffix.lower() == ".zip":
        raise UserError(f"{flag} cannot be a zip archive. Take {', '.join(_COMPRESSED)} or none.")
    if is_in_bucket(name):
        probe = path.with_name(hidden_beside(local, "probe").name)
        probe.write_bytes(b"")
        probe.unlink(missing_ok=True)
    needed = [local] if local.exists() else []
    if not _is_stream(local):
        needed.append(local.resolve().parent)
    if not all(os.access(place, os.W_OK) for place in needed):
        raise UserError(f"Cannot write {name}; choose another {flag}.")


class Results:
    """Files that are written in step. None stands for standard output.

    What a pipe has received cannot be taken back, so with one among them nothing is resumed.
    """

    def __init__(self, names: Sequence[str | None], stack: contextlib.ExitStack) -> None:
        """The files stay open for as long as the `stack`."""
        self.lines = 0  # of the input that are done
        self._names, self._stack = names, stack
        self._paths = paths = [local_path(name) if name else None for name in names]
        self._input = hashlib.sha256()
        self._settings: dict[str, str] = {}
        self._drafts: list[_Draft] = []
        self._bookmark: Path | None = None
        if paths[0] and not any(path is None or _is_stream(path) for path in paths):
            self._bookmark = hidden_beside(paths[0].resolve(), "bookmark")
        self._writers = list(map(self._writer, paths))
        stack.callback(self._tell_of_resuming)

    def remaining(self, windows: Iterator[Window], settings: Mapping[str, Any]) -> Iterator[Window]:
        """The `windows`, less the lines that an earlier process did with the same `settings`."""
        files = [str(path and path.name) for path in self._paths[1:]]
        self._settings = {
            name: json_digest(x) for name, x in {**settings, "--routes": files}.items()
        }
        if noted := self._read_bookmark():
            if changed := [k for k, x in noted["settings"].items() if self._settings.get(k) != x]:
                raise self._mismatch(f"differs in {' and '.join(changed)}")
            if all(map(_Draft.holds, self._drafts, noted["drafts"])):
                return self._skip(windows, noted)
            log.info("The unfinished work on %s is damaged. Starting again.", self._paths[0])
        for draft in self._drafts:
            draft.cut()
        return windows

    def add(self, window: Window, texts: Sequence[str]) -> None:
        """The results of this window: a text for each file."""
        for path, write, text in zip(self._paths, self._writers, texts, strict=True):
            with _explaining_failure(path or "stdout"):
                write(text.encode())
        self.lines += len(window)
        self._input.update(_encoded(window))
        if self._bookmark:
            noted = {
                "settings": self._settings,
                "lines": self.lines,
                "input": self._input.hexdigest(),
                "drafts": [draft.mark for draft in self._drafts],
            }
            with _explaining_failure(self._bookmark), replacing(self._bookmark) as file:
                file.write(json.dumps(noted).encode())

    def finish(self) -> None:
        """Publishes the files from last to first, so that the first shows that all are whole."""
        for draft in reversed(self._drafts):
            draft.finish()
        if self._bookmark:
            self._bookmark.unlink(missing_ok=True)
        for name in reversed(self._names):
            if name and is_in_bucket(name):
                _upload(name)

    def _writer(self, path: Path | None) -> Callable[[bytes], None]:
        if path and not _is_stream(path):
            draft = _Draft(path)
            self._drafts.append(draft)
            self._stack.callback(lambda: draft.close(keep=bool(self._read_bookmark())))
            return draft.write

        def write(content: bytes) -> None:
            stream.write(content)
            stream.flush()

        stream = path.open("ab") if path else sys.stdout.buffer
        if path:
            self._stack.callback(_close_quietly, stream)
        return write

    def _read_bookmark(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._bookmark.read_bytes()) if self._bookmark else None
        except (FileNotFoundError, ValueError):
            return None

    def _skip(self, windows: Iterator[Window], noted: dict[str, Any]) -> Iterator[Window]:
        left, rest = noted["lines"], []
        while left and (window := next(windows, None)):
            done, rest = window[:left], window[left:]
            self._input.update(_encoded(done))
            left -= len(done)
        if self._input.hexdigest() != noted["input"]:
            raise self._mismatch(f"began with {noted['lines']:,} lines that this input does not")
        self.lines = noted["lines"]
        for draft, mark in zip(self._drafts, noted["drafts"], strict=True):
            draft.cut(mark)
        log.info("Resuming %s after line %d", self._paths[0], self.lines)
        return itertools.chain([rest] if rest else [], windows)

    def _mismatch(self, reason: str) -> UserError:
        """A typing error must not cost the work of days."""
        return UserError(
            f"The unfinished work on {self._paths[0]} {reason}. Repeat the earlier command to "
            f"resume it, or delete {self._bookmark} to start again."
        )

    def _tell_of_resuming(self) -> None:
        if self.lines and self._read_bookmark():
            log.info("The same command resumes after line %d.", self.lines)


class _Draft:
    """Opening one keeps what an earlier process wrote, until `cut` says how much of it stays."""

    def __init__(self, path: Path) -> None:
        self._name, self._path = path, path.resolve()  # a link stays one
        self._hidden = hidden_beside(self._path, "unfinished")
        self._size = self._checksum = 0
        with _explaining_failure(path):
            self._file = io.FileIO(self._hidden, "a+")
            lock_draft(self._file.fileno(), path)
            if self._path.exists():
                shutil.copymode(self._path, self._hidden)

    @property
    def mark(self) -> list[int]:
        """The size and checksum of what is written."""
        return [self._size, self._checksum]

    def holds(self, mark: Sequence[int]) -> bool:
        """Whether it begins with what it held at that `mark`."""
        left, checksum = mark[0], 0
        self._file.seek(0)
        while chunk := self._file.read(min(left, _READ_BYTES)):
            left, checksum = left - len(chunk), zlib.crc32(chunk, checksum)
        return (left, checksum) == (0, mark[1])

    def cut(self, mark: Sequence[int] = (0, 0)) -> None:
        self._size, self._checksum = mark
        self._file.truncate(self._size)

    def write(self, content: bytes) -> None:
        content = _compressed(content, self._name.suffix.lower())
        rest = memoryview(content)
        while rest:  # a full disk takes a part, and fails only at the next attempt
            rest = rest[self._file.write(rest) :]
        os.fsync(self._file.fileno())
        self._size += len(content)
        self._checksum = zlib.crc32(content, self._checksum)

    def finish(self) -> None:
        with _explaining_failure(self._name):
            if not self._size:  # an empty file is no valid compressed one
                self.write(b"")
            self._hidden.replace(self._path)
        self._file.close()

    def close(self, keep: bool) -> None:
        if not (keep or self._file.closed):
            self._hidden.unlink(missing_ok=True)
        self._file.close()


def _compressed(content: bytes, suffix: str) -> bytes:
    """Compresses one part by itself, as these formats allow parts to follow one another."""
    if suffix not in _COMPRESSED:
        return content
    with xopen(buffer := io.BytesIO(), "wb", format=suffix[1:], threads=0) as file:
        file.write(content)
    return buffer.getvalue()


def _upload(name: str) -> None:
    local = local_path(name)
    try:
        with explaining_buckets():
            upload(local, bucket_path(name))
    except (UserError, RunError) as error:
        raise RunError(f"{name} could not be written, but is whole in {local}. {error}") from None
    local.unlink()


def _is_stream(path: Path) -> bool:
    """A pipe or a device. `/dev/stdout` is one even if the shell has sent it to a file."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file())


@contextlib.contextmanager
def _explaining_failure(path: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. It is left as it was.") from None


def _encoded(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _close_quietly(stream: BinaryIO) -> None:
    """After a failed write, closing would fail again and hide the explanation."""
    with contextlib.suppress(OSError):
        stream.close()
