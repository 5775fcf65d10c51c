"""The SGM test sets of WMT up to 2020, of NIST and of IWSLT: a file for each language.

They are not XML, since `&` and `<` stand unescaped in the text. One file may hold several
references, each with all the documents in an order of its own.
"""

import collections
import functools
import html.parser
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gshard_moe.data.files.archives import File
from gshard_moe.data.files.lines import LONGEST_LINE, decode_text, one_line, raw_lines
from gshard_moe.data.files.staging import Draft, Recipe
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import cached_json

_VERSION = 2
_START = re.compile(r"\s*(<[?!][^>]*>\s*)*<(srcset|refset|tstset|mteval)\b", re.IGNORECASE)
_BARE_AMPERSAND = re.compile(r"&(?!(amp|lt|gt|quot|apos|#\d{1,7}|#x[\da-fA-F]{1,6});)")
_BARE_BRACKET = re.compile(r"<(?!/?(seg|doc)[\s>/])", re.IGNORECASE)


class _Segment(NamedTuple):
    key: tuple[str, str]  # the ids of its document and of itself
    line: int
    text: str


def sgm_recipe(file: File, leader: File, encoding: str | None, lenient: bool) -> Recipe:
    """Stages each reference in `file`, in the order of the segments of `leader`."""
    write = functools.partial(_write, file, leader, encoding, lenient)
    key = [_VERSION, file.stamp, leader.stamp, encoding, lenient]
    return Recipe(key, write, file.size, [file, leader])


def is_sgm(file: File, encoding: str | None) -> bool:
    def look() -> bool:
        return bool(
            _START.match(next(decode_text([file.checked_start()], file.name, encoding, True)))
        )

    return cached_json("starts", [_VERSION, file.stamp, encoding], look)


def _write(file: File, leader: File, encoding: str | None, lenient: bool, draft: Draft) -> None:
    order = dict.fromkeys(segment.key for segment in _segments(leader, encoding, lenient))
    found = collections.defaultdict(list)
    for segment in _segments(file, encoding, lenient):
        found[segment.key].append(segment)
    for has, lacks, keys in (
        (leader, file, order.keys() - found),
        (file, leader, found - order.keys()),
    ):
        if keys:
            document, number = min(keys)
            raise UserError(
                f"{has.name} has segment {number} of document '{document}', and {lacks.name} "
                "does not. Are they from one test set?"
            )
    for k in range(max(map(len, found.values()), default=1)):
        # Where a reference is lacking the first stands in, which changes no score.
        filled = ([s for s in found[key] if s.text] or found[key] for key in order)
        segments = [own[k if k < len(own) else 0] for own in filled]
        draft[str(k)].add([s.text for s in segments], np.array([(0, 0, s.line) for s in segments]))


def _segments(file: File, encoding: str | None, lenient: bool) -> Iterator[_Segment]:
    parser = _Parser(file.name)
    blocks = raw_lines(file.chunks(), file.name, encoding, lenient)
    for line in itertools.chain.from_iterable(blocks):
        parser.feed(_BARE_BRACKET.sub("&lt;", _BARE_AMPERSAND.sub("&amp;", f"{line}\n")))
        yield from parser.done
        parser.done.clear()
    parser.require_closed()


class _Parser(html.parser.HTMLParser):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.done: list[_Segment] = []
        self._name = name
        self._document = ""
        self._seen: collections.Counter[str] = collections.Counter()  # ids in this document
        self._open: _Segment | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.require_closed()
        if tag == "doc":
            self._document = dict(attrs).get("docid") or ""
            self._seen.clear()
            return
        number = dict(attrs).get("id") or str(self._seen.total() + 1)
        self._seen[number] += 1
        if self._seen[number] > 1:
            number += f" ({self._seen[number]})"
        self._open = _Segment((self._document, number), self.getpos()[0], "")

    def handle_data(self, data: str) -> None:
        if self._open:
            self._open = self._open._replace(text=self._open.text + data)
            if len(self._open.text) > LONGEST_LINE:
                self.require_closed()

    def handle_endtag(self, tag: str) -> None:
        if self._open and tag == "seg":
            self.done.append(self._open._replace(text=one_line(self._open.text)))
            self._open = None

    def require_closed(self) -> None:
        if self._open:
            raise UserError(f"{self._name}, line {self._open.line}: a <seg> is not closed.")
