"""Choosing BLEU's tokenizer by the script of the references."""

from collections.abc import Iterable

import regex

from gshard_moe.data.languages import scripts

DEFAULT = "13a"

_HAN, _KANA, _HANGUL = r"\p{Han}", r"\p{Hiragana}\p{Katakana}", r"\p{Hangul}"
# Unicode breaks lines inside the words of these scripts, as it has no spaces to go by. Tibetan
# marks only its syllables, and Korean has spaces between phrases.
_UNSPACED = (
    r"\p{Line_Break=Ideographic}\p{Line_Break=Complex_Context}\p{Line_Break=Aksara}"
    rf"\p{{Line_Break=Aksara_Start}}\p{{Tibetan}}\p{{Buginese}}{_HAN}{_KANA}{_HANGUL}"
)
_UNSPACED_LETTER = regex.compile(rf"(?V1)[\p{{L}}&&[{_UNSPACED}]--\p{{Latin}}]")
_LEAST_SHARE = 0.05  # of kana or Hangul, for Han characters not to be Chinese


def bleu_tokenizer(references: Iterable[str], language: str) -> str:
    """`language` only tells whose Han characters they are, as a date in Japanese has no kana."""
    text = "\n".join(references)
    letters = "".join(_UNSPACED_LETTER.findall(text))
    # Letters against words, so that Latin names and markup do not outweigh the text around them.
    words = sum(any(map(str.isalpha, word)) for word in _UNSPACED_LETTER.sub(" ", text).split())
    if not letters or len(letters) < words:
        return DEFAULT

    def share(script: str) -> float:
        return len(regex.findall(f"[{script}]", letters)) / len(letters)

    if share(_HAN + _KANA + _HANGUL) < 0.5:
        return "char"
    if share(_HANGUL) > _LEAST_SHARE or "Hang" in scripts(language):
        return "ko-mecab"
    if share(_KANA) > _LEAST_SHARE or "Hira" in scripts(language):
        return "ja-mecab"
    return "zh"
