"""Finding the texts in rows that are objects, whose keys may differ from row to row."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gshard_moe.data.files.lines import LONGEST_LINE
from gshard_moe.data.formats.columns import (
    AMBIGUOUS_CODES,
    SAMPLE_ROWS,
    Hints,
    Record,
    RowReader,
    as_text,
    find_columns,
    how_to_name,
)
from gshard_moe.data.languages import spelled
from gshard_moe.errors import UserError

Object = Mapping[str, Any]

_NESTED = ("translation", "translations")
_MOST_SHAPES = 100_000  # different sets of keys


def read_objects(rows: Iterator[tuple[int, Any]], hints: Hints, place: str) -> Iterator[Record]:
    """`rows` are numbered, for messages."""
    start = list(itertools.islice(rows, SAMPLE_ROWS))
    read = None
    for number, row in itertools.chain(start, rows):
        try:
            read = read or _ObjectReader(hints, [row for _, row in start])
            record = read(row)
            text = "".join(record.values())
            if "\0" in text or len(text.encode()) > 4 * LONGEST_LINE:
                raise UserError("a text holds a NUL, or is far too long for a sentence.")
        except UnicodeError:
            raise UserError(f"{place} {number}: a text is not valid Unicode.") from None
        except UserError as error:
            raise UserError(f"{place} {number}: {error}") from None
        yield record


class _ObjectReader:
    def __init__(self, hints: Hints, sample: Sequence[Object]) -> None:
        """`sample` has the first rows."""
        self._hints = hints
        self._sample = sample
        self._readers: dict[tuple[str, ...], RowReader | None] = {}  # by the keys of a part
        if hints.by_number and sample:  # the order of keys may change from row to row
            first = next(iter(_parts(sample[0]).values()))
            if not hints.column_languages <= set(map(spelled, first)):
                raise UserError(f"Its columns have no order. {how_to_name(list(first))}")
        for row in sample:
            self._read(row)

    def __call__(self, row: Object) -> Record:
        record = self._read(row)
        if record is None and not any(self._readers.values()):
            keys = list(row)
            raise UserError(f"No languages among the keys {', '.join(keys)}. {how_to_name(keys)}")
        return record or {}

    def _read(self, row: Object) -> Record | None:
        for parent, part in _parts(row).items():
            if _has_parallel_lists(part):
                pairs = zip(part["language"], part["translation"], strict=True)
                return {spelled(as_text(language)): as_text(text) for language, text in pairs}
            shape = (parent, *part)
            if shape not in self._readers and len(self._readers) < _MOST_SHAPES:
                self._readers[shape] = self._new_reader(part, is_nested=bool(parent))
            if read := self._readers.get(shape):
                return read(list(part.values()))
        return None

    def _new_reader(self, part: Object, is_nested: bool) -> RowReader | None:
        columns, languages = self._hints
        if is_nested:  # among translations, `id` is Indonesian
            languages = [*languages, *AMBIGUOUS_CODES]
        if self._hints.by_number:  # keys have no order, so they must name the languages
            columns = {key: key for key in part if spelled(key) in self._hints.column_languages}
            if len(columns) < 2:
                return None
        sample = [[row.get(key) for key in part] for row in (part, *self._sample)]
        return find_columns(list(part), sample, Hints(columns, languages))


def _parts(row: Object) -> dict[str, Object]:
    """The objects that may hold the texts, by their key: nested ones, or else the row itself."""
    nested = {key: row[key] for key in _NESTED if isinstance(row.get(key), dict)}
    return nested or {"": row}


def _has_parallel_lists(part: Object) -> bool:
    """As in TFDS's `ted_multi_translate`."""
    return "translation" in part and not isinstance(part.get("language", ""), str)
