"""Streaming XML, and turning the inline codes of TMX and XLIFF back into markup.

Expat fetches nothing, and entities that a file declares are refused. If a file does not say which
markup a code stands for, the code becomes XLIFF's neutral tag, <g> or <x/>.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol
from xml.parsers import expat

from gshard_moe.data.files.lines import INVALID, LONGEST_LINE
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.readers import SourceFile, use_declared_encoding
from gshard_moe.errors import UserError

_DECLARED = re.compile(rb"\A\s*<\?xml[^>]*encoding=[\"']((?!utf-?16)[\w-]+)", re.IGNORECASE)
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_REFERENCE = re.compile(r"&#(?:x([\da-fA-F]{1,8})|(\d{1,8}));")
_UNFINISHED_REFERENCE = re.compile(r"&(#\w{0,9})?\Z")

# These hold the original's markup as their text, if at all.
_CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}

_PAIRS = {"g", "pc"}  # these enclose text
_STARTS, _ENDS = {"bpt", "bx", "sc"}, {"ept", "ex", "ec"}


class Elements(Protocol):
    """Makes records from one kind of XML. The parser adds the file and line to a `UserError`."""

    def start(self, name: str, attributes: dict[str, str], line: int) -> None: ...

    def segment(self, text: str) -> None:
        """The text of a <seg> that has just ended."""

    def end(self, name: str) -> list[tuple[int, Record]]:
        """The records that are now complete, with their lines."""


def read_elements(file: SourceFile, elements: Elements, keep_codes: bool) -> Iterator[Record]:
    parser = _Parser(elements, keep_codes)
    for _ in _parsed(file, parser.expat):
        for file.line, record in parser.done:
            yield record
        parser.done.clear()


def checked_xml(file: SourceFile) -> tuple[str, dict[str, str]]:
    """Checks a file for another parser: returns its text and the root's attributes.

    The XML declaration is removed, because the text is already decoded.
    """
    parser, root = expat.ParserCreate(), {}

    def start(name: str, attributes: dict[str, str]) -> None:
        root.update(attributes)
        parser.StartElementHandler = None

    parser.StartElementHandler = start
    text = "".join(_parsed(file, parser))
    return re.sub(r"\A<\?xml\s[^>]*>", "", text), root


def _parsed(file: SourceFile, parser: expat.XMLParserType) -> Iterator[str]:
    """Feeds the file to `parser`, and yields each piece of text once it has been parsed."""
    use_declared_encoding(file, _DECLARED)
    file.has_inline_markup = True
    parser.EntityDeclHandler = parser.SkippedEntityHandler = _refuse_entity
    for text, is_last in _allowed_text(file):
        try:
            parser.Parse(text, is_last)
        except expat.ExpatError as error:
            raise UserError(f"{file.name} is not valid XML: {error}.") from None
        except UserError as error:
            raise UserError(f"{file.name}, line {parser.CurrentLineNumber}: {error}") from None
        yield text


def _refuse_entity(name: str, *_: Any) -> None:
    raise UserError(f"the entity '{name}' is not expanded. Write its text in its place.")


def _allowed_text(file: SourceFile) -> Iterator[tuple[str, bool]]:
    """Yields pieces of text, and whether each is the last.

    It drops the control characters that XML forbids but translation tools still export.
    """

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
    def __init__(self, elements: Elements, keep_codes: bool) -> None:
        self.done: list[tuple[int, Record]] = []
        self.expat = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters
        self._elements, self._keep_codes = elements, keep_codes
        self._segment: str | None = None
        self._open_codes: list[tuple[int, str]] = []  # where each starts, and its neutral tag

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._elements.start(name, attributes, self.expat.CurrentLineNumber)
        if name == "seg":
            self._segment = ""
        elif name in _CODES:
            self._open_codes.append((len(self._segment or ""), _neutral_tag(name, attributes)))

    def _end(self, name: str) -> None:
        if name == "seg":
            self._elements.segment(self._segment or "")
            self._segment = None
        elif name in _CODES:
            start, tag = self._open_codes[-1]
            if start == len(self._segment or ""):
                self._characters(tag)
            self._open_codes.pop()
        self.done += self._elements.end(name)

    def _characters(self, text: str) -> None:
        if self._segment is not None and (self._keep_codes or not self._open_codes):
            self._segment += unwrapped(text)
            if len(self._segment) > LONGEST_LINE:
                raise UserError(f"a segment has over {LONGEST_LINE:,} characters.")


def unwrapped(text: str) -> str:
    """Joins the lines of a text that was wrapped or indented in its file."""
    return re.sub(r"\s*\n\s*", " ", text) if "\n" in text else text


def _neutral_tag(name: str, attributes: Mapping[str, str]) -> str:
    if name in _ENDS:
        return "</g>"
    # In TMX it is `x` that matches a code across languages, and `i` may differ.
    id_ = attributes.get("x") or attributes.get("i") or attributes.get("id")
    label = f' id="{id_}"' if id_ else ""
    return f"<g{label}>" if name in _STARTS else f"<x{label}/>"


def marked_up(element: Any, data: Mapping[str, str]) -> str:
    """The text in an XLIFF element. `data` is the unit's <originalData>, by id."""
    parts = [element.text or ""]
    for child in element:
        if isinstance(child.tag, str):  # comments and processing instructions have no name
            parts.append(_markup(child, data))
        parts.append(child.tail or "")
    return "".join(parts)


def _markup(element: Any, data: Mapping[str, str]) -> str:
    name, attributes = element.tag.rpartition("}")[2], element.attrib
    inner = marked_up(element, data)

    def original(side: str = "") -> str | None:
        return data.get(attributes.get(f"dataRef{side}")) or attributes.get(f"disp{side}")

    if name in _PAIRS:
        start, end = original("Start"), original("End")
        if not (start and end):
            start, end = _neutral_tag("bpt", attributes), _neutral_tag("ept", attributes)
        return start + inner + end
    if name in _CODES:
        return inner or original() or attributes.get("equiv-text") or _neutral_tag(name, attributes)
    return inner  # an annotation, such as <mrk>
