"""What LibreTranslate's requests mean, apart from HTTP. Any thread may make these calls."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

from gshard_moe.decoding import Translator
from gshard_moe.errors import UserError
from gshard_moe.serving.documents import Document, HtmlDocument
from gshard_moe.serving.languages import AUTO, Languages

Parameters = Mapping[str, Any]
_Found = dict[Document, tuple[list[str], list[Any]]]

MOST_LINES = 4096  # in a request

_FORMATS = {"text": Document, "html": HtmlDocument}
_SENTENCE = "Hello."
_PROBE = ["test"], "en", "de"  # Weblate accepts only a server that answers it


class TooLarge(UserError):
    """The request is past a limit."""


class Service:
    def __init__(self, translator: Translator) -> None:
        self.translator, self.languages = translator, Languages(translator.model)

    def warm_up(self) -> None:
        """Loads and compiles whatever the first request would otherwise wait for."""
        source, target = self.languages.directions[0]
        self.languages.detect(_SENTENCE)
        has_experts = self.translator.model.config.model.num_experts > 1
        translate = self.translator.nbest_with_routes if has_experts else self.translator.nbest
        translate([_SENTENCE], 1, target, source)

    def detect(self, given: Parameters) -> list[dict[str, Any]]:
        return [self.languages.detect(" ".join(_texts(given)))]

    def translate(self, given: Parameters) -> dict[str, Any]:
        texts = _texts(given)
        source, target = (_word(given, name) for name in ("source", "target"))
        if (texts, source, target) == _PROBE and not self.languages.offers(source, target):
            return {"translatedText": given["q"]}
        target = self.languages.code(target)
        if (format := _word(given, "format", "text").lower()) not in _FORMATS:
            raise UserError(f"{format[:20]} format is not supported")
        count = min(1 + _alternatives(given), self.translator.decode.beam_size)
        has_routes = given.get("routes") in (True, "true")

        documents = list(map(_FORMATS[format], texts))
        if sum(max(len(own.lines), 1) for own in documents) > MOST_LINES:
            raise TooLarge(f"Invalid request: it exceeds the limit of {MOST_LINES} lines")
        if source == AUTO:
            detected = [self.languages.detect(own.words(), target) for own in documents]
        else:
            detected = [{"language": self.languages.code(source)}] * len(documents)
        by_language = collections.defaultdict(list)
        for document, own in zip(documents, detected, strict=True):
            by_language[own["language"]].append(document)
        found: _Found = {}
        for language, group in by_language.items():
            found |= self._translated(group, language, target, count, has_routes)

        versions, routes = zip(*(found[own] for own in documents), strict=True)
        answer: dict[str, list[Any]] = {"translatedText": [own[0] for own in versions]}
        if source == AUTO:
            answer["detectedLanguage"] = detected
        if _alternatives(given):
            answer["alternatives"] = [own[1:] for own in versions]
        if has_routes:
            answer["routes"] = list(routes)
        is_list = isinstance(given["q"], list)
        return {key: own if is_list else own[0] for key, own in answer.items()}

    def _translated(
        self, documents: list[Document], source: str, target: str, count: int, has_routes: bool
    ) -> _Found:
        """Each document's distinct translations, best first, and the routes of its lines."""
        if source == target:
            return {own: ([own.text], []) for own in documents}
        lines = [line for own in documents for line in own.lines]
        source, target = self.languages.direction(source, target)
        if has_routes:
            results = self.translator.nbest_with_routes(lines, count, target, source)
        else:
            results = [(own, {}) for own in self.translator.nbest(lines, count, target, source)]
        found, remaining = {}, iter(results)
        for document in documents:
            own = list(itertools.islice(remaining, len(document.lines)))
            ranks = ([best[min(i, len(best) - 1)].text for best, _ in own] for i in range(count))
            versions = list(dict.fromkeys(map(document.with_lines, ranks)))
            found[document] = versions, [routes for _, routes in own]
        return found


def _texts(given: Parameters) -> list[str]:
    if not (q := given.get("q")):
        raise UserError("Invalid request: missing q parameter")
    texts = q if isinstance(q, list) else [q]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("Invalid request: q is a text, or a list of texts")
    return texts


def _word(given: Parameters, name: str, default: str | None = None) -> str:
    value = given.get(name) or default
    if not isinstance(value, str):
        raise UserError(f"Invalid request: missing {name} parameter")
    return value


def _alternatives(given: Parameters) -> int:
    text = str(given.get("alternatives") or 0)
    if not (text.isdecimal() and len(text) < 10):
        raise UserError("Invalid request: alternatives parameter is not a number")
    return int(text)
