"""TSV and CSV files, as programs and spreadsheets write them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gshard_moe.data.archives import read_chunks
from gshard_moe.data.columns import Hints, Record, find_columns, how_to_name
from gshard_moe.data.lines import LONGEST_LINE, raw_lines
from gshard_moe.errors import UserError

Row = tuple[int, list[str]]  # with its line number

_HEADER_ROWS = 10  # a title may stand above the header
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_FIELD = re.compile(rf"(?<![^\t\n]){_QUOTED.pattern}(?![^\t\r\n])")


def read_tsv(path: Path, hints: Hints) -> Iterator[Record]:
    return _records(path, hints, "\t")


def read_csv(path: Path, hints: Hints) -> Iterator[Record]:
    return _records(path, hints, ",;\t|")


def _records(path: Path, hints: Hints, delimiters: str) -> Iterator[Record]:
    start = list(itertools.islice(_lines(path), 5000))
    quoted = delimiters != "\t" or _quotes_fields(start)
    heads = {d: _head(start, path, d, quoted) for d in delimiters}
    # The right delimiter cuts the most rows into equally many cells.
    for delimiter in sorted(delimiters, key=lambda d: -_regularity(heads[d])):
        if found := _header(heads[delimiter], hints):
            break
    else:
        head = max(heads.values(), key=_regularity)
        for _ in _rows(iter(start[:200]), path, delimiters[0], quoted) if not head else ():
            pass  # raises what kept the first row from being read
        shown = " | ".join(head[0][1])[:80] if head else ""
        wanted = f"the columns {dict(hints.columns)}" if hints.columns else "its languages"
        raise UserError(
            f"{path} has no header that names {wanted}; it starts '{shown}'. {how_to_name()}"
        )

    skip, width, read = found
    for line, row in itertools.islice(_rows(_lines(path), path, delimiter, quoted), skip, None):
        if len(row) != width:
            if any(cell.strip() for cell in row[width:]):
                raise UserError(
                    f"{path}, line {line} has {len(row)} columns, not {width}. A text there "
                    f"may hold the delimiter {delimiter!r}: remove it, or quote the text in a CSV."
                )
            row += [""] * (width - len(row))
        yield read(row)


def _header(
    head: list[Row], hints: Hints
) -> tuple[int, int, Callable[[Sequence[str]], Record]] | None:
    """How many rows come before the data, how wide they are, and how to read one."""
    rows = [row for _, row in head]
    by_number = hints.columns and all(isinstance(c, int) for c in hints.columns.values())
    own = Hints({}, list(hints.columns)) if by_number else hints
    for i, row in enumerate(rows[: 1 if by_number else _HEADER_ROWS]):
        if (read := find_columns(row, rows[i + 1 :], own)) and (
            read := find_columns(row, rows[i + 1 :], hints)
        ):
            return i + 1, len(row), read
    widths = [len(row) for row in rows]
    width = max(widths, key=widths.count, default=0)
    read = find_columns([""] * width, rows, hints) if by_number else None
    return (0, width, read) if read else None


def _lines(path: Path) -> Iterator[str]:
    return itertools.chain.from_iterable(raw_lines(read_chunks(path), path))


def _rows(lines: Iterator[str], path: Path, delimiter: str, quoted: bool) -> Iterator[Row]:
    """The rows that are not empty."""
    if not quoted:
        yield from ((i, line.split(delimiter)) for i, line in enumerate(lines, 1) if line.strip())
        return
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    ended = (line.rstrip("\r").replace("\r", " ") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. In a quoted text, a quote is written twice."
        ) from None


def _head(start: list[str], path: Path, delimiter: str, quoted: bool) -> list[Row]:
    head: list[Row] = []
    try:
        head.extend(itertools.islice(_rows(iter(start), path, delimiter, quoted), 50))
    except UserError:
        return head  # the wrong delimiter, or else a fault that the full pass reports
    return head


def _regularity(head: list[Row]) -> int:
    widths = [len(row) for _, row in head if len(row) > 1]
    return max(map(widths.count, widths), default=0)


def _quotes_fields(start: list[str]) -> bool:
    """In a TSV a quote is text, unless a spreadsheet has plainly wrapped the fields in them."""
    text = "\n".join(start)
    if '"' in _QUOTED_FIELD.sub("", text):
        return False
    wraps_all = not _QUOTED_FIELD.sub("", text).strip() or all(
        cell.startswith('"') and len(cell) < 14 for cell in text.partition("\n")[0].split("\t")
    )
    return wraps_all or any('""' in field[1:-1] for field in _QUOTED_FIELD.findall(text))
