"""What looks wrong with each bitext, with the first examples and where they stand."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gshard_moe.audit.language_id import Expected, is_known
from gshard_moe.audit.leaks import Leaks, find_leaks
from gshard_moe.data.batching.faults import (
    Fault,
    in_wrong_script,
    is_xml,
    only_markup,
    repaired,
    repairs,
    right_scripts,
)
from gshard_moe.data.batching.token_cache import EXAMPLES, CachedRows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.storage.cache import cached_json
from gshard_moe.text.normalization import normalize

Example = dict[str, Any]

_VERSION = 1
# Identifying a line's language is slow, so a split's files share this many lines.
_IDENTIFIED, _LEAST_IDENTIFIED = 4000, 20
_SHOWN_CHARACTERS = 300
_SAMPLES_VERSION = 3
# What tokenisers leave behind, and the share of lines in which it is no accident.
_MARKS = {
    "`@@ `": (re.compile(r"\S@@ "), 0.02),
    "`▁`": (re.compile(r"(^| )▁"), 0.02),
    "`&apos;`": (re.compile("&apos;"), 0.01),
    "` @-@ `": (re.compile(" @-@ "), 0.01),
    "a space before the full stop": (re.compile(r"[^\s.] [.。]( [\"'”»)])?$"), 0.25),
}


class Sampled(NamedTuple):
    """What was found in a sample of one file's lines."""

    size: int  # how many lines had their language identified
    other_languages: list[tuple[int, str]]  # an index, and the language of that line
    marks: dict[str, list[int]]  # for each of `_MARKS` that is common: the lines that have it

    @classmethod
    def of(cls, file: TextFile, expected: Expected, most_identified: int) -> Self:
        key = [_SAMPLES_VERSION, file.digest, expected, min(most_identified, file.contents.sampled)]
        return cls(*cached_json("samples", key, lambda: _examine(file, expected, most_identified)))


@dataclasses.dataclass
class Findings:
    """The counts and examples of one bitext's faults."""

    split: str
    bitext: Bitext
    counts: collections.Counter[str]
    sampled: dict[int, Sampled]  # by side
    misaligned: list[list[int]] = dataclasses.field(default_factory=list)
    examples: dict[str, list[Example]] = dataclasses.field(default_factory=dict)


def find_all(
    corpus: Corpus, parts: Sequence[CachedRows], held_out: Mapping[str, Sequence[Bitext]]
) -> list[Findings]:
    """The findings of each training bitext, followed by those of the held-out ones."""
    found = [
        _of_training(bitext, part, _sampled(bitext, len(parts)))
        for bitext, part in zip(corpus, parts, strict=True)
    ]
    for split, bitexts in held_out.items():
        found += [
            _of_held_out(split, bitext, leaks, _sampled(bitext, len(bitexts)), corpus)
            for bitext, leaks in zip(bitexts, find_leaks(parts, bitexts), strict=True)
        ]
    return found


def _sampled(bitext: Bitext, bitexts: int) -> dict[int, Sampled]:
    most = max(_IDENTIFIED // (2 * bitexts), _LEAST_IDENTIFIED)
    sides = [i for i, language in enumerate(bitext.direction) if language]
    return {i: Sampled.of(bitext.files[i], Expected.of(bitext, i), most) for i in sides}


def _of_training(bitext: Bitext, part: CachedRows, sampled: dict[int, Sampled]) -> Findings:
    others = {i for own in sampled.values() for i, _ in own.other_languages}
    counts = part.counts.copy()
    counts.update(train=bitext.size, wrong_language=len(others))
    counts.update(identified=max(own.size for own in sampled.values()))
    wanted: dict[str, Any] = {
        kind: [(i, None, {}) for i in indices] for kind, indices in part.firsts.items()
    }
    misaligned = [
        (first - 1, 0, {f"last_{k}": v for k, v in bitext.files[0].place(last - 1).items()})
        for first, last in part.misaligned
    ]
    examples = _examples(
        bitext, wanted | {"misaligned": misaligned} | _lines_found_in_sample(sampled)
    )
    return Findings("train", bitext, counts, sampled, part.misaligned, examples)


def _of_held_out(
    split: str, bitext: Bitext, leaks: Leaks, sampled: dict[int, Sampled], corpus: Corpus
) -> Findings:
    wanted: dict[str, Any] = {
        f"{split}_{kind}": [(i, side, {}) for i, side in lines]
        for kind, lines in _held_out_faults(bitext).items()
    }
    counts = collections.Counter({kind: len(lines) for kind, lines in wanted.items()})
    counts.update({split: bitext.size, f"{split}_leaked": leaks.lines})
    wanted[f"{split}_leaked"] = [
        (i, side, {"in_training": corpus.bitexts[number].files[own_side].place(line)})
        for i, side, number, line, own_side in leaks.firsts
    ]
    examples = _examples(bitext, wanted | _lines_found_in_sample(sampled))
    return Findings(split, bitext, counts, sampled, examples=examples)


def _held_out_faults(bitext: Bitext) -> dict[str, list[tuple[int, int]]]:
    """The index and side of each line that has a blank reference, entities or garbled text."""

    def find() -> dict[str, list[tuple[int, int]]]:
        sides, in_xml = [list(file.read()) for file in bitext.files], is_xml(bitext)
        found: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for side, texts in enumerate(sides):
            if side and bitext.direction.source:  # a language model's text has paragraphs
                for i, text in enumerate(texts):
                    if not normalize(text).strip():
                        found["blank"].setdefault(i, side)
            for i, (_, faults) in repairs(texts, in_xml).items():
                for fault in faults:
                    found[str(fault.name)].setdefault(i, side)
        return {kind: list(lines.items()) for kind, lines in found.items()}

    key = [_VERSION, [file.digest for file in bitext.files], bitext.direction]
    return cached_json("held_out", key, find)


def _lines_found_in_sample(sampled: Mapping[int, Sampled]) -> dict[str, Any]:
    others = [
        (i, side, {"language": language})
        for side, own in sampled.items()
        for i, language in own.other_languages
    ]
    marked = [
        (i, side, {"mark": mark})
        for side, own in sampled.items()
        for mark, indices in own.marks.items()
        for i in indices
    ]
    return {"wrong_language": others, "tokenised": marked}


def _examples(bitext: Bitext, wanted: Mapping[str, Any]) -> dict[str, list[Example]]:
    """The first examples of each kind.

    `wanted` lists each kind's lines as an index, the side if it is known, and details.
    """
    firsts = {kind: sorted(own, key=lambda x: x[0])[:EXAMPLES] for kind, own in wanted.items()}
    texts = _texts(bitext, sorted({i for own in firsts.values() for i, _, _ in own}))

    def example(kind: str, index: int, side: int | None, details: Example) -> Example:
        source, target = (text[:_SHOWN_CHARACTERS] for text in texts[index])
        side = _faulty_side(kind, bitext, texts[index]) if side is None else side
        shown = {"source": source if bitext.direction.source else "", "target": target}
        return bitext.files[side].place(index) | shown | details

    return {kind: [example(kind, *line) for line in own] for kind, own in firsts.items() if own}


def _texts(bitext: Bitext, indices: list[int]) -> dict[int, list[str]]:
    def read() -> list[list[str]]:
        sides = (file.at(np.array(indices)) for file in bitext.files[:2])
        return list(map(list, zip(*sides, strict=True)))

    key = [[file.digest for file in bitext.files[:2]], indices]
    return dict(zip(indices, cached_json("lines", key, read), strict=True)) if indices else {}


def _faulty_side(kind: str, bitext: Bitext, texts: Sequence[str]) -> int:
    """Which side of a pair has the fault: the source (0) or the target (1)."""
    source, target = texts
    match kind:
        case "empty":
            is_in_source = not normalize(source)
        case "too_long":
            is_in_source = len(source) >= len(target)
        case "wrong_script":
            is_in_source = bool(in_wrong_script([source], right_scripts(bitext)[0]))
        case "markup":
            is_in_source = bool(only_markup([source]))
        case "entities" | "garbled":
            is_in_source = bool(repairs([source], is_xml(bitext), Fault[kind]))
        case _:
            is_in_source = True
    return 0 if is_in_source else 1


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
