"""Sources made of records, each with a text in several languages.

One pass over the records writes line-aligned files for each pair of languages into the cache, so
all later stages see only such files.
"""

import contextlib
import functools
import heapq
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gshard_moe.config import Direction
from gshard_moe.config.data import ANY_LANGUAGE
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.lines import (
    INVALID,
    LONGEST_LINE,
    NOT_UNICODE,
    Skip,
    SkippedRows,
    listing_in,
    one_line_each,
)
from gshard_moe.data.files.text_file import Origin, TextFile
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.readers import OpenSource, Reading
from gshard_moe.data.languages import base_language, is_same_tag, spelled, variants
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import cached

log = logging.getLogger(__name__)


_VERSION = 5

# (what to call for a bad row, if they are skipped) -> each file's reading and its records
Parts = Callable[[Skip | None], Iterable[tuple[Reading, Iterable[Record]]]]

_BETWEEN_REFERENCES = "\x1e"  # no line of text holds it

_BUFFERED_PAIRS = 100_000
_INDEX = "index.json"


class _Index(NamedTuple):
    """What the pass found. Pair i is in the files `i.0` and `i.1`, its `Origin` in `i.places`."""

    names: list[str]  # of the files that were read
    references: dict[str, int]  # for each language, the most texts that one record has
    pairs: list[list[str] | None]  # None for those without any text
    records: int
    skipped: int
    unused: int  # records without text in any wanted direction
    other_columns: list[str]
    advice: str
    has_inline_markup: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(*json.loads((folder / _INDEX).read_text()))


class _PairFiles(NamedTuple):
    source: Path
    target: Path
    places: Path
    exact_sides: int  # those whose tag is the language itself, and no variant of it


class RecordReader(OpenSource):
    def __init__(
        self, name: str, key: Any, parts: Parts, directions: Sequence[str], lenient: bool = False
    ) -> None:
        """`key` must change whenever the records do. `directions` may contain `xx`."""
        super().__init__()
        self._name = name
        patterns = sorted({Direction(*sorted(Direction.parse(text))) for text in directions})
        self._key = [_VERSION, key, patterns, lenient]
        self._write = functools.partial(_write_pairs, parts, patterns, lenient)

    def languages(self) -> set[str]:
        return set(self._index.references)

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        tags, asked = self.languages(), set(itertools.chain(*directions))
        own = {name: variants(name, tags, asked) for name in asked}
        found = {}
        for direction in directions:
            if files := self._files(direction, own[direction.source], own[direction.target]):
                found[direction] = files
        if found and (unused := self._index.unused):
            log.info(
                "%s: %d records have no text in any direction that is used", self._name, unused
            )
        return found

    def why_not(self, direction: Direction) -> str:
        if tags := sorted(self.languages()):
            return f"its languages are {', '.join(tags)}"
        first = next((row for rows in self.skipped for row in rows.read()), None)
        if first:
            return f"all its rows are bad, and the first {first['reason']}"
        return "it holds no text"

    @functools.cached_property
    def _folder(self) -> Path:
        return cached("text", self._key, self._write)

    @functools.cached_property
    def _index(self) -> _Index:
        index = _Index.read(self._folder)
        self.skipped.add(SkippedRows(index.records + index.skipped, index.skipped, self._folder))
        self.left_out |= dict.fromkeys(index.other_columns, "no language")
        return index

    @functools.cached_property
    def _numbers(self) -> dict[tuple[str, ...], int]:
        return {tuple(pair): i for i, pair in enumerate(self._index.pairs) if pair}

    def _files(
        self, direction: Direction, sources: list[str], targets: list[str]
    ) -> list[TextFile]:
        """`sources` and `targets` are the tags that serve each language, as en-GB serves en."""
        candidates = itertools.product(sources, targets)
        pairs = [pair for pair in candidates if tuple(sorted(pair)) in self._numbers]
        if not pairs:
            return []
        found = [self._pair_files(direction, pair) for pair in pairs]
        counts = self._index.references
        *paths, places = found[0][:3]
        if len(pairs) > 1 or max(map(counts.__getitem__, pairs[0])) > 1:
            references = max(counts[target] for _, target in pairs)
            key = [self._key, direction, pairs]
            folder = cached("text", key, functools.partial(_merge, found, references))
            paths, places = [folder / str(i) for i in range(1 + references)], folder / "places"
        index = self._index
        origin = Origin(index.names, places, index.advice, index.has_inline_markup)
        return [TextFile.scan(File(self._name, path), origin=origin) for path in paths]

    def _pair_files(self, direction: Direction, pair: tuple[str, ...]) -> _PairFiles:
        stored = tuple(sorted(pair))
        suffixes = [*map(stored.index, pair), "places"]
        source, target, places = (self._folder / f"{self._numbers[stored]}.{s}" for s in suffixes)
        return _PairFiles(source, target, places, sum(map(is_same_tag, direction, pair)))


def _write_pairs(parts: Parts, patterns: Sequence[Direction], lenient: bool, folder: Path) -> None:
    """Writes aligned files for every two languages that might serve one of `patterns`."""
    writer = _Writer(patterns, folder)
    readings: list[Reading] = []
    with listing_in(folder) as skip:
        for reading, records in parts(skip if lenient else None):
            writer.add(records, reading, len(readings))
            readings.append(reading)
    writer.flush()
    index = _Index(
        names=[reading.name for reading in readings],
        references=writer.references,
        pairs=[
            list(pair) if (folder / f"{i}.0").exists() else None
            for i, pair in enumerate(writer.buffers)
        ],
        records=writer.records,
        skipped=sum(reading.skipped for reading in readings),
        unused=writer.unused,
        other_columns=sorted(set().union(*(reading.other_columns for reading in readings))),
        advice=next((reading.advice for reading in readings if reading.advice), ""),
        has_inline_markup=any(reading.has_inline_markup for reading in readings),
    )
    (folder / _INDEX).write_text(json.dumps(index))


class _Writer:
    """Buffers its pairs, because a thousand directions would need too many open files."""

    def __init__(self, patterns: Sequence[Direction], folder: Path) -> None:
        self.references: dict[str, int] = {}
        # Five items for each pair: its two texts, its record number, file number and line.
        self.buffers: dict[tuple[str, str], list[Any]] = {}
        self.records = self.unused = self._buffered = 0
        self._patterns = {tuple(map(base_language, pattern)) for pattern in patterns}
        self._folder = folder
        self._plan = functools.lru_cache(10_000)(self._new_plan)

    def add(self, records: Iterable[Record], reading: Reading, file_number: int) -> None:
        for number, record in enumerate(records, 1):
            if (texts := self._texts(record, reading)) is None:
                continue
            before = self._buffered
            line = reading.line or number
            for buffer, first, second in self._plan(*record):
                if texts[first] or texts[second]:
                    buffer += texts[first], texts[second], self.records, file_number, line
                    self._buffered += 1
            self.records += 1
            self.unused += self._buffered == before
            if self._buffered >= _BUFFERED_PAIRS:
                self.flush()

    def flush(self) -> None:
        for i, (pair, buffer) in enumerate(self.buffers.items()):
            if not buffer:
                continue
            for side in 0, 1:
                with (self._folder / f"{i}.{side}").open("ab") as file:
                    lines = _as_lines(buffer[side::5], self.references[pair[side]])
                    file.write("\n".join([*lines, ""]).encode())
            with (self._folder / f"{i}.places").open("ab") as file:
                place_3N = np.array([buffer[k::5] for k in (2, 3, 4)], np.uint32)
                file.write(place_3N.T.tobytes())
            buffer.clear()
        self._buffered = 0

    def _texts(self, record: Any, reading: Reading) -> list[Any] | None:
        """The record's texts, or None for a bad row that is skipped."""
        try:
            texts = list(record.values())
            whole = "".join(texts)
        except (AttributeError, TypeError):
            texts = self._with_references(record, reading)
            whole = "".join(map("".join, texts))
        try:
            is_valid = len(whole.encode()) <= 4 * LONGEST_LINE and "\0" not in whole
        except UnicodeError:
            is_valid = False
        if is_valid and not (reading.is_lenient and INVALID in whole + "".join(record)):
            return texts
        if len(whole) > LONGEST_LINE:
            place = f"{reading.name}, {reading.unit} {reading.line}"
            raise UserError(f"{place} has over {LONGEST_LINE:,} characters of text.")
        reading.bad_row(NOT_UNICODE)
        return None

    def _with_references(self, record: Any, reading: Reading) -> list[Any]:
        values = record.values() if isinstance(record, dict) else [None]
        lists: list[Any] = [value if isinstance(value, list) else [value] for value in values]
        if not all(isinstance(text, str) for texts in lists for text in texts):
            raise UserError(
                f"The reader of {reading.name} gave {repr(record)[:80]}. A record is a dict of "
                "texts, as in {'de': 'Hallo', 'en': 'Hello'}."
            )
        for tag, texts in zip(map(spelled, record), lists, strict=True):
            self.references[tag] = max(self.references.get(tag, 1), len(texts))
        return [texts if len(texts) > 1 else "".join(texts) for texts in lists]

    def _new_plan(self, *keys: str) -> list[tuple[list[Any], int, int]]:
        """For records with these keys: each buffer that they add to, and where its texts are."""
        places = {spelled(key): i for i, key in enumerate(keys) if key}
        self.references = dict.fromkeys(places, 1) | self.references
        return [
            (self.buffers.setdefault((a, b), []), places[a], places[b])
            for a, b in itertools.combinations(sorted(places), 2)
            if self._is_wanted(a, b) or self._is_wanted(b, a)
        ]

    def _is_wanted(self, source: str, target: str) -> bool:
        sides = ((base_language(tag), ANY_LANGUAGE) for tag in (source, target))
        return not self._patterns.isdisjoint(itertools.product(*sides))


def _as_lines(texts: list[Any], references: int) -> list[str]:
    if references == 1:
        return one_line_each(texts)
    lists = (text if isinstance(text, list) else [text] for text in texts)
    return [_BETWEEN_REFERENCES.join(one_line_each(own)) for own in lists]


class _Pair(NamedTuple):
    place: tuple[int, ...]  # the record's number comes first
    source: str
    target: str
    exact_sides: int


def _merge(variants: Sequence[_PairFiles], references: int, folder: Path) -> None:
    """Merges regional variants in record order, and splits the references into files.

    The sources go to `0`, the references to `1`, `2`, ..., and their origins to `places`.
    """
    with contextlib.ExitStack() as stack:
        names = [*map(str, range(1 + references)), "places"]
        *files, places = (stack.enter_context((folder / name).open("wb")) for name in names)
        pairs = heapq.merge(*map(_pairs, variants), key=lambda pair: pair.place)
        for place, of_record in itertools.groupby(pairs, lambda pair: pair.place):
            for source, target in _chosen(list(of_record)):
                targets = target.split(_BETWEEN_REFERENCES)
                targets += targets[:1] * (references - len(targets))  # repeats change no score
                texts = [source.split(_BETWEEN_REFERENCES)[0], *targets]
                for file, text in zip(files, texts, strict=True):
                    file.write(f"{text}\n".encode())
                places.write(np.array(place, np.uint32).tobytes())


def _chosen(pairs: list[_Pair]) -> list[tuple[str, str]]:
    """The best of one record's pairs: both sides must have text, and exact tags are preferred."""
    pairs = [pair for pair in pairs if pair.source and pair.target] or pairs[:1]
    best = max(pair.exact_sides for pair in pairs)
    return list(dict.fromkeys((p.source, p.target) for p in pairs if p.exact_sides == best))


def _pairs(files: _PairFiles) -> Iterator[_Pair]:
    place_N3 = np.memmap(files.places, np.uint32, "r").reshape(-1, 3)
    with files.source.open("rb") as sources, files.target.open("rb") as targets:
        for place_3, source, target in zip(np.asarray(place_N3), sources, targets, strict=True):
            texts = source[:-1].decode(), target[:-1].decode()
            yield _Pair(tuple(place_3.tolist()), *texts, files.exact_sides)
