"""Reading text by lines. Only LF ends a line, so no other character can shift an alignment."""

import codecs
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gshard_moe.cache import cached_json
from gshard_moe.data.files.archives import read_chunks
from gshard_moe.errors import UserError

LONGEST_LINE = 1 << 20  # characters

_BREAKS = "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_ANY_BREAK = re.compile(f"[\n{_BREAKS}]+")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def one_line(text: str) -> str:
    """`text` with a space for whatever any tool might take for a line end."""
    return (text if text.isprintable() else _ANY_BREAK.sub(" ", text).lstrip("\ufeff")).strip()


def decode_text(chunks: Iterable[bytes], origin: object, default: str = "utf-8") -> Iterator[str]:
    """Pieces of text in UTF-8, 16 or 32."""
    chunks = iter(chunks)
    first = next(chunks, b"")
    encoding = _encoding(first) or default
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for i, chunk in enumerate(itertools.chain([first], chunks, [b""])):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise UserError(
                f"{origin}, line {line}: byte {error.object[error.start]:#x} is not valid "
                f"{encoding.upper()}. Convert the file, for example with iconv."
            ) from None
        if (nul := text.find("\0")) >= 0:
            line += text.count("\n", 0, nul)
            raise UserError(f"{origin}, line {line}: a NUL byte is not text. Check the encoding.")
        line += text.count("\n")
        yield text if i else text.lstrip("\ufeff")


def raw_lines(chunks: Iterable[bytes], origin: object) -> Iterator[list[str]]:
    """Lists of lines as they stand, without their ends."""
    rest, count, end = "", 0, None
    for text in decode_text(chunks, origin):
        if not end:  # a file without any LF may be from an old Mac
            old_mac = "\n" not in text and (text.count("\r") > 9 or text.endswith("\r"))
            end = "\r" if old_mac else "\n"
        lines = (rest + text).split(end)
        if max(map(len, lines)) > LONGEST_LINE:
            number = count + 1 + max(range(len(lines)), key=lambda i: len(lines[i]))
            raise UserError(
                f"{origin}, line {number} has over {LONGEST_LINE:,} characters. "
                "Put one sentence on a line."
            )
        rest = lines.pop()
        count += len(lines)
        yield lines
    if rest:
        yield [rest]


def decode_lines(chunks: Iterable[bytes], origin: object) -> Iterator[str]:
    return map(one_line, itertools.chain.from_iterable(raw_lines(chunks, origin)))


def read_lines(path: Path) -> Iterator[str]:
    return decode_lines(read_chunks(path), path)


def _encoding(start: bytes) -> str | None:
    for mark, name in _MARKS.items():
        if start.startswith(mark):
            return name
    # UTF-16 without a mark: its spaces and line ends put zeros on one side.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if len(start) % 2 == 0 and max(even, odd) > len(start) / 200 and b"\0\0\0" not in start:
        name = "utf-16-le" if odd > even else "utf-16-be"
        if b"\n" not in start or "\n" in start.decode(name, "replace"):
            return name
    return None


class TextFile(NamedTuple):
    path: Path
    lines: int
    digest: str  # of the text, so that it outlives moves, compression and encodings

    @classmethod
    def scan(cls, path: Path) -> "TextFile":
        """Reads the file through, unless the cache knows its path, size and time of change."""

        def measure() -> tuple[int, str]:
            digest, count, lines = hashlib.sha256(), 0, read_lines(path)
            while block := list(itertools.islice(lines, 1000)):
                digest.update("\n".join([*block, ""]).encode())
                count += len(block)
            return count, digest.hexdigest()

        return cls(path, *cached_json("digests", file_stamp(path), measure))


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
