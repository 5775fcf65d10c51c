"""Translation memories, and the XML test sets that WMT has published since 2021."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.localization import read_xliff
from gshard_moe.data.formats.readers import SourceFile, register_reader
from gshard_moe.data.formats.xml_parser import read_elements
from gshard_moe.data.languages import spelled
from gshard_moe.errors import UserError


@register_reader("tmx")
def read_tmx(file: SourceFile, inline_codes: bool = True) -> Iterator[Record]:
    return read_elements(file, _Memory(), inline_codes)


@register_reader("xml")
def read_xml(file: SourceFile, inline_codes: bool = True) -> Iterable[Record]:
    with file.open() as stream:
        start = stream.read(8192).replace(b"\0", b"")  # the names are ASCII in UTF-16 too
    root = re.search(rb"<([A-Za-z]\w*)", re.sub(rb"(?s)<!--.*?-->", b"", start))
    name = root[1].decode() if root else ""
    if name == "xliff":
        return read_xliff(file)
    if name not in ("tmx", "dataset"):
        raise UserError(
            f"{file.name} is neither a WMT test set, which starts <dataset>, nor a translation "
            "memory, which starts <tmx> or <xliff>. For SGM, which has a file for each language, "
            "write a pattern such as test.{lang}.xml."
        )
    return read_elements(file, _Memory() if name == "tmx" else _TestSet(), inline_codes)


class _Memory:
    """Makes a record of each <tu> of a TMX file."""

    def __init__(self) -> None:
        self._unit: dict[str, str] = {}
        self._language = ""
        self._line = 0

    def start(self, name: str, attributes: dict[str, str], line: int) -> None:
        if name == "tu":
            self._unit, self._line = {}, line
        elif name == "tuv":
            self._language = spelled(attributes.get("xml:lang") or attributes.get("lang", ""))
            if not self._language:
                raise UserError("a <tuv> has no xml:lang.")

    def segment(self, text: str) -> None:
        self._unit.setdefault(self._language, text)

    def end(self, name: str) -> list[tuple[int, Record]]:
        return [(self._line, self._unit)] if name == "tu" else []


class _Part(NamedTuple):
    """A <src> or a <ref>. Its fields sort a language's texts: the source, then by translator."""

    is_reference: bool
    translator: str
    language: str


class _TestSet:
    """A <doc> has a <src>, any <ref>s, and perhaps the <hyp>s of the systems that took part."""

    def __init__(self) -> None:
        self._is_suite = False
        self._part: _Part | None = None
        self._seen: collections.Counter[str] = collections.Counter()  # ids in this part
        self._lines: dict[str, int] = {}  # of the source's segments, by their id
        self._texts: dict[str, list[tuple[_Part, str]]] = collections.defaultdict(list)

    def start(self, name: str, attributes: dict[str, str], line: int) -> None:
        if name == "doc":
            self._is_suite = "testsuite" in attributes
            self._lines.clear()
            self._texts.clear()
        elif name in ("src", "ref"):
            if not (language := spelled(attributes.get("lang", ""))):
                raise UserError(f"a <{name}> has no lang.")
            self._part = _Part(name == "ref", attributes.get("translator", ""), language)
            self._seen.clear()
        elif name == "seg" and self._part:
            self._id = attributes.get("id", str(self._seen.total() + 1))
            self._seen[self._id] += 1
            if self._seen[self._id] > 1:
                self._id += f" ({self._seen[self._id]})"
            if not self._part.is_reference:
                self._lines[self._id] = line

    def segment(self, text: str) -> None:
        if self._part:
            self._texts[self._id].append((self._part, text.strip()))

    def end(self, name: str) -> list[tuple[int, Record]]:
        if name in ("src", "ref"):
            self._part = None
        if name != "doc" or self._is_suite:  # test suites are no part of the official score
            return []
        translated = {i for i, own in self._texts.items() if any(p.is_reference for p, _ in own)}
        if translated and (odd := translated ^ self._lines.keys()):
            has, lacks = ("src", "ref") if min(odd) in self._lines else ("ref", "src")
            raise UserError(f"this <doc> has segment {min(odd)} in a <{has}>, but in no <{lacks}>.")
        languages = {part.language for texts in self._texts.values() for part, _ in texts}
        return [(line, self._record(id_, languages)) for id_, line in self._lines.items()]

    def _record(self, id_: str, languages: set[str]) -> Record:
        record: dict[str, list[str]] = {language: [] for language in sorted(languages)}
        for part, text in sorted(self._texts[id_], key=lambda item: item[0]):
            if text:
                record[part.language].append(text)
        return record
