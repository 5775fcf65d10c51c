"""A dev or test set: translating it, and scoring each direction."""

import collections
import hashlib
import itertools
import json
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import regex

from gshard_moe.config import Config, Direction, EvalConfig
from gshard_moe.data.batching.faults import in_wrong_script
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.record import file_records
from gshard_moe.data.languages import base_language, scripts
from gshard_moe.decoding import Translator
from gshard_moe.errors import UserError
from gshard_moe.evaluation.bleu_tokenizer import DEFAULT
from gshard_moe.evaluation.scores import Score, Scorer
from gshard_moe.evaluation.settings import decode_settings

Translations = dict[Direction, list[str]]

_BLANK = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]*")
# What a stored digest means where it names no tokenizer. This never chooses one.
_USUAL_TOKENIZERS = {"zh": "zh", "yue": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}
_USUAL_TOKENIZERS |= dict.fromkeys(["th", "km", "lo", "my"], "char")


class HeldOut:
    """`lines` has, for each direction, tuples of a source and its references. None is filtered."""

    def __init__(
        self, corpus: Sequence[Bitext], config: EvalConfig, most: int | None = None
    ) -> None:
        """With `most`, a direction keeps that many lines, evenly spread."""
        self._corpus = corpus
        self.lines: dict[Direction, list[tuple[str, ...]]] = collections.defaultdict(list)
        for bitext in corpus:
            # Only a language model skips lines: the empty ones, as in training.
            translated = bool(bitext.direction.source)
            self.lines[bitext.direction] += (x for x in bitext.lines() if translated or x[1])
            if not self.lines[bitext.direction]:
                raise UserError(f"{bitext.files[0].file.name} holds only empty lines.")
        # From the whole set, so that a part of it is scored in the same way.
        languages = sorted({direction.target for direction in self.lines if direction.source})
        self.scorers = {
            language: Scorer(language, config.tokenizers, self._references(language))
            for language in languages
        }
        for direction, lines in self.lines.items():
            if most and len(lines) > most:
                self.lines[direction] = [lines[i * len(lines) // most] for i in range(most)]

    def _references(self, language: str) -> list[str]:
        return [
            line[1] for d, lines in self.lines.items() if d.target == language for line in lines
        ]

    def blank_references(self, direction: Direction) -> list[dict[str, Any]]:
        """The file and line of each sentence's first blank reference, in the whole set."""
        places = []
        for bitext in (own for own in self._corpus if own.direction == direction):
            for i, (_, *references) in enumerate(bitext.lines()):
                texts = zip(bitext.files[1:], references, strict=True)
                if blank := [file for file, text in texts if _BLANK.fullmatch(text)]:
                    places.append(blank[0].place(i))
        return places

    def measure(self, config: Config) -> dict[str, Any]:
        """What a score on these lines measures. Scores with the same digest can be compared."""
        settings = {}
        if config.model.encoder_layers:
            decode = decode_settings(config.decode)
            tokenizers = self._unusual_tokenizers() | config.eval.tokenizers
            settings = {"decode": decode, "tokenizers": tokenizers}
        content = json.dumps([sorted(self.lines.items()), settings], sort_keys=True)
        return {
            "digest": hashlib.sha256(content.encode()).hexdigest(),
            "sentences": sum(map(len, self.lines.values())),
            "files": file_records(self._corpus),
            **settings,
        }

    def _unusual_tokenizers(self) -> dict[str, str]:
        return {
            language: scorer.tokenizer
            for language, scorer in self.scorers.items()
            if scorer.tokenizer != _USUAL_TOKENIZERS.get(base_language(language), DEFAULT)
        }

    def translate(self, translator: Translator) -> Translations:
        for direction in self.lines:
            translator.check_languages(*direction)
        # Directions are decoded together to fill the batches, unless the model tells them apart.
        routing = translator.model.config.model.routing
        is_apart = routing.languages or translator.vocabulary.names_source
        together = collections.defaultdict(list)
        for direction in self.lines:
            together[direction.target, direction.source if is_apart else None].append(direction)
        found: Translations = {}
        for (target, source), directions in together.items():
            sentences = [line[0] for d in directions for line in self.lines[d]]
            output = iter(translator.translate(sentences, target, source))
            found |= {d: list(itertools.islice(output, len(self.lines[d]))) for d in directions}
        return found

    def score(self, translations: Translations) -> dict[Direction, Score]:
        return {
            d: self.scorers[d.target](translations[d], [line[1:] for line in lines])
            for d, lines in self.lines.items()
        }

    def faults(self, direction: Direction, hypotheses: Sequence[str]) -> dict[str, float]:
        """The shares of outputs that fail in ways that BLEU hides, where the reference does not."""
        sources, references, *_ = zip(*self.lines[direction], strict=False)
        expected = scripts(direction.target)

        def found(texts: Sequence[str]) -> dict[str, set[int]]:
            pairs = enumerate(zip(sources, texts, strict=True))
            return {
                "copied": {i for i, (a, b) in pairs if a and a.casefold() == b.casefold()},
                "empty": {i for i, text in enumerate(texts) if not text},
                "wrong_script": set(in_wrong_script(texts, expected)),
            }

        ours, excused = found(hypotheses), found(references)
        return {name: len(ours[name] - excused[name]) / len(sources) for name in ours}


def mean_bleu(scores: Mapping[Direction, Score]) -> float:
    return statistics.fmean(score.bleu for score in scores.values())


def short_names(directions: Collection[Direction]) -> dict[Direction, str]:
    """The language that tells each direction from the others, if one side does."""
    for side in 0, 1:
        if len(directions) > 1 == len({direction[1 - side] for direction in directions}):
            return {direction: direction[side] for direction in directions}
    return {direction: str(direction) for direction in directions}
