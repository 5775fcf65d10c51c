"""Finding a glossary's terms in a source, and in its translation."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gshard_moe.text.normalization import normalize
from gshard_moe.text.stand_ins import TOKEN, is_word
from gshard_moe.text.tags import TAG

_APOSTROPHES = str.maketrans("’ʼ", "''")


class Term(NamedTuple):
    source: str  # as the text has it
    targets: tuple[str, ...]  # any of which will do. The search puts in the first

    def is_in(self, translation: str) -> bool:
        """A target must begin a word, and may take an ending. It may be put into capitals."""
        text = _plain(translation)
        starts = [token.start() for token in TOKEN.finditer(text)]
        spellings = (own for target in self.targets for own in (*forms(target), target.upper()))
        wanted = tuple(map(_plain, spellings))
        return any(text.startswith(wanted, start) for start in starts)


def forms(target: str) -> tuple[str, str]:
    """As it is written within a sentence, and at the start of one. Not so IPhone."""
    is_plain = target.split()[0].islower()
    return target, (target[0].upper() + target[1:] if is_plain else target)


def is_spaced(target: str) -> bool:
    """False in the scripts that put no space before a word."""
    return bool(is_word(target)) or not target[0].isalpha()


def replaced(text: str, new: Mapping[str, str]) -> str:
    """`new` says what to write for terms that the text holds. Longer ones come first."""
    if not new:
        return text
    ends = {end for token in TOKEN.finditer(text) for end in token.span()}
    pattern = "|".join(map(re.escape, sorted(new, key=len, reverse=True)))

    def written(found: re.Match[str]) -> str:
        return new[found[0]] if ends.issuperset(found.span()) else found[0]

    return re.sub(pattern, written, text)


class TermIndex:
    """The terms of one direction."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._entries: dict[tuple[str, ...], list[tuple[str, str]]] = collections.defaultdict(list)
        for pair in pairs:
            source, target = (normalize(side).strip() for side in pair)
            if source and target:
                self._entries[tuple(_words(_plain(source)))].append((_plain(source), target))
        self._lengths = set(map(len, self._entries))

    def find(self, text: str) -> tuple[Term, ...]:
        """Those that occur as whole words, in any letter case. Where two overlap, the longer."""
        if not self._entries:
            return ()
        text = _plain(text)
        words = _words(text)
        places = [token.span() for token in TOKEN.finditer(text) if not token[0].isspace()]
        matches = [
            (places[i][0], places[i + length - 1][1], entries)
            for length in self._lengths
            for i in range(len(words) - length + 1)
            if (entries := self._entries.get(tuple(words[i : i + length])))
        ]
        chosen: dict[tuple[int, int], Term] = {}
        for start, end, entries in sorted(matches, key=lambda x: (x[0] - x[1], x[0])):
            if all(end <= a or b <= start for a, b in chosen):
                chosen[start, end] = _term(text[start:end], entries)
        return tuple(dict.fromkeys(chosen[place] for place in sorted(chosen)))


def _term(written: str, entries: list[tuple[str, str]]) -> Term:
    """Entries that differ in letter case, as US and us do, each serve their own."""
    exact = [entry for entry in entries if entry[0] == written]
    return Term(written, tuple(dict.fromkeys(target for _, target in exact or entries)))


def _words(text: str) -> list[str]:
    return [token.casefold() for token in TOKEN.findall(text) if not token.isspace()]


def _plain(text: str) -> str:
    return " ".join(TAG.sub("", text).translate(_APOSTROPHES).split())
