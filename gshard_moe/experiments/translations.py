"""A corpus whose targets are the teacher's translations (Kim and Rush 2016)."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator

from etils import epath

from gshard_moe.cluster.processes import is_leader, leader_first, on_leader, require_same
from gshard_moe.config import DataConfig, Source
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.decoding import Translator
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import cached_json, is_cached, json_digest
from gshard_moe.storage.paths import as_path

log = logging.getLogger(__name__)

_CHUNK = 10_000  # lines, which is the most work that a kill loses
_KIND, _COMPLETE = "translations", "complete"


def translated_corpus(
    data: DataConfig,
    folder: epath.Path,
    teacher_digest: str,
    load: Callable[[], Translator],
    earlier: DataConfig | None,
) -> DataConfig:
    """Writes the corpus under `folder`. The teacher is loaded only if the cache lacks a part.

    `earlier` has the translations that this student began with, which it keeps.
    """
    if data.prepared:
        log.info("A prepared folder has no text to translate, so data.train is read.")
    corpus = list(leader_first(lambda: training_corpus(data)))
    require_same("text", list(map(_identity, corpus)))
    made = leader_first(lambda: _made(earlier))
    teacher, sources, done = functools.cache(load), [], 0
    total = sum(bitext.size for bitext in corpus)
    for bitext in corpus:
        digest = json_digest([teacher_digest, *_identity(bitext)])
        own = folder / made.get(_identity(bitext), digest[:16])
        if not on_leader((own / _COMPLETE).exists):
            for count in _write(bitext, digest, own, teacher):
                progress = {"progress": (done + count, total)}
                log.info("Translating the training text", extra=progress)
        done += bitext.size
        files = {bitext.direction.source: own / "source", bitext.direction.target: own / "target"}
        sources.append(
            Source(
                files={language: str(path) for language, path in files.items()},
                directions=(str(bitext.direction),),
                **data.train[bitext.source].use,
            )
        )
    return data.updated(train=sources, prepared=None)


def _identity(bitext: Bitext) -> tuple[object, ...]:
    return bitext.direction, bitext.tag, bitext.files[0].digest


def _made(data: DataConfig | None) -> dict[tuple[object, ...], str]:
    """The name of each bitext's folder. Translations that were deleted are made again."""
    try:
        bitexts = training_corpus(data) if data else ()
    except UserError:
        return {}
    return {_identity(own): as_path(own.files[0].name).parent.name for own in bitexts}


def _write(
    bitext: Bitext, digest: str, folder: epath.Path, teacher: Callable[[], Translator]
) -> Iterator[int]:
    """Yields the number of lines that are done."""
    on_leader(lambda: folder.mkdir(parents=True, exist_ok=True))
    with contextlib.ExitStack() as stack:
        names = ("source", "target") if is_leader() else ()
        files = [stack.enter_context((folder / name).open("wb")) for name in names]
        lines = bitext.files[0].read()
        for first in range(0, bitext.size, _CHUNK):
            sources = list(itertools.islice(lines, _CHUNK))
            targets = _translated(sources, first, bitext, digest, teacher)
            for file, texts in zip(files, (sources, targets), strict=False):
                file.write("".join(f"{text}\n" for text in texts).encode())
            yield first + len(sources)
    on_leader((folder / _COMPLETE).touch)


def _translated(
    sources: list[str], first: int, bitext: Bitext, digest: str, teacher: Callable[[], Translator]
) -> list[str]:
    """Every process decodes, and only the leader gets the result."""
    key, found = [digest, first, len(sources)], []
    if not on_leader(lambda: is_cached(_KIND, key)):
        source, target = bitext.direction
        tag = bitext.tag if bitext.tag in teacher().vocabulary.tags else None
        found = teacher().translate(sources, target, source, tag=tag, first_line=first + 1)
    return cached_json(_KIND, key, lambda: found) if is_leader() else []
