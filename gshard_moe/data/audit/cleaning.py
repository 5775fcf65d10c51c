"""Writing a copy of the training text, repaired, and without the pairs that `check` flags."""

import collections
import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from gshard_moe.config import Config, DataConfig, Source
from gshard_moe.config.loading import to_yaml
from gshard_moe.config.run import require_config
from gshard_moe.data.audit.leaks import held_out_hashes
from gshard_moe.data.audit.removal import bits, checked_kinds, named, reasons
from gshard_moe.data.audit.repairing import repair
from gshard_moe.data.batching.repairs import REPAIRABLE
from gshard_moe.data.batching.token_cache import cached_rows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.finding import held_out_corpus, training_corpus
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.patterns import fill
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from gshard_moe.errors import UserError
from gshard_moe.outputs import require_outside_runs

_CONFIG, _REMOVED, _REPAIRED = "config.yaml", "removed.jsonl", "repaired.jsonl"


class _Verdict(NamedTuple):
    """On one bitext. Both arrays have a bit for each kind."""

    given: Bitext
    repaired: Bitext
    reason_N: np.ndarray  # why a pair is removed
    repair_N: np.ndarray  # what was repaired in a pair that is kept


def clean(
    config: Config, output: str | os.PathLike[str], remove: Iterable[str] | None = None
) -> dict[str, Any]:
    """Writes the training text without the kinds of pair in `remove`, by default all flagged ones.

    The new folder `output` also gets a list of what was removed, and a config for the rest.
    """
    require_config(config)
    kinds, folder = checked_kinds(remove), _new_folder(output)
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
        _filling(folder),
        (folder / _REMOVED).open("w", encoding="utf-8") as removed,
        (folder / _REPAIRED).open("w", encoding="utf-8") as repaired,
    ):
        for row in (row for report in corpus.sources for row in report.bad_rows()):
            place = {"file": row["file"], "line": row["line"]}
            _log(removed, place | {"reasons": ["bad_row"], "fault": row["reason"]})
        for verdict in found:
            _write(verdict, folder, removed, repaired)
        removed.flush()
        repaired.flush()
        (folder / _CONFIG).write_text(to_yaml(cleaned), encoding="utf-8")
    every = [own.reason_N for own in found]
    dropped = sum(int(np.count_nonzero(reason_N)) for reason_N in every)
    repairable = named(REPAIRABLE)
    return {
        "config": str(folder / _CONFIG),
        "list": str(folder / _REMOVED),
        "kept": sum(corpus.sizes.values()) - dropped,
        "removed": dropped,
        "reasons": {kind: 0 for kind in kinds if kind not in repairable} | _counts(every),
        "repaired": dict.fromkeys(repairable, 0) | _counts([own.repair_N for own in found]),
        "repaired_list": str(folder / _REPAIRED),
        "bad_rows": sum(report.bad_row_count for report in corpus.sources),
    }


def _verdicts(data: DataConfig, corpus: Corpus, kinds: Sequence[str]) -> Iterator[_Verdict]:
    """Repairs come first, or garbled text would be removed as too long or in another language."""
    held_out = [b for split in ("dev", "test") for b in held_out_corpus(data, split, corpus.sizes)]
    held_out_W = held_out_hashes(held_out)
    bitexts, repairs = zip(*(repair(b, REPAIRABLE & bits(kinds)) for b in corpus), strict=True)
    sound = dataclasses.replace(corpus, bitexts=bitexts)
    parts = cached_rows(sound, build_vocabulary(data, sound), data.row_length)
    for given, bitext, part, repair_N in zip(corpus, sound, parts, repairs, strict=True):
        reason_N = reasons(bitext, part, kinds, held_out_W)
        yield _Verdict(given, bitext, reason_N, repair_N * (reason_N == 0))


def _new_folder(output: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(output):
        raise UserError(f"`clean` writes to a local folder, and {output} is none.")
    folder = Path(output).expanduser()
    require_outside_runs(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{output} exists. Give --output a new or empty folder.")
    return folder


@contextlib.contextmanager
def _filling(folder: Path) -> Iterator[None]:
    """After a failure the folder is empty again, so that the same command can be repeated."""
    _new_folder(folder).mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def _pattern(bitext: Bitext) -> str:
    """Relative, so that the folder can be moved."""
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
                why = {"direction": str(direction), "reasons": named(reason or fault)}
                texts = {"source": old[0] if direction.source else "", "target": old[1]}
                _log(removed if reason else repaired, given.files[0].place(i) | why | texts)


def _log(removed: IO[str], entry: dict[str, Any]) -> None:
    print(json.dumps(entry, ensure_ascii=False), file=removed)


def _counts(every: Sequence[np.ndarray]) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for reason_N in every:
        for reason, count in zip(*np.unique(reason_N, return_counts=True), strict=True):
            counts.update(dict.fromkeys(named(int(reason)), int(count)))
    return dict(counts)
