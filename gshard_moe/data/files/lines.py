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
_REMEDY = (
    "Save the file as UTF-8, or name a corpus's encoding in its source, as in "
    "{path: FILE, encoding: cp1252}."
)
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


def decode_text(chunks: Iterable[bytes], origin: object, encoding: str | None) -> Iterator[str]:
    """Pieces of text, in the encoding of any byte-order mark, else `encoding`, else UTF-8."""
    chunks = iter(chunks)
    first = next(chunks, b"")
    marked = (name for mark, name in _MARKS.items() if first.startswith(mark))
    encoding = next(marked, encoding or "utf-8")
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for i, chunk in enumerate(itertools.chain([first], chunks, [b""])):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise UserError(
                f"{origin}, line {line}: byte {error.object[error.start]:#x} is not valid "
                f"{encoding.upper()}. {_REMEDY}"
            ) from None
        except UnicodeError as error:  # as from `utf-16`, which needs a mark
            raise UserError(f"{origin} is not {encoding.upper()}: {error}. {_REMEDY}") from None
        if (nul := text.find("\0")) >= 0:
            line += text.count("\n", 0, nul)
            raise UserError(f"{origin}, line {line}: a NUL byte is not text. {_REMEDY}")
        line += text.count("\n")
        yield text if i else text.lstrip("\ufeff")


def raw_lines(chunks: Iterable[bytes], origin: object, encoding: str | None) -> Iterator[list[str]]:
    """Lists of lines as they stand, without their ends."""
    rest, count, end = "", 0, None
    for text in decode_text(chunks, origin, encoding):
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


def decode_lines(
    chunks: Iterable[bytes], origin: object, encoding: str | None = None
) -> Iterator[str]:
    return map(one_line, itertools.chain.from_iterable(raw_lines(chunks, origin, encoding)))


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    return decode_lines(read_chunks(path), path, encoding)


class TextFile(NamedTuple):
    path: Path
    encoding: str | None
    lines: int
    digest: str  # of the text, so that it outlives moves, compression and encodings

    @classmethod
    def scan(cls, path: Path, encoding: str | None) -> "TextFile":
        """Reads the file through, unless the cache knows its path, size and time of change."""

        def measure() -> tuple[int, str]:
            digest, count, lines = hashlib.sha256(), 0, read_lines(path, encoding)
            while block := list(itertools.islice(lines, 1000)):
                digest.update("\n".join([*block, ""]).encode())
                count += len(block)
            return count, digest.hexdigest()

        return cls(path, encoding, *cached_json("digests", [file_stamp(path), encoding], measure))

    def read(self) -> Iterator[str]:
        return read_lines(self.path, self.encoding)


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
