"""What a model's source vocabulary can spell, and how to write text so that it can."""

import functools
import unicodedata
from collections.abc import Callable

import regex

from gshard_moe.text.normalization import PLAIN_PUNCTUATION
from gshard_moe.text.spans import MASK

_PLAIN = {
    **PLAIN_PUNCTUATION,
    **dict.fromkeys("‛‹›ʼ", "'"),
    **dict.fromkeys("‟「」『』《》", '"'),
    **dict.fromkeys("‐‑‒−―", "-"),
    **dict(zip("。।۔、،؛؟", "...,,;?", strict=True)),
    **dict.fromkeys("¿¡", ""),
}
# Ligatures, and wide or shaped letters. A superscript or a fraction means more than its parts.
_FORMS = ("<compat>", "<wide>", "<narrow>", "<initial>", "<medial>", "<final>", "<isolated>")
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:['’]\p{L}{1,2}\b)?")
_TWO_CAPITALS = regex.compile(r"\p{Lu}{2}")
_UNIT = regex.compile(r"(?<=\d ?)(?=\p{Lu}*\p{Ll})\p{L}{1,4}\b(/\p{L}+)?")  # such as km/h or GHz
_WORDS_PER_EXCEPTION = 4
_SENTENCE_START = regex.compile(r"(^|[.!?]\s)\W*$")


class Spelling:
    """`encode` gives the ids of a text, and `has` tells whether the model knows a character."""

    def __init__(self, encode: Callable[[str], list[int]], has: Callable[[str], bool]) -> None:
        self.encode = encode
        self._has = functools.cache(has)
        self._known = {" "}
        self._casing = functools.lru_cache(1 << 16)(self._casing_of)

    def lacking(self, text: str) -> set[str]:
        """The characters of `text` that the model does not know, not counting masks."""
        if self._known.issuperset(text):
            return set()
        new = {c for c in set(text) - self._known if not MASK.match(c)}
        self._known.update(filter(self._has, new))
        return new - self._known

    def plain(self, text: str) -> str:
        """Replaces each unknown character with a plainer form that the model knows, if any."""
        for character in self.lacking(text):
            plain = _PLAIN.get(character, character)
            if unicodedata.decomposition(plain[:1] or " ").startswith(_FORMS):
                plain = unicodedata.normalize("NFKC", plain)
            if not self.lacking(plain):
                text = text.replace(character, plain)
        return text

    def recased(self, capitals: str) -> str:
        """Gives each word the casing with the fewest pieces, which is likely its usual one."""

        def word(match: regex.Match[str]) -> str:
            if not _is_capitals(match[0]) or _UNIT.match(capitals, match.start()):
                return match[0]
            usual = self._casing(match[0])
            is_first = _SENTENCE_START.search(capitals, max(match.start() - 8, 0), match.start())
            return match[0][0] + usual[1:] if is_first else usual

        return _WORD.sub(word, capitals)

    def _casing_of(self, word: str) -> str:
        lower = word.replace("İ", "i").lower()
        turkish = word.replace("I", "ı").replace("İ", "i").lower()
        spellings = lower, lower[:1] + lower[1:].replace("ss", "ß"), turkish
        casings = [form for own in spellings for form in (own, word[0] + own[1:])]

        def cost(casing: str) -> tuple[int, int, int]:
            ids = self.encode(casing)
            return len(self.lacking(casing)), len(ids), sum(ids)  # common pieces come first

        return min(dict.fromkeys([*casings, word]), key=cost)


def is_in_capitals(text: str) -> bool:
    """Whether its words are in capitals, apart from units and the odd name, as in headlines.

    A sentence that lists acronyms is not, and nor is Chinese with an acronym.
    """
    if not (text.isupper() or _TWO_CAPITALS.search(text)):
        return False
    are_capitals = list(map(_is_capitals, _WORD.findall(_UNIT.sub("", text))))
    others = are_capitals.count(False)
    return any(are_capitals[:1]) and others * _WORDS_PER_EXCEPTION <= len(are_capitals)


def in_capitals(text: str, language: str, source: str) -> str:
    """A word that has small letters in the `source` keeps its spelling: mW is not MW."""
    kept = {
        word.upper(): word for word in _WORD.findall(source) if not word.replace("ß", "").isupper()
    }

    def capitals(match: regex.Match[str]) -> str:
        word = match[0]
        if word in kept.values():
            return word
        word = (word.replace("i", "İ") if language in ("tr", "az") else word).upper()
        return kept[word] if word in kept and word not in source else word

    return _WORD.sub(capitals, text)


def _is_capitals(word: str) -> bool:
    """Whether most of its letters are, as in iPHONE or CDs."""
    letters = [c for c in word if c.isalpha() and c != "ß"]
    has_case = all(c.isupper() or c.islower() for c in letters)
    return has_case and 2 * sum(map(str.isupper, letters)) > len(letters)
