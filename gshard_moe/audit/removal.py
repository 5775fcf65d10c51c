"""The kinds of pair that `clean` can remove, and which pairs are of those kinds."""

import logging
from collections.abc import Collection, Iterable, Sequence

import joblib
import numpy as np

from gshard_moe.audit.language_id import Expected
from gshard_moe.audit.leaks import leaking_lines
from gshard_moe.data.batching.faults import Fault
from gshard_moe.data.batching.repairs import REPAIRABLE
from gshard_moe.data.batching.token_cache import CachedRows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.files.text import TextFile
from gshard_moe.errors import UserError, suggest

log = logging.getLogger(__name__)

# Kind i is bit i of a line's reasons, so those of `Fault` keep their values.
KINDS = (*Fault.__members__, "wrong_language", "misaligned", "leaked")

_PARALLEL_LINES = 20_000  # fewer are done before workers would have started


def checked_kinds(names: Iterable[str] | None) -> list[str]:
    """By default, all."""
    names = [names] if isinstance(names, str) else names
    kinds = [name.lower().replace("-", "_").replace(" ", "_") for name in names or ()]
    for kind in kinds:
        if kind not in KINDS:
            raise UserError(f"'{kind}' is no kind of pair to remove. {suggest(kind, KINDS)}")
    return [kind for kind in KINDS if names is None or kind in kinds]


def reasons(
    bitext: Bitext, part: CachedRows, kinds: Collection[str], held_out_W: np.ndarray
) -> np.ndarray:
    """[N]: a bit for each of `kinds` that removes a line. `held_out_W` is of `held_out_hashes`."""
    reason_N = part.flags().astype(np.uint16)
    for first, last in part.misaligned:
        reason_N[first - 1 : last] |= _bit("misaligned")
    for line_K in leaking_lines(part, held_out_W):
        reason_N[line_K] |= _bit("leaked")
    for side, language in enumerate(bitext.direction):
        if language and "wrong_language" in kinds:
            lines = _in_other_language(bitext.files[side], Expected.of(bitext, side))
            reason_N[lines] |= _bit("wrong_language")
    return reason_N & (bits(kinds) & ~REPAIRABLE.value)


def bits(kinds: Iterable[str]) -> int:
    return sum(map(_bit, kinds))


def named(reason: int) -> Sequence[str]:
    return [kind for kind in KINDS if reason & _bit(kind)]


def _bit(kind: str) -> int:
    return 1 << KINDS.index(kind)


def _in_other_language(file: TextFile, expected: Expected) -> list[int]:
    workers = joblib.cpu_count() if file.lines > _PARALLEL_LINES else 1
    tasks = (joblib.delayed(_of_block)(block, expected) for block in file.blocks())
    found, done = [], 0
    for size, indices in joblib.Parallel(workers, return_as="generator", batch_size=1)(tasks):
        found += [done + i for i in indices]
        done += size
        if workers > 1 and size:
            log.info("Identifying '%s'", expected.language, extra={"progress": (done, file.lines)})
    return found


def _of_block(texts: list[str], expected: Expected) -> tuple[int, list[int]]:
    return len(texts), list(expected.others(texts))
