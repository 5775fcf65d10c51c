"""Sentences of a dev or test set that occur in training: on either side, in any direction."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gshard_moe.data.batching.faults import find_among, is_xml, repaired
from gshard_moe.data.batching.token_cache import EXAMPLES, CachedRows
from gshard_moe.data.batching.tokenizing import wording_hashes
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.storage.cache import cached_json

_VERSION = 3
_BLOCK = 1 << 19  # lines


class Leaks(NamedTuple):
    """How many lines of one dev or test bitext occur in training, and the first of them."""

    lines: int
    # A line's index and side; then the training bitext, index and side with the same sentence.
    firsts: list[list[int]]


def find_leaks(parts: Sequence[CachedRows], held_out: Sequence[Bitext]) -> list[Leaks]:
    if not held_out:
        return []
    key = [_VERSION, [p.digest for p in parts], [[f.digest for f in b.files] for b in held_out]]
    return [Leaks(*found) for found in cached_json("leaks", key, lambda: _find(parts, held_out))]


def held_out_hashes(held_out: Sequence[Bitext]) -> np.ndarray:
    """The sorted hashes of all held-out sentences, as `leaking_lines` takes them."""
    parts = [_hashes(bitext).ravel() for bitext in held_out]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *parts]))


def leaking_lines(part: CachedRows, wanted_W: np.ndarray) -> Iterator[np.ndarray]:
    """The indices of the training lines that have one of these sentences, in blocks."""
    return (index_K // 2 for index_K, _ in _matches(part, wanted_W))


def _find(parts: Sequence[CachedRows], held_out: Sequence[Bitext]) -> list[Leaks]:
    wanted_W = held_out_hashes(held_out)
    seen_W3 = np.full((len(wanted_W), 3), -1)
    for number, part in enumerate(parts):
        for index_K, place_K in _matches(part, wanted_W):
            place_U, first_U = np.unique(place_K, return_index=True)
            is_new_U = seen_W3[place_U, 0] < 0
            line_V, side_V = np.divmod(index_K[first_U[is_new_U]], 2)
            seen_W3[place_U[is_new_U]] = np.c_[np.full_like(line_V, number), line_V, side_V]
    found = []
    for bitext in held_out:
        seen_NS3 = seen_W3[wanted_W.searchsorted(_hashes(bitext))]
        is_seen_NS = seen_NS3[..., 0] >= 0
        lines = np.flatnonzero(is_seen_NS.any(1)).tolist()
        sides = [(i, int(is_seen_NS[i].argmax())) for i in lines[:EXAMPLES]]
        found.append(Leaks(len(lines), [[*own, *seen_NS3[own].tolist()] for own in sides]))
    return found


def _matches(part: CachedRows, wanted_W: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices into the flattened hashes of `part`, and the places of those in `wanted_W`."""
    hash_N2 = part.wordings()
    for start in range(0, len(hash_N2), _BLOCK):
        index_K, place_K = find_among(hash_N2[start : start + _BLOCK].ravel(), wanted_W)
        yield index_K + 2 * start, place_K


def _hashes(bitext: Bitext) -> np.ndarray:
    """[N,S] hashes for S sides. A line without words gets one that no training line has."""
    in_xml = is_xml(bitext)
    sides = [wording_hashes(repaired(list(file.read()), in_xml)) for file in bitext.files]
    hash_NS = np.stack(sides, axis=1)
    hash_NS[hash_NS == wording_hashes([""])] = 0
    return hash_NS
