"""What looks wrong with each bitext, with the first examples and where they stand."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gshard_moe.cache import cached_json
from gshard_moe.data.audit.leaks import Leaks, find_leaks
from gshard_moe.data.audit.samples import Sampled
from gshard_moe.data.batching.faults import in_wrong_script, only_markup
from gshard_moe.data.batching.token_cache import EXAMPLES, CachedRows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.languages import scripts

Example = dict[str, Any]

# Identifying a line's language is slow, so a split's files share this many lines.
_IDENTIFIED, _LEAST_IDENTIFIED = 4000, 20
_SHOWN_CHARACTERS = 300


@dataclasses.dataclass
class Findings:
    split: str
    bitext: Bitext
    counts: collections.Counter[str]
    sampled: dict[int, Sampled]  # by side
    misaligned: list[list[int]] = dataclasses.field(default_factory=list)
    examples: dict[str, list[Example]] = dataclasses.field(default_factory=dict)


def find_all(
    corpus: Corpus, parts: Sequence[CachedRows], held_out: Mapping[str, Sequence[Bitext]]
) -> list[Findings]:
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
    sides = enumerate(bitext.direction)
    return {i: Sampled.of(bitext.files[i], language, most) for i, language in sides if language}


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
    examples = _examples(bitext, wanted | {"misaligned": misaligned} | _in_sample(sampled))
    return Findings("train", bitext, counts, sampled, part.misaligned, examples)


def _of_held_out(
    split: str, bitext: Bitext, leaks: Leaks, sampled: dict[int, Sampled], corpus: Corpus
) -> Findings:
    counts = collections.Counter({split: bitext.size, f"{split}_leaked": leaks.lines})
    leaked = [
        (i, side, {"in_training": corpus.bitexts[number].files[own_side].place(line)})
        for i, side, number, line, own_side in leaks.firsts
    ]
    examples = _examples(bitext, {f"{split}_leaked": leaked} | _in_sample(sampled))
    return Findings(split, bitext, counts, sampled, examples=examples)


def _in_sample(sampled: Mapping[int, Sampled]) -> dict[str, Any]:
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
    """`wanted` has for each kind its lines: an index, the side if it is known, and details."""
    firsts = {kind: sorted(own, key=lambda x: x[0])[:EXAMPLES] for kind, own in wanted.items()}
    texts = _texts(bitext, sorted({i for own in firsts.values() for i, _, _ in own}))

    def example(kind: str, index: int, side: int | None, details: Example) -> Example:
        source, target = texts[index]
        side = _culprit(kind, bitext, texts[index]) if side is None else side
        shown = {"source": source if bitext.direction.source else "", "target": target}
        return bitext.files[side].place(index) | shown | details

    return {kind: [example(kind, *line) for line in own] for kind, own in firsts.items() if own}


def _texts(bitext: Bitext, indices: list[int]) -> dict[int, list[str]]:
    def read() -> list[list[str]]:
        sides = (file.at(np.array(indices)) for file in bitext.files[:2])
        return [[text[:_SHOWN_CHARACTERS] for text in pair] for pair in zip(*sides, strict=True)]

    key = [[file.digest for file in bitext.files[:2]], indices]
    return dict(zip(indices, cached_json("examples", key, read), strict=True)) if indices else {}


def _culprit(kind: str, bitext: Bitext, texts: Sequence[str]) -> int:
    """The side to show a fault of the pair on."""
    source, target = texts
    is_in_source = {
        "empty": not source,
        "too_long": len(source) >= len(target),
        "wrong_script": in_wrong_script([source], scripts(bitext.direction.source)),
        "markup": only_markup([source]),
    }
    return 0 if is_in_source.get(kind, True) else 1
