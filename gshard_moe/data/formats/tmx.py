"""Translation memories. Expat fetches nothing, and entities that a file declares are refused."""

import codecs
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.parsers import expat

from gshard_moe.data.files.archives import read_chunks
from gshard_moe.data.files.lines import LONGEST_LINE, decode_text
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.readers import SourceFile, register_reader
from gshard_moe.data.languages import spelled
from gshard_moe.errors import UserError

_CODES = {"bpt", "ept", "it", "ph", "ut"}  # these hold the original's markup, not its text
_DECLARED = re.compile(rb"\s*<\?xml[^>]*encoding=[\"']((?!utf-?16)[\w-]+)", re.IGNORECASE)


@register_reader("tmx")
def read_tmx(file: SourceFile) -> Iterator[Record]:
    path = file.path
    chunks = read_chunks(path)
    first = next(chunks, b"")
    declared = _DECLARED.match(first)
    encoding = file.encoding or (declared[1].decode() if declared else "utf-8")
    try:
        b"a".decode(codecs.lookup(encoding).name, "ignore")
    except LookupError:
        raise UserError(f"{path} declares the unknown encoding {encoding}.") from None
    units = _Units(path)
    try:
        for i, text in enumerate(decode_text(itertools.chain([first], chunks), path, encoding)):
            units.parser.Parse(text if i else text.lstrip())
            yield from units.done
            units.done.clear()
        units.parser.Parse("", True)
    except expat.ExpatError as error:
        raise UserError(f"{path} is not valid XML: {error}.") from None
    yield from units.done


class _Units:
    def __init__(self, path: Path) -> None:
        self.done: list[Record] = []
        self.parser = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._entity
        self._path = path
        self._unit: dict[str, str] = {}
        self._language = ""
        self._segment: str | None = None
        self._in_codes = 0

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        if name == "tuv":
            self._language = spelled(attributes.get("xml:lang") or attributes.get("lang", ""))
            if not self._language:
                raise self._error("a <tuv> has no xml:lang")
        elif name == "seg":
            self._segment = ""
        self._in_codes += name in _CODES

    def _end(self, name: str) -> None:
        if name == "seg":
            self._unit.setdefault(self._language, self._segment or "")
            self._segment = None
        elif name == "tu":
            self.done.append(self._unit)
            self._unit = {}
        self._in_codes -= name in _CODES

    def _characters(self, text: str) -> None:
        if self._segment is not None and not self._in_codes:
            self._segment += re.sub(r"\s*\n\s*", " ", text) if "\n" in text else text
            if len(self._segment) > LONGEST_LINE:
                raise self._error(f"a segment has over {LONGEST_LINE:,} characters")

    def _entity(self, name: str, *_: Any) -> None:
        raise self._error(f"the entity '{name}' is not expanded. Write its text in its place")

    def _error(self, message: str) -> UserError:
        return UserError(f"{self._path}, line {self.parser.CurrentLineNumber}: {message}.")
