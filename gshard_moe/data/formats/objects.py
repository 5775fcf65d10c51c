"""JSON and Parquet: rows that are objects."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from gshard_moe.data.files.bad_rows import NOT_UNICODE
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.json_list import list_items
from gshard_moe.data.formats.object_rows import read_objects
from gshard_moe.data.formats.readers import Reading, SourceFile, register_reader
from gshard_moe.errors import UserError

_JSON_FORMS = "The file must have one object on each line, or be one list of objects."


@register_reader("json")
@register_reader("jsonl")
def read_json(file: SourceFile) -> Iterator[Record]:
    is_list = next(filter(str.strip, file.text()), "").lstrip().startswith("[")
    return read_objects(list_items(file) if is_list else _json_lines(file), file.hints, file)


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
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(
            f"{file.name} needs PyArrow. Install it: pip install '.[parquet]'"
        ) from None
    file.unit = "row"
    try:
        with file.open() as stream:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(4096, use_threads=False)
            yield from read_objects(_parquet_rows(batches, file), file.hints, file)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {file.name}: {error}") from None


def _parquet_rows(batches: Iterator[Any], reading: Reading) -> Iterator[Any]:
    rows = itertools.chain.from_iterable(map(_as_objects, batches))
    for reading.line, row in enumerate(rows, 1):
        if row is None:
            reading.bad_row(NOT_UNICODE)
        else:
            yield row


def _as_objects(batch: Any) -> list[Any]:
    """With None for a row that is not valid Unicode."""
    try:
        return batch.to_pylist()
    except UnicodeError:
        if len(batch) == 1:
            return [None]
        half = len(batch) // 2
        return _as_objects(batch[:half]) + _as_objects(batch[half:])
