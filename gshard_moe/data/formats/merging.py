"""One direction's files, from pairs that have several regional variants or several references."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gshard_moe.data.formats.pair_files import BETWEEN_REFERENCES


class PairFiles(NamedTuple):
    source: Path
    target: Path
    places: Path
    exact_sides: int  # those whose tag is the language itself, and no variant of it


class _Pair(NamedTuple):
    place: tuple[int, ...]  # the record's number comes first
    source: str
    target: str
    exact_sides: int


def merge(variants: Sequence[PairFiles], references: int, folder: Path) -> None:
    """Writes the sources to `0`, the references to `1`, `2`, ..., and their table to `places`."""
    with contextlib.ExitStack() as stack:
        names = [*map(str, range(1 + references)), "places"]
        *files, places = (stack.enter_context((folder / name).open("wb")) for name in names)
        pairs = heapq.merge(*map(_pairs, variants), key=lambda pair: pair.place)
        for place, of_record in itertools.groupby(pairs, lambda pair: pair.place):
            for source, target in _chosen(list(of_record)):
                targets = target.split(BETWEEN_REFERENCES)
                targets += targets[:1] * (references - len(targets))  # which changes no score
                texts = [source.split(BETWEEN_REFERENCES)[0], *targets]
                for file, text in zip(files, texts, strict=True):
                    file.write(f"{text}\n".encode())
                places.write(np.array(place, np.uint32).tobytes())


def _chosen(pairs: list[_Pair]) -> list[tuple[str, str]]:
    """Of one record's pairs: the whole ones, and of those the ones with exact tags."""
    pairs = [pair for pair in pairs if pair.source and pair.target] or pairs[:1]
    best = max(pair.exact_sides for pair in pairs)
    return list(dict.fromkeys((p.source, p.target) for p in pairs if p.exact_sides == best))


def _pairs(files: PairFiles) -> Iterator[_Pair]:
    place_N3 = np.memmap(files.places, np.uint32, "r").reshape(-1, 3)
    with files.source.open("rb") as sources, files.target.open("rb") as targets:
        for place_3, source, target in zip(np.asarray(place_N3), sources, targets, strict=True):
            texts = source[:-1].decode(), target[:-1].decode()
            yield _Pair(tuple(place_3.tolist()), *texts, files.exact_sides)
