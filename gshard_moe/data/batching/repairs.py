"""Undoing what a careless export does to text: HTML entities, and UTF-8 that was decoded twice."""

import re
from collections.abc import Sequence

import ftfy

from gshard_moe.data.batching.faults import Fault
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.lines import one_line

REPAIRABLE = Fault.entities | Fault.garbled

_ENTITY = re.compile(r"&#?\w+;")
_ESCAPED_IN_XML = frozenset("&<>\"'")
# A closing or an empty tag, or one with an attribute. A lone <name> is as often a placeholder.
_TAG = re.compile(r"""</[A-Za-z][\w:.-]*>|<[A-Za-z][\w:.-]*(\s*/>|\s+[\w:-]+=["'])""")
_LEAST_TAGGED = 0.05  # of the lines of a file that is XML throughout


def _characters(encoding: str, codes: bytes) -> str:
    return re.escape(codes.decode(encoding, "ignore"))


def _misread_utf8() -> re.Pattern[str]:
    """Two bytes of UTF-8 as another encoding shows them. ftfy is too slow to see every line."""
    rest = bytes(range(0x80, 0xC0))
    # In the last three most such pairs are sound, so only Latin, Cyrillic and quotes are sought.
    every, some = bytes(range(0xC2, 0xF5)), b"\xc3\xc4\xc5\xd0\xd1\x80"
    starts = {"latin-1": every, "cp1252": every, "cp1250": some, "cp1251": some, "macroman": some}
    pairs = "|".join(
        f"[{_characters(e, own)}][{_characters(e, rest)}]" for e, own in starts.items()
    )
    seconds = "".join(_characters(encoding, rest) for encoding in starts)
    unit = r"(?<![^\W\d]..)(?<![ÂÃ].)([ -@]|$)"  # a pair that stands alone, as Å² does
    return re.compile(f"[{seconds}](?<={pairs})(?!{unit})")  # the rarer one first, for speed


_MISREAD = _misread_utf8()


def is_xml(bitext: Bitext) -> bool:
    """Whether so many lines have tags that `&lt;` is an escape in the others too."""
    sample = [text for file in bitext.files[:2] for text in file.sample().values()]
    return sum(bool(_TAG.search(text)) for text in sample) > _LEAST_TAGGED * len(sample)


def repairs(
    texts: Sequence[str], in_xml: bool, faults: Fault = REPAIRABLE
) -> dict[int, tuple[str, Fault]]:
    """The places of the texts with any of `faults`, each with its sound form and what it had."""
    found = {}
    for i, text in enumerate(texts):
        if "&" not in text and (text.isascii() or not _MISREAD.search(text)):
            continue
        unescaped = _unescaped(text, in_xml) if Fault.entities in faults else text
        decoded = _decoded(unescaped) if Fault.garbled in faults else unescaped
        had = Fault.entities * (unescaped != text) | Fault.garbled * (decoded != unescaped)
        if had:
            found[i] = one_line(decoded), Fault(had)  # `&#10;` must not start a line
    return found


def repaired(texts: Sequence[str], in_xml: bool) -> list[str]:
    found = repairs(texts, in_xml)
    return [found[i][0] if i in found else text for i, text in enumerate(texts)]


def _unescaped(text: str, in_xml: bool) -> str:
    kept = _ESCAPED_IN_XML if in_xml or _TAG.search(text) else ()

    def character(entity: re.Match[str]) -> str:
        meant = ftfy.fixes.unescape_html(entity[0])
        return entity[0] if meant in kept else meant

    while (plainer := _ENTITY.sub(character, text)) != text:  # as for `&amp;quot;`
        text = plainer
    return text


def _decoded(text: str) -> str:
    return ftfy.fix_encoding(text) if _MISREAD.search(text) else text
