"""A line as segments for the model, and what stands between them and needs no translation."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gshard_moe.text.sentences import has_letters
from gshard_moe.text.spans import BREAKS, CLOSING, EMOJI, MASKS, OPENING, Masked

_MASK = re.compile(f"[{MASKS}]")
_MARKUP = re.compile(f"[{BREAKS}{OPENING}{CLOSING}]")
_BREAK = re.compile(f"[{BREAKS}]|[{OPENING}][{CLOSING}]")
_IS_OPENING = re.compile(f"[{OPENING}]").match
_START = re.compile(rf"[\s{EMOJI}]*")
# After a sentence's end, a link is no part of it.
_END = re.compile(
    rf"(?:(?<=[.!?:…。！？])(?:[\s]|(?![{OPENING}{CLOSING}])[{MASKS}])*|[\s{EMOJI}]*)$"
)
_WIDE_PUNCTUATION = tuple("。！？，；：、」』")  # which brings its own space


class Segments(NamedTuple):
    """There is one more gap than texts. The tags of each text nest, and none is a break."""

    texts: list[str]
    gaps: list[str]

    @classmethod
    def of(cls, parts: Iterable[str], line: Masked, keeps_symbols: bool) -> "Segments":
        """From the sentences of `line`, or other parts that add up to it."""
        texts, gaps = [], [""]
        for piece in (piece for part in parts for piece in _cut_at_markup(part, line)):
            before, text, after = _peeled(piece, line)
            if has_letters(text) or (text and not keeps_symbols and not _MASK.search(text)):
                gaps[-1] += before
                texts.append(text)
                gaps.append(after)
            else:
                gaps[-1] += piece
        return cls(texts, gaps)

    def join(self, translations: Sequence[str]) -> str:
        """Sentences are spaced as the translation's script has it, and markup as it was."""
        result = self.gaps[0]
        for source, text, gap in zip(self.texts, translations, self.gaps[1:], strict=True):
            if not gap.strip():
                gap = "" if _ends_wide(text) else " "
            elif _ends_wide(source) and not _ends_wide(text) and " " not in gap:
                text += " "
            result += text + gap
        return result.strip()


def _ends_wide(text: str) -> bool:
    return text.rstrip("”").endswith(_WIDE_PUNCTUATION)


def _cut_at_markup(text: str, line: Masked) -> list[str]:
    """At each break, and at each tag whose partner lies beyond one or beyond the text."""
    pieces, start = [], 0
    closings: set[str] = set()
    for match in _MARKUP.finditer(text):
        mask, place = match[0], match.start()
        if _IS_OPENING(mask):
            end = text.find(line.closing(mask), place)
            if end > place and not _BREAK.search(text, place, end + 1):
                closings.add(line.closing(mask))
                continue
        if mask not in closings:
            pieces += [text[start:place], mask]
            start = place + 1
    return [*pieces, text[start:]]


def _peeled(text: str, line: Masked) -> tuple[str, str, str]:
    """What comes before the words, they, and what comes after."""
    if not _MASK.search(text):
        inner = text.strip()
        before, _, after = text.partition(inner) if inner else ("", "", text)
        return before, inner, after
    start = _START.match(text).end()  # type: ignore[union-attr]
    end = _END.search(text, start).start()  # type: ignore[union-attr]
    if end > start + 1 and _IS_OPENING(text[start]) and text[end - 1] == line.closing(text[start]):
        before, inner, after = _peeled(text[start + 1 : end - 1], line)
        return text[: start + 1] + before, inner, after + text[end - 1 :]
    return text[:start], text[start:end], text[end:]
