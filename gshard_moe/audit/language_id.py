"""Finding lines in the wrong language, by their script and with the identifier py3langid."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from babel.core import get_global

from gshard_moe.data.batching.faults import main_scripts, script_of
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.languages import base_language, english_name, scripts
from gshard_moe.storage.cache import cached_json

_LEAST_BYTES, _MOST_CHARACTERS = 20, 400
# The other language must be this likely, and this many times as likely as the expected one.
# Chosen on Tatoeba's dev split; benchmarks/language_id.py measures them on other text.
_LEAST_PROBABILITY, _LEAST_ODDS = 0.8, 100
_NO_LANGUAGE = "zxx"
_LABELS = {"nb": "no", "fil": "tl", "ki": "kik", "gn": "gug"}  # py3langid's own codes

_VERSION = 1
# The identifier knows a language in a script if it recognises this share of this many lines.
_LEAST_RECOGNISED, _PROBED = 0.5, 50


def is_known(language: str) -> bool:
    """Whether the identifier knows the language in this script: Hindi, but not hi-Latn."""
    has_usual_script = set(scripts(language)) <= set(scripts(base_language(language)))
    return bool(language) and has_usual_script and _label(language) in _identifier().labels


def known_languages() -> list[str]:
    return sorted(set(_identifier().labels) - {_NO_LANGUAGE})


def probabilities(text: str, languages: Sequence[str]) -> dict[str, float]:
    """Given that the text is in one of these. All are alike if the identifier cannot tell."""
    ranked = dict(_identifier().rank(text[:_MOST_CHARACTERS]))
    found = {language: ranked.get(_label(language), 0) + 1e-30 for language in languages}
    total = sum(found.values())
    return {language: probability / total for language, probability in found.items()}


def is_long_enough(text: str) -> bool:
    return len(text[:_MOST_CHARACTERS].encode()) >= _LEAST_BYTES


def _is_recognised(text: str, language: str) -> bool:
    return _identifier().classify(text[:_MOST_CHARACTERS])[0] == _label(language)


def in_other_language(texts: Sequence[str], language: str) -> dict[int, str]:
    """For each text that is not in `language`, by index: the language that it is in."""
    if not is_known(language):
        return {}
    identifier, expected = _identifier(), _label(language)
    found = {}
    for i, whole in enumerate(texts):
        text = whole[:_MOST_CHARACTERS]
        if not is_long_enough(text):
            continue
        best, probability = identifier.classify(text)
        if best in (expected, _NO_LANGUAGE) or probability < _LEAST_PROBABILITY:
            continue
        if probability > _LEAST_ODDS * dict(identifier.rank(text))[expected]:
            found[i] = best
    return found


def _label(language: str) -> str:
    base = base_language(language)
    return _LABELS.get(base, base)


@functools.cache
def _identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)


class Expected(NamedTuple):
    """The language that one side of a bitext should be in."""

    language: str
    partner: str  # the other side's language
    unfamiliar: list[str]  # scripts of this side in which the identifier does not know its language

    @classmethod
    def of(cls, bitext: Bitext, side: int) -> Self:
        file, language = bitext.files[side], bitext.direction[side]
        main = list(main_scripts(file, language))
        doubtful = [script for script in main if script not in _first_scripts(language)]
        unfamiliar = [script for script in doubtful if not _is_familiar(file, language, script)]
        return cls(language, bitext.direction[1 - side], unfamiliar)

    def others(self, texts: Sequence[str]) -> dict[int, str]:
        """For each text in another language, by index: that language."""
        return {
            i: other
            for i, other in in_other_language(texts, self.language).items()
            # Russian in Latin letters passes for many a language, but hardly for the other side's.
            if script_of(texts[i], scripts(self.language)) not in self.unfamiliar
            or english_name(other) == english_name(self.partner)
        }


def _first_scripts(language: str) -> tuple[str, ...]:
    """The scripts in which the identifier surely knows a language: Cyrillic for Tatar."""
    return scripts(get_global("likely_subtags").get(base_language(language), language))


def _is_familiar(file: TextFile, language: str, script: str) -> bool:
    def probe() -> bool:
        long = filter(is_long_enough, file.sample.values())
        texts = [text for text in long if script_of(text, scripts(language)) == script][:_PROBED]
        recognised = sum(_is_recognised(text, language) for text in texts)
        return recognised > _LEAST_RECOGNISED * len(texts)

    return bool(cached_json("familiar", [_VERSION, file.digest, language, script], probe))
