"""JSON Lines and Parquet: rows that are objects."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from gshard_moe.data.archives import SUFFIXES, read_chunks
from gshard_moe.data.cache import cached
from gshard_moe.data.columns import Hints, ObjectReader, Record
from gshard_moe.data.lines import LONGEST_LINE, file_stamp, raw_lines
from gshard_moe.errors import UserError


def read_jsonl(path: Path, hints: Hints) -> Iterator[Record]:
    read = ObjectReader(hints)
    lines = itertools.chain.from_iterable(raw_lines(read_chunks(path), path))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line.lstrip("\ufeff"))
            if not isinstance(row, dict):
                raise ValueError("not an object")
            record = read(row)
            if "\\ud" in line or "\\uD" in line or "\\u0000" in line:
                "".join(record.values()).replace("\0", "\ud800").encode()
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        except UnicodeEncodeError:
            raise UserError(f"{path}, line {number}: a \\u escape is not valid text.") from None
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(
                f"{path}, line {number}: {reason}. Each line must be one JSON object."
            ) from None
        yield record


def read_parquet(path: Path, hints: Hints) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} needs PyArrow. Install it: pip install '.[parquet]'") from None
    read, number = ObjectReader(hints), 0
    try:
        with _seekable(path).open("rb") as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(4096):
                for row in batch.to_pylist():
                    number += 1
                    record = read(row)
                    if max(map(len, record.values()), default=0) > LONGEST_LINE:
                        raise UserError(f"a text has over {LONGEST_LINE:,} characters.")
                    yield record
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path}{f', row {number}' if number else ''}: {error}"
        ) from None


def _seekable(path: Path) -> Path:
    def unpack(folder: Path) -> None:
        with (folder / "file").open("wb") as file:
            file.writelines(read_chunks(path))

    packed = path.suffix.lower() in SUFFIXES
    return cached("unpacked", file_stamp(path), unpack) / "file" if packed else path
