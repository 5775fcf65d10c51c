"""What looks wrong with each bitext, with the first examples and where they stand."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gshard_moe.audit import warnings
from gshard_moe.audit.language_id import Expected, is_known
from gshard_moe.audit.leaks import Leaks
from gshard_moe.data.batching.faults import (
    Fault,
    in_wrong_script,
    is_xml,
    only_markup,
    repaired,
    repairs,
    right_scripts,
)
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.corpus.source_report import EXAMPLES
from gshard_moe.data.files.staging import NOTES
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.prepared.manifest import Findings
from gshard_moe.storage.cache import cached_json
from gshard_moe.text.normalization import normalize

Example = dict[str, Any]

_VERSION = 1
# Identifying a line's language is slow, so a split's files share this many lines.
_IDENTIFIED, _LEAST_IDENTIFIED = 4000, 20
_SHOWN_CHARACTERS = 300
_STRETCH_GAP = 30  # lines, within which the end of a stretch is uncertain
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
class Tally:
    """What the shards of one bitext have found in all its lines."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    firsts: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # lines of each fault
    misaligned: list[list[int]] = dataclasses.field(default_factory=list)

    def add(self, first_line: int, other: "Tally") -> None:
        """Adds that of a shard. They may come in any order."""
        self.counts.update(other.counts)
        for kind, lines in other.firsts.items():
            known = self.firsts.get(kind, []) + [first_line + line for line in lines]
            self.firsts[kind] = sorted(known)[:EXAMPLES]
        self.misaligned += [[first_line + a, first_line + b] for a, b in other.misaligned]

    def stretches(self) -> list[list[int]]:
        """The misaligned ones, joined where the end of a shard has cut one."""
        joined: list[list[int]] = []
        for first, last in sorted(self.misaligned):
            if joined and first - joined[-1][1] <= _STRETCH_GAP:
                joined[-1][1] = last
            else:
                joined.append([first, last])
        return joined


def of_training(corpus: Corpus, bitext: Bitext, tally: Tally) -> Findings:
    def find(sampled: Mapping[int, Sampled]) -> Findings:
        others = {i for own in sampled.values() for i, _ in own.other_languages}
        counts = tally.counts.copy()
        counts.update(train=bitext.size, wrong_language=len(others))
        counts.update(identified=max(own.size for own in sampled.values()))
        place = bitext.files[0].place
        stretches: list[dict[str, Any]] = [
            {
                "file": bitext.origin,
                "first": a,
                "last": b,
                "start": place(a - 1),
                "end": place(b - 1),
            }
            for a, b in tally.stretches()
        ]
        wanted: dict[str, Any] = {
            kind: [(i, None, {}) for i in lines] for kind, lines in tally.firsts.items()
        }
        wanted["misaligned"] = [
            (own["first"] - 1, 0, {f"last_{k}": v for k, v in own["end"].items()})
            for own in stretches
        ]
        examples = _examples(bitext, wanted | _lines_found_in_sample(sampled))
        texts = [
            *warnings.of_stretches(bitext.direction, stretches),
            *warnings.of_scripts(bitext),
            *_sample_warnings(bitext, sampled),
        ]
        return Findings(counts=counts, examples=examples, misaligned=stretches, warnings=texts)

    key = sorted(tally.counts.items()), tally.firsts, tally.stretches()
    return _remembered(corpus, bitext, len(corpus.bitexts), key, find)


def of_held_out(corpus: Corpus, split: str, bitext: Bitext, others: int, leaks: Leaks) -> Findings:
    """`others` is the number of bitexts in its split."""
    trained = [corpus.bitexts[number].files[side] for _, _, number, _, side in leaks.firsts]

    def find(sampled: Mapping[int, Sampled]) -> Findings:
        wanted: dict[str, Any] = {
            f"{split}_{kind}": [(i, side, {}) for i, side in lines]
            for kind, lines in _held_out_faults(bitext).items()
        }
        counts = collections.Counter({kind: len(lines) for kind, lines in wanted.items()})
        counts.update({split: bitext.size, f"{split}_leaked": leaks.lines})
        wanted[f"{split}_leaked"] = [
            (i, side, {"in_training": file.place(line)})
            for (i, side, _, line, _), file in zip(leaks.firsts, trained, strict=True)
        ]
        examples = _examples(bitext, wanted | _lines_found_in_sample(sampled))
        texts = _sample_warnings(bitext, sampled)
        return Findings(counts=counts, examples=examples, misaligned=[], warnings=texts)

    return _remembered(corpus, bitext, others, [split, leaks, list(map(_identity, trained))], find)


def _remembered(
    corpus: Corpus,
    bitext: Bitext,
    bitexts: int,
    key: Any,
    find: Callable[[Mapping[int, Sampled]], Findings],
) -> Findings:
    """So that adding a source does not read the others again, unless the sample would halve."""
    most = max(_IDENTIFIED // (2 * bitexts), _LEAST_IDENTIFIED)

    def compute() -> dict[str, Any]:
        sides = [i for i, language in enumerate(bitext.direction) if language]
        sampled = {i: Sampled.of(bitext.files[i], Expected.of(bitext, i), most) for i in sides}
        return find(sampled).model_dump()

    texts = list(map(_identity, bitext.files))
    key = [_VERSION, key, texts, bitext.direction, bitext.origin, most.bit_length()]
    return Findings(**corpus.space.store.remembered(NOTES, key, compute))


def _identity(file: TextFile) -> Any:
    """Changes with the text, and with the places that it came from."""
    return file.name, [piece.address for piece in file.pieces]


def _sample_warnings(bitext: Bitext, sampled: Mapping[int, Sampled]) -> list[str]:
    return [
        text for side, own in sampled.items() for text in warnings.of_sample(bitext, side, *own)
    ]


def _held_out_faults(bitext: Bitext) -> dict[str, list[tuple[int, int]]]:
    """The index and side of each line that has a blank reference, entities or garbled text."""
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
    index_K = np.unique([i for own in firsts.values() for i, _, _ in own]).astype(int)
    pairs = zip(*(file.at(index_K) for file in bitext.files[:2]), strict=True)
    texts = dict(zip(index_K.tolist(), pairs, strict=True))

    def example(kind: str, index: int, side: int | None, details: Example) -> Example:
        source, target = (text[:_SHOWN_CHARACTERS] for text in texts[index])
        side = _faulty_side(kind, bitext, texts[index]) if side is None else side
        shown = {"source": source if bitext.direction.source else "", "target": target}
        return bitext.files[side].place(index) | shown | details

    return {kind: [example(kind, *line) for line in own] for kind, own in firsts.items() if own}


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
    sample = file.sample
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
