"""Sources made of records, each with a text in several languages.

One pass over the records stages line-aligned text for each pair of languages.
"""

import functools
import heapq
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gshard_moe.config import Direction
from gshard_moe.config.data import ANY_LANGUAGE
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.lines import INVALID, LONGEST_LINE, NOT_UNICODE, Skip, one_line_each
from gshard_moe.data.files.staging import Draft, Piece, Recipe, Staged, stage
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.readers import OpenSource, Reading, SkippedRows
from gshard_moe.data.languages import base_language, is_same_tag, spelled, variants
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import UserError

log = logging.getLogger(__name__)

# (what to call for a bad row, if they are skipped) -> each file's reading and its records
Readings = Callable[[Skip | None], Iterable[tuple[Reading, Iterable[Record]]]]

_BETWEEN_REFERENCES = "\x1e"  # no line of text holds it
_BUFFERED_PAIRS = 100_000
_BAD_ROWS = "bad"


class Portion(NamedTuple):
    """The records that one worker reads: those of a file, of a part of one, or of several."""

    key: Any  # must change whenever the records do
    readings: Readings
    size: float = 0  # in bytes
    files: Sequence[File] = ()


class _Index(NamedTuple):
    """What the pass over one portion found. Pair i is in the pieces `i.0` and `i.1`."""

    names: list[str]  # of the files that were read
    references: dict[str, int]  # for each language, the most texts that one record has
    pairs: list[list[str]]
    records: int
    skipped: int
    unused: int  # records without text in any wanted direction
    other_columns: list[str]
    advice: str
    has_inline_markup: bool


class _PairPieces(NamedTuple):
    source: Piece
    target: Piece
    exact_sides: int  # those whose tag is the language itself, and no variant of it


class _Extract:
    """The text that was extracted from one portion."""

    def __init__(self, staged: Staged) -> None:
        self.index = index = _Index(*staged.summary)
        self.first_line = staged.lines_before - staged.recipe.head_lines
        self.key, self._staged = staged.recipe.key, staged
        labels = set(staged.labels)
        self.numbers = {tuple(own): i for i, own in enumerate(index.pairs) if f"{i}.0" in labels}

    def pieces(self, direction: Direction, pairs: Sequence[tuple[str, str]]) -> list[_PairPieces]:
        """For those `pairs` of tags that it has."""
        found = []
        for pair in pairs:
            if (stored := tuple(sorted(pair))) in self.numbers:
                labels = (f"{self.numbers[stored]}.{stored.index(tag)}" for tag in pair)
                source, target = map(self._piece, labels)
                found.append(_PairPieces(source, target, sum(map(is_same_tag, direction, pair))))
        return found

    def bad_rows(self) -> Iterator[dict[str, Any]]:
        for lines, _ in self._piece(_BAD_ROWS).read() if self.index.skipped else ():
            for file, line, reason in map(json.loads, lines):
                yield {"file": file, "line": self.first_line + line, "reason": reason}

    def _piece(self, label: str) -> Piece:
        return self._staged.piece(label, self.index.names, self.first_line)


class RecordReader(OpenSource):
    def __init__(
        self,
        name: str,
        parts: Sequence[Sequence[Portion]],
        directions: Sequence[str],
        space: Workspace,
        lenient: bool = False,
    ) -> None:
        """Reads the portions of each file. `directions` may contain `xx`."""
        super().__init__(space)
        self._name = name
        patterns = sorted({Direction(*sorted(Direction.parse(text))) for text in directions})

        def recipe(portion: Portion) -> Recipe:
            write = functools.partial(_write_pairs, portion.readings, patterns, lenient)
            return Recipe([portion.key, patterns, lenient], write, portion.size, portion.files)

        recipes = [recipe(portion) for part in parts for portion in part]
        self._extracts = list(map(_Extract, stage(space, recipes)))
        remaining = iter(self._extracts)
        self._parts = [list(itertools.islice(remaining, len(part))) for part in parts]
        self._references: dict[str, int] = {}
        for extract in self._extracts:
            index = extract.index
            rows = index.records + index.skipped
            self.skipped[extract.key] = SkippedRows(rows, index.skipped, extract.bad_rows)
            self.left_out |= dict.fromkeys(index.other_columns, "no language")
            for tag, count in index.references.items():
                self._references[tag] = max(count, self._references.get(tag, 1))

    def languages(self) -> set[str]:
        return set(self._references)

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        tags, asked = self.languages(), set(itertools.chain(*directions))
        own = {name: variants(name, tags, asked) for name in asked}
        found = {}
        for direction in directions:
            if files := self._files(direction, own[direction.source], own[direction.target]):
                found[direction] = files
        if found and (unused := sum(extract.index.unused for extract in self._extracts)):
            log.info(
                "%s: %d records have no text in any direction that is used", self._name, unused
            )
        return found

    def why_not(self, direction: Direction) -> str:
        if tags := sorted(self.languages()):
            return f"its languages are {', '.join(tags)}"
        first = next((row for rows in self.skipped.values() for row in rows.read()), None)
        if first:
            return f"all its rows are bad, and the first {first['reason']}"
        return "it holds no text"

    def _files(
        self, direction: Direction, sources: list[str], targets: list[str]
    ) -> list[TextFile]:
        """`sources` and `targets` are the tags that serve each language, as en-GB serves en."""
        stored = set().union(*(extract.numbers for extract in self._extracts))
        candidates = itertools.product(sources, targets)
        pairs = [pair for pair in candidates if tuple(sorted(pair)) in stored]
        found = {own: pieces for own in self._extracts if (pieces := own.pieces(direction, pairs))}
        if not found:
            return []
        sides = {own: list(first[:2]) for own, (first, *_) in found.items()}
        references = max(self._references[target] for _, target in pairs)
        if len(pairs) > 1 or max(map(self._references.__getitem__, pairs[0])) > 1:
            sides = dict(zip(found, self._merged(list(found.values()), references), strict=True))
        parts = [kept for part in self._parts if (kept := [sides[x] for x in part if x in sides])]
        advice = next(filter(None, (own.index.advice for own in found)), "")
        has_markup = any(own.index.has_inline_markup for own in found)
        return [
            TextFile(
                self._name, [[own[i] for own in part] for part in parts], True, advice, has_markup
            )
            for i in range(1 + references)
        ]

    def _merged(self, found: Sequence[Sequence[_PairPieces]], references: int) -> list[list[Piece]]:
        def recipe(own: Sequence[_PairPieces]) -> Recipe:
            key = [[(x.source.address, x.target.address, x.exact_sides) for x in own], references]
            size = 200 * sum(pair.source.lines for pair in own)
            return Recipe(key, functools.partial(_merge, own, references), size)

        made = stage(self.space, list(map(recipe, found)))
        return [
            [own.piece(label, first.source.names, first.source.first_line) for label in own.labels]
            for own, (first, *_) in zip(made, found, strict=True)
        ]


def _write_pairs(
    readings: Readings, patterns: Sequence[Direction], lenient: bool, draft: Draft
) -> _Index:
    """Stages aligned text for every two languages that might serve one of `patterns`."""
    writer = _Writer(patterns, draft)
    done: list[Reading] = []
    for reading, records in readings(writer.skip if lenient else None):
        writer.add(records, reading, len(done))
        done.append(reading)
    writer.flush()
    return _Index(
        names=[reading.name for reading in done],
        references=writer.references,
        pairs=list(map(list, writer.buffers)),
        records=writer.records,
        skipped=sum(reading.skipped for reading in done),
        unused=writer.unused,
        other_columns=sorted(set().union(*(reading.other_columns for reading in done))),
        advice=next((reading.advice for reading in done if reading.advice), ""),
        has_inline_markup=any(reading.has_inline_markup for reading in done),
    )


class _Writer:
    """Collects the pairs of all languages, and writes a block for each when it has enough."""

    def __init__(self, patterns: Sequence[Direction], draft: Draft) -> None:
        self.references: dict[str, int] = {}
        # Five items for each pair: its two texts, its record number, file number and line.
        self.buffers: dict[tuple[str, str], list[Any]] = {}
        self.records = self.unused = self._buffered = 0
        self._patterns = {tuple(map(base_language, pattern)) for pattern in patterns}
        self._draft = draft
        self._bad_rows: list[str] = []
        self._plan = functools.lru_cache(10_000)(self._new_plan)

    def add(self, records: Iterable[Record], reading: Reading, file_number: int) -> None:
        for number, record in enumerate(records, 1):
            if reading.is_in_head or (texts := self._texts(record, reading)) is None:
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

    def skip(self, file: str, line: int, reason: str) -> None:
        self._bad_rows.append(json.dumps([file, line, reason]))
        if len(self._bad_rows) >= _BUFFERED_PAIRS:  # a file in the wrong format has millions
            self.flush()

    def flush(self) -> None:
        for i, (pair, buffer) in enumerate(self.buffers.items()):
            if not buffer:
                continue
            place_N3 = np.array([buffer[k::5] for k in (2, 3, 4)], np.uint32).T
            for side in 0, 1:
                lines = _as_lines(buffer[side::5], self.references[pair[side]])
                self._draft[f"{i}.{side}"].add(lines, place_N3)
            buffer.clear()
        if self._bad_rows:
            self._draft[_BAD_ROWS].add(self._bad_rows)
        self._buffered, self._bad_rows = 0, []

    def _texts(self, record: Any, reading: Reading) -> list[Any] | None:
        """The record's texts, or None for a bad row that is skipped."""
        try:
            texts = list(record.values())
            whole = "".join(texts)
        except (AttributeError, TypeError):
            texts = self._with_references(record, reading)
            whole = "".join(map("".join, texts))
        if len(whole) > LONGEST_LINE and max(len("".join(text)) for text in texts) > LONGEST_LINE:
            place = f"{reading.name}, {reading.unit} {reading.line}"
            raise UserError(f"{place} has over {LONGEST_LINE:,} characters of text.")
        try:
            is_valid = b"\0" not in whole.encode()
        except UnicodeError:
            is_valid = False
        if is_valid and not (reading.is_lenient and INVALID in whole + "".join(record)):
            return texts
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


def _merge(variants: Sequence[_PairPieces], references: int, draft: Draft) -> None:
    """Merges regional variants in record order, and gives each reference a piece of its own."""

    def rows() -> Iterator[tuple[Any, ...]]:
        pairs = heapq.merge(*map(_pairs, variants), key=lambda pair: pair.place)
        for place, of_record in itertools.groupby(pairs, lambda pair: pair.place):
            for source, target in _chosen(list(of_record)):
                targets = target.split(_BETWEEN_REFERENCES)
                targets += targets[:1] * (references - len(targets))  # repeats change no score
                yield place, source.split(_BETWEEN_REFERENCES)[0], *targets

    remaining = rows()
    while block := list(itertools.islice(remaining, _BUFFERED_PAIRS)):
        places, *sides = zip(*block, strict=True)
        for i, lines in enumerate(sides):
            draft[str(i)].add(lines, np.array(places))


def _chosen(pairs: list[_Pair]) -> list[tuple[str, str]]:
    """The best of one record's pairs: both sides must have text, and exact tags are preferred."""
    pairs = [pair for pair in pairs if pair.source and pair.target] or pairs[:1]
    best = max(pair.exact_sides for pair in pairs)
    return list(dict.fromkeys((p.source, p.target) for p in pairs if p.exact_sides == best))


def _pairs(pieces: _PairPieces) -> Iterator[_Pair]:
    for (sources, place_N3), (targets, _) in zip(
        pieces.source.read(), pieces.target.read(), strict=True
    ):
        for place, source, target in zip(place_N3.tolist(), sources, targets, strict=True):
            yield _Pair(tuple(place), source, target, pieces.exact_sides)
