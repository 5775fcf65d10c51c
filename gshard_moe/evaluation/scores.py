"""Corpus scores, from sacreBLEU."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
