"""Corpus scores from sacreBLEU, and the choice of BLEU's tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import regex
import sacrebleu
from sacrebleu.metrics import BLEU, CHRF

from gshard_moe.data.languages import scripts
from gshard_moe.data.tokenizers.pieces import Pieces
from gshard_moe.errors import UserError
from gshard_moe.storage.paths import PathName, as_path

_HAN, _KANA, _HANGUL = r"\p{Han}", r"\p{Hiragana}\p{Katakana}", r"\p{Hangul}"
# Unicode breaks lines inside the words of these scripts, as it has no spaces to go by. Tibetan
# marks only its syllables, and Korean has spaces between phrases.
_UNSPACED = (
    r"\p{Line_Break=Ideographic}\p{Line_Break=Complex_Context}\p{Line_Break=Aksara}"
    rf"\p{{Line_Break=Aksara_Start}}\p{{Tibetan}}\p{{Buginese}}{_HAN}{_KANA}{_HANGUL}"
)
_UNSPACED_LETTER = regex.compile(rf"(?V1)[\p{{L}}&&[{_UNSPACED}]--\p{{Latin}}]")
_LEAST_SHARE = 0.05  # of kana or Hangul, for Han characters not to be Chinese


class Bleu:
    """BLEU for one language. Making one fails at once if its tokenizer is missing."""

    def __init__(
        self, language: str, tokenizers: Mapping[str, str], references: Iterable[str]
    ) -> None:
        """The script of `references` decides the tokenizer, unless `tokenizers` names one."""
        name = tokenizers.get(language) or bleu_tokenizer(references, language)
        self.tokenizer = name
        try:
            self._bleu = BLEU(tokenize=name, force=name == "none")  # else tokenised text is a fault
        except RuntimeError:
            raise UserError(
                f"BLEU for '{language}' needs the tokenizer {name}. Install it with "
                f"pip install 'sacrebleu[{name[:2]}]', or --set eval.tokenizers.{language}=char."
            ) from None

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
        """`references` has, for each hypothesis, one or more translations."""
        return self._bleu.corpus_score(hypotheses, _streams(references)).score

    @property
    def signature(self) -> str:
        """sacreBLEU's signature of the latest score."""
        return str(self._bleu.get_signature())

    def resampled(
        self, hypotheses: Sequence[str], references: Sequence[Sequence[str]], times_RN: np.ndarray
    ) -> np.ndarray:
        """BLEU of R test sets, each of which holds sentence n `times_RN[r, n]` times."""
        each = (
            self._bleu.corpus_score([text], [[reference] for reference in own])
            for text, own in zip(hypotheses, references, strict=True)
        )
        totals = times_RN @ np.array([[*s.counts, *s.totals, s.sys_len, s.ref_len] for s in each])
        smoothing = self._bleu.smooth_method
        return np.array(
            [BLEU.compute_bleu(t[:4], t[4:8], t[8], t[9], smoothing).score for t in totals.tolist()]
        )


class SpBleu:
    """BLEU over a SentencePiece model's pieces. sacreBLEU's own would download its model."""

    def __init__(self, model: PathName) -> None:
        path = as_path(model)
        if not path.is_file():
            raise UserError(f"No file {path}. --spbleu_model names a SentencePiece model.")
        self._pieces = Pieces(path.read_bytes(), path)
        self._bleu = BLEU(tokenize="none", force=True)
        tokenizer = f"spm-{self._pieces.digest[:12]}"
        self.signature = f"case:mixed|tok:{tokenizer}|smooth:exp|version:{sacrebleu.__version__}"

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
        streams = _streams([self._spelled(own) for own in references])
        return self._bleu.corpus_score(self._spelled(hypotheses), streams).score

    def _spelled(self, texts: Sequence[str]) -> list[str]:
        stripped = [text.rstrip() for text in texts]  # as sacreBLEU does before it tokenizes
        return [" ".join(pieces) for pieces in self._pieces.spell(stripped)]


def chrf(hypotheses: Sequence[str], references: Sequence[Sequence[str]], word_order: int) -> float:
    return CHRF(word_order=word_order).corpus_score(hypotheses, _streams(references)).score


def _streams(references: Sequence[Sequence[str]]) -> list[list[Any]]:
    """Each sentence's first reference, then its second and so on; None where it has fewer."""
    most = max(map(len, references))
    return [[own[i] if i < len(own) else None for own in references] for i in range(most)]


def bleu_tokenizer(references: Iterable[str], language: str) -> str:
    """`language` only tells whose Han characters they are, as a date in Japanese has no kana."""
    text = "\n".join(references)
    letters = "".join(_UNSPACED_LETTER.findall(text))
    # Letters against words, so that Latin names and markup do not outweigh the text around them.
    words = sum(any(map(str.isalpha, word)) for word in _UNSPACED_LETTER.sub(" ", text).split())
    if not letters or len(letters) < words:
        return "13a"

    def share(script: str) -> float:
        return len(regex.findall(f"[{script}]", letters)) / len(letters)

    if share(_HAN + _KANA + _HANGUL) < 0.5:
        return "char"
    if share(_HANGUL) > _LEAST_SHARE or "Hang" in scripts(language):
        return "ko-mecab"
    if share(_KANA) > _LEAST_SHARE or "Hira" in scripts(language):
        return "ja-mecab"
    return "zh"
