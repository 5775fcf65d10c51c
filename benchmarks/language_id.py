"""How often `check` takes a line for the wrong language, and how often it finds one that is.

    python benchmarks/language_id.py 'tatoeba/test.{pair}.{lang}.gz'

The corpus pairs each language with English, and is taken to be right: any alarm counts as false.
"""

import dataclasses
import statistics
import sys

from gshard_moe import check, load_config
from gshard_moe.audit.language_id import Expected, is_known
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import training_corpus


def flagged(bitext: Bitext) -> list[int]:
    """The number of lines on each side."""
    sides = enumerate(bitext.files)
    return [len(Expected.of(bitext, side).others(list(file.read()))) for side, file in sides]


def main(source: str) -> None:
    overrides = [f"data.train={source}", "data.directions=xx-en", "data.vocab.size=32000"]
    config = load_config("tiny", [*overrides, "data.dev=null", "data.test=null"])
    corpus = training_corpus(config.data)
    lines = alarms = found = 0
    shares = {}
    for bitext in corpus:
        language = bitext.direction.source
        if not is_known(language):
            continue
        own, english = flagged(bitext)
        shares[language] = own / bitext.size
        lines += 2 * bitext.size
        alarms += own + english
        found += sum(flagged(dataclasses.replace(bitext, files=bitext.files[::-1])))

    worst = sorted(shares, key=shares.__getitem__, reverse=True)[:6]
    print(f"{len(shares)} of {len(corpus.sizes)} languages are known; {lines:,} lines")
    print(f"False alarms: {alarms / lines:.2%}; median {statistics.median(shares.values()):.2%}")
    print("Most:", ", ".join(f"{language} {shares[language]:.1%}" for language in worst))
    print(f"Found with the sides swapped: {found / lines:.1%}")
    for warning in check(config)["warnings"]:
        if "wrong language" in warning:
            print(warning)


if __name__ == "__main__":
    main(sys.argv[1])
