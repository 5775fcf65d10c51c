"""Streaming XML. Expat fetches nothing, and entities that a file declares are refused."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, Protocol
from xml.parsers import expat

from gshard_moe.data.files.lines import INVALID, LONGEST_LINE
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.readers import SourceFile
from gshard_moe.errors import UserError

_DECLARED = re.compile(rb"\s*<\?xml[^>]*encoding=[\"']((?!utf-?16)[\w-]+)", re.IGNORECASE)
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_REFERENCE = re.compile(r"&#(?:x([\da-fA-F]{1,8})|(\d{1,8}));")
_UNFINISHED_REFERENCE = re.compile(r"&(#\w{0,9})?\Z")
_CODES = {"bpt", "ept", "it", "ph", "ut"}  # TMX keeps the original's markup in these


class Elements(Protocol):
    """Makes records of one kind of XML. A `UserError` gets the file and line put before it."""

    def start(self, name: str, attributes: dict[str, str], line: int) -> None: ...

    def segment(self, text: str) -> None:
        """The text of a <seg> that has just ended."""

    def end(self, name: str) -> list[tuple[int, Record]]:
        """The records that are now complete, with their lines."""


def read_elements(file: SourceFile, elements: Elements) -> Iterator[Record]:
    file.encoding = file.encoding or _declared_encoding(file)
    parser = _Parser(elements)
    for text, is_last in _allowed_text(file):
        try:
            parser.expat.Parse(text, is_last)
        except expat.ExpatError as error:
            raise UserError(f"{file.name} is not valid XML: {error}.") from None
        except UserError as error:
            raise UserError(
                f"{file.name}, line {parser.expat.CurrentLineNumber}: {error}"
            ) from None
        for file.line, record in parser.done:
            yield record
        parser.done.clear()


def _declared_encoding(file: SourceFile) -> str | None:
    with file.open() as stream:
        declared = _DECLARED.match(stream.read(1000))
    encoding = declared and declared[1].decode()
    try:
        b"a".decode(codecs.lookup(encoding or "utf-8").name, "ignore")
    except LookupError:
        raise UserError(f"{file.name} declares the unknown encoding {encoding}.") from None
    return encoding


def _allowed_text(file: SourceFile) -> Iterator[tuple[str, bool]]:
    """Without the control characters that XML forbids, and that translation tools still export."""

    def allowed(reference: re.Match[str]) -> str:
        code = int(reference[1], 16) if reference[1] else int(reference[2])
        if code > 0x10FFFF or 0xD800 <= code < 0xE000:
            return INVALID if file.is_lenient else reference[0]
        return _dropped(chr(code)) if _FORBIDDEN.match(chr(code)) else reference[0]

    rest = ""
    for i, piece in enumerate(file.text()):
        text = rest + (piece if i else piece.lstrip())
        unfinished = _UNFINISHED_REFERENCE.search(text[-12:])
        rest = unfinished[0] if unfinished else ""
        text = _FORBIDDEN.sub(lambda found: _dropped(found[0]), text.removesuffix(rest))
        yield _REFERENCE.sub(allowed, text), False
    yield rest, True


def _dropped(character: str) -> str:
    return " " if character in "\v\f" else ""  # a word processor's line and page breaks


class _Parser:
    def __init__(self, elements: Elements) -> None:
        self.done: list[tuple[int, Record]] = []
        self.expat = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._entity
        self._elements = elements
        self._segment: str | None = None
        self._in_codes = 0

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._elements.start(name, attributes, self.expat.CurrentLineNumber)
        if name == "seg":
            self._segment = ""
        self._in_codes += name in _CODES

    def _end(self, name: str) -> None:
        if name == "seg":
            self._elements.segment(self._segment or "")
            self._segment = None
        self.done += self._elements.end(name)
        self._in_codes -= name in _CODES

    def _characters(self, text: str) -> None:
        if self._segment is not None and not self._in_codes:
            self._segment += re.sub(r"\s*\n\s*", " ", text) if "\n" in text else text
            if len(self._segment) > LONGEST_LINE:
                raise UserError(f"a segment has over {LONGEST_LINE:,} characters.")

    def _entity(self, name: str, *_: Any) -> None:
        raise UserError(f"the entity '{name}' is not expanded. Write its text in its place.")
