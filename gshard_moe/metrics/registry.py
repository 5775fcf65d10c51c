"""Metrics by name. Each is a `Scorer`, which a user's function is wrapped in."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gshard_moe.errors import UserError
from gshard_moe.metrics.scores import Bleu, Chrf, References, Scorer, Ter
from gshard_moe.plugins import Registry

# (sources, translations, references) -> a score for each sentence
Metric = Callable[[list[str], list[str], list[str]], Any]

# The keys that stand beside the metrics in a direction's scores, and in a validation's.
OTHER_KEYS = {
    *("signature", "language_id", "sentences", "blank_references", "train_pairs", "tier", "group"),
    *("copied", "empty", "wrong_script", "hypotheses", "directions", "gain", "interval", "gains"),
    *("loss", "criterion"),
}
TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "chrfpp": "chrF++",
    "ter": "TER",
    "spbleu": "spBLEU",
    "wrong_language": "wrong language",
    "terms": "terms",
    "numbers": "numbers",
}

_METRICS: Registry[Callable[..., Any]] = Registry("metric")
_SIGNS: dict[str, int] = {}  # of the users' metrics

# Ours are made from the language's BLEU, which knows how to cut it into words.
_METRICS.register("bleu")(lambda bleu: bleu)
_METRICS.register("chrf")(lambda bleu: Chrf(word_order=0))
_METRICS.register("chrfpp")(lambda bleu: Chrf(word_order=2))
_METRICS.register("ter")(Ter)


def register_metric(name: str, *, higher_is_better: bool = True) -> Callable[[Metric], Metric]:
    """Decorates a function of sources, translations and references, which scores each sentence.

    All three are lists of strings. The score of a test set is the mean over its sentences.
    """
    add = _METRICS.register(name)
    if name in (*TITLES, *OTHER_KEYS) or "/" in name:
        raise UserError(f"'{name}' cannot name a metric of your own. Choose another name.")

    def register(metric: Metric) -> Metric:
        add(metric)
        _SIGNS[name] = 1 if higher_is_better else -1
        return metric

    return register


def require_metric(name: str) -> None:
    _METRICS.require(name)


def is_lower_better(name: str) -> bool:
    return name == "ter" or _SIGNS.get(name) == -1


def scorer(name: str, bleu: Bleu) -> Scorer:
    """A metric, for the language that `bleu` was made for."""
    part = _METRICS[name]
    return _Mean(name, part) if name in _SIGNS else part(bleu)


class _Mean(Scorer):
    def __init__(self, name: str, metric: Metric) -> None:
        self._name, self._metric, self.sign = name, metric, _SIGNS[name]

    def statistics(
        self, sources: Sequence[str], translations: Sequence[str], references: References
    ) -> np.ndarray:
        """A sentence is scored against each of its references, and the best counts."""
        count_N = np.array(list(map(len, references)))
        owner_P = np.repeat(range(len(count_N)), count_N)
        sources, translations = ([texts[n] for n in owner_P] for texts in (sources, translations))
        score_P = np.asarray(self._metric(sources, translations, [*itertools.chain(*references)]))
        is_numbers = score_P.shape == owner_P.shape and score_P.dtype.kind in "fiub"
        if not (is_numbers and np.isfinite(score_P).all()):
            raise UserError(
                f"The metric '{self._name}' must return a finite number for each sentence. For "
                f"{len(owner_P)} sentences, it returned {str(score_P)[:60]}."
            )
        signed_P = self.sign * score_P.astype(float)
        best_N = self.sign * np.maximum.reduceat(signed_P, count_N.cumsum() - count_N)
        return np.column_stack([best_N, np.ones(len(best_N))])

    def score(self, total_S: np.ndarray) -> float:
        return float(total_S[0] / total_S[1])
