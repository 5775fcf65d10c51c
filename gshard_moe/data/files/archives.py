"""Reading the bytes of plain and compressed files. The content names the compression."""

import bz2
import contextlib
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from gshard_moe.errors import UserError

CHUNK_BYTES = 1 << 20
# Text shrinks about 4 times. A file may expand this many times, or else to the given size.
MOST_EXPANSION, ALWAYS_ALLOWED_BYTES = 200, 256 << 20

SUFFIXES = (".gz", ".bz2", ".xz", ".zip")

_STREAMS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\.|_about|(readme|licen[cs]e|info)(\.\w+)?$)|/$", re.I)
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


def read_chunks(path: Path, member: str | None = None) -> Iterator[bytes]:
    """A zip file gives `member`, or else the one file that it holds."""
    with _explained(path), path.open("rb") as file, _unpacked(file, path, member) as stream:
        most = max(ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * path.stat().st_size)
        total = 0
        while chunk := stream.read(CHUNK_BYTES):
            if (total := total + len(chunk)) > most and stream is not file:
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
def _unpacked(file: Any, path: Path, member: str | None) -> Iterator[IO[bytes]]:
    start = file.peek(10)
    if start.startswith(_ZIP):
        with zipfile.ZipFile(file) as archive, archive.open(member or only_member(path)) as stream:
            yield stream
    else:
        opener = next((o for magic, o in _STREAMS.items() if re.match(magic, start)), None)
        with opener(file) if opener else contextlib.nullcontext(file) as stream:
            yield stream


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _BROKEN as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None
