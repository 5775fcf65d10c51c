"""Reading input of any size in windows of lines, without waiting for a writer that pauses."""

import contextlib
import functools
import itertools
import select
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from gshard_moe.data.files.archives import CHUNK_BYTES, explained
from gshard_moe.data.files.download import from_bucket, missing
from gshard_moe.data.files.lines import one_line_each, raw_lines, read_lines
from gshard_moe.errors import UserError
from gshard_moe.storage.buckets import is_in_bucket
from gshard_moe.storage.results import Window

_LINE_COST = 16  # characters that each line adds to a window, besides its length
_PAUSE_SECONDS = 0.02  # a writer that pauses this long gets its answer
_PATIENCE_SECONDS = 0.5  # the longest wait for a writer that trickles and never pauses


class TextInput:
    """The file or pipe that a flag names, or else standard input."""

    def __init__(self, name: str | None, flag: str) -> None:
        self.name = name or "stdin"
        self.given, self._flag = name, flag

    @functools.cached_property
    def path(self) -> Path | None:
        """The local file. One in a bucket is first fetched, by the one process that reads it."""
        if not self.given:
            return None
        if not is_in_bucket(self.given):
            return Path(self.given).expanduser()
        if not (found := from_bucket(self.given)):
            raise UserError(f"No file {missing(self.name)}; check {self._flag}.")
        return found

    def check(self) -> int | None:
        """Finds a file's faults early and counts its lines. None for a pipe, which is read once."""
        if self.path and not self.path.exists():
            raise UserError(f"No file {self.name}; check {self._flag}.")
        if self.path and self.path.is_dir():
            raise UserError(f"{self.name} is a folder; {self._flag} is a text file.")
        if not (self.path or sys.stdin):
            raise UserError(f"Standard input is closed; give {self._flag}.")
        if self.path:
            return sum(1 for _ in self.lines()) if self.path.is_file() else None
        if _is_live(sys.stdin.buffer):
            return None
        start = sys.stdin.buffer.tell()
        count = sum(1 for _ in self.lines())
        sys.stdin.buffer.seek(start)
        return count

    def lines(self) -> Iterator[str]:
        with self._open() as (blocks, _):
            yield from itertools.chain.from_iterable(blocks)

    def windows(self, characters: int) -> Iterator[Window]:
        """Yields about `characters` of lines at a time, or fewer when the writer pauses."""
        window: Window = []
        size, begun = 0, 0.0
        with self._open() as (blocks, pipe):
            for lines in blocks:
                for line in lines:
                    if not window:
                        begun = time.monotonic()
                    window.append(line)
                    size += len(line) + _LINE_COST
                    if size >= characters:
                        yield window
                        window, size = [], 0
                if window and pipe and not _is_worth_waiting(pipe, begun):
                    yield window
                    window, size = [], 0
        if window:
            yield window

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Iterable[Iterable[str]], Any]]:
        """The lines, in the blocks in which they arrive, and any pipe or terminal to wait for."""
        if not self.path:
            stdin = sys.stdin.buffer
            yield self._blocks(stdin), stdin if _is_live(stdin) else None
        elif self.path.is_file():
            yield [read_lines(self.path)], None
        else:
            with self.path.open("rb") as pipe, xopen(pipe, "rb", threads=0) as unpacked:
                yield self._blocks(unpacked), pipe

    def _blocks(self, stream: Any) -> Iterator[list[str]]:
        def what_is_there() -> bytes:
            with explained(self.name):
                return stream.read1(CHUNK_BYTES)

        return map(one_line_each, raw_lines(iter(what_is_there, b""), self.name, None))


def _is_live(file: Any) -> bool:
    return file.isatty() or not file.seekable()


def _is_worth_waiting(pipe: Any, begun: float) -> bool:
    """Whether more input is ready, or comes very soon, for a window started at `begun`."""
    is_late = time.monotonic() - begun > _PATIENCE_SECONDS
    ready, _, _ = select.select([pipe], [], [], 0 if is_late else _PAUSE_SECONDS)
    return bool(ready)
