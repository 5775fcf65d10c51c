"""Reading the bytes of plain and compressed files. The content names the compression."""

import contextlib
import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from gshard_moe.errors import UserError

CHUNK_BYTES = 1 << 20
# Text shrinks about 4 times. A file may expand this many times, or else to the given size.
MOST_EXPANSION, ALWAYS_ALLOWED_BYTES = 200, 256 << 20

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\.|_about|(readme|licen[cs]e|info)(\.\w+)?$)|/$", re.I)


def read_chunks(path: Path, member: str | None = None) -> Iterator[bytes]:
    """A zip file gives `member`, or else the one file that it holds."""
    with _explained(path), path.open("rb") as named, _unpacked(named, path, member) as stream:
        # A pipe has no size to compare with.
        size = path.stat().st_size if path.is_file() else math.inf
        most = max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * size)
        total = 0
        while chunk := stream.read(CHUNK_BYTES):
            total += len(chunk)
            if total > most:
                raise UserError(
                    f"{path} expands more than {MOST_EXPANSION} times, which real text does not. "
                    "If it is sound, unpack it first."
                )
            yield chunk


def members(path: Path) -> list[str]:
    """The files in a zip file, without licences and the like."""
    with _explained(path), zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if not _CLUTTER.search(name)]


def only_member(path: Path) -> str:
    if len(names := members(path)) != 1:
        raise UserError(
            f"{path} holds {len(names)} files: {', '.join(names[:8])}. "
            f"Name one, as in {path}/{names[0] if names else 'FILE'}."
        )
    return names[0]


@contextlib.contextmanager
def _unpacked(named: IO[bytes], path: Path, member: str | None) -> Iterator[IO[bytes]]:
    # Without a name, xopen goes by the content: a browser may have unpacked `a.gz` already.
    with open(named.fileno(), "rb", closefd=False) as file:
        if file.peek(4).startswith(_ZIP):
            with zipfile.ZipFile(file) as archive:
                yield archive.open(member or only_member(path))
        else:
            with xopen(file, "rb", threads=0) as stream:
                yield stream


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor raises its own kinds
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None
