"""Writing a copy of the training text without the pairs that `check` flags."""

import collections
import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from gshard_moe.config import Config, Source
from gshard_moe.config.loading import to_yaml
from gshard_moe.config.run import require_config
from gshard_moe.data.audit.leaks import held_out_hashes
from gshard_moe.data.audit.removal import checked_kinds, named, reasons
from gshard_moe.data.batching.token_cache import cached_rows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.finding import held_out_corpus, training_corpus
from gshard_moe.data.files.patterns import fill
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from gshard_moe.errors import UserError
from gshard_moe.outputs import require_outside_runs

_CONFIG, _REMOVED = "config.yaml", "removed.jsonl"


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
    held_out = [b for split in ("dev", "test") for b in held_out_corpus(data, split, corpus.sizes)]
    parts = cached_rows(corpus, build_vocabulary(data, corpus), data.row_length)
    held_out_W = held_out_hashes(held_out)
    found = [(b, reasons(b, p, kinds, held_out_W)) for b, p in zip(corpus, parts, strict=True)]
    kept = [bitext for bitext, reason_N in found if not reason_N.all()]
    for bitext, reason_N in found:
        if not any(own.direction == bitext.direction for own in kept):
            flagged = ", ".join(f"{n:,} {kind}" for kind, n in _counts([reason_N]).items())
            raise UserError(
                f"Nothing of {bitext.direction} would be left ({flagged}). Mend what "
                "`gshard-moe check` warns of, or remove fewer kinds with --remove."
            )
    cleaned = config.updated(data=data.updated(train=_sources(kept)))

    with _filling(folder), (folder / _REMOVED).open("w", encoding="utf-8") as removed:
        for row in (row for report in corpus.sources for row in report.bad_rows()):
            place = {"file": row["file"], "line": row["line"]}
            _log(removed, place | {"reasons": ["bad_row"], "fault": row["reason"]})
        for bitext, reason_N in found:
            _write(bitext, reason_N, folder, removed)
        removed.flush()
        (folder / _CONFIG).write_text(to_yaml(cleaned), encoding="utf-8")
    every = [reason_N for _, reason_N in found]
    dropped = sum(int(np.count_nonzero(reason_N)) for reason_N in every)
    return {
        "config": str(folder / _CONFIG),
        "list": str(folder / _REMOVED),
        "kept": sum(corpus.sizes.values()) - dropped,
        "removed": dropped,
        "reasons": dict.fromkeys(kinds, 0) | _counts(every),
        "bad_rows": sum(report.bad_row_count for report in corpus.sources),
    }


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


def _write(bitext: Bitext, reason_N: np.ndarray, folder: Path, removed: IO[str]) -> None:
    direction = bitext.direction
    with contextlib.ExitStack() as stack:
        files = {}
        for side, language in enumerate(direction):
            if language and not reason_N.all():
                path = folder / fill(_pattern(bitext), direction, language)
                path.parent.mkdir(exist_ok=True)
                files[side] = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
        for i, (line, reason) in enumerate(zip(bitext.lines(), reason_N.data, strict=True)):
            if not reason:
                for side, file in files.items():
                    file.write(f"{line[side]}\n")
                continue
            why = {"direction": str(direction), "reasons": named(reason)}
            texts = {"source": line[0] if direction.source else "", "target": line[1]}
            _log(removed, bitext.files[0].place(i) | why | texts)


def _log(removed: IO[str], entry: dict[str, Any]) -> None:
    print(json.dumps(entry, ensure_ascii=False), file=removed)


def _counts(every: Sequence[np.ndarray]) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for reason_N in every:
        for reason, count in zip(*np.unique(reason_N, return_counts=True), strict=True):
            counts.update(dict.fromkeys(named(int(reason)), int(count)))
    return dict(counts)
