"""Logs, progress and tables. Users' text is never read as markup or as terminal codes."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from gshard_moe.report import tables as results

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_LEAST_WIDTH = 7  # of a column whose later cells are not known yet


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Handler(logging.Handler):
    """Records with a `progress` of (done, total) make a bar, or a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: progress.Progress | None = None
        self._shown = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress"):
            return self._advance(record.getMessage(), *record.progress)
        prefix = _PREFIXES.get(record.levelno, "")
        # Looked up each time, because a progress bar replaces sys.stderr.
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)

    def _advance(self, text: str, done: int, total: int) -> None:
        if self._bar or sys.stderr.isatty():
            if not self._bar:
                self._bar = progress.Progress(console=Console(stderr=True), redirect_stdout=False)
                self._bar.add_task(text, total=total)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done)
            if done == total:
                self.close()
        elif done == total or time.monotonic() - self._shown > 10:
            self._shown = time.monotonic()
            print(f"{text}: {done:,} of {total:,}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def show_logs() -> None:
    logger = logging.getLogger("gshard_moe")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
    for name in "absl", "asyncio", "concurrent.futures":
        logging.getLogger(name).addFilter(_without_traceback)
    # Orbax raises its first failed read and abandons the others, each of which would print pages.
    logging.getLogger("asyncio").addFilter(lambda x: "never retrieved" not in x.getMessage())
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs each error that it raises


def _without_traceback(record: logging.LogRecord) -> bool:
    """Orbax logs a failed write in each of its threads. One line each says enough."""
    if record.exc_info and record.exc_info[1]:
        error = record.exc_info[1]
        record.msg = f"{record.getMessage()} ({type(error).__name__}: {error})"
        record.args = record.exc_info = None
    return True


def print_table(
    title: str, columns: Sequence[str], *sections: Iterable[Sequence[str]], left: int = 1
) -> None:
    """Prints to stdout. All but the first `left` columns hold numbers."""
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for i, column in enumerate(columns):
        table.add_column(column, justify="left" if i < left else "right", overflow="fold")
    for i, rows in enumerate(sections):
        if i:
            table.add_row()
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_tables(tables: Iterable["results.Table"]) -> None:
    for title, columns, sections, left in tables:
        print_table(title, columns, *sections, left=left)


class GrowingTable:
    """Prints rows to stdout as they come. All but the first column hold numbers."""

    def __init__(self) -> None:
        self._columns: Sequence[str] = ()
        self._widths: list[int] = []

    def print_rows(self, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """The heading comes first, and again if the columns change."""
        if columns != self._columns:
            self._columns = columns
            rows = [columns, *rows]
            self._widths = [max(_LEAST_WIDTH, *map(len, c)) for c in zip(*rows, strict=True)]
        for row in rows:
            name, *numbers = map(printable, row)
            cells = map(str.rjust, numbers, self._widths[1:])
            print(name.ljust(self._widths[0]), *cells, sep="  ", flush=True)
