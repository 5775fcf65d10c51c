"""Putting paired tags around the words of a translation that match the tagged source words."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gshard_moe.text.spans import CLOSING, OPENING, is_opening
from gshard_moe.text.stand_ins import TOKEN

TAG = re.compile(f"([{OPENING}{CLOSING}])")
_INNERMOST = re.compile(f"[{OPENING}][^{OPENING}{CLOSING}]*[{CLOSING}]")
_SLACK = 20  # characters, as a short phrase may be part of a long word
_DISTANCE = 0.3  # the cost of being a whole sentence away from the place in the source
_ORDERS = (1, 2, 3)  # of character n-grams


class Element(NamedTuple):
    opening: str
    closing: str
    phrase: str  # between them, without tags
    place: float  # of its middle, as a share of the sentence
    children: list["Element"]


def parse(text: str) -> tuple[str, list[Element]]:
    """The text without its tags, which must nest, and its outermost elements."""
    whole, plain = TAG.sub("", text), ""
    levels: list[list[Element]] = [[]]
    unclosed = []
    for part in TAG.split(text):
        if is_opening(part):
            unclosed.append((part, len(plain)))
            levels.append([])
        elif TAG.match(part):
            (opening, start), children = unclosed.pop(), levels.pop()
            place = (start + len(plain)) / 2 / len(whole)
            levels[-1].append(Element(opening, part, plain[start:].strip(), place, children))
        else:
            plain += part
    return " ".join(whole.split()), levels[0]


def phrases(elements: Sequence[Element]) -> Iterator[str]:
    for element in elements:
        yield element.phrase
        yield from phrases(element.children)


def keeps_nesting(output: str, source: str) -> bool:
    """Whether the source's tags, which `output` has, still nest there and are not empty."""
    while match := _INNERMOST.search(source):
        opening, closing = match[0][0], match[0][-1]
        inner = output[output.index(opening) + 1 : output.index(closing)]
        if not inner.strip() or TAG.search(inner):
            return False
        source, output = (
            text.replace(opening, "").replace(closing, "") for text in (source, output)
        )
    return True


def placed(text: str, elements: Sequence[Element], translations: Mapping[str, str]) -> str:
    """Puts each element's tags around the words most like its phrase or its translation."""
    tokens = [token.span() for token in TOKEN.finditer(text) if not token[0].isspace()]

    def ranked(element: Element, start: int, end: int) -> list[tuple[float, int, int]]:
        """The runs of tokens from `start` to `end`, the likeliest first."""
        own = [span for span in tokens if start <= span[0] and span[1] <= end]
        forms = element.phrase, translations[element.phrase].rstrip(".")
        wanted, longest = list(map(_grams, forms)), 2 * max(map(len, forms)) + _SLACK
        runs = [(a, b) for i, (a, _) in enumerate(own) for _, b in own[i:] if b - a <= longest]

        def score(a: int, b: int) -> float:
            grams = _grams(text[a:b])
            distance = abs((a + b) / 2 / len(text) - element.place)
            return max(_likeness(grams, other) for other in wanted) - _DISTANCE * distance

        return sorted(((score(a, b), a, b) for a, b in runs), reverse=True)

    def within(elements: Sequence[Element], start: int, end: int) -> str:
        options = [(ranked(element, start, end), element) for element in elements]
        placed: list[tuple[int, int, Element]] = []
        for runs, element in sorted(options, key=lambda option: option[0][:1], reverse=True):
            free = ((a, b) for _, a, b in runs if all(b <= c or d <= a for c, d, _ in placed))
            placed.append((*next(free, (end, end)), element))
        result = ""
        for a, b, element in sorted(placed):
            result += text[start:a] + element.opening + within(element.children, a, b)
            result += element.closing
            start = b
        return result + text[start:end]

    return within(elements, 0, len(text))


def _grams(text: str) -> collections.Counter[str]:
    text = f" {text.casefold()} "
    grams = (text[i : i + n] for n in _ORDERS for i in range(len(text) - n + 1))
    return collections.Counter(gram for gram in grams if gram != " ")


def _likeness(one: collections.Counter[str], other: collections.Counter[str]) -> float:
    """The F-score of two bags of character n-grams."""
    return 2 * (one & other).total() / (one.total() + other.total())
