"""The token cache: each bitext, tokenised and packed once into a file of equal rows."""

import collections
import contextlib
import functools
import itertools
import json
import logging
import math
import multiprocessing.resource_tracker
import os
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from gshard_moe.data.batching.faults import Fault, flag_duplicates, is_xml, right_scripts
from gshard_moe.data.batching.tokenizing import Chunk, Job, tokenize_chunk
from gshard_moe.data.corpus.alignment import misaligned_stretches
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import RunError, UserError
from gshard_moe.storage.cache import cached, discard, entry_path, is_cached

log = logging.getLogger(__name__)

CHUNK_PAIRS = 25_000
EXAMPLES = 3  # lines shown for each kind of fault

_VERSION = 5
_ROWS, _FLAGS = "rows.int32", "flags.uint8"
_HASHES, _WORDINGS = "hashes.uint64", "wordings.uint64"
_PARALLEL_CHUNKS = 8  # fewer are done before workers would have started
_MOST_WORKERS = 16  # one reader cannot feed more


class CachedRows:
    """A bitext's packed rows, each [2,L], and the faults that were found while packing."""

    def __init__(self, entry: Path, length: int) -> None:
        findings = json.loads((entry / "findings.json").read_text())
        self.counts: collections.Counter[str] = collections.Counter(findings["counts"])
        self.firsts: dict[str, list[int]] = findings["firsts"]  # the first lines with each fault
        self.misaligned: list[list[int]] = findings["misaligned"]
        self.digest = entry.name
        self.length = length
        self._entry = entry
        self._path = str(entry / _ROWS)

    def __len__(self) -> int:
        return self.counts["rows"]

    def __getitem__(self, index: int) -> np.ndarray:
        # Opened for each row: a thousand directions would need too many open files.
        size, content = 2 * self.length * 4, b""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb", buffering=0) as file:
            content = os.pread(file.fileno(), size, index * size)
        if len(content) < size or not any(content[size // 2 :]):  # every row has a target
            discard(self._entry)
            raise RunError(
                f"The cache entry {self._entry} is damaged: row {index} has no tokens. The "
                "checkpoints are unharmed. Run the same command, which makes the entry again."
            )
        return np.frombuffer(content, np.int32).reshape(2, self.length)

    def wordings(self) -> np.ndarray:
        """[N,2]: the `wording_hashes` of each line's source and target."""
        return _hashes(self._entry / _WORDINGS)

    def flags(self) -> np.ndarray:
        """[N]: each line's `Fault`s."""
        return np.fromfile(self._entry / _FLAGS, np.uint8)


def cached_rows(corpus: Corpus, vocabulary: Vocabulary, length: int) -> list[CachedRows]:
    """The rows of each bitext. Those that the cache lacks are made now, in parallel."""

    def key(b: Bitext) -> list[Any]:
        texts = [file.digest for file in b.files[:2]]
        tokens = vocabulary.digest, vocabulary.normalizes
        return [_VERSION, texts, tokens, b.direction, b.tag, length]

    if missing := [b for b in corpus if not is_cached("rows", key(b))]:
        chunks = _chunks(missing, vocabulary, length)
        for bitext in missing:
            own = itertools.islice(chunks, math.ceil(bitext.size / CHUNK_PAIRS))
            cached("rows", key(bitext), functools.partial(_write, own))
            collections.deque(own, 0)  # skips the chunks if another process wrote them first
        collections.deque(chunks, 0)  # lets the workers finish
    parts = [CachedRows(entry_path("rows", key(bitext)), length) for bitext in corpus]
    _require_usable(corpus, parts)
    return parts


def _require_usable(corpus: Corpus, parts: Sequence[CachedRows]) -> None:
    usable = {bitext.direction for bitext, part in zip(corpus, parts, strict=True) if len(part)}
    for bitext, part in zip(corpus, parts, strict=True):
        if bitext.direction not in usable:
            empty, too_long = part.counts["empty"], part.counts["too_long"]
            remedy = "Raise data.row_length" if too_long else "Check the files and their columns"
            raise UserError(
                f"{bitext.direction} has no usable pair. In {bitext.origin}, {empty:,} have an "
                f"empty side and {too_long:,} are longer than {part.length} tokens. {remedy}."
            )


def _chunks(corpus: Sequence[Bitext], vocabulary: Vocabulary, length: int) -> Iterator[Chunk]:
    def tasks() -> Iterator[Any]:
        for bitext in corpus:
            scripts = right_scripts(bitext)
            job = Job(vocabulary, bitext.direction, bitext.tag, length, scripts, is_xml(bitext))
            sides = [file.read() for file in bitext.files[:2]]
            for _ in range(0, bitext.size, CHUNK_PAIRS):
                texts = ("\n".join(itertools.islice(side, CHUNK_PAIRS)) for side in sides)
                yield joblib.delayed(tokenize_chunk)(job, *texts)

    total, done = sum(bitext.size for bitext in corpus), 0
    is_large = total > _PARALLEL_CHUNKS * CHUNK_PAIRS
    workers = min(joblib.cpu_count(), _MOST_WORKERS) if is_large else 1
    warnings.filterwarnings("ignore", r"\d+ tasks ", module="joblib")  # cancelled by Ctrl-C
    if workers > 1:
        multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock SIGINT
    with _holding_interrupts():
        results = joblib.Parallel(workers, return_as="generator", batch_size=1)(tasks())
    for chunk in results:
        done += len(chunk.hash_N2)
        log.info("Tokenising pairs", extra={"progress": (done, total)})
        yield chunk


@contextlib.contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Delays Ctrl-C until the workers have started, and makes them ignore it.

    They inherit the signal mask. A worker that is interrupted would print a traceback.
    """
    received, handler = [], signal.getsignal(signal.SIGINT)
    can_hold = threading.current_thread() is threading.main_thread() and callable(handler)
    if can_hold:  # the mask alone would let another thread take the signal
        signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        if can_hold:
            signal.signal(signal.SIGINT, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if received:
            signal.raise_signal(signal.SIGINT)


def _write(chunks: Iterable[Chunk], folder: Path) -> None:
    counts: collections.Counter[str] = collections.Counter()
    lengths, flags = [], []
    with (
        (folder / _ROWS).open("wb") as rows,
        (folder / _HASHES).open("wb") as hashes,
        (folder / _WORDINGS).open("wb") as wordings,
    ):
        for chunk in chunks:
            rows.write(chunk.rows_R2L.data)
            hashes.write(chunk.hash_N2.data)
            wordings.write(chunk.wording_N2.data)
            counts.update(chunk.counts)
            lengths.append(chunk.length_N2)
            flags.append(chunk.flag_N)
    flag_N = np.concatenate(flags)
    flag_duplicates(_hashes(folder / _HASHES), flag_N)
    (folder / _HASHES).unlink()
    flag_N.tofile(folder / _FLAGS)
    firsts = {}
    for name, fault in Fault.__members__.items():
        index_K = np.flatnonzero(flag_N & fault.value)
        counts[name], firsts[name] = len(index_K), index_K[:EXAMPLES].tolist()
    stretches = misaligned_stretches(np.concatenate(lengths))
    findings = {"counts": counts, "firsts": firsts, "misaligned": stretches}
    (folder / "findings.json").write_text(json.dumps(findings))


def _hashes(path: Path) -> np.ndarray:
    return np.memmap(path, np.uint64, "r").reshape(-1, 2)
