"""Corpus scores, from sacreBLEU."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sacrebleu
from sacrebleu.metrics import BLEU, CHRF

from gshard_moe.config.paths import PathName, as_path
from gshard_moe.data.tokenizers.pieces import Pieces
from gshard_moe.errors import UserError
from gshard_moe.evaluation.bleu_tokenizer import bleu_tokenizer


class Score(NamedTuple):
    bleu: float
    chrf: float
    signature: str  # of BLEU


class Scorer:
    """Scores text in one language. Making one fails at once if its tokenizer is missing."""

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

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Score:
        """`references` has, for each hypothesis, one or more translations."""
        streams = _streams(references)
        return Score(
            self._bleu.corpus_score(hypotheses, streams).score,
            CHRF().corpus_score(hypotheses, streams).score,
            str(self._bleu.get_signature()),
        )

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


def chrf_plus_plus(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    return CHRF(word_order=2).corpus_score(hypotheses, _streams(references)).score


def _streams(references: Sequence[Sequence[str]]) -> list[list[Any]]:
    """Each sentence's first reference, then its second and so on; None where it has fewer."""
    most = max(map(len, references))
    return [[own[i] if i < len(own) else None for own in references] for i in range(most)]
