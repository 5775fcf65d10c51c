"""Writing a copy of the training text, repaired, and without the pairs that `check` flags."""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import joblib
import numpy as np

from gshard_moe.audit.language_id import Expected
from gshard_moe.audit.leaks import held_out_hashes, leaking_lines
from gshard_moe.config import Config, DataConfig, Source
from gshard_moe.config.loading import to_yaml
from gshard_moe.config.run import require_config
from gshard_moe.data.batching.faults import REPAIRABLE, Fault, is_xml, repairs
from gshard_moe.data.batching.token_cache import CachedRows, cached_rows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.patterns import fill
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from gshard_moe.errors import UserError, suggest
from gshard_moe.runs.record import require_outside_runs
from gshard_moe.storage.cache import cached
from gshard_moe.storage.paths import PathName
from gshard_moe.storage.writes import new_folder

log = logging.getLogger(__name__)

_CONFIG, _REMOVED, _REPAIRED = "config.yaml", "removed.jsonl", "repaired.jsonl"

_VERSION = 1
_TEXT, _FAULTS = "text.txt", "faults.json"


# Kind i is bit i of a line's reasons, so those of `Fault` keep their values.
_KINDS = (*Fault.__members__, "wrong_language", "misaligned", "leaked")

_PARALLEL_LINES = 20_000  # fewer are done before workers would have started


class _Verdict(NamedTuple):
    """What happens to each pair of one bitext. Both arrays have a bit for each of `_KINDS`."""

    given: Bitext
    repaired: Bitext
    reason_N: np.ndarray  # why a pair is removed
    repair_N: np.ndarray  # what was repaired in a pair that is kept


def clean(config: Config, output: PathName, remove: Iterable[str] | None = None) -> dict[str, Any]:
    """Writes the training text without the kinds of pair in `remove`, by default all flagged ones.

    The new folder `output` also gets a list of what was removed, and a config for the rest.
    """
    require_config(config)
    kinds = _checked_kinds(remove)
    require_outside_runs(output)
    with new_folder(output) as folder:
        summary = _clean(config, kinds, folder)
    names = {"config": _CONFIG, "list": _REMOVED, "repaired_list": _REPAIRED}
    given = os.path.expanduser(output)
    return {key: os.path.join(given, name) for key, name in names.items()} | summary


def _clean(config: Config, kinds: Sequence[str], folder: Path) -> dict[str, Any]:
    data = config.data
    corpus = training_corpus(data)
    found = list(_verdicts(data, corpus, kinds))
    kept = [own.given for own in found if not own.reason_N.all()]
    for bitext, _, reason_N, _ in found:
        if not any(own.direction == bitext.direction for own in kept):
            flagged = ", ".join(f"{n:,} {kind}" for kind, n in _counts([reason_N]).items())
            raise UserError(
                f"Nothing of {bitext.direction} would be left ({flagged}). Mend what "
                "`gshard-moe check` warns of, or remove fewer kinds with --remove."
            )
    cleaned = config.updated(data=data.updated(train=_sources(kept)))

    with (
        (folder / _REMOVED).open("w", encoding="utf-8") as removed,
        (folder / _REPAIRED).open("w", encoding="utf-8") as repaired,
    ):
        for row in (row for report in corpus.sources for row in report.bad_rows()):
            place = {"file": row["file"], "line": row["line"]}
            _log(removed, place | {"reasons": ["bad_row"], "fault": row["reason"]})
        for verdict in found:
            _write(verdict, folder, removed, repaired)
    (folder / _CONFIG).write_text(to_yaml(cleaned), encoding="utf-8")
    every = [own.reason_N for own in found]
    dropped = sum(int(np.count_nonzero(reason_N)) for reason_N in every)
    repairable = _kinds_in(REPAIRABLE)
    return {
        "kept": sum(corpus.sizes.values()) - dropped,
        "removed": dropped,
        "reasons": {kind: 0 for kind in kinds if kind not in repairable} | _counts(every),
        "repaired": dict.fromkeys(repairable, 0) | _counts([own.repair_N for own in found]),
        "bad_rows": sum(report.bad_row_count for report in corpus.sources),
    }


def _verdicts(data: DataConfig, corpus: Corpus, kinds: Sequence[str]) -> Iterator[_Verdict]:
    """Repairs come first, or garbled text would be removed as too long or in another language."""
    held_out = [b for split in ("dev", "test") for b in held_out_corpus(data, split, corpus.sizes)]
    held_out_W = held_out_hashes(held_out)
    bitexts, faults = zip(*(_repair(b, REPAIRABLE & _bits(kinds)) for b in corpus), strict=True)
    sound = dataclasses.replace(corpus, bitexts=bitexts)
    parts = cached_rows(sound, build_vocabulary(data, sound), data.row_length)
    for given, bitext, part, repair_N in zip(corpus, sound, parts, faults, strict=True):
        reason_N = _removal_reasons(bitext, part, kinds, held_out_W)
        yield _Verdict(given, bitext, reason_N, repair_N * (reason_N == 0))


def _pattern(bitext: Bitext) -> str:
    """The path of a bitext's cleaned files. It is relative, so that the folder can be moved."""
    name = "train.{pair}.{lang}" if bitext.direction.source else "train.{lang}"
    return f"source-{bitext.source + 1}/{name}"


def _sources(kept: Sequence[Bitext]) -> list[Source]:
    directions = collections.defaultdict(list)
    for bitext in kept:
        directions[_pattern(bitext), bitext.weight, bitext.tag].append(str(bitext.direction))
    return [
        Source.checked({"path": path, "directions": own, "weight": weight, "tag": tag})
        for (path, weight, tag), own in directions.items()
    ]


def _write(verdict: _Verdict, folder: Path, removed: IO[str], repaired: IO[str]) -> None:
    given, bitext, reason_N, repair_N = verdict
    direction = bitext.direction
    with contextlib.ExitStack() as stack:
        files = {}
        for side, language in enumerate(direction):
            if language and not reason_N.all():
                path = folder / fill(_pattern(bitext), direction, language)
                path.parent.mkdir(exist_ok=True)
                files[side] = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
        pairs = zip(given.lines(), bitext.lines(), reason_N.data, repair_N.data, strict=True)
        for i, (old, line, reason, fault) in enumerate(pairs):
            if not reason:
                for side, file in files.items():
                    file.write(f"{line[side]}\n")
            if reason or fault:
                why = {"direction": str(direction), "reasons": _kinds_in(reason or fault)}
                texts = {"source": old[0] if direction.source else "", "target": old[1]}
                _log(removed if reason else repaired, given.files[0].place(i) | why | texts)


def _log(listing: IO[str], entry: dict[str, Any]) -> None:
    print(json.dumps(entry, ensure_ascii=False), file=listing)


def _counts(every: Sequence[np.ndarray]) -> dict[str, int]:
    """How many pairs have each kind's bit set."""
    counts: collections.Counter[str] = collections.Counter()
    for reason_N in every:
        for reason, count in zip(*np.unique(reason_N, return_counts=True), strict=True):
            counts.update(dict.fromkeys(_kinds_in(int(reason)), int(count)))
    return dict(counts)


def _repair(bitext: Bitext, faults: Fault) -> tuple[Bitext, np.ndarray]:
    """The bitext with `faults` repaired, and [N]: the faults that each pair had."""
    files, fault_N = [], np.zeros(bitext.size, np.uint8)
    in_xml = is_xml(bitext)
    for file in bitext.files[:2]:
        key = [_VERSION, file.digest, in_xml, faults]
        entry = cached("repairs", key, functools.partial(_write_repaired, file, in_xml, faults))
        changes = json.loads((entry / _FAULTS).read_text())
        files.append(TextFile.scan(File.at(entry / _TEXT)) if changes else file)
        for i, fault in changes:
            fault_N[i] |= fault
    return dataclasses.replace(bitext, files=tuple(files)), fault_N


def _write_repaired(file: TextFile, in_xml: bool, faults: Fault, entry: Path) -> None:
    changes, start = [], 0
    with (entry / _TEXT).open("w", encoding="utf-8", newline="") as output:
        for block in file.blocks():
            for i, (text, fault) in repairs(block, in_xml, faults).items():
                block[i] = text
                changes.append([start + i, fault])
            output.writelines(f"{text}\n" for text in block)
            start += len(block)
    if not changes:
        (entry / _TEXT).unlink()
    (entry / _FAULTS).write_text(json.dumps(changes))


def _checked_kinds(names: Iterable[str] | None) -> list[str]:
    """The kinds that the user named, in their standard spelling and order. None means all."""
    names = [names] if isinstance(names, str) else names
    kinds = [name.lower().replace("-", "_").replace(" ", "_") for name in names or ()]
    for kind in kinds:
        if kind not in _KINDS:
            raise UserError(f"'{kind}' is no kind of pair to remove. {suggest(kind, _KINDS)}")
    return [kind for kind in _KINDS if names is None or kind in kinds]


def _removal_reasons(
    bitext: Bitext, part: CachedRows, kinds: Collection[str], held_out_W: np.ndarray
) -> np.ndarray:
    """[N]: a bit for each of `kinds` that removes the line."""
    reason_N = part.flags().astype(np.uint16)
    for first, last in part.misaligned:
        reason_N[first - 1 : last] |= _bit("misaligned")
    for line_K in leaking_lines(part, held_out_W):
        reason_N[line_K] |= _bit("leaked")
    for side, language in enumerate(bitext.direction):
        if language and "wrong_language" in kinds:
            lines = _in_other_language(bitext.files[side], Expected.of(bitext, side))
            reason_N[lines] |= _bit("wrong_language")
    return reason_N & (_bits(kinds) & ~REPAIRABLE.value)


def _bits(kinds: Iterable[str]) -> int:
    return sum(map(_bit, kinds))


def _kinds_in(reason: int) -> Sequence[str]:
    return [kind for kind in _KINDS if reason & _bit(kind)]


def _bit(kind: str) -> int:
    return 1 << _KINDS.index(kind)


def _in_other_language(file: TextFile, expected: Expected) -> list[int]:
    workers = joblib.cpu_count() if file.lines > _PARALLEL_LINES else 1
    tasks = (joblib.delayed(_identify_block)(block, expected) for block in file.blocks())
    found, done = [], 0
    for size, indices in joblib.Parallel(workers, return_as="generator", batch_size=1)(tasks):
        found += [done + i for i in indices]
        done += size
        if workers > 1 and size:
            log.info("Identifying '%s'", expected.language, extra={"progress": (done, file.lines)})
    return found


def _identify_block(texts: list[str], expected: Expected) -> tuple[int, list[int]]:
    return len(texts), list(expected.others(texts))
