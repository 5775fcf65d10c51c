"""Decoding bytes into lines of text.

Only LF ends a line, so no other character can shift an alignment. A row that cannot be read is an
error, unless its source has `bad_rows: skip`.
"""

import codecs
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gshard_moe.data.files.archives import File
from gshard_moe.errors import UserError

NOT_UNICODE = "has a text that is not valid Unicode"

Skip = Callable[[str, int, str], object]  # (file, line, reason)

LONGEST_LINE = 1 << 20  # characters
# Replaces bytes that cannot be decoded when reading is lenient. It is a Unicode noncharacter.
INVALID = "\ufdd0"
INNER_RETURN = re.compile(r"[^\r\n]\r+(?=[^\r\n])")

_MANY_RETURNS = 10
_BREAKS = "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_ANY_BREAK = re.compile(f"[\n{_BREAKS}]+")
_REMEDY = (
    "Save the file as UTF-8. A corpus in a config can also name its encoding, as in "
    "{path: FILE, encoding: cp1252}."
)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

codecs.register_error(__name__, lambda error: (INVALID, error.end))


class BadRow(UserError):
    """A fault in a single row, which `bad_rows: skip` would pass over."""


def one_line(text: str) -> str:
    """`text`, stripped, with a space for anything that some tool might take for a line end."""
    return (text if text.isprintable() else _ANY_BREAK.sub(" ", text).lstrip("\ufeff")).strip()


def one_line_each(texts: Iterable[str]) -> list[str]:
    """`one_line` of many texts, several times quicker."""
    texts = list(texts)
    whole = "".join(texts)
    is_plain = not any(character in whole for character in f"\n{_BREAKS}\ufeff")
    return list(map(str.strip if is_plain else one_line, texts))


def decode_text(
    chunks: Iterable[bytes], origin: object, encoding: str | None, lenient: bool = False
) -> Iterator[str]:
    """Decodes the chunks by their byte-order mark, or else as `encoding`, or else as UTF-8."""
    chunks = iter(chunks)
    first = _whole_mark(chunks)
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if first.startswith(mark))
    encoding = next(marked, encoding or "utf-8")
    decoder, line = codecs.getincrementaldecoder(encoding)(__name__ if lenient else "strict"), 1
    for i, chunk in enumerate(itertools.chain([first], chunks, [b""])):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise BadRow(
                f"{origin}, line {line}: byte {error.object[error.start]:#x} is not valid "
                f"{encoding.upper()}. {_REMEDY}"
            ) from None
        except UnicodeError as error:  # as from `utf-16`, which needs a mark
            raise UserError(f"{origin} is not {encoding.upper()}: {error}. {_REMEDY}") from None
        if not i and "\0" in text[:2]:  # UTF-16 without a mark, where no line would be right
            raise UserError(_nul_message(origin, 1))
        line += text.count("\n")
        yield text if i else text.lstrip("\ufeff")


def raw_lines(
    chunks: Iterable[bytes], origin: object, encoding: str | None, lenient: bool = False
) -> Iterator[list[str]]:
    """Yields blocks of lines, without their line ends but otherwise unchanged."""
    rest, count = "", 0
    for text in _with_line_feeds(decode_text(chunks, origin, encoding, lenient)):
        text = rest + text
        if (nul := text.find("\0")) >= 0:
            if not lenient:
                raise BadRow(_nul_message(origin, count + 1 + text.count("\n", 0, nul)))
            text = text.replace("\0", INVALID)
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        if max(map(len, lines)) > LONGEST_LINE:
            number = count + 1 + max(range(len(lines)), key=lambda i: len(lines[i]))
            raise UserError(
                f"{origin}, line {number} has over {LONGEST_LINE:,} characters. "
                "Put one sentence on a line."
            )
        if "\r" in text:
            _refuse_mixed_ends(lines, origin, count)
        rest = lines.pop()
        count += len(lines)
        yield lines
    if rest:
        yield [rest]


def decode_lines(chunks: Iterable[bytes], origin: object) -> Iterator[str]:
    return itertools.chain.from_iterable(map(one_line_each, raw_lines(chunks, origin, None)))


def read_lines(path: Path) -> Iterator[str]:
    return decode_lines(File.at(path).chunks(), path)


def _whole_mark(chunks: Iterator[bytes]) -> bytes:
    """The first chunk, and more if a pipe has delivered only a part of a byte-order mark."""
    first = b""
    for chunk in chunks:
        first += chunk
        if not any(mark.startswith(first) for mark in _BYTE_ORDER_MARKS):
            break
    return first


def _with_line_feeds(pieces: Iterator[str]) -> Iterator[str]:
    """Converts the line ends of an old Mac file: CRs, and perhaps a last LF from an editor."""
    first = next(pieces)
    body = first.rstrip("\r\n")
    is_old_mac = "\n" not in body and (body.count("\r") > 1 or first.endswith("\r"))
    if not is_old_mac:
        yield first
        yield from pieces
        return
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(newlines.decode, itertools.chain([first], pieces))
    yield newlines.decode("", final=True)


def _refuse_mixed_ends(lines: list[str], origin: object, before: int) -> None:
    for number, line in enumerate(lines, before + 1):
        if "\r" in line and (returns := len(INNER_RETURN.findall(line))) >= _MANY_RETURNS:
            raise UserError(
                f"{origin}, line {number} has {returns:,} carriage returns within it, so it is "
                "unclear where a sentence ends. Save the file with one kind of line end."
            )


def _nul_message(origin: object, line: int) -> str:
    return f"{origin}, line {line}: a NUL byte is not text. {_REMEDY}"
