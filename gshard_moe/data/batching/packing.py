"""Packing sentence pairs into rows of fixed length."""

import bisect
import collections
import itertools
import random
from collections.abc import Sequence

import numpy as np

Ids = Sequence[int]


def pack(sources: Sequence[Ids], targets: Sequence[Ids], length: int) -> np.ndarray:
    """[R,2,L]: each row's sources and targets, one after the other, then zeros."""
    plan = _plan([len(ids) for ids in sources], [len(ids) for ids in targets], length)
    rows_R2L = np.zeros((len(plan), 2, length), np.int32)
    order = list(itertools.chain.from_iterable(plan))
    for side, sentences in enumerate((sources, targets)):
        used_R = np.array([sum(len(sentences[i]) for i in row) for row in plan], int)
        tokens = itertools.chain.from_iterable(sentences[i] for i in order)
        rows_R2L[:, side][np.arange(length) < used_R[:, None]] = np.fromiter(tokens, np.int32)
    return rows_R2L


def _plan(major: list[int], minor: list[int], length: int) -> list[list[int]]:
    """Best fit, longest first, on the side with more tokens; the other only has to fit."""
    if sum(minor) > sum(major):
        major, minor = minor, major
    # Shuffled, so that neighbours in the corpus do not become neighbours in a row.
    order = random.Random(0).sample(range(len(major)), len(major))
    waiting: dict[int, list[int]] = collections.defaultdict(list)  # by major, sorted by minor
    for i in sorted(order, key=minor.__getitem__):
        waiting[major[i]].append(i)
    sizes = sorted(waiting)

    def take(room: int, minor_room: int) -> int | None:
        fitting = bisect.bisect_right(sizes, room)
        # Best is to fill the row, or to leave room for another pair; any that fits will do.
        exact = [room] if fitting and sizes[fitting - 1] == room else []
        roomy = bisect.bisect_right(sizes, room - sizes[0])
        for size in itertools.chain(exact, reversed(sizes[:roomy]), reversed(sizes[roomy:fitting])):
            pairs = waiting[size]
            if minor[pairs[0]] <= minor_room:
                fair = size * minor_room // room  # keeps both sides filling at one pace
                i = pairs.pop(max(0, bisect.bisect_right(pairs, fair, key=minor.__getitem__) - 1))
                if not pairs:
                    sizes.remove(size)
                return i
        return None

    rows = []
    while sizes:
        row, room, minor_room = [], length, length
        while sizes and (pair := take(room, minor_room)) is not None:
            row.append(pair)
            room, minor_room = room - major[pair], minor_room - minor[pair]
        if not row:
            raise ValueError(f"A sentence is longer than a row of {length} tokens.")
        rows.append(row)
    return rows
