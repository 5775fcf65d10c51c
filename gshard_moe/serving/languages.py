"""The directions that a server offers, under the codes that its clients use."""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from gshard_moe.audit.language_id import in_other_language, known_languages, probabilities
from gshard_moe.config import Direction
from gshard_moe.data.languages import base_language, closest, english_name, spelled
from gshard_moe.data.tokenizers.imported import ImportedVocabulary
from gshard_moe.errors import UserError
from gshard_moe.runs.model import TrainedModel

AUTO = "auto"

_LONGEST_CODE = 20


class Languages:
    def __init__(self, model: TrainedModel) -> None:
        self.directions = sorted({*model.directions, *_imported_directions(model)})
        own = {language for direction in self.directions for language in direction}
        trained = {language for direction in model.directions for language in direction}
        self._own = _by_usual_code(own - trained) | {code: code for code in trained}
        self._targets: dict[str, set[str]] = {code: set() for code in sorted(self._own)}
        usual = {own: code for code, own in self._own.items()}
        for source, target in self.directions:
            self._targets[usual.get(source) or base_language(source)].add(
                usual.get(target) or base_language(target)
            )

    def listed(self) -> list[dict[str, Any]]:
        return [
            {"code": code, "name": _name(code), "targets": sorted(targets)}
            for code, targets in self._targets.items()
        ]

    def offers(self, source: str, target: str) -> bool:
        return target in self._targets.get(source, ())

    def code(self, given: str) -> str:
        """The listed code that serves a language, as de serves de-AT."""
        if not (found := len(given) <= _LONGEST_CODE and closest(given, self._own)):
            raise UserError(f"{given[:_LONGEST_CODE]} is not supported")
        return found

    def direction(self, source: str, target: str) -> Direction:
        """From listed codes to the model's own."""
        if target not in self._targets[source]:
            raise UserError(
                f"{_name(target)} ({target}) is not available as a target language from "
                f"{_name(source)} ({source})"
            )
        return Direction(self._own[source], self._own[target])

    def detect(self, text: str, target: str | None = None) -> dict[str, Any]:
        """The likeliest language; for a `target`, among its sources, unless it is surely that."""
        codes = [code for code, own in self._targets.items() if target in own] if target else []
        if codes and target:
            likeliest = self._likeliest(text, codes)
            other = in_other_language([text], likeliest["language"])
            if other.get(0) != base_language(target):
                return likeliest
        return self._likeliest(text, list(self._targets))

    def _likeliest(self, text: str, codes: Sequence[str]) -> dict[str, Any]:
        found = probabilities(text, codes)
        best = max(found, key=found.__getitem__)
        return {"confidence": round(100 * found[best], 1), "language": best}


def _imported_directions(model: TrainedModel) -> Iterable[Direction]:
    """A public model that names no languages is offered in those that can be detected."""
    if not isinstance(model.vocabulary, ImportedVocabulary):
        return ()
    prompts = model.vocabulary.prompts
    if prompts.directions() or (model.directions and not prompts.sources):
        return prompts.directions()
    sources, targets = (own or known_languages() for own in (prompts.sources, prompts.targets))
    return (Direction(a, b) for a in sources for b in targets if a != b)


def _by_usual_code(codes: Iterable[str]) -> dict[str, str]:
    """As de for deu_Latn. Of a language's several codes, the others are zh-Hant or prs-Arab."""
    groups, found = collections.defaultdict(list), {}
    for code in sorted(codes):
        groups[base_language(code)].append(code)
    for base, (first, *others) in groups.items():
        with contextlib.suppress(UserError):  # none is the usual one
            first, *others = sorted(
                [first, *others], key=lambda x: x != closest(base, groups[base])
            )
        found[base] = first
        for code in others:
            variant = "-".join([base, *spelled(code).split("-")[1:]])
            is_clear = (
                variant not in found
                and spelled(code).split("-")[1:] != spelled(first).split("-")[1:]
            )
            found[variant if is_clear else spelled(code)] = code
    return found


def _name(code: str) -> str:
    variant = code.partition("-")[2]
    return f"{english_name(code)} ({variant})" if variant else english_name(code)
