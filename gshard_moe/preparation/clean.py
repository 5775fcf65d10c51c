"""Writing a copy of the training text, repaired, and without the pairs that `check` flags."""

import collections
import dataclasses
import functools
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gshard_moe.audit.duplicates import Duplicates, find_duplicates, read_hashes
from gshard_moe.audit.findings import Tally
from gshard_moe.audit.language_id import Expected
from gshard_moe.audit.leaks import LeakSearch
from gshard_moe.config import Config, DataConfig, Source
from gshard_moe.config.loading import to_yaml
from gshard_moe.config.run import require_config
from gshard_moe.data.batching.faults import REPAIRABLE, Fault, is_xml, repairs
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.corpus.source_report import bad_rows
from gshard_moe.data.files.patterns import fill
from gshard_moe.data.files.staging import changed
from gshard_moe.data.files.text_file import Excerpt, read_excerpts
from gshard_moe.data.prepared.folder import HELD_OUT, store_at
from gshard_moe.data.prepared.shards import RowFormat
from gshard_moe.data.workers import Workspace, workspace
from gshard_moe.errors import UserError, suggest
from gshard_moe.preparation.rows import new_vocabulary, require_usable
from gshard_moe.preparation.shard_tasks import (
    Note,
    Shard,
    cut_into_shards,
    held_out_digest,
    make_shards,
    scratch_folder,
)
from gshard_moe.storage.objects import Store
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import new_shared_folder, reporting_write_errors

log = logging.getLogger(__name__)

_CONFIG, _REMOVED, _REPAIRED, _WORK = "config.yaml", "removed.jsonl", "repaired.jsonl", ".work"

_VERSION = 1
# Kind i is bit i of a line's reasons, so those of `Fault` keep their values.
_KINDS = (*Fault.__members__, "wrong_language", "misaligned", "leaked")
_MANY_PAIRS = 20_000  # fewer are done before workers would have started
_ROWS_IN_PART = 100_000


class _Task(NamedTuple):
    """Cleaning one shard. It writes a part of each output file, as `{parts}.{name}`."""

    store: Store
    folder: str  # that has the duplicates
    parts: str
    kinds: Sequence[str]
    held_out: str
    shard: Shard
    given: Sequence[Sequence[Excerpt]]  # its sides before any repair
    in_xml: bool
    duplicates: Duplicates
    expected: dict[int, Expected]  # by side


class _Outcome(NamedTuple):
    kept: int
    reasons: collections.Counter[str]
    repairs: collections.Counter[str]


def clean(
    config: Config,
    output: PathName,
    remove: Iterable[str] | None = None,
    *,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Writes the training text without the kinds of pair in `remove`, by default all flagged ones.

    The new folder `output` also gets a list of what was removed, and a config for the rest.
    `scheduler` is the address of a Dask cluster.
    """
    from gshard_moe.runs.claiming import require_outside_runs  # a worker need not load JAX

    require_config(config)
    kinds = _checked_kinds(remove)
    require_outside_runs(output)
    data = config.data.updated(prepared=None)
    entries = [_CONFIG, _REMOVED, _REPAIRED, _WORK, *map(_folder, range(len(data.train)))]
    with reporting_write_errors(output), new_shared_folder(output, entries) as path:
        out = store_at(path)
        store = Store(out.path(_WORK)) if scheduler or out.is_remote else Workspace.in_cache().store
        with workspace(store, scheduler) as space:
            kept, summary = _clean(training_corpus(data, space), kinds, out)
        out.remove(_WORK)
        cleaned = config.updated(data=data.updated(train=_sources(data, kept)))
        (path / _CONFIG).write_bytes(to_yaml(cleaned).encode())
    names = {"config": _CONFIG, "list": _REMOVED, "repaired_list": _REPAIRED}
    given = os.path.expanduser(output)
    return {key: os.path.join(given, name) for key, name in names.items()} | summary


def _clean(corpus: Corpus, kinds: Sequence[str], out: Store) -> tuple[list[Bitext], dict[str, Any]]:
    """The bitexts of which something is left, and the summary."""
    space, total = corpus.space, sum(corpus.sizes.values())
    with scratch_folder(space.store) as folder:
        tasks = _tasks(corpus, kinds, folder)
        outcomes, done = collections.defaultdict(list), 0
        results = space.map(_clean_shard, tasks, len(tasks) > 1 and total > _MANY_PAIRS)
        for task, outcome in zip(tasks, results, strict=True):
            outcomes[task.shard.bitext].append(outcome)
            done += task.shard.lines
            log.info("Cleaning pairs", extra={"progress": (done, total)})
        kept = [i for i, own in outcomes.items() if any(outcome.kept for outcome in own)]
        _require_each_direction(corpus, kept, outcomes)

        files = collections.defaultdict(list, {_REMOVED: list(_bad_row_parts(corpus, folder))})
        for task in tasks:
            bitext = corpus.bitexts[task.shard.bitext]
            for name in _REMOVED, _REPAIRED:
                files[name].append(f"{task.parts}.{name}")
            for side, language in enumerate(bitext.direction if task.shard.bitext in kept else ()):
                if language:
                    name = fill(_pattern(bitext), bitext.direction, language)
                    files[name].append(f"{task.parts}.{side}")
        list(space.map(functools.partial(_join, space.store, out), files.items(), False))

    every = [outcome for own in outcomes.values() for outcome in own]
    left, repairable = sum(outcome.kept for outcome in every), _kinds_in(REPAIRABLE)
    return [corpus.bitexts[i] for i in kept], {
        "kept": left,
        "removed": total - left,
        "reasons": {x: sum(own.reasons[x] for own in every) for x in kinds if x not in repairable},
        "repaired": {kind: sum(own.repairs[kind] for own in every) for kind in repairable},
        "bad_rows": sum(report.bad_row_count for report in corpus.sources),
    }


def _tasks(given: Corpus, kinds: Sequence[str], folder: str) -> list[_Task]:
    """Repairs come first, or garbled text would be removed as too long or in another language."""
    data, space = given.config, given.space
    in_xml = list(map(is_xml, given))
    corpus = _repaired(given, in_xml, REPAIRABLE & _bits(kinds))
    held_out = [x for split in HELD_OUT for x in held_out_corpus(data, split, corpus.sizes, space)]
    vocabulary, wanted_W = new_vocabulary(corpus), LeakSearch(held_out).wanted_W
    row_format = RowFormat.of(data.row_length, corpus.translates, vocabulary)
    shards, tallies = cut_into_shards(corpus, vocabulary, row_format), [Tally() for _ in corpus]
    for shard, tally, _ in make_shards(corpus, shards, vocabulary, row_format, wanted_W):
        tallies[shard.bitext].add(shard.first_line, tally)
    require_usable(corpus, tallies)
    duplicates = find_duplicates(space, [shard.hashed for shard in shards], folder)
    digest = held_out_digest(wanted_W)

    @functools.cache
    def expected(number: int) -> dict[int, Expected]:
        bitext = corpus.bitexts[number]
        sides = [i for i, name in enumerate(bitext.direction) if name and "wrong_language" in kinds]
        return {side: Expected.of(bitext, side) for side in sides}

    def task(i: int, shard: Shard) -> _Task:
        number, lines = shard.bitext, (shard.first_line, shard.first_line + shard.lines)
        sides = [side.between(*lines) for side in given.bitexts[number].files[:2]]
        common = space.store, folder, f"{folder}/{i}", kinds, digest
        return _Task(*common, shard, sides, in_xml[number], duplicates[i], expected(number))

    return list(itertools.starmap(task, enumerate(shards)))


def _repaired(corpus: Corpus, in_xml: Sequence[bool], faults: Fault) -> Corpus:
    wanted = dict.fromkeys(
        (piece, xml)
        for bitext, xml in zip(corpus, in_xml, strict=True)
        for file in bitext.files[:2]
        for piece in file.pieces
    )
    changes = [
        (piece, ["repair", _VERSION, xml, faults], functools.partial(_repair, xml, faults))
        for piece, xml in wanted
    ]
    new = dict(zip(wanted, changed(corpus.space, changes), strict=True))

    def repaired(bitext: Bitext, xml: bool) -> Bitext:
        files = [file.with_pieces(lambda piece: new[piece, xml]) for file in bitext.files[:2]]
        return dataclasses.replace(bitext, files=tuple(files))

    return dataclasses.replace(corpus, bitexts=list(map(repaired, corpus, in_xml)))


def _repair(
    in_xml: bool, faults: Fault, lines: list[str], place_N3: np.ndarray, first: int
) -> tuple[list[str], np.ndarray]:
    for i, (text, _) in repairs(lines, in_xml, faults).items():
        lines[i] = text
    return lines, place_N3


def _clean_shard(task: _Task) -> _Outcome:
    direction = task.shard.job.direction
    given, sides = (list(map(read_excerpts, own)) for own in (task.given, task.shard.sides))
    reason_N = _removal_reasons(task, sides)
    repair_N = np.zeros_like(reason_N)
    for texts in given:
        for i, (_, fault) in repairs(texts, task.in_xml, REPAIRABLE & _bits(task.kinds)).items():
            repair_N[i] |= fault.value * (reason_N[i] == 0)

    is_kept = (reason_N == 0).tolist()
    for side, texts in enumerate(sides):
        _put_lines(task.store, f"{task.parts}.{side}", itertools.compress(texts, is_kept))
    places = [place for excerpt in task.given[0] for place in excerpt.places()]

    def listed(bits_N: np.ndarray) -> Iterator[str]:
        for i in np.flatnonzero(bits_N).tolist():
            why = {"direction": str(direction), "reasons": _kinds_in(int(bits_N[i]))}
            texts = {"source": given[0][i] if direction.source else "", "target": given[1][i]}
            yield json.dumps(places[i] | why | texts, ensure_ascii=False)

    _put_lines(task.store, f"{task.parts}.{_REMOVED}", listed(reason_N))
    _put_lines(task.store, f"{task.parts}.{_REPAIRED}", listed(repair_N))
    return _Outcome(sum(is_kept), _counts(reason_N), _counts(repair_N))


def _removal_reasons(task: _Task, sides: Sequence[Sequence[str]]) -> np.ndarray:
    """[N]: a bit for each of the task's kinds that removes the line."""
    store, shard = task.store, task.shard
    note = Note.parse(store.get_needed(shard.note_name))
    reason_N = read_hashes(store, shard.hashed)[1].astype(np.uint16)
    reason_N[task.duplicates.flags(store, task.folder, shard.lines)] |= _bit("duplicates")
    reason_N[note.sightings[task.held_out].lines] |= _bit("leaked")
    for first, last in note.tally.misaligned:
        reason_N[first - 1 : last] |= _bit("misaligned")
    for side, expected in task.expected.items():
        reason_N[list(expected.others(sides[side]))] |= _bit("wrong_language")
    return reason_N & (_bits(task.kinds) & ~REPAIRABLE.value)


def _require_each_direction(
    corpus: Corpus, kept: Sequence[int], outcomes: Mapping[int, Sequence[_Outcome]]
) -> None:
    left = {corpus.bitexts[i].direction for i in kept}
    for i, bitext in enumerate(corpus):
        if bitext.direction not in left:
            reasons = sum((own.reasons for own in outcomes[i]), collections.Counter[str]())
            flagged = ", ".join(f"{n:,} {kind}" for kind, n in reasons.items())
            raise UserError(
                f"Nothing of {bitext.direction} would be left ({flagged}). Mend what "
                "`gshard-moe check` warns of, or remove fewer kinds with --remove."
            )


def _bad_row_parts(corpus: Corpus, folder: str) -> Iterator[str]:
    """Lists the rows that could not be read, and yields the names of the list's parts."""
    entries = (
        {"file": row["file"], "line": row["line"], "reasons": ["bad_row"], "fault": row["reason"]}
        for row in bad_rows(corpus.skipped)
    )
    for i, part in enumerate(iter(lambda: list(itertools.islice(entries, _ROWS_IN_PART)), [])):
        lines = (json.dumps(entry, ensure_ascii=False) for entry in part)
        _put_lines(corpus.space.store, name := f"{folder}/bad.{i}", lines)
        yield name


def _put_lines(store: Store, name: str, lines: Iterable[str]) -> None:
    store.put_packed(name, "\n".join([*lines, ""]).encode())


def _join(store: Store, out: Store, file: tuple[str, Sequence[str]]) -> None:
    name, parts = file
    path = as_path(out.path(name))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as joined:
        for part in parts:
            joined.write(store.get_needed(part))


def _folder(source: int) -> str:
    return f"source-{source + 1}"


def _pattern(bitext: Bitext) -> str:
    """The path of a bitext's cleaned files. It is relative, so that the folder can be moved."""
    name = "train.{pair}.{lang}" if bitext.direction.source else "train.{lang}"
    return f"{_folder(bitext.source)}/{name}"


def _sources(data: DataConfig, kept: Sequence[Bitext]) -> list[Source]:
    sources = []
    for number, (first, *rest) in itertools.groupby(kept, lambda bitext: bitext.source):
        directions = [str(bitext.direction) for bitext in (first, *rest)]
        text = {"path": _pattern(first), "directions": directions}
        sources.append(Source.checked(text | data.train[number].use))
    return sources


def _counts(bits_N: np.ndarray) -> collections.Counter[str]:
    """How many pairs have each kind's bit set."""
    counts = {kind: int(np.count_nonzero(bits_N & _bit(kind))) for kind in _KINDS}
    return +collections.Counter(counts)


def _checked_kinds(names: Iterable[str] | None) -> list[str]:
    """The kinds that the user named, in their standard spelling and order. None means all."""
    names = [names] if isinstance(names, str) else names
    kinds = [name.lower().replace("-", "_").replace(" ", "_") for name in names or ()]
    for kind in kinds:
        if kind not in _KINDS:
            raise UserError(f"'{kind}' is no kind of pair to remove. {suggest(kind, _KINDS)}")
    return [kind for kind in _KINDS if names is None or kind in kinds]


def _bits(kinds: Iterable[str]) -> int:
    return sum(map(_bit, kinds))


def _kinds_in(reason: int) -> Sequence[str]:
    return [kind for kind in _KINDS if reason & _bit(kind)]


def _bit(kind: str) -> int:
    return 1 << _KINDS.index(kind)
