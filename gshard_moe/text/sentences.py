"""Splitting a line into the segments that a model translates.

It is split between sentences and at markup, and a sentence that is too long for the model is cut.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from gshard_moe.text.spans import BREAKS, CLOSING, EMOJI, MASK, MASKS, OPENING, Masked, is_opening

_QUOTES = '"“”„«»「」『』'
# sentencex never splits within quotation marks or brackets, so it is not shown them.
_HIDDEN = re.compile(rf"[{_QUOTES}{OPENING}{CLOSING}{BREAKS}]|(?<!\w)['‘’]|['‘’](?!\w)|^\(|\)$")
_CLOSERS = re.compile(rf"(?:[\"“”«»」』'‘’){CLOSING}]| »(?!\w))*")
_ORDINAL = re.compile(r"(?<![\d.,:])\d{1,3}\.$")
_FIRST_LETTER = re.compile(r"[^\W_]")
_CONTEXT = 40  # characters on each side of a full stop

# From the best place to cut to the worst: after a sentence, a clause, a word, a character.
_CUTS = [
    re.compile(r"[.!?…؟।]+[\"'”’»)]*\s+|[。！？]+[”」』]*"),
    re.compile(r"[,;:]\s+|[，；：、]"),
    re.compile(r"\s+"),
    re.compile(r"."),
]

_MARKUP = re.compile(f"[{BREAKS}{OPENING}{CLOSING}]")
_BREAK = re.compile(f"[{BREAKS}]|[{OPENING}][{CLOSING}]")
_START = re.compile(rf"[\s{EMOJI}]*")
# After a sentence's end, a link is no part of it.
_END = re.compile(
    rf"(?:(?<=[.!?:…。！？])(?:[\s]|(?![{OPENING}{CLOSING}])[{MASKS}])*|[\s{EMOJI}]*)$"
)
_WIDE_PUNCTUATION = tuple("。！？，；：、」』")  # which brings its own space


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def split_sentences(text: str, languages: Collection[str]) -> list[str]:
    """Splits `text` into sentences that add up to it. Numbers and symbols join a neighbour.

    The text is in one of `languages`, which are two-letter codes.
    """
    shown = _HIDDEN.sub(" ", text)
    segments = _sentencex(min(languages) if len(languages) == 1 else "en", shown)
    sentences, start, position = [], 0, 0
    for segment in segments[:-1]:
        stop = position + len(segment.rstrip())
        position += len(segment)
        end = _CLOSERS.match(text, stop).end()  # type: ignore[union-attr]
        sentence = text[start:end]
        following = _FIRST_LETTER.search(text, end)
        if not (following and has_letters(sentence)):
            continue
        before, after = shown[max(start, stop - _CONTEXT) : stop], text[end : end + _CONTEXT]
        if _is_sentence_end(sentence, before, after, languages):
            sentences.append(sentence)
            start = end
    if sentences and not has_letters(text[start:]):
        start -= len(sentences.pop())
    return [*sentences, text[start:]]


def _is_sentence_end(sentence: str, before: str, after: str, languages: Collection[str]) -> bool:
    """Whether to accept a boundary that sentencex proposes.

    `before` ends with the punctuation mark, and `after` starts after any closing quotes.
    """
    mark = before[-1:]
    if not mark or mark not in ".!?…":
        return True
    if not _HIDDEN.sub(" ", after[:1]).isspace():
        return False
    first, following = (_FIRST_LETTER.search(text) for text in (sentence, after))
    if first and following and following[0].islower() and not first[0].islower():
        return False
    if mark != ".":
        return not (sentence[-1] in _QUOTES and after[1:2].isalpha())  # as in "Why?" Tom asked.
    if _ORDINAL.search(before) and set(languages) != {"en"}:
        return False
    # If any of the languages reads the word as an abbreviation, the sentence goes on.
    sample = before + _HIDDEN.sub(" ", after)
    others = filter(_has_full_stops, languages) if len(languages) > 1 else ()
    return all(len(before) in _stops(language, sample) for language in others)


def _stops(language: str, text: str) -> list[int]:
    segments = _sentencex(language, text)
    return [len(text[:end].rstrip()) for end in itertools.accumulate(map(len, segments))]


@functools.cache
def _has_full_stops(language: str) -> bool:
    return len(_sentencex(language, "Something happens. Something follows.")) == 2


def _sentencex(language: str, text: str) -> list[str]:
    """Splits as the library does. An unknown language gets the rules of English."""
    import sentencex

    return sentencex.segment(language, text)


def cut_to_fit(text: str, fits: Callable[[str], bool], level: int = 0) -> list[str]:
    """Cuts `text` into parts that fit: at every sentence end, then nearest to the middle."""
    if len(text.strip()) <= 1 or fits(text):
        return [text]
    for i, pattern in enumerate(_CUTS[level:], level):
        if cuts := [match.end() for match in pattern.finditer(text) if match.end() < len(text)]:
            if i:
                cuts = [min(cuts, key=lambda cut: abs(2 * cut - len(text)))]
            parts = (text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)]))
            return [piece for part in parts for piece in cut_to_fit(part, fits, max(i, 1))]
    return [text]


class Segments(NamedTuple):
    """The `texts` to translate, and the `gaps` around them, which are kept as they are.

    There is one more gap than texts. The tags within a text nest, and none is a break.
    """

    texts: list[str]
    gaps: list[str]

    @classmethod
    def of(cls, parts: Iterable[str], line: Masked, keeps_symbols: bool) -> "Segments":
        """Segments `parts`, which add up to `line`, as its sentences do."""
        texts, gaps = [], [""]
        for piece in (piece for part in parts for piece in _cut_at_markup(part, line)):
            before, text, after = _peeled(piece, line)
            if has_letters(text) or (text and not keeps_symbols and not MASK.search(text)):
                gaps[-1] += before
                texts.append(text)
                gaps.append(after)
            else:
                gaps[-1] += piece
        return cls(texts, gaps)

    def join(self, translations: Sequence[str]) -> str:
        """Puts translations between the gaps, spacing sentences as their script requires."""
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
    """Cuts at each break, and at each tag whose partner is past a break or outside the text."""
    pieces, start = [], 0
    closings: set[str] = set()
    for match in _MARKUP.finditer(text):
        mask, place = match[0], match.start()
        if is_opening(mask):
            end = text.find(line.closing(mask), place)
            if end > place and not _BREAK.search(text, place, end + 1):
                closings.add(line.closing(mask))
                continue
        if mask not in closings:
            pieces += [text[start:place], mask]
            start = place + 1
    return [*pieces, text[start:]]


def _peeled(text: str, line: Masked) -> tuple[str, str, str]:
    """Splits a text into its leading spaces and markup, its words, and what trails them."""
    if not MASK.search(text):
        inner = text.strip()
        before, _, after = text.partition(inner) if inner else ("", "", text)
        return before, inner, after
    start = _START.match(text).end()  # type: ignore[union-attr]
    end = _END.search(text, start).start()  # type: ignore[union-attr]
    if end > start + 1 and is_opening(text[start]) and text[end - 1] == line.closing(text[start]):
        before, inner, after = _peeled(text[start + 1 : end - 1], line)
        return text[: start + 1] + before, inner, after + text[end - 1 :]
    return text[:start], text[start:end], text[end:]
