"""Packing sentence pairs into rows of fixed length."""

import functools
import random
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gshard_moe.config.data import has_shared_start
from gshard_moe.data.tokenizers.protocol import Ragged
from gshard_moe.data.tokenizers.vocabulary import Vocabulary

Sentences = Sequence[Sequence[int]] | Ragged


def pack(sources: Sentences, targets: Sentences, length: int, joined: bool = False) -> np.ndarray:
    """Packs pairs into [R,2,L]: each row's sources and targets end to end, then zeros."""
    sides = _sides(sources, targets, joined)
    order_N, first_R = _plan(sides[0].length_N, sides[1].length_N, length)
    rows_R2L = np.zeros((len(first_R), 2, length), np.int32)
    for i, side in enumerate(sides):
        ordered = side.take(order_N)
        used_R = np.add.reduceat(ordered.length_N, first_R)
        rows_R2L[:, i][np.arange(length) < used_R[:, None]] = ordered.token_T
    return rows_R2L


def pack_sharing(prompts: Sentences, targets: Sentences, length: int) -> np.ndarray:
    """Like a joined `pack`, but a row holds the start of all its prompts only once.

    That comes first, with end marks on the side of the targets.
    """
    prompts, targets = Ragged.of(prompts), Ragged.of(targets)
    if not len(prompts):
        return pack(prompts, targets, length)
    token_NS = prompts.token_T[prompts.start_N[:, None] + np.arange(prompts.length_N.min() - 2)]
    S = int(np.logical_and.accumulate((token_NS == token_NS[0]).all(0)).sum())
    is_own_T = np.ones(len(prompts.token_T), bool)
    is_own_T[prompts.start_N[:, None] + np.arange(S)] = False
    own = Ragged(prompts.token_T[is_own_T], prompts.length_N - S)
    rows_R2L = np.pad(pack(own, targets, length - S, joined=True), [(0, 0), (0, 0), (S, 0)])
    rows_R2L[:, 0, :S], rows_R2L[:, 1, :S] = in_row(token_NS[0, :S]), in_row(targets.token_T[-1])
    return rows_R2L


def pack_for(
    vocabulary: Vocabulary, sources: Sentences, targets: Sentences, length: int
) -> np.ndarray:
    """The rows for a model with this vocabulary."""
    if has_shared_start(vocabulary.prompt):
        return pack_sharing(sources, targets, length)
    return pack(sources, targets, length, vocabulary.is_joined)


def one_in_each_row(
    sources: Sentences, targets: Sentences, length: int, joined: bool = False
) -> np.ndarray:
    """Like `pack`, but row n holds pair n alone."""
    sides = _sides(sources, targets, joined)
    rows_R2L = np.zeros((len(sides[0]), 2, length), np.int32)
    for i, side in enumerate(sides):
        rows_R2L[:, i][np.arange(length) < side.length_N[:, None]] = side.token_T
    return rows_R2L


def _sides(sources: Sentences, targets: Sentences, joined: bool) -> tuple[Ragged, ...]:
    sides = Ragged.of(sources), Ragged.of(targets)
    if joined:
        return _aligned(*sides)
    return tuple(Ragged(in_row(side.token_T), side.length_N) for side in sides)


def _aligned(prompts: Ragged, targets: Ragged) -> tuple[Ragged, ...]:
    """Both sides of a pair that makes one sequence, with zeros where the other side stands.

    They overlap in one place, where the prompt's last token predicts the target's first.
    """
    length_N = prompts.length_N + targets.length_N - 1
    start_N, aligned = length_N.cumsum() - length_N, []
    for side, offset_N in (prompts, 0), (targets, prompts.length_N - 1):
        token_T = np.zeros(length_N.sum(), np.int32)
        shift_T = np.repeat(start_N + offset_N - side.start_N, side.length_N)
        token_T[shift_T + np.arange(len(shift_T))] = in_row(side.token_T)
        aligned.append(Ragged(token_T, length_N))
    return tuple(aligned)


def in_row(ids: ArrayLike) -> np.ndarray:
    """The ids as a row stores them. Zero is padding, so id 0 (Marian's end mark) becomes -1."""
    return np.where(np.equal(ids, 0), -1, ids)


def _plan(major_N: np.ndarray, minor_N: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs in their new order, and where each row starts.

    Best fit, longest first, on the side with more tokens; the other only has to fit.
    """
    if minor_N.sum() > major_N.sum():
        major_N, minor_N = minor_N, major_N
    if max(major_N.max(initial=0), minor_N.max(initial=0)) > length:
        raise ValueError(f"A sentence is longer than a row of {length} tokens.")
    pairs, minors = _by_size(major_N, minor_N)
    sizes = sorted(pairs)

    def best_size(room: int, minor_room: int) -> int | None:
        # Best is to fill the row, or to leave room for another pair; any that fits will do.
        if (exact := minors.get(room)) and exact[0] <= minor_room:
            return room
        roomy = bisect_right(sizes, room - sizes[0])
        for i in range(roomy - 1, -1, -1):
            if minors[sizes[i]][0] <= minor_room:
                return sizes[i]
        for i in range(bisect_right(sizes, room) - 1, roomy - 1, -1):
            if minors[sizes[i]][0] <= minor_room:
                return sizes[i]
        return None

    order: list[int] = []
    firsts = []
    while sizes:
        firsts.append(len(order))
        room = minor_room = length
        while sizes and (size := best_size(room, minor_room)) is not None:
            waiting = minors[size]
            fair = size * minor_room // room  # keeps both sides filling at one pace
            place = (bisect_right(waiting, fair) or 1) - 1
            order.append(pairs[size].pop(place))
            room -= size
            minor_room -= waiting.pop(place)
            if not waiting:
                sizes.remove(size)
    return np.array(order, int), np.array(firsts, int)


def _by_size(
    major_N: np.ndarray, minor_N: np.ndarray
) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """For each major length: its pairs sorted by their minor lengths, and those lengths."""
    order_N = _shuffled(len(major_N))
    order_N = order_N[np.lexsort((minor_N[order_N], major_N[order_N]))]
    sizes, starts = np.unique(major_N[order_N], return_index=True)
    groups = dict(zip(sizes.tolist(), np.split(order_N, starts)[1:], strict=True))
    pairs = {size: group.tolist() for size, group in groups.items()}
    return pairs, {size: minor_N[group].tolist() for size, group in groups.items()}


@functools.lru_cache(4)
def _shuffled(count: int) -> np.ndarray:
    """A fixed permutation, so that neighbours in the corpus do not share a row."""
    return np.array(random.Random(0).sample(range(count), count), int)
