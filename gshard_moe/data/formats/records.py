"""Sources made of records, each with a text in several languages.

They are written into the cache as line-aligned files, so all later stages see only those.
"""

import functools
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gshard_moe.config import Direction
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.bad_rows import SkippedRows
from gshard_moe.data.files.text import Origin, TextFile
from gshard_moe.data.formats.base import OpenSource
from gshard_moe.data.formats.pair_files import Index, PairFiles, Parts, merge, write_pairs
from gshard_moe.data.languages import is_same_tag, variants
from gshard_moe.storage.cache import cached

log = logging.getLogger(__name__)

_VERSION = 4


class RecordReader(OpenSource):
    def __init__(
        self, name: str, key: Any, parts: Parts, directions: Sequence[str], lenient: bool = False
    ) -> None:
        """`key` must change with the records. `directions` are a config's, and may hold `xx`."""
        super().__init__()
        self._name = name
        patterns = sorted({Direction(*sorted(Direction.parse(text))) for text in directions})
        self._key = [_VERSION, key, patterns, lenient]
        self._write = functools.partial(write_pairs, parts, patterns, lenient)

    def languages(self) -> set[str]:
        return set(self._index.references)

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        tags, asked = self.languages(), set(itertools.chain(*directions))
        own = {name: variants(name, tags, asked) for name in asked}
        found = {d: files for d in directions if (files := self._files(d, *map(own.get, d)))}
        if found and (unused := self._index.unused):
            log.info(
                "%s: %d records have no text in any direction that is used", self._name, unused
            )
        return found

    def why_not(self, direction: Direction) -> str:
        if tags := sorted(self.languages()):
            return f"its languages are {', '.join(tags)}"
        first = next((row for rows in self.skipped for row in rows.read()), None)
        return (
            f"all its rows are bad, and the first {first['reason']}"
            if first
            else "it holds no text"
        )

    @functools.cached_property
    def _folder(self) -> Path:
        return cached("text", self._key, self._write)

    @functools.cached_property
    def _index(self) -> Index:
        index = Index.read(self._folder)
        self.skipped.add(SkippedRows(index.records + index.skipped, index.skipped, self._folder))
        self.left_out |= dict.fromkeys(index.other_columns, "no language")
        return index

    @functools.cached_property
    def _numbers(self) -> dict[tuple[str, ...], int]:
        return {tuple(pair): i for i, pair in enumerate(self._index.pairs) if pair}

    def _files(self, direction: Direction, *tags: Any) -> list[TextFile]:
        pairs = [pair for pair in itertools.product(*tags) if tuple(sorted(pair)) in self._numbers]
        if not pairs:
            return []
        found = [self._pair_files(direction, pair) for pair in pairs]
        counts = self._index.references
        *paths, places = found[0][:3]
        if len(pairs) > 1 or max(map(counts.__getitem__, pairs[0])) > 1:
            references = max(counts[target] for _, target in pairs)
            key = [self._key, direction, pairs]
            folder = cached("text", key, functools.partial(merge, found, references))
            paths, places = [folder / str(i) for i in range(1 + references)], folder / "places"
        index = self._index
        origin = Origin(index.names, places, index.advice, index.has_inline_markup)
        return [TextFile.scan(File(self._name, path), origin=origin) for path in paths]

    def _pair_files(self, direction: Direction, pair: tuple[str, ...]) -> PairFiles:
        stored = tuple(sorted(pair))
        suffixes = [*map(stored.index, pair), "places"]
        source, target, places = (self._folder / f"{self._numbers[stored]}.{s}" for s in suffixes)
        return PairFiles(source, target, places, sum(map(is_same_tag, direction, pair)))
