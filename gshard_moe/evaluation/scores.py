"""Corpus scores, from sacreBLEU."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from gshard_moe.errors import UserError

_TOKENIZERS = {
    **dict.fromkeys(["zh", "zho", "chi", "cmn", "yue"], "zh"),
    **dict.fromkeys(["ja", "jpn"], "ja-mecab"),
    **dict.fromkeys(["ko", "kor"], "ko-mecab"),
    **dict.fromkeys(["th", "tha", "km", "khm", "lo", "lao", "my", "mya", "bur"], "char"),
}


class Score(NamedTuple):
    bleu: float
    chrf: float
    signature: str  # of BLEU


class Scorer:
    """Scores text in one language. Making one fails at once if its tokenizer is missing."""

    def __init__(self, language: str, tokenizers: Mapping[str, str]) -> None:
        base = re.split("[-_]", language.lower())[0]
        name = tokenizers.get(language) or _TOKENIZERS.get(base, "13a")
        try:
            self._bleu = BLEU(tokenize=name, force=True)
        except RuntimeError:
            raise UserError(
                f"BLEU for '{language}' needs the tokenizer {name}. Install it with "
                f"pip install 'sacrebleu[{name[:2]}]', or --set eval.tokenizers.{language}=char."
            ) from None

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Score:
        """`references` has, for each hypothesis, one or more translations."""
        most = max(map(len, references))
        streams = [[r[i] if i < len(r) else None for r in references] for i in range(most)]
        return Score(
            self._bleu.corpus_score(hypotheses, streams).score,  # type: ignore[arg-type]
            CHRF().corpus_score(hypotheses, streams).score,  # type: ignore[arg-type]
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
