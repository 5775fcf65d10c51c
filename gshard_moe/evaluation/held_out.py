"""A dev or test set: translating it, and scoring each direction."""

import collections
import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gshard_moe.config import Direction, EvalConfig
from gshard_moe.data.bitext import Bitext
from gshard_moe.decoding import Translator
from gshard_moe.evaluation.scores import Score, Scorer

TIERS = ("high", "mid", "low")


class Result(NamedTuple):
    score: Score
    hypotheses: list[str]


class HeldOut:
    """`lines` has, for each direction, tuples of a source and its references. None is filtered."""

    def __init__(
        self, corpus: Sequence[Bitext], config: EvalConfig, most: int | None = None
    ) -> None:
        """With `most`, a direction keeps that many lines, evenly spread."""
        self.lines: dict[Direction, list[tuple[str, ...]]] = collections.defaultdict(list)
        for bitext in corpus:
            self.lines[bitext.direction] += bitext.lines()
        for direction, lines in self.lines.items():
            if most and len(lines) > most:
                self.lines[direction] = [lines[i * len(lines) // most] for i in range(most)]
        languages = sorted({direction.target for direction in self.lines})
        self._scorers = {language: Scorer(language, config.tokenizers) for language in languages}

    def score(self, translator: Translator) -> dict[Direction, Result]:
        for direction in self.lines:
            translator.check_languages(*direction)
        results = {}
        for language, scorer in self._scorers.items():
            # Directions are decoded together, to fill the batches.
            sets = {d: lines for d, lines in self.lines.items() if d.target == language}
            sources = [line[0] for lines in sets.values() for line in lines]
            output = iter(translator.translate(sources, language))
            for direction, lines in sets.items():
                hypotheses = list(itertools.islice(output, len(lines)))
                score = scorer(hypotheses, [line[1:] for line in lines])
                results[direction] = Result(score, hypotheses)
        return {direction: results[direction] for direction in self.lines}


def mean_bleu(results: Mapping[Direction, Result]) -> float:
    return statistics.fmean(result.score.bleu for result in results.values())


def resource_tiers(sizes: Mapping[Direction, int]) -> dict[Direction, str]:
    """Thirds of the directions by training size. Equal sizes share a tier."""
    ranked = sorted(sizes.values(), reverse=True)
    return {d: TIERS[ranked.index(size) * len(TIERS) // len(ranked)] for d, size in sizes.items()}
