"""One worker's share of the token cache: a chunk of pairs, tokenised, packed and measured."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from gshard_moe.config import Direction
from gshard_moe.data.batching.faults import Fault, in_wrong_script, only_markup
from gshard_moe.data.batching.packing import pack
from gshard_moe.data.tokenizers.vocabulary import Vocabulary


class Job(NamedTuple):
    vocabulary: Vocabulary
    direction: Direction
    tag: str | None
    row_length: int
    scripts: tuple[tuple[str, ...], ...]  # of each side


class Chunk(NamedTuple):
    rows_R2L: np.ndarray
    counts: collections.Counter[str]
    hash_N2: np.ndarray
    length_N2: np.ndarray  # in characters
    flag_N: np.ndarray  # of `Fault`s


def process(job: Job, source_text: str, target_text: str) -> Chunk:
    """The texts have their lines joined, which is quicker to send to a worker."""
    vocabulary, sides = job.vocabulary, (source_text.split("\n"), target_text.split("\n"))
    length_N2 = np.stack([np.fromiter(map(len, texts), int) for texts in sides], axis=1)
    hash_N2 = np.stack([hashes(texts) for texts in sides], axis=1)
    is_filled_N = length_N2.min(1) > 0
    line_F = np.flatnonzero(is_filled_N)  # F counts the pairs without an empty side
    texts = [list(itertools.compress(side, is_filled_N.tolist())) for side in sides]
    ids = vocabulary.encode(job.direction, texts[0], texts[1], job.row_length, job.tag)
    is_long_F = np.maximum(ids[0].length_N, ids[1].length_N) > job.row_length
    kept_sources, kept_targets = (side.take(np.flatnonzero(~is_long_F)) for side in ids)
    rows_R2L = pack(kept_sources, kept_targets, job.row_length)

    flag_N = np.where(is_filled_N, 0, Fault.empty.value).astype(np.uint8)
    if job.direction.source:  # a language model's long lines fill several rows
        flag_N[line_F[is_long_F]] |= Fault.too_long.value
        flag_N[is_filled_N & (hash_N2[:, 0] == hash_N2[:, 1])] |= Fault.copies.value
    counts = collections.Counter(rows=len(rows_R2L), pairs=len(kept_sources))
    for i, (name, pieces) in enumerate(
        [("source", vocabulary.source), ("target", vocabulary.target)]
    ):
        count_V = np.bincount(ids[i].token_T, minlength=pieces.size)
        count_V[list({*pieces.textless()} - {*pieces.byte_ids()})] = 0  # marks are no text
        counts[f"{name}_tokens"] = int(count_V[: pieces.size].sum())
        counts[f"{name}_bytes"] = int(count_V[pieces.byte_ids()].sum())
        counts[f"{name}_characters"] = int(length_N2[line_F, i].sum())
        flag_N[line_F[in_wrong_script(texts[i], job.scripts[i])]] |= Fault.wrong_script.value
        flag_N[line_F[only_markup(texts[i])]] |= Fault.markup.value
    return Chunk(rows_R2L, counts, hash_N2, np.minimum(length_N2, 65535).astype(np.uint16), flag_N)


def hashes(texts: Sequence[str]) -> np.ndarray:
    """64 bits for each text, whatever its letter case."""
    encoded = map(str.encode, map(str.lower, texts))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(texts))
