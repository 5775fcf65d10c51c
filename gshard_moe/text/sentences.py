"""Finding the sentences of a line, and cutting one that is longer than a model can read."""

import functools
import itertools
import re
from collections.abc import Callable, Collection

from gshard_moe.text.spans import BREAKS, CLOSING, OPENING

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


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def split_sentences(text: str, languages: Collection[str]) -> list[str]:
    """Parts that add up to `text`, which is in one of `languages`, given as two-letter codes.

    Numbers and symbols stay with a neighbour.
    """
    shown = _HIDDEN.sub(" ", text)
    segments = _segments(min(languages) if len(languages) == 1 else "en", shown)
    sentences, start, position = [], 0, 0
    for segment in segments[:-1]:
        stop = position + len(segment.rstrip())
        position += len(segment)
        end = _CLOSERS.match(text, stop).end()  # type: ignore[union-attr]
        sentence = text[start:end]
        following = _FIRST_LETTER.search(text, end)
        if not (following and has_letters(sentence)):
            continue
        if _ends(
            sentence, shown[max(start, stop - _CONTEXT) : stop], text[end:][:_CONTEXT], languages
        ):
            sentences.append(sentence)
            start = end
    if sentences and not has_letters(text[start:]):
        start -= len(sentences.pop())
    return [*sentences, text[start:]]


def _ends(sentence: str, before: str, after: str, languages: Collection[str]) -> bool:
    """Whether sentencex is right. `before` ends with the punctuation, and `after` follows all."""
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
    # An abbreviation in any of the languages is taken for one.
    sample = before + _HIDDEN.sub(" ", after)
    others = filter(_has_full_stops, languages) if len(languages) > 1 else ()
    return all(len(before) in _stops(language, sample) for language in others)


def _stops(language: str, text: str) -> list[int]:
    segments = _segments(language, text)
    return [len(text[:end].rstrip()) for end in itertools.accumulate(map(len, segments))]


@functools.cache
def _has_full_stops(language: str) -> bool:
    return len(_segments(language, "Something happens. Something follows.")) == 2


def _segments(language: str, text: str) -> list[str]:
    """An unknown language gets the rules of English."""
    import sentencex

    return sentencex.segment(language, text)


def cut_to_fit(text: str, fits: Callable[[str], bool], level: int = 0) -> list[str]:
    """Parts that each fit, and that add up to `text`. Sentences stay apart."""
    if len(text.strip()) <= 1 or fits(text):
        return [text]
    for i, pattern in enumerate(_CUTS[level:], level):
        if cuts := [match.end() for match in pattern.finditer(text) if match.end() < len(text)]:
            if i:
                cuts = [min(cuts, key=lambda cut: abs(2 * cut - len(text)))]
            parts = (text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)]))
            return [piece for part in parts for piece in cut_to_fit(part, fits, max(i, 1))]
    return [text]
