"""Sentences of a dev or test set that occur in training: on either side, in any direction.

In names, W counts the distinct held-out sentences, N lines, S sides and K matches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gshard_moe.data.batching.faults import is_xml, repaired
from gshard_moe.data.batching.tokenizing import wording_hashes
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.source_report import EXAMPLES
from gshard_moe.storage.cache import cached_json

_VERSION = 1
_LINES = 1 << 40  # more than any bitext has
_NOWHERE = np.iinfo(np.int64).max


class Leaks(NamedTuple):
    """How many lines of one dev or test bitext occur in training, and the first of them."""

    lines: int
    # A line's index and side; then the training bitext, index and side with the same sentence.
    firsts: list[list[int]]


class Sightings(NamedTuple):
    """The held-out sentences in one shard."""

    firsts: list[list[int]]  # for each: its place in `wanted_W`, and its first line and side
    lines: list[int]  # all that have one

    @classmethod
    def among(cls, wording_N2: np.ndarray, wanted_W: np.ndarray) -> "Sightings":
        if not len(wanted_W):
            return cls([], [])
        place_N2 = np.minimum(wanted_W.searchsorted(wording_N2), len(wanted_W) - 1)
        line_K, side_K = np.nonzero(wanted_W[place_N2] == wording_N2)
        place_U, first_U = np.unique(place_N2[line_K, side_K], return_index=True)
        firsts = np.c_[place_U, line_K[first_U], side_K[first_U]]
        return cls(firsts.tolist(), np.unique(line_K).tolist())


class LeakSearch:
    """Collects the `Sightings` of all shards, in any order. It holds no training text."""

    def __init__(self, held_out: Sequence[Bitext]) -> None:
        hashes = [_hashes(bitext).ravel() for bitext in held_out]
        self.wanted_W = np.unique(np.concatenate([np.zeros(0, np.uint64), *hashes]))
        self._earliest_W = np.full(len(self.wanted_W), _NOWHERE)

    def add(self, bitext: int, first_line: int, firsts: Sequence[Sequence[int]]) -> None:
        place_K, line_K, side_K = np.array(firsts, np.int64).reshape(-1, 3).T
        where_K = 2 * (bitext * _LINES + first_line + line_K) + side_K
        np.minimum.at(self._earliest_W, place_K, where_K)

    def leaks(self, held_out: Bitext) -> Leaks:
        where_NS = self._earliest_W[self.wanted_W.searchsorted(_hashes(held_out))]
        is_seen_NS = where_NS != _NOWHERE
        lines, firsts = np.flatnonzero(is_seen_NS.any(1)).tolist(), []
        for i in lines[:EXAMPLES]:
            side = int(is_seen_NS[i].argmax())
            line, own_side = divmod(int(where_NS[i, side]), 2)
            firsts.append([i, side, *divmod(line, _LINES), own_side])
        return Leaks(len(lines), firsts)


def _hashes(bitext: Bitext) -> np.ndarray:
    """[N,S]. A line without words gets a hash that no training line has."""

    def compute() -> list[list[int]]:
        in_xml = is_xml(bitext)
        sides = [wording_hashes(repaired(list(file.read()), in_xml)) for file in bitext.files]
        hash_NS = np.stack(sides, axis=1)
        hash_NS[hash_NS == wording_hashes([""])] = 0
        return hash_NS.tolist()

    return np.array(cached_json("wordings", [_VERSION, bitext.digests], compute), np.uint64)
