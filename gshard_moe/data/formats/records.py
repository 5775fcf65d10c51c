"""Sources made of records, each with a text in several languages.

They are written into the cache as line-aligned files, so all later stages see only those.
"""

import collections
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from gshard_moe.cache import cached, cached_json
from gshard_moe.config import Direction
from gshard_moe.data.files.lines import one_line
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.languages import match

log = logging.getLogger(__name__)

_VERSION = 2
_UNUSED = "unused"
_BUFFERED_PAIRS = 200_000


class RecordReader:
    encoding: str | None = None
    has_exact_names = False

    def __init__(self, name: str, key: Any, records: Callable[[], Iterable[Record]]) -> None:
        """`key` must change with the records."""
        self._name = name
        self._key, self._records = [_VERSION, key], records

    def languages(self) -> set[str]:
        def scan() -> list[str]:
            tags: set[str] = set()
            for record in self._records():
                tags.update(record)
            return sorted(tags - {""})

        return set(cached_json("languages", self._key, scan))

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        tags = self.languages()
        own = {name: match(name, tags) or "" for name in {n for pair in directions for n in pair}}
        renamed = {d: Direction(own[d.source], own[d.target]) for d in directions}
        wanted = [pair for pair in renamed.values() if all(pair) and pair.source != pair.target]
        found = extract(self._key, self._records, wanted) if wanted else {}
        if found and (unused := int((next(iter(found.values()))[0].parent / _UNUSED).read_text())):
            log.info(
                "%s: %d records have no text in any direction that is used", self._name, unused
            )
        return {direction: found[pair] for direction, pair in renamed.items() if pair in found}

    def why_not(self, direction: Direction) -> str:
        tags = sorted(self.languages())
        return f"its languages are {', '.join(tags)}" if tags else "it holds no text"


def extract(
    key: Any, records: Callable[[], Iterable[Record]], directions: Sequence[Direction]
) -> dict[Direction, list[Path]]:
    """Aligned files for each of `directions` that occurs. `key` must change with the records."""
    pairs = sorted({tuple(sorted(direction)) for direction in directions})
    number = {pair: i for i, pair in enumerate(pairs)}
    partners = collections.defaultdict(list)
    for (first, second), i in number.items():
        partners[first].append((second, i))

    def build(folder: Path) -> None:
        # Buffers, because a thousand directions would need too many open files.
        buffers: dict[int, list[tuple[str, str]]] = collections.defaultdict(list)
        buffered = unused = 0
        for record in records():
            before = buffered
            for first, text in record.items():
                for second, i in partners.get(first, ()):
                    if second in record and (text or record[second]):
                        buffers[i].append((text, record[second]))
                        buffered += 1
            unused += buffered == before
            if buffered >= _BUFFERED_PAIRS:
                _flush(buffers, folder)
                buffered = 0
        _flush(buffers, folder)
        (folder / _UNUSED).write_text(str(unused))

    folder = cached("text", [key, pairs], build)
    found = {}
    for direction in directions:
        pair = tuple(sorted(direction))
        paths = [folder / f"{number[pair]}.{pair.index(language)}" for language in direction]
        if paths[0].exists():
            found[direction] = paths
    return found


def _flush(buffers: dict[int, list[tuple[str, str]]], folder: Path) -> None:
    while buffers:
        i, pairs = buffers.popitem()
        for side in 0, 1:
            with (folder / f"{i}.{side}").open("ab") as file:
                file.write("".join(f"{one_line(pair[side])}\n" for pair in pairs).encode())
