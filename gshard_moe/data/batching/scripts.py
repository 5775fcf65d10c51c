"""Which scripts are right for a side of a corpus: its language's usual ones, and its own."""

import collections
import functools
import re
from collections.abc import Collection

from fontTools import unicodedata

from gshard_moe.data.batching.repairs import repaired
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.text import TextFile
from gshard_moe.data.languages import scripts, spelled
from gshard_moe.storage.cache import cached_json

_VERSION = 1
_LATIN = "Latn"
_NO_SCRIPT = ("Zyyy", "Zinh", "Zzzz")
_KANA = ("Hira", "Kana")
_LEAST_SHARE, _LEAST_LINES = 0.1, 3  # below either, the lines in a script are strays


def right_scripts(bitext: Bitext) -> list[tuple[str, ...]]:
    """For the source and the target. An unknown language has none, and is not judged."""
    languages = bitext.direction
    usual = [scripts(language) for language in languages]
    main = map(main_scripts, bitext.files, languages)
    unusual = [set(found) - set(own) for found, own in zip(main, usual, strict=True)]
    is_swapped = unusual[0] & set(usual[1]) and unusual[1] & set(usual[0])
    return [
        own if is_swapped or _names_script(language) else (*own, *sorted(more))
        for language, own, more in zip(languages, usual, unusual, strict=True)
    ]


def main_scripts(file: TextFile, language: str) -> dict[str, float]:
    """The scripts that many lines are in, each with its share of a sample, the largest first."""
    usual = scripts(language)

    def count() -> dict[str, float]:
        texts = repaired(list(file.sample().values()), in_xml=False)
        counts = collections.Counter(filter(None, (script_of(text, usual) for text in texts)))
        most = max(counts.values(), default=0)
        least = min(max(_LEAST_SHARE * counts.total(), _LEAST_LINES), most)
        return {script: n / counts.total() for script, n in counts.most_common() if n >= least}

    return cached_json("scripts", [_VERSION, file.digest, usual], count) if usual else {}


def script_of(text: str, usual: Collection[str]) -> str | None:
    """A usual script if the text has one. Latin comes last, as its names turn up in any text."""
    found = set(filter(None, map(_of_letter, set(text))))
    script = min(found & set(usual) or found, key=lambda own: (own == _LATIN, own), default=None)
    return "Hani" if script in _KANA and "Hani" in usual else script  # Japanese is one system


def script_name(script: str) -> str:
    return str(unicodedata.script_name(script))


def _names_script(language: str) -> bool:
    return bool(re.search("-[A-Z][a-z]{3}", spelled(language)))


@functools.cache
def _of_letter(character: str) -> str | None:
    script = unicodedata.script(character)
    return script if character.isalpha() and script not in _NO_SCRIPT else None
