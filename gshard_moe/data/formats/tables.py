"""TSV and CSV files, as programs and spreadsheets write them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gshard_moe.data.files.lines import LONGEST_LINE
from gshard_moe.data.formats.columns import (
    SAMPLE_ROWS,
    Hints,
    Record,
    RowReader,
    find_columns,
    how_to_name,
    is_header,
)
from gshard_moe.data.formats.readers import SourceFile, register_reader
from gshard_moe.data.languages import is_language
from gshard_moe.errors import UserError

Row = tuple[int, list[str]]  # with its line number

_HEADER_ROWS = 10  # a title may stand above the header
_LONGEST_QUOTED = 20_000  # characters of a row that spans lines
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_FIELD = re.compile(rf"(?<![^\t\n]){_QUOTED.pattern}(?![^\t\r\n])")


@register_reader("tsv")
def read_tsv(file: SourceFile) -> Iterable[Record]:
    has_tabs = any("\t" in line for line in itertools.islice(file.lines(), SAMPLE_ROWS))
    return _records(file, "\t") if has_tabs else read_csv(file)


@register_reader("csv")
def read_csv(file: SourceFile) -> Iterator[Record]:
    return _records(file, "\t;|,")  # in a tie, the comma is the likeliest to be text


def _records(file: SourceFile, delimiters: str) -> Iterator[Record]:
    path, hints = file.path, file.hints
    start = list(itertools.islice(file.lines(), 1000))
    quoted = delimiters != "\t" or _quotes_fields(file.lines())
    heads = {d: _head(start, path, d, quoted) for d in delimiters}
    # The right delimiter cuts the most rows into equally many cells.
    for delimiter in sorted(delimiters, key=lambda d: -_regularity(heads[d])):
        if found := _header(heads[delimiter], hints):
            break
    else:
        head = max(heads.values(), key=_regularity)
        for _ in _rows(iter(start), path, delimiters[-1], quoted) if not head else ():
            pass  # raises what kept the first row from being read
        shown = " | ".join(head[0][1])[:80] if head else ""
        wanted = f"the columns {dict(hints.columns)}" if hints.columns else "its languages"
        raise UserError(
            f"{path} has no header that names {wanted}; it starts '{shown}'. {how_to_name()}"
        )

    skip, width, read = found
    for line, row in itertools.islice(_rows(file.lines(), path, delimiter, quoted), skip, None):
        if len(row) != width:
            if any(cell.strip() for cell in row[width:]):
                raise UserError(
                    f"{path}, line {line} has {len(row)} columns, not {width}. A text there "
                    f"may hold the delimiter {delimiter!r}: remove it, or quote the text in a CSV."
                )
            row += [""] * (width - len(row))
        yield read(row)


def _header(head: list[Row], hints: Hints) -> tuple[int, int, RowReader] | None:
    """How many rows come before the data, how wide they are, and how to read one."""
    rows = [row for _, row in head]
    for i, row in enumerate(rows[:_HEADER_ROWS]):
        if hints.by_number and not is_header(row, hints):
            continue
        if read := find_columns(row, rows[i + 1 :], hints):
            return i + 1, len(row), read
    widths = [len(row) for row in rows]
    width = max(widths, key=widths.count, default=0)
    read = find_columns([""] * width, rows, hints) if hints.by_number else None
    return (0, width, read) if read else None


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
        head.extend(itertools.islice(_rows(iter(start), path, delimiter, quoted), SAMPLE_ROWS))
    except UserError:
        return head  # the wrong delimiter, or else a fault that the full pass reports
    return head


def _regularity(head: list[Row]) -> int:
    widths = [len(row) for _, row in head if len(row) > 1]
    return max(map(widths.count, widths), default=0)


def _quotes_fields(lines: Iterator[str]) -> bool:
    """In a TSV a quote is text, unless a spreadsheet has plainly wrapped fields in all of them."""
    plainly, row = False, ""
    for i, line in enumerate(lines):
        if not row and '"' not in line:
            continue
        row += f"{line}\n"
        if row.count('"') % 2 and len(row) < _LONGEST_QUOTED:
            continue  # the field goes on in the next line
        rest, fields = _QUOTED_FIELD.sub("", row), _QUOTED_FIELD.findall(row)
        if '"' in rest:
            return False
        plainly |= not i and not rest.strip() and all(is_language(f[1:-1]) for f in fields[-2:])
        plainly |= any('""' in f[1:-1] or ("\n" in f and "\t" not in f) for f in fields)
        row = ""
    return plainly and not row
