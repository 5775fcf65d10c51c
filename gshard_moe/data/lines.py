"""Reading text by lines. Only LF ends a line, so no other character can shift an alignment."""

import gzip
import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gshard_moe.data.cache import cached_json
from gshard_moe.errors import UserError

_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")


def one_line(text: str) -> str:
    """`text` with a space for whatever any tool might take for a line end."""
    return _BREAKS.sub(" ", text).strip()


def decode_lines(raw_lines: Iterable[bytes], origin: object) -> Iterator[str]:
    for number, raw in enumerate(raw_lines, 1):
        try:
            yield one_line(raw.decode().lstrip("\ufeff"))
        except UnicodeDecodeError as error:
            raise UserError(
                f"{origin}, line {number}: byte {raw[error.start]:#x} is not valid UTF-8. "
                "Convert the file, for example with iconv."
            ) from None


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or gzipped file."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            yield from decode_lines(gzip.GzipFile(fileobj=file) if zipped else file, path)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


class TextFile(NamedTuple):
    path: Path
    lines: int
    digest: str  # of the text, so that it outlives moves and compression

    @classmethod
    def scan(cls, path: Path) -> "TextFile":
        """Reads the file through, unless the cache knows its path, size and time of change."""

        def measure() -> tuple[int, str]:
            digest, count = hashlib.sha256(), 0
            for line in read_lines(path):
                digest.update(f"{line}\n".encode())
                count += 1
            return count, digest.hexdigest()

        return cls(path, *cached_json("digests", file_stamp(path), measure))


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
