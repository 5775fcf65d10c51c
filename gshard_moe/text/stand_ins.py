"""Carrying masks, and words that a model cannot spell, through a translation.

The model is shown a stand-in for each. Its output counts only if each stand-in is there once.
"""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import regex

from gshard_moe.text.spans import ARGUMENTS, MASK, MASKS

# Of the scripts that put spaces between words. In the others, each character is a token.
_WORD_CHARACTER = (
    r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]]"
)
TOKEN = regex.compile(rf"{_WORD_CHARACTER}+|[{MASKS}]|\X", regex.VERSION1)
is_word = regex.compile(_WORD_CHARACTER, regex.VERSION1).match
_ARGUMENT = re.compile(f"[{ARGUMENTS}]")
_STOP = re.compile(r" [.,](?!\S)")  # as models write it after an address
_SHORT = 2  # characters of a word that goes with the symbol beside it, as in ^C

_NAMES = ("Tom", "Mary", "John", "Anna", "Paul", "Maria")
_GAP = re.compile(r"^|(?<=\w)(?=[\s.,;:!?]|$)|(?<=[\u3000-\u9fff])")  # where a span may be put


class Carrier:
    """Swaps a text's masks and unspellable words, its `carried` spans, for stand-ins."""

    def __init__(self, text: str, lacking: set[str], restored: Callable[[str], str]) -> None:
        self.text = text
        self._places = _places(text, lacking) if lacking or MASK.search(text) else []
        self.carried = [text[start:end] for start, end in self._places]
        self.written = list(map(restored, self.carried))  # as the user wrote them

    def choices(self) -> Iterator[list[str]]:
        """Stand-ins, in the order to try them. Small models copy only the names that they know."""
        yield self.written
        for names in map("X{}".format, itertools.count(1)), _NAMES:
            unused = (name for name in names if name not in self.text)
            chosen = list(itertools.islice(unused, len(self.carried)))
            if len(chosen) == len(self.carried):
                yield chosen

    def filled(self, stand_ins: Sequence[str]) -> str:
        """The text for the model, in which no stand-in runs into a word."""
        text, *between = self._between()
        for i, stand_in in enumerate(stand_ins):
            left, right = self._touches(i, stand_in)
            text += " " * left + stand_in + " " * right + between[i]
        return text

    def filled_prefix(self, prefix: str, stand_ins: Sequence[str]) -> str:
        for written, stand_in in zip(self.written, stand_ins, strict=True):
            prefix = prefix.replace(written, stand_in, 1)
        return prefix

    def emptied(self, output: str, stand_ins: Sequence[str]) -> str | None:
        """Swaps the stand-ins in `output` back. None if the model lost or repeated one."""
        waiting = collections.defaultdict(list)
        for i, stand_in in enumerate(stand_ins):
            waiting[stand_in].append(i)
        names = "|".join(map(_whole, sorted(waiting, key=len, reverse=True)))
        output, *rest = re.split(f"({names})", output)
        if sorted(rest[::2]) != sorted(stand_ins):
            return None
        for stand_in, following in zip(rest[::2], rest[1::2], strict=True):
            i = waiting[stand_in].pop(0)
            left, right = self._touches(i, stand_in)
            output = output.rstrip() if left else output
            is_attached = right or _STOP.match(following)
            output += self.carried[i] + (following.lstrip() if is_attached else following)
        arguments = _ARGUMENT.findall(output)
        return output if arguments == sorted(arguments) else None

    def without_spans(self) -> str:
        text = " ".join(" ".join(self._between()).split())
        return re.sub(r"^[,:] ?|[ ,:]+(?=[.,!?])", "", text)

    def inserted(self, output: str, prefix: str = "", whole: Sequence[str] = ()) -> str:
        """Inserts each span into a translation of `without_spans`, near its place in the source.

        None goes inside one of the phrases that must stay `whole`.
        """
        between = self._between()
        total = max(sum(map(len, between)), 1)
        gaps = [gap.start() for gap in _GAP.finditer(output) if gap.start() >= len(prefix)]
        for phrase in whole:
            for found in re.finditer(re.escape(phrase), output, re.IGNORECASE):
                gaps = [gap for gap in gaps if not found.start() < gap < found.end()]
        result, done = output[: len(prefix)], len(prefix)
        for i, length in enumerate(itertools.accumulate(map(len, between[:-1]))):
            if self.written[i] in result[: len(prefix)]:
                result = result.replace(self.written[i], self.carried[i], 1)
                continue
            wanted = length / total * len(output)
            place = min(gaps, key=lambda gap: abs(gap - wanted), default=len(output))
            result = f"{result}{output[done:place]} {self.carried[i]}" + " " * (place == 0)
            done = place
        return " ".join((result + output[done:]).split())

    def _between(self) -> list[str]:
        """The text before the first carried span, and after each."""
        ends = [0, *itertools.chain(*self._places), len(self.text)]
        return [self.text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)]

    def _touches(self, i: int, stand_in: str) -> tuple[bool, bool]:
        """Whether a stand-in would run into a word on its left, and on its right."""
        start, end = self._places[i]
        if stand_in == self.written[i]:
            return False, False
        left, right = self.text[start - 1 : start], self.text[end : end + 1]
        return bool(is_word(left)), bool(is_word(right))


def _places(text: str, lacking: set[str]) -> list[tuple[int, int]]:
    """The start and end of each span to carry. Neighbours, as in %d/%d, are joined."""
    tokens = list(TOKEN.finditer(text))
    places: list[tuple[int, int]] = []
    for i, token in enumerate(tokens):
        word = token[0]
        is_code = is_word(word) and (len(word) <= _SHORT or word.isdigit())
        neighbours = "".join(other[0] for other in tokens[max(i - 1, 0) : i + 2])
        if MASK.match(word) or lacking.intersection(neighbours if is_code else word):
            start = token.start()
            if places and not text[places[-1][1] : start].strip(" /:-."):
                start, _ = places.pop()
            places.append((start, token.end()))
    return places


def _whole(name: str) -> str:
    """A pattern that finds X1, but not in X12."""
    before, after = (end.isalnum() for end in (name[0], name[-1]))
    return r"(?<![A-Za-z\d])" * before + re.escape(name) + r"(?![A-Za-z\d])" * after
