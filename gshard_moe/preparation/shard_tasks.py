"""Cutting a corpus into shards, and the task that tokenises, packs and audits one.

A shard's name depends only on its text and its tokens, and its note is written last. So finished
work is found again after a kill, or after more text is added.
"""

import collections
import contextlib
import functools
import json
import logging
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gshard_moe.audit.duplicates import Hashed, write_hashes
from gshard_moe.audit.findings import Tally
from gshard_moe.audit.leaks import Sightings
from gshard_moe.data.batching.faults import Fault, is_xml, right_scripts
from gshard_moe.data.batching.tokenizing import Chunk, Job, chunk_wordings, tokenize_chunk
from gshard_moe.data.corpus.alignment import misaligned_stretches
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.corpus.source_report import EXAMPLES
from gshard_moe.data.files.staging import NOTES, restage
from gshard_moe.data.files.text_file import Excerpt, read_excerpts
from gshard_moe.data.prepared.manifest import tokenization
from gshard_moe.data.prepared.shards import RowFormat, shard_name
from gshard_moe.data.tokenizers import imported
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.data.workers import concurrently
from gshard_moe.storage.objects import SCRATCH, Store, short_digest

log = logging.getLogger(__name__)

CHUNK_PAIRS = 25_000  # that are packed together. Stored runs resume with the rows that this gives.
SHARD_CHUNKS = 4

_VERSION = 1
# Fewer pairs are tokenised, or verified, before workers would have started.
_MANY_TO_TOKENIZE, _MANY_TO_VERIFY = 200_000, 20_000_000


class Shard(NamedTuple):
    bitext: int  # its place in the corpus
    first_line: int  # in that
    lines: int
    key: str  # of the file that it is from
    number: int  # among the shards of that file
    job: Job
    salt: int  # a repeat in a source with another weight, tag or steps is there on purpose
    sides: list[list[Excerpt]]

    @property
    def name(self) -> str:
        return shard_name(self.key, self.number)

    @property
    def note_name(self) -> str:
        return f"{NOTES}/{short_digest([self.name, self.job])}"

    @property
    def hashed(self) -> Hashed:
        return Hashed(f"{self.note_name}.hashes", self.lines, self.salt)


class Note(NamedTuple):
    """What was found in a shard."""

    digest: str  # of its file
    tally: Tally
    sightings: dict[str, Sightings]  # by the digest of the held-out sentences

    @classmethod
    def parse(cls, content: bytes) -> "Note":
        digest, (counts, *rest), sightings = json.loads(content)
        tally = Tally(collections.Counter(counts), *rest)
        return cls(digest, tally, {key: Sightings(*own) for key, own in sightings.items()})

    def write(self, store: Store, shard: Shard) -> None:
        tally = self.tally.counts, self.tally.firsts, self.tally.misaligned
        store.put_json(shard.note_name, [self.digest, tally, self.sightings])


class _Task(NamedTuple):
    """What all shards share. The large part of it is sent through the store, once."""

    store: Store
    row_format: RowFormat
    held_out: str
    inputs: str  # the file with the vocabulary and the held-out sentences


def held_out_digest(wanted_W: np.ndarray) -> str:
    return _digest(wanted_W.tobytes())


def cut_into_shards(corpus: Corpus, vocabulary: Vocabulary, row_format: RowFormat) -> list[Shard]:
    """No shard spans two files, so one more file changes none."""
    job_of = functools.partial(_job, corpus)
    jobs = concurrently(job_of, corpus.bitexts, corpus.space.is_remote)
    shards, size = [], CHUNK_PAIRS * SHARD_CHUNKS
    for i, (bitext, job) in enumerate(zip(corpus, jobs, strict=True)):
        tokens, before = tokenization(vocabulary, bitext.direction, bitext.tag), 0
        salt = xxhash.xxh3_64_intdigest(json.dumps(corpus.config.train[bitext.source].use).encode())
        for sides in zip(*(side.each_file() for side in bitext.files[:2]), strict=True):
            texts, lines = [side.digest for side in sides], sides[0].lines
            key = short_digest([_VERSION, texts, tokens, row_format, CHUNK_PAIRS, SHARD_CHUNKS])
            for number, start in enumerate(range(0, lines, size)):
                stop = min(start + size, lines)
                excerpts = [side.between(start, stop) for side in sides]
                place = i, before + start, stop - start
                shards.append(Shard(*place, key, number, job, salt, excerpts))
            before += lines
    return shards


def make_shards(
    corpus: Corpus,
    shards: Sequence[Shard],
    vocabulary: Vocabulary,
    row_format: RowFormat,
    wanted_W: np.ndarray,
) -> Iterator[tuple[Shard, Tally, Sightings]]:
    """Makes those that are missing or damaged, and yields all in no fixed order."""
    space, total = corpus.space, sum(shard.lines for shard in shards)
    held_out, left = held_out_digest(wanted_W), []
    unread = (shard._replace(sides=[]) for shard in shards)
    notes = space.map(functools.partial(_verified, space.store), unread, total > _MANY_TO_VERIFY)
    for shard, note in zip(shards, notes, strict=True):
        if note and held_out in note.sightings:
            yield shard, note.tally, note.sightings[held_out]
        else:
            left.append(shard)
    if not left:
        return

    restage(space, [excerpt.piece for shard in left for side in shard.sides for excerpt in side])
    done, total = 0, sum(shard.lines for shard in left)
    with scratch_folder(space.store) as folder:
        task = _Task(space.store, row_format, held_out, f"{folder}/inputs")
        space.store.put_json(task.inputs, [imported.as_json(vocabulary), wanted_W.tolist()])
        made = space.map(functools.partial(_make, task), left, total > _MANY_TO_TOKENIZE)
        for shard, note in zip(left, made, strict=True):
            done += shard.lines
            log.info("Tokenising pairs", extra={"progress": (done, total)})
            yield shard, note.tally, note.sightings[held_out]


@contextlib.contextmanager
def scratch_folder(store: Store) -> Iterator[str]:
    folder = f"{SCRATCH}/{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        store.remove(folder)


def _job(corpus: Corpus, bitext: Bitext) -> Job:
    def survey() -> Any:
        return right_scripts(bitext), is_xml(bitext)

    key = ["survey", _VERSION, bitext.direction, bitext.digests]
    scripts, in_xml = corpus.space.store.remembered(NOTES, key, survey)
    return Job(bitext.direction, bitext.tag, corpus.config.row_length, scripts, in_xml)


def _verified(store: Store, shard: Shard) -> Note | None:
    """Its note, if all its files are sound."""
    if not (content := store.get_packed(shard.note_name)):
        return None
    note = Note.parse(content)
    is_sound = _digest(store.get(shard.name) or b"") == note.digest
    return note if is_sound and store.get_packed(shard.hashed.name) else None


def _make(task: _Task, shard: Shard) -> Note:
    store, (vocabulary, wanted_W) = task.store, _inputs(task.store, task.inputs)
    sides = list(map(read_excerpts, shard.sides))
    starts = range(0, shard.lines, CHUNK_PAIRS)
    texts = [[side[start : start + CHUNK_PAIRS] for side in sides] for start in starts]
    if note := _verified(store, shard):  # only the dev or test set is new
        wordings = [chunk_wordings(shard.job, vocabulary, own) for own in texts]
    else:
        chunks = [tokenize_chunk(shard.job, vocabulary, own) for own in texts]
        note, wordings = _write(task, shard, chunks), [chunk.wording_N2 for chunk in chunks]
    note.sightings[task.held_out] = Sightings.among(np.concatenate(wordings), wanted_W)
    note.write(store, shard)
    return note


def _write(task: _Task, shard: Shard, chunks: Sequence[Chunk]) -> Note:
    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(chunk, field) for chunk in chunks])

    content, flag_N = task.row_format.encode(joined("rows_R2L"), shard.name), joined("flag_N")
    task.store.put(shard.name, content)
    write_hashes(task.store, shard.hashed.name, joined("hash_N"), flag_N)
    tally = Tally(
        misaligned=[[int(a), int(b)] for a, b in misaligned_stretches(joined("length_N2"))]
    )
    for chunk in chunks:
        tally.counts.update(chunk.counts)
    for name, fault in Fault.__members__.items():
        line_K = np.flatnonzero(flag_N & fault.value)
        tally.counts[name], tally.firsts[name] = len(line_K), line_K[:EXAMPLES].tolist()
    return Note(_digest(content), tally, {})


@functools.lru_cache(1)  # so that a worker also keeps its memo of words from shard to shard
def _inputs(store: Store, name: str) -> tuple[Vocabulary, np.ndarray]:
    files, wanted = json.loads(store.get_needed(name))
    return imported.from_json(files), np.array(wanted, np.uint64)


def _digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
