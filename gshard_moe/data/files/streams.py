"""Streams of bytes that are decompressed as they are read, within a limit."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import IO, Any

from gshard_moe.errors import UserError

# Text shrinks about 4 times. A file may expand this many times, or else to the given size.
MOST_EXPANSION, ALWAYS_ALLOWED_BYTES = 200, 256 << 20

_STEP_BYTES = 1 << 20


def view(
    stream: IO[bytes], name: object, packed_bytes: float, start: int = 0, size: int | None = None
) -> io.BufferedReader:
    """Some or all of `stream`, which comes from a file of `packed_bytes`.

    It has no name, so xopen goes by the content: a browser may have unpacked `a.gz` already.
    """
    most = max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed_bytes)
    return io.BufferedReader(_View(stream, name, most, start, size))


@contextlib.contextmanager
def explained(name: object) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor raises its own kinds
        raise UserError(f"Cannot read {name}: {getattr(error, 'strerror', 0) or error}.") from None


class _View(io.RawIOBase):
    def __init__(
        self, stream: IO[bytes], name: object, most: float, start: int, size: int | None
    ) -> None:
        self._stream, self._name, self._most = stream, name, most
        self._start, self._size = start, size
        self._position = 0
        self._is_there = not start  # a seek may mean decompressing, so it waits for a read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        left = math.inf if self._size is None else max(self._size - self._position, 0)
        self._check_expansion()
        with explained(self._name):
            if not self._is_there:
                self._stream.seek(self._start + self._position)
                self._is_there = True
            content = self._stream.read(int(min(len(buffer), left)))
        buffer[: len(content)] = content
        self._position += len(content)
        self._check_expansion()
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            while self.read(_STEP_BYTES):
                pass
            self._size = self._position
        position = offset + (0, self._position, self._size or 0)[whence]
        self._is_there &= position == self._position
        self._position = position
        return position

    def _check_expansion(self) -> None:
        if self._position > self._most:
            raise UserError(
                f"{self._name} expands more than {MOST_EXPANSION} times, which real text does "
                "not. If it is sound, unpack it first."
            )
