"""The share of translations in the wrong language, and how far that figure can be trusted."""

import collections
from collections.abc import Sequence
from typing import Any

from gshard_moe.audit.language_id import in_other_language, is_known, is_long_enough
from gshard_moe.data.batching.faults import in_wrong_script
from gshard_moe.data.languages import scripts

# An identifier that rejects more of the references than this cannot tell their language.
_MOST_REJECTED = 0.1


class LanguageCheck:
    """Checks the translations of one direction. Its references are identified only once."""

    def __init__(self, references: Sequence[str], language: str) -> None:
        self._language = language
        self._rejected = self._in_wrong_language(references).keys()

    def __call__(self, hypotheses: Sequence[str]) -> dict[str, Any]:
        """The share is of all lines, so it is a lower bound. It is None if nothing is known."""
        lines = len(hypotheses)
        found = self._in_wrong_language(hypotheses)
        wrong = {i: language for i, language in found.items() if i not in self._rejected}
        long = {i for i, text in enumerate(hypotheses) if is_long_enough(text)}
        judged = (long - self._rejected) | wrong.keys()
        languages = collections.Counter(filter(None, wrong.values()))
        doubt = self._doubt(lines, len(judged))
        return {
            "wrong_language": None if doubt else len(wrong) / lines,
            "language_id": {
                "doubt": doubt,
                "judged": 0.0 if doubt else len(judged) / lines,
                "references_rejected": len(self._rejected) / lines,
                "found": {} if doubt else dict(languages.most_common()),
            },
        }

    def _in_wrong_language(self, texts: Sequence[str]) -> dict[int, str | None]:
        """The index and language of each wrong line. A wrong script reveals even a short one."""
        by_script = dict.fromkeys(in_wrong_script(texts, scripts(self._language)))
        return by_script | in_other_language(texts, self._language)

    def _doubt(self, lines: int, judged: int) -> str | None:
        if not is_known(self._language):
            return "unknown_language"
        if len(self._rejected) > _MOST_REJECTED * lines:
            return "rejects_references"
        return None if judged else "too_short"
