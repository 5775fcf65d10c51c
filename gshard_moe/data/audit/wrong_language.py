"""Which lines of a corpus are in the wrong language, given the scripts that it is written in."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from babel.core import get_global

from gshard_moe.cache import cached_json
from gshard_moe.data.audit import language_id
from gshard_moe.data.batching.scripts import main_scripts, script_of
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.text import TextFile
from gshard_moe.data.languages import base_language, english_name, scripts

_VERSION = 1
_PROBED, _LEAST_RECOGNISED = 50, 0.5  # lines in a script, and the share of them


class Expected(NamedTuple):
    """Of one side."""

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
        """The places of the texts in another language, each with that language."""
        return {
            i: other
            for i, other in language_id.in_other_language(texts, self.language).items()
            # Russian in Latin letters passes for many a language, but hardly for the other side's.
            if script_of(texts[i], scripts(self.language)) not in self.unfamiliar
            or english_name(other) == english_name(self.partner)
        }


def _first_scripts(language: str) -> tuple[str, ...]:
    """Those in which the identifier has learnt a language for certain: Cyrillic for Tatar."""
    return scripts(get_global("likely_subtags").get(base_language(language), language))


def _is_familiar(file: TextFile, language: str, script: str) -> bool:
    def probe() -> bool:
        long = filter(language_id.is_long_enough, file.sample().values())
        texts = [text for text in long if script_of(text, scripts(language)) == script][:_PROBED]
        recognised = sum(language_id.is_recognised(text, language) for text in texts)
        return recognised > _LEAST_RECOGNISED * len(texts)

    return bool(cached_json("familiar", [_VERSION, file.digest, language, script], probe))
