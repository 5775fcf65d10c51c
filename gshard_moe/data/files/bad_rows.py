"""Rows that cannot be read. They are an error, unless their source has `bad_rows: skip`."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gshard_moe.errors import UserError

NOT_UNICODE = "has a text that is not valid Unicode"

_LISTING = "bad_rows.jsonl"

Skip = Callable[[str, int, str], object]  # (file, line, reason)


class BadRow(UserError):
    """A fault of one row, after which reading could go on."""


class SkippedRows(NamedTuple):
    rows: int  # all that were read, these included
    number: int
    folder: Path  # in the cache

    def read(self) -> Iterator[dict[str, Any]]:
        """The file, line and reason of each."""
        with (self.folder / _LISTING).open(encoding="utf-8") as listing:
            yield from map(json.loads, listing)


@contextlib.contextmanager
def listing_in(folder: Path) -> Iterator[Skip]:
    """Rows are listed on disk, as a file in the wrong format has millions."""
    with (folder / _LISTING).open("w", encoding="utf-8") as listing:
        yield lambda file, line, reason: print(
            json.dumps({"file": file, "line": line, "reason": reason}), file=listing
        )
