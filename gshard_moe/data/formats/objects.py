"""JSON Lines and Parquet: rows that are objects."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gshard_moe.cache import cached
from gshard_moe.data.files.archives import SUFFIXES, read_chunks
from gshard_moe.data.files.lines import LONGEST_LINE, file_stamp, raw_lines
from gshard_moe.data.formats.columns import SAMPLE_ROWS, Hints, ObjectReader, Record
from gshard_moe.errors import UserError


def read_jsonl(path: Path, hints: Hints) -> Iterator[Record]:
    return read_objects(_json_rows(path), hints, f"{path}, line")


def read_objects(rows: Iterator[tuple[int, Any]], hints: Hints, place: str) -> Iterator[Record]:
    """`rows` are numbered, for messages."""
    start = list(itertools.islice(rows, SAMPLE_ROWS))
    read = None
    for number, row in itertools.chain(start, rows):
        try:
            read = read or ObjectReader(hints, [row for _, row in start])
            record = read(row)
            text = "".join(record.values())
            if "\0" in text or len(text.encode()) > 4 * LONGEST_LINE:
                raise UserError("a text holds a NUL, or is far too long for a sentence.")
        except UnicodeError:
            raise UserError(f"{place} {number}: a text is not valid Unicode.") from None
        except UserError as error:
            raise UserError(f"{place} {number}: {error}") from None
        yield record


def _json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    lines = itertools.chain.from_iterable(raw_lines(read_chunks(path), path))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := json.loads(line.lstrip("\ufeff")), dict):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(
                f"{path}, line {number}: {reason}. Each line must be one JSON object."
            ) from None
        yield number, row


def read_parquet(path: Path, hints: Hints) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} needs PyArrow. Install it: pip install '.[parquet]'") from None
    try:
        with _seekable(path).open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(4096)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from read_objects(enumerate(rows, 1), hints, f"{path}, row")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _seekable(path: Path) -> Path:
    def unpack(folder: Path) -> None:
        with (folder / "file").open("wb") as file:
            file.writelines(read_chunks(path))

    packed = path.suffix.lower() in SUFFIXES
    return cached("unpacked", file_stamp(path), unpack) / "file" if packed else path
