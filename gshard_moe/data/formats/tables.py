"""TSV and CSV files, as programs and spreadsheets write them, and the ` ||| ` of word aligners."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gshard_moe.data.files.contents import Contents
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
from gshard_moe.data.formats.table_rows import Row, plain_rows, quoted_rows, quotes_fields
from gshard_moe.errors import UserError

_HEADER_ROWS = 10  # a title may stand above the header
_BARS = "|||"


class _Layout(NamedTuple):
    skip: int  # the rows before the data
    names: list[str]  # empty texts if there is no header
    reader: RowReader


@register_reader("tsv")
def read_tsv(file: SourceFile) -> Iterable[Record]:
    start = list(itertools.islice(file.lines(), SAMPLE_ROWS))
    tabs, bars = (sum(mark in line for line in start) for mark in ("\t", _BARS))
    return _records(file, ["\t"]) if tabs and tabs >= bars else read_csv(file)


@register_reader("csv")
def read_csv(file: SourceFile) -> Iterator[Record]:
    return _records(file, [_BARS, *"\t;|,"])  # in a tie, the comma is the likeliest to be text


def _records(file: SourceFile, delimiters: Sequence[str]) -> Iterator[Record]:
    hints = file.hints
    start = list(itertools.islice(file.lines(), 1000))
    is_plain_tsv = len(delimiters) == 1 and not quotes_fields(file.lines())

    def refuse(line: int, error: csv.Error) -> None:
        file.line = line
        file.bad_row(f"has a stray quote ({error})", "In a quoted text, a quote is written twice.")

    def rows(lines: Iterable[str], delimiter: str, is_trial: bool = False) -> Iterator[Row]:
        if is_plain_tsv or delimiter == _BARS:
            return plain_rows(lines, delimiter)
        return quoted_rows(lines, delimiter, (lambda *_: None) if is_trial else refuse)

    heads = {d: list(itertools.islice(rows(start, d, True), SAMPLE_ROWS)) for d in delimiters}
    if 2 * _regularity(heads.get(_BARS, [])) > len(heads.get(_BARS, [])):  # which is never text
        delimiters = [_BARS]
    # The right delimiter cuts the most rows into equally many cells.
    for delimiter in sorted(delimiters, key=lambda d: -_regularity(heads[d])):
        if layout := _layout(heads[delimiter], hints):
            break
    else:
        next(rows(start, delimiters[-1]), None)  # raises what keeps the first row from being read
        head = max(heads.values(), key=_regularity)
        shown = " | ".join(head[0][1])[:80] if head else ""
        wanted = f"the columns {dict(hints.columns)}" if hints.columns else "its languages"
        raise UserError(
            f"{file.name} has no header that names {wanted}; it starts '{shown}'. {how_to_name()}"
        )

    skip, names, (read, used) = layout
    width = len(names)
    file.other_columns |= {name.strip() for i, name in enumerate(names) if i not in used} - {""}
    file.advice = _advice([row for _, row in heads[delimiter][skip:]], width, hints)
    for line, row in itertools.islice(rows(file.lines(), delimiter), skip, None):
        file.line = line  # where the row starts
        if len(row) != width:
            if any(cell.strip() for cell in row[width:]):
                file.bad_row(
                    f"has {len(row)} columns, not {width}",
                    f"A text there may hold the delimiter {delimiter!r}: remove it, or quote the "
                    "text in a CSV.",
                )
                continue
            row += [""] * (width - len(row))
        yield read(row)


def _layout(head: list[Row], hints: Hints) -> _Layout | None:
    rows = [row for _, row in head]
    for i, row in enumerate(rows[:_HEADER_ROWS]):
        if hints.by_number and not is_header(row, hints):
            continue
        if reader := find_columns(row, rows[i + 1 :], hints):
            return _Layout(i + 1, row, reader)
    widths = [len(row) for row in rows]
    names = [""] * max(widths, key=widths.count, default=0)
    reader = find_columns(names, rows, hints) if hints.by_number else None
    return _Layout(0, names, reader) if reader else None


def _regularity(head: list[Row]) -> int:
    widths = [len(row) for _, row in head if len(row) > 1]
    return max(map(widths.count, widths), default=0)


def _advice(rows: list[list[str]], width: int, hints: Hints) -> str:
    """The `columns` that would give the configured languages the columns with sentences."""
    cells = ([row[i].strip() for row in rows if len(row) == width] for i in range(width))
    columns = [Contents.of(list(filter(None, column))) for column in cells]
    places = [
        i
        for i, own in enumerate(columns)
        if own.distinct > 1 and not own.is_numbers and not any(map(own.is_labels_for, columns))
    ]
    languages = list(hints.columns)
    if not languages or len(places) < len(languages):
        return ""
    chosen = dict(zip(places, languages, strict=False))
    listed = ", ".join(chosen.get(i, "null") for i in range(max(chosen) + 1))
    return f"If the languages stand in this order, write columns: [{listed}]."
