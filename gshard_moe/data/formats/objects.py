"""JSON Lines and Parquet: rows that are objects."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gshard_moe.cache import cached
from gshard_moe.data.files.archives import SUFFIXES, read_chunks
from gshard_moe.data.files.lines import file_stamp
from gshard_moe.data.formats.columns import Record
from gshard_moe.data.formats.object_rows import read_objects
from gshard_moe.data.formats.readers import SourceFile, register_reader
from gshard_moe.errors import UserError


@register_reader("jsonl")
def read_jsonl(file: SourceFile) -> Iterator[Record]:
    return read_objects(_json_rows(file), file.hints, f"{file.path}, line")


def _json_rows(file: SourceFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := json.loads(line.lstrip("\ufeff")), dict):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(
                f"{file.path}, line {number}: {reason}. Each line must be one JSON object."
            ) from None
        yield number, row


@register_reader("parquet")
def read_parquet(file: SourceFile) -> Iterator[Record]:
    path = file.path
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} needs PyArrow. Install it: pip install '.[parquet]'") from None
    try:
        with _seekable(path).open("rb") as stream:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(4096)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from read_objects(enumerate(rows, 1), file.hints, f"{path}, row")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _seekable(path: Path) -> Path:
    def unpack(folder: Path) -> None:
        with (folder / "file").open("wb") as file:
            file.writelines(read_chunks(path))

    packed = path.suffix.lower() in SUFFIXES
    return cached("unpacked", file_stamp(path), unpack) / "file" if packed else path
