"""One worker's share of the token cache: a chunk of pairs, tokenised, packed and measured."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
import xxhash

from gshard_moe.config import Direction
from gshard_moe.data.batching.packing import pack
from gshard_moe.data.tokenizers.vocabulary import Vocabulary

_LETTER = regex.compile(r"\p{L}")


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


def process(job: Job, sources: list[str], targets: list[str]) -> Chunk:
    vocabulary, sides = job.vocabulary, (sources, targets)
    length_N2 = np.array([list(map(len, texts)) for texts in sides]).T
    hash_N2 = np.stack([hashes(texts) for texts in sides], axis=1)
    filled_N = length_N2.min(1) > 0
    texts = [list(itertools.compress(side, filled_N)) for side in sides]
    ids = vocabulary.encode(job.direction, texts[0], texts[1], job.row_length, job.tag)
    fits = np.array([list(map(len, side)) for side in ids]).max(0, initial=0) <= job.row_length
    kept_sources, kept_targets = (list(itertools.compress(side, fits)) for side in ids)
    rows_R2L = pack(kept_sources, kept_targets, job.row_length)

    counts = collections.Counter(
        rows=len(rows_R2L),
        pairs=len(kept_sources),
        empty=len(sources) - len(texts[0]),
        too_long=len(fits) - len(kept_sources),
        copies=int((filled_N & (hash_N2[:, 0] == hash_N2[:, 1])).sum())
        if job.direction.source
        else 0,
    )
    wrong_script: set[int] = set()
    for i, (name, pieces) in enumerate(
        [("source", vocabulary.source), ("target", vocabulary.target)]
    ):
        token_T = np.fromiter(itertools.chain.from_iterable(ids[i]), np.int32)
        counts[f"{name}_tokens"] = int((token_T < pieces.size).sum())
        counts[f"{name}_bytes"] = int(np.isin(token_T, pieces.byte_ids()).sum())
        counts[f"{name}_characters"] = int(length_N2[filled_N, i].sum())
        wrong_script.update(in_wrong_script(texts[i], job.scripts[i]))
    counts["wrong_script"] = len(wrong_script)
    return Chunk(rows_R2L, counts, hash_N2, np.minimum(length_N2, 65535).astype(np.uint16))


def hashes(texts: Sequence[str]) -> np.ndarray:
    """64 bits for each text, whatever its letter case."""
    encoded = map(str.encode, map(str.lower, texts))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(texts))


def in_wrong_script(texts: Sequence[str], scripts: Sequence[str]) -> list[int]:
    """The places of the texts that have letters, but none in any of `scripts`."""
    try:
        expected = regex.compile("|".join(rf"\p{{Script={name}}}" for name in scripts)).search
    except regex.error:  # a script that Unicode does not name
        return []
    return [i for i, text in enumerate(texts) if not expected(text) and _LETTER.search(text)]
