"""Dev and test sets: their names, translating one, and what its score measures."""

import collections
import hashlib
import itertools
import json
from collections.abc import Collection, Sequence
from typing import Any

import regex

from gshard_moe.config import Config, DecodeConfig, Direction, EvalConfig
from gshard_moe.data.batching.faults import in_wrong_script
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.source_report import file_records
from gshard_moe.data.languages import scripts
from gshard_moe.decoding import Translator
from gshard_moe.errors import UserError, suggest
from gshard_moe.metrics.registry import require_metric, scorer
from gshard_moe.metrics.scores import Bleu, Chrf, Measured, Scorer

Translations = dict[Direction, list[str]]
Measurements = dict[Direction, dict[str, Measured]]  # by the metric's name

_BLANK = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]*")

# Any other key counts only where it differs from its default. So a new key changes no digest, and
# stored scores stay comparable.
_ALWAYS_COUNTED = {
    *("beam_size", "length_penalty", "max_length"),
    *("split_sentences", "keep_symbols", "verbatim"),
}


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
                raise UserError(f"{bitext.files[0].name} holds only empty lines.")
        # From the whole set, so that a part of it is scored in the same way.
        languages = sorted({direction.target for direction in self.lines if direction.source})
        self.scorers = {
            language: Bleu(language, config.tokenizers, self._references(language))
            for language in languages
        }
        for name in config.computed():
            require_metric(name)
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

    def measure(self, config: Config, **others: Any) -> dict[str, Any]:
        """What a score on these lines measures. Scores with the same digest can be compared."""
        settings = {}
        if config.translates:
            decode = decode_settings(config.decode)
            tokenizers = {language: bleu.tokenizer for language, bleu in self.scorers.items()}
            settings = {"decode": decode, "tokenizers": tokenizers, **others}
        content = json.dumps([sorted(self.lines.items()), settings], sort_keys=True)
        return {
            "digest": hashlib.sha256(content.encode()).hexdigest(),
            "sentences": sum(map(len, self.lines.values())),
            "files": file_records(self._corpus),
            **settings,
        }

    def translate(self, translator: Translator) -> Translations:
        for direction in self.lines:
            translator.check_languages(*direction)
        # Directions are decoded together to fill the batches, unless the model tells them apart.
        is_apart = translator.uses_source_language
        together = collections.defaultdict(list)
        for direction in self.lines:
            together[direction.target, direction.source if is_apart else None].append(direction)
        found: Translations = {}
        for (target, source), directions in together.items():
            sentences = [line[0] for d in directions for line in self.lines[d]]
            output = iter(translator.translate(sentences, target, source))
            found |= {d: list(itertools.islice(output, len(self.lines[d]))) for d in directions}
        return found

    def measured(self, translations: Translations, metrics: Sequence[str]) -> Measurements:
        return {
            d: {m: self.measured_by(scorer(m, self.scorers[d.target]), d, texts) for m in metrics}
            for d, texts in translations.items()
        }

    def measured_by(self, metric: Scorer, direction: Direction, texts: Sequence[str]) -> Measured:
        lines = self.lines[direction]
        sources, references = [line[0] for line in lines], [line[1:] for line in lines]
        return Measured(metric, metric.statistics(sources, texts, references))

    def samples(self, translations: Translations, count: int) -> list[dict[str, str]]:
        """Lines that are evenly spread over the whole set, whatever their quality."""
        lines = self._beside(translations)
        return lines[:: -(-len(lines) // count)]

    def worst(self, translations: Translations, count: int) -> list[dict[str, str]]:
        """The lines with the lowest chrF, and among equals the longest."""
        chrf = Chrf(word_order=0)
        scores = (self.measured_by(chrf, d, translations[d]).by_sentence() for d in self.lines)
        scored = zip(itertools.chain(*scores), self._beside(translations), strict=True)
        ranked = sorted(scored, key=lambda pair: (pair[0], -len(pair[1]["reference"])))
        return [line for _, line in ranked if not _BLANK.fullmatch(line["reference"])][:count]

    def _beside(self, translations: Translations) -> list[dict[str, str]]:
        return [
            {"direction": str(d), "source": line[0], "hypothesis": text, "reference": line[1]}
            for d, own in self.lines.items()
            for line, text in zip(own, translations[d], strict=True)
        ]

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


def short_names(directions: Collection[Direction]) -> dict[Direction, str]:
    """The language that tells each direction from the others, if one side does."""
    for side in 0, 1:
        if len(directions) > 1 == len({direction[1 - side] for direction in directions}):
            return {direction: direction[side] for direction in directions}
    return {direction: str(direction) for direction in directions}


def set_names(config: Config, split: str) -> list[str]:
    """The sets that `--split` stands for. Sources without a name make up the set `test`."""
    names = list(dict.fromkeys(source.name or "test" for source in config.data.test))
    if split == "test":
        return names or ["test"]
    if split not in ("dev", *names):
        hint = suggest(split, {"dev", "test", *names})
        raise UserError(f"--split is dev or test, or a test set's name; got '{split}'. {hint}")
    return [split]


def with_only(config: Config, name: str) -> Config:
    """The config without its other test sets."""
    sources = [source for source in config.data.test if (source.name or "test") == name]
    return config.updated(data=config.data.updated(test=sources))


def decode_settings(decode: DecodeConfig) -> dict[str, Any]:
    """The settings that a score depends on. The batch size is not among them."""
    changed = decode.model_dump(exclude_defaults=True, exclude={"batch_size"})
    return decode.model_dump(include=_ALWAYS_COUNTED) | changed
