"""The metrics that `eval`, `compare`, `sweep` and the reports give. A new one is a row here."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gshard_moe.evaluation.scores import Bleu, SpBleu, chrf
from gshard_moe.evaluation.wrong_language import LanguageCheck

Hypotheses = Sequence[str]
Entry = dict[str, Any]


@dataclasses.dataclass
class References:
    """What the translations of one direction are measured against."""

    texts: Sequence[Sequence[str]]  # one or more for each sentence
    language: str
    bleu: Bleu
    spbleu: SpBleu | None

    @functools.cached_property
    def language_check(self) -> LanguageCheck:
        return LanguageCheck([own[0] for own in self.texts], self.language)


class Metric(NamedTuple):
    """`measure` gives the figure under the metric's name, with any details; or nothing."""

    title: str
    measure: Callable[[Hypotheses, References], Entry]
    format: str = ".2f"


def _bleu(hypotheses: Hypotheses, references: References) -> Entry:
    bleu = references.bleu
    return {"bleu": bleu(hypotheses, references.texts), "signature": bleu.signature}


def _chrf(hypotheses: Hypotheses, references: References) -> Entry:
    return {"chrf": chrf(hypotheses, references.texts, word_order=0)}


def _chrf_plus_plus(hypotheses: Hypotheses, references: References) -> Entry:
    return {"chrfpp": chrf(hypotheses, references.texts, word_order=2)}


def _spbleu(hypotheses: Hypotheses, references: References) -> Entry:
    spbleu = references.spbleu
    return {"spbleu": spbleu(hypotheses, references.texts)} if spbleu else {}


def _wrong_language(hypotheses: Hypotheses, references: References) -> Entry:
    return references.language_check(hypotheses)


METRICS = {
    "bleu": Metric("BLEU", _bleu),
    "chrf": Metric("chrF", _chrf),
    "chrfpp": Metric("chrF++", _chrf_plus_plus),
    "spbleu": Metric("spBLEU", _spbleu),
    "wrong_language": Metric("wrong language", _wrong_language, ".1%"),
}


def measure(hypotheses: Hypotheses, references: References) -> Entry:
    entry: Entry = {}
    for metric in METRICS.values():
        entry |= metric.measure(hypotheses, references)
    return entry


def cells(scores: Mapping[str, Any]) -> dict[str, str]:
    """The figures of a direction or a mean as a table shows them, by their columns."""
    return {
        metric.title: "?" if scores[name] is None else format(scores[name], metric.format)
        for name, metric in METRICS.items()
        if name in scores
    }
