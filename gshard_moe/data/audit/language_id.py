"""Finding sentences that are plainly in another language, with the identifier py3langid."""

import functools
from collections.abc import Sequence
from typing import Any

from gshard_moe.data.languages import base_language, scripts

_LEAST_BYTES, _MOST_CHARACTERS = 20, 400
# The other language must be this likely, and this many times as likely as the expected one.
# Chosen on Tatoeba's dev split; benchmarks/language_id.py measures them on other text.
_LEAST_PROBABILITY, _LEAST_ODDS = 0.8, 100
_NO_LANGUAGE = "zxx"
_LABELS = {"nb": "no", "fil": "tl", "ki": "kik", "gn": "gug"}  # where its codes are not ours


def is_known(language: str) -> bool:
    """It knows Hindi, say, but not Hindi in Latin letters."""
    has_usual_script = set(scripts(language)) <= set(scripts(base_language(language)))
    return bool(language) and has_usual_script and _label(language) in _identifier().labels


def is_long_enough(text: str) -> bool:
    return len(text[:_MOST_CHARACTERS].encode()) >= _LEAST_BYTES


def is_recognised(text: str, language: str) -> bool:
    return _identifier().classify(text[:_MOST_CHARACTERS])[0] == _label(language)


def in_other_language(texts: Sequence[str], language: str) -> dict[int, str]:
    """The places of the texts that are not in `language`, each with the language that it is in."""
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
