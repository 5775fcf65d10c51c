"""TSV and CSV files, as programs and spreadsheets write them, and the ` ||| ` of word aligners."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gshard_moe.data.files.contents import Contents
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

_HEADER_ROWS = 10  # a title may stand above the header
_BARS = "|||"

Row = tuple[int, list[str]]  # with its line number

_LONGEST_QUOTED = 20_000  # characters of a row that spans lines
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_FIELD = re.compile(rf"(?<![^\t\n]){_QUOTED.pattern}(?![^\t\r\n])")


class _Layout(NamedTuple):
    skip: int  # the rows before the data
    names: list[str]  # empty strings if there is no header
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
    # A span may end within a quoted field, and then only its start shows the quoting.
    if not is_plain_tsv or quotes_fields(iter(start[:SAMPLE_ROWS])):
        file.require_whole()

    def refuse(line: int, error: csv.Error) -> None:
        file.line = line
        file.bad_row(f"has a stray quote ({error})", "In a quoted text, a quote is written twice.")

    def rows(lines: Iterable[str], delimiter: str, is_trial: bool = False) -> Iterator[Row]:
        if is_plain_tsv or delimiter == _BARS:
            return plain_rows(lines, delimiter)
        return quoted_rows(lines, delimiter, (lambda *_: None) if is_trial else refuse)

    heads = {d: list(itertools.islice(rows(start, d, True), SAMPLE_ROWS)) for d in delimiters}
    if 2 * _regularity(heads.get(_BARS, [])) > len(
        heads.get(_BARS, [])
    ):  # ||| is never part of a text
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
    """How many rows share the most common number of cells, if that is more than one."""
    widths = [len(row) for _, row in head if len(row) > 1]
    return max(map(widths.count, widths), default=0)


def _advice(rows: list[list[str]], width: int, hints: Hints) -> str:
    """Suggests a `columns` setting that puts the languages on the columns with sentences."""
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


def plain_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not empty."""
    return ((i, line.split(delimiter)) for i, line in enumerate(lines, 1) if line.strip())


def quoted_rows(
    lines: Iterable[str], delimiter: str, broken: Callable[[int, csv.Error], object]
) -> Iterator[Row]:
    """The rows that are not empty. After reporting a `broken` row, it resumes a line later."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    unread = iter(lines)
    again: collections.deque[str] = collections.deque()
    taken: list[str] = []  # for the current row

    def feed() -> Iterator[str]:
        while (text := again.popleft() if again else next(unread, None)) is not None:
            taken.append(text)
            yield text.rstrip("\r").replace("\r", " ") + "\n"

    line = 1
    while True:
        try:
            for row in csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=True):
                if "".join(row).strip():
                    yield line, row
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            broken(line, error)
            again.extendleft(reversed(taken[1:]))  # an open quote has swallowed these
            line += 1
            taken.clear()


def quotes_fields(lines: Iterator[str]) -> bool:
    """Whether a TSV quotes its fields, as a spreadsheet does. Otherwise a quote is text."""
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
