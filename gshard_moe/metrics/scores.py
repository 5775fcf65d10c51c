"""BLEU, chrF and TER from sacreBLEU, and the choice of BLEU's tokenizer.

Letters in names: N sentences, S statistics of a sentence, R resamples.
"""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
import sacrebleu
from sacrebleu.metrics import BLEU, CHRF, TER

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

References = Sequence[Sequence[str]]  # one or more for each sentence


class Scorer(abc.ABC):
    """A metric whose score follows from the sums of its sentences' statistics."""

    sign = 1  # or -1, if lower is better

    @abc.abstractmethod
    def statistics(
        self, sources: Sequence[str], translations: Sequence[str], references: References
    ) -> np.ndarray: ...

    @abc.abstractmethod
    def score(self, total_S: np.ndarray) -> float: ...


class Measured(NamedTuple):
    """What a metric has found in some translations."""

    scorer: Scorer
    statistic_NS: np.ndarray

    @property
    def score(self) -> float:
        return self.scorer.score(self.statistic_NS.sum(0))

    def by_sentence(self) -> np.ndarray:
        return np.array(list(map(self.scorer.score, self.statistic_NS)))

    def resampled(self, times_RN: np.ndarray) -> np.ndarray:
        """The scores of R test sets, each of which holds sentence n `times_RN[r, n]` times."""
        return np.array(list(map(self.scorer.score, times_RN @ self.statistic_NS)))


class _SacreBleu(Scorer):
    """It calls the two private methods that sacreBLEU's own significance tests do."""

    _metric: Any

    def __call__(self, translations: Sequence[str], references: References) -> float:
        return Measured(self, self.statistics((), translations, references)).score

    def statistics(
        self, sources: Sequence[str], translations: Sequence[str], references: References
    ) -> np.ndarray:
        streams = _streams([self._spelled(own) for own in references])
        found = self._metric._extract_corpus_statistics(self._spelled(translations), streams)
        return np.array(found)

    def score(self, total_S: np.ndarray) -> float:
        return self._metric._compute_score_from_stats(total_S.tolist()).score

    def _spelled(self, texts: Sequence[str]) -> Sequence[str]:
        return texts


class Chrf(_SacreBleu):
    def __init__(self, word_order: int) -> None:
        self._metric = CHRF(word_order=word_order)


class Ter(_SacreBleu):
    sign = -1

    def __init__(self, bleu: "Bleu") -> None:
        self._metric, self._bleu = TER(), bleu

    def _spelled(self, texts: Sequence[str]) -> Sequence[str]:
        """TER edits words, so a script without spaces is cut as it is for BLEU."""
        has_spaces = self._bleu.tokenizer in ("13a", "intl")
        return texts if has_spaces else list(map(self._bleu._metric.tokenizer, texts))


class Bleu(_SacreBleu):
    """BLEU for one language. Making one fails at once if its tokenizer is missing."""

    def __init__(
        self,
        language: str,
        tokenizers: Mapping[str, str],
        references: Iterable[str],
        by_sentence: bool = False,
    ) -> None:
        """The script of `references` decides the tokenizer, unless `tokenizers` names one."""
        name = tokenizers.get(language) or bleu_tokenizer(references, language)
        self.tokenizer = name
        try:
            force = name == "none"  # else it warns of tokens
            self._metric = BLEU(tokenize=name, force=force, effective_order=by_sentence)
        except RuntimeError:
            raise UserError(
                f"BLEU for '{language}' needs the tokenizer {name}. Install it with "
                f"pip install 'sacrebleu[{name[:2]}]', or --set eval.tokenizers.{language}=char."
            ) from None

    @property
    def signature(self) -> str:
        """sacreBLEU's signature of the latest score."""
        return str(self._metric.get_signature())


class SpBleu(_SacreBleu):
    """BLEU over a SentencePiece model's pieces. sacreBLEU's own would download its model."""

    def __init__(self, model: PathName) -> None:
        path = as_path(model)
        if not path.is_file():
            raise UserError(f"No file {path}. --spbleu_model names a SentencePiece model.")
        self._pieces = Pieces(path.read_bytes(), path)
        self._metric = BLEU(tokenize="none", force=True)
        tokenizer = f"spm-{self._pieces.digest[:12]}"
        self.signature = f"case:mixed|tok:{tokenizer}|smooth:exp|version:{sacrebleu.__version__}"

    def _spelled(self, texts: Sequence[str]) -> list[str]:
        stripped = [text.rstrip() for text in texts]  # as sacreBLEU does before it tokenizes
        return [" ".join(pieces) for pieces in self._pieces.spell(stripped)]


def _streams(references: References) -> list[list[Any]]:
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
