"""Cutting the lines of a table into cells."""

import collections
import csv
import re
from collections.abc import Callable, Iterable, Iterator

from gshard_moe.data.files.lines import LONGEST_LINE
from gshard_moe.data.languages import is_language

Row = tuple[int, list[str]]  # with its line number

_LONGEST_QUOTED = 20_000  # characters of a row that spans lines
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_FIELD = re.compile(rf"(?<![^\t\n]){_QUOTED.pattern}(?![^\t\r\n])")


def plain_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not empty."""
    return ((i, line.split(delimiter)) for i, line in enumerate(lines, 1) if line.strip())


def quoted_rows(
    lines: Iterable[str], delimiter: str, broken: Callable[[int, csv.Error], object]
) -> Iterator[Row]:
    """After `broken` has been told of a line, reading goes on from the very next one."""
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
