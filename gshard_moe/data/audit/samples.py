"""Findings for which a sample of a file is enough: tokenised text, and the wrong language."""

import math
import re
from typing import NamedTuple, Self

from gshard_moe.cache import cached_json
from gshard_moe.data.audit.language_id import is_known
from gshard_moe.data.audit.wrong_language import Expected
from gshard_moe.data.batching.repairs import repaired
from gshard_moe.data.files.text import TextFile

_VERSION = 3
# What tokenisers leave behind, and the share of lines in which it is no accident.
_MARKS = {
    "`@@ `": (re.compile(r"\S@@ "), 0.02),
    "`▁`": (re.compile(r"(^| )▁"), 0.02),
    "`&apos;`": (re.compile("&apos;"), 0.01),
    "` @-@ `": (re.compile(" @-@ "), 0.01),
    "a space before the full stop": (re.compile(r"[^\s.] [.。]( [\"'”»)])?$"), 0.25),
}


class Sampled(NamedTuple):
    size: int  # how many lines had their language identified
    other_languages: list[tuple[int, str]]  # an index, and the language of that line
    marks: dict[str, list[int]]  # the indices of the lines with each of `_MARKS`, if it is usual

    @classmethod
    def of(cls, file: TextFile, expected: Expected, most_identified: int) -> Self:
        key = [_VERSION, file.digest, expected, min(most_identified, file.contents.sampled)]
        return cls(*cached_json("samples", key, lambda: _examine(file, expected, most_identified)))


def _examine(file: TextFile, expected: Expected, most_identified: int) -> Sampled:
    sample = file.sample()
    marks = {}
    for name, (pattern, share) in _MARKS.items():
        indices = [i for i, text in sample.items() if pattern.search(text)]
        if len(indices) > share * len(sample):
            marks[name] = indices
    chosen = list(sample)[:: math.ceil(len(sample) / most_identified) or 1]
    others = expected.others(repaired([sample[i] for i in chosen], in_xml=False))
    return Sampled(
        len(chosen) if is_known(expected.language) else 0,
        [(chosen[k], other) for k, other in others.items()],
        marks,
    )
