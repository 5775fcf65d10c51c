"""One spelling for text that looks the same."""

import re
import unicodedata
from collections.abc import Sequence

import regex

# Joiners, variation selectors and emoji tags can be part of a spelling, so they are judged apart.
_SPELLING = r"\u200c\u200d\ufe0e\ufe0f\u180b-\u180f\U000e0020-\U000e007f"
_INVISIBLE = regex.compile(
    rf"[[\p{{Default_Ignorable_Code_Point}}\p{{Cc}}]--[\s{_SPELLING}]]+", regex.VERSION1
)
# From Arabic to Sinhala, then Myanmar, Khmer and Mongolian.
_JOINING = r"\u0600-\u0dff\u1000-\u109f\u1780-\u18af"
_EMOJI = r"\p{Extended_Pictographic}\p{Emoji_Modifier}"
_STRAY = regex.compile(rf"(?<![{_JOINING}{_EMOJI}{_SPELLING}])[{_SPELLING}]++(?!\u20e3)")
# Not U+3000, which is Chinese punctuation, nor the narrow space that spells a Mongolian suffix.
_SPACE = re.compile(r"[\t\xa0\u2000-\u200a\u205f]|(?<![\u1800-\u18af])\u202f")
# The only invisible characters that Python calls printable.
_PRINTABLE = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_VISIBLE_ASCII = bytes(range(0x20, 0x7F))
_GROUP = 32

# As Moses normalises punctuation.
PLAIN_PUNCTUATION = {
    **dict.fromkeys("“”„«»", '"'),
    **dict.fromkeys("‘’‚´", "'"),
    "–": "-",
    "—": " - ",
    "…": "...",
}
_TYPOGRAPHIC = re.compile("|".join(PLAIN_PUNCTUATION))
_FRENCH_QUOTATION = re.compile("« ([^«»]*) »")


def without_invisible(text: str) -> str:
    """Removes soft hyphens, zero-width and direction marks, controls, and stray joiners."""
    if _is_visible(text):
        return text
    return _STRAY.sub("", _INVISIBLE.sub("", text)).strip()


def normalize(text: str) -> str:
    """Converts to NFC, removes invisible characters, and makes spaces plain.

    NFKC would also turn Chinese punctuation into ASCII, and 10² into 102.
    """
    if not _is_visible(text):
        text = _SPACE.sub(" ", without_invisible(text))
    return unicodedata.normalize("NFC", text)


def normalize_each(texts: Sequence[str]) -> list[str]:
    """`normalize` of many texts. Few need it, so they are tested in groups."""
    found: list[str] = []
    for start in range(0, len(texts), _GROUP):
        whole = " ".join(group := texts[start : start + _GROUP])
        is_normal = _is_visible(whole) and unicodedata.is_normalized("NFC", whole)
        found += group if is_normal else map(normalize, group)
    return found


def with_plain_punctuation(text: str) -> str:
    """Replaces typographic quotes, dashes and ellipses with ASCII."""
    text = _FRENCH_QUOTATION.sub(r'"\1"', text)
    return _TYPOGRAPHIC.sub(lambda match: PLAIN_PUNCTUATION[match[0]], text)


def _is_visible(text: str) -> bool:
    if text.isascii():  # for which this is several times quicker
        return not text.encode().translate(None, _VISIBLE_ASCII)
    return text.isprintable() and not _PRINTABLE.search(text)
