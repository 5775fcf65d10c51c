"""JSON and Parquet: rows that are objects, whose keys may differ from row to row."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import ijson

from gshard_moe.data.files import archives
from gshard_moe.data.files.lines import INVALID, LONGEST_LINE, NOT_UNICODE
from gshard_moe.data.formats.columns import (
    AMBIGUOUS_CODES,
    SAMPLE_ROWS,
    Hints,
    NoText,
    Record,
    RowReader,
    as_text,
    find_columns,
    how_to_name,
)
from gshard_moe.data.formats.readers import Reading, SourceFile, register_reader
from gshard_moe.data.languages import spelled
from gshard_moe.errors import UserError

_JSON_FORMS = "The file must have one object on each line, or be one list of objects."
_DEEPEST = 100  # levels of lists and objects
_LONGEST_STRING = 16 * LONGEST_LINE  # characters, of which an escaped one takes up to twelve

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UP_TO_LAST_STRING = re.compile(rf'(?:[^"]*+{_STRING})*+', re.DOTALL)
# ijson's parser crashes the process on an integer that has more digits than Python converts.
_STRING_OR_NAN = re.compile(rf"{_STRING}|NaN|-?Infinity|-?\d{{640,}}", re.DOTALL)
_CONTROL_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x20)}
# An escaped backslash, a surrogate pair, or (in the group) half of a pair.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)

Object = Mapping[str, Any]

_NESTED = ("translation", "translations")
_MOST_SHAPES = 100_000  # different sets of keys


@register_reader("json")
@register_reader("jsonl")
def read_json(file: SourceFile) -> Iterator[Record]:
    is_list = next(filter(str.strip, file.text()), "").lstrip().startswith("[")
    rows = _list_items(file) if is_list else _json_lines(file)
    return read_objects(rows, file.hints, file)


def _list_items(file: SourceFile) -> Iterator[Any]:
    """A syntax error cannot be skipped, because nothing tells where the broken item ends."""
    file.require_whole()
    file.unit, number = "item", 0
    events = ijson.basic_parse(ijson.from_iter(_standard_json(file)))
    try:
        for number, item in enumerate(_items(events), 1):
            file.line = number
            yield item
    except UserError:
        raise
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"{file.name}, item {number + 1} is broken JSON ({_reason(error)}). {_JSON_FORMS}"
        ) from None


def _reason(error: Exception) -> str:
    if not isinstance(error, ijson.JSONError):
        return "a number is too large"
    message = error.args[0]
    if isinstance(message, bytes):  # when its excerpt of the file cuts through a character
        message = message.decode(errors="replace")
    return message.partition("\n")[0].rstrip(".")


def _items(events: Iterator[tuple[str, Any]]) -> Iterator[Any]:
    """Like `ijson.items`, whose memory grows with the square of the depth and has no limit."""
    next(events)  # the start of the list
    builder, depth = ijson.ObjectBuilder(), 0
    for event, value in events:
        if event in ("start_map", "start_array"):
            depth += 1
        elif event in ("end_map", "end_array"):
            depth -= 1
        if depth > _DEEPEST:
            raise ijson.JSONError("too deep")
        if depth >= 0:  # otherwise the list has ended, and ijson checks that nothing follows
            builder.event(event, value)
        if depth == 0:
            yield builder.value
            builder = ijson.ObjectBuilder()


def _standard_json(file: SourceFile) -> Iterator[bytes]:
    """The file in pieces that end between strings, rewritten so that ijson accepts them."""
    rest = ""
    for piece in file.text():
        text = rest + piece
        end = _UP_TO_LAST_STRING.match(text).end()  # type: ignore[union-attr]
        if end:
            yield _STRING_OR_NAN.sub(_standard_token, text[:end]).encode()
        rest = text[end:]
        if len(rest) > _LONGEST_STRING:
            raise ijson.JSONError("too long")
    tail, quote, _ = rest.partition('"')
    yield f"{_STRING_OR_NAN.sub(_standard_token, tail)} ".encode()  # never empty, which means EOF
    if quote:
        raise ijson.JSONError("a string is not closed")


def _standard_token(match: re.Match[str]) -> str:
    """Real files hold Python's NaN for a missing value, and raw tabs and line ends in strings."""
    token = match[0]
    if not token.startswith('"'):
        return "null"
    if "\\ud" in token or "\\uD" in token:
        # ijson would turn half a surrogate pair into "?". A NUL makes it a bad row instead.
        token = _ESCAPE.sub(lambda escape: r"\u0000" if escape[1] else escape[0], token)
    return token if token.isprintable() else token.translate(_CONTROL_ESCAPES)


def _json_lines(file: SourceFile) -> Iterator[Any]:
    for line in filter(str.strip, file.lines()):
        if line.strip() == "{" and file.line == 1:
            raise UserError(f"{file.name} holds an object over many lines. {_JSON_FORMS}")
        try:
            yield json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            file.bad_row(f"is broken JSON ({getattr(error, 'msg', 'too deep')})", _JSON_FORMS)


@register_reader("parquet")
def read_parquet(file: SourceFile) -> Iterator[Record]:
    return read_row_groups(None, file)


def read_row_groups(groups: range | None, file: SourceFile) -> Iterator[Record]:
    file.unit = "row"
    with _parquet_file(file.name, file.open()) as table:
        before = sum(
            table.metadata.row_group(i).num_rows for i in range(groups[0] if groups else 0)
        )
        batches = table.iter_batches(4096, groups, use_threads=False)
        yield from read_objects(_parquet_rows(batches, before, file), file.hints, file)


def row_group_runs(file: archives.File) -> list[range]:
    """Cuts a large Parquet file into runs of row groups, each for one worker."""
    with _parquet_file(file.name, file.open()) as table:
        count = table.num_row_groups
    step = max(int(count * archives.PIECE_BYTES / file.size), 1)
    return [range(first, min(first + step, count)) for first in range(0, count, step)]


@contextlib.contextmanager
def _parquet_file(name: str, opening: contextlib.AbstractContextManager[Any]) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{name} needs PyArrow. Install it: pip install '.[parquet]'") from None
    try:
        with opening as stream:
            yield pyarrow.parquet.ParquetFile(stream)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {name}: {error}") from None


def _parquet_rows(batches: Iterator[Any], before: int, reading: Reading) -> Iterator[Any]:
    rows = itertools.chain.from_iterable(map(_as_objects, batches))
    for reading.line, row in enumerate(rows, before + 1):
        if row is None:
            reading.bad_row(NOT_UNICODE)
        else:
            yield row


def _as_objects(batch: Any) -> list[Any]:
    """The rows of a Parquet batch, with None for one that is not valid Unicode."""
    try:
        return batch.to_pylist()
    except UnicodeError:
        if len(batch) == 1:
            return [None]
        half = len(batch) // 2
        return _as_objects(batch[:half]) + _as_objects(batch[half:])


def read_objects(rows: Iterable[Any], hints: Hints, reading: Reading) -> Iterator[Record]:
    """Turns objects into records. Iterating over `rows` must keep `reading.line` up to date."""
    objects = _objects(rows, reading)
    start = list(itertools.islice(objects, SAMPLE_ROWS))
    read = None
    for reading.line, row in itertools.chain(start, objects):
        try:
            read = read or _ObjectReader(hints, [row for _, row in start], reading.other_columns)
            record = read(row)
        except UserError as error:
            raise UserError(f"{reading.name}, {reading.unit} {reading.line}: {error}") from None
        except (UnicodeError, NoText) as error:
            reading.bad_row(str(error) if isinstance(error, NoText) else NOT_UNICODE)
        else:
            yield record


def _objects(rows: Iterable[Any], reading: Reading) -> Iterator[tuple[int, Object]]:
    for row in rows:
        if not isinstance(row, dict):
            reading.bad_row("is not an object", 'A row looks like {"de": "Hallo", "en": "Hello"}.')
        elif reading.is_lenient and INVALID in "".join(itertools.chain(row, *_parts(row).values())):
            reading.bad_row(NOT_UNICODE)
        else:
            yield reading.line, row


class _ObjectReader:
    def __init__(self, hints: Hints, sample: Sequence[Object], other_keys: set[str]) -> None:
        """`sample` has the first rows. The keys that are not read are added to `other_keys`."""
        self._hints = hints
        self._other_keys = other_keys
        self._sample = sample
        self._readers: dict[tuple[str, ...], RowReader | None] = {}  # by the keys of a part
        if hints.by_number and sample:  # the order of keys may change from row to row
            first = next(iter(_parts(sample[0]).values()))
            if not hints.column_languages <= set(map(spelled, first)):
                raise UserError(f"Its columns have no order. {how_to_name(list(first))}")
        for row in sample:
            with contextlib.suppress(UnicodeError, NoText):  # reported when its turn comes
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
                return _from_parallel_lists(part["language"], part["translation"])
            shape = (parent, *part)
            if shape not in self._readers and len(self._readers) < _MOST_SHAPES:
                self._readers[shape] = self._new_reader(part, is_nested=bool(parent))
            if reader := self._readers.get(shape):
                return reader.read(list(part.values()))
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
        if reader := find_columns(list(part), sample, Hints(columns, languages)):
            self._other_keys.update(key for i, key in enumerate(part) if i not in reader.used)
        return reader


def _parts(row: Object) -> dict[str, Object]:
    """The objects that may hold the texts, by their key: nested ones, or else the row itself."""
    nested = {key: row[key] for key in _NESTED if isinstance(row.get(key), dict)}
    return nested or {"": row}


def _has_parallel_lists(part: Object) -> bool:
    """Whether it has a list of languages and one of texts, as `ted_multi_translate` does."""
    return "translation" in part and not isinstance(part.get("language", ""), str)


def _from_parallel_lists(languages: Any, texts: Any) -> Record:
    try:
        pairs = list(zip(languages, texts, strict=True))
    except (TypeError, ValueError):
        raise NoText("has not one translation for each language") from None
    return {spelled(as_text(language)): as_text(text) for language, text in pairs}
