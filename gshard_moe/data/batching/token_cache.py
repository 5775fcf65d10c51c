"""The token cache: each bitext, tokenised and packed once into a file of equal rows."""

import collections
import functools
import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from gshard_moe.cache import cached, entry_path
from gshard_moe.data.batching.tokenizing import Chunk, Job, process
from gshard_moe.data.corpus.alignment import misaligned_stretches
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.languages import scripts
from gshard_moe.data.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

CHUNK_PAIRS = 25_000

_VERSION = 3
_PARALLEL_CHUNKS = 8  # fewer are done before workers would have started
_MOST_WORKERS = 16  # one reader cannot feed more


class CachedRows:
    """A sequence of [2,L] arrays, with what was found while making them."""

    def __init__(self, entry: Path, length: int) -> None:
        findings = json.loads((entry / "findings.json").read_text())
        self.counts: collections.Counter[str] = collections.Counter(findings["counts"])
        self.misaligned: list[list[int]] = findings["misaligned"]
        self.digest = entry.name
        self.length = length
        self._entry = entry
        self._path = str(entry / "rows.int32")

    def __len__(self) -> int:
        return self.counts["rows"]

    def __getitem__(self, index: int) -> np.ndarray:
        # Opened for each row: a thousand directions would need too many open files.
        size = 2 * self.length * 4
        with open(self._path, "rb", buffering=0) as file:
            file.seek(index * size)
            return np.frombuffer(file.read(size), np.int32).reshape(2, self.length)

    def hashes(self) -> np.ndarray:
        """[N,2]: of each line's source and target."""
        return np.memmap(self._entry / "hashes.uint64", np.uint64, "r").reshape(-1, 2)


def cached_rows(corpus: Corpus, vocabulary: Vocabulary, length: int) -> list[CachedRows]:
    """The rows of each bitext. Those that the cache lacks are made now, in parallel."""

    def key(b: Bitext) -> list[Any]:
        texts = [file.digest for file in b.files[:2]]
        return [_VERSION, texts, vocabulary.digest, b.direction, b.tag, length]

    if missing := [b for b in corpus if not entry_path("rows", key(b)).is_dir()]:
        chunks = _chunks(missing, vocabulary, length)
        for bitext in missing:
            own = itertools.islice(chunks, math.ceil(bitext.size / CHUNK_PAIRS))
            cached("rows", key(bitext), functools.partial(_write, own))
            collections.deque(own, 0)  # left over if another process was quicker
        collections.deque(chunks, 0)
    return [CachedRows(entry_path("rows", key(bitext)), length) for bitext in corpus]


def _chunks(corpus: Sequence[Bitext], vocabulary: Vocabulary, length: int) -> Iterator[Chunk]:
    def tasks() -> Iterator[Any]:
        for bitext in corpus:
            direction = bitext.direction
            job = Job(vocabulary, direction, bitext.tag, length, tuple(map(scripts, direction)))
            sides = [file.read() for file in bitext.files[:2]]
            for _ in range(0, bitext.size, CHUNK_PAIRS):
                texts = (list(itertools.islice(side, CHUNK_PAIRS)) for side in sides)
                yield joblib.delayed(process)(job, *texts)

    total, done = sum(bitext.size for bitext in corpus), 0
    workers = (
        min(joblib.cpu_count(), _MOST_WORKERS) if total > _PARALLEL_CHUNKS * CHUNK_PAIRS else 1
    )
    for chunk in joblib.Parallel(workers, return_as="generator", batch_size=1)(tasks()):
        done += len(chunk.hash_N2)
        log.info("Tokenising pairs", extra={"progress": (done, total)})
        yield chunk


def _write(chunks: Iterable[Chunk], folder: Path) -> None:
    counts: collections.Counter[str] = collections.Counter()
    lengths, pair_hashes = [], []
    with (
        (folder / "rows.int32").open("wb") as rows,
        (folder / "hashes.uint64").open("wb") as hashes,
    ):
        for chunk in chunks:
            rows.write(chunk.rows_R2L.tobytes())
            hashes.write(chunk.hash_N2.tobytes())
            counts.update(chunk.counts)
            lengths.append(chunk.length_N2)
            source_N, target_N = chunk.hash_N2[chunk.length_N2.min(1) > 0].T
            pair_hashes.append(source_N * np.uint64(0x9E3779B97F4A7C15) + target_N)
    pair_N = np.concatenate(pair_hashes)
    pair_hashes.clear()
    pair_N.sort()
    counts["duplicates"] = int((pair_N[1:] == pair_N[:-1]).sum())
    findings = {"counts": counts, "misaligned": misaligned_stretches(np.concatenate(lengths))}
    (folder / "findings.json").write_text(json.dumps(findings))
