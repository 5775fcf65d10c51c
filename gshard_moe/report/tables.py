"""Tables of results, as CSV for a spreadsheet and as LaTeX for a paper."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from etils import epath

from gshard_moe.storage.writes import write_file

INTERVAL = "95% interval"

_NUMBER = re.compile(r"[+-]?[\d,]+(\.\d+)?%?")
_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # or it would be an option of the line break before it
    "\n": " ",
}


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    sections: Sequence[Sequence[Sequence[str]]]  # of rows
    left: int = 1  # how many columns hold text. The others hold numbers


def write_tables(folder: epath.Path, tables: Mapping[str, Table]) -> None:
    """Writes `NAME.csv` and `NAME.tex` for each."""
    for name, table in tables.items():
        write_file(folder / f"{name}.csv", as_csv(table).encode())
        write_file(folder / f"{name}.tex", as_latex(table).encode())


def as_csv(table: Table) -> str:
    """An interval takes two columns, which are named after the one before it."""

    def split(row: Sequence[str]) -> Iterator[str]:
        for column, cell in zip(table.columns, row, strict=True):
            yield from cell.partition(" to ")[::2] if column == INTERVAL else [cell]

    heading: list[str] = []
    for column in table.columns:
        heading += (
            [f"{heading[-1]} {x}" for x in ("low", "high")] if column == INTERVAL else [column]
        )
    rows = (split(row) for section in table.sections for row in section)
    text = io.StringIO()
    csv.writer(text).writerows(map(_for_spreadsheet, row) for row in (heading, *rows))
    return text.getvalue()


def as_latex(table: Table) -> str:
    """It needs the package booktabs."""

    def line(row: Sequence[str]) -> str:
        return " & ".join(map(_for_latex, row)) + r" \\"

    alignment = "l" * table.left + "r" * (len(table.columns) - table.left)
    lines = [f"% {' '.join(table.title.split())}", rf"\begin{{tabular}}{{{alignment}}}"]
    lines += [r"\toprule", line(table.columns)]
    for section in table.sections:
        lines += [r"\midrule", *map(line, section)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _for_spreadsheet(cell: str) -> str:
    if _NUMBER.fullmatch(cell):
        return cell.replace(",", "")
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell  # or it is a formula


def _for_latex(cell: str) -> str:
    escaped = cell.translate(str.maketrans(_LATEX))
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", escaped)
