"""Telling sentences from numbers, labels and markup."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

# Figures, dates and the like; and identifiers or addresses, which have no spaces.
_NUMBER = re.compile(r"[\W_]*\d[\W\d_]*|(?=\S*(\d|://))[!-~]+|\d{4}-\d\d-\d\d[ T][\d:.+Z ]+(UTC)?")
_MARKUP = re.compile(
    r"<[/?!]?[A-Za-z][^<>]*>"  # a tag alone
    r"|<(seg|tuv?|s|p|w|li|td|tr|div|source|target|string|trans-unit)\b[^<>]*>.*"
    r'|[\[{]\s*\{?"[^"]+"\s*:.*|"[^"]+"\s*:\s*(".*",?|[\[{])|[\[\]{}],?'  # JSON
)
_LABEL = re.compile(r"(?=.{1,30}$)[\w&/+-]+( [\w&/+-]+){0,2}")
_WORD = re.compile(r"[A-Za-z_-]+")
_CLOSING_MARKS = tuple(".!?\u3002\uff01\uff1f\u0964")


class Contents(NamedTuple):
    """How many of the sampled lines look like each kind of content. None of them is empty."""

    sampled: int
    distinct: int
    numbers: int
    markup: int
    labels: int  # short, and without a sentence's punctuation
    words: int
    sentences: int  # of five words or more, and with a closing mark
    example: str

    @classmethod
    def of(cls, lines: Sequence[str]) -> Self:
        def count(test: Callable[[str], object]) -> int:
            return sum(map(bool, map(test, lines)))

        return cls(
            sampled=len(lines),
            distinct=len(set(lines)),
            numbers=count(_NUMBER.fullmatch),
            markup=count(_MARKUP.fullmatch),
            labels=count(_LABEL.fullmatch),
            words=count(_WORD.fullmatch),
            sentences=count(lambda line: line.count(" ") >= 4 and not line[-1].isalnum()),
            example=lines[len(lines) // 2][:60] if lines else "",
        )

    @property
    def is_numbers(self) -> bool:
        return self.sampled >= 3 and self.numbers > 0.8 * self.sampled

    @property
    def is_markup(self) -> bool:
        return self.markup > 0.5 * self.sampled

    def is_labels_for(self, other: "Contents") -> bool:
        """Whether these lines look like class labels for `other`, and not translations.

        Translations vary as much as their sources do, and are about as long.
        """
        if self.sampled < 4:
            return False
        variety = min(other.distinct, self.sampled)
        if 10 * self.distinct <= min(variety, 300) and not self.example.endswith(_CLOSING_MARKS):
            return True
        are_few = 2 * self.distinct <= min(variety, 100)
        are_short = self.labels > 0.8 * self.sampled
        are_words = self.words > 0.9 * self.sampled
        return other.sentences > 0.5 * other.sampled and ((are_few and are_short) or are_words)
